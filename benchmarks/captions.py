"""The New Yorker caption contest, replayed from readers' ratings with an ordinal model.

python -m benchmarks.captions PATH

PATH is a summary file from the NEXT project, with the columns unfunny, somewhat_funny and funny.
"""

import sys

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pandas

import ppl_bandits as pb
from benchmarks.report import counting_warnings, mean_and_error, publish

LEVELS = ["unfunny", "somewhat_funny", "funny"]
RUNS = 8


def model(reward: jax.Array) -> None:
    """One caption: how funny it is, and how wide the middle rating is for it."""
    humour = numpyro.sample("humour", dist.Normal(-1, 1))
    middle = numpyro.sample("middle", dist.LogNormal(0, 0.3))
    rating = dist.OrderedLogistic(humour, middle * jnp.array([-1.0, 1.0]))
    numpyro.sample("reward", rating, obs=reward)
    numpyro.deterministic("value", rating.probs @ jnp.arange(3))


def main(path: str) -> None:
    counts = pandas.read_csv(path)[LEVELS].to_numpy()
    env, rows = pb.envs.Empirical([[0, 1, 2]] * len(counts), counts), []
    for name, policy in [("t3c, adaptive", pb.policies.T3C(beta="adaptive")), ("round-robin",) * 2]:
        agent = pb.Agent(model, len(counts), policy=policy, seed=0)
        warned: list[str] = []
        with counting_warnings(warned):
            result = pb.identify(agent, env, delta=0.05, epsilon=0.1, runs=RUNS, max_rounds=200_000)
        runs = result.stopped, result.correct, result.simple_regret == 0
        pulls = mean_and_error(result.stopping_time.values)
        rows.append([name, pulls, *(int(x.sum()) for x in runs), len(warned)])
        print(rows[-1], *warned, file=sys.stderr, flush=True)
    header = ["Policy", "Ratings", "Stopped", "Within ε", "The very best", "Warnings"]
    publish("best-arm", "captions", header, rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
