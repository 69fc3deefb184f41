"""A database that fails says why, and leaves the agent as it was."""

import shutil
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa

import ppl_bandits as pb
from ppl_bandits.storage import database, stored_ledger
from ppl_bandits.storage.group_commit import GroupCommit
from tests.storage.databases import engine_of, execute
from tests.storage.test_stored import coins


def state(agent):
    return agent.arms, repr(agent), agent.waiting()["id"].tolist(), agent.log()["id"].tolist()


def calls(agent, id):
    return [
        lambda: agent.decide(id="new"),
        lambda: agent.report(id, 1),
        lambda: agent.expire(10**10),
        lambda: agent.update("a", 1),
        lambda: agent.update_batch(["a"], [1]),
        lambda: agent.decay(0.5),
        lambda: agent.add_arm("c"),
        lambda: agent.remove_arm("a"),
    ]


def test_locked(storage, monkeypatch):
    monkeypatch.setattr(database, "WAIT_SECONDS", 0.05)
    agent = coins(storage, timeout=9**9)
    id, before = agent.decide().id, state(agent)
    with engine_of(storage).begin() as other:
        other.execute(sa.text("UPDATE ppl_bandits_agents SET seeded_openings = 0"))
        for call in calls(agent, id):
            with pytest.raises(pb.StorageError, match="is locked by another process"):
                call()
    assert state(agent) == before and agent.report(id, 1)


def test_full(tmp_path):
    agent = coins(str(tmp_path / "agent.db"))
    with agent._ledger.store.database.reading() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
    before = state(agent)
    with pytest.raises(pb.StorageError, match="is full"):
        agent.decide({"note": "x" * 10**5})
    assert state(agent) == before


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("UPDATE ppl_bandits_events SET body = '0.25' WHERE number = 4", "event 4 .* checksum"),
        ("DELETE FROM ppl_bandits_events WHERE number = 4", "event 4 .* is missing"),
        ("UPDATE ppl_bandits_schema SET version = 99", "newer than this release.* Upgrade"),
        ("DELETE FROM ppl_bandits_schema", "is damaged: its schema"),
    ],
)
def test_damaged_or_newer(storage, harm, message):
    agent = coins(storage)
    for _ in range(3):
        agent.decay(0.5)
    execute(storage, harm)
    with pytest.raises(pb.StorageError, match=message):
        coins(storage)


def test_a_database_that_has_gone_back_in_time(storage):
    agent = coins(storage)
    agent.update("a", 1)
    execute(storage, "DELETE FROM ppl_bandits_events WHERE number = 3")
    for _ in range(2):
        with pytest.raises(pb.StorageError, match="restored from a backup"):
            agent.update("a", 1)
        coins(storage).update("b", 0)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    coins(None).save(path := tmp_path / "agent.zip")
    before = path.read_bytes()
    with pytest.raises(pb.StorageError, match="is damaged, or is not a database"):
        coins(path)
    assert path.read_bytes() == before
    sqlite3.connect(other := tmp_path / "other.db").execute("CREATE TABLE t (x)").connection.close()
    before = other.read_bytes()
    with pytest.raises(pb.StorageError, match="holds no stored agent"):
        pb.evaluate("a", other)
    assert other.read_bytes() == before


def test_unreachable_and_the_password_stays_secret(tmp_path):
    with pytest.raises(pb.StorageError, match="cannot be reached: there is no folder"):
        coins(tmp_path / "absent" / "agent.db")
    # The port is ours, and nothing listens on it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://me:hush@127.0.0.1:{closed.getsockname()[1]}/db?password=hush"
        with pytest.raises(pb.StorageError, match="cannot be reached") as caught:
            coins(url)
    assert "hush" not in f"{caught.value} {caught.value.__cause__}"


