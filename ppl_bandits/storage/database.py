"""The database behind stored agents: its tables, its connections, and what goes wrong with it."""

import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ppl_bandits.errors import InputError, InputTypeError, StorageError
from ppl_bandits.storage.events import ARM

VERSION = 1
# For a new version, add the step that brings the tables of the one before to it. A step runs in
# the transaction that raises the version, and spells out the tables of its own time.
MIGRATIONS: dict[int, Callable[[sa.Connection], None]] = {}

WAIT_SECONDS = 30
_CONNECT_SECONDS = 10
# Any number will do for PostgreSQL's lock, as long as all releases use the same.
_SCHEMA_LOCK = 0x70706C62

_MISTYPED_URL = re.compile(r"^postgres[\w+]*[:/].*@|\bpassword\s*=", re.IGNORECASE)

_TABLES = sa.MetaData()
schema = sa.Table("ppl_bandits_schema", _TABLES, sa.Column("version", sa.Integer, nullable=False))
agents = sa.Table(
    "ppl_bandits_agents",
    _TABLES,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("default_reward", sa.Text, nullable=False),
    sa.Column("seeded_openings", sa.BigInteger, nullable=False),
)
events = sa.Table(
    "ppl_bandits_events",
    _TABLES,
    sa.Column("agent", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("key", sa.LargeBinary),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.UniqueConstraint("agent", "key", name="ppl_bandits_once"),
)
# A partial index serves only a query that spells out the same constant.
is_about_an_arm = events.c.kind == sa.literal_column(f"'{ARM}'")
sa.Index(
    "ppl_bandits_arms",
    events.c.agent,
    events.c.number,
    sqlite_where=is_about_an_arm,
    postgresql_where=is_about_an_arm,
)
checkpoints = sa.Table(
    "ppl_bandits_checkpoints",
    _TABLES,
    sa.Column("agent", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("label", sa.Text, primary_key=True),
    sa.Column("part", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("events", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# By the start of SQLite's name for an error, or of PostgreSQL's code.
_CAUSES = {
    ("SQLITE_BUSY", "SQLITE_LOCKED", "55P03", "40P01"): "is locked by another process",
    ("SQLITE_FULL", "53100"): "is full, or its disk is",
    ("SQLITE_CORRUPT", "SQLITE_NOTADB", "XX001", "XX002"): "is damaged, or is not a database",
    ("SQLITE_READONLY", "25006", "42501"): "may not be written to",
    ("SQLITE_IOERR", "58"): "cannot be read or written, and its disk may be full",
    ("SQLITE_CANTOPEN", "08", "57P"): "cannot be reached",
}


def is_url(storage: Any) -> bool:
    return isinstance(storage, sa.URL) or (isinstance(storage, str) and "://" in storage)


def _url(storage: Any) -> sa.URL:
    if not isinstance(storage, str | os.PathLike | sa.URL):
        raise InputTypeError(f"storage must be a path or a database's URL, not {storage!r:.200}.")
    try:
        is_path = not is_url(storage)
        url = sa.URL.create("sqlite", database=str(storage)) if is_path else sa.make_url(storage)  # type: ignore[arg-type]
    except (sa.exc.ArgumentError, ValueError):
        # The text may hold a password.
        raise InputError("storage is not a URL such as postgresql://user@host/name.") from None
    # A URL with a slip in it must not pass for a path or a host, which messages would quote.
    if "@" in (url.host or "") or (is_path and _MISTYPED_URL.search(str(storage))):
        raise InputError(
            "storage is not a URL such as postgresql://user:password@host/name, where any @ in "
            "the password is written as %40."
        )
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername not in ("sqlite", "sqlite+pysqlite"):
        raise InputError(
            f"storage must be SQLite or PostgreSQL with psycopg, not {url.drivername}."
        )
    if url.database in (None, "", ":memory:"):
        raise InputError("storage names no file. For an agent in memory, leave it out.")
    return url.set(database=str(Path(url.database).expanduser().absolute()))


def _engine(url: sa.URL) -> sa.Engine:
    if url.get_backend_name() == "sqlite":
        waits = {} if "timeout" in url.query else {"timeout": WAIT_SECONDS}
        # With no isolation level the driver begins no transactions, which `writing` does instead.
        engine = sa.create_engine(url, connect_args={"isolation_level": None} | waits)
        settings = ["PRAGMA synchronous = FULL", "PRAGMA fullfsync = ON"]
    else:
        waits = {} if "connect_timeout" in url.query else {"connect_timeout": _CONNECT_SECONDS}
        try:
            engine = sa.create_engine(
                url, connect_args=waits, pool_pre_ping=True, isolation_level="READ COMMITTED"
            )
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "PostgreSQL needs psycopg. Install the extra `postgresql` of ppl-bandits."
            ) from error
        settings = [
            f"SELECT set_config('lock_timeout', '{1000 * WAIT_SECONDS}', false) "
            "WHERE current_setting('lock_timeout') = '0'"
        ]

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: Any) -> None:
        for setting in settings:
            connection.execute(setting)
        connection.commit()

    return engine


class Database:
    """Its `title` names it in messages, without any password."""

    def __init__(self, storage: Any, may_create: bool = True) -> None:
        url = _url(storage)
        self._is_sqlite = url.get_backend_name() == "sqlite"
        self.title = url.database if self._is_sqlite else url.set(query={}).render_as_string()
        if self._is_sqlite:
            path = Path(str(url.database))
            if not (path.parent.is_dir() if may_create else path.is_file()):
                lacking = f"folder {path.parent}" if may_create else "such file"
                raise self.error(f"cannot be reached: there is no {lacking}")
        self._engine = _engine(url)
        weakref.finalize(self, self._engine.dispose)
        with self.reading() as connection:
            version = self._version(connection)
        if version is None and not may_create:
            raise self.error("holds no stored agent")
        if self._is_sqlite and may_create:
            self._use_write_ahead_log()
        if version != VERSION:
            self._upgrade()

    def error(self, cause: str) -> StorageError:
        return StorageError(f"The database {self.title} {cause}.")

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._explained(error) from error.orig
        except sa.exc.TimeoutError as error:
            raise self.error("is too slow: all connections to it are busy") from error

    @contextmanager
    def writing(self, agent: int | None = None) -> Iterator[sa.Connection]:
        """A transaction that no other writer to this agent overlaps, or to the tables as a whole.

        So an agent's events are committed in the order of their numbers, and a reader skips none.
        """
        with self.reading() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif agent is None:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            else:
                connection.execute(_LOCK_AGENT, {"agent": agent})
            yield connection
            connection.commit()

    def _explained(self, error: sa.exc.DBAPIError) -> StorageError:
        code = getattr(error.orig, "sqlite_errorname", None) or getattr(error.orig, "sqlstate", "")
        cause = "cannot be reached" if code is None else "has failed"
        cause = next((x for codes, x in _CAUSES.items() if code and code.startswith(codes)), cause)
        reason = str(error.orig).strip().partition("\n")[0]
        return self.error(f"{cause} ({reason:.300})")

    def _use_write_ahead_log(self) -> None:
        """SQLite does not wait for this lock, which processes that start together all ask for."""
        deadline = time.monotonic() + WAIT_SECONDS
        with self.reading() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    return
                except sa.exc.OperationalError as error:
                    if "locked" not in str(error.orig) or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def _version(self, connection: sa.Connection) -> int | None:
        if not sa.inspect(connection).has_table(schema.name):
            return None
        version = connection.scalar(sa.select(schema.c.version))
        if type(version) is not int or (version < VERSION and version not in MIGRATIONS):
            raise self.error(f"is damaged: its schema's version is {version!r:.80}")
        if version > VERSION:
            raise self.error(
                f"is newer than this release: its schema has version {version}, and this release "
                f"reads up to {VERSION}. Upgrade ppl_bandits"
            )
        return version

    def _upgrade(self) -> None:
        with self.writing() as connection:
            if (version := self._version(connection)) is None:
                _TABLES.create_all(connection)
                connection.execute(schema.insert(), {"version": VERSION})
                return
            for earlier in range(version, VERSION):
                MIGRATIONS[earlier](connection)
            connection.execute(schema.update().values(version=VERSION))


_LOCK_AGENT = sa.select(agents.c.id).where(agents.c.id == sa.bindparam("agent")).with_for_update()
