"""The decisions that have an id: those that wait for their reward, and those that are settled."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

from ppl_bandits.data.arms import Label

# Each of the two parts holds at most so many characters of requests, whatever its length.
MAX_TEXT = 2**30


class Decision(NamedTuple):
    """What `Agent.decide` chose.

    Attributes
    ----------
    id
        What to pass to `Agent.report` with the reward.
    arm
        The label of the arm to serve.
    probability
        The chance that this arm had of being chosen.
    """

    id: str | int
    arm: Label
    probability: float


class Entry(NamedTuple):
    """`request` is JSON text, which is compact and cannot change. `number` counts decisions."""

    id: str | int
    number: int
    time: float
    arm: Label
    probability: float
    request: str
    reward: Any = None
    status: str = "waiting"

    @property
    def length(self) -> int:
        return len(self.request) + len(str(self.id))


class Terms(NamedTuple):
    """The agent's arguments of these names."""

    timeout: float | None = None
    default_reward: Any = None
    max_waiting: int = 1_000_000
    max_log: int = 1_000_000


class _Entries:
    """By id, oldest first."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.by_id = OrderedDict((entry.id, entry) for entry in entries)
        self.length = sum(entry.length for entry in self.by_id.values())

    def add(self, entry: Entry) -> None:
        self.by_id[entry.id] = entry
        self.length += entry.length

    def remove(self, entry: Entry) -> None:
        self.length -= self.by_id.pop(entry.id).length

    def excess(self, most: int) -> list[Entry]:
        """The oldest, as far as they must go for the rest to be within the limits."""
        count = max(len(self.by_id) - most, self.length > MAX_TEXT)
        found = list(islice(self.by_id.values(), count))
        if (over := self.length - MAX_TEXT - sum(entry.length for entry in found)) > 0:
            for entry in islice(self.by_id.values(), count, None):
                found.append(entry)
                if (over := over - entry.length) <= 0:
                    break
        return found


class DecisionLog:
    """It changes in place, so its agent uses it only under a lock."""

    def __init__(
        self, terms: Terms, waiting: Iterable[Entry] = (), settled: Iterable[Entry] = ()
    ) -> None:
        self.terms, self._waiting, self._settled = terms, _Entries(()), _Entries(settled)
        self.count = max((entry.number + 1 for entry in self.settled), default=0)
        # Times may be given out of order. No entry's is further than `_slack` behind an earlier.
        self._latest, self._slack = -math.inf, 0.0
        for entry in waiting:
            self.open(entry)

    @property
    def waiting(self) -> list[Entry]:
        return list(self._waiting.by_id.values())

    @property
    def settled(self) -> list[Entry]:
        return list(self._settled.by_id.values())

    def find(self, id: str | int) -> Entry | None:
        return self._waiting.by_id.get(id) or self._settled.by_id.get(id)

    def open(self, entry: Entry) -> None:
        self._waiting.add(entry)
        self.count, self._latest = max(self.count, entry.number + 1), max(self._latest, entry.time)
        self._slack = max(self._slack, self._latest - entry.time)

    def settle(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._waiting.remove(entry)
            self._settled.add(entry)
        for entry in self._settled.excess(self.terms.max_log):
            self._settled.remove(entry)

    def is_late(self, entry: Entry, time: float) -> bool:
        return self.terms.timeout is not None and time - entry.time > self.terms.timeout

    def overdue(self, time: float) -> list[Entry]:
        found = []
        for entry in self._waiting.by_id.values():
            if self.is_late(entry, time):
                found.append(entry)
            elif not self.is_late(entry, time + self._slack):
                break
        return found

    def crowded_out(self) -> list[Entry]:
        return self._waiting.excess(self.terms.max_waiting)
