"""The Langevin kernel: one transition of a batch of pools on the host, or of one compiled chain."""

import math
from typing import Any, NamedTuple, Protocol

from ppl_bandits._utils._arrays import Array, Random, fold_in, namespace, normal, repeat, uniform
from ppl_bandits.langevin.energy import MAGNITUDE, Chains, Evaluate
from ppl_bandits.langevin.settings import Settings

# Under a standard normal, this much time carries a chain to an independent point.
QUARTER_TURN = math.pi / 2
MAX_STEPS = 128
# Trajectories are longer for a posterior that is wider than its mass matrix, up to this factor.
_MAX_SPREAD = 4.0
# Stan's threshold.
_DIVERGENT_ERROR = 1000.0
# A remainder's force below this, in each coordinate, cannot bias a trajectory measurably.
_NEGLIGIBLE_FORCE = 0.15


class Whitening(Protocol):
    """A mass matrix, as a change to coordinates `u` in which it is the identity."""

    def position(self, u: Array) -> Array: ...

    def whitened(self, z: Array) -> Array: ...

    def gradient(self, gradient: Array) -> Array: ...


class Leapfrog(NamedTuple):
    """The number of steps, which all pools of a batch share, and each pool's step size.

    `slack` is an error in the energy that the Metropolis test lets pass. It and `step_size` have
    the axes (pool, 1). `resolution` is the relative spacing of the numbers that the model uses.
    """

    steps: Any
    step_size: Array
    slack: Array
    resolution: float


class Transition(NamedTuple):
    """For each chain, and then the gradients that each used."""

    chains: Chains
    accept_prob: Array
    diverged: Array
    gradients: Any


def transition(
    random: Random,
    evaluate: Evaluate,
    mass: Whitening,
    chains: Chains,
    leapfrog: Leapfrog,
    settings: Settings,
) -> Transition:
    if settings.takes_plain_steps:
        return _plain_steps(random, evaluate, mass, chains, settings)
    return _trajectory(random, evaluate, mass, chains, leapfrog)


def leapfrog_steps(spread: float, step_size: float, max_gradients: int) -> tuple[int, float]:
    """Their number and size, for a largest size of `step_size`."""
    time = QUARTER_TURN * (min(spread, _MAX_SPREAD) if spread > 1.1 else 1.0)
    steps = min(math.ceil(time / step_size - 1e-3), MAX_STEPS, max_gradients - 1)
    return steps, min(time / steps, step_size)


class _Phase(NamedTuple):
    """A point of a trajectory. `force` is that of what the mass matrix's Gaussian leaves."""

    u: Array
    momentum: Array
    force: Array
    chains: Chains


def _trajectory(
    random: Random, evaluate: Evaluate, mass: Whitening, start: Chains, leapfrog: Leapfrog
) -> Transition:
    """Kinetic Langevin dynamics with fresh momentum, and a Metropolis test.

    Each leapfrog step rotates exactly under the mass matrix's Gaussian, and is pushed by the
    gradient of the remainder. So a Gaussian posterior needs one step, at any size of the data.
    """
    xp, (pools, dim, chains) = namespace(start.z), start.z.shape
    coin, jitter = uniform(fold_in(random, 0), (2, pools, chains))
    sizes = (leapfrog.step_size * _relative_sizes(jitter, leapfrog.steps))[:, None]
    cos, sin, half = xp.cos(sizes), xp.sin(sizes), sizes / 2

    def step(_: Any, now: _Phase) -> _Phase:
        momentum = now.momentum + half * now.force
        u, momentum = cos * now.u + sin * momentum, cos * momentum - sin * now.u
        z = mass.position(u)
        there = Chains(z, evaluate(z))
        force = u - mass.gradient(there.gradient)
        return _Phase(u, momentum + half * force, force, there)

    u, momentum = mass.whitened(start.z), normal(fold_in(random, 1), start.z.shape)
    first = _Phase(u, momentum, u - mass.gradient(start.gradient), start)
    last = repeat(random, leapfrog.steps, step, first)

    before, after = start.energy, last.chains.energy
    error = after - before + (last.momentum**2 - first.momentum**2).sum(axis=1) / 2
    # With many rows, the energies' rounding exceeds the true error, and a strict test would reject
    # at random. Both allowances are the same for a trajectory and its reverse.
    calm = (first.force**2 + last.force**2).sum(axis=1) < 2 * min(dim, 32) * _NEGLIGIBLE_FORCE**2
    generous = 16 * xp.minimum(start.at[:, MAGNITUDE], last.chains.at[:, MAGNITUDE])
    rounding = leapfrog.resolution * xp.where(calm, generous, xp.minimum(abs(before), abs(after)))
    excess = error - rounding - leapfrog.slack
    accept_prob = xp.where(xp.isfinite(excess), xp.exp(-xp.maximum(excess, 0)), 0)
    end = last.chains.where(coin < accept_prob, start)
    return Transition(end, accept_prob, ~(excess < _DIVERGENT_ERROR), leapfrog.steps)


def _relative_sizes(uniforms: Array, steps: Any) -> Array:
    """They vary so that no period resonates. On hard posteriors some are small, for the necks.

    A single step is left whole, since a quarter turn forgets any start under a Gaussian.
    """
    xp = namespace(uniforms)
    is_small = uniforms < 0.125
    if_hard = xp.where(is_small, (0.5 + 5.6 * uniforms) / 4, 0.4 + 0.8 * uniforms)
    return xp.where(steps > 2, if_hard, xp.where(steps > 1, 0.8 + 0.4 * uniforms, 1.0))


def langevin_step(position: Array, gradient: Array, step_size: Any, noise: Array) -> Array:
    """The Euler-Maruyama step of the Langevin diffusion, given standard normal `noise`."""
    return position - step_size * gradient + (2 * step_size) ** 0.5 * noise


def _plain_steps(
    random: Random, evaluate: Evaluate, mass: Whitening, start: Chains, settings: Settings
) -> Transition:
    """Unadjusted steps. Whitened ones are exact for a Gaussian, and tame the remainder's force."""
    xp, size, dim = namespace(start.z), settings.plain_step_size, start.z.shape[1]

    def step(number: Any, now: Chains) -> Chains:
        noise = normal(fold_in(random, number), now.z.shape)
        if settings.precondition:
            u = mass.whitened(now.z)
            remainder = mass.gradient(now.gradient) - u
            length = xp.linalg.norm(remainder, axis=1, keepdims=True)
            remainder = remainder / xp.maximum(1, length / (4 + 2 * dim**0.5))
            z = mass.position(langevin_step(u, u + remainder, size, noise * (1 - size / 2) ** 0.5))
        else:
            z = langevin_step(now.z, now.gradient, size, noise)
        return Chains(z, evaluate(z))

    end = repeat(random, settings.steps, step, start)
    diverged = ~xp.isfinite(end.at.sum(axis=1))
    return Transition(end, xp.ones(diverged.shape), diverged, settings.steps)
