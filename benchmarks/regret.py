"""The default sampler's regret beside exact Thompson sampling.

python -m benchmarks.regret [priors] [close_arms]
"""

import sys

import numpy as np

import ppl_bandits as pb
from benchmarks.report import mean_and_error, run_parts, table
from ppl_bandits.cli.langevin_figure import experiment


def priors() -> None:
    final = experiment(["exact", "sgld"], runs=1000, horizon=1000, seed=0).regret.isel(round=-1)
    rows = [
        [prior, *map(mean_and_error, (exact, ours, ours - exact))]
        for prior in final["prior"].values.tolist()
        for exact, ours in [final.sel(prior=prior).values]
    ]
    table(["Prior", "`exact`", "Default", "Difference"], rows)


def close_arms() -> None:
    env, rounds, rows = pb.envs.Gaussian([0.03, 0]), [50_000, 100_000, 200_000], []
    # The paper's sampler costs about 30 times as much a round.
    for sampler, runs in [("exact", 100), ("sgld", 100), ("sgld-paper", 4)]:
        agent = pb.Agent(pb.families.Gaussian(), 2, sampler=sampler, seed=0)
        regret = pb.simulate(agent, env, horizon=rounds[-1], runs=runs).regret.sel(round=rounds)
        rows.append([f"`{sampler}`", runs, *map(mean_and_error, np.asarray(regret).T)])
        print(rows[-1], file=sys.stderr, flush=True)
    table(["Sampler", "Runs", *(f"{n:,} rounds" for n in rounds)], rows)


if __name__ == "__main__":
    run_parts(priors, close_arms)
