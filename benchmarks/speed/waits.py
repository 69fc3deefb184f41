"""The waits in a new process: for a first decision, and for the command."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.speed import page

_FIRST_DECISION = """
import time
began = time.perf_counter()
import numpy as np
from ppl_bandits import Agent
from models import {0} as source
imported = time.perf_counter()
settings = {{k: getattr(source, k) for k in ("arm_params", "example") if hasattr(source, k)}}
agent = Agent(source.model, source.arms, **settings)
arm = agent.select({1})
decided = time.perf_counter()
agent.update(arm, {2}, {1})
print(imported - began, decided - imported, time.perf_counter() - decided)
"""


_COLD = """
import re, time
began = time.perf_counter()
import numpy as np
from benchmarks.truth import logistic
rng = np.random.default_rng(0)
x = rng.normal(size=(200, 10))
y = 1.0 * (x.sum(axis=1) / 2 > rng.logistic(size=200))
{}
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
print(time.perf_counter() - began, time.perf_counter() - imported, peak)
"""
_COLD_STARTS = {
    "NUTS on 200 rows, 500 + 500 draws": """
import jax
from numpyro.infer import MCMC, NUTS
imported = time.perf_counter()
mcmc = MCMC(NUTS(logistic), num_warmup=500, num_samples=500, progress_bar=False)
mcmc.run(jax.random.key(0), x, y)
np.asarray(mcmc.get_samples()["w"])
""",
    "An agent, 100 rounds and a summary": """
from ppl_bandits import Agent
imported = time.perf_counter()
agent = Agent(logistic, 5, seed=0)
for context, reward in zip(x[:100], y):
    agent.update(agent.select(context), reward, context)
agent.summary(x[0])
""",
    "The simulation of `make demo`": """
from ppl_bandits import Agent, simulate
from models import clicks
imported = time.perf_counter()
agent = Agent(clicks.model, clicks.arms, seed=0)
simulate(agent, clicks.scenario(), horizon=1000, runs=10)
""",
    "Figure 1, 100 runs of 1,000 rounds": """
from ppl_bandits import Agent, envs, families, simulate
imported = time.perf_counter()
agent = Agent(families.Gaussian(7.5, 2), 10, seed=0)
simulate(agent, envs.Gaussian(np.arange(1, 11)), horizon=1000, runs=100)
""",
    "A hierarchy: `diagnose`, `compare` with NUTS, and `simulate`": """
from ppl_bandits import Agent, compare, diagnose, envs, simulate
from models import hierarchical_scores as source
imported = time.perf_counter()
agent, env = Agent(source.model, 5, seed=0), envs.Gaussian([0.1, 0.3, 0.35, 0.5, 0.9])
agent.update_batch(rng.choice(agent.arms, 200), rng.normal(size=200))
diagnose(agent, seed=0)
compare(agent, env, samplers=["sgld", "nuts"], horizon=200, runs=10)
simulate(agent, env, horizon=200, runs=20)
""",
}


def _printed(script: str) -> list[float]:
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, env=env)
    return [float(word) for word in done.stdout.split()]


def cold() -> None:
    """They take turns, three times."""
    runs = [[_printed(_COLD.format(code)) for code in _COLD_STARTS.values()] for _ in range(3)]
    medians = np.median(runs, axis=0)
    rows = [
        [name, f"{whole:.1f}", f"{work:.1f}", f"{work / medians[0, 1]:.2f}", round(peak)]
        for name, (whole, work, peak) in zip(_COLD_STARTS, medians, strict=True)
    ]
    page.publish("cold", ["", "Seconds", "After imports", "In NUTS runs", "Peak memory, MB"], rows)


def waits() -> None:
    rows = []
    for arguments in [
        ("clicks", "np.ones(4)", 1),
        ("hierarchical_clicks", None, 1),
        ("revenue", None, {"bought": 1, "amount": 9.5}),
    ]:
        seconds = _printed(_FIRST_DECISION.format(*arguments))
        rows.append([f"`{arguments[0]}.py`", *(f"{s:.1f}" for s in seconds)])
    header = ["Model", "Imports, s", "`Agent` and first `select`, s", "First `update`, s"]
    page.publish("first", header, rows)

    with tempfile.TemporaryDirectory() as cache:

        def run(words: str) -> str:
            command, began = Path(sys.executable).with_name("ppl-bandits"), time.perf_counter()
            env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            subprocess.run([command, *words.split()], check=True, capture_output=True, env=env)
            return f"{time.perf_counter() - began:.2f}"

        commands = "--help", "simulate models/clicks.py"
        rows = [[f"`ppl-bandits {words}`", run(words), run(words)] for words in commands]
    page.publish("command", ["Command", "First run, s", "Second run, s"], rows)
