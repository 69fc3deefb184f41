"""The chance that an arm has the highest value, which is Thompson sampling's of choosing it."""

import numpy as np

_MOST_NODES = 128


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
    if not (tied := np.count_nonzero(ties.any(axis=1))):
        wins = below.prod(axis=0)
    else:
        nodes, shares = np.polynomial.legendre.leggauss(min(tied // 2 + 1, _MOST_NODES))
        wins = shares / 2 @ [(below + ties * (1 + node) / 2).prod(axis=0) for node in nodes]
    return min(float(np.diff(cumulative[arm]) @ wins), 1.0)
