"""How far the chains of a batch of pools have forgotten an earlier set of points."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.langevin.energy import Chains

# A mean that moves by more sd than this was not the posterior's, unless chance explains it.
_MOST_DRIFT = 0.6
# Nor was a variance that has since grown by this factor.
_MOST_WIDENING = 4.0
# Either must exceed what is usual for the largest of many by this factor.
_MARGIN = 1.55
# The share of a gradient's mean square that its mean may have: at this, the mean is 3 sd.
_MOST_IN_THE_MEAN = 0.9
_FEWEST_COMPARED, _MOST_STRICT = 32, 8


class Chance(NamedTuple):
    """What a pool of some size shows by chance, for each parameter and then the energy.

    `correlation` is the part of a sample correlation that is excused, `drift` the shift of a mean,
    in sd, and `widening` the growth of a variance.
    """

    correlation: np.ndarray
    drift: np.ndarray
    widening: np.ndarray


@lru_cache(64)
def by_chance(latent_shapes: Any, chains: int, is_strict: bool) -> Chance:
    """Each site has its own allowance, so that thousands of effects cannot hide one slow scale.

    If it `is_strict`, there is none for the first few scalar sites, which is where slow scales are.
    """
    sizes = [math.prod(shape) for _, shape in latent_shapes]
    site_sizes = np.append(np.repeat(sizes, sizes), 0)
    rivals = np.minimum(np.maximum(site_sizes * len(sizes), _FEWEST_COMPARED), sum(sizes))
    largest = np.sqrt(2 * np.log(rivals + 1) / chains)
    is_scalar = site_sizes == 1
    is_unexcused = is_strict & is_scalar & (is_scalar.cumsum() <= _MOST_STRICT)
    # The shift of a mean is sqrt(2) times as noisy as a correlation, and a log variance's twice.
    return Chance(
        correlation=np.where(is_unexcused, 0, np.tanh(largest)),
        drift=np.maximum(_MOST_DRIFT, _MARGIN * 2**0.5 * largest),
        widening=np.maximum(_MOST_WIDENING, np.exp(_MARGIN * 2 * largest)),
    )


class _Points(NamedTuple):
    """Each parameter and the energy, which shows a slow change of scale, about their means."""

    mean: np.ndarray
    deviations: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, chains: Chains) -> "_Points":
        coordinates = np.concatenate([chains.z, chains.energy[:, None]], axis=1)
        mean = coordinates.sum(axis=2) / coordinates.shape[2]
        coordinates -= mean[..., None]
        return cls(mean, coordinates, np.vecdot(coordinates, coordinates))


def are_on_a_slope(chains: Chains) -> np.ndarray:
    """For each pool, whether its chains are all pushed one way.

    A posterior's mean gradient is 0, unless it ends at a wall. This shows a pool that has shrunk
    to a point far from its posterior, whose chains can forget their start and yet go nowhere.
    """
    gradients = chains.gradient
    totals, squares = gradients.sum(axis=2), np.vecdot(gradients, gradients)
    return (totals**2 > _MOST_IN_THE_MEAN * gradients.shape[2] * squares).any(axis=1)


class Memory:
    """Where each pool's chains were when they last had everything to forget."""

    def __init__(self, chains: Chains, chance: Chance) -> None:
        self._origin, self._chance = _Points.of(chains), chance
        self._slowest = np.full(len(chains.z), -1)

    def restart(self, pools: Any, chains: Chains) -> None:
        for column, new in zip(self._origin, _Points.of(chains), strict=True):
            column[pools] = new

    def correlations(self, pools: Any, chains: Chains) -> tuple[np.ndarray, np.ndarray]:
        """That of some pools' slowest coordinate beyond chance, and that of their energy alone.

        Both are 1 for a pool that has drifted, which starts again from where it is.
        """
        before, now = _Points(*(x[pools] for x in self._origin)), _Points.of(chains)
        # What does not vary at all, as the energy of a flat posterior, has nothing to forget.
        squares = np.maximum(before.squares, now.squares) + 1e-30
        correlations = np.vecdot(before.deviations, now.deviations) / squares
        # Chains that are still falling in from far off had a wide energy, which would hide that.
        squares[:, -1] = now.squares[:, -1] + 1e-30
        shifts = abs(now.mean - before.mean) * np.sqrt(chains.z.shape[2] / squares)

        # Fisher's transformation, since a high correlation is measured more exactly.
        excused = self._chance.correlation
        excess = (correlations - excused) / (1 - correlations * excused)
        # The coordinate that was slowest before is not picked by this trajectory's noise.
        slowest = self._slowest[pools]
        earlier = np.where(slowest < 0, 0, correlations[np.arange(len(slowest)), slowest])
        found, of_energy = np.maximum(excess.max(axis=1), earlier), correlations[:, -1]
        if len(excused) > _FEWEST_COMPARED:
            found = np.maximum(found, correlations.mean(axis=1))
        self._slowest[pools] = excess.argmax(axis=1)

        has_widened = now.squares > self._chance.widening * before.squares + 1e-30
        has_drifted = (shifts > self._chance.drift).any(axis=1) | has_widened[:, :-1].any(axis=1)
        if len(drifted := has_drifted.nonzero()[0]):
            self.restart(np.arange(len(self._slowest))[pools][drifted], chains.only(drifted))
            found[drifted] = of_energy[drifted] = 1
        return found, of_energy
