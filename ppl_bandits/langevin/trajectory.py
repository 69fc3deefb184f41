"""The Langevin kernel: one transition of many chains, or of one.

A live agent's pools, a simulation's, and the chains of `pb.SGLD` all move by these functions.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import (
    Array,
    Random,
    fold_in,
    least,
    namespace,
    normal,
    uniform,
    where,
    while_loop,
)
from ppl_bandits.langevin.energy import ENERGY, GRADIENT, MAGNITUDE, Chains, Evaluate
from ppl_bandits.langevin.preconditioner import Preconditioner
from ppl_bandits.langevin.settings import Settings

# Under a standard normal, this much time carries a chain to an independent point.
QUARTER_TURN = math.pi / 2
MAX_STEPS = 128
# Trajectories are longer for a posterior that is wider than its preconditioner, up to this factor.
_MAX_SPREAD = 4.0
# Stan's threshold.
_DIVERGENT_ERROR = 1000.0
# A remainder's force below this, in each coordinate, cannot bias a trajectory measurably.
_NEGLIGIBLE_FORCE = 0.15


class Transition(NamedTuple):
    """For each chain, and then the gradients that each used."""

    chains: Chains
    accept_prob: Array
    diverged: Array
    gradients: Any


def transition(
    random: Random,
    evaluate: Evaluate,
    mass: Preconditioner,
    chains: Chains,
    step: Any,
    settings: Settings,
    resolution: float,
    slack: Any = 0,
) -> Transition:
    """`slack` is an error in the energy that the Metropolis test lets pass."""
    if settings.takes_plain_steps:
        return _plain_steps(random, evaluate, mass, chains, settings)
    return _trajectory(
        random, evaluate, mass, chains, step, settings.max_gradients, resolution, slack
    )


def leapfrog_steps(spread: Any, step: Any, max_gradients: int) -> tuple[Any, Any]:
    """Their number and size, for a largest size of `step`."""
    xp = namespace(spread)
    time = QUARTER_TURN * where(spread > 1.1, least(spread, _MAX_SPREAD), 1.0)
    steps = least(xp.ceil(time / step - 1e-3), min(MAX_STEPS, max_gradients - 1))
    return steps, least(time / steps, step)


def _trajectory(
    random: Random,
    evaluate: Evaluate,
    mass: Preconditioner,
    start: Chains,
    step: Any,
    max_gradients: int,
    resolution: float,
    slack: Any = 0,
) -> Transition:
    """Kinetic Langevin dynamics with fresh momentum, and a Metropolis test.

    Each leapfrog step rotates exactly under the preconditioner's Gaussian, and is pushed by the
    gradient of the remainder. So a Gaussian posterior needs one step, at any size of the data.
    """
    xp, (size, dim) = namespace(start.z), start.z.shape
    steps, step = leapfrog_steps(mass.spread, step, max_gradients)
    coin, jitter, care = uniform(fold_in(random, 0), (3, size))
    # Sizes vary so that no period can resonate. On hard posteriors some are small, for the necks.
    shortest = where(steps > 2, 0.5, 0.8)
    sizes = step * (shortest + (1.2 - shortest) * jitter)
    sizes = xp.where((steps > 2) & (care < 0.125), sizes / 4, sizes)[:, None]
    cos, sin, half = xp.cos(sizes), xp.sin(sizes), sizes / 2
    if xp is np:
        # NumPy is slow to broadcast along a short axis.
        cos, sin, half = (x.repeat(dim, axis=1) for x in (cos, sin, half))

    def leapfrog(path: tuple[Any, ...]) -> tuple[Any, ...]:
        taken, u, momentum, force, _ = path
        momentum = momentum + half * force
        u, momentum = cos * u + sin * momentum, cos * momentum - sin * u
        z = mass.position(u)
        at = evaluate(z)
        force = u - mass.gradient(at[:, GRADIENT])
        return taken + 1, u, momentum + half * force, force, Chains(z, at)

    u, first_momentum = mass.whitened(start.z), normal(fold_in(random, 1), (size, dim))
    first_force = u - mass.gradient(start.at[:, GRADIENT])
    path = 0, u, first_momentum, first_force, start
    _, _, momentum, force, end = while_loop(xp, lambda path: path[0] < steps, leapfrog, path)

    def squared(x: Array) -> Array:
        return (x * x) @ xp.ones(dim)

    before, after = start.at[:, ENERGY], end.at[:, ENERGY]
    error = after - before + (squared(momentum) - squared(first_momentum)) / 2
    # With many rows, the energies' rounding exceeds the true error, and a strict test would reject
    # at random. Both allowances are the same for a trajectory and its reverse.
    calm = squared(first_force) + squared(force) < 2 * min(dim, 32) * _NEGLIGIBLE_FORCE**2
    generous = 16 * xp.minimum(start.at[:, MAGNITUDE], end.at[:, MAGNITUDE])
    rounding = resolution * xp.where(calm, generous, xp.minimum(abs(before), abs(after)))
    rounding = rounding + slack
    usable = xp.isfinite(error + rounding)
    accept_prob = xp.where(usable, xp.exp(xp.minimum(rounding - error, 0)), 0)
    diverged = ~(error < _DIVERGENT_ERROR + rounding)
    return Transition(end.where(coin < accept_prob, start), accept_prob, diverged, steps)


def langevin_step(position: Array, gradient: Array, step_size: Any, noise: Array) -> Array:
    """The Euler-Maruyama step of the Langevin diffusion, given standard normal `noise`."""
    return position - step_size * gradient + (2 * step_size) ** 0.5 * noise


def _plain_steps(
    random: Random, evaluate: Evaluate, mass: Preconditioner, start: Chains, settings: Settings
) -> Transition:
    """Unadjusted steps. Whitened ones are exact for a Gaussian, and tame the remainder's force."""
    xp, size, dim = namespace(start.z), settings.plain_step_size, start.z.shape[1]

    def step(carry: tuple[Any, Chains]) -> tuple[Any, Chains]:
        taken, (z, at) = carry
        noise = normal(fold_in(random, taken), z.shape)
        if settings.precondition:
            u = mass.whitened(z)
            remainder = mass.gradient(at[:, GRADIENT]) - u
            length = xp.linalg.norm(remainder, axis=1, keepdims=True)
            remainder = remainder / xp.maximum(1, length / (4 + 2 * dim**0.5))
            z = mass.position(langevin_step(u, u + remainder, size, noise * (1 - size / 2) ** 0.5))
        else:
            z = langevin_step(z, at[:, GRADIENT], size, noise)
        return taken + 1, Chains(z, evaluate(z))

    _, end = while_loop(xp, lambda carry: carry[0] < settings.steps, step, (0, start))
    diverged = ~xp.isfinite(end.at.sum(axis=1))
    return Transition(end, xp.ones(len(end.z)), diverged, settings.steps)
