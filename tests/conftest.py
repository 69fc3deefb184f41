import gc
import os
import sys
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import lru_cache

from ppl_bandits.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The suite's time goes into tracing and compiling. Tracing makes many long-lived objects, and
# the idle threads of XLA and BLAS spin on cores that other workers need.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
gc.set_threshold(100_000, 50, 100)
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})
# JAX reads every entry of its cache before it writes one, to see if it must evict any.
lru_cache.LRUCache._evict_if_needed = lambda *_, **__: None


def pytest_configure(config):
    """One run shares compiled code among its workers, subprocesses and copies of a model."""
    if not worker:
        folder = tempfile.TemporaryDirectory(prefix="ppl-bandits-tests-")
        config.add_cleanup(folder.cleanup)
        options = {
            "jax_enable_compilation_cache": True,
            "jax_compilation_cache_dir": folder.name,
            "jax_persistent_cache_min_compile_time_secs": 0.1,
            # JAX locks only a cache that has a limit. Otherwise a worker may read half an entry.
            "jax_compilation_cache_max_size": 2**32,
        }
        for name, value in options.items():
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)


@pytest.fixture
def new_user(tmp_path):
    """The environment of someone who has compiled nothing, and has set no option for the cache."""
    kept = {k: x for k, x in os.environ.items() if not (k.startswith("JAX_") and "CACHE" in k)}
    return kept | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}


@pytest.fixture(autouse=True, scope="module")
def room_for_compiled_code():
    """Each kernel takes memory maps, and Linux allows a process about 65,000."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def compilations():
    """A list that grows by one name for each program that is compiled, or read from the disk."""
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
