"""The variance of a sum over rows, where the rows of one user or one period may go together.

The variance between groups is the cluster-robust one (Liang and Zeger 1986). It never takes the
place of a larger variance between rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

# Periods are few, so their variance is itself noisy, and to use it always would cost a steady log
# a third more rows. It is used if steady rows would scatter as much with at most this chance.
_CHANCE_OF_STEADY = 0.1
_LEAST_FREEDOM = 2


class Grouping(NamedTuple):
    """Rows in `count` groups, of which `codes` gives those of some rows.

    The groups are periods in order of time, or else the units of the column `unit`.
    """

    count: int
    codes: Callable[[slice], np.ndarray]
    unit: str | None = None


class Excess(NamedTuple):
    """What a grouping adds to the variance between rows."""

    variance: float = 0.0
    grouping: Grouping | None = None


def largest(*excesses: Excess) -> Excess:
    return max((Excess(), *excesses), key=lambda excess: excess.variance)


class Tally:
    """Adds up rows' terms, which have a mean of 0. `variance` takes the rows to be independent."""

    def __init__(self, groupings: Sequence[Grouping] = ()) -> None:
        self.groupings, self.variance = groupings, 0.0
        self.sums = [np.zeros(grouping.count) for grouping in groupings]
        self.squares = [np.zeros(grouping.count) for grouping in groupings]

    def add(self, rows: slice, terms: np.ndarray) -> None:
        squared = terms**2
        self.variance += float(squared.sum())
        for grouping, sums, squares in zip(self.groupings, self.sums, self.squares, strict=True):
            codes = grouping.codes(rows)
            np.add.at(sums, codes, terms)
            np.add.at(squares, codes, squared)

    def excess(self, level: float, of_periods: bool = True) -> Excess:
        """The largest of any grouping, or of any that is by units."""
        found = zip(self.groupings, self.sums, self.squares, strict=True)
        return largest(
            *(
                Excess(_between(sums, squares, level, own.unit is None) - self.variance, own)
                for own, sums, squares in found
                if of_periods or own.unit is not None
            )
        )


def _between(sums: np.ndarray, squares: np.ndarray, level: float, are_periods: bool) -> float:
    """The variance between groups, raised so that a normal interval is as wide as Student's."""
    if not (total := squares.sum()):
        return 0.0
    # Satterthwaite's degrees of freedom, which are fewer where some groups are noisier.
    freedom = max(1 / np.sum((squares / total) ** 2) - 1, _LEAST_FREEDOM)
    variance = sums @ sums
    if are_periods:
        if special.chdtrc(freedom, (freedom + 1) * variance / total) > _CHANCE_OF_STEADY:
            return 0.0
        # A good or bad spell may reach into the next period.
        variance += max(2 * sums[1:] @ sums[:-1], 0)
    quantile = 0.5 + level / 2
    widening = special.stdtrit(freedom, quantile) / special.ndtri(quantile)
    return float(variance * (freedom + 1) / freedom * widening**2)
