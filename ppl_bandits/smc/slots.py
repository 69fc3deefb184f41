"""A table with an entry for each pool, whose snapshots copy no entries.

Entries lie in slots that are written once. A snapshot is the vector of its pools' slots, and a
change writes new slots and makes a new vector. When the slots run out, those that are in use are
copied to new ones, and the old ones go with the last snapshot that reads them.
"""

import math
import threading
from typing import Any

import numpy as np

# A copy gets so many free slots for each one in use. Small entries change often, and get more.
_SPARE, _SPARE_IF_SMALL, _SMALL_BYTES = 0.5, 2.0, 2**13
_LEAST_SPARE_BYTES = 2**19

type Entries = tuple[np.ndarray, ...]


class _Slots:
    """Any thread may add entries, and none ever changes one."""

    def __init__(self, entries: Entries, room: int) -> None:
        entry_bytes = sum(x.itemsize * math.prod(x.shape[1:]) for x in entries)
        self._used, self._lock = len(entries[0]), threading.Lock()
        needed = self._used + room
        spare = _SPARE_IF_SMALL if entry_bytes < _SMALL_BYTES else _SPARE
        self._capacity = needed + max(int(spare * needed), _LEAST_SPARE_BYTES // entry_bytes)
        self.columns = tuple(np.empty((self._capacity, *x.shape[1:]), x.dtype) for x in entries)
        for column, first in zip(self.columns, entries, strict=True):
            column[: self._used] = first

    def claim(self, count: int) -> int | None:
        """The first of so many slots that only the caller will write, if there is room."""
        with self._lock:
            if (first := self._used) + count > self._capacity:
                return None
            self._used = first + count
        return first


class Table:
    """Each of its `columns` has a leading axis of slots, and each pool its `places` among those.

    Pools may share an entry.
    """

    __slots__ = "_slots", "columns", "places"

    def __init__(self, slots: _Slots, places: np.ndarray) -> None:
        self._slots, self.places, self.columns = slots, places, slots.columns

    @classmethod
    def of(cls, entries: Entries, places: np.ndarray, room: int = 0) -> "Table":
        """A table in which each pool has the entry at its place, with room for further ones."""
        return cls(_Slots(entries, room), places)

    def distinct(self) -> tuple[Entries, np.ndarray]:
        """The arguments of `of` that make this table again."""
        used, places = np.unique(self.places, return_inverse=True)
        return tuple(column[used] for column in self.columns), places

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, self.distinct()

    def take(self, pools: np.ndarray) -> Entries:
        return tuple(column[self.places[pools]] for column in self.columns)

    def picked(self, pools: np.ndarray) -> "Table":
        """A table of these pools, which may repeat."""
        return Table(self._slots, self.places[pools])

    def put(self, pools: Any, entries: Entries, which: Any = None) -> "Table":
        """With new entries for some pools: one each, or those that `which` lists."""
        count = len(entries[0])
        if (first := self._slots.claim(count)) is None:
            return self.of(*self.distinct(), count).put(pools, entries, which)
        for column, new in zip(self.columns, entries, strict=True):
            column[first : first + count] = new
        places = self.places.copy()
        places[pools] = first + (np.arange(count) if which is None else which)
        return Table(self._slots, places)

    def with_blank(self, pool: int) -> tuple["Table", int]:
        """With a new slot for one pool, and its number. The caller fills it before any use."""
        if (slot := self._slots.claim(1)) is None:
            return self.of(*self.distinct(), 1).with_blank(pool)
        places = self.places.copy()
        places[pool] = slot
        return Table(self._slots, places), slot
