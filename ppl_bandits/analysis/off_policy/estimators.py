"""A policy's value from logged rows: IPS, self-normalised IPS, and doubly robust estimates.

A row's *ratio* is the policy's chance of the logged arm over the logger's. The doubly robust
estimate (Dudík, Langford and Li 2011) weights each row by how steady earlier ratios were, which is
the idea of Hadad et al. (2021) and Zhan et al. (2021) for logs that a learning agent made.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import stats

_FIRST_STRETCH, _GROWTH = 8, 1.2
# The variance of the ratios is judged on the latest rows that hold this many which the policy
# shares.
_FEWEST_SHARED = 3


class Predictions(NamedTuple):
    """For each row: the policy's chance of the logged arm, and two predicted rewards.

    Those are of the logged arm, and of the policy as a whole. Each comes from earlier rows alone.
    `variance` is what sampling the policy's chances adds to that of an estimate.
    """

    chances: np.ndarray
    logged: np.ndarray
    overall: np.ndarray
    variance: float = 0.0


class Interval(NamedTuple):
    estimate: float
    lower: float
    upper: float


class Robust(NamedTuple):
    """The doubly robust estimate, with each row's part in its error.

    `mean_ratio` should be 1, and `range` is that of the rewards.
    """

    estimate: float
    influence: np.ndarray
    added_variance: float
    effective_rows: float
    mean_ratio: float
    ratio_error: float
    range: tuple[float, float]

    def unseen(self, errors: float) -> float:
        """The share of the policy's choices that the log lacks, beyond so many standard errors."""
        return max(1 - self.mean_ratio - errors * self.ratio_error, 0) if self.effective_rows else 1

    def margins(self, level: float, others: np.ndarray | float = 0) -> tuple[float, float]:
        """How far the truth may lie below and above, in a difference from the influence `others`.

        As in Wilson's interval, a few unseen rows at either end of the rewards' range are allowed
        for. Choices that the log lacks may have earned anything in that range.
        """
        z = stats.norm.ppf(0.5 + level / 2)
        t = stats.t.ppf(0.5 + level / 2, max(self.effective_rows - 1, 1) + 1)
        spread = t**2 * (np.sum((self.influence - others) ** 2) + self.added_variance)

        def margin(room: float) -> float:
            pull = max(room, 0) * z**2 / 2 / (self.effective_rows + z**2)
            return float(pull + (pull**2 + spread) ** 0.5 + self.unseen(z) * max(room, 0))

        return margin(self.estimate - self.range[0]), margin(self.range[1] - self.estimate)

    def interval(self, level: float) -> Interval:
        if not self.effective_rows:
            return Interval(np.nan, *self.range)
        (below, above), centre = self.margins(level), self.estimate
        if self.range == (0, 1):
            return Interval(*np.clip([centre, centre - below, centre + above], 0, 1).tolist())
        return Interval(centre, centre - below, centre + above)


def _normal(estimate: float, influence: np.ndarray, level: float) -> Interval:
    margin = float(stats.norm.ppf(0.5 + level / 2) * np.linalg.norm(influence))
    return Interval(float(estimate), estimate - margin, estimate + margin)


def ips(ratios: np.ndarray, rewards: np.ndarray, level: float) -> Interval:
    scores = ratios * rewards
    return _normal(scores.mean(), (scores - scores.mean()) / len(scores), level)


def snips(ratios: np.ndarray, rewards: np.ndarray, level: float) -> Interval:
    if not (total := ratios.sum()):
        return Interval(np.nan, np.nan, np.nan)
    estimate = ratios @ rewards / total
    return _normal(estimate, ratios * (rewards - estimate) / total, level)


def stretches(size: int, first: int, growth: float) -> list[tuple[int, int]]:
    """Consecutive stretches of rows, each of which makes them `growth` times as many."""
    edges = [0]
    while edges[-1] < size:
        edges.append(min(max(edges[-1] + first, int(edges[-1] * growth)), size))
    return list(pairwise(edges))


def stabilising_weights(ratios: np.ndarray) -> np.ndarray:
    """For each row, one over the root mean square of the ratios, as earlier rows foretell it."""
    weights, shared = np.ones(len(ratios)), np.flatnonzero(ratios)
    for start, stop in stretches(len(ratios), _FIRST_STRETCH, _GROWTH)[1:]:
        earlier = shared[: shared.searchsorted(start)]
        recent = ratios[
            earlier[min(earlier.searchsorted(start // 2), max(len(earlier) - _FEWEST_SHARED, 0)) :]
        ]
        # A long silence means that the logger has all but given up the policy's arms.
        silence = start - (earlier[-1] + 1 if len(earlier) else 0)
        square = max(recent @ recent / (recent.sum() or 1), silence / _FEWEST_SHARED, 1)
        weights[start:stop] = square**-0.5
    return weights


def earlier_means(rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the weighted mean of those before it, or else the plain mean of those."""
    plain = np.append(0, rewards.cumsum()[:-1]) / np.arange(len(rewards)).clip(1)
    totals, sums = (np.append(0, x.cumsum()[:-1]) for x in (weights, weights * rewards))
    return (sums + plain) / (totals + 1)


def doubly_robust(ratios: np.ndarray, rewards: np.ndarray, predicted: Predictions) -> Robust:
    weights, is_binary = stabilising_weights(ratios), np.isin(rewards, (0, 1)).all()
    ends = (0.0, 1.0) if is_binary else (float(rewards.min()), float(rewards.max()))
    # The first row has no prediction, which would count against it if rewards are far from 0.
    if len(weights) > 1:
        weights[0] = 0
    weights /= weights.sum()
    if not (mean_ratio := float(weights @ ratios)):
        return Robust(np.nan, np.zeros_like(weights), 0, 0, 0, 0, ends)
    shares, residuals = weights * ratios / mean_ratio, rewards - predicted.logged
    # What is left of the predictions' errors is measured where the policy and the log agree.
    direct, correction = weights @ predicted.overall, shares @ residuals
    influence = weights * (predicted.overall - direct) + shares * (residuals - correction)
    ratio_error = float(np.linalg.norm(weights * (ratios - mean_ratio)))
    effective = float(1 / (shares @ shares))
    return Robust(
        float(direct + correction),
        influence,
        predicted.variance,
        effective,
        mean_ratio,
        ratio_error,
        ends,
    )
