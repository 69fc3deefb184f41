"""An agent's events in one order, and the decisions that they leave waiting.

An event is first appended, which settles that it counts, and then learnt. Either step can be
interrupted at any point, and the next call carries on from there.
"""

import heapq
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from ppl_bandits.storage.events import BY_ID, DECISION, Entry, Event, Id, Lesson, Terms

# The waiting and the settled each hold at most so many characters of requests.
MAX_TEXT = 2**30

type Counted = list[bool] | None


class Contents(NamedTuple):
    """A ledger's decisions after its first `events` events. It has had `count` of them in all."""

    waiting: Sequence[Entry] = ()
    settled: Sequence[Entry] = ()
    count: int = 0  # type: ignore[assignment]
    events: int = 0

    @property
    def matured(self) -> int:
        """The number of decisions before the oldest that waits."""
        return self.waiting[0].number if self.waiting else self.count

    def latest(self, most: int) -> list[Entry]:
        """Up to so many of the settled decisions, which are the last to have been made."""
        return sorted(self.settled, key=attrgetter("number"))[-most:]


class _Entries:
    """By id, oldest first."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.by_id = OrderedDict((entry.id, entry) for entry in entries)
        self.length = sum(entry.length for entry in self.by_id.values())

    def add(self, entry: Entry) -> None:
        if entry.id not in self.by_id:
            self.by_id[entry.id] = entry
            self.length += entry.length

    def discard(self, entry: Entry) -> None:
        if self.by_id.pop(entry.id, None):
            self.length -= entry.length

    def is_over(self, most: int) -> bool:
        return len(self.by_id) > most or self.length > MAX_TEXT

    def excess(self, most: int) -> Iterable[Entry]:
        """The oldest, as far as they must go for the rest to be within the limits."""
        count, over = len(self.by_id) - most, self.length - MAX_TEXT
        for entry in self.by_id.values():
            if count <= 0 and over <= 0:
                return
            yield entry
            count, over = count - 1, over - entry.length


class Ledger:
    """One in memory, which keeps the latest of the settled decisions. Threads may share it.

    `events` is the number of its events, `count` that of its decisions, and `latest` the last.
    """

    is_stored = False

    def __init__(self, terms: Terms, contents: Contents) -> None:
        self.terms, self.count, self.events = terms, contents.count, contents.events
        self._lock, self._lessons = threading.RLock(), deque[Lesson]()
        self._waiting, self._settled = _Entries(contents.waiting), _Entries(contents.settled)
        self._most_settled = terms.max_log
        self._settled_order = sorted((entry.number, entry.id) for entry in contents.settled)
        self.latest = max(
            [*contents.waiting, *contents.settled], key=attrgetter("number"), default=None
        )
        # Times may be given out of order. No entry's is further than `_slack` behind an earlier.
        self._latest_time, self._slack = -math.inf, 0.0
        for entry in contents.waiting:
            self._note_time(entry.time)

    def append(self, events: Sequence[Event], seen: int) -> Counted:
        """Record events, and say of each whether it counts: a decision is made and settled once.

        They were made in the light of the first `seen` events. If another process has changed
        the arms or shown the first data since then, a stored ledger records none and returns None.
        """
        with self._lock:
            self._catch_up()
            return [self._is_new(event) and self._receive(event) for event in events]

    @property
    def may_be_behind(self) -> bool:
        """Whether it is a while since it last looked for the events of other processes."""
        return False

    def fetch(self) -> bool:
        """Take in some of the events of other processes. Returns whether there may be more."""
        return False

    def _is_new(self, event: Event) -> bool:
        id = event.body[0]
        if event.kind == DECISION:
            return id not in self._waiting.by_id and id not in self._settled.by_id
        return id in self._waiting.by_id

    def _receive(self, event: Event) -> bool:
        body = event.body
        if event.kind == DECISION:
            body = Entry.of(event, self.count)
        elif event.kind in BY_ID:
            body = self._waiting.by_id[body[0]].after(event)
        self._lessons.append(Lesson(self.events + 1, event.kind, body, event.row))
        self._catch_up()
        return True

    def _catch_up(self) -> None:
        """Enter the last event in the lists. Doing part of that twice does no harm."""
        if not self._lessons or self._lessons[-1].number == self.events:
            return
        number, kind, entry, _ = self._lessons[-1]
        if kind == DECISION:
            self._waiting.add(entry)
            self._note_time(entry.time)
            self.count, self.latest = entry.number + 1, entry
        elif kind in BY_ID:
            heapq.heappush(self._settled_order, (entry.number, entry.id))
            self._settled.add(entry)
            self._waiting.discard(entry)
        self.events = number

    def _note_time(self, time: float) -> None:
        self._latest_time = max(self._latest_time, time)
        self._slack = max(self._slack, self._latest_time - time)

    def trim(self, matured: float) -> None:
        """Drop the earliest settled decisions that are past its limits, of the first `matured`.

        They go in the order in which they were made, so that the rest are a fair sample. Young ones
        stay, since a saved agent makes their rows again.
        """
        with self._lock:
            settled, order = self._settled, self._settled_order
            while order and order[0][0] < matured and settled.is_over(self._most_settled):
                if entry := settled.by_id.get(order[0][1]):
                    settled.discard(entry)
                heapq.heappop(order)

    def lessons(self, learnt: int, most: int) -> list[Lesson]:
        """Up to so many events after the first `learnt`, which are not asked for again."""
        with self._lock:
            self._catch_up()
            while self._lessons and self._lessons[0].number <= learnt:
                self._lessons.popleft()
            return list(islice(self._lessons, most))

    def waiting_entry(self, id: Id) -> Entry | None:
        with self._lock:
            self._catch_up()
            return self._waiting.by_id.get(id)

    def knows(self, id: Id) -> bool:
        """Whether it has a decision with this id, waiting or settled."""
        with self._lock:
            self._catch_up()
            return id in self._waiting.by_id or id in self._settled.by_id

    def has_had(self, id: Id) -> bool:
        """The same, by all that it has a record of."""
        return self.knows(id)

    def is_late(self, entry: Entry, time: float) -> bool:
        return self.terms.timeout is not None and time - entry.time > self.terms.timeout

    def overdue(self, time: float | None = None) -> list[Entry]:
        """The decisions that have waited too long by some time, or by that of the latest."""
        with self._lock:
            self._catch_up()
            time, found = self._latest_time if time is None else time, []
            for entry in self._waiting.by_id.values():
                if self.is_late(entry, time):
                    found.append(entry)
                elif not self.is_late(entry, time + self._slack):
                    break
            return found

    def crowded_out(self) -> list[Entry]:
        with self._lock:
            most = self.terms.max_waiting
            return list(self._waiting.excess(most)) if self._waiting.is_over(most) else []

    def oldest_waiting(self) -> Entry | None:
        with self._lock:
            return next(iter(self._waiting.by_id.values()), None)

    def note_unsuited(self, lesson: Lesson) -> None:
        """That its agent has passed over an event. Only a stored ledger has any use for this."""

    def contents(self, events: int | None = None) -> Contents:
        """The decisions that are in memory, now or as they were after so many events."""
        with self._lock:
            self._catch_up()
            waiting, settled = (list(x.by_id.values()) for x in (self._waiting, self._settled))
            if events is None or events == self.events:
                return Contents(waiting, settled, self.count, self.events)
            later = [x for x in self._lessons if x.number > events and x.kind in BY_ID]
            count = self.count - sum(x.kind == DECISION for x in later)
        undone = {x.body.id: x.body.as_made() for x in later if x.kind != DECISION}
        waiting = sorted([*waiting, *undone.values()], key=attrgetter("number"))
        settled = [entry for entry in settled if entry.id not in undone]
        return Contents([x for x in waiting if x.number < count], settled, count, events)

    def log(self, events: int | None = None) -> Contents:
        """As `contents`, with all the settled decisions that it has a record of."""
        return self.contents(events)
