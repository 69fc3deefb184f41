"""The mushroom bandit of Riquelme, Tucker and Snoek (2018): eat or pass, given 117 features.

python -m benchmarks.mushroom PATH

PATH is the UCI mushroom data (J. Schlimmer) as a CSV file with a header. Its first column is `e`
for edible or `p` for poisonous.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas

import ppl_bandits as pb
from benchmarks.report import counting_warnings, mean_and_error, publish

EAT, MEAL, ILLNESS = 0, 5.0, -35.0
HORIZON, RUNS = 2000, 5

# Passing pays 0, which its narrow prior says. Nothing here was tuned.
LINEAR = {"prior_sd": [2.0, 0.001], "noise_sd": [10.0, 10.0]}


def linear(context: jax.Array, reward: jax.Array, prior_sd: float, noise_sd: float) -> None:
    w = numpyro.sample("w", dist.Normal(0, prior_sd).expand([context.shape[-1]]))
    numpyro.sample("reward", dist.Normal(context @ w, noise_sd), obs=reward)


def illness(context: jax.Array, arm: jax.Array, reward: jax.Array) -> None:
    """A logistic regression for falling ill. Passing teaches nothing."""
    w = numpyro.sample("w", dist.Normal(0, 1).expand([context.shape[-1]]))
    ill = dist.Bernoulli(logits=context @ w)
    numpyro.sample("ill", ill.mask(arm == EAT), obs=reward < 0)
    numpyro.deterministic("value", (arm == EAT) * (MEAL + (ILLNESS - MEAL) * ill.mean))


class Mushrooms:
    """An edible one pays 5, a poisonous one 5 or -35 with equal chance, and passing 0."""

    def __init__(self, path: str) -> None:
        frame = pandas.read_csv(path, dtype=str, keep_default_na=False)
        labels = frame.iloc[:, 0]
        if frame.shape[1] != 23 or set(labels) != {"e", "p"}:
            sys.exit(
                f"{path} must have 23 comma-separated columns, with only e and p in the first."
            )
        self.features = pandas.get_dummies(frame.iloc[:, 1:]).to_numpy(float)
        self.poisonous = (labels == "p").to_numpy()

    def init(self, key: jax.Array) -> None:
        return None

    def round(self, key: jax.Array, world: None, t: jax.Array) -> pb.envs.Round:
        i = jax.random.randint(key, (), 0, len(self.features))
        poisonous = jnp.asarray(self.poisonous)[i]
        means = jnp.array([jnp.where(poisonous, (MEAL + ILLNESS) / 2, MEAL), 0])
        return pb.envs.Round(means, context=jnp.asarray(self.features)[i], hidden=poisonous)

    def reward(self, key: jax.Array, world: None, now: pb.envs.Round, arm: jax.Array) -> jax.Array:
        return (arm == EAT) * jnp.where(now.hidden & jax.random.bernoulli(key), ILLNESS, MEAL)


def main(path: str) -> None:
    env, arms, family = Mushrooms(path), ["eat", "pass"], pb.families.LinearGaussian(**LINEAR)
    agents = {
        "Uniform play": pb.Agent(family, arms, sampler="exact", policy="uniform", seed=0),
        "Linear family, `exact`": pb.Agent(family, arms, sampler="exact", seed=0),
        "Linear NumPyro function, default": pb.Agent(linear, arms, arm_params=LINEAR, seed=0),
        "Logistic NumPyro function, default": pb.Agent(illness, arms, seed=0),
    }
    rows = []
    for name, agent in agents.items():
        began, warned = time.perf_counter(), []
        with counting_warnings(warned):
            regret = pb.simulate(agent, env, horizon=HORIZON, runs=RUNS).regret[:, -1]
        seconds = round(time.perf_counter() - began)
        rows.append([name, mean_and_error(np.asarray(regret)), seconds, len(warned)])
        print(rows[-1], warned, file=sys.stderr, flush=True)
    print(f"{env.features.shape[1]} features, {HORIZON:,} rounds, {RUNS} runs\n")
    publish(
        "fidelity", "mushroom", ["Agent", "Regret", "Seconds, with compiling", "Warnings"], rows
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
