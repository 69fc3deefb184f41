"""Finds a low point of an energy that may be any distance away, in units of any size.

A compiled energy evaluates all of a pool's chains at once. Here the chains serve as the trial steps
of one line search, which so spans many orders of magnitude in one call.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ppl_bandits.langevin.energy import ENERGY, GRADIENT

# A step along an axis is at most 2 to this power times the axis's scale.
FURTHEST_OCTAVE = 44
_NEAREST_OCTAVE = -16
_MEMORY = 24
# It ends once so many iterations in a row have each gained less than this.
_PATIENCE, _LEAST_GAIN = 3, 0.02
_MOST_ITERATIONS = 100


def along_axes(
    point: np.ndarray, downhill: np.ndarray, axes: np.ndarray, octaves: np.ndarray
) -> np.ndarray:
    """A column for each of `axes`, which is 2 ** its octave times `downhill` away along it."""
    trials = np.repeat(point[:, None], len(axes), axis=1)
    trials[axes, np.arange(len(axes))] += downhill[axes] * 2.0**octaves
    return trials


def finite_energies(at: np.ndarray) -> np.ndarray:
    """Those of one pool's evaluation, with infinity wherever any of it is not finite."""
    return np.where(np.isfinite(at[ENERGY] + at[GRADIENT].sum(axis=0)), at[ENERGY], np.inf)


def descended(
    rng: np.random.Generator,
    evaluate: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    scale: np.ndarray,
    axes: np.ndarray,
) -> np.ndarray:
    """The point that L-BFGS reaches from the lowest of `starts` (parameter, chain).

    Half of each iteration's trials go along some `axes` instead. A coordinate whose `scale` is far
    too small has next to no part in the quasi-Newton direction, and would never move.
    """
    trials, point, here = starts, starts[:, 0], np.full(2 + len(starts), np.inf)
    pairs, idle = deque[tuple[np.ndarray, np.ndarray]](maxlen=_MEMORY), 0
    along, across = starts.shape[1] // 2, starts.shape[1] - starts.shape[1] // 2
    # Most of the lengths are near 1, which is right once the curvature is known.
    lengths = 2 ** (np.sinh(9 * (np.arange(along) / along - 0.5)) / 2)
    for _ in range(_MOST_ITERATIONS):
        at = evaluate(trials)
        best = (energies := finite_energies(at)).argmin()
        gain = here[ENERGY] - energies[best]
        if gain > 0:
            step, change = trials[:, best] - point, at[GRADIENT, best] - here[GRADIENT]
            if gain < np.inf and step @ change > 0:
                pairs.append((step / scale, change * scale))
            point, here = trials[:, best], at[:, best]
        else:
            pairs.clear()
        idle = 0 if gain > _LEAST_GAIN else idle + 1
        if idle == _PATIENCE:
            break
        direction = -scale * _by_inverse_hessian(pairs, scale * here[GRADIENT])
        octaves = rng.uniform(_NEAREST_OCTAVE, FURTHEST_OCTAVE, across)
        downhill = -scale * np.sign(here[GRADIENT])
        sideways = along_axes(point, downhill, rng.choice(axes, across), octaves)
        trials = np.hstack([point[:, None] + direction[:, None] * lengths, sideways])
    return point


def _by_inverse_hessian(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], gradient: np.ndarray
) -> np.ndarray:
    """The two loops of L-BFGS, over pairs of a step and its change in the gradient."""
    if not pairs:
        return gradient / np.linalg.norm(gradient)
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ gradient / (step @ change))
        gradient = gradient - shares[-1] * change
    step, change = pairs[-1]
    found = gradient * (step @ change) / (change @ change)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        found = found + step * (share - change @ found / (step @ change))
    return found
