"""Decisions by id while rewards are late.

python -m benchmarks.late [regret] [published] [winners] [alarms]
"""

import warnings
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb
from benchmarks.late_traffic import geometric, in_time, served
from benchmarks.report import mean_and_error, publish, run_parts

_publish = partial(publish, "late")

# Rates, mean delays, the timeout and the horizon.
PROBLEMS = [
    ([0.1, 0.05, 0.03], [500, 500, 500], 3000, 10_000),
    ([0.1, 0.07, 0.05], [900, 100, 100], 3000, 10_000),
    ([0.6, 0.5, 0.4], [500, 500, 500], 3000, 10_000),
    ([0.1, 0.145], [16, 384], 1344, 2688),
]
RUNS = 32


def _clicks(arms: int, timeout: float, sampler: str = "exact", **options: Any) -> pb.Agent:
    family = pb.families.Bernoulli()
    return pb.Agent(family, arms, sampler=sampler, timeout=timeout, default_reward=0, **options)


def _run(problem: Any, seed: int) -> list[float]:
    """Its regret, and the share of intervals that cover at each of four moments."""
    rates, delays, timeout, horizon = problem
    agent, truth = _clicks(len(rates), timeout, "sgld", seed=seed), in_time(rates, delays, timeout)
    traffic, arms, covered = served(agent, rates, geometric(delays), seed), [], []
    for moment in (timeout // 6, timeout // 3, timeout, horizon):
        arms += islice(traffic, moment - len(arms))
        table = agent.summary()
        covered.append(((table["lower"] < truth) & (truth < table["upper"])).mean())
    return [(truth.max() - truth[arms]).sum(), *covered]


def regret() -> None:
    rows = []
    for problem in PROBLEMS:
        rates, delays, _, horizon = problem
        lost, *covered = np.transpose([_run(problem, seed) for seed in range(RUNS)])
        agent = pb.Agent(pb.families.Bernoulli(), len(rates), sampler="exact")
        env = pb.envs.Bernoulli(in_time(*problem[:3]))
        prompt = pb.simulate(agent, env, horizon=horizon, runs=200).regret[:, -1].values
        described = [", ".join(map(str, x)) for x in (rates, delays)]
        shares = [f"{x.mean():.0%}" for x in covered]
        rows.append([*described, mean_and_error(prompt), mean_and_error(lost), *shares])
    moments = ["Cover at ⅙ of the timeout", "At ⅓", "At the timeout", "At the end"]
    _publish("regret", ["Rates", "Mean delays", "Regret with no delay", "Regret", *moments], rows)


class NewArms:
    """Gigli and Stella's problem: ten new arms a round, whose chances are linear in features."""

    def init(self, key: jax.Array) -> None:
        return None

    def round(self, key: jax.Array, world: None, t: jax.Array) -> pb.envs.Round:
        features = jax.random.uniform(key, (10, 5))
        features /= jnp.linalg.norm(features, axis=1, keepdims=True)
        return pb.envs.Round(features.sum(axis=1) / 5**0.5, arm_context=features)

    def reward(self, key: jax.Array, world: None, now: pb.envs.Round, arm: jax.Array) -> jax.Array:
        return 1.0 * jax.random.bernoulli(key, now.means[arm])


def linear(arm_context: jax.Array, reward: jax.Array) -> None:
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([5]))
    noise = numpyro.sample("noise", dist.LogNormal(-1, 0.5))
    numpyro.sample("reward", dist.Normal(arm_context @ weights, noise), obs=reward)


def logistic(arm_context: jax.Array, reward: jax.Array) -> None:
    weights = numpyro.sample("weights", dist.Normal(0, 5).expand([6]))
    logits = arm_context @ weights[:5] + weights[5]
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def published() -> None:
    rows = []
    for delay, theirs in [(100, 54), (500, 81), (1000, 117)]:
        rows.append([delay, f"about {theirs}"])
        for model in (linear, logistic):
            agent = pb.Agent(model, 10, timeout=10_000, default_reward=0)
            result = pb.simulate(agent, pb.envs.Delayed(NewArms(), delay), horizon=2800, runs=6)
            rows[-1].append(mean_and_error(result.regret[:, -1].values))
    _publish("published", ["Mean delay", "Gigli and Stella", "Linear", "Logistic"], rows)


def winners() -> None:
    """Equal arms, of which one converts at once and the other late."""
    rows, runs = [], 40
    for delays in ([1, 1], [1, 100]):
        env = pb.envs.Delayed(pb.envs.Bernoulli([0.3, 0.3]), delays)
        agent = _clicks(2, 1000, policy="uniform")
        found = pb.identify(agent, env, delta=0.05, max_rounds=3000, look_every=10, runs=runs)
        # The heuristic threshold has no slack in which a bias could hide.
        options = {"threshold": "heuristic", "max_rounds": 3000, "look_every": 10, "runs": runs}
        loose = pb.identify(agent, env, delta=0.05, **options)
        stops = [f"{x.stopped.sum().item()} of {runs}" for x in (found, loose)]
        rows.append([", ".join(map(str, delays)), *stops])
    _publish("winners", ["Mean delays", "False winners", 'With `threshold="heuristic"`'], rows)


def alarms() -> None:
    steady, runs = pb.envs.Bernoulli([0.1, 0.15, 0.2]), 10
    changing = pb.envs.Switching([steady, pb.envs.Bernoulli([0.1, 0.15, 0.02])], every=3000)
    rows = []
    for name, env in [("Steady", steady), ("The best arm falls to 0.02 half way", changing)]:
        rows.append([name])
        for world in (env, pb.envs.Delayed(env, 100)):
            result = pb.simulate(_clicks(3, 600, forget="auto"), world, horizon=6000, runs=runs)
            rows[-1].append(f"{result.changes.mean().item():.2f}")
    header = ["World", "By `select` and `update`", "By id, with a mean delay of 100"]
    _publish("alarms", header, rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.forgetting.ChangeWarning)
    run_parts(regret, published, winners, alarms)
