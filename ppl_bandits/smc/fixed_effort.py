"""A fixed effort for each row, for a pool whose chains could never afford to forget their start.

This is the method of Mazumdar et al. (2020): a few warm-started chains take stochastic-gradient
Langevin steps, with no Metropolis test. The steps are kinetic, and their mass matrix is diagonal.
"""

import numpy as np

from ppl_bandits.data.history import Selection
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.compiled_model import Terms
from ppl_bandits.langevin.energy import GRADIENT
from ppl_bandits.smc.move import MoveStats
from ppl_bandits.smc.pool import ROWS_BETWEEN_STEPS, Pool, Recipe, Stepping
from ppl_bandits.smc.source import Source

_CHAINS, _BATCH = 8, 128
_STEPS_A_ROW, _MOST_STEPS = 2, 4096
# Decisions are drawn at this temperature. Draws that a user looks at are first warmed up to 1.
_SERVING_TEMPERATURE, _STEPS_TO_WARM, _STEPS_BETWEEN_DRAWS = 0.25, 1024, 8
# Whitened steps are at most this long, and this share of what the stiffest direction allows.
_LONGEST_STEP, _SHARE_OF_STABLE = 0.3, 0.7
# The most variance that a batch's noise may add to the momentum in one step.
_MOST_HEAT = 0.7
# A rare row's gradient can be far above the usual, and would throw a chain off.
_HARDEST_PUSH = 2.0
_STEPS_REMEMBERED, _STEPS_A_PROBE, _PROBE_LENGTH = 100, 32, 0.1
# The operations in one gradient of all rows at all chains, past which a move is too dear: between
# two rounds, and for a load or for draws that a user looks at.
_DEAR_FOR_A_ROUND, _DEAR_AT_ALL = 1.5e6, 3e7
_FEW_GRADIENTS = 100


def is_too_dear(recipe: Recipe, source: Source, most: float = _DEAR_AT_ALL) -> bool:
    """Whether one gradient of all rows at all chains takes more than so many operations."""
    work = source.size * recipe.model.chains * recipe.model.density.row_work
    return recipe.allows_fixed_effort and work > most


def is_called_for(recipe: Recipe, source: Source, pool: Pool, thorough: bool) -> bool:
    """Whether a pool is scattered, and a move has become too dear for it."""
    if not problems.has(pool.stats.problems, "scattered"):
        return False
    is_routine = not thorough and 2 * pool.rows > source.size
    if is_routine and (pool.stepping or pool.stats.gradients > _FEW_GRADIENTS):
        return is_too_dear(recipe, source, _DEAR_FOR_A_ROUND)
    return is_too_dear(recipe, source)


