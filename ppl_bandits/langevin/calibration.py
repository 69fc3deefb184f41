"""Adjusts a batch's weights until its gradients at a few points are those of all rows.

This is the regression estimator of survey sampling. Where the likelihood has sufficient statistics,
matching gradients matches them, and the batch is then exact everywhere. A control variate cannot do
that for a curved posterior, such as a non-centred hierarchy's.
"""

import jax
import jax.numpy as jnp

from ppl_bandits._numerics import Tree
from ppl_bandits.langevin.potential import Frame, probe_points
from ppl_bandits.model.target import Target

# The other probes play no part, so that the audit at all of them can still fail.
_MATCHED_PROBES = 3
_SMALLEST_SHARE = 0.02


def is_possible(batch_size: int, dim: int) -> bool:
    """With fewer than two rows for each sum to match, calibration only overfits."""
    return 2 * (1 + _MATCHED_PROBES) * dim <= batch_size


def calibrated(
    target: Target,
    frame: Frame,
    data: Tree,
    weights: jax.Array,
    gradient: jax.Array,
    probe_gradients: jax.Array,
) -> jax.Array:
    """The nearest positive weights with the given gradients at the frame's centre and probes."""
    points = jnp.vstack([jnp.zeros(target.dim), probe_points(target.dim)[:_MATCHED_PROBES]])
    wanted = jnp.vstack([gradient, probe_gradients[:_MATCHED_PROBES]]).ravel()

    def of_row(u: jax.Array, row: Tree) -> jax.Array:
        row = jax.tree.map(lambda leaf: leaf[None], row)
        return -target.gamma * target.log_likelihood(frame.at(u), row)[0]

    at_points = jax.vmap(jax.grad(of_row), (0, None))
    each = jax.vmap(lambda row: at_points(points, row).ravel(), out_axes=1)(data)
    root = jnp.sqrt(weights)
    inverse = jnp.linalg.pinv(each * root, rtol=10 * jnp.finfo(root.dtype).eps)

    def refine(_: int, current: jax.Array) -> jax.Array:
        change = root * (inverse @ (wanted - each @ current))
        # A negative weight could leave the energy with no lower bound.
        return jnp.maximum(current + change, _SMALLEST_SHARE * weights)

    return jax.lax.fori_loop(0, 16, refine, weights)
