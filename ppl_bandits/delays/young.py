"""The young decisions, as rows: the oldest that still waits for its reward, and all later ones.

Those before it have *matured*. Their outcomes are all known, so they are a fair sample.
"""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each, padded
from ppl_bandits.data.history import write_rows
from ppl_bandits.delays import estimate
from ppl_bandits.delays.estimate import Delays, Weights

# The arm of a gap, which is a decision that gives no row and counts as settled.
_GAP = -1
_LEAST_ROOM = 256
_LEAST_SCALE = 1e-12


class Columns(NamedTuple):
    """A row has the default reward until another comes. Till then its delay is NaN.

    `scales` are what `decay` has left of the rows' weights.
    """

    rows: Tree
    arms: np.ndarray
    times: np.ndarray
    delays: np.ndarray
    scales: np.ndarray
    is_settled: np.ndarray

    @classmethod
    def of_gaps(cls, length: int, row: Tree) -> "Columns":
        rows = each(lambda leaf: np.zeros((length, *leaf.shape), leaf.dtype), row)
        fills = np.int32(_GAP), 0.0, np.nan, 1.0, True
        return cls(rows, *(np.full(length, fill) for fill in fills))


class Young(NamedTuple):
    """The decisions numbered from `first` up to `stop`. Its columns begin at the number `origin`.

    A successor shares the columns. It writes only facts about decisions, which are the same if a
    call is interrupted and made again. Methods take several decisions, or one with no leading axis.

    Attributes
    ----------
    matured
        The delays of the decisions before the number `tallied`, as shares of the timeout.
    clock
        The time, as far as calls have shown it.
    gaps_until, unsuited_until
        No decision from the first number on is a gap. From the second on, any gaps are all the
        decisions of a forgotten arm, and so leave a fair sample of the other arms.
    """

    timeout: float
    matured: Delays
    columns: Columns = Columns.of_gaps(0, {})
    origin: int = 0
    tallied: int = 0
    first: int = 0
    stop: int = 0
    clock: float = -np.inf
    gaps_until: int = 0
    unsuited_until: int = 0

    @property
    def is_empty(self) -> bool:
        return self.first == self.stop

    @property
    def has_gaps(self) -> bool:
        return self.first < self.gaps_until

    @property
    def is_fair(self) -> bool:
        return self.first >= self.unsuited_until

    @property
    def places(self) -> slice:
        return slice(self.first - self.origin, self.stop - self.origin)

    def count_settled(self) -> int:
        return int(self.between(self.first, self.stop).is_settled.sum())

    def gaps(self) -> np.ndarray:
        """Their numbers."""
        return self.first + (self.columns.arms[self.places] == _GAP).nonzero()[0]

    def between(self, start: int, stop: int) -> Columns:
        """Those of some decisions, without the gaps."""
        places: Any = slice(start - self.origin, stop - self.origin)
        if start < self.gaps_until:
            places = places.start + (self.columns.arms[places] != _GAP).nonzero()[0]
        return Columns._make(each(itemgetter(places), column) for column in self.columns)

    def at(self, number: int) -> tuple[int, Tree, float]:
        """One decision's arm, row and scale."""
        columns, place = self.columns, number - self.origin
        row = each(itemgetter(place), columns.rows)
        return columns.arms.item(place), row, columns.scales.item(place)

    def copy(self) -> "Young":
        """With columns of its own."""
        return self._replace(columns=jax.tree.map(np.copy, self.columns))

    def extended(self, stop: int, row: Tree) -> "Young":
        """With gaps up to this number, for rows of the shapes and types of `row`."""
        if stop - self.origin <= len(self.columns.arms) and self.columns.rows:
            return self._replace(stop=stop)
        columns, size = (
            Columns.of_gaps(2 * (stop - self.first) + _LEAST_ROOM, row),
            self.stop - self.first,
        )
        kept = self.columns if self.columns.rows else self.columns._replace(rows=columns.rows)
        for new, old in zip(*map(jax.tree.leaves, (columns, kept)), strict=True):
            new[:size] = old[self.places]
        return self.with_tally()._replace(columns=columns, origin=self.first, stop=stop)

    def open(self, numbers: Any, times: Any, arms: Any, rows: Tree) -> None:
        """Fill gaps with decisions that have just been made."""
        places, columns = numbers - self.origin, self.columns
        write_rows(columns.rows, places, rows)
        columns.arms[places], columns.times[places], columns.is_settled[places] = arms, times, False

    def reward(self, numbers: Any, times: Any, rows: Tree) -> None:
        """Record rewards other than the default, before their decisions are settled."""
        places, columns = numbers - self.origin, self.columns
        write_rows(columns.rows, places, rows)
        delays = (times - columns.times[places]) / self.timeout
        columns.delays[places] = np.minimum(np.maximum(delays, 0), 1)

    def settle(self, numbers: list[int]) -> None:
        is_settled = self.columns.is_settled
        for number in numbers:
            is_settled[number - self.origin] = True

    def oldest_waiting(self) -> int:
        """Its number, or `stop` if none waits."""
        number, stride = self.first, 2
        while number < self.stop:
            end = min(number + stride, self.stop)
            settled = self.columns.is_settled[number - self.origin : end - self.origin]
            if not settled.item(place := int(settled.argmin())):
                return number + place
            number, stride = end, 16 * stride
        return self.stop

    def with_tally(self) -> "Young":
        """With the delays of all the decisions that have matured."""
        if self.tallied == self.first:
            return self
        found = self.between(self.tallied, self.first)
        matured = self.matured.joined(found.arms, found.delays)
        return self._replace(matured=matured, tallied=self.first)

    def with_arms(self, count: int) -> "Young":
        if count == len(self.matured.decisions):
            return self
        return self._replace(matured=Delays(*(padded(x, count) for x in self.matured)))

    def without_arm(self, arm: int) -> "Young":
        """With gaps for an arm's decisions, in columns of its own."""
        young, columns = self.with_tally(), self.columns
        if not (is_own := columns.arms == arm)[young.places].any():
            return young
        arms = np.where(is_own, _GAP, columns.arms)
        columns = columns._replace(arms=arms, is_settled=columns.is_settled | is_own)
        return young._replace(columns=columns, gaps_until=young.stop)

    def only(self, arms: np.ndarray) -> "Young":
        """With these arms numbered 0, 1, 2 and so on. The others have no young decisions."""
        young = self.with_tally()
        # A last entry, which a gap picks, keeps it a gap.
        numbers = np.full(len(young.matured.decisions) + 1, _GAP, np.int32)
        numbers[arms] = np.arange(len(arms))
        columns = young.columns._replace(arms=numbers[young.columns.arms])
        if "arm" in (rows := columns.rows):
            own = columns.arms.clip(0).astype(rows["arm"].dtype)
            columns = columns._replace(rows=rows | {"arm": own})
        return young._replace(columns=columns, matured=Delays(*(x[arms] for x in young.matured)))

    def decayed(self, factors: Any) -> "Young":
        """With scales of its own, since this is no fact that could be written twice."""
        scales = self.columns.scales.copy()
        scales[self.places] = np.maximum(factors * scales[self.places], _LEAST_SCALE)
        return self._replace(columns=self.columns._replace(scales=scales))

    def weights(self, own: Columns, masses: np.ndarray) -> Weights:
        """Those of its `own` decisions, given each arm's matured observations."""
        ages = ((self.clock - own.times) / self.timeout).clip(0, 1)
        return estimate.weights(self.matured, masses, own.arms, ages, own.delays)
