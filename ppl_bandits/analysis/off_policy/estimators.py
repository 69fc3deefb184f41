"""A policy's value from logged rows: IPS, self-normalised IPS, and doubly robust estimates.

A row's *ratio* is the policy's chance of the logged arm over the logger's. The doubly robust
estimate (Dudík, Langford and Li 2011) gives every row the same weight, so that it is of the
policy's mean over the whole log however the rewards drift. Rows are taken a block at a time, which
keeps the work in the processor's cache.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from ppl_bandits.analysis.off_policy.scatter import SLATE, Excess, Grouping, Tally, largest

_BLOCK = 2**14


class Block(NamedTuple):
    """Some rows, with two predictions of each one's reward that come from earlier rows alone.

    `fitted` is for the logged arm, and `overall` for the policy as a whole.
    """

    rows: slice
    ratios: np.ndarray
    rewards: np.ndarray
    fitted: np.ndarray
    overall: np.ndarray


class Predictions(NamedTuple):
    """`blocks` passes over the log. Sampling the policy's chances adds `variance` to a mean."""

    blocks: Callable[[], Iterator[Block]]
    variance: float = 0.0


class Interval(NamedTuple):
    estimate: float
    lower: float
    upper: float


def slices(size: int) -> list[slice]:
    return [slice(start, min(start + _BLOCK, size)) for start in range(0, size, _BLOCK)]


def normal_quantile(level: float) -> float:
    return float(special.ndtri(0.5 + level / 2))


class Means(NamedTuple):
    """Over the rows of a log. `range` is that of the rewards.

    `departure` is the share of the logged choices that the policy would not have made, and
    `placed_departure` the same with each row counted by its place in the log.
    """

    size: int
    range: tuple[float, float]
    reward: float
    ratio: float
    squared_ratio: float
    weighted_reward: float
    weighted_residual: float
    overall: float
    departure: float
    placed_departure: float

    @classmethod
    def of(cls, predicted: Predictions) -> "Means":
        size, sums, lowest, highest, is_binary = 0, np.zeros(8), np.inf, -np.inf, True
        for rows, ratios, rewards, fitted, overall in predicted.blocks():
            size, departures = rows.stop, _departures(ratios)
            lowest, highest = min(lowest, rewards.min()), max(highest, rewards.max())
            is_binary = is_binary and bool(((rewards == 0) | (rewards == 1)).all())
            sums += [
                rewards.sum(),
                ratios.sum(),
                ratios @ ratios,
                ratios @ rewards,
                ratios @ (rewards - fitted),
                overall.sum(),
                departures.sum(),
                departures @ np.arange(rows.start + 0.5, rows.stop),
            ]
        ends = (0.0, 1.0) if is_binary else (float(lowest), float(highest))
        return cls(size, ends, *(sums / size).tolist())

    @property
    def effective_rows(self) -> float:
        return self.size * self.ratio**2 / (self.squared_ratio or 1)

    @property
    def abandonment(self) -> float:
        """0 if the logger went on trying other arms than the policy's, and 1 if it soon stopped."""
        if not self.departure:
            return 0.0
        return max(1 - 2 * self.placed_departure / (self.departure * self.size), 0)

    @property
    def self_normalised(self) -> float:
        return self.weighted_reward / self.ratio if self.ratio else np.nan

    @property
    def correction(self) -> float:
        """What is left of the predictions' errors, measured where the policy and the log agree."""
        return self.weighted_residual / self.ratio if self.ratio else np.nan

    @property
    def doubly_robust(self) -> float:
        return self.overall + self.correction

    def influence(self, block: Block) -> np.ndarray:
        """Each row's part in the error of the doubly robust estimate."""
        residuals = block.rewards - block.fitted - self.correction
        return (block.overall - self.overall + block.ratios / self.ratio * residuals) / self.size

    def influence_on_gain(self, block: Block, influence: np.ndarray) -> np.ndarray:
        """The same for its gain over the log.

        That gain is to be expected only in rows where the log departs from the policy. Otherwise a
        logger that changes would pass for rewards that scatter.
        """
        gain = self.doubly_robust - self.reward
        uneven = _departures(block.ratios) / self.departure - 1 if self.departure else 0
        return influence - (block.rewards - self.reward + gain * uneven) / self.size


def _departures(ratios: np.ndarray) -> np.ndarray:
    return np.maximum(1 - ratios, 0)


