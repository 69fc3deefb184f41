"""Two workers under load, while they or their database are killed."""

import os
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx
import pytest

from ppl_bandits.storage.database import Database
from ppl_bandits.storage.stored_ledger import Store
from tests.server.processes import ROOT, serving, until


class Clients:
    """Threads that send each request until it is answered, and note what they were told."""

    def __init__(self, server):
        self.server, self.done, self._ids = server, threading.Event(), count()
        self.arms, self.rewards, self.failures = {}, {}, Counter()
        self.learnt, self.runs = Counter(), []

    def _answer(self, route, **body):
        while not self.done.is_set():
            try:
                status, answer = self.server.post(route, **body)
            except httpx.TransportError:
                status = "no answer"
            if status == 200:
                return answer
            self.failures[status] += 1
            time.sleep(0.02)

    def visit(self):
        id = next(self._ids)
        if not (made := self._answer("/decide", id=id)):
            return
        self.arms[id] = made["arm"]
        assert self._answer("/decide", id=id) in (made, None)
        reward = int(id % (2 if made["arm"] == "B" else 5) == 0)
        for _ in range(2):
            if answer := self._answer("/reward", id=id, reward=reward):
                self.rewards[id] = reward
                self.learnt[id] += answer["learnt"]

    def run(self):
        while not self.done.is_set():
            self.visit()

    def go_on(self, visits):
        wanted = len(self.rewards) + visits
        until(lambda: len(self.rewards) >= wanted)

    def finish(self):
        self.done.set()
        for run in self.runs:
            run.result()


@contextmanager
def under_load(server):
    clients = Clients(server)
    with ThreadPoolExecutor(6) as threads:
        clients.runs = [threads.submit(clients.run) for _ in range(6)]
        try:
            yield clients
        finally:
            clients.finish()


def check_all_is_there_once(clients, server, storage):
    log = Store(Database(storage), "default").log()
    assert clients.arms.items() <= {x.id: x.arm for x in [*log.settled, *log.waiting]}.items()
    assert clients.rewards.items() <= {x.id: x.reward for x in log.settled}.items()
    assert len({x.id for x in [*log.settled, *log.waiting]}) == log.count
    assert max(clients.learnt.values()) == 1
    # Whichever worker answers has learnt just those.
    for _ in range(6):
        arms = server.client.get("/summary").json()["arms"]
        assert Counter({x["arm"]: x["pulls"] for x in arms}) == Counter(x.arm for x in log.settled)


def test_a_kill_loses_and_doubles_nothing(tmp_path):
    with serving(tmp_path, "bernoulli", workers=2) as first, under_load(first) as clients:
        clients.go_on(100)
        first.kill()
        with serving(tmp_path, "bernoulli", workers=2, port=first.port) as server:
            clients.go_on(100)
            clients.finish()
            assert set(clients.failures) == {"no answer"}
            check_all_is_there_once(clients, server, tmp_path / "bandit.db")

            server.process.terminate()
            assert server.process.wait() == 0 and "Traceback" not in server.log


def test_metrics_add_up_over_workers_and_one_that_dies_is_replaced(tmp_path):
    def visit(_):
        made = server.post("/decide")[1]
        for _ in range(2):
            server.post("/reward", id=made["id"], reward=1)
        return made["arm"]

    with serving(tmp_path, "bernoulli", workers=2) as server:
        with ThreadPoolExecutor(6) as threads:
            arms = Counter(threads.map(visit, range(100)))
        os.kill(server.workers[0], signal.SIGKILL)
        arms.update(map(visit, range(20)))
        server.post("/decide"), server.post("/reward", id="never made", reward=1)
        until(lambda: len(server.workers) == 3)

        found = server.metrics()
        assert {arm: found["rewards_total", arm] for arm in arms} == arms
        assert sum(found.get(("decisions_total", arm), 0) for arm in "AB") == 121
        assert found["repeated_rewards_total",] == 120 and found["unknown_rewards_total",] == 1
        assert found["waiting_decisions",] == 1
        assert found["request_seconds_count", "/decide", "200"] == 121
        began = time.time()
        until(lambda: server.metrics()["learning_lag_seconds",] < (time.time() - began) / 2)

        # Workers do not outlive their supervisor, or they would keep its port.
        server.process.kill()
        until(lambda: server.health() is None)


@pytest.fixture
def own_postgres():
    """Its URL, and a function that stops or starts it. Other tests are using the shared one."""
    if "PPL_BANDITS_TEST_POSTGRES" not in os.environ:
        pytest.skip("no PostgreSQL server: run the tests under .ci/with-postgres")
    script = 'echo "$PPL_BANDITS_TEST_POSTGRES $PPL_BANDITS_TEST_PG_CTL"; cat'
    command = ["bash", ROOT / ".ci/with-postgres", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as holder:
        url, control = holder.stdout.readline().split()
        yield url, lambda action: subprocess.run([control, action], check=True)


def test_the_same_on_postgresql_and_it_recovers_when_that_restarts(tmp_path, own_postgres):
    url, pg_ctl = own_postgres
    storage = url.replace("bandits@", "bandits:open-sesame@")
    arguments = tmp_path, "bernoulli", "--storage", storage
    with serving(*arguments, workers=2) as first, under_load(first) as clients:
        clients.go_on(60)
        pg_ctl("stop")
        until(lambda: clients.failures[503] > 20 and first.health() == 503)
        refused = first.client.post("/decide")
        assert refused.status_code == 503 and refused.headers["retry-after"]
        assert "cannot be reached" in refused.text and "sesame" not in refused.text
        assert first.metrics()["request_seconds_count", "/decide", "503"] > 0
        pg_ctl("start")
        clients.go_on(60)
        until(lambda: first.health() == 200)
        assert set(clients.failures) == {503} and len(first.workers) == 2

        first.kill()
        with serving(*arguments, workers=2, port=first.port) as server:
            clients.go_on(60)
            clients.finish()
            check_all_is_there_once(clients, server, storage)
    assert "cannot be reached" in first.log and "sesame" not in first.log + server.log
