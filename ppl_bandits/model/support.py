"""Whether a row is one that the model could have produced.

A support or an overflow can depend on the parameters, so a row need pass at only one of a few
points around the middle of the prior.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._arrays import Array, namespace
from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model import sites
from ppl_bandits.model.target import Density, Target

VALID = -1


def offsets(dim: int) -> np.ndarray:
    """From the middle of the prior to the points at which rows are examined."""
    return np.outer([0.1, 0, 8, -8], np.random.default_rng(0).uniform(0.5, 1, dim))


def _of_row(density: Density, params: Tree, latents: sites.Latents, row: Tree) -> Tree:
    names = sorted(density.likelihood_sites)
    terms, trace = sites.log_terms(density.on_row(params, row), latents)
    inside = [jnp.all(sites.in_support(trace[n]["fn"], trace[n]["value"])) for n in names]
    return sum((terms[name] for name in names), jnp.zeros(())), inside


def examine(density: Density, params: Tree, z: jax.Array, row: Tree) -> list[jax.Array]:
    """The log likelihood; whether each site's outcome is in its support; whether all is finite."""
    differentiated = jax.value_and_grad(partial(_of_row, density, params), has_aux=True)
    (value, inside), gradients = differentiated(density.unflatten(z), row)
    return [value, *inside, jnp.isfinite(sum(map(jnp.sum, gradients.values()), value))]


@compiled(runs_once=True)
def examine_together(density: Density, params: Tree, z: jax.Array, rows: Tree) -> list[jax.Array]:
    """The same for many rows at the cost of one gradient, so that one bad row fails them all."""

    def of_rows(z: jax.Array) -> Tree:
        return jax.vmap(partial(_of_row, density, params, density.unflatten(z)))(rows)

    values, pullback, inside = jax.vjp(of_rows, z, has_aux=True)
    return [values, *inside, jnp.isfinite(values + pullback(jnp.ones_like(values))[0].sum())]


def fault_of(tests: list[Array]) -> Array:
    """`VALID`, or the first of `examine`'s tests to fail at every point on their first axis."""
    xp = namespace(tests[0])
    passed = xp.stack([test.any(axis=0) for test in tests])
    return xp.where(passed.all(axis=0), VALID, passed.argmin(axis=0))


def check_row(target: Target, row: Tree) -> jax.Array:
    points = target.prior_centre() + offsets(target.dim)
    return fault_of(jax.vmap(lambda z: examine(target.density, target.params, z, row))(points)[1:])


def not_finite(density: Density) -> int:
    """The fault of a row whose log likelihood or gradient is not finite."""
    return len(density.likelihood_sites)


def describe_fault(density: Density, fault: int) -> str:
    names = sorted(density.likelihood_sites)
    if fault < len(names):
        return f"is outside the support of the model's site {names[fault]!r}"
    return (
        "has a log likelihood or gradient that is not finite. If it is a legitimate value, "
        "rescale the data"
    )
