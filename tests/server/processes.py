"""The command as a real process on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-c", "from ppl_bandits.cli import main; main()", "serve"]
PATIENCE = 240


def until(condition):
    """What it gives, once that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.05)
    return found


def environment(folder, **settings):
    kept = {k: x for k, x in os.environ.items() if not k.startswith("PPL_BANDITS_")}
    # A server that is killed cannot remove its temporary folder.
    return kept | {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder)} | settings


class Server:
    def __init__(self, process, log, workers):
        self.process, self._log = process, log
        until(lambda: len(self.workers) >= workers or process.poll() is not None)
        assert process.poll() is None, self.log
        self.url = re.search(r"serving at (\S+)", self.log)[1]
        self.port = int(self.url.rpartition(":")[2])
        # Each request has a connection of its own, so that any worker may take it.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.client = httpx.Client(
            base_url=self.url, timeout=PATIENCE, limits=limits, trust_env=False, verify=False
        )
        until(lambda: self.health() == 200)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def workers(self):
        return [int(pid) for pid in re.findall(r"Worker (\d+) is serving", self.log)]

    def health(self):
        with suppress(httpx.TransportError):
            return self.client.get("/health").status_code

    def post(self, route, **body):
        response = self.client.post(route, json=body)
        return response.status_code, response.json()

    def metrics(self):
        """Each sample's value, by its name and the values of its labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {(x.name.removeprefix("ppl_bandits_"), *x.labels.values()): x.value for x in samples}

    def kill(self):
        """With its workers, and with no chance to tidy up."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def serving(folder, *arguments, workers=1, port=0, **settings):
    """`settings` are variables of its environment."""
    log = folder / f"{time.monotonic_ns()}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [*COMMAND, *map(str, [*arguments, "--workers", workers, "--port", port])],
            cwd=folder,
            env=environment(folder, **settings),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield Server(process, log, workers)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
