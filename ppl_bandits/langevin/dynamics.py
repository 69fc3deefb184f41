"""One move of a chain: a plain Langevin step, or a kinetic trajectory."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._numerics import spacing

# Below this the remainder's force cannot bias a trajectory measurably.
_NEGLIGIBLE_FORCE = 0.1
_DIVERGENT_ERROR = 1000.0


def langevin_step(
    position: jax.Array, gradient: jax.Array, step_size: jax.Array | float, noise: jax.Array
) -> jax.Array:
    """The Euler-Maruyama step of the Langevin diffusion, given standard normal `noise`."""
    return position - step_size * gradient + jnp.sqrt(2 * step_size) * noise


def whitened_step(
    u: jax.Array, gradient: jax.Array, step_size: float, noise: jax.Array
) -> jax.Array:
    """A Langevin step that is exact for a standard normal, with the remainder's force tamed."""
    remainder = gradient - u
    remainder /= jnp.maximum(1, jnp.linalg.norm(remainder) / (4 + 2 * len(u) ** 0.5))
    return langevin_step(u, u + remainder, step_size, noise * (1 - step_size / 2) ** 0.5)


class Move(NamedTuple):
    u: jax.Array
    energy: jax.Array
    accept_prob: jax.Array
    diverging: jax.Array


class _Path(NamedTuple):
    u: jax.Array
    momentum: jax.Array
    energy: jax.Array
    initial_energy: jax.Array
    largest_force: jax.Array
    kick: jax.Array


def trajectory(
    value_and_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    u: jax.Array,
    momentum: jax.Array,
    coin: jax.Array,
    step: jax.Array,
    kicks: jax.Array,
) -> Move:
    """Rotate exactly under the frame's Gaussian, kick by the remainder, and accept or reject."""
    turn = jnp.cos(step), jnp.sin(step)

    def advance(path: _Path) -> _Path:
        # The first pass only evaluates the start, so nothing cached can be stale.
        first, last = path.kick == 0, path.kick == kicks
        cos, sin = jnp.where(first, 1, turn[0]), jnp.where(first, 0, turn[1])
        u, momentum = cos * path.u + sin * path.momentum, cos * path.momentum - sin * path.u
        energy, gradient = value_and_gradient(u)
        force = u - gradient
        return _Path(
            u=u,
            momentum=momentum + jnp.where(first | last, step / 2, step) * force,
            energy=energy,
            initial_energy=jnp.where(first, energy, path.initial_energy),
            largest_force=jnp.maximum(path.largest_force, jnp.abs(force).max()),
            kick=path.kick + 1,
        )

    zero = jnp.zeros((), u.dtype)
    end = jax.lax.while_loop(
        lambda path: path.kick <= kicks, advance, _Path(u, momentum, zero, zero, zero, jnp.int32(0))
    )
    error = end.energy - end.initial_energy + (end.momentum**2 - momentum**2).sum() / 2
    error = jnp.where(jnp.isnan(error), jnp.inf, error)
    # With many rows the energies' rounding exceeds the true error, and a strict test would
    # reject at random. Both allowances are the same for a trajectory and its reverse.
    rounding = spacing(jnp.minimum(jnp.abs(end.energy), jnp.abs(end.initial_energy)))
    harmless = (end.largest_force < _NEGLIGIBLE_FORCE) & jnp.isfinite(end.energy)
    accept_prob = jnp.where(harmless, 1, jnp.exp(jnp.minimum(rounding - error, 0)))
    accept_prob = jnp.nan_to_num(accept_prob)
    accepted = coin < accept_prob
    return Move(
        u=jnp.where(accepted, end.u, u),
        energy=jnp.where(accepted, end.energy, end.initial_energy),
        accept_prob=accept_prob,
        diverging=~accepted & (error > _DIVERGENT_ERROR),
    )
