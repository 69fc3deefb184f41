"""Every row that an agent has learnt, on the host.

A history is a snapshot. Its successor shares its buffers and writes only past its end, so it stays
whole while another thread learns, and if that fails. Only the newest may be appended to.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import tree_leaves

from ppl_bandits._utils._numerics import Tree, aligned, each
from ppl_bandits.data.rows import FIRST_PAGE, MAX_ROWS, PAGES, Store, capacity_for

# Weights are float64, which counts exactly this far.
MAX_OBSERVATIONS = 2**53
# Rows are listed so many at a time, which bounds the memory that it takes.
_LISTED_AT_ONCE = 2**16


class Tallies:
    """What `distinct.py` has found for each posterior, in histories of up to `size` rows."""

    def __init__(self) -> None:
        self.found: dict[int, Any] = {}
        self.size = 0

    def keep_to(self, size: int) -> None:
        """Before rows are written from this place on. Any there are of an update that failed."""
        if self.size > size:
            self.found, self.size = {}, 0


class Buffers(NamedTuple):
    """Rows in order of arrival, and `slots` and `pages` as in `Store`.

    A weight is the power of the row's likelihood, before any ageing. `counts` repeats it as the
    integer that compiled samplers are given. If the agent forgets, `clocks` has its number of
    observations before and after each row.

    `data` is in the types that the model computes in. `unrounded` has the same columns in float64,
    or None for each whose rows have lost no digit.
    """

    data: Tree
    weights: np.ndarray
    counts: np.ndarray
    arms: np.ndarray
    clocks: tuple[np.ndarray, np.ndarray] | None
    slots: np.ndarray
    pages: np.ndarray
    tallies: Tallies
    unrounded: Tree


class Selection(NamedTuple):
    """Some of a history's rows, with the weights by which they stand for others."""

    places: np.ndarray
    weights: np.ndarray


class Age(NamedTuple):
    """How far the rows have faded. `scale` multiplies every weight, as of `clock` observations.

    The rows before the place `first` no longer count, and those before `whole` count for a `share`.
    """

    scale: float = 1.0
    clock: int = 0
    first: int = 0
    whole: int = 0
    share: float = 1.0

    @property
    def edge(self) -> tuple[Any, ...]:
        return self[2:]

    def is_like(self, other: "Age") -> bool:
        """Whether the two give every row the same weight."""
        return (self.scale, self.edge) == (other.scale, other.edge)

    def shares(self, places: np.ndarray) -> np.ndarray:
        return np.where(places < self.whole, self.share * (places >= self.first), 1.0)


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return aligned(shape, dtype, np.zeros)


def _moved(column: np.ndarray, used: int, length: int) -> np.ndarray:
    new = _zeros((length, *column.shape[1:]), column.dtype)
    new[:used] = column[:used]
    return new


def write_rows(data: Tree, places: Any, rows: Tree) -> None:
    for name, column in data.items():
        if type(column) is dict:
            write_rows(column, places, rows[name])
        else:
            column[places] = rows[name]


def _write_with_digits(data: Tree, unrounded: Tree, places: Any, rows: Tree, used: int) -> None:
    """A column of `unrounded` that is begun here is true of every history that shares it."""
    for name, column in data.items():
        given, kept = rows[name], unrounded[name]
        if type(column) is dict:
            _write_with_digits(column, kept, places, given, used)
            continue
        column[places] = given
        if kept is None and given.itemsize > column.itemsize and _differ(column[places], given):
            kept = _zeros(column.shape, np.float64)
            kept[:used] = column[:used]
            unrounded[name] = kept
        if kept is not None:
            kept[places] = given


def _differ(first: Any, second: Any) -> bool:
    """NaN does not differ from itself here."""
    return bool(np.count_nonzero((first != second) & (second == second)))


def _nothing_for(data: Tree) -> Tree:
    return each(lambda _: None, data)


