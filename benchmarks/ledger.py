"""What decisions by id cost, in memory and in SQLite.

python -m benchmarks.ledger [cost] [threads] [opening]
"""

import itertools
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import publish, run_parts
from benchmarks.yardstick import in_new_process, time_nuts
from ppl_bandits.storage import plain
from ppl_bandits.storage.events import DECISION, EXPIRY, REWARD, Event
from ppl_bandits.storage.group_commit import GroupCommit

_publish = partial(publish, "late")

RATES, LATE = [0.1, 0.11, 0.09], {"timeout": 600, "default_reward": 0}
FEATURES, THREADS = 5, 8
MODELS = {
    "Clicks, `exact`": (pb.families.Bernoulli(), "exact", False),
    "Clicks, `sgld`": (pb.families.Bernoulli(), "sgld", False),
    "Linear, `exact`": (pb.families.LinearGaussian(), "exact", True),
    "Logistic, `sgld`": (truth.logistic, "sgld", True),
}


def _plain_round(agent: pb.Agent, now: int, context: Any, luck: float) -> None:
    arm = agent.select(context)
    agent.update(arm, int(luck < RATES[arm]), context)


def _all_reported(agent: pb.Agent, now: int, context: Any, luck: float) -> None:
    made = agent.decide(context, now=now)
    agent.report(made.id, int(luck < RATES[made.arm]), now=now)


def _clicks_reported(agent: pb.Agent, now: int, context: Any, luck: float) -> None:
    made = agent.decide(context, now=now)
    if luck < RATES[made.arm]:
        agent.report(made.id, 1, now=now)
    if now % 60 == 0:
        agent.expire(now)


def cost() -> None:
    """The ways take turns in blocks, so that a change in the machine's speed affects all alike."""
    ways = [
        (_plain_round, {}),
        (_all_reported, {}),
        (_all_reported, LATE),
        (_clicks_reported, LATE),
    ]
    rng, block, blocks, warm, rows = np.random.default_rng(0), 250, 24, 4, []
    for name, (model, sampler, has_context) in MODELS.items():
        agents = [pb.Agent(model, 3, sampler=sampler, seed=0, **options) for _, options in ways]
        seconds = np.zeros((blocks, len(ways)))
        for number, place in np.ndindex(seconds.shape):
            contexts = rng.normal(size=(block, FEATURES)) if has_context else [None] * block
            rounds = zip(itertools.count(number * block), contexts, rng.random(block).tolist())
            began = time.perf_counter()
            for given in rounds:
                ways[place][0](agents[place], *given)
            seconds[number, place] = time.perf_counter() - began
        first, *others = seconds[warm:].mean(axis=0) / block
        rows.append([name, round(1e6 * first), *(f"{x / first:.1f}" for x in others)])
    header = ["No default", "A default, all reported", "A default, clicks reported"]
    _publish("cost", ["Model", "Plain round, µs", *header], rows)


def _rate(write: Callable[[], int], seconds: float = 1.0) -> float:
    """Writes a second, over all the threads."""
    deadline = time.perf_counter() + seconds

    def work(_: int) -> int:
        count = 0
        while time.perf_counter() < deadline:
            count += write()
        return count

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(work, range(THREADS))) / seconds


def _bare_writer(path: Path, is_grouped: bool, pause: float) -> Callable[[], int]:
    """Inserts of a row like a decision's, through Python's own driver."""
    group, connection = (
        GroupCommit(),
        sqlite3.connect(path, isolation_level=None, check_same_thread=False),
    )
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE events (id TEXT PRIMARY KEY, time REAL, arm INTEGER, probability REAL)"
    )

    def commit(listed: Callable[[], list[Any]]) -> list[int]:
        rows = listed()
        for part in [rows] if is_grouped else [[row] for row in rows]:
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", part)
            time.sleep(pause)
            connection.commit()
        return [1] * len(rows)

    return lambda: group.submit((os.urandom(16).hex(), time.time(), 1, 0.5), commit)


