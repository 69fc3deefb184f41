"""A ledger in a database. Its memory holds only the waiting and the young decisions."""

import hashlib
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import sqlalchemy as sa

from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.storage import plain
from ppl_bandits.storage.database import Database, agents, events, is_about_an_arm
from ppl_bandits.storage.events import (
    ARM,
    BY_ID,
    DECISION,
    EXPIRY,
    UNSUITED,
    WITH_DATA,
    Entry,
    Event,
    Id,
    Key,
    Lesson,
    Terms,
)
from ppl_bandits.storage.group_commit import GroupCommit
from ppl_bandits.storage.ledger import Contents, Counted, Ledger

MAX_EVENT_BYTES, MAX_NAME = 2**28, 200
_FETCHED_AT_ONCE = 20_000
# A writer that is further behind than this catches up before it asks for the lock again.
_FETCHED_UNDER_LOCK = 1000
_KEYS_AT_ONCE = 1000
_FRESH_SECONDS = 1.0

_OWN = sa.select(events.c.number, events.c.kind, events.c.body, events.c.checksum).where(
    events.c.agent == sa.bindparam("agent")
)
_FROM = (
    _OWN.where(events.c.number >= sa.bindparam("first"))
    .order_by(events.c.number)
    .limit(sa.bindparam("most"))
)
_KEYS = sa.select(events.c.key).where(
    events.c.agent == sa.bindparam("agent"), events.c.key.in_(sa.bindparam("keys", expanding=True))
)
_INSERT = events.insert()


def key_of(kind: str, key: Key) -> bytes:
    """A reward and an expiry have the same key, so the database admits only one of them."""
    text = f"{'made' if kind == DECISION else 'settled'} {plain.as_text(key)}"
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _checksum(number: int, kind: str, body: str) -> int:
    return zlib.crc32(f"{number} {kind} {body}".encode())


def names_in(database: Database) -> list[str]:
    with database.reading() as connection:
        return list(connection.scalars(sa.select(agents.c.name).order_by(agents.c.name)))


