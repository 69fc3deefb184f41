"""The default sampler's regret beside exact Thompson sampling.

python -m benchmarks.regret [priors] [close_arms] [many_arms] [paper]
"""

import sys

import ppl_bandits as pb
from benchmarks.report import mean_and_error, publish, publish_rows, run_parts
from ppl_bandits.reproduce.langevin import experiment

LONG = [50_000, 100_000, 200_000]


def priors() -> None:
    final = experiment(["exact", "sgld"], runs=1000, horizon=1000, seed=0).regret.isel(round=-1)
    rows = [
        [prior, *map(mean_and_error, (exact, ours, ours - exact))]
        for prior in final["prior"].values.tolist()
        for exact, ours in [final.sel(prior=prior).values]
    ]
    publish("benchmarks", "priors", ["Prior", "`exact`", "Default", "Difference"], rows)


def _close_arms(name: str, runs_by_sampler: dict[str, int], rounds: list[int], seed: int) -> None:
    env, rows = pb.envs.Gaussian([0.03, 0]), []
    for sampler, runs in runs_by_sampler.items():
        agent = pb.Agent(pb.families.Gaussian(), 2, sampler=sampler, seed=seed)
        result = pb.simulate(agent, env, horizon=rounds[-1], runs=runs, seed=seed)
        regret = result.regret.sel(round=rounds).values.T
        rows.append([f"`{sampler}`", runs, *map(mean_and_error, regret)])
        print(rows[-1], file=sys.stderr, flush=True)
    publish_rows("benchmarks", name, ["Sampler", "Runs", *(f"{n:,} rounds" for n in rounds)], rows)


def close_arms() -> None:
    _close_arms("close", {"exact": 100, "sgld": 100}, LONG, seed=0)
    # Most of the spread between runs arises early, where more runs are affordable.
    _close_arms("early", {"exact": 600, "sgld": 600}, [10_000, 50_000], seed=1)


def many_arms() -> None:
    """Each run draws its own rates from Beta(2, 8), which the agent's prior may or may not be."""
    header = ["Arms and prior", "Rounds", "Runs", "`exact`", "Default", "Difference"]
    cases = [(100, 20_000, (2, 8), 40), (100, 20_000, (1, 1), 16)]
    cases += [(1000, 30_000, (1, 1), 4), (1000, 30_000, (2, 8), 8)]
    for arms, horizon, prior, runs in cases:
        env, family = pb.envs.FromModel(pb.families.Bernoulli(2, 8), arms), pb.families.Bernoulli
        agents = (pb.Agent(family(*prior), arms, sampler=x, seed=0) for x in ("exact", "sgld"))
        exact, ours = (
            pb.simulate(agent, env, horizon=horizon, runs=runs).regret.values[:, -1]
            for agent in agents
        )
        found = map(mean_and_error, (exact, ours, ours - exact))
        publish_rows(
            "benchmarks", "many", header, [[f"{arms}, Beta{prior}", horizon, runs, *found]]
        )


def paper() -> None:
    # It costs about 100 times as much a round.
    _close_arms("close", {"sgld-paper": 4}, LONG, seed=0)


if __name__ == "__main__":
    run_parts(priors, close_arms, many_arms, paper)
