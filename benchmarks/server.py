"""`ppl-bandits serve` under load on loopback: its rate, its waits and its memory.

python -m benchmarks.server [speed] [memory] [screenshot]
"""

import asyncio
import heapq
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ppl_bandits as pb
from benchmarks.report import DOCS, publish, run_parts
from ppl_bandits.service import page, status

CONNECTIONS, SECONDS, TURNS = 32, 1.5, 3
CLICKS = str(Path(__file__).parents[1] / "models/clicks.py")
SILENCE = "--timeout", "10", "--default-reward", "0"


class Case(NamedTuple):
    """Under a default reward only clicks are reported, and otherwise every outcome."""

    arguments: tuple[str, ...]
    features: int = 0


CASES = {
    "Clicks, `exact`": Case(("bernoulli", "--arms", "red,green,blue")),
    "Clicks, with a default reward": Case(("bernoulli", "--arms", "red,green,blue", *SILENCE)),
    "Logistic, `sgld`": Case((CLICKS,), 4),
    "Logistic, with a default reward": Case((CLICKS, *SILENCE), 4),
}
RATES = {"red": 0.07, "green": 0.10, "blue": 0.11}


class Connection:
    """As little of HTTP as will do, so that the client is never what is measured."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def ask(self, line: str, body: object = None) -> dict:
        text = "" if body is None else json.dumps(body)
        headers = (
            f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
        )
        self.writer.write(f"{line} HTTP/1.1\r\n{headers}\r\n\r\n{text}".encode())
        head = await self.reader.readuntil(b"\r\n\r\n")
        answer = await self.reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(head + answer)
        return json.loads(answer)


@contextmanager
def served(case: Case) -> Iterator[tuple[int, int]]:
    """The port and the process id of one worker on a new SQLite file."""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("ppl-bandits"), "serve", *case.arguments]
        command += ["--port", "0", "--storage", f"{folder}/bandit.db"]
        with (log := Path(folder, "log")).open("w") as file:
            process = subprocess.Popen(command, stderr=file)
        try:
            while not (found := re.search(r"serving at .*:(\d+)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            time.sleep(0.5)
            yield int(found[1]), process.pid
        finally:
            process.terminate()
            process.wait()


async def load(port: int, case: Case, kind: str, goes_on: Callable[[int], bool]) -> np.ndarray:
    """The waits of all requests but rewards. `goes_on` is told how many have been sent in all."""
    waits, sent = [], itertools.count()

    async def client() -> None:
        connection = Connection(*await asyncio.open_connection("127.0.0.1", port))
        while goes_on(next(sent)):
            features = [1, *(round(random.gauss(), 3) for _ in range(case.features - 1))]
            body = {"context": features} if case.features else {}
            began = time.perf_counter()
            made = await connection.ask(
                *["GET /health"] if kind == "empty" else ["POST /decide", body]
            )
            waits.append(time.perf_counter() - began)
            if kind == "rewarded":
                is_click = random.random() < RATES[made["arm"]]
                if (is_click or SILENCE[0] not in case.arguments) and goes_on(next(sent)):
                    await connection.ask(
                        "POST /reward", {"id": made["id"], "reward": int(is_click)}
                    )
        connection.writer.close()

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))
    return np.array(waits)


def _for_a_while(port: int, case: Case, kind: str) -> np.ndarray:
    end = time.perf_counter() + SECONDS
    return asyncio.run(load(port, case, kind, lambda _: time.perf_counter() < end))


def speed() -> None:
    rows = []
    for name, case in CASES.items():
        with served(case) as (port, _):
            _for_a_while(port, case, "rewarded")
            kinds = "empty", "decisions", "rewarded"
            turns = [[_for_a_while(port, case, kind) for kind in kinds] for _ in range(TURNS)]
        waits = list(map(np.concatenate, zip(*turns, strict=True)))
        empty, alone, rewarded = (len(x) / (SECONDS * TURNS) for x in waits)
        median, slow = 1000 * np.quantile(waits[2], [0.5, 0.99])
        rates = [f"{x:,.0f} ({x / empty:.2f})" for x in (alone, rewarded)]
        rows.append(
            [name, round(empty), *rates, f"{median:.1f}", f"{slow:.1f} ({slow / median:.1f})"]
        )
    header = ["Model", "Empty route", "Decisions", "Decisions, with rewards"]
    publish("service", "http", [*header, "Median, ms", "99th percentile, ms"], rows)


def _megabytes(pid: int) -> int:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def memory() -> None:
    marks = [50_000, 100_000, 150_000, 200_000]
    case = CASES["Clicks, with a default reward"]
    with served(case) as (port, pid):
        row: list[object] = ["Memory, MB", _megabytes(pid)]
        for count in np.diff([0, *marks]).tolist():
            asyncio.run(load(port, case, "rewarded", count.__gt__))
            row.append(_megabytes(pid))
            print(row, flush=True)
    header = ["Requests", "0", *map("{:,}".format, marks)]
    publish("service", "http-memory", header, [row])


def _a_day_of_visits(storage: Path) -> pb.Agent:
    """Traffic swells and falls, and clicks come after about two minutes."""
    rates = {"Free delivery": 0.11, "10% off": 0.10, "New arrivals": 0.07}
    options = {"timeout": 600, "default_reward": 0, "forget": "auto", "name": "banners", "seed": 0}
    agent = pb.Agent(pb.families.Bernoulli(), [*rates], sampler="exact", storage=storage, **options)
    rng, end, clicks = np.random.default_rng(0), time.time(), []
    for moment in np.sort(end - 86_400 * rng.beta(1.3, 1.8, 3000)):
        while clicks and clicks[0][0] < moment:
            clicked, id = heapq.heappop(clicks)
            agent.report(id, 1, now=clicked)
        made = agent.decide(now=moment)
        if rng.random() < rates[made.arm]:
            heapq.heappush(clicks, (moment + rng.lognormal(4, 1.2), made.id))
    agent.expire()
    return agent


def screenshot() -> None:
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        text = page.html(status.of(_a_day_of_visits(Path(folder, "bandit.db"))), [])
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        shown = browser.new_page(viewport={"width": 1120, "height": 600})
        shown.set_content(text)
        shown.screenshot(path=DOCS / "status.png", full_page=True)


if __name__ == "__main__":
    run_parts(speed, memory, screenshot)
