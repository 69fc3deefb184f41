"""Linear algebra that calls no library on small matrices, so that `one_kernel` can take it."""

import jax
import jax.numpy as jnp

from ppl_bandits._compile import SMALL


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    return left @ right if len(right) > SMALL else jnp.sum(left[:, :, None] * right, axis=1)


def inverse(matrix: jax.Array) -> jax.Array:
    return 1 / matrix if len(matrix) == 1 else jnp.linalg.inv(matrix)


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (matrix[0], jnp.ones_like(matrix)) if len(matrix) == 1 else jnp.linalg.eigh(matrix)


def whitened(covariance: jax.Array, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Cholesky factor of `covariance`, and its inverse times `vector`."""
    if (dim := len(vector)) > SMALL:
        root = jnp.linalg.cholesky(covariance)
        return root, jax.scipy.linalg.solve_triangular(root, vector, lower=True)
    # As an extra row, the vector is solved for by the same steps.
    rows = jnp.vstack([covariance, vector])

    def add_column(j: jax.Array, root: jax.Array) -> jax.Array:
        column = rows[:, j] - root @ root[j]
        column = jnp.where(jnp.arange(dim + 1) >= j, column * jax.lax.rsqrt(column[j]), 0)
        return jnp.where(jnp.arange(dim) == j, column[:, None], root)

    root = jax.lax.fori_loop(0, dim, add_column, jnp.zeros_like(rows))
    return root[:-1], root[-1]
