"""The variance of a sum over rows, where the rows of one user or one period may go together.

The variance between groups is the cluster-robust one (Liang and Zeger 1986). It never takes the
place of a larger variance between rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

# Periods are few, so their variance is itself noisy, and to use all of it would cost a steady log
# many more rows. Only what is beyond a quantile of a steady log's counts. The chance above that
# quantile is set so that a steady log needs under a tenth more rows, however many periods it has.
_CHANCE_FOR_A_PERIOD, _MOST_CHANCE = 0.015, 0.2
# That part counts double, for the part that passes, and for spells that straddle two periods.
_WEIGHT_OF_SCATTER = 2
_LEAST_FREEDOM = 2
# The `unit` of the groups that are slates.
SLATE = "slate"


class Grouping(NamedTuple):
    """Rows in `n_groups` groups, of which `codes` gives those of some rows.

    The groups are periods in order of time, or else the units of the column `unit`.
    """

    n_groups: int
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
        self.sums = [np.zeros(grouping.n_groups) for grouping in groupings]
        self.squares = [np.zeros(grouping.n_groups) for grouping in groupings]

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
                Excess(_excess(sums, squares, level, own.unit is None), own)
                for own, sums, squares in found
                if of_periods or own.unit is not None
            )
        )


def _excess(sums: np.ndarray, squares: np.ndarray, level: float, are_periods: bool) -> float:
    """Of the variance between groups over that between rows, for use in a normal interval."""
    if not (total := squares.sum()):
        return 0.0
    # Satterthwaite's degrees of freedom, which are fewer where some groups are noisier.
    freedom = max(1 / np.sum((squares / total) ** 2) - 1, _LEAST_FREEDOM)
    variance, quantile = sums @ sums * (freedom + 1) / freedom, 0.5 + level / 2
    widening = (special.stdtrit(freedom, quantile) / special.ndtri(quantile)) ** 2
    if not are_periods:
        return float(widening * variance - total)
    chance = min(_CHANCE_FOR_A_PERIOD * freedom, _MOST_CHANCE)
    steady = total * special.chdtri(freedom, chance) / freedom
    return float(_WEIGHT_OF_SCATTER * widening * (variance - steady))
