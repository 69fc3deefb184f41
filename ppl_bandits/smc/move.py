"""Resample a batch of pools, and run the kernel until each one's chains forget their start.

The pools take their trajectories together. Each has its own mass matrix and step size, and drops
out when it has done enough.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.langevin import mass_matrix, modes, problems, trajectory
from ppl_bandits.langevin.energy import Chains, Energy
from ppl_bandits.langevin.mass_matrix import MassMatrix
from ppl_bandits.langevin.modes import Modes
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.langevin.trajectory import QUARTER_TURN, Leapfrog
from ppl_bandits.smc.adaptation import Adaptation, Goal
from ppl_bandits.smc.mixing import Chance, Memory, are_on_a_slope
from ppl_bandits.smc.weights import resampled

# The chains that make a mode: at first, and once the pool has proved slow to mix.
_FEWEST_IN_A_MODE, _FEWEST_IF_SLOW = 2.5, 0.9
# With longer steps, a routine move's trajectories cost less than probes and their fits would.
_STEP_THAT_NEEDS_NO_PROBES = QUARTER_TURN / 6
# If a larger share of the chains diverges, no decision is made.
_BROKEN_SHARE = 0.5


class Kernel(NamedTuple):
    """What the moves of one model have in common.

    `slack` is as in `Regime`. A mass matrix is fitted to at least so many `points`.
    """

    settings: Settings
    resolution: float
    chance: Chance
    slack: float = 0.0
    points: int = 0


class MoveStats(NamedTuple):
    """What a pool's latest move took. `accept_prob` and `diverged` are of its last trajectory.

    `rows_read` is the number that each of its gradients read.
    """

    diverged: np.ndarray
    step_size: float = QUARTER_TURN
    trajectories: int = 0
    gradients: int = 0
    accept_prob: float = 1.0
    problems: int = 0
    modes: int = 1
    rows_read: int = 0


class Fit(NamedTuple):
    """The mass matrices, any pool's modes, and weights that leave out what is not finite."""

    mass: MassMatrix
    modes: dict[int, Modes]
    weights: np.ndarray


