"""Energies (negative log densities) of a posterior on any number of rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data.rows import Rows
from ppl_bandits.model.target import Target

type Energy = Callable[[jax.Array], jax.Array]

# A potential is a sum of energies. It is given a linear operation, such as a gradient, and
# returns the sum of its results. That lets a sum over any number of rows be differentiated.
type Potential = Callable[[Callable[[Energy], Tree]], Tree]


def prior_energy(target: Target) -> Energy:
    return lambda z: -target.gamma * target.log_prior(z)


def data_energy(target: Target, data: Tree, weights: jax.Array) -> Energy:
    present = weights > 0

    def energy(z: jax.Array) -> jax.Array:
        # With no real row the data are placeholders, whose gradient may be NaN.
        z = jnp.where(present.any(), z, jax.lax.stop_gradient(z))
        terms = jnp.where(present, target.log_likelihood(z, data), 0)
        return -target.gamma * jnp.sum(weights * terms)

    return energy


def single(energy: Energy) -> Potential:
    return lambda operation: operation(energy)


def likelihood_of(target: Target, rows: Rows, chunk: int = 256) -> Potential:
    return lambda operation: rows.sum(
        lambda data, counts: operation(data_energy(target, data, counts)), chunk
    )


def posterior_of(target: Target, rows: Rows, chunk: int = 256) -> Potential:
    """The exact potential, which costs a pass over all rows."""
    return lambda operation: jax.tree.map(
        jnp.add, operation(prior_energy(target)), likelihood_of(target, rows, chunk)(operation)
    )


def _total_and_gradient(z: jax.Array, target: Target, rows: Rows | None) -> Tree:
    posterior = single(prior_energy(target)) if rows is None else posterior_of(target, rows)
    return posterior(lambda energy: jax.value_and_grad(energy)(z))


@jax.custom_vjp
def total_energy(z: jax.Array, target: Target, rows: Rows | None) -> jax.Array:
    """The exact energy for NumPyro's kernels, which could not differentiate a loop over rows."""
    return _total_and_gradient(z, target, rows)[0]


total_energy.defvjp(_total_and_gradient, lambda gradient, scale: (scale * gradient, None, None))