def _agents_writer(path: Path, sampler: str, pause: float) -> Callable[[], int]:
    agent = pb.Agent(pb.families.Bernoulli(), 3, sampler=sampler, storage=path, **LATE)
    agent.warm_up()
    sa.event.listen(agent._ledger.store.database._engine, "commit", lambda _: time.sleep(pause))
    rng = np.random.default_rng(0)

    def write() -> int:
        made = agent.decide()
        return 1 + agent.report(made.id, int(rng.random() < RATES[made.arm]))

    return write


def _rates(pause: float) -> np.ndarray:
    """The writers take turns. Each commit takes longer by `pause`, as on a slower disk."""
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, str(number)) for number in itertools.count())
        writers = [_bare_writer(next(paths), is_grouped, pause) for is_grouped in (True, False)]
        writers += [_agents_writer(next(paths), sampler, pause) for sampler in ("exact", "sgld")]
        return np.mean([[_rate(x) for x in writers] for _ in range(4)][1:], axis=0)


def threads() -> None:
    names = ["Bare inserts that share commits", "Bare inserts, each with its own commit"]
    names += ["`decide` and `report`, `exact`", "`decide` and `report`, `sgld`"]
    columns = []
    for rates in map(_rates, (0, 0.004)):
        columns += [list(map(round, rates)), [f"{x / rates[0]:.2f}" for x in rates]]
    header = ["Writer", "Calls a second", "Ratio", "With 4 ms more a commit", "Ratio"]
    _publish("threads", header, zip(names, *columns, strict=True))


def _stored(path: Path, timeout: int) -> pb.Agent:
    return pb.Agent(truth.logistic, 3, storage=path, timeout=timeout, default_reward=0)


def _fill(
    path: Path, timeout: int, contexts: np.ndarray, arms: np.ndarray, clicks: np.ndarray
) -> None:
    """Through the ledger, as one call for each decision would take minutes."""
    agent, block = _stored(path, timeout), 5000
    for start in range(0, len(arms), block):
        made, settled = [], []
        for t in range(start, start + block):
            request, old = plain.as_text([contexts[t].tolist(), None, None]), t - timeout - 1
            made.append(Event(DECISION, (t, t, arms.item(t), 1 / 3, request)))
            settled += [Event(REWARD, (t, t + 1, 1))] * clicks.item(t)
            settled += [Event(EXPIRY, (old,))] * (old >= 0 and not clicks.item(old))
        for events in (made, settled):
            assert all(agent._ledger.append(events, agent._now.learnt))
        agent.sync()


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def _time_opening(path: Path, timeout: int) -> tuple[float, float]:
    """The seconds up to a first decision, compiling included, and the memory that is then held."""
    began = time.perf_counter()
    agent = _stored(path, timeout)
    agent.select(np.ones(FEATURES))
    return time.perf_counter() - began, _resident_megabytes()


def opening() -> None:
    rng, rows = np.random.default_rng(0), []
    for size, timeout in [(20_000, 5000), (200_000, 5000), (200_000, 200_000)]:
        contexts, arms = rng.normal(size=(size, FEATURES)).round(4), rng.integers(3, size=size)
        clicks = rng.logistic(size=size) < contexts[:, 0] / 2
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "agent.db")
            in_new_process(_fill, path, timeout, contexts, arms, clicks)
            seconds, memory = in_new_process(_time_opening, path, timeout)
            on_disk = path.stat().st_size // size
            with closing(sqlite3.connect(path)) as connection, connection:
                connection.execute("DELETE FROM ppl_bandits_checkpoints")
            refit, _ = in_new_process(_time_opening, path, timeout)
        nuts = in_new_process(time_nuts, contexts.astype("f"), clicks.astype("f"))
        times = [f"{x:.1f}" for x in (seconds, refit, nuts)]
        rows.append([size, timeout, *times, round(memory), on_disk])
    header = ["Decisions", "Not matured", "Opening, s", "Refitting, s", "One NUTS run, s"]
    _publish("opening", [*header, "Memory, MB", "Bytes a decision on disk"], rows)


if __name__ == "__main__":
    run_parts(cost, threads, opening)