def fitted(chains: Chains, weights: np.ndarray, kernel: Kernel, fewest: Any = None) -> Fit:
    """`fewest` has the number of chains that make a mode in each pool, if it is not the usual."""
    z, gradients = chains.z, chains.gradient
    if math.isfinite(np.vdot(chains.at, chains.at) + np.vdot(z, z)):
        even: Any = 1 / z.shape[2]
    else:
        sound = np.isfinite(np.square(chains.at).sum(axis=1) + z.sum(axis=1))
        z, gradients = (np.where(sound[:, None], x, 0) for x in (z, gradients))
        even = sound / sound.sum(axis=1, keepdims=True).clip(1)
        weights = np.where(sound, weights + 1e-30, ~sound.any(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
    # Chains with little weight still tell of the curvature, and keep the fit's rank full.
    mass = mass_matrix.fit(z, gradients, 0.9 * weights + 0.1 * even, kernel.resolution)
    found = {}
    if mass.basis is None and not kernel.settings.takes_plain_steps:
        for pool in (mass.spread > modes.LEAST_SPREAD).nonzero()[0].tolist():
            least = _FEWEST_IN_A_MODE if fewest is None else fewest[pool]
            if own := modes.found(mass.only([pool]), chains.only([pool]), kernel.resolution, least):
                found[pool] = own
    return Fit(mass, found, weights)


def fitted_with_probes(
    rng: np.random.Generator,
    energy: Energy,
    chains: Chains,
    weights: np.ndarray,
    kernel: Kernel,
    fewest: Any = None,
) -> Fit:
    """As `fitted`, from more points than there are chains if the kernel asks for them.

    A few chains show only a few stiff directions. Draws from their fit show those that it missed.
    """
    fit = fitted(chains, weights, kernel, fewest)
    points, weights, mass = chains, fit.weights, fit.mass
    while (count := points.z.shape[2]) < kernel.points:
        shape = count // chains.z.shape[2], *chains.z.shape
        probes = [Chains(z, energy(z)) for z in map(mass.position, rng.standard_normal(shape))]
        points = Chains(*(np.concatenate(x, axis=2) for x in zip(points, *probes, strict=True)))
        weights = np.hstack([weights, np.full(weights.shape, 1 / count)]) / 2
        mass = fitted(points, weights, kernel).mass
    return fit._replace(mass=mass)


def move(
    rng: np.random.Generator,
    energy: Energy,
    weighted: Chains,
    weights: np.ndarray,
    goals: list[Goal],
    kernel: Kernel,
) -> tuple[np.ndarray, list[MoveStats]]:
    """Equally weighted positions, and what each pool's move took."""
    if all(goal.is_routine and goal.step_size > _STEP_THAT_NEEDS_NO_PROBES for goal in goals):
        kernel = kernel._replace(points=0)
    fit = fitted_with_probes(rng, energy, weighted, weights, kernel)
    start = Chains(*map(np.empty_like, weighted))
    for pool, chosen in enumerate(resampled(rng, fit.weights, weights.shape[1])):
        weighted.z[pool].take(chosen, axis=1, out=start.z[pool], mode="clip")
        weighted.at[pool].take(chosen, axis=1, out=start.at[pool], mode="clip")
    batch = _Batch(energy, start, fit, goals, kernel)
    moving = list(range(len(goals)))
    while moving:
        if stuck := [pool for pool in moving if batch.adaptations[pool].needs_refit]:
            batch.refit(rng, stuck)
        batch.advance(rng, moving)
        moving = [pool for pool in moving if not batch.adaptations[pool].is_finished]
    return batch.chains.z, batch.stats()


class _Batch:
    """The pools of one move. Their arrays change in place."""

    def __init__(
        self, energy: Energy, chains: Chains, fit: Fit, goals: list[Goal], kernel: Kernel
    ) -> None:
        self.chains, self._mass, self._kernel = chains, fit.mass, kernel
        has_probes = kernel.points > chains.z.shape[2]
        self.adaptations = [Adaptation(goal, kernel.settings, has_probes) for goal in goals]
        self._memory = Memory(chains, kernel.chance)
        self._diverged = np.zeros(chains.energy.shape, bool)
        everyone = list(range(len(goals)))
        self._energies = {tuple(everyone): energy}
        self._energy = energy
        self._describe(everyone, fit)

    def _index(self, pools: list[int]) -> Any:
        # A slice copies nothing.
        return slice(None) if len(pools) == len(self.adaptations) else pools

    def _energy_of(self, pools: list[int]) -> Energy:
        if tuple(pools) not in self._energies:
            self._energies[tuple(pools)] = self._energy.only(pools)
        return self._energies[tuple(pools)]

    def _describe(self, pools: list[int], fit: Fit) -> None:
        for place, (pool, spread) in enumerate(zip(pools, fit.mass.spread.tolist(), strict=True)):
            own = self.adaptations[pool]
            own.modes = None if own.goal.is_scattered else fit.modes.get(place)
            own.spread = own.modes.spread if own.modes else spread

    def refit(self, rng: np.random.Generator, pools: list[int]) -> None:
        chains = self.chains.only(pools)
        even = np.full(chains.energy.shape, 1 / chains.z.shape[2])
        are_last = [self.adaptations[pool].goal.is_last for pool in pools]
        fewest = np.where(are_last, _FEWEST_IF_SLOW, _FEWEST_IN_A_MODE)
        fit = fitted_with_probes(rng, self._energy_of(pools), chains, even, self._kernel, fewest)
        self._mass.replace(pools, fit.mass)
        self._describe(pools, fit)
        self._memory.restart(pools, chains)

    def advance(self, rng: np.random.Generator, pools: list[int]) -> None:
        """One trajectory of each of these pools. Those with as many steps take it in one call."""
        groups: dict[Any, dict[int, float]] = defaultdict(dict)
        for pool in pools:
            own = self.adaptations[pool]
            steps, size = own.leapfrog()
            groups[steps, pool if own.modes else None][pool] = size
        outcomes: dict[int, tuple[int, float, bool]] = {}
        for (steps, _), sizes in groups.items():
            outcomes |= self._transition(rng, steps, sizes)
        index = self._index(pools)
        chains = self.chains.only(index)
        correlations, of_energy = self._memory.correlations(index, chains)
        # Chains that diverge may be at a wall, and they warn in any case.
        is_astray = are_on_a_slope(chains) & ~self._diverged[index].any(axis=1)
        correlations[is_astray] = of_energy[is_astray] = 1
        for pool, *found in zip(pools, correlations.tolist(), of_energy.tolist(), strict=True):
            self.adaptations[pool].record(*outcomes[pool], *found)
            if self.adaptations[pool].needs_new_start:
                self._memory.restart([pool], self.chains.only([pool]))

    def _transition(
        self, rng: np.random.Generator, steps: int, sizes: dict[int, float]
    ) -> dict[int, tuple[int, float, bool]]:
        """Each pool's gradients, its mean acceptance, and whether any chain diverged."""
        pools, kernel = list(sizes), self._kernel
        index, first = self._index(pools), self.adaptations[pools[0]]
        energy = self._energy_of(pools)
        slack = [[0.0 if self.adaptations[pool].goal.is_last else kernel.slack] for pool in pools]
        step_sizes = np.array(list(sizes.values()))[:, None]
        leapfrog = Leapfrog(steps, step_sizes, np.array(slack), kernel.resolution)
        given = self.chains.only(index), leapfrog, kernel.settings
        if first.modes:
            done = modes.transition(rng, energy, first.modes, *given)
        else:
            done = trajectory.transition(rng, energy, self._mass.only(index), *given)
        self.chains.z[index], self.chains.at[index] = done.chains
        self._diverged[index] = done.diverged
        accepted = (done.accept_prob.sum(axis=1) / done.accept_prob.shape[1]).tolist()
        outcomes = zip(pools, accepted, done.diverged.any(axis=1).tolist(), strict=True)
        return {pool: (done.gradients, share, diverged) for pool, share, diverged in outcomes}

    def stats(self) -> list[MoveStats]:
        (z, at), size = self.chains, self.chains.z.shape[2]
        centre = z.sum(axis=2, keepdims=True) / size
        deviations = z - centre
        sd = np.sqrt(np.vecdot(deviations, deviations) / size)
        # The spacing of numbers in sd, which is NaN if a position is not finite.
        graininess = (self._kernel.resolution * abs(centre[..., 0]) / (sd + 1e-300)).max(axis=1)
        measures = graininess, at.sum(axis=(1, 2)), self._diverged.sum(axis=1) / size
        columns = self.adaptations, self._diverged, *(x.tolist() for x in measures)
        return [self._stats(pool, *own) for pool, own in enumerate(zip(*columns, strict=True))]

    def _stats(
        self,
        pool: int,
        own: Adaptation,
        diverged: np.ndarray,
        graininess: float,
        total: float,
        share: float,
    ) -> MoveStats:
        """`total` is the sum of the pool's evaluation, and `share` that of diverged chains."""
        settings = self._kernel.settings
        found = {
            "diverging": share > 0 or not math.isfinite(total),
            "unresolved": graininess > problems.MAX_GRAININESS,
        }
        if not settings.takes_plain_steps:
            found |= {"slow_mixing": own.mixes_slowly, "scattered": own.goal.is_scattered}
        elif settings.precondition:
            # The bias shrinks with the step. One in the model's own units is the user's to judge.
            mass, chains = self._mass.only([pool]), self.chains.only([pool])
            force = mass.whitened(chains.z) - mass.gradient(chains.gradient)
            bias = np.sqrt((force**2).mean(axis=2).max()) * settings.plain_step_size
            found["not_gaussian"] = bias > problems.MAX_PLAIN_BIAS
        bits = int(problems.pack(found))
        if share > _BROKEN_SHARE:
            bits |= problems.BROKEN
        if math.isnan(graininess):
            bits |= problems.DRAW_NOT_FINITE
        return MoveStats(
            diverged=diverged.copy(),
            step_size=own.step_size,
            trajectories=own.trajectories,
            # One more, at the start.
            gradients=own.gradients + 1,
            accept_prob=own.accept_prob,
            problems=bits,
            modes=own.modes.count if own.modes else 1,
        )
