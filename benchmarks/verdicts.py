"""How often `pb.diagnose` is right, and how long it takes.

python -m benchmarks.verdicts [right] [wrong] [timing]
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import ppl_bandits as pb
from benchmarks.report import publish, run_parts
from tests import broken

SEEDS, SEEDS_IF_WRONG = 40, 10


def _passes(agent: pb.Agent, seeds: int, **options: object) -> int:
    return sum(pb.diagnose(agent, seed=seed, **options).ok for seed in range(seeds))


def right() -> None:
    rng, rows = np.random.default_rng(0), []
    rewards = {
        pb.families.Gaussian(): rng.normal(size=103),
        pb.families.Bernoulli(): rng.random(103) < 0.02,
        pb.families.Poisson(): rng.poisson(0.1, 103),
        pb.families.NormalInverseGamma(): rng.normal(size=103),
    }
    for family, y in rewards.items():
        agent = pb.Agent(family, 3, sampler="exact")
        agent.update_batch([1] * 3 + [2] * 100, y)
        rows.append([f"Exact draws, `{type(family).__name__}`", _passes(agent, SEEDS)])
    publish("fidelity", "right", ["Arms with 0, 3 and 100 rows", f"Passes in {SEEDS} seeds"], rows)


def wrong() -> None:
    y, rows = np.random.default_rng(0).normal(size=100_000), []
    faults = {
        "Shifted by 0.5 sd": {"shift": 0.5},
        "Shifted by 0.25 sd": {"shift": 0.25},
        "Shifted by 0.1 sd": {"shift": 0.1},
        "1.5 times too wide": {"width": 1.5},
        "0.7 times as wide": {"width": 0.7},
        "Stuck": {"memory": 1},
    }
    for name, fault in faults.items():
        agent = broken.agent(**fault)
        agent.update_batch([0, 1] * 50, y[:100])
        rows.append([name, _passes(agent, SEEDS_IF_WRONG, reference=pb.families.Gaussian())])
    for size in (100, 100_000):
        sampler = pb.samplers.PaperSGLD(output_noise=False)
        agent = pb.Agent(pb.families.Gaussian(), 1, sampler=sampler, seed=0)
        agent.update_batch([0] * size, y[:size])
        name = f"`sgld-paper` with no output noise, {size:,} rows"
        rows.append([name, _passes(agent, SEEDS_IF_WRONG)])
    publish("fidelity", "wrong", ["Gaussian arms", f"Passes in {SEEDS_IF_WRONG} seeds"], rows)


def timing() -> None:
    command, rows = Path(sys.executable).with_name("ppl-bandits"), []
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for name in ("clicks", "hierarchical_clicks"):
        began = time.perf_counter()
        path = Path(__file__).parents[1] / "models" / f"{name}.py"
        status = subprocess.run(
            [command, "diagnose", path], capture_output=True, env=env
        ).returncode
        rows.append([f"`{name}`", round(time.perf_counter() - began), status])
    publish("fidelity", "diagnosing", ["Model", "Seconds", "Exit status"], rows)


if __name__ == "__main__":
    run_parts(right, wrong, timing)
