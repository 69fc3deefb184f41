"""Saved agents inside the database. They only shorten an opening, and any of them may be deleted.

Each has a label, which says what model and options it is for.
"""

from typing import IO

import sqlalchemy as sa

from ppl_bandits.storage.database import checkpoints
from ppl_bandits.storage.stored_ledger import Store

_PART_BYTES = 2**24
# More than one, since old and new processes run side by side while a service is upgraded.
_LABELS_KEPT = 3


def listed(store: Store) -> dict[str, int]:
    """The number of events behind each label's checkpoint, with the latest first."""
    with store.database.reading() as connection:
        return _listed(connection, store)


def _listed(connection: sa.Connection, store: Store) -> dict[str, int]:
    query = sa.select(checkpoints.c.label, checkpoints.c.events).where(
        checkpoints.c.agent == store.agent, checkpoints.c.part == 0
    )
    return {x[0]: x[1] for x in connection.execute(query.order_by(checkpoints.c.events.desc()))}


def read(store: Store, label: str, file: IO[bytes]) -> None:
    query = sa.select(checkpoints.c.data).where(
        checkpoints.c.agent == store.agent, checkpoints.c.label == label
    )
    query = query.order_by(checkpoints.c.part).execution_options(yield_per=1)
    with store.database.reading() as connection:
        file.writelines(connection.scalars(query))


def write(store: Store, label: str, events: int, file: IO[bytes]) -> None:
    with store.database.writing(store.agent) as connection:
        others = [x for x in _listed(connection, store) if x != label][: _LABELS_KEPT - 1]
        own = checkpoints.c.agent == store.agent
        connection.execute(checkpoints.delete().where(own, checkpoints.c.label.not_in(others)))
        for part, data in enumerate(iter(lambda: file.read(_PART_BYTES), b"")):
            row = {"agent": store.agent, "label": label, "part": part, "events": events}
            connection.execute(checkpoints.insert(), row | {"data": data})
