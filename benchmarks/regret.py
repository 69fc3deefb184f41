"""The default sampler's regret beside exact Thompson sampling, and that of `"ids"` beside both.

python -m benchmarks.regret [priors] [close_arms] [many_arms] [ids]
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import mean_and_error, publish, publish_rows, run_parts
from models import demand
from ppl_bandits.reproduce.langevin import experiment


def priors() -> None:
    final = experiment(["exact", "sgld"], runs=400, horizon=1000, seed=0).regret.isel(round=-1)
    rows = [
        [prior, *map(mean_and_error, (exact, ours, ours - exact))]
        for prior in final["prior"].values.tolist()
        for exact, ours in [final.sel(prior=prior).values]
    ]
    publish("fidelity", "priors", ["Prior", "`exact`", "Default", "Difference"], rows)


def close_arms() -> None:
    env, rounds, rows = pb.envs.Gaussian([0.03, 0]), [25_000, 50_000, 100_000], []
    # The paper's sampler costs about 100 times as much a round.
    for sampler, runs in {"exact": 200, "sgld": 64, "sgld-paper": 4}.items():
        agent = pb.Agent(pb.families.Gaussian(), 2, sampler=sampler, seed=0)
        regret = pb.simulate(agent, env, horizon=rounds[-1], runs=runs).regret.sel(round=rounds)
        rows.append([f"`{sampler}`", runs, *map(mean_and_error, regret.values.T)])
    publish("fidelity", "close", ["Sampler", "Runs", *(f"{n:,} rounds" for n in rounds)], rows)


def many_arms() -> None:
    """Each run draws its own rates from Beta(2, 8), which the agent's prior may or may not be."""
    arms, family, rows = 100, pb.families.Bernoulli, []
    env = pb.envs.FromModel(family(2, 8), arms)
    for prior in [(1, 1), (2, 8)]:
        agents = (pb.Agent(family(*prior), arms, sampler=x, seed=0) for x in ("exact", "sgld"))
        exact, ours = (
            pb.simulate(agent, env, horizon=10_000, runs=16).regret.values[:, -1]
            for agent in agents
        )
        rows.append([f"Beta{prior}", *map(mean_and_error, (exact, ours, ours - exact))])
    publish("fidelity", "many", ["The agent's prior", "`exact`", "Default", "Difference"], rows)


def _by_features(arm: Array, reward: Array, features: Array) -> None:
    w = numpyro.sample("w", dist.Normal(0, 1).expand([features.shape[1]]).to_event(1))
    numpyro.sample("reward", dist.Bernoulli(logits=features[arm] @ w), obs=reward)


def _ids_problems() -> dict[str, tuple[Any, int, dict[str, Any], Any, int]]:
    """Each has a model, its arms, the agent's options, a world drawn from its prior, and runs."""
    features, world = np.random.default_rng(0).normal(size=(30, 5)) / 5**0.5, pb.envs.FromModel
    coins, linear, exact = (
        pb.families.Bernoulli(),
        pb.families.LinearArms(features),
        {"sampler": "exact"},
    )
    constants = {"arm_params": {"features": 2 * features}}
    contexts = np.random.default_rng(1).normal(size=(10_000, 5))
    return {
        "Bernoulli, 10 arms, `exact`": (coins, 10, exact, world(coins, 10), 256),
        "Bernoulli, 10 arms": (coins, 10, {}, world(coins, 10), 64),
        "Bernoulli, rates of 0.01 to 0.05, `exact`": (
            coins,
            5,
            exact,
            pb.envs.Bernoulli(np.arange(1, 6) / 100),
            64,
        ),
        "Linear, 30 arms of 5 features, `exact`": (linear, 30, exact, world(linear, 30), 64),
        "Logistic, 30 arms of 5 features": (
            _by_features,
            30,
            constants,
            world(_by_features, 30, **constants),
            32,
        ),
        "Logistic, 3 arms and a context of 5": (
            truth.logistic,
            3,
            {},
            world(truth.logistic, 3, context=contexts),
            16,
        ),
        "Prices, `demand.py`": (
            demand.model,
            demand.arms,
            {"arm_params": demand.arm_params},
            demand.scenario(),
            16,
        ),
    }


def ids() -> None:
    """Both policies meet the same worlds, so the error of their ratio is that of the pairs."""
    header = ["Problem", "Runs", "Thompson", '`"ids"`', "Ratio"]
    for name, (model, arms, options, env, runs) in _ids_problems().items():
        agents = (pb.Agent(model, arms, policy=x, seed=0, **options) for x in ("thompson", "ids"))
        theirs, ours = (
            pb.simulate(x, env, horizon=1000, runs=runs).regret.values[:, -1] for x in agents
        )
        ratio = ours.mean() / theirs.mean()
        error = (ours - ratio * theirs).std() / theirs.mean() / runs**0.5
        row = [name, runs, *map(mean_and_error, (theirs, ours)), f"{ratio:.2f} ± {error:.2f}"]
        publish_rows("fidelity", "ids", header, [row])


if __name__ == "__main__":
    run_parts(priors, close_arms, many_arms, ids)
