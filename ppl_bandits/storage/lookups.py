"""Reads single events of a stored agent, at a cost that does not grow with its ledger."""

from collections.abc import Iterable, Iterator
from itertools import batched

import sqlalchemy as sa

from ppl_bandits.storage.database import events
from ppl_bandits.storage.events import DECISION, REWARD, Entry, Event, Id, Key
from ppl_bandits.storage.stored_ledger import Store, key_of

# An event may be large.
_AT_ONCE = 250
_COLUMNS = events.c.number, events.c.kind, events.c.body, events.c.checksum


def _with(store: Store, column: sa.Column, wanted: Iterable[object]) -> Iterator[Event]:
    for part in batched(wanted, _AT_ONCE):
        query = sa.select(*_COLUMNS).where(events.c.agent == store.agent, column.in_(part))
        with store.database.reading() as connection:
            rows = connection.execute(query).all()
        yield from map(store.event, sorted(rows))


def numbered(store: Store, numbers: Iterable[int]) -> Iterator[Event]:
    """The events that have these numbers, which are in ascending order."""
    return _with(store, events.c.number, numbers)


def decisions(store: Store, ids: Iterable[Id]) -> dict[Id, list[Entry]]:
    """The entries of those that have these ids, as they were made, and numbered from 0."""
    found = _with(store, events.c.key, (key_of(DECISION, id) for id in ids))
    return {event.body[0]: Entry.made_by(event, 0) for event in found}


def settlement(store: Store, key: Key) -> Event | None:
    """An entry's reward or its expiry, if it has had either."""
    return next(_with(store, events.c.key, [key_of(REWARD, key)]), None)


def number_of(store: Store, id: Id) -> int:
    """That of the event which made a decision."""
    own = events.c.agent == store.agent, events.c.key == key_of(DECISION, id)
    with store.database.reading() as connection:
        return connection.execute(sa.select(events.c.number).where(*own)).scalar_one()