class Store:
    """One agent's events in a database, for reading. `agent` is None until it has been created."""

    def __init__(self, database: Database, name: str) -> None:
        if not isinstance(name, str):
            raise InputTypeError(f"name must be text, not {name!r:.200}.")
        if not 0 < len(name) <= MAX_NAME or not name.isprintable():
            raise InputError(f"name must have 1 to {MAX_NAME} printable characters: {name!r:.200}.")
        self.database, self.name = database, name
        with database.reading() as connection:
            row = connection.execute(agents.select().where(agents.c.name == name)).first()
        self.agent: int | None = row and row.id  # type: ignore[assignment]
        self.default_reward = row and plain.from_text(row.default_reward)

    def enter(self, is_seeded: bool) -> int:
        """Create the agent if need be. Returns how often it was opened with a seed before."""
        own, openings = agents.c.name == self.name, agents.c.seeded_openings
        with self.database.writing() as connection:
            if connection.scalar(sa.select(agents.c.id).where(own)) is None:
                blank = {"name": self.name, "default_reward": "null", "seeded_openings": 0}
                connection.execute(agents.insert(), blank)
            row = connection.execute(agents.select().where(own)).one()
            if is_seeded:
                connection.execute(agents.update().where(own).values({openings: openings + 1}))
        self.agent = row.id
        return row.seeded_openings

    def record_default(self, default_reward: Any) -> None:
        """For those who read its log without opening it."""
        text = plain.as_text(plain.plain(default_reward))
        with self.database.writing(self.agent) as connection:
            changed = agents.update().where(
                agents.c.id == self.agent, agents.c.default_reward != text
            )
            connection.execute(changed.values(default_reward=text))

    def damaged(self, number: int, fault: str) -> Exception:
        return self.database.error(f"is damaged: event {number:,} of {self.name!r} {fault}")

    def event(self, row: Any) -> Event:
        number, kind, body, checksum = row
        if checksum != _checksum(number, kind, body):
            raise self.damaged(number, "has a wrong checksum")
        return Event(kind, plain.from_text(body))

    def rows_from(self, connection: sa.Connection, first: int, most: int) -> Sequence[Any]:
        rows = connection.execute(_FROM, {"agent": self.agent, "first": first, "most": most}).all()
        if rows and rows[-1][0] != first + len(rows) - 1:
            gap = next(number for number, row in enumerate(rows, first) if row[0] != number)
            raise self.damaged(gap, "is missing")
        return rows

    def _selected(self, query: sa.Select[Any]) -> list[tuple[int, Event]]:
        with self.database.reading() as connection:
            return [(x[0], self.event(x)) for x in connection.execute(query, {"agent": self.agent})]

    def arm_events(self) -> list[tuple[int, Event]]:
        """With their numbers."""
        return self._selected(_OWN.where(is_about_an_arm).order_by(events.c.number))

    def made(self, id: Id) -> list[Entry]:
        """The entries of a decision, if there is one, with numbers that count from 0."""
        found = self._selected(_OWN.where(events.c.key == key_of(DECISION, id)))
        return [entry for _, event in found for entry in Entry.made_by(event, 0)]

    def samples(self) -> list[Lesson]:
        """The first and the last event that has a request or rows, if any has."""
        own, number = _OWN.where(events.c.kind.in_(WITH_DATA)).limit(1), events.c.number
        ends = [x for order in (number, number.desc()) for x in self._selected(own.order_by(order))]
        return [
            Lesson(n, x.kind, Entry.made_by(x, 0)[0] if x.kind == DECISION else x.body)
            for n, x in ends
        ]

    def passed_over(self) -> set[str]:
        """The subjects of the events that a running agent has been unable to learn."""
        notes = self._selected(_OWN.where(events.c.kind == UNSUITED))
        return {subject for _, note in notes for subject in note.body}

    def _events(self, last: int | None) -> Iterator[Event]:
        first = 1
        while last is None or first <= last:
            most = _FETCHED_AT_ONCE if last is None else min(_FETCHED_AT_ONCE, last + 1 - first)
            with self.database.reading() as connection:
                if not (rows := self.rows_from(connection, first, most)):
                    return
            yield from map(self.event, rows)
            first += len(rows)

    def log(self, last: int | None = None) -> Contents:
        """Every decision, as of its latest event or that of some number."""
        waiting: dict[Key, Entry] = {}
        settled, count, number = [], 0, 0
        for number, event in enumerate(self._events(last), 1):  # noqa: B007
            if event.kind == DECISION:
                for entry in Entry.made_by(event, count):
                    waiting[entry.key], count = entry, count + 1
            elif event.kind in BY_ID:
                settled.append(waiting.pop(event.key).after(event))
        return Contents(list(waiting.values()), settled, count, number)


class _Pending(NamedTuple):
    event: Event
    key: bytes | None
    text: str


class _Request(NamedTuple):
    pending: list[_Pending]
    seen: int


class _Ground(NamedTuple):
    """The last event that bears on what may follow: a change of arms, or the first with data."""

    number: int
    has_data: bool

    def after(self, number: int, kind: str) -> "_Ground":
        if kind in WITH_DATA and not self.has_data:
            return _Ground(number, True)
        return _Ground(number, self.has_data) if kind == ARM else self


