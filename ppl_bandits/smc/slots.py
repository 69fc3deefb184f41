"""A table with an entry for each pool, whose snapshots copy no entries.

Entries lie in slots that are written once. A snapshot is the vector of its pools' slots, and a
change writes new slots and makes a new vector. When the slots run out, those that are in use are
copied to new ones, and the old ones go with the last snapshot that reads them.
"""

import math
import threading
from typing import Any, Self

import numpy as np

_LEAST_SPARE_BYTES = 2**18


class _Slots:
    """Any thread may add entries, and none ever changes one."""

    def __init__(self, like: tuple[np.ndarray, ...], needed: int, spare: float) -> None:
        entry_bytes = sum(x.itemsize * math.prod(x.shape[1:]) for x in like)
        self.capacity = needed + max(int(spare * needed), _LEAST_SPARE_BYTES // entry_bytes)
        self.columns = tuple(np.empty((self.capacity, *x.shape[1:]), x.dtype) for x in like)
        self.used, self.lock = 0, threading.Lock()


class Table:
    """Each column has a leading axis of entries. Pools may share an entry.

    `SPARE` is the free slots that a copy gets for each one in use.
    """

    SPARE = 0.5

    def __init__(self, slots: _Slots, places: np.ndarray) -> None:
        self._slots, self.places, self.columns = slots, places, slots.columns

    @classmethod
    def of(cls, entries: tuple[np.ndarray, ...], places: np.ndarray, room: int = 0) -> Self:
        """A table in which each pool has the entry at its place, with room for further ones."""
        slots = _Slots(cls._columns_like(entries), len(entries[0]) + room, cls.SPARE)
        cls._write(slots, entries)
        return cls(slots, places)

    @staticmethod
    def _columns_like(entries: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return entries

    @staticmethod
    def _write(slots: _Slots, entries: tuple[np.ndarray, ...]) -> None:
        stop = slots.used + len(entries[0])
        for column, new in zip(slots.columns, entries, strict=True):
            column[slots.used : stop] = new
        slots.used = stop

    def _entries_at(self, places: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(column[places] for column in self.columns)

    def distinct(self) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """The arguments of `of` that make this table again."""
        used, places = np.unique(self.places, return_inverse=True)
        return self._entries_at(used), places

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, self.distinct()

    def take(self, pools: np.ndarray) -> tuple[np.ndarray, ...]:
        return self._entries_at(self.places[pools])

    def picked(self, pools: np.ndarray) -> Self:
        """A table of these pools, which may repeat."""
        return type(self)(self._slots, self.places[pools])

    def put(self, pools: Any, entries: tuple[np.ndarray, ...], which: Any = None) -> Self:
        """With new entries for some pools: one each, or those that `which` lists."""
        slots, count = self._slots, len(entries[0])
        with slots.lock:
            first = slots.used
            if has_room := first + count <= slots.capacity:
                self._write(slots, entries)
        if not has_room:
            return self.of(*self.distinct(), count).put(pools, entries, which)
        places = self.places.copy()
        places[pools] = first + (np.arange(count) if which is None else which)
        return type(self)(slots, places)


class WeightTable(Table):
    """Its entries are each pool's weights, which sum to 1.

    Beside them lies their running sum plus the slot's number. All slots' sums then rise as one
    sequence, and one search finds a chain for every pool.
    """

    SPARE = 2.0

    @staticmethod
    def _columns_like(entries: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return entries[0], entries[0]

    @staticmethod
    def _write(slots: _Slots, entries: tuple[np.ndarray, ...]) -> None:
        start, stop = slots.used, slots.used + len(entries[0])
        weights, sums = (column[start:stop] for column in slots.columns)
        weights[:] = entries[0]
        np.add.accumulate(weights, axis=1, out=sums)
        sums += np.arange(start, stop, dtype=float)[:, None]
        slots.used = stop

    def _entries_at(self, places: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self.columns[0][places],)

    def put_one(self, pool: int, weights: np.ndarray) -> Self:
        """As `put`, for the one pool that a live round changes, at a fraction of the overhead."""
        slots = self._slots
        with slots.lock:
            slot = slots.used
            if has_room := slot < slots.capacity:
                slots.columns[0][slot] = weights
                np.add(np.add.accumulate(weights), float(slot), slots.columns[1][slot])
                slots.used = slot + 1
        if not has_room:
            return self.put([pool], (weights[None],))
        places = self.places.copy()
        places[pool] = slot
        return type(self)(slots, places)

    def chains_at(self, pools: Any, uniforms: np.ndarray) -> np.ndarray:
        """The chains on which uniform numbers fall. Their last axis runs over these pools."""
        sums = self.columns[1][: self._slots.used]
        return sums.ravel().searchsorted(uniforms + self.places[pools]) % sums.shape[1]
