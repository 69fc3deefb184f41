"""A fixed effort for each row, for a pool whose chains could never afford to forget their start.

This is the method of Mazumdar et al. (2020): a few warm-started chains take stochastic-gradient
Langevin steps, with no Metropolis test. The steps are kinetic, and their mass matrix is diagonal.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.data.history import Selection
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.compiled_model import Terms
from ppl_bandits.langevin.energy import GRADIENT
from ppl_bandits.smc.pool import ROWS_BETWEEN_STEPS, Pool, Recipe, Stepping
from ppl_bandits.smc.source import Source

_CHAINS, _BATCH = 8, 128
_STEPS_A_ROW, _MOST_STEPS = 4, 2048
# Whitened steps are at most this long, and this share of what the stiffest direction allows.
_LONGEST_STEP, _SHARE_OF_STABLE = 0.3, 0.7
# A rare row's gradient can be far above the usual, and would throw a chain off.
_HARDEST_PUSH = 2.0
_MEMORY, _PROBE_LENGTH = 100, 0.1
# The multiplications in one gradient of all rows at all chains, past which a move is too dear: in
# the course of a bandit, and for a load or for draws that a user looks at.
_DEAR_FOR_A_ROUND, _DEAR_AT_ALL = 1.5e6, 3e7
_FEW_GRADIENTS = 100


def is_called_for(recipe: Recipe, source: Source, pool: Pool, is_routine: bool) -> bool:
    """Whether a pool is scattered, and a move has become too dear for it."""
    if not problems.has(pool.stats.problems, "scattered") or recipe.settings.takes_plain_steps:
        return False
    is_slow = pool.stepping is not None or pool.stats.gradients > _FEW_GRADIENTS
    return is_too_dear(
        recipe, source, _DEAR_FOR_A_ROUND if is_routine and is_slow else _DEAR_AT_ALL
    )


def is_too_dear(recipe: Recipe, source: Source, most: float = _DEAR_AT_ALL) -> bool:
    """Whether one gradient of all rows at all chains takes more than so many operations."""
    work = recipe.model.chains * recipe.model.density.row_work
    return source.size * work > most


class _Batches(NamedTuple):
    """Random batches of one posterior's rows, in which each has a chance that follows its weight."""

    source: Source
    recipe: Recipe
    rng: np.random.Generator

    def drawn(self, count: int) -> list[Selection]:
        places, weights = self.source.sampled(self.rng, count * _BATCH)
        parts = np.split(places, count), np.split(count * self.source.gamma * weights, count)
        return list(map(Selection, *parts))

    def gradient(self, rows: Selection, z: np.ndarray) -> np.ndarray:
        source = self.source
        terms = Terms(source.posterior, *rows, source.gamma)
        energy = self.recipe.model.with_chains(_CHAINS).energy(source.history.buffers.data, [terms])
        return np.nan_to_num(energy(z[None])[0, GRADIENT], posinf=0, neginf=0).astype(z.dtype)


def stepped(rng: np.random.Generator, recipe: Recipe, source: Source, pool: Pool) -> Pool:
    """The pool after the steps that its new rows have earned.

    Its chains are then points along the paths of a few, and the first of them are the paths' ends.
    """
    batches, chains = _Batches(source, recipe, rng), pool.z.shape[1]
    z = pool.z[:, :_CHAINS] if pool.stepping else pool.z[:, :: chains // _CHAINS][:, :_CHAINS]
    state = pool.stepping or _started(batches, z, pool)
    kept = -(-chains // _CHAINS)
    count = _STEPS_A_ROW * max(source.size - state.rows, ROWS_BETWEEN_STEPS)
    count = max(min(count, _MOST_STEPS), kept)
    points = []
    for stretch in np.array_split(np.arange(count), -(-count // 32)):
        first, *others = batches.drawn(1 + len(stretch))
        state = _with_stiffness(batches, first, z, state)
        for number, rows in zip(stretch, others, strict=True):
            z, state = _step(rng, z, batches.gradient(rows, z), state)
            if (count - 1 - number) % (count // kept) == 0:
                points.append(z)
    faults = problems.BITS["scattered"] | problems.BITS["rough"]
    stats = pool.stats._replace(
        diverged=np.zeros(chains, bool), gradients=count, accept_prob=1.0, problems=faults, modes=1
    )
    z, even = np.hstack(points[::-1])[:, :chains], np.full(chains, 1 / chains)
    return Pool(z, even, source.size, stats, stepping=state._replace(rows=source.size))


def _started(batches: _Batches, z: np.ndarray, pool: Pool) -> Stepping:
    gradients = np.array([batches.gradient(rows, z) for rows in batches.drawn(16)])
    prior = 1 / (pool.z.var(axis=1, keepdims=True) + 1e-30)
    momentum, probe = batches.rng.standard_normal((2, *z.shape)).astype(z.dtype)
    state = Stepping(
        momentum, gradients.var(axis=0), gradients.mean(axis=0), prior, probe, 0.0, pool.rows
    )
    for rows in batches.drawn(4):
        state = _with_stiffness(batches, rows, z, state._replace(probe=_unit(state.probe)))
    return state


def _unit(columns: np.ndarray) -> np.ndarray:
    return columns / (np.linalg.norm(columns, axis=0) + 1e-30)


def _scale(state: Stepping) -> np.ndarray:
    """Each coordinate's sd, if the rows' curvature is the variance of their gradients."""
    return (state.prior + state.share * state.noise) ** -0.5


def _with_stiffness(batches: _Batches, rows: Selection, z: np.ndarray, state: Stepping) -> Stepping:
    """One step of the power method. A probe's length is its direction's whitened curvature."""
    state = state._replace(share=_BATCH / (batches.source.gamma * batches.source.mass))
    scale, direction = _scale(state), _unit(state.probe)
    nudged = z + _PROBE_LENGTH * scale * direction
    change = scale * (batches.gradient(rows, nudged) - batches.gradient(rows, z)) / _PROBE_LENGTH
    stiffness = np.maximum(
        np.linalg.norm(change, axis=0), 0.95 * np.linalg.norm(state.probe, axis=0)
    )
    return state._replace(probe=_unit(change + 1e-3 * direction) * stiffness)


def _step(
    rng: np.random.Generator, z: np.ndarray, gradient: np.ndarray, state: Stepping
) -> tuple[np.ndarray, Stepping]:
    """The batch's own noise heats a chain, so as much less is added, and the friction rises."""
    scale, stiffness = _scale(state), np.linalg.norm(state.probe, axis=0)
    size = np.minimum(_LONGEST_STEP, _SHARE_OF_STABLE / np.sqrt(stiffness + 1e-30))
    reach = size * scale
    heat = reach**2 * state.noise
    kept = np.exp(-np.maximum(size, np.minimum(heat, 1) / 2))
    added = np.sqrt(np.maximum(1 - kept**2 - heat, 0)) * rng.standard_normal(z.shape, z.dtype)
    momentum = (
        kept * state.momentum - (reach * gradient).clip(-_HARDEST_PUSH, _HARDEST_PUSH) + added
    )
    noise = state.noise + (np.square(gradient - state.last) / 2 - state.noise) / _MEMORY
    return z + reach * momentum, state._replace(momentum=momentum, noise=noise, last=gradient)
