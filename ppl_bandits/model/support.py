"""Whether a row is one that the model could have produced."""

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._numerics import Tree, all_finite
from ppl_bandits.errors import FLOAT64_ADVICE
from ppl_bandits.model.sites import in_support
from ppl_bandits.model.target import Target

VALID = -1


def check_row(target: Target, row: Tree) -> tuple[jax.Array, jax.Array]:
    """`VALID` or a fault for `describe_fault`, and the row's log likelihood at a fixed point.

    A support or an overflow can depend on the parameters, so the row need pass at only one of a
    few points.
    """
    density = target._density
    names = sorted(density.likelihood_sites)

    def examine(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        terms, trace = density.trace(target.params, z, row)
        inside = [jnp.all(in_support(trace[n]["fn"], trace[n]["value"])) for n in names]
        return jnp.stack([terms[name] for name in names]).sum(), jnp.stack(inside)

    direction = np.random.default_rng(0).uniform(0.5, 1, target.dim)
    points = target.prior_centre() + np.outer([0.1, 0, 8, -8], direction)
    (values, inside), gradients = jax.vmap(jax.value_and_grad(examine, has_aux=True))(points)
    computable = jax.vmap(all_finite)((values, gradients)).any()
    passed = jnp.append(inside.any(axis=0), computable)
    return jnp.where(passed.all(), VALID, passed.argmin()), values[0]


def describe_fault(target: Target, fault: int) -> str:
    names = sorted(target._density.likelihood_sites)
    if fault < len(names):
        return f"is outside the support of the model's site {names[fault]!r}"
    return (
        "has a log likelihood or gradient that is not finite. If it is a legitimate value, "
        f"rescale the data or use float64. {FLOAT64_ADVICE.removesuffix('.')}"
    )
