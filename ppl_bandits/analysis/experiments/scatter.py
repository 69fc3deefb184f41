"""How much more clusters of rows scatter than independent outcomes would.

A cluster is a user, a period, or a row of totals. An arm's design effect is the variance of its
mean as the clusters show it, over the variance that it would have if its outcomes were independent.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from ppl_bandits.analysis.experiments import periods
from ppl_bandits.analysis.experiments.groups import crossed, one_of_each, sum_around
from ppl_bandits.analysis.experiments.log_rows import LogRows

# Intervals lose their coverage to less scatter than a test can be sure of, so a hint widens them.
# The verdict's threshold has room for that much, and a false alarm would cost it many rows.
HINTED, CLEAR = 0.2, 0.01
# With fewer degrees of freedom, a test misses far more than that room, so the verdict heeds a hint
# from the periods. A false alarm then costs only the wait for more of them.
_FREEDOM_TO_BE_CLEAR = 4.5
# Under fewer, Student's quantile would widen the intervals until they showed only the prior.
_LEAST_FREEDOM = 2
_TINY = 1e-300

type Noise = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Clusters(NamedTuple):
    """Each array has a group for every row.

    Attributes
    ----------
    name
        What the clusters are, in words.
    groups
        The clusters themselves.
    blocks
        Rows that share a level, such as a day's base rate. It moves all arms, so it is no scatter.
    parts
        Rows that are known to go together, such as a user's. Only scatter beyond theirs counts.
    are_periods
        Whether they are stretches of time, of which an experiment that goes on gets more.
    """

    name: str
    groups: np.ndarray
    blocks: np.ndarray | None = None
    parts: np.ndarray | None = None
    are_periods: bool = False


class Scatter(NamedTuple):
    """Each arm's design effect and its degrees of freedom, and the test that there is none.

    The verdict allows for it if the `p_value` is under the `level`.
    """

    name: str
    effects: np.ndarray
    freedom: np.ndarray
    p_value: float
    level: float = CLEAR

    @property
    def is_hinted(self) -> bool:
        return self.p_value < HINTED

    @property
    def is_clear(self) -> bool:
        return self.p_value < self.level

    @property
    def widening(self) -> np.ndarray:
        """The factors on the arms' variances at which a normal 95% interval is Student's."""
        quantiles = stats.t.ppf(0.975, self.freedom.clip(_LEAST_FREEDOM))
        return self.effects * (quantiles / stats.norm.ppf(0.975)) ** 2

    def times(self, other: "Scatter") -> "Scatter":
        """With the scatter of larger clusters, of which these are the parts."""
        freedom, p_value = np.minimum(self.freedom, other.freedom), min(self.p_value, other.p_value)
        name, level = f"{self.name}, and {other.name}", max(self.level, other.level)
        return Scatter(name, self.effects * other.effects, freedom, p_value, level)


def widest(found: list[Scatter]) -> Scatter:
    return max(found, key=lambda scatter: scatter.widening.mean())


def measured(
    rows: LogRows, clusters: Clusters, kinds: np.ndarray, noise: Noise | None, n_arms: int
) -> Scatter:
    """That of the outcome that scatters most.

    Rows of one of the `kinds` have one mean, apart from their blocks' levels. Where totals hide the
    variance of an outcome, `noise` gives it from the rows' arms and their means.
    """
    found = []
    for rewards in rows.outcomes:
        # Levels may add to the arms' means or multiply them, and neither way is scatter.
        ways = [False, True] if clusters.blocks is not None and rewards.min() >= 0 else [False]
        fits = [_means(rewards, rows.sizes, kinds, clusters.blocks, way) for way in ways]
        own = [
            _of_residuals(rows, rewards, means, clusters, kinds, noise, n_arms) for means in fits
        ]
        found.append(min(own, key=lambda scatter: scatter.effects.mean()))
    return widest([x for x in found if x.is_clear] or found)


def _means(
    rewards: np.ndarray,
    sizes: np.ndarray,
    kinds: np.ndarray,
    blocks: np.ndarray | None,
    multiplies: bool,
) -> np.ndarray:
    if blocks is None:
        return sum_around(kinds, sizes * rewards) / sum_around(kinds, sizes)
    cells = periods.Cells.of(kinds, blocks, rewards, sizes)
    means, _, levels = periods.adjusted(cells, kinds.max() + 1, multiplies)
    return means[kinds] * levels[blocks] if multiplies else means[kinds] + levels[blocks]


def _of_residuals(
    rows: LogRows,
    rewards: np.ndarray,
    means: np.ndarray,
    clusters: Clusters,
    kinds: np.ndarray,
    noise: Noise | None,
    n_arms: int,
) -> Scatter:
    sizes, cells = rows.sizes, crossed(clusters.groups, rows.arms)
    residuals = np.where(np.isclose(rewards, means, 1e-9, 0), 0, rewards - means)
    in_kind = sum_around(kinds, sizes)
    in_block = np.inf if clusters.blocks is None else sum_around(clusters.blocks, sizes)

    def beyond_blocks(groups: np.ndarray) -> np.ndarray:
        own = groups if clusters.blocks is None else crossed(groups, clusters.blocks)
        return 1 - sum_around(own, sizes) / in_block

    def unfitted(groups: np.ndarray) -> np.ndarray:
        """The share of each group's variance that is left in residuals: one less its leverage."""
        left = (1 - sum_around(crossed(groups, kinds), sizes) / in_kind) * beyond_blocks(groups)
        return (np.bincount(groups, sizes * left) / np.bincount(groups, sizes)).round(9)

    # A cell's variance if its pieces were independent, and the part of its square that is certain.
    if clusters.parts is not None:
        pieces = crossed(cells, clusters.parts)
        own = np.bincount(pieces, sizes * residuals) ** 2 / unfitted(pieces).clip(1e-9)
        variances, certain = (np.bincount(one_of_each(pieces, cells), x) for x in (own, own**2))
    elif noise is not None:
        variances = np.bincount(cells, sizes * rows.weights * noise(rows.arms, means))
        certain = np.zeros(len(variances))
    else:
        left = (1 - rows.weights / in_kind) * (1 - rows.weights / in_block)
        own = (rows.weights * residuals) ** 2 / left.clip(1e-9)
        variances, certain = (np.bincount(cells, rows.counts * x) for x in (own, own**2))

    left = unfitted(cells)
    squares = np.where(left > 0, np.bincount(cells, sizes * residuals) ** 2, 0)
    expected, uncertain = left * variances, variances**2 - certain
    uncertain[uncertain < 1e-9 * certain] = 0
    # As in Pearson's test, each cell counts alike whatever its size.
    scales = 1 / np.bincount(cells, sizes * rows.weights)
    excess = scales @ (squares - expected)
    centre, spread = scales @ (left * np.sqrt(uncertain)), scales**2 @ (left * uncertain)
    if not spread > 0:
        pooled, pooled_freedom, p_value = 1.0, float(left.sum()), 1.0
    else:
        # The lesser of two averages, so that neither one large cell nor many small ones set it.
        pooled = min(1 + excess / (scales @ expected), squares.sum() / expected.sum())
        pooled_freedom = centre**2 / spread
        p_value = float(stats.chi2.sf(pooled_freedom * (1 + excess / centre), pooled_freedom))

    def by_arm(terms: np.ndarray) -> np.ndarray:
        return np.bincount(one_of_each(cells, rows.arms), terms, n_arms)

    shares = np.bincount(cells, sizes * beyond_blocks(cells)) * (left > 0)
    freedom = by_arm(shares) ** 2 / by_arm(shares**2).clip(_TINY) - 1
    effects = by_arm(squares) / np.where(by_arm(expected) > 0, by_arm(expected), np.inf)
    # An arm is taken to scatter no less than the rest, which also stand in if it has one cluster.
    freedom = np.where(freedom > 1e-6, freedom, pooled_freedom)
    level = HINTED if clusters.are_periods and freedom.max() < _FREEDOM_TO_BE_CLEAR else CLEAR
    return Scatter(clusters.name, effects.clip(max(pooled, 1)), freedom, p_value, level)
