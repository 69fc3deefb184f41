"""An agent's events in one order, and the decisions that they leave waiting.

An event is first appended, which settles that it counts, and then learnt. Either step can be
interrupted at any point, and the next call carries on from there.
"""

import heapq
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import repeat, takewhile
from operator import attrgetter
from typing import NamedTuple

from ppl_bandits.data.arms import Label
from ppl_bandits.storage.events import ARM, BY_ID, DECISION, Entry, Event, Id, Key, Lesson, Terms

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
    """By key, oldest first. `_slates` has the arms that each slate has among them."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.by_key, self.length = OrderedDict[Key, Entry](), 0
        self._slates: dict[Id, dict[Label, None]] = {}
        for entry in entries:
            self.add(entry)

    def __contains__(self, id: Id) -> bool:
        return id in self.by_key or id in self._slates

    def of(self, id: Id) -> list[Entry]:
        keys: list[Key] = [(id, arm) for arm in self._slates.get(id, ())]
        return [self.by_key[key] for key in keys or [id] if key in self.by_key]

    def add(self, entry: Entry) -> None:
        if entry.position is not None:
            self._slates.setdefault(entry.id, {})[entry.arm] = None
        if (key := entry.key) not in self.by_key:
            self.by_key[key] = entry
            self.length += entry.length

    def discard(self, entry: Entry) -> None:
        if self.by_key.pop(entry.key, None):
            self.length -= entry.length
        if (arms := self._slates.get(entry.id)) is not None:
            arms.pop(entry.arm, None)
            if not arms:
                del self._slates[entry.id]

    def is_over(self, most: int) -> bool:
        return len(self.by_key) > most or self.length > MAX_TEXT

    def excess(self, most: int) -> Iterable[Entry]:
        """The oldest, as far as they must go for the rest to be within the limits."""
        count, over = len(self.by_key) - most, self.length - MAX_TEXT
        for entry in self.by_key.values():
            if count <= 0 and over <= 0:
                return
            yield entry
            count, over = count - 1, over - entry.length


class Ledger:
    """One in memory, which keeps the latest of the settled decisions. Threads may share it.

    `events` is the number of its events, `count` that of its entries, and `latest` the last.
    """

    is_stored = False

    def __init__(self, terms: Terms, contents: Contents) -> None:
        self.terms, self.count, self.events = terms, contents.count, contents.events
        self._lock, self._lessons = threading.RLock(), deque[Lesson]()
        self._waiting, self._settled = _Entries(contents.waiting), _Entries(contents.settled)
        self._most_settled = terms.max_log
        self._settled_order = sorted((entry.number, entry.key) for entry in contents.settled)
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
    def n_waiting(self) -> int:
        return len(self._waiting.by_key)

    @property
    def may_be_behind(self) -> bool:
        """Whether it is a while since it last looked for the events of other processes."""
        return False

    def fetch(self) -> bool:
        """Take in some of the events of other processes. Returns whether there may be more."""
        return False

    def _is_new(self, event: Event) -> bool:
        if event.kind == DECISION:
            return event.body[0] not in self._waiting and event.body[0] not in self._settled
        return event.key in self._waiting.by_key

    def _receive(self, event: Event) -> bool:
        bodies = [event.body]
        if event.kind == DECISION:
            bodies = Entry.made_by(event, self.count)
        elif event.kind in BY_ID:
            bodies = [self._waiting.by_key[event.key].after(event)]
        elif event.kind == ARM:
            bodies = [event.body | {"decisions": self.count}]
        pairs = zip(bodies, event.rows or repeat(None), strict=False)
        # In one step, which no interrupt can divide.
        self._lessons += [Lesson(self.events + 1, event.kind, *pair) for pair in pairs]
        self._catch_up()
        return True

    def _catch_up(self) -> None:
        """Enter the last event in the lists. Doing part of that twice does no harm."""
        if not self._lessons or (number := self._lessons[-1].number) == self.events:
            return
        _, kind, last, _ = self._lessons[-1]
        if kind == DECISION:
            for place in range(-1 - (last.position or 0), 0):
                self._waiting.add(self._lessons[place].body)
            self._note_time(last.time)
            self.count, self.latest = last.number + 1, last
        elif kind in BY_ID:
            heapq.heappush(self._settled_order, (last.number, last.key))
            self._settled.add(last)
            self._waiting.discard(last)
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
                if entry := settled.by_key.get(order[0][1]):
                    settled.discard(entry)
                heapq.heappop(order)

    def lessons(self, learnt: int, most: int) -> list[Lesson]:
        """About `most`, of whole events after the first `learnt`. Those are not asked for again."""
        with self._lock:
            self._catch_up()
            while self._lessons and self._lessons[0].number <= learnt:
                self._lessons.popleft()
            if len(self._lessons) <= most:
                return list(self._lessons)
            last = self._lessons[most - 1].number
            return list(takewhile(lambda lesson: lesson.number <= last, self._lessons))

    def waiting_entry(self, key: Key) -> Entry | None:
        with self._lock:
            self._catch_up()
            return self._waiting.by_key.get(key)

    def knows(self, id: Id) -> bool:
        """Whether it has a decision with this id in memory, waiting or settled."""
        with self._lock:
            self._catch_up()
            return id in self._waiting or id in self._settled

    def made(self, id: Id) -> list[Entry]:
        """The entries of a decision as it was made, by position, from all that is on record."""
        with self._lock:
            self._catch_up()
            found = [*self._waiting.of(id), *self._settled.of(id)]
        return sorted(map(Entry.as_made, found), key=attrgetter("number"))

    def is_late(self, entry: Entry, time: float) -> bool:
        return self.terms.timeout is not None and time - entry.time > self.terms.timeout

    def overdue(self, time: float | None = None) -> list[Entry]:
        """The decisions that have waited too long by some time, or by that of the latest."""
        with self._lock:
            self._catch_up()
            time, found = self._latest_time if time is None else time, []
            for entry in self._waiting.by_key.values():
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
            return next(iter(self._waiting.by_key.values()), None)

    def note_unsuited(self, lesson: Lesson) -> None:
        """That its agent has passed over an event. Only a stored ledger has any use for this."""

    def contents(self, events: int | None = None) -> Contents:
        """The decisions that are in memory, now or as they were after so many events."""
        with self._lock:
            self._catch_up()
            waiting, settled = (list(x.by_key.values()) for x in (self._waiting, self._settled))
            if events is None or events == self.events:
                return Contents(waiting, settled, self.count, self.events)
            later = [x for x in self._lessons if x.number > events and x.kind in BY_ID]
            count = self.count - sum(x.kind == DECISION for x in later)
        undone = {x.body.key: x.body.as_made() for x in later if x.kind != DECISION}
        waiting = sorted([*waiting, *undone.values()], key=attrgetter("number"))
        settled = [entry for entry in settled if entry.key not in undone]
        return Contents([x for x in waiting if x.number < count], settled, count, events)

    def log(self, events: int | None = None) -> Contents:
        """As `contents`, with all the settled decisions that it has a record of."""
        return self.contents(events)
