"""The chance that an arm has the highest value, which is Thompson sampling's of choosing it."""

import numpy as np
from scipy import special

from ppl_bandits.families.base import ValueLaws

_MOST_NODES = 128
# Normal scores of the arm's own value, and how a step between two of them is split if it is steep.
_SCORES, _STEEP, _PARTS, _MOST_SPLITS = np.linspace(-8, 8, 129), 0.15, np.arange(1, 8) / 8, 6


def chances_of_best(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """How often each arm, on the last axis, is the highest. Ties share a draw."""
    values = values.reshape(-1, values.shape[-1])
    highest = values == values.max(axis=1, keepdims=True)
    return np.average(highest / highest.sum(axis=1, keepdims=True).clip(1), 0, weights)


def chance_if_independent(values: np.ndarray, weights: np.ndarray, arm: int) -> float:
    """The chance that an arm is highest, if each takes one of its column's values by weight.

    A tie is shared equally. That is as if each arm had a uniform number to break it, and the
    integral over the arm's own number is a polynomial's, which quadrature finds exactly.
    """
    order, columns = np.argsort(values.T, axis=1), np.arange(values.shape[1])[:, None]
    ordered, cumulative = values.T[columns, order], np.zeros((len(order), len(values) + 1))
    np.cumsum(weights.T[columns, order], axis=1, out=cumulative[:, 1:])
    own, rivals = ordered[arm], columns[columns != arm]
    below, up_to = (
        cumulative[
            rivals[:, None],
            np.array([ordered[b].searchsorted(own, side) for b in rivals], int).reshape(
                -1, len(own)
            ),
        ]
        for side in ("left", "right")
    )
    ties = up_to - below
    if not (tied := int(ties.any(axis=1).sum())):
        wins = below.prod(axis=0)
    else:
        nodes, shares = np.polynomial.legendre.leggauss(min(tied // 2 + 1, _MOST_NODES))
        wins = shares / 2 @ [(below + ties * (1 + node) / 2).prod(axis=0) for node in nodes]
    return min(float(np.diff(cumulative[arm]) @ wins), 1.0)


def chance_by_quadrature(laws: ValueLaws, arm: int, rivals: np.ndarray) -> float:
    """The mean, over an arm's value, of the chance that all of its rivals lie below."""

    def all_below(scores: np.ndarray) -> np.ndarray:
        own = laws.quantile(special.ndtr(scores), *(x[arm] for x in laws.parameters))
        return laws.cdf(own, *(x[rivals, None] for x in laws.parameters)).prod(axis=0)

    scores, wins = _SCORES, all_below(_SCORES)
    for _ in range(_MOST_SPLITS):
        if not len(steep := np.flatnonzero(np.diff(wins) > _STEEP)):
            break
        # With its neighbours, so that the nodes' spacing changes only where the curve is flat.
        steep = np.unique(np.clip(steep[:, None] + [-1, 0, 1], 0, len(scores) - 2))
        added = (scores[steep, None] + np.diff(scores)[steep, None] * _PARTS).ravel()
        order = np.argsort(scores := np.append(scores, added))
        scores, wins = scores[order], np.append(wins, all_below(added))[order]
    density = np.exp(-(scores**2) / 2)
    return float(np.trapezoid(wins * density, scores) / np.trapezoid(density, scores))
