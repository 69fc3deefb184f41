"""The time and the memory of a large load, and of saving it."""

import ctypes
import gc
import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import expit

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import timed
from benchmarks.speed import page
from benchmarks.yardstick import in_new_process


def _memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _load(sampler: str, size: int) -> list[object]:
    rng = np.random.default_rng(0)
    x, arms = (
        rng.standard_normal((size, 10), np.float32),
        rng.integers(5, size=size, dtype=np.int32),
    )
    rewards = (rng.random(size) < expit(x @ rng.normal(size=10))).astype(np.float32)
    data = x.nbytes + arms.nbytes + rewards.nbytes
    model = pb.families.LinearGaussian() if sampler == "exact" else truth.logistic

    def load() -> tuple[float, int, pb.Agent]:
        gc.collect()
        # Freed memory goes back to the system, and the record of the peak starts again.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, agent = _memory("VmRSS"), pb.Agent(model, 5, sampler=sampler, seed=0)
        seconds, _ = timed(lambda: agent.update_batch(arms, rewards, x))
        return seconds, _memory("VmHWM") - before, agent

    (first, first_memory), (seconds, memory, agent) = load()[:2], load()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.zip")
        saving = min(timed(partial(agent.save, path))[0] for _ in range(2))
        loading = timed(lambda: pb.Agent.load(path, model))[0]
    compiling = f"{first - seconds:.0f} s, {(first_memory - memory) / 1e6:,.0f} MB"
    times = (f"{x:.2f}" for x in (seconds, memory / data, saving, loading))
    return [f"`{sampler}`", size, round(data / 1e6), *times, compiling]


def bulk() -> None:
    """One `update_batch` of five arms and 10 features, in a new process for each sampler."""
    rows = [in_new_process(_load, sampler, 10**6) for sampler in ("sgld", "exact")]
    header = ["Sampler", "Rows", "Data, MB", "Seconds", "Peak memory added / data", "`save`, s"]
    page.publish("bulk", [*header, "`load`, s", "Compiling adds"], rows)
