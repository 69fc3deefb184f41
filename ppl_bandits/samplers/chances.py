"""The chance that an arm has the highest value, which is Thompson sampling's of choosing it."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import starmap
from operator import add, sub
from typing import Any

import numpy as np

from ppl_bandits.families.value_laws import ValueLaws

_MOST_NODES = 128
# Quadrature's nodes are evenly spaced within so many widths of the middle. Further out, each step
# adds this share to the distance.
_EVEN_WIDTHS, _STEP = 5.0, 0.06
# The integral over the step up to a node, from the cubic through the four nearest.
_STEP_WEIGHTS = np.array([-1, 13, 13, -1]) / 24


def chances_of_best(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """How often each arm, on the last axis, is the highest. Ties share a draw."""
    values = values.reshape(-1, values.shape[-1])
    highest = values == values.max(axis=1, keepdims=True)
    return np.average(highest / highest.sum(axis=1, keepdims=True).clip(1), 0, weights)


def chance_if_independent(values: np.ndarray, weights: np.ndarray, arm: int) -> float:
    """The chance that an arm is highest, if each takes one of its row's values by weight.

    A tie is shared equally. That is as if each arm had a uniform number to break it, and the
    integral over the arm's own number is a polynomial's, which quadrature finds exactly.
    """
    order = values.argsort(axis=1)
    order += np.arange(0, values.size, values.shape[1])[:, None]
    ordered, shares = values.take(order), weights.take(order)
    cumulative = np.zeros((len(values), values.shape[1] + 1))
    np.add.accumulate(shares, 1, out=cumulative[:, 1:])
    own, wins, tied = ordered[arm], shares[arm], []
    for rival, theirs in enumerate(ordered):
        if rival != arm:
            places = theirs.searchsorted(own)
            below = cumulative[rival].take(places)
            if np.count_nonzero(theirs.take(places, mode="clip") == own):
                tied.append((below, cumulative[rival, theirs.searchsorted(own, "right")] - below))
            else:
                wins *= below
    if tied:
        nodes, sizes = _legendre(min(len(tied) // 2 + 1, _MOST_NODES))
        wins *= (
            sizes / 2 @ math.prod(below + ties * (1 + nodes[:, None]) / 2 for below, ties in tied)
        )
    return min(np.add.reduce(wins).item(), 1.0)


_legendre = lru_cache(_MOST_NODES)(np.polynomial.legendre.leggauss)


@lru_cache(256)
def _nodes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """So many on each side of 0, ever further apart, and the logarithms of their spacings."""
    steps = _STEP * np.arange(-count, count + 1)
    return _EVEN_WIDTHS * np.sinh(steps), np.log(np.cosh(steps))


def chance_by_quadrature(laws: ValueLaws, arm: int) -> float | None:
    """The mean, over an arm's value, of the chance that all the others lie below.

    One grid serves all the arms that could be best. It is finest at the narrowest of them, and
    wider ones need less, so its size grows only with the logarithm of their ratio. It is None
    if a law is not finite.
    """
    rows = tuple(map(tuple, laws.parameters.tolist()))
    return _integrated(laws.log_density, laws.extent, rows, arm)


# While rewards are late, the same laws serve many decisions.
@lru_cache(16)
def _integrated(
    log_density: Callable[..., np.ndarray], extent: Callable[..., Any], rows: Any, arm: int
) -> float | None:
    centres, widths, reaches = zip(*starmap(extent, rows), strict=True)
    if not math.isfinite(sum(centres) + sum(reaches)):
        return None
    lowest_best = max(map(sub, centres, reaches))
    rivals = [b for b, x in enumerate(map(add, centres, reaches)) if x >= lowest_best and b != arm]
    if not rivals:
        return 1.0
    arms = [arm, *rivals]
    narrowest = min(arms, key=widths.__getitem__)
    middle, unit = centres[narrowest], widths[narrowest]
    furthest = max(abs(centres[b] - middle) + reaches[b] for b in arms)
    nodes, log_spacings = _nodes(int(math.asinh(furthest / unit / _EVEN_WIDTHS) / _STEP) + 2)
    logs = log_density(middle + unit * nodes, *np.array([rows[b] for b in arms]).T[..., None])
    logs += log_spacings
    logs -= np.maximum.reduce(logs, 1, keepdims=True)
    masses = np.exp(logs, out=logs)
    steps = np.correlate(masses.ravel(), _STEP_WEIGHTS, "same").reshape(masses.shape)
    below = np.add.accumulate(steps, 1)
    below[0, :-1] = masses[0, :-1]
    below = below[:, :-1] / below[:, -1:]
    chance = np.add.reduce(np.multiply.reduce(below)).item()
    return min(max(round(chance, 12), 0.0), 1.0)
