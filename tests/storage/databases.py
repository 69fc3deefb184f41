"""Empty databases. PostgreSQL's need a server, which `.ci/with-postgres` starts."""

import os
import uuid
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

KINDS = ["sqlite", "postgresql"]


def engine_of(storage):
    url = sa.make_url(storage if "://" in storage else f"sqlite:///{storage}")
    url = url.set(drivername="postgresql+psycopg") if url.drivername == "postgresql" else url
    return sa.create_engine(url, poolclass=sa.NullPool)


def execute(storage, statement):
    with engine_of(storage).begin() as connection:
        result = connection.execute(sa.text(statement))
        return result.all() if result.returns_rows else None


@contextmanager
def empty(kind, folder):
    """What to pass as `storage`."""
    name = f"test_{uuid.uuid4().hex}"
    if kind == "sqlite":
        yield str(folder / f"{name}.db")
        return
    if not (server := os.environ.get("PPL_BANDITS_TEST_POSTGRES")):
        pytest.skip("no PostgreSQL server: run the tests under .ci/with-postgres")
    with engine_of(server).connect().execution_options(isolation_level="AUTOCOMMIT") as admin:
        admin.execute(sa.text(f"CREATE DATABASE {name}"))
        yield sa.make_url(server).set(database=name).render_as_string(hide_password=False)
        admin.execute(sa.text(f"DROP DATABASE {name} WITH (FORCE)"))
