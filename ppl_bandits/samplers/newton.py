"""The mode of a potential and the whitening of its curvature there."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import all_finite, select, spacing
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.potential import Potential
from ppl_bandits.samplers.whitening import (
    Whitening,
    probe_points,
    quadratic_expansion,
    value_and_gradient,
)

# The curvature is a dense matrix.
MAX_PARAMETERS = 1000
_MAX_ITERATIONS = 60
_MAX_TRIALS = 40
_SMALLEST_CURVATURE = 1e-4


def fit_laplace(
    target: Target, potential: Potential, start: Whitening, tolerance: float = 0.2
) -> tuple[Whitening, jax.Array]:
    """Newton's method with a line search, until a step is below `tolerance` standard deviations.

    Returns the Laplace whitening and True, or `start` and False where no mode was found.
    """

    def iterate(
        carry: tuple[Whitening, jax.Array, jax.Array],
    ) -> tuple[Whitening, jax.Array, jax.Array]:
        whitening, _, iteration = carry
        value, gradient, hessian = potential(lambda energy: quadratic_expansion(energy, whitening))
        root, definite = _inverse_root(hessian)
        whitening = Whitening(whitening.centre, whitening.scale @ root)
        step = -root.T @ gradient
        close = jnp.linalg.norm(step) < tolerance + 2 * whitening.graininess()
        length = _line_search(potential, whitening, step, value, skip=close)
        return (
            whitening._replace(centre=whitening.at(length * step)),
            close & definite,
            iteration + 1,
        )

    whitening, converged, _ = jax.lax.while_loop(
        lambda carry: ~carry[1] & (carry[2] < _MAX_ITERATIONS) & all_finite(carry[0]),
        iterate,
        (start, jnp.array(False), jnp.int32(0)),
    )
    found = converged & _prior_is_resolved(target, whitening.centre)
    return select(found, whitening, start), found


def _prior_is_resolved(target: Target, z: jax.Array) -> jax.Array:
    """Whether the prior barely changes between neighbouring floating-point numbers.

    A centred hierarchy's density has no bound as its scale goes to 0. Newton's method sinks until
    the group effects differ only by rounding, where it would seem to have found a mode.
    """
    nudges = 4 * jnp.outer(jnp.arange(2), spacing(z) * probe_points(len(z))[0])
    here, there = jax.vmap(target.log_prior)(z + nudges)
    return jnp.abs(there - here) < 1


def _eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A call to LAPACK would be most of the work for one parameter.
    return (matrix[0], jnp.ones_like(matrix)) if len(matrix) == 1 else jnp.linalg.eigh(matrix)


def _inverse_root(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """R with R R' the inverse of the Hessian, and whether its eigenvalues needed no repair."""
    rescale = jax.lax.rsqrt(jnp.maximum(jnp.abs(jnp.diag(hessian)), _SMALLEST_CURVATURE))
    values, vectors = _eigh(rescale[:, None] * hessian * rescale)
    repaired = jnp.maximum(jnp.abs(values), _SMALLEST_CURVATURE)
    # The symmetric root changes smoothly with the Hessian, so a chain keeps its place in it.
    root = rescale[:, None] * ((vectors * jax.lax.rsqrt(repaired)) @ vectors.T)
    return root, values.min() > _SMALLEST_CURVATURE


class _Bracket(NamedTuple):
    length: jax.Array
    low: jax.Array
    high: jax.Array
    done: jax.Array
    trials: jax.Array


def _line_search(
    potential: Potential, whitening: Whitening, step: jax.Array, value: jax.Array, skip: jax.Array
) -> jax.Array:
    """A multiple of `step` at which the slope has mostly gone.

    Slopes decide, because at a million rows float32 energies are too coarse to compare.
    """

    def narrow(bracket: _Bracket) -> _Bracket:
        length = bracket.length
        there, gradient = value_and_gradient(potential, whitening, length * step)
        slope = (gradient @ step) / (step @ step)
        usable = jnp.isfinite(slope) & (there < value + 1 + 0.01 * jnp.abs(value))
        done = usable & (jnp.abs(slope) < 0.2)
        short = usable & (slope < 0)
        low = jnp.where(short, length, bracket.low)
        high = jnp.where(short, bracket.high, length)
        following = jnp.where(
            jnp.isinf(high), 2 * low, jnp.where(low == 0, high / 4, (low + high) / 2)
        )
        return _Bracket(jnp.where(done, length, following), low, high, done, bracket.trials + 1)

    one = jnp.ones_like(value)
    bracket = jax.lax.while_loop(
        lambda bracket: ~bracket.done & (bracket.trials < _MAX_TRIALS),
        narrow,
        _Bracket(one, 0 * one, jnp.inf * one, skip, jnp.int32(0)),
    )
    return jnp.where(bracket.done, bracket.length, bracket.low)
