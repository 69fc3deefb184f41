"""Resample a pool, and run the kernel on all its chains until they have forgotten their start."""

from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import (
    Array,
    Random,
    changed_if,
    fold_in,
    greatest,
    least,
    namespace,
    negation,
    on_host,
    uniform,
    where,
    while_loop,
)
from ppl_bandits.langevin import centring, mixing, modes, preconditioner, problems
from ppl_bandits.langevin.energy import GRADIENT, Chains, Evaluate
from ppl_bandits.langevin.mixing import Memory
from ppl_bandits.langevin.modes import Modes
from ppl_bandits.langevin.preconditioner import Preconditioner
from ppl_bandits.langevin.settings import Settings, is_large
from ppl_bandits.langevin.trajectory import MAX_STEPS, QUARTER_TURN, leapfrog_steps
from ppl_bandits.model.target import Target

# The correlation with their start that chains may keep, between stages of tempering and at the end.
_BETWEEN_STAGES, _AT_THE_END = 0.4, 0.15
# The weights of the next stage of tempering weed out chains that are stuck, so it need not wait.
_MAX_TRAJECTORIES, _MOST_BETWEEN_STAGES = 64, 12
# The mass matrix is fitted again at these intervals while the chains drift, or early on while they
# mix badly. They must then forget the points of that fit too, or it would bias them.
_REFIT_EVERY, _LAST_REFIT, _MIXING_BADLY = 4, 16, 0.6
# A short trajectory is cheap to repeat. A long one is not, and is a sign of a hard posterior.
_ACCEPTANCE_IF_SHORT, _ACCEPTANCE_IF_LONG = 0.82, 0.88
# A last move does not end on a divergence until it has shortened its steps so often, by this much.
_RETRIES, _SHORTENING = 4, 0.6
_SHORTEST_FIRST_STEP = 1e-3
_SLACK = 0.003
# Fewer chains than this end a move early by chance, so a thorough one is stricter.
_FEW_CHAINS = 64
# The chains that make a mode: at first, and once the pool has proved slow to mix.
_FEWEST_IN_A_MODE, _FEWEST_IF_SLOW = 2.5, 0.9
_FEWEST_TO_SCATTER, _SCATTERED, _FEWEST_IF_SCATTERED = 8, 1.5, 3
# The thresholds of the warnings and the error, which docs/samplers.md states.
_SLOW_CORRELATION, _FEW_ACCEPTED, _BROKEN_SHARE = 0.3, 0.1, 0.5


class Effort(NamedTuple):
    """What the latest move took. `accept_prob` and `diverged` are of its last trajectory."""

    step: Any
    trajectories: Any
    gradients: Any
    accept_prob: Any
    diverged: Array
    problems: Any
    modes: Any = 1

    @classmethod
    def none(cls, z: Array) -> "Effort":
        xp = namespace(z)
        return cls(QUARTER_TURN, 0, 0, 1.0, xp.broadcast_to(xp.array(False), (len(z),)), 0)


class _Progress(NamedTuple):
    """`failures` counts the latest trajectories in a row in which any chain diverged."""

    chains: Chains
    mass: Preconditioner | Modes
    effort: Effort
    memory: Memory
    failures: Any
    needed: Any


def pick(cumulative: Array, uniforms: Array) -> Array:
    """The chains on which uniform numbers fall, given the running sum of their weights."""
    xp = namespace(cumulative)
    return xp.minimum(
        xp.searchsorted(cumulative, uniforms * cumulative[-1], "right"), len(cumulative) - 1
    )