def test_a_lost_connection_is_made_again(storage):
    agent = coins(storage)
    if "://" in storage:
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        assert execute(
            storage, f"SELECT pg_terminate_backend(pid, 999) FROM pg_stat_activity WHERE {others}"
        )
    assert agent.report(agent.decide().id, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage": 3}, "must be a path or"),
        ({"storage": ":memory:"}, "names no file"),
        ({"storage": "mysql:///db"}, "must be SQLite or PostgreSQL"),
        ({"storage": "a b://"}, "is not a URL"),
        ({"storage": "agent.db", "name": "a\0"}, "printable characters"),
    ],
)
def test_bad_options(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        coins(**options)


def test_bad_input_is_not_stored(storage, monkeypatch):
    monkeypatch.setattr(stored_ledger, "MAX_EVENT_BYTES", 2000)
    agent = coins(storage)
    id, before = agent.decide().id, state(agent)
    for call in [
        lambda: agent.report(id, 7),
        lambda: agent.update("a", 1, weight=-1),
        lambda: agent.update("a", 1, weight=1e18),
        lambda: agent.update_batch(["a"], [1], weights=[1e18]),
        lambda: agent.update_batch(["a", "b"], [1, 7]),
        lambda: agent.update_batch(["a"] * 999, [1] * 999),
        lambda: agent.add_arm("a"),
        lambda: agent.add_arm("c", alpha=-1),
    ]:
        with pytest.raises(ValueError):
            call()
    assert state(agent) == state(coins(storage)) == before


def test_a_migration_is_whole_or_not_at_all(storage, monkeypatch):
    def step(connection):
        connection.execute(sa.text("ALTER TABLE ppl_bandits_agents ADD COLUMN note TEXT"))

    def failing_step(connection):
        step(connection)
        connection.execute(sa.text("SELECT absent"))

    coins(storage).update("a", 1)
    monkeypatch.setattr(database, "VERSION", database.VERSION + 1)
    monkeypatch.setitem(database.MIGRATIONS, database.VERSION - 1, failing_step)
    with pytest.raises(pb.StorageError, match="absent"):
        coins(storage)
    monkeypatch.setitem(database.MIGRATIONS, database.VERSION - 1, step)
    assert [coins(storage).summary()["pulls"].sum() for _ in range(2)] == [1, 1]


def test_a_database_of_the_first_schema_opens(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "released/schema_1.db", path := tmp_path / "agent.db")
    agent = coins(path, timeout=60, default_reward=0)
    assert agent.arms == ["b", "c"] and agent.waiting()["id"].tolist() == ["waits"]
    assert agent.log()[["id", "reward", "town"]].to_numpy().tolist() == [[1, 0, "n"], [2, 1, "s"]]
    assert agent._now.bandit.history.reward_sums.tolist() == [2.5, 1, 0]
    with pytest.raises(ValueError, match="already a decision"):
        agent.decide(id=1, now=100)


def test_waiting_threads_share_a_commit_and_its_failure():
    group, began, may_end, groups = GroupCommit(), threading.Event(), threading.Event(), []

    def commit(listed):
        groups.append(sorted(items := listed()))
        began.set()
        may_end.wait()
        return [1 / item for item in items]

    with ThreadPoolExecutor(4) as threads:
        first = threads.submit(group.submit, 4, commit)
        began.wait()
        later = [threads.submit(group.submit, item, commit) for item in range(3)]
        while len(group._queue) < 3:
            may_end.wait(0.001)
        may_end.set()
    assert groups == [[4], [0, 1, 2]] and first.result() == 0.25
    assert {type(x.exception()) for x in later} == {ZeroDivisionError}
    assert group.submit(2, commit) == 0.5


@pytest.mark.parametrize(
    "storage",
    [
        "postgresql:/user:sesame@localhost/name",
        "postgresql://user:open@sesame@localhost/name",
        "host=localhost password=sesame",
    ],
)
def test_a_mistyped_url_is_not_quoted(storage):
    with pytest.raises(ValueError, match="not a URL") as refusal:
        pb.Agent(pb.families.Bernoulli(), 2, storage=storage)
    assert "sesame" not in str(refusal.value)
