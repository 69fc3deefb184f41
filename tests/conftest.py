import gc
import os
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from ppl_bandits.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The suite's time goes into tracing and compiling. Tracing makes many long-lived objects, and
# XLA's idle threads spin on cores that other workers need.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
gc.set_threshold(100_000, 50, 100)
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})


@pytest.fixture(autouse=True, scope="module")
def room_for_compiled_code():
    """Each kernel takes memory maps, and Linux allows a process about 65,000."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def compilations():
    """A list that grows by one name for each program that XLA compiles during the test."""
    names = []

    def listener(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield names
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def run(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["ppl-bandits", *map(str, arguments)])
        monkeypatch.setattr(os, "environ", dict(os.environ))
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command
