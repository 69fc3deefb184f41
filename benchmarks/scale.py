"""Large loads, many arms and large batches. Run it on Linux, on a machine doing nothing else.

python -m benchmarks.scale [loading] [many_arms] [batches]
"""

import ctypes
import gc
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy.special import expit

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import publish, run_parts, timed
from models import clicks

BATCH = 10_000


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


def loading() -> None:
    """One `update_batch` of five arms and 10 features, in a new process for each row."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        cases = [(sampler, size) for sampler in ("sgld", "exact") for size in (10**6, 10**7)]
        rows = list(pool.map(_load, *zip(*cases, strict=True)))
    header = ["Sampler", "Rows", "Data, MB", "Seconds", "Peak memory added / data", "`save`, s"]
    publish("fidelity", "loading", [*header, "`load`, s", "Compiling adds"], rows)


def many_arms() -> None:
    """1,000 arms with 100 rows each, one of which is clearly the best."""
    rng, rows = np.random.default_rng(0), []
    arms, x = np.arange(100_000) % 1000, rng.normal(size=(100_000, 10))
    x[:, 0] = 1
    rewards = rng.random(len(arms)) < np.where(arms == 7, 0.9, 0.1)
    for name, model, sampler, contexts, context in [
        ("Bernoulli, `exact`", pb.families.Bernoulli(), "exact", None, None),
        ("Bernoulli, `sgld`", pb.families.Bernoulli(), "sgld", None, None),
        ("Logistic, 10 features, `sgld`", truth.logistic, "sgld", x, np.eye(10)[0]),
    ]:
        agent = pb.Agent(model, 1000, sampler=sampler, seed=0)
        agent.warm_up(context)
        loaded = timed(partial(agent.update_batch, arms, rewards, contexts))[0]
        seconds, served = zip(
            *(timed(partial(agent.select, context)) for _ in range(2000)), strict=True
        )
        best = f"{np.mean(np.array(served) == 7):.0%}"
        rows.append([name, f"{loaded:.1f}", f"{1e3 * np.mean(seconds):.1f}", best])
    publish(
        "fidelity",
        "many arms",
        ["1,000 arms", "Loading, s", "Mean `select`, ms", "Best arm served"],
        rows,
    )


def batches() -> None:
    """`select_batch` after 1,000 rows, beside 100 simulated runs of 1,000 rounds."""
    rng, rows = np.random.default_rng(0), []
    x = rng.normal(size=(BATCH, 4))
    for name, model, sampler, env, arms, contexts in [
        (
            "Figure 1, `sgld`",
            pb.families.Gaussian(7.5, 2),
            "sgld",
            pb.envs.Gaussian(range(1, 11)),
            10,
            None,
        ),
        (
            "Ten coins, `exact`",
            pb.families.Bernoulli(),
            "exact",
            pb.envs.Bernoulli(np.linspace(0.1, 0.2, 10)),
            10,
            None,
        ),
        ("`clicks.py`, `sgld`", clicks.model, "sgld", clicks.scenario(), 3, x),
    ]:
        agent = pb.Agent(model, arms, sampler=sampler, seed=0)
        simulate = partial(pb.simulate, agent, env, horizon=1000, runs=100, progress=False)
        simulated = min(timed(simulate)[0] for _ in range(2)) / 100_000
        seen = None if contexts is None else x[:1000]
        agent.update_batch(np.arange(1000) % arms, rng.integers(2, size=1000), seen)
        select = partial(agent.select_batch, contexts, size=BATCH)
        batched = np.median([timed(select)[0] for _ in range(4)][1:]) / BATCH
        rows.append(
            [name, f"{1e6 * batched:.1f}", f"{1e6 * simulated:.1f}", f"{batched / simulated:.2f}"]
        )
    publish("fidelity", "batches", ["Model", "In a batch, µs", "Simulated, µs", "Ratio"], rows)


if __name__ == "__main__":
    run_parts(loading, many_arms, batches)
