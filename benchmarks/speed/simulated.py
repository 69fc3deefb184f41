"""A simulated decision on the paper's Figure 1, with the flat prior."""

import time
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro

import ppl_bandits as pb
from benchmarks.report import mean_and_error, timed
from benchmarks.speed import page
from ppl_bandits.simulation.simulate import fit_together, play

HORIZON, RUNS = 300, 100


def simulated() -> None:
    from benchmarks.speed import blackjax_peer

    env, keys = pb.envs.Gaussian(np.arange(1, 11)), jax.random.split(jax.random.key(0), RUNS)
    compiling, peer = timed(jax.jit(blackjax_peer.figure_one(HORIZON)).lower(keys).compile)
    results = {"The paper's SGLD on BlackJAX": (compiling, *timed(partial(peer, keys)))}
    for sampler in ("sgld", "exact"):
        parts = fit_together(pb.Agent(pb.families.Gaussian(7.5, 2), 10, sampler=sampler), env)
        once = partial(play, *parts, env, horizon=HORIZON, runs=RUNS, seed=0, progress=False)
        played = [once() for _ in range(3)]
        seconds, regret = np.mean([x.playing for x in played]), played[0].result.regret[:, -1]
        results[f"`{sampler}`"] = played[0].compiling, seconds, regret
    rows, theirs = [], next(iter(results.values()))[1]
    for name, (compiling, seconds, regret) in results.items():
        speed = f"{seconds / RUNS / HORIZON * 1e6:,.1f}", f"{theirs / seconds:.1f}"
        rows.append([name, f"{compiling:.1f}", *speed, mean_and_error(np.asarray(regret))])
    header = ["Sampler", "Compiling, s", "A decision, µs", "Speed-up", "Regret"]
    page.publish("simulated", header, rows)


def _guarded(reward: Any) -> None:
    mean = numpyro.sample("mean", numpyro.distributions.Normal(7.5, 2))
    numpyro.deterministic("safe", mean < 9.5)
    numpyro.sample("reward", numpyro.distributions.Normal(mean, 1), obs=reward)


def features() -> None:
    """The same world with each thing that a live agent can have, simulated and live."""
    env, weighted = pb.envs.Gaussian(np.arange(1, 11)), {"weights": [2.5]}
    options: dict[str, dict[str, Any]] = {
        "Nothing": {},
        "Weights": {},
        "A requirement": {"require": "safe"},
        "`HalfLife(500)`": {"forget": pb.forgetting.HalfLife(500)},
        "`Window(500)`": {"forget": pb.forgetting.Window(500)},
        '`forget="auto"`': {"forget": "auto"},
    }
    rows, noise = [], np.random.default_rng(0).normal(size=HORIZON)
    for name, own in options.items():
        agent = pb.Agent(_guarded, 10, seed=0, **own)
        agent.update_batch([0], [1.0], **(weighted if name == "Weights" else {}))
        played = play(
            *fit_together(agent, env), env, horizon=HORIZON, runs=RUNS, seed=0, progress=False
        )
        agent.warm_up()
        began = time.perf_counter()
        for luck in noise:
            agent.update(arm := agent.select(), arm + 1 + luck)
        live, simulated = time.perf_counter() - began, played.playing / RUNS
        rows.append(
            [
                name,
                *(round(1e6 * x / HORIZON) for x in (simulated, live)),
                f"{live / simulated:.1f}",
            ]
        )
    page.publish("features", ["The agent has", "Simulated, µs", "Live, µs", "Speed-up"], rows)