def stepped(
    rng: np.random.Generator, recipe: Recipe, source: Source, pool: Pool, thorough: bool
) -> Pool:
    """The pool after the steps that its new rows have earned.

    Its chains are then points along the paths of a few, and the first of them are the paths' ends.
    """
    chains, few = pool.z.shape[1], _FewChains(rng, source, pool)
    kept, temperature = -(-chains // _CHAINS), 1.0 if thorough else _SERVING_TEMPERATURE
    count = _STEPS_A_ROW * max(source.size - few.state.rows, ROWS_BETWEEN_STEPS)
    if thorough:
        count += _STEPS_TO_WARM if few.state.temperature < 1 else _STEPS_BETWEEN_DRAWS * kept
    count, points = max(min(count, _MOST_STEPS), kept), []
    for left in reversed(range(count)):
        if (count - 1 - left) % _STEPS_A_PROBE == 0:
            few.probe()
        few.step(temperature)
        if left % (count // kept) == 0:
            points.append(few.z)
    faults = problems.BITS["scattered"] | problems.BITS["rough"]
    stats = MoveStats(np.zeros(chains, bool), pool.stats.step_size, 0, count, problems=faults)
    z, even = np.hstack(points[::-1])[:, :chains], np.full(chains, 1 / chains)
    state = few.state._replace(temperature=temperature, rows=source.size)
    return Pool(z, even, source.size, stats, stepping=state)


class _FewChains:
    """Their positions `z` and their `state` are replaced at each step."""

    def __init__(self, rng: np.random.Generator, source: Source, pool: Pool) -> None:
        self._rng, self._source, self._model = rng, source, source.model.with_chains(_CHAINS)
        self._share = _BATCH / max(source.gamma * source.mass, 1e-9)
        if pool.stepping:
            self.z, self.state = pool.z[:, :_CHAINS], pool.stepping
            return
        # Neighbours may be copies of one chain.
        self.z = pool.z[:, :: pool.z.shape[1] // _CHAINS][:, :_CHAINS]
        gradients = np.array([self._gradient(self._batch(), self.z) for _ in range(16)])
        momentum, probe = rng.standard_normal((2, *self.z.shape), self.z.dtype)
        least_mass = 1 / (pool.z.var(axis=1, keepdims=True) + 1e-30)
        noise = gradients.var(axis=0), gradients[-1]
        self.state = Stepping(momentum, *noise, least_mass, _unit(probe), 1.0, pool.rows)
        for _ in range(4):
            self.probe()

    def _batch(self) -> Selection:
        return self._source.sampled(self._rng, _BATCH)

    def _gradient(self, rows: Selection, z: np.ndarray) -> np.ndarray:
        source = self._source
        terms = Terms(source.posterior, rows.places, source.gamma * rows.weights, source.gamma)
        found = self._model.energy(source.history.buffers.data, [terms])(z[None])[0, GRADIENT]
        found = found.astype(z.dtype)
        return np.where(np.isfinite(found), found, 0)

    @property
    def _scale(self) -> np.ndarray:
        """Each coordinate's sd, if the rows' curvature is the variance of their gradients."""
        return 1 / np.sqrt(self.state.least_mass + self._share * self.state.noise)

    def probe(self) -> None:
        """One step of the power method, by a finite difference on one batch."""
        rows, scale, old = self._batch(), self._scale, self.state.probe
        nudged = self.z + _PROBE_LENGTH * scale * _unit(old)
        change = scale * (self._gradient(rows, nudged) - self._gradient(rows, self.z))
        stiffness = np.maximum(_length(change) / _PROBE_LENGTH, 0.95 * _length(old))
        self.state = self.state._replace(probe=stiffness * _unit(change + 1e-4 * _unit(old)))

    def step(self, temperature: float) -> None:
        """The batch's own noise heats a chain, so as much less is added, and the friction rises."""
        state, gradient = self.state, self._gradient(self._batch(), self.z)
        size = np.minimum(_LONGEST_STEP, _SHARE_OF_STABLE / np.sqrt(_length(state.probe)))
        size = np.minimum(size, (_MOST_HEAT * self._share) ** 0.5)
        reach = size * self._scale
        kept = np.exp(-np.maximum(size, reach**2 * state.noise / (2 * temperature)))
        # Half of the push comes before the friction, which makes the step exact for a normal.
        pull = reach * (1 + kept) / 2
        added = np.sqrt(np.maximum(temperature * (1 - kept**2) - pull**2 * state.noise, 0))
        push = (pull * gradient).clip(-_HARDEST_PUSH, _HARDEST_PUSH)
        random = self._rng.standard_normal(self.z.shape, self.z.dtype)
        momentum = kept * state.momentum - push + added * random
        surprise = np.square(gradient - state.last) / 2 - state.noise
        noise = state.noise + surprise / _STEPS_REMEMBERED
        self.z = self.z + reach * momentum
        self.state = state._replace(momentum=momentum, noise=noise, last=gradient)


def _length(columns: np.ndarray) -> np.ndarray:
    return np.linalg.norm(columns, axis=0) + 1e-30


def _unit(columns: np.ndarray) -> np.ndarray:
    return columns / _length(columns)