class StoredLedger(Ledger):
    """It carries on from the `contents` of a checkpoint, or from none."""

    is_stored = True

    def __init__(self, store: Store, terms: Terms, contents: Contents) -> None:
        super().__init__(terms, contents)
        self.store, self._most_settled, self._group = store, 0, GroupCommit()
        self._ground, self._fetched_at = _Ground(0, False), time.monotonic()
        self._unsuited: list[str] = []
        self._has_expired = False
        self._last_checksum = 0, 0

    @property
    def may_be_behind(self) -> bool:
        return time.monotonic() - self._fetched_at > _FRESH_SECONDS

    def fetch(self) -> bool:
        with self.store.database.reading() as connection:
            return self._fetch(connection, _FETCHED_AT_ONCE)

    def _fetch(self, connection: sa.Connection, most: int) -> bool:
        """It reads the last known event again, to see that the database is still the same one."""
        with self._lock:
            self._catch_up()
            known, (number, checksum) = self.events, self._last_checksum
        rows = self.store.rows_from(connection, known or 1, most)
        if known and (not rows or (number == known and rows[0][3] != checksum)):
            raise self.store.database.error(
                f"has lost events of {self.store.name!r}, as it would if it were restored from a "
                "backup. Open the agent again"
            )
        self._take_in([(row[0], self.store.event(row), row[3]) for row in rows[bool(known) :]])
        self._fetched_at = time.monotonic()
        return len(rows) == most

    def _take_in(self, committed: list[tuple[int, Event, int]]) -> None:
        """Another thread may have taken in some of these already."""
        with self._lock:
            self._catch_up()
            for number, event, checksum in committed:
                if number == self.events + 1:
                    self._ground = self._ground.after(number, event.kind)
                    self._last_checksum = number, checksum
                    self._receive(event)

    def append(self, events: Sequence[Event], seen: int) -> Counted:
        if not self._has_expired and any(event.kind == EXPIRY for event in events):
            self.store.record_default(self.terms.default_reward)
            self._has_expired = True
        pending, noted = [], self._unsuited[:]
        for event in [*events, Event(UNSUITED, noted)] if noted else events:
            text = plain.as_text(plain.plain(event.body, packs_arrays=True))
            if len(text) > MAX_EVENT_BYTES:
                raise InputError(
                    f"One call stores at most {MAX_EVENT_BYTES // 2**20} MiB, and this one would "
                    f"take {len(text) // 2**20:,}. Give its rows in several batches."
                )
            if event.kind in BY_ID:
                key = event.body[0] if event.kind == DECISION else event.key
                pending.append(_Pending(event, key_of(event.kind, key), text))
            else:
                # As other processes will read it, and out of the caller's reach.
                pending.append(_Pending(Event(event.kind, plain.from_text(text)), None, text))
        if (counted := self._group.submit(_Request(pending, seen), self._commit)) is None:
            return None
        with self._lock:
            stored = set(noted)
            self._unsuited = [subject for subject in self._unsuited if subject not in stored]
        return counted[: len(events)]

    def note_unsuited(self, lesson: Lesson) -> None:
        """It is stored with the next events, so that no later opening is refused for it."""
        with self._lock:
            self._unsuited.append(lesson.subject)

    def _commit(
        self, listed: Callable[[], list[_Request]], looks_up_keys: bool = False
    ) -> list[Counted]:
        with self.store.database.writing(self.store.agent) as connection:
            is_behind, requests = self._fetch(connection, _FETCHED_UNDER_LOCK), listed()
            if is_behind:
                return [None] * len(requests)
            keys = [x.key for own, _ in requests for x in own if x.key and looks_up_keys]
            results, rows, committed = self._admitted(requests, self._taken(connection, keys))
            try:
                if rows:
                    connection.execute(_INSERT, rows)
            except sa.exc.IntegrityError:
                if looks_up_keys:
                    raise
                connection.rollback()
                committed = None
        if committed is None:
            # Memory has no record of a settled decision, so its id can be given again.
            return self._commit(listed, looks_up_keys=True)
        self._take_in(committed)
        return results

    def _admitted(self, requests: list[_Request], taken: set[bytes]) -> tuple[Any, Any, Any]:
        """Each request's result, and the events that count: as rows, and for `_take_in`."""
        results: list[Counted] = []
        rows, committed, number, ground = [], [], self.events, self._ground
        for pending, seen in requests:
            if seen < ground.number and any(x.event.kind in (*WITH_DATA, ARM) for x in pending):
                results.append(None)
                continue
            results.append(counted := [])
            for event, key, text in pending:
                counted.append(key is None or (key not in taken and self._is_new(event)))
                if not counted[-1]:
                    continue
                if key is not None:
                    taken.add(key)
                number += 1
                ground = ground.after(number, event.kind)
                checksum = _checksum(number, event.kind, text)
                own = {"number": number, "kind": event.kind, "key": key, "body": text}
                rows.append(own | {"agent": self.store.agent, "checksum": checksum})
                committed.append((number, event, checksum))
        return results, rows, committed

    def _taken(self, connection: sa.Connection, keys: list[bytes]) -> set[bytes]:
        parts = ({"agent": self.store.agent, "keys": x} for x in batched(keys, _KEYS_AT_ONCE))
        return {key for part in parts for key in connection.scalars(_KEYS, part)}

    def made(self, id: Id) -> list[Entry]:
        return self.store.made(id)

    def log(self, events: int | None = None) -> Contents:
        return self.store.log(events)
