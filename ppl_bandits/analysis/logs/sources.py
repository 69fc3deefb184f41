"""From whatever names a log to its table: a frame, a file, or a stored agent's database."""

import os
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ppl_bandits.agent import decision_log
from ppl_bandits.analysis.logs.files import read_table
from ppl_bandits.analysis.logs.tables import Table
from ppl_bandits.errors import InputError, InputTypeError

_SQLITE = b"SQLite format 3\0"


class Reading(NamedTuple):
    """How to read a file. In a database, the agent's `name` is needed if there are several."""

    encoding: str | None = None
    sheet: str | None = None
    name: str | None = None


def table_of(log: Any, names: Sequence[Any], reading: Reading) -> Table:
    """The table whose header has `names`, without decisions that have yet to mature."""
    title = "The log"
    if _is_database(log):
        title, log = _stored_log(log, reading.name)
    elif isinstance(log, str | PathLike):
        return read_table(Path(log), names, reading.encoding, reading.sheet)
    elif not (hasattr(log, "columns") or isinstance(log, Mapping | list)):
        raise InputTypeError(f"log must be a frame or the path of a file, not {log!r:.200}.")
    try:
        table = Table.of_frame(log).checked(title, names)
    except InputError as error:
        raise InputError(f"{title}: {error}") from None
    return table.matured()


def _is_database(log: Any) -> bool:
    if isinstance(log, str) and "://" in log:
        return True
    if not isinstance(log, str | PathLike) or not Path(log).is_file():
        return False
    # Closing a file drops all of a process's locks on it, which an open agent there relies on.
    if os.path.exists(f"{Path(log).resolve()}-wal"):
        return True
    with open(log, "rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


def _stored_log(storage: Any, name: str | None) -> tuple[str, Any]:
    # SQLAlchemy takes a while to import.
    from ppl_bandits.storage.database import Database
    from ppl_bandits.storage.stored_ledger import Store, names_in

    database = Database(storage, may_create=False)
    names = names_in(database)
    if name is None:
        name = names[0] if len(names) == 1 else "default"
    if name not in names:
        raise InputError(
            f"The database {database.title} has no agent named {name!r}. Give one of the names "
            f"{names!r:.500}."
        )
    store = Store(database, name)
    contents = store.log()
    frame = decision_log.table(contents.settled, store.default_reward, contents.matured)
    return f"The stored agent {name!r}", frame
