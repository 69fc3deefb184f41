"""The how-to's server, as a real process on loopback."""

import json
import os
import runpy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextmanager
def server(path):
    """The socket is ours and already listens, so requests wait until the process is ready."""
    settings = {"BANDIT_STORAGE": str(path), "PYTHONPATH": str(ROOT)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = listener.getsockname(), listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "serve:app", "--fd", str(descriptor)]
        process = subprocess.Popen(
            [*command, "--log-level", "warning"],
            cwd=ROOT / "examples",
            env=os.environ | settings,
            pass_fds=[descriptor],
        )

    def post(route, **body):
        connection = HTTPConnection(*address, timeout=120)
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            return response.status, json.load(response)

    try:
        yield post
    finally:
        process.kill()
        process.wait()


def test_two_workers_share_the_decisions_and_a_kill_loses_none(tmp_path, monkeypatch):
    def visit(number):
        deciding, rewarding = posts[:: 1 if number % 2 else -1]
        status, made = deciding("/decide", country=["de", "<fr>", None][number % 3])
        assert status == 200 and made["probability"] >= 0.02
        if made["arm"] == "blue" and number % 10:
            assert rewarding("/reward", id=made["id"], clicked=True) == (200, {"learnt": True})
            return made["id"], True
        return made["id"], False

    path = tmp_path / "agent.db"
    with server(path) as first, server(path) as second, ThreadPoolExecutor(4) as threads:
        posts = first, second
        clicked = dict(threads.map(visit, range(200)))
    with server(path) as post:
        for was_clicked in (True, False):
            id = next(id for id in clicked if clicked[id] == was_clicked)
            assert post("/reward", id=id, clicked=True) == (200, {"learnt": not was_clicked})
        assert post("/reward", id="never made", clicked=True)[0] == 404
        assert sum(post("/decide", country="de")[1]["arm"] == "blue" for _ in range(20)) > 14

    monkeypatch.setenv("BANDIT_STORAGE", str(path))
    agent, clicks = runpy.run_path(str(ROOT / "examples/serve.py"))["agent"], sum(clicked.values())
    assert len(agent.log()) == agent.summary({"country": "de"})["pulls"].sum() == clicks + 1
    assert agent.expire(time.time() + 601) == 220 - clicks - 1
