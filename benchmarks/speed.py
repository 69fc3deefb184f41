"""Timings. Run them on a machine that is doing nothing else.

python -m benchmarks.speed [simulated] [live] [first_decision]
"""

import subprocess
import sys
from functools import partial

import jax
import numpy as np
from scipy.special import expit

import ppl_bandits as pb
from benchmarks import blackjax_peer, truth
from benchmarks.report import mean_and_error, run_parts, table, timed

HORIZON = 1000


def simulated() -> None:
    """Figure 1 with the flat prior, 100 runs at once."""
    runs, env = 100, pb.envs.Gaussian(np.arange(1, 11))
    keys = jax.random.split(jax.random.key(0), runs)
    compiling, peer = timed(jax.jit(blackjax_peer.figure_one(HORIZON)).lower(keys).compile)
    results = {"The paper's SGLD on BlackJAX": (compiling, *timed(partial(peer, keys)))}
    for sampler in ("sgld", "exact"):

        def play(sampler: str = sampler) -> np.ndarray:
            agent = pb.Agent(pb.families.Gaussian(7.5, 2), 10, sampler=sampler, seed=0)
            return pb.simulate(agent, env, horizon=HORIZON, runs=runs).regret.values[:, -1]

        first, regret = timed(play)
        warm = np.median([timed(play)[0] for _ in range(3)])
        results[f"`{sampler}`"] = (first - warm, warm, regret)
    slowest = next(iter(results.values()))[1]
    table(
        ["Sampler", "Compiling, s", "A decision, µs", "Speed-up", "Regret"],
        [
            [
                name,
                round(compiling),
                f"{seconds / runs / HORIZON * 1e6:,.1f}",
                round(slowest / seconds),
                mean_and_error(np.asarray(regret)),
            ]
            for name, (compiling, seconds, regret) in results.items()
        ],
    )


def _one_round(agent: pb.Agent, reward: float, context: np.ndarray | None) -> object:
    """Returns the state, so that the timer can wait for the update to finish."""
    agent.update(agent.select(context), reward, context)
    return agent._now.bandit.state


def live() -> None:
    """A `select` and an `update`, with the two sizes taking turns."""
    rng, rows = np.random.default_rng(0), []
    x = rng.normal(size=(10**6, 10)).astype(np.float32)
    clicks = rng.random(len(x)) < expit(x @ rng.normal(size=10))
    for name, model, rewards, contexts in [
        ("Gaussian", pb.families.Gaussian(), rng.normal(size=len(x)), None),
        ("Logistic, 10 features", truth.logistic, clicks, x),
    ]:
        agents = {n: pb.Agent(model, 5, seed=0) for n in (1000, len(x))}
        times = {n: [] for n in agents}
        for n, agent in agents.items():
            agent.update_batch(
                np.arange(n) % 5, rewards[:n], contexts if contexts is None else x[:n]
            )
        for i in range(301):
            context = None if contexts is None else x[i]
            for n, agent in agents.items():
                times[n].append(timed(partial(_one_round, agent, rewards[i], context))[0] * 1e6)
        # The first round compiles.
        (few, _), (many, worst) = (np.percentile(t[1:], [50, 99]) for t in times.values())
        rows.append([name, round(few), round(many), f"{many / few:.2f}", round(worst)])
    table(["Five arms", "1,000 rows, µs", "10^6 rows, µs", "Ratio", "99th percentile, µs"], rows)


_FIRST_DECISION = """
import time
began = time.perf_counter()
import numpy as np, ppl_bandits as pb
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


def first_decision() -> None:
    """In a new process, with nothing compiled."""
    rows = []
    for arguments in [
        ("clicks", "np.ones(4)", 1),
        ("hierarchical_clicks", None, 1),
        ("revenue", None, {"bought": 1, "amount": 9.5}),
    ]:
        command = [sys.executable, "-c", _FIRST_DECISION.format(*arguments)]
        seconds = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
        rows.append([f"`{arguments[0]}.py`", *(f"{float(s):.1f}" for s in seconds)])
    table(["Model", "Imports, s", "`Agent` and first `select`, s", "First `update`, s"], rows)


if __name__ == "__main__":
    run_parts(simulated, live, first_decision)