class Robust(NamedTuple):
    """The doubly robust estimate, with the tallies of its error and of those of related means.

    `gain` is for the estimate less the log's mean reward, and `ratios` for the mean ratio, which
    should be 1. `plain` has the variances of IPS and of self-normalised IPS.
    """

    predicted: Predictions
    means: Means
    level: float
    value: Tally
    gain: Tally
    ratios: Tally
    plain: tuple[float, float]

    @classmethod
    def of(cls, predicted: Predictions, groupings: Sequence[Grouping], level: float) -> "Robust":
        means = Means.of(predicted)
        # The target is the mean over the log's own periods, so their level is no part of its error.
        value = Tally([grouping for grouping in groupings if grouping.unit is not None])
        gain, ratios, ips, snips = Tally(groupings), Tally(groupings), Tally(), Tally()
        for block in predicted.blocks() if means.ratio else ():
            rows, shares = block.rows, block.ratios / means.size
            value.add(rows, influence := means.influence(block))
            gain.add(rows, means.influence_on_gain(block, influence))
            ratios.add(rows, shares - 1 / means.size)
            ips.add(rows, shares * block.rewards - means.weighted_reward / means.size)
            snips.add(rows, shares / means.ratio * (block.rewards - means.self_normalised))
        return cls(predicted, means, level, value, gain, ratios, (ips.variance, snips.variance))

    def of_parts(self, parts: Sequence[np.ndarray]) -> Iterator["Robust"]:
        """The same for each of some sets of rows, of which none has two rows of one slate."""
        columns = [
            np.concatenate(x) for x in zip(*(x[1:] for x in self.predicted.blocks()), strict=True)
        ]
        everything = slice(0, self.means.size)
        coded = [(x, x.codes(everything)) for x in self.gain.groupings if x.unit != SLATE]
        for rows in parts:
            block = Block(slice(0, len(rows)), *(column[rows] for column in columns))
            predicted = self.predicted._replace(blocks=partial(iter, [block]))
            groupings = [x._replace(codes=codes[rows].__getitem__) for x, codes in coded]
            yield Robust.of(predicted, groupings, self.level)

    @property
    def ratio_error(self) -> float:
        excess = self.ratios.excess(self.level, of_periods=False)
        return (self.ratios.variance + excess.variance) ** 0.5

    @property
    def excess(self) -> Excess:
        """What users and periods add to the variance of the estimate."""
        of_gain, ours, theirs = (
            self.gain.excess(self.level),
            self.value.variance,
            self.gain.variance,
        )
        # A good reward model leaves the estimate less noisy than the gain, and so its scatter too.
        share = ours / theirs if ours < theirs else 1
        scaled = of_gain._replace(variance=share * of_gain.variance)
        return largest(self.value.excess(self.level), scaled)

    def unseen(self, errors: float) -> float:
        """The share of the policy's choices that the log lacks, beyond so many standard errors."""
        return max(1 - self.means.ratio - errors * self.ratio_error, 0)

    def margins(self, variance: float, excess: float) -> tuple[float, float]:
        """How far the truth may lie below and above, for an error of this variance between rows.

        As in Wilson's interval, a few unseen rows at either end of the rewards' range are allowed
        for. Choices that the log lacks may have earned anything in that range.
        """
        z, rows = normal_quantile(self.level), self.means.effective_rows
        t = special.stdtrit(max(rows, 2), 0.5 + self.level / 2)
        spread = t**2 * (variance + self.predicted.variance) + z**2 * excess
        unseen = self.unseen(z)

        def margin(room: float) -> float:
            pull = max(room, 0) * z**2 / 2 / (rows + z**2)
            return float(pull + (pull**2 + spread) ** 0.5 + unseen * max(room, 0))

        estimate, (lowest, highest) = self.means.doubly_robust, self.means.range
        return margin(estimate - lowest), margin(highest - estimate)

    def interval(self) -> Interval:
        if not self.means.ratio:
            return Interval(np.nan, *self.means.range)
        centre = self.means.doubly_robust
        below, above = self.margins(self.value.variance, self.excess.variance)
        if self.means.range == (0, 1):
            return Interval(*np.clip([centre, centre - below, centre + above], 0, 1).tolist())
        return Interval(centre, centre - below, centre + above)

    def interval_of_gain(self) -> Interval:
        """The policy's mean reward less the log's. The two share rows, and so share some noise."""
        logged, (lowest, highest) = self.means.reward, self.means.range
        if not self.means.ratio:
            return Interval(np.nan, lowest - logged, highest - logged)
        gain = self.means.doubly_robust - logged
        # A learning logger gives up on the other arms just when they have been unlucky, which
        # flatters the policy as peeking does. The allowance for that is measured, and not proven.
        variance = self.gain.variance * (1 + self.means.abandonment)
        below, above = self.margins(variance, self.gain.excess(self.level).variance)
        return Interval(gain, gain - below, gain + above)

    def plain_intervals(self) -> dict[str, Interval]:
        estimates = {"ips": self.means.weighted_reward, "snips": self.means.self_normalised}
        margins = [normal_quantile(self.level) * variance**0.5 for variance in self.plain]
        return {
            name: Interval(estimate, estimate - margin, estimate + margin)
            for (name, estimate), margin in zip(estimates.items(), margins, strict=True)
        }


def difference(own: Robust, other: Robust) -> Interval:
    """One estimate less another from the same rows. Each brings its allowance for unseen rows."""
    tally = Tally(own.gain.groupings)
    for ours, theirs in zip(own.predicted.blocks(), other.predicted.blocks(), strict=True):
        tally.add(ours.rows, own.means.influence(ours) - other.means.influence(theirs))
    excess = tally.excess(own.level).variance
    below, above = own.margins(tally.variance, excess)
    lower, higher = other.margins(tally.variance, excess)
    gap = own.means.doubly_robust - other.means.doubly_robust
    return Interval(gap, gap - below - higher, gap + above + lower)


class EarlierMeans:
    """For each row, the weighted mean of those before it, or else the plain mean of those.

    The log's first row stands for itself, since any other guess could be far from all rewards.
    """

    def __init__(self) -> None:
        self._rows, self._sums = 0, [0.0, 0.0, 0.0]

    def of_next(self, rewards: np.ndarray, weights: np.ndarray) -> np.ndarray:
        columns = zip(self._sums, (rewards, weights * rewards, weights), strict=True)
        running = [np.append(before, column).cumsum() for before, column in columns]
        plain, weighted, totals = (column[:-1] for column in running)
        plain = plain / np.maximum(np.arange(self._rows, self._rows + len(rewards)), 1)
        if not self._rows:
            plain[0] = rewards[0]
        self._rows, self._sums = self._rows + len(rewards), [column[-1] for column in running]
        return (weighted + plain) / (totals + 1)
