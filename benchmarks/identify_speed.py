"""The speed of `identify` for each pull that counts, and of a live verdict.

python -m benchmarks.identify_speed [peer] [long_runs] [verdict]
"""

import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import ppl_bandits as pb
from benchmarks import instances, numpy_t3c
from benchmarks.report import mean_and_error, publish, run_parts
from ppl_bandits.simulation.identify import Goal, run

GOAL = Goal(delta=0.01, threshold="heuristic")


def peer() -> None:
    """The two take turns, five times, so that both meet the same load on the machine."""
    agent, env = instances.problem("shang_mu1", "gaussian", "t3c")
    compiling = run(agent, env, GOAL, runs=64, seed=0).compiling
    rng, times, speeds = np.random.default_rng(0), ([], []), []
    for seed in range(5):
        began = time.process_time()
        times[0].append([numpy_t3c.gaussian(env.means, 0.01, rng) for _ in range(200)])
        middle = time.process_time()
        times[1].append(run(agent, env, GOAL, runs=4000, seed=seed).result.stopping_time.values)
        seconds = middle - began, time.process_time() - middle
        speeds.append([1e6 * s / sum(t[-1]) for s, t in zip(seconds, times, strict=True)])
    theirs, ours = np.transpose(speeds)
    ratios = theirs / ours
    gain = f"{np.median(ratios):.1f} ({ratios.min():.1f} to {ratios.max():.1f})"
    pulls = [mean_and_error(np.ravel(t)) for t in times]
    rows = [
        ["NumPy loop", "0", f"{np.median(theirs):.1f}", "1", pulls[0]],
        ["`identify`", f"{compiling:.1f}", f"{np.median(ours):.2f}", gain, pulls[1]],
    ]
    publish(
        "best-arm",
        "peer",
        ["T3C", "Compiling, s", "A useful pull, µs", "Speed-up", "Mean pulls"],
        rows,
    )


@dataclass(frozen=True)
class SometimesHard:
    """Two Gaussian arms, which in a small share of the runs are nearly tied."""

    share: float

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.where(jax.random.uniform(key) < self.share, 0.01, 0.3)

    def round(self, key: jax.Array, gap: jax.Array, t: jax.Array) -> pb.envs.Round:
        return pb.envs.Round(jnp.array([gap, 0.0]))

    def reward(self, key: jax.Array, gap: jax.Array, now: pb.envs.Round, arm: int) -> jax.Array:
        return now.means[arm] + jax.random.normal(key)


def long_runs() -> None:
    agent, rows = pb.Agent(pb.families.Gaussian(), 2, sampler="exact", policy="t3c"), []
    for share in (0, 0.0005):
        goal = GOAL._replace(max_rounds=10**7)
        result, compiling, playing = run(agent, SometimesHard(share), goal, runs=10_000, seed=0)
        times = result.stopping_time.values
        counts = int(np.sum(times > 20_000)), int(np.median(times)), int(times.max())
        seconds = f"{compiling:.1f}", f"{playing:.1f}", f"{1e6 * playing / times.sum():.2f}"
        rows.append([*counts, *seconds, f"{times.max() / times.mean():,.0f}"])
    header = ["Runs over 20,000 pulls", "Median", "Longest", "Compiling, s", "Playing, s"]
    publish(
        "best-arm",
        "long runs",
        [*header, "A useful pull, µs", "Pulls if all waited, per useful one"],
        rows,
    )


def verdict() -> None:
    rows = []
    for family, sampler in [
        (pb.families.Gaussian, "exact"),
        (pb.families.NormalInverseGamma, "sgld"),
    ]:
        agent, seconds = pb.Agent(family(), 5, sampler=sampler, seed=0), []
        agent.update_batch(np.arange(1000) % 5, np.random.default_rng(0).normal(size=1000))
        for _ in range(50):
            began = time.process_time()
            agent.best_arm()
            seconds.append(time.process_time() - began)
        later = f"{1e3 * np.median(seconds[1:]):.1f}"
        rows.append([f"`{family.__name__}`, `{sampler}`", f"{seconds[0]:.1f}", later])
    publish("best-arm", "verdict", ["Five arms", "First `best_arm`, s", "Later, ms"], rows)


if __name__ == "__main__":
    run_parts(peer, long_runs, verdict)
