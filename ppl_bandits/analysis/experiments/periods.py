"""Compares arms within periods, so that neither the split nor the base rate need be steady.

Two arms are compared as Mantel and Haenszel (1959) did: by a weighted sum of their differences in
the periods that they share. If the arms are equal, that sum has mean 0 however each period's split
was chosen from earlier ones.
"""

from typing import NamedTuple

import numpy as np
import pandas
from scipy import optimize, sparse, special

_SWEEPS, _TOLERANCE = 2000, 1e-9


class Cells(NamedTuple):
    """One entry for each arm in each period in which it has rows. `reach` bounds a row's pull."""

    arms: np.ndarray
    periods: np.ndarray
    sizes: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    reach: float

    @classmethod
    def of(
        cls, arms: np.ndarray, periods: np.ndarray, rewards: np.ndarray, counts: np.ndarray
    ) -> "Cells":
        arms, periods, rewards, counts = (x[counts > 0] for x in (arms, periods, rewards, counts))
        width = int(periods.max()) + 1
        places, keys = pandas.factorize(arms.astype(np.int64) * width + periods, sort=True)
        sizes = np.bincount(places, counts)
        means = np.bincount(places, counts * rewards) / sizes
        variances = np.bincount(places, counts * (rewards - means[places]) ** 2) / sizes
        centres = np.bincount(periods, counts * rewards) / np.bincount(periods, counts).clip(1e-300)
        reach = float(abs(rewards - centres[periods]).max())
        return cls(keys // width, keys % width, sizes, means, variances, reach)


def are_linked(arms: np.ndarray, periods: np.ndarray) -> bool:
    """Whether shared periods lead from every arm that has rows to every other."""
    served = sparse.csr_array((np.ones(len(arms)), (arms, periods)))
    return not np.ptp(sparse.csgraph.connected_components(served @ served.T)[1][arms])


class Contrasts(NamedTuple):
    """One arm against each arm: `total` over `weight` is its mean lead within periods."""

    total: np.ndarray
    weight: np.ndarray
    variance: np.ndarray
    periods: np.ndarray
    periods_ahead: np.ndarray

    @property
    def leads(self) -> np.ndarray:
        return self.total / self.weight.clip(1e-100)

    @property
    def lead_variances(self) -> np.ndarray:
        return self.variance / self.weight.clip(1e-100) ** 2

    @property
    def scores(self) -> np.ndarray:
        """The leads in standard errors."""
        return self.total / np.sqrt(self.variance).clip(1e-300)


def contrasts(cells: Cells, leader: int, n_arms: int) -> Contrasts:
    own = np.full(cells.periods.max() + 1, -1)
    own[cells.periods[cells.arms == leader]] = np.flatnonzero(cells.arms == leader)
    rivals = np.flatnonzero((own[cells.periods] >= 0) & (cells.arms != leader))
    leaders = own[cells.periods[rivals]]
    n, m = cells.sizes[leaders], cells.sizes[rivals]
    x, y = cells.means[leaders], cells.means[rivals]
    u, v = cells.variances[leaders], cells.variances[rivals]
    weights = n * m / (n + m)
    # The variance under one shared law, or under each arm's own if that is more.
    pooled = (n * u + m * v + weights * (x - y) ** 2) / np.maximum(n + m - 1, (n + m) / 2)
    apart = weights * (u / (n - 1).clip(1) + v / (m - 1).clip(1))

    def by_arm(terms: np.ndarray) -> np.ndarray:
        return np.bincount(cells.arms[rivals], terms, n_arms)

    return Contrasts(
        total=by_arm(weights * (x - y)),
        weight=by_arm(weights),
        variance=by_arm(weights * np.maximum(pooled, apart)),
        periods=by_arm(np.ones_like(x)),
        periods_ahead=by_arm(x > y),
    )


def evidence(found: Contrasts, reach: float, epsilon: float) -> np.ndarray:
    """Minus the log of Bennett's bound on the chance of such a lead over an arm that is better.

    It is half the squared score for large samples, and far less where a few rare rewards decide.
    """
    lead, variance = (found.total + epsilon * found.weight).clip(0), found.variance.clip(1e-300)
    ratio = (reach * lead / variance).clip(1e-4, 1e100)
    shrinking = 2 * (special.xlog1py(1 + ratio, ratio) - ratio) / ratio**2
    return np.where(found.variance > 0, lead**2 / (2 * variance) * shrinking, 0)


class Adjustment(NamedTuple):
    """Each arm's mean reward as it would be over the whole log's mix of periods.

    `worth` is the share of its rows' information that is left once the periods' levels are unknown.
    `shifts` are those levels, for a model in which they add.
    """

    means: np.ndarray
    worth: np.ndarray
    shifts: np.ndarray


def adjusted(cells: Cells, n_arms: int, multiplies: bool) -> Adjustment:
    """Fits a level for each period and one for each arm, by turns."""
    arms, periods, sizes, means = cells[:4]
    by_arm, by_period = np.bincount(arms, sizes, n_arms), np.bincount(periods, sizes)

    def fitted(keys: np.ndarray, others: np.ndarray, length: int) -> np.ndarray:
        if multiplies:
            exposure = np.bincount(keys, sizes * others, length)
            return np.bincount(keys, sizes * means, length) / exposure.clip(1e-300)
        return np.bincount(keys, sizes * (means - others), length) / np.bincount(
            keys, sizes, length
        ).clip(1e-300)

    levels = np.full(len(by_period), float(multiplies))
    for _ in range(_SWEEPS):
        before, found = levels, fitted(arms, levels[periods], n_arms)
        levels = fitted(periods, found[arms], len(levels))
        centre = np.average(levels, weights=by_period)
        levels = levels / (centre or 1) if multiplies else levels - centre
        if abs(levels - before).max() <= _TOLERANCE * abs(levels).max():
            break
    within = np.bincount(arms, sizes * (1 - sizes / by_period[periods]), n_arms)
    worth = within / (by_arm * (1 - by_arm / by_arm.sum())).clip(1e-300)
    return Adjustment(fitted(arms, levels[periods], n_arms), worth.clip(1e-9, 1), levels)


def tilted(rewards: np.ndarray, counts: np.ndarray, mean: float) -> np.ndarray:
    """The weights nearest to 1 under which some rewards have that mean, as far as they can."""
    if not (span := np.ptp(rewards)):
        return np.ones(len(rewards))
    scaled = (rewards - rewards.min()) / span
    goal = np.clip((mean - rewards.min()) / span, 1e-9, 1 - 1e-9)

    def weights(slope: float) -> np.ndarray:
        found = np.exp(slope * (scaled - (slope > 0))).clip(1e-200)
        return found * counts.sum() / (found @ counts)

    def excess(slope: float) -> float:
        return np.average(scaled, weights=weights(slope) * counts) - goal

    if excess(-1e4) * excess(1e4) > 0:
        return weights(-1e4 if excess(0) > 0 else 1e4)
    return weights(optimize.brentq(excess, -1e4, 1e4))
