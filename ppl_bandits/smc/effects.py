"""The laws of the arms' own effects at each chain of a pool, from which decisions draw afresh.

Given the shared parameters, the items of a catalogue are independent. So one gradient of the energy
shows a point of every item's conditional law at every chain, and a dozen show all those laws. A
draw from them is a Gibbs step that reads no rows, by which a few chains serve any number of items.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.langevin.energy import GRADIENT, Energy

# The normal scores at which a law is made to agree with the energy.
_NODES = np.array([-2.4, -0.8, 0.8, 2.4])
# What each of a law's four numbers does to the misfit at those, if it is near a standard normal.
_CURVE = 1.5 * _NODES**2 - 1
_CORRECTION = -np.linalg.inv(
    np.column_stack([np.ones(4), 2 * _NODES, _CURVE * (_NODES < 0), _CURVE * (_NODES > 0)])
)
_LONGEST_CORRECTIONS = np.array([1.0, 0.5, 0.3, 0.3])[:, None, None]
_NORMAL_ROUNDS, _MOST_ROUNDS, _LONGEST_STEP = 2, 8, 3.0
# Misfits, in sd. The fit ends below the first. Above the second, the chain's own value is served.
_GOOD_FIT, _POOR_FIT = 0.5, 1.5
_LEAST_BEND = 1e-4
# An effect whose gradient the others change by more than this, in sd, is not independent of them.
_MOST_COUPLING = 0.01


class Effects(NamedTuple):
    """Entries of `z` at `places`, which belong to `arms`, and are independent given the others.

    `laws` has the axes (4, chain, effect), as `quantiles` takes them.
    """

    places: np.ndarray
    arms: np.ndarray
    laws: np.ndarray

    def at_temperature(self, temperature: float, which: Any = slice(None)) -> "Effects":
        """With the variance of some effects' normal scores multiplied by it."""
        laws = self.laws.copy()
        laws[1:, :, which] *= temperature**0.5
        return self._replace(laws=laws)

    def redraw(self, rng: np.random.Generator, z: np.ndarray, chains: np.ndarray | slice) -> None:
        """Give new effects to draws (..., draw, parameter), which are copies of these chains."""
        scores = rng.standard_normal((*z.shape[:-1], len(self.places)), z.dtype)
        # A slice costs less, and most models have all their effects in one site.
        first, is_a_stretch = self.places.item(0), (np.diff(self.places) == 1).all()
        places = slice(first, first + len(self.places)) if is_a_stretch else self.places
        z[..., places] = quantiles(self.laws[:, chains], scores)


def quantiles(laws: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Those at some normal scores. A law is a median, a scale, and a bend for each tail.

    With no bends it is normal, and with equal ones it is a shifted log-normal.
    """
    median, scale, lower, upper = laws
    # In place, since new arrays of a catalogue's size cost more than their arithmetic.
    bend = lower * (scores < 0)
    bend += upper * (scores >= 0)
    found = bend * scores
    np.expm1(found, out=found)
    found *= scale
    found /= bend
    found += median
    return found


def found(
    rng: np.random.Generator, energy: Energy, z: np.ndarray, offered: Sequence[np.ndarray]
) -> Effects | None:
    """The effects of one pool, whose positions are (parameter, chain).

    Each of `offered` has one place for each arm. Of those that depend on each other, as an arm's
    intercept and its slope do once it has rows, the first is taken.
    """
    places, arms = np.zeros(0, int), np.zeros(0, int)
    gradient = energy(z[None])[0, GRADIENT]
    for new in offered:
        is_coupled = _coupled(rng, energy, z, gradient, np.concatenate([places, new]))[new]
        places = np.concatenate([places, new[~is_coupled]])
        arms = np.concatenate([arms, (~is_coupled).nonzero()[0]])
    return Effects(places, arms, laws_at(energy, z, places)) if len(places) else None


def _coupled(
    rng: np.random.Generator,
    energy: Energy,
    z: np.ndarray,
    gradient: np.ndarray,
    places: np.ndarray,
) -> np.ndarray:
    """Whether each parameter's gradient changes with some other one among `places`.

    Each chain shifts another half of those, so one evaluation parts every pair.
    """
    is_shifted, sd = np.zeros(z.shape, bool), z.std(axis=1, keepdims=True)
    is_shifted[places] = rng.random((len(places), z.shape[1])) < 0.5
    change = energy((z + is_shifted * sd)[None])[0, GRADIENT] - gradient
    return ~(is_shifted | (abs(change) * sd <= _MOST_COUPLING)).all(axis=1)


def laws_at(energy: Energy, z: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Those of independent entries of one pool's positions, as `Effects` has them."""
    own, probe = z[places], z.copy()

    def slope(effects: np.ndarray) -> np.ndarray:
        probe[places] = effects
        return energy(probe[None])[0, GRADIENT][places].astype(z.dtype)

    laws, misfit = _bent(slope, *_normal(slope, own, own.std(axis=1, keepdims=True)))
    is_poor = ~(misfit < _POOR_FIT) | ~np.isfinite(laws).all(axis=0)
    laws[0, is_poor], laws[1, is_poor], laws[2:, is_poor] = own[is_poor], 0, _LEAST_BEND
    return np.ascontiguousarray(laws.mT)


def _normal(
    slope: Callable[[np.ndarray], np.ndarray], mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's steps, with the curvature from the energy's `slope` at one sd on either side."""
    for _ in range(_NORMAL_ROUNDS):
        below, above = sd * slope(mean - sd), sd * slope(mean + sd)
        curvature = np.maximum((above - below) / 2, _LONGEST_STEP**-2)
        step = ((above + below) / 2 / curvature).clip(-_LONGEST_STEP, _LONGEST_STEP)
        mean, sd = mean - sd * step, sd / np.sqrt(curvature)
    return mean, sd


def _bent(
    slope: Callable[[np.ndarray], np.ndarray], mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Laws under which the scores' energy has a standard normal's slope, and their misfits."""
    laws = np.array([mean, sd, *np.full((2, *sd.shape), _LEAST_BEND, sd.dtype)])
    for _ in range(_MOST_ROUNDS):
        misfits = np.array([_misfit(slope, laws, score) for score in _NODES.tolist()])
        steps = np.tensordot(_CORRECTION.astype(sd.dtype), misfits, 1)
        np.clip(steps, -_LONGEST_CORRECTIONS, _LONGEST_CORRECTIONS, steps)
        laws[0] += laws[1] * steps[0]
        laws[1] *= np.exp(steps[1])
        bends = laws[2:] + steps[2:]
        laws[2:] = np.copysign(np.maximum(abs(bends), _LEAST_BEND), bends)
        if not ((misfit := abs(misfits).max(axis=0)) > _GOOD_FIT).any():
            break
    return laws, misfit


def _misfit(
    slope: Callable[[np.ndarray], np.ndarray], laws: np.ndarray, score: float
) -> np.ndarray:
    median, scale, bend = laws[0], laws[1], laws[2 if score < 0 else 3]
    growth = np.expm1(bend * score)
    of_score = slope(median + scale * growth / bend) * scale * (1 + growth) - bend
    if abs(score) < 1:
        return of_score - score
    # A tail's slope can be many times too steep, and its logarithm is nearer to linear in the bend.
    return score * np.log(np.maximum(of_score / score, 0.2))