def _slots_for(capacity: int, posteriors: int) -> int:
    # With room for more posteriors, so that a new arm seldom moves the index.
    return 2 * capacity + (FIRST_PAGE << posteriors.bit_length())


def _page_of(position: int) -> tuple[int, int]:
    page = (position // FIRST_PAGE + 1).bit_length() - 1
    return page, position - FIRST_PAGE * ((1 << page) - 1)


def _pages_of(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pages = np.frexp(positions // FIRST_PAGE + 1)[1] - 1
    return pages, positions - FIRST_PAGE * ((1 << pages) - 1)


class History(NamedTuple):
    """`sizes` counts each posterior's rows, and `pulls` each arm's observations, forgotten or not.

    `masses` is the sum of each arm's present weights, or None while that is the same as `pulls`.
    `compacted` is the number of rows that were left when forgotten ones were last dropped.

    A simulation keeps several `runs` in one history, with the arms and posteriors of each after
    those of the one before. They play in step, so `total` and `age` are those of each run.

    A simulated joint model goes on learning from the rows of arms that were removed. If they have
    weights, their arm is `~run`, which is negative, and `unowned` has each run's sum of those.
    """

    buffers: Buffers
    size: int
    slots_used: int
    sizes: np.ndarray
    pulls: np.ndarray
    reward_sums: np.ndarray | None
    total: int = 0
    joint: bool = False
    masses: np.ndarray | None = None
    age: Age = Age()
    compacted: int = 0
    runs: int = 1
    unowned: np.ndarray | None = None

    @classmethod
    def empty(
        cls, row: Tree, n_arms: int, joint: bool, timed: bool = False, runs: int = 1
    ) -> "History":
        """`n_arms` counts those of all the runs."""
        capacity, posteriors = capacity_for(0, row), runs if joint else n_arms
        data = jax.tree.map(lambda leaf: _zeros((capacity, *leaf.shape), leaf.dtype), row)
        # An empty view shows the first row, with a count of 0. Few models are at odds with ones.
        for column in tree_leaves(data):
            column[0] = 1
        columns = [_zeros((capacity,), dtype) for dtype in (np.float64, np.int32, np.int32)]
        slots = _zeros((_slots_for(capacity, posteriors),), np.int32)
        clocks = tuple(_zeros((capacity,), np.int64) for _ in range(2)) if timed else None
        pages = np.zeros((posteriors, PAGES), np.int32)
        buffers = Buffers._make(
            (data, *columns, clocks, slots, pages, Tallies(), _nothing_for(data))
        )
        sums = np.zeros(n_arms) if getattr(row.get("reward"), "shape", None) == () else None
        sizes, pulls = np.zeros(posteriors, np.int64), np.zeros(n_arms, np.int64)
        masses = np.zeros(n_arms) if timed else None
        return cls(buffers, 0, 0, sizes, pulls, sums, 0, joint, masses, runs=runs)

    @classmethod
    def of_store(cls, store: Store, pulls: np.ndarray, sums: Any, joint: bool) -> "History":
        """A simulated run's rows, to be read and not appended to. It does not know their arms."""
        data, counts, slots, pages, sizes, _, size, slots_used = jax.tree.map(np.asarray, store)
        columns = data, counts.astype(float), counts, 0 * counts, None
        buffers = Buffers(*columns, slots, pages, Tallies(), _nothing_for(data))
        sizes, total = sizes.astype(np.int64), int(pulls.sum())
        return cls(buffers, int(size), int(slots_used), sizes, pulls, sums, total, joint)

    @property
    def is_weighted(self) -> bool:
        return self.masses is not None

    @property
    def observed(self) -> np.ndarray:
        """Each arm's observations, at their present weights."""
        return self.pulls if self.masses is None else self.masses

    def posterior_of(self, arms: Any) -> Any:
        return self.run_of(arms) if self.joint else arms

    def run_of(self, arms: Any) -> Any:
        runs = arms // (len(self.pulls) // self.runs)
        return runs if self.unowned is None else np.where(arms < 0, ~arms, runs)

    @property
    def posterior_masses(self) -> np.ndarray:
        """Each posterior's observations, at their present weights."""
        if not self.joint:
            return self.observed
        owned = self.observed.reshape(self.runs, -1).sum(axis=1)
        return owned if self.unowned is None else owned + self.unowned

    def mass(self, posterior: int) -> float:
        return self.posterior_masses.item(posterior)

    @property
    def totals(self) -> np.ndarray:
        """The same in whole numbers."""
        if self.masses is None:
            return np.full(self.runs, self.total) if self.joint else self.pulls
        return np.ceil(self.posterior_masses - 1e-6).clip(0, MAX_ROWS).astype(np.int64)

    @property
    def mean_rewards(self) -> np.ndarray | None:
        if self.reward_sums is None:
            return None
        return np.where(self.observed > 1e-9, self.reward_sums / self.observed.clip(1e-9), 0)

    def weighted(self) -> "History":
        """Ready for weights that are not counts."""
        return self if self.is_weighted else self._replace(masses=self.pulls.astype(float))

    def copy(self, capacity: int | None = None) -> "History":
        """With buffers of its own."""
        old, used = self.buffers, max(self.size, 1)
        capacity = capacity or len(old.weights)
        *columns, unrounded = jax.tree.map(
            lambda x: _moved(x, used, capacity), (*old[:5], old.unrounded)
        )
        slots = _moved(old.slots, self.slots_used, _slots_for(capacity, len(self.sizes)))
        buffers = Buffers._make((*columns, slots, old.pages + 0, Tallies(), unrounded))
        return self._replace(buffers=buffers)

    def with_data(self, rows: Tree) -> "History":
        """A copy in which these stand for all its rows, and which keeps their types."""
        old = self.buffers
        data = jax.tree.map(lambda x, y: x if len(x) else y[:1].astype(x.dtype), rows, old.data)
        return self._replace(buffers=old._replace(data=data, unrounded=_nothing_for(data))).copy()

    def appended(self, arms: np.ndarray, rows: Tree, counts: np.ndarray) -> "History":
        """With rows that each stand for a count of observations, at their full weight."""
        return self.stored(arms, rows, counts, self.clocks_for(counts)).counted(arms, counts)

    def duration(self, counts: np.ndarray) -> int:
        """How far new rows advance the clock. Several runs' rows are those of one round."""
        return int(counts.sum()) if self.runs == 1 else 1

    def clocks_for(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """For a new batch. If it has counts above 1, its rows have no order among them."""
        if self.buffers.clocks is None:
            return None
        if (total := self.duration(counts)) != len(counts):
            return np.full(len(counts), self.total), np.full(len(counts), self.total + total)
        return (begins := self.total + np.arange(len(counts))), begins + 1

    def counted(self, arms: np.ndarray, counts: np.ndarray) -> "History":
        np.add.at(pulls := self.pulls.copy(), arms, counts)
        return self._replace(pulls=pulls, total=self.total + self.duration(counts))

    def stored(self, arms: np.ndarray, rows: Tree, weights: np.ndarray, clocks: Any) -> "History":
        """With rows of these present weights, which `counted` has yet to count."""
        start, stop = self.size, self.size + len(arms)
        if stop > len(self.buffers.weights):
            return self.copy(capacity_for(stop, self.row(0))).stored(arms, rows, weights, clocks)
        buffers, own = self.buffers, slice(start, stop)
        buffers.tallies.keep_to(start)
        _write_with_digits(buffers.data, buffers.unrounded, own, rows, start)
        np.divide(weights, self.age.scale, out=buffers.weights[own])
        buffers.arms[own] = arms
        if buffers.clocks is not None:
            buffers.clocks[0][own], buffers.clocks[1][own] = clocks
        if self.masses is None:
            np.minimum(weights, MAX_ROWS, out=buffers.counts[own], casting="unsafe")
        sizes, slots_used = self.sizes.copy(), self.slots_used
        for first in range(0, len(arms), _LISTED_AT_ONCE):
            owners = self.posterior_of(arms[first : first + _LISTED_AT_ONCE])
            slots_used = self._list(owners, start + first, sizes, slots_used)
        rewards = None if self.reward_sums is None else buffers.data["reward"][own]
        credited = self.credited(arms, weights, rewards)
        return credited._replace(size=stop, slots_used=slots_used, sizes=sizes)

    def credited(self, arms: np.ndarray, weights: np.ndarray, rewards: Tree) -> "History":
        """With some rows added to their arms' totals. A negative weight takes a row away."""
        sums, masses, unowned = self.reward_sums, self.masses, self.unowned
        if unowned is not None:
            is_owned = arms >= 0
            added = np.bincount(~arms[~is_owned], weights[~is_owned], self.runs)
            unowned, arms, weights = (unowned + added).clip(0), arms.clip(0), weights * is_owned
        if masses is not None:
            masses = np.maximum(masses + np.bincount(arms, weights, len(masses)), 0)
        if sums is not None:
            rewards = np.multiply(weights, rewards, dtype=float)
            rewards[np.isnan(rewards)] = 0
            sums = sums + np.bincount(arms, rewards, len(sums))
        return self._replace(reward_sums=sums, masses=masses, unowned=unowned)

    def _list(self, owners: np.ndarray, first: int, sizes: np.ndarray, slots_used: int) -> int:
        """Enter rows from the place `first` on in their owners' pages, and add them to `sizes`.

        Returns the slots that are then used.
        """
        buffers, order = self.buffers, owners.argsort(kind="stable")
        owners = owners[order]
        ranks = np.arange(len(owners)) - owners.searchsorted(owners)
        pages, offsets = _pages_of(sizes[owners] + ranks)
        if len(opening := (offsets == 0).nonzero()[0]):
            lengths = FIRST_PAGE << pages[opening]
            buffers.pages[owners[opening], pages[opening]] = slots_used + lengths.cumsum() - lengths
            slots_used += int(lengths.sum())
        buffers.slots[buffers.pages[owners, pages] + offsets] = first + order
        sizes += np.bincount(owners, minlength=len(sizes))
        return slots_used

    def appended_one(self, arm: int, row: Tree, weight: float = 1.0) -> "History":
        """As `appended` for one observation, in plain numbers, which cost less than arrays."""
        buffers, place, slots_used = self.buffers, self.size, self.slots_used
        sums, masses, total = self.reward_sums, self.masses, self.total
        if place == len(buffers.weights):
            return self.copy(capacity_for(place + 1, self.row(0))).appended_one(arm, row, weight)
        buffers.tallies.keep_to(place)
        _write_with_digits(buffers.data, buffers.unrounded, place, row, place)
        buffers.weights[place], buffers.counts[place] = weight / self.age.scale, 1
        buffers.arms[place] = arm
        posterior, sizes, pulls = 0 if self.joint else arm, self.sizes.copy(), self.pulls.copy()
        position = sizes.item(posterior)
        page, offset = _page_of(position)
        if not offset:
            buffers.pages[posterior, page] = slots_used
            slots_used += FIRST_PAGE << page
        buffers.slots[buffers.pages.item(posterior, page) + offset] = place
        sizes[posterior], pulls[arm] = position + 1, pulls.item(arm) + 1
        if sums is not None and abs(reward := buffers.data["reward"].item(place)) > 0:
            sums = sums.copy()
            sums[arm] = sums.item(arm) + weight * reward
        if masses is not None or weight != 1:
            masses = self.observed.astype(float)
            masses[arm] = masses.item(arm) + weight
            if buffers.clocks is not None:
                buffers.clocks[0][place], buffers.clocks[1][place] = total, total + 1
        changed = buffers, place + 1, slots_used, sizes, pulls, sums, total + 1
        return History(
            *changed, self.joint, masses, self.age, self.compacted, self.runs, self.unowned
        )

    def places(self, posterior: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Where some of a posterior's rows lie in the buffers, oldest first."""
        stop, parts = self.sizes.item(posterior) if stop is None else stop, []
        while start < stop:
            page, offset = _page_of(start)
            first = self.buffers.pages.item(posterior, page) + offset
            fit = min(stop - start, (FIRST_PAGE << page) - offset)
            parts.append(self.buffers.slots[first : first + fit])
            start += fit
        return parts[0] if len(parts) == 1 else np.concatenate([self.buffers.slots[:0], *parts])

    def first(self, posterior: int) -> Tree:
        """A posterior's first row, or any row if it has none."""
        place = self.buffers.slots.item(self.buffers.pages.item(posterior, 0))
        return self.row(place if self.sizes.item(posterior) else 0)

    def row(self, place: int) -> Tree:
        return each(itemgetter(place), self.buffers.data)

    def changed_since(self, before: "History") -> np.ndarray:
        """The posteriors that have gained rows."""
        return (self.sizes != before.sizes).nonzero()[0]

    def places_at(self, posterior: int, positions: np.ndarray) -> np.ndarray:
        pages, offsets = _pages_of(positions)
        return self.buffers.slots[self.buffers.pages[posterior, pages] + offsets]

    def take(self, places: Any) -> tuple[Tree, np.ndarray]:
        """Rows and their weights."""
        return each(itemgetter(places), self.buffers.data), self.weights_at(places)

    def as_given(self, places: Any = None) -> Tree:
        """Some rows, or all, with every digit that they came with."""
        places = slice(self.size) if places is None else places
        return jax.tree.map(
            lambda column, kept: (column if kept is None else kept)[places],
            self.buffers.data,
            self.buffers.unrounded,
        )

    def weights_at(self, places: Any) -> np.ndarray:
        """The present weights of some rows."""
        weights, age = self.buffers.weights[places], self.age
        if age.whole:
            listed = np.arange(*places.indices(self.size)) if type(places) is slice else places
            return weights * age.shares(listed) * age.scale
        return weights if age.scale == 1 else weights * age.scale

    def regrouped(self, change: Callable[[np.ndarray], np.ndarray]) -> "History":
        """The same rows, once `change` has added or dropped arms along each first axis."""
        sums = None if self.reward_sums is None else change(self.reward_sums)
        masses = None if self.masses is None else change(self.masses)
        changed = self._replace(pulls=change(self.pulls), reward_sums=sums, masses=masses)
        if self.joint:
            return changed
        buffers, sizes = self.buffers, change(self.sizes)
        if (length := _slots_for(len(buffers.weights), len(sizes))) > len(buffers.slots):
            buffers = buffers._replace(slots=_moved(buffers.slots, self.slots_used, length))
        buffers = buffers._replace(pages=change(buffers.pages), tallies=Tallies())
        return changed._replace(buffers=buffers, sizes=sizes)

    @property
    def knows_arms(self) -> bool:
        """Rows that came from a file with no arms all have the first, which belies the pulls."""
        buffers, size = self.buffers, self.size
        if self.is_weighted or not self.joint or "arm" in buffers.data:
            return True
        counted = np.bincount(buffers.arms[:size], buffers.weights[:size], len(self.pulls))
        return np.array_equal(counted, self.pulls)

    def store(self) -> Store:
        """The rows as compiled code reads them, with no copy unless they are weighted."""
        data, _, counts, _, _, slots, pages, *_ = self.buffers
        if self.is_weighted:
            counts = np.zeros(len(counts), jax.dtypes.canonicalize_dtype(float))
            counts[: self.size] = self.weights_at(slice(self.size))
        numbers = self.sizes, self.totals, self.size, self.slots_used
        return Store._make(
            (data, counts, slots, pages, *(np.asarray(x, np.int32) for x in numbers))
        )