def fitted(
    chains: Chains,
    weights: Array,
    resolution: float,
    settings: Settings,
    fewest: float = _FEWEST_IN_A_MODE,
) -> tuple[Preconditioner | Modes, Array]:
    """The preconditioner, and the weights with none on chains whose energy is not finite."""
    xp, (z, at) = namespace(weights), chains
    sound = xp.isfinite((at * at) @ xp.ones(at.shape[1]) + z @ xp.ones(z.shape[1]))

    def mended(given: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights = xp.where(sound, given[2] + 1e-30, 0)
        z, gradients = (xp.where(sound[:, None], x, 0) for x in given[:2])
        return z, gradients, xp.where(sound.any(), weights / weights.sum(), 1 / len(z))

    z, gradients, weights = changed_if(~sound.all(), mended, (z, at[:, GRADIENT], weights))
    # Chains with little weight still tell of the curvature, and keep the fit's rank full.
    mixed = 0.9 * weights + 0.1 * sound / greatest(sound.sum(), 1)
    mass = preconditioner.fit(z, gradients, mixed, resolution)
    if on_host(z) and not settings.takes_plain_steps:
        return modes.found(mass, chains, resolution, fewest), weights
    return mass, weights


def move(
    random: Random,
    evaluate: Evaluate,
    target: Target,
    z: Array,
    weights: Array,
    step: Any,
    settings: Settings,
    is_last: Any,
    thorough: Any = False,
    routine: Any = False,
) -> tuple[Array, Effort]:
    """Equally weighted chains that hardly correlate with their start, least of all if it `is_last`.

    A pool cannot measure a small correlation, so a `thorough` move goes on for as long again,
    or twice that if few chains must follow a scale.
    A `routine` one starts so near the posterior that it may keep as much as one between stages.
    """
    xp, size, stored = namespace(z), len(z), z.dtype
    resolution, even = float(xp.finfo(stored).eps), xp.full(size, 1 / size)
    correlation = where(is_last & negation(routine), _AT_THE_END, _BETWEEN_STAGES)
    weighted = Chains(z.astype(float), evaluate(z))
    centres: centring.Centring = {}
    if not settings.takes_plain_steps:
        centres, weighted = centring.fitted(target, weighted, weights)
        evaluate = centring.energy_in(target, centres, evaluate)
    mass, weights = fitted(weighted, weights, resolution, settings)
    chosen = pick(weights.cumsum(), (uniform(fold_in(random, 0)) + xp.arange(size)) / size)
    start = Chains(weighted.z.take(chosen, 0), weighted.at.take(chosen, 0))
    # Far from the posterior, many parameters' errors add up to more than any step could pass.
    slack = where(is_last, 0, _SLACK * z.shape[1]) if is_large(z) else 0
    noise = mixing.by_chance(target.density.latent_shapes, size)
    is_strict = xp is np and size < _FEW_CHAINS and bool(thorough)
    allowance = mixing.strictly(target.density.latent_shapes, noise) if is_strict else noise

    def advance(now: _Progress) -> _Progress:
        count, found = now.effort.trajectories, now.memory.correlation
        poor = (found >= 1) | ((found > _MIXING_BADLY) & (count <= _LAST_REFIT))

        def refitted(_: Any) -> tuple[Any, Memory]:
            fewest = where(is_last, _FEWEST_IF_SLOW, _FEWEST_IN_A_MODE)
            mass, _ = fitted(now.chains, even, resolution, settings, fewest)
            return mass, now.memory.anew(now.chains)

        is_due = (count > 0) & (count % _REFIT_EVERY == 0) & poor
        mass, memory = changed_if(is_due, refitted, (now.mass, now.memory))
        # One long step seldom leaves a heavy tail, so after a first try they are shorter.
        step = where(count > 0, least(now.effort.step, QUARTER_TURN / 2), now.effort.step)
        given = evaluate, mass, now.chains, step, settings, resolution, slack
        done = modes.transition(fold_in(random, 1 + count), *given)
        accept_prob, gradients = done.accept_prob.mean(), now.effort.gradients + done.gradients
        failures = where(is_last & done.diverged.any(), now.failures + 1, 0)
        step = _adapted(mass, step, now.effort.step, accept_prob, failures, settings)
        effort = Effort(step, count + 1, gradients, accept_prob, done.diverged, 0)

        energy_alone = _is_scattered(mass) & (count + 1 >= _FEWEST_IF_SCATTERED)
        memory = mixing.updated(memory, done.chains, noise, allowance, energy_alone)
        # One step that is nearly always accepted has drawn afresh from a Gaussian.
        fresh = (done.gradients == 1) & (accept_prob > 0.98)
        again = where(thorough & negation(fresh), (count + 1) * (1 + int(0 in allowance)), 0)
        needed = where(memory.correlation <= correlation, count + 1 + again, _MAX_TRAJECTORIES)
        needed = least(needed, now.needed)
        needed = where((failures > 0) & (failures <= _RETRIES), greatest(needed, count + 2), needed)
        needed = 1 if settings.takes_plain_steps else needed
        return _Progress(done.chains, mass, effort, memory, failures, needed)

    def unfinished(now: _Progress) -> Any:
        following = leapfrog_steps(now.mass.spread, now.effort.step, settings.max_gradients)[0]
        affordable = now.effort.gradients + following < settings.max_gradients
        return (now.effort.trajectories < now.needed) & (affordable | (now.effort.gradients == 0))

    # What a hopeless move has left of the step need not hold up this one.
    effort = Effort.none(z)._replace(step=greatest(step, _SHORTEST_FIRST_STEP))
    most = where(is_last, _MAX_TRAJECTORIES, _MOST_BETWEEN_STAGES)
    begun = _Progress(start, mass, effort, Memory.of(start), 0, most)
    end = while_loop(xp, unfinished, advance, begun)
    effort = end.effort._replace(
        gradients=end.effort.gradients + 1,
        problems=_problems(end, most, settings, resolution),
        modes=len(end.mass.masses) if isinstance(end.mass, Modes) else 1,
    )
    return centring.placed(target, centres, end.chains.z).astype(stored), effort


def _is_scattered(mass: Preconditioner | Modes) -> Any:
    """Whether the chains lie in too many modes to jump between, as a neural network's do.

    They can then forget their start only within a mode, which the energy shows.
    """
    has_room = isinstance(mass, Preconditioner) and len(mass.centre) >= _FEWEST_TO_SCATTER
    return has_room and mass.usual_spread > _SCATTERED


def _adapted(
    mass: Any, used: Any, step: Any, accept_prob: Any, failures: Any, settings: Settings
) -> Any:
    steps, size = leapfrog_steps(mass.spread, used, settings.max_gradients)
    surplus = accept_prob - where(steps > 2, _ACCEPTANCE_IF_LONG, _ACCEPTANCE_IF_SHORT)
    # One long step is rejected far more often than two, so only a fine result earns it.
    longest = where((steps > 1) & (accept_prob < 0.97), 0.95, 1.0) * QUARTER_TURN
    step = where(surplus < 0, size, step) * namespace(surplus).exp(1.5 * surplus)
    step *= where((steps > 4) & (accept_prob > 0.99), 1.3, 1.0)
    # Shorter steps reach into a neck, as a higher adapt_delta does in Stan. At a wall they do not.
    shorter = greatest(least(step, size) * _SHORTENING, least(step, QUARTER_TURN / MAX_STEPS))
    step = where((failures > 0) & (failures <= _RETRIES), shorter, step)
    step = where(failures == _RETRIES + 1, step / _SHORTENING**_RETRIES, step)
    return greatest(least(step, longest), 1e-9)


def _problems(end: _Progress, most: Any, settings: Settings, resolution: float) -> Any:
    (z, at), effort, xp = end.chains, end.effort, namespace(end.chains.z)
    even = xp.full(len(z), 1 / len(z))
    centre = even @ z
    sd = (even @ (z - centre) ** 2) ** 0.5
    found = {
        "diverging": effort.diverged.any() | ~xp.isfinite(at.sum()),
        "unresolved": (resolution * abs(centre) > problems.MAX_GRAININESS * sd).any(),
    }
    if not settings.takes_plain_steps:
        slow = (end.needed >= most) & negation(end.memory.correlation <= _SLOW_CORRELATION)
        found["scattered"] = _is_scattered(end.mass)
        found["slow_mixing"] = slow | (effort.accept_prob < _FEW_ACCEPTED)
    elif settings.precondition:
        # The bias shrinks with the step. A step in the model's own units is the user's to judge.
        force = end.mass.whitened(z) - end.mass.gradient(at[:, GRADIENT])
        bias = (force**2).mean(axis=0).max() ** 0.5 * settings.plain_step_size
        found["not_gaussian"] = bias > problems.MAX_PLAIN_BIAS
    fatal = where(effort.diverged.mean() > _BROKEN_SHARE, problems.BROKEN, 0)
    return (
        problems.pack(found) | fatal | where(xp.isfinite(centre).all(), 0, problems.DRAW_NOT_FINITE)
    )
