"""A simulated decision on the paper's Figure 1, with the flat prior."""

from functools import partial

import numpy as np

from benchmarks.speed import page

HORIZON, RUNS = 1000, 100


def simulated() -> None:
    import jax

    import ppl_bandits as pb
    from benchmarks.report import mean_and_error, timed
    from benchmarks.speed import blackjax_peer
    from ppl_bandits.simulation.simulate import fit_together, play

    env, keys = pb.envs.Gaussian(np.arange(1, 11)), jax.random.split(jax.random.key(0), RUNS)
    compiling, peer = timed(jax.jit(blackjax_peer.figure_one(HORIZON)).lower(keys).compile)
    results = {"The paper's SGLD on BlackJAX": (compiling, *timed(partial(peer, keys)))}
    for sampler in ("sgld", "exact", "sgld-paper"):
        parts = fit_together(pb.Agent(pb.families.Gaussian(7.5, 2), 10, sampler=sampler), env)
        once = partial(play, *parts, env, horizon=HORIZON, runs=RUNS, seed=0, progress=False)
        played = [once() for _ in range(1 if sampler == "sgld-paper" else 7)]
        seconds, regret = np.mean([x.playing for x in played]), played[0].result.regret[:, -1]
        results[f"`{sampler}`"] = played[0].compiling, seconds, regret
    rows, theirs = [], next(iter(results.values()))[1]
    for name, (compiling, seconds, regret) in results.items():
        speed = f"{seconds / RUNS / HORIZON * 1e6:,.1f}", f"{theirs / seconds:.1f}"
        rows.append([name, round(compiling), *speed, mean_and_error(np.asarray(regret))])
    header = ["Sampler", "Compiling, s", "A decision, µs", "Speed-up", "Regret"]
    page.publish("simulated", header, rows)
