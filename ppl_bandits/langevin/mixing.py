"""How far a pool's chains have forgotten an earlier set of points."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array, greatest, namespace, where
from ppl_bandits.langevin.energy import ENERGY, Chains

# A mean that moves by more sd than this was not the posterior's, unless chance explains it.
_MOST_DRIFT = 0.6
_FEWEST_COMPARED, _MOST_STRICT = 32, 8


class Memory(NamedTuple):
    """`correlation` is that of the `slowest` coordinate beyond chance, or 1 after a drift."""

    origin: Array
    correlation: Any
    slowest: Any

    @classmethod
    def of(cls, chains: Chains) -> "Memory":
        return cls(_coordinates(chains), 1.0, -1)

    def anew(self, chains: Chains) -> "Memory":
        return self._replace(origin=_coordinates(chains))


@lru_cache(64)
def by_chance(latent_shapes: Any, chains: int) -> np.ndarray:
    """For each coordinate, about the largest sample correlation that chance gives among its like.

    Each site has its own allowance, so that thousands of effects cannot hide one slow scale.
    """
    sizes = [math.prod(shape) for _, shape in latent_shapes]
    rivals = np.append(np.repeat(sizes, sizes) * len(sizes), 0)
    rivals = np.minimum(np.maximum(rivals, _FEWEST_COMPARED), sum(sizes))
    return np.sqrt(2 * np.log(rivals + 1) / chains)


def strictly(latent_shapes: Any, noise: np.ndarray) -> np.ndarray:
    """With no allowance for the first few scalar sites, which is where slow scales are."""
    sizes = [math.prod(shape) for _, shape in latent_shapes]
    is_scalar = np.append(np.repeat(sizes, sizes) == 1, False)
    return np.where(is_scalar & (is_scalar.cumsum() <= _MOST_STRICT), 0, noise)


def _coordinates(chains: Chains) -> Array:
    """Each parameter and the energy, as rows. The energy shows a slow change of scale."""
    return namespace(chains.z).vstack([chains.z.T, chains.at[:, ENERGY]])


def updated(
    memory: Memory, chains: Chains, noise: np.ndarray, allowed: np.ndarray, energy_alone: Any
) -> Memory:
    """`noise` is what chance gives, and `allowed` the part of it that excuses a correlation."""
    xp, before, after = namespace(chains.z), memory.origin, _coordinates(chains)
    first_mean, second_mean = before.mean(axis=1), after.mean(axis=1)
    first, second = before - first_mean[:, None], after - second_mean[:, None]
    # What does not vary at all, as the energy of a flat posterior, has nothing to forget.
    variances = xp.maximum(xp.vecdot(first, first), xp.vecdot(second, second)) + 1e-30
    shifts = abs(second_mean - first_mean) * (before.shape[1] / variances) ** 0.5
    has_drifted = (shifts > np.maximum(_MOST_DRIFT, 2.2 * noise)).any()

    correlations = xp.vecdot(first, second) / variances
    # Fisher's transformation, since a high correlation is measured more exactly.
    allowance = np.tanh(allowed)
    excess = (correlations - allowance) / (1 - correlations * allowance)
    slowest = excess.argmax()
    # The coordinate that was slowest before is not picked by this trajectory's noise.
    found = greatest(excess[slowest], where(memory.slowest < 0, 0.0, correlations[memory.slowest]))
    if len(noise) > _FEWEST_COMPARED:
        found = greatest(found, correlations.mean())
    found = where(energy_alone, correlations[-1], found)
    return Memory(where(has_drifted, after, before), where(has_drifted, 1.0, found), slowest)
