"""The chance that an arm's value is the highest, or the next, as in Thompson sampling."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import starmap
from operator import add, sub
from typing import Any

import numpy as np

from ppl_bandits.families.value_laws import ValueLaws

# For independent arms, the work grows with the cube of a slate's length. Longer ones are counted.
LONGEST_SLATE = 32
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


def chance_if_joint(values: np.ndarray, weights: np.ndarray, arm: int, position: int = 0) -> float:
    """The chance that an arm has so many above it, if all take one of the rows by weight."""
    own = values[:, arm, None]
    above, level = (np.count_nonzero(x, axis=1) for x in (values > own, values == own))
    can_stand = (above <= position) & (position < above + level)
    return min(weights.dot(can_stand / level.clip(1)).item(), 1.0)


def _with_rivals(tally: np.ndarray, belows: Iterable[np.ndarray]) -> np.ndarray:
    """The chances that 0, 1, 2 and so on rivals lie above some values, on the first axis.

    `tally` has those so far. Each of `belows` is one more rival's chance of lying below them.
    """
    for below in belows:
        before, tally = tally, tally * below
        if len(tally) > 1:
            tally[1:] += (before * (1 - below))[:-1]
    return tally


def chance_if_independent(
    values: np.ndarray, weights: np.ndarray, arm: int, position: int = 0
) -> float:
    """The same, if each arm takes one of its own row's values by weight.

    A tie is shared equally. That is as if each arm had a uniform number to break it, and the
    integral over the arm's own number is a polynomial's, which quadrature finds exactly.
    """
    order = values.argsort(axis=1)
    order += np.arange(0, values.size, values.shape[1])[:, None]
    ordered, shares = values.take(order), weights.take(order)
    cumulative = np.zeros((len(values), values.shape[1] + 1))
    np.add.accumulate(shares, 1, out=cumulative[:, 1:])
    own, tally, apart, tied = ordered[arm], np.zeros((position + 1, values.shape[1])), [], []
    tally[0] = shares[arm]
    for rival, theirs in enumerate(ordered):
        if rival != arm:
            places = theirs.searchsorted(own)
            below = cumulative[rival].take(places)
            if np.count_nonzero(theirs.take(places, mode="clip") == own):
                tied.append((below, cumulative[rival, theirs.searchsorted(own, "right")] - below))
            else:
                apart.append(below)
    tally = _with_rivals(tally, apart)
    if tied:
        nodes, sizes = _legendre(min(len(tied) // 2 + 1, _MOST_NODES))
        belows = (below + ties * (1 + nodes[:, None]) / 2 for below, ties in tied)
        tally = sizes / 2 @ _with_rivals(tally[:, None], belows)
    return min(max(np.add.reduce(tally[position]).item(), 0.0), 1.0)


_legendre = lru_cache(_MOST_NODES)(np.polynomial.legendre.leggauss)


@lru_cache(256)
def _nodes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """So many on each side of 0, ever further apart, and the logarithms of their spacings."""
    steps = _STEP * np.arange(-count, count + 1)
    return _EVEN_WIDTHS * np.sinh(steps), np.log(np.cosh(steps))


def chances_by_quadrature(laws: ValueLaws, slate: Sequence[int]) -> Sequence[float] | None:
    """The mean, over each arm's value, of the chance that as many lie above as do in the `slate`.

    One grid serves all the arms that could be in it. It is finest at the narrowest of them, and
    wider ones need less, so its size grows only with the logarithm of their ratio. It is None
    if a law is not finite.
    """
    rows = tuple(map(tuple, laws.parameters.tolist()))
    return _integrated(laws.log_density, laws.extent, rows, tuple(slate))


# While rewards are late, the same laws serve many decisions.
@lru_cache(16)
def _integrated(
    log_density: Callable[..., np.ndarray],
    extent: Callable[..., Any],
    rows: Any,
    slate: Sequence[int],
) -> Sequence[float] | None:
    centres, widths, reaches = zip(*starmap(extent, rows), strict=True)
    if not math.isfinite(sum(centres) + sum(reaches)):
        return None
    length, lows = len(slate), map(sub, centres, reaches)
    lowest = max(lows) if length == 1 else heapq.nlargest(length, lows)[-1]
    rivals = (b for b, x in enumerate(map(add, centres, reaches)) if x >= lowest and b not in slate)
    if len(arms := [*slate, *rivals]) == 1:
        return (1.0,)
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
    masses, below = masses[:length, :-1] / below[:length, -1:], below[:, :-1] / below[:, -1:]
    if length == 1:
        chances = [masses[0].dot(np.multiply.reduce(below[1:]))]
    else:
        of_rest = _with_rivals(np.eye(length, 1) * np.ones(below.shape[1]), below[length:])
        chances = [
            masses[j].dot(_with_rivals(of_rest[: j + 1], np.delete(below[:length], j, 0))[j])
            for j in range(length)
        ]
    return tuple(min(max(round(chance.item(), 12), 0.0), 1.0) for chance in chances)
