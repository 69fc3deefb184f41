"""Stopping times and error rates of best-arm identification.

python -m benchmarks.best_arm [reference] [errors] [ties] [scales] [gallery_scales] [undiscounted]
    [gallery] [budget]
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import xarray

import ppl_bandits as pb
from benchmarks import instances
from benchmarks.report import counting_warnings, mean_and_error, publish, publish_rows, run_parts
from ppl_bandits.cli import model_file
from ppl_bandits.envs.base import traceable
from ppl_bandits.reproduce.best_arm import named_policy
from ppl_bandits.stopping.discounts import Discounts

MODELS = Path(__file__).parents[1] / "models"
COMPARED = "shang_mu1", "hard_d2_pi6_c1"
PROVEN = [("shang_mu1", "gaussian"), ("shang_mu1", "bernoulli"), ("two_arms", "bernoulli")]
PROVEN += [("ten_equal_gaps", "bernoulli"), ("hard_d2_pi6_c1", "linear"), ("circle", "linear")]


def _note(rows: list[list[object]], *row: object) -> None:
    rows.append(list(row))
    print(row, file=sys.stderr, flush=True)


def _wrong(result: xarray.Dataset) -> int:
    return int((result.stopped & ~result.correct).sum())


def reference() -> None:
    rows: list[list[object]] = []
    for (name, family, delta, policy), (mean, error) in instances.STOPPING_TIMES.items():
        if name not in COMPARED:
            continue
        agent, env = instances.problem(name, family, policy)
        result = pb.identify(agent, env, delta=delta, threshold="heuristic", runs=2000)
        times = result.stopping_time.values
        z = (times.mean() - mean) / np.sqrt(error**2 + times.var(ddof=1) / len(times))
        found = mean_and_error(times), f"{mean:,.1f} ± {error}", f"{z:+.1f}", _wrong(result)
        _note(rows, f"`{name}`", family, f"{delta:g}", policy, *found)
    publish(
        "best-arm",
        "reference",
        ["Instance", "Arms", "δ", "Policy", "Ours", "Reference", "Apart, in errors", "Wrong"],
        rows,
    )


def error_rate(name: str, family: str) -> list[object]:
    linear = family == "linear"
    policy = "lingape" if linear else "eb-tci, adaptive"
    agent, env = instances.problem(name, family, policy)
    # The true length is the tightest bound that is valid, and so the hardest test.
    bound = float(np.linalg.norm(env.theta)) if linear else None
    if linear:
        hardness = pb.theory.linear_characteristic_time(env.features, env.theta, env.noise_sd)
    else:
        noise_sd = getattr(env, "noise_sd", None)
        hardness = pb.theory.characteristic_time(env.means, family, noise_sd=noise_sd)
    options = {"threshold": "proven", "norm_bound": bound}
    result = pb.identify(agent, env, delta=0.1, runs=4000, max_rounds=10**7, **options)
    pulls, estimate = result.stopping_time.mean().item(), hardness.samples(0.1, **options)
    counts = _wrong(result), int((~result.stopped).sum())
    return [f"`{name}`", family, *counts, round(pulls), round(estimate)]


def errors() -> None:
    rows: list[list[object]] = []
    for name, family in PROVEN:
        _note(rows, *error_rate(name, family))
    publish(
        "best-arm",
        "errors",
        ["Instance", "Arms", "Wrong", "Unfinished", "Pulls", "`samples`"],
        rows,
    )


def ties() -> None:
    families, envs, axes, rows = pb.families, pb.envs, np.eye(2), []
    cases = {
        "Gaussian": (families.Gaussian(), envs.Gaussian([0, 0]), 0.2),
        "Bernoulli": (families.Bernoulli(), envs.Bernoulli([0.3, 0.3]), 0.1),
        "Poisson": (families.Poisson(), envs.Poisson([1, 1]), 0.3),
        "Linear": (families.LinearArms(axes), envs.Linear(axes, [0.7, 0.7]), 0.2),
        "Unknown noise": (families.NormalInverseGamma(), envs.Gaussian([0, 0]), 0.2),
    }
    for name, (model, env, epsilon) in cases.items():
        options = {"norm_bound": 1} if name == "Linear" else {}
        agent = pb.Agent(model, 2, sampler="exact", policy="eb-tci")
        settings = {"delta": 0.05, "runs": 400, "max_rounds": 5000}
        default = pb.identify(agent, env, **settings, **options)
        heuristic = pb.identify(agent, env, threshold="heuristic", **settings)
        slack = pb.identify(agent, env, epsilon=epsilon, runs=400, **options)
        winners = (int(result.stopped.sum()) for result in (default, heuristic))
        ended = f"{epsilon:g}", int(slack.stopped.sum()), mean_and_error(slack.stopping_time.values)
        _note(rows, name, default.guarantee, *winners, *ended)
    header = ["Arms", "Default", "Winners", "Heuristic's winners", "ε", "Stopped", "Pulls"]
    publish("best-arm", "ties", header, rows)


SCALES = 0.001, 1, 1000
_OF_UNKNOWN_NOISE = ["NormalInverseGamma", "LinearGaussian"]


def _scaled(name: str, scale: float, gap: float) -> tuple[Any, dict[str, Any], Any]:
    """A model with its usual priors, its settings, and two arms that are `gap` noise sds apart.

    The rewards have an sd of `scale`, and a mean of three times that.
    """
    families, means = pb.families, scale * np.array([3, 3 + gap])
    normal, exact = pb.envs.Gaussian(means, scale), {"sampler": "exact"}
    match name:
        case "Bernoulli":
            rate = np.clip(scale / (1 + scale), 0.01, 0.9)
            rates = [rate - gap * (rate * (1 - rate)) ** 0.5 / 2, rate]
            return families.Bernoulli(), exact, pb.envs.Bernoulli(np.maximum(rates, 0))
        case "Poisson":
            return families.Poisson(), exact, pb.envs.Poisson([scale, scale + gap * scale**0.5])
        case "NormalInverseGamma":
            return families.NormalInverseGamma(), exact, normal
        case "LinearGaussian":
            return families.LinearGaussian(), exact, _Shown(normal, context=np.ones(2))
    return model_file.load(MODELS / f"{name}.py")[0], {}, normal


@traceable
class _Shown:
    """Arms with a fixed context."""

    def __init__(self, arms: Any, context: Any) -> None:
        self.arms, self.context = arms, context

    def init(self, key: Any) -> None:
        return None

    def round(self, key: Any, world: None, t: Any) -> Any:
        return pb.envs.Round(jnp.asarray(self.arms.means), self.context)

    def reward(self, key: Any, world: None, now: Any, arm: Any) -> Any:
        return self.arms.reward(key, world, now, arm)


def _over_scales(name: str, runs: int, rounds: int) -> list[object]:
    def identified(policy: str, scale: float, gap: float, **options: int) -> xarray.Dataset:
        model, settings, env = _scaled(name, scale, gap)
        with counting_warnings([]):
            agent = pb.Agent(model, 2, policy=policy, seed=0, **settings)
            return pb.identify(agent, env, threshold="approximate", runs=runs // 2, **options)

    winners, times = [], []
    for scale in SCALES:
        equal = partial(identified, scale=scale, gap=0, max_rounds=rounds, look_every=1)
        winners.append(f"{np.mean([equal(x).stopped for x in ('t3c', 'thompson')]):.1%}")
        median = identified("t3c", scale, 1, max_rounds=1000, look_every=10).stopping_time.median()
        times.append(f"{int(median):,}" if median < 1000 else "none")
    return [runs, rounds, " / ".join(winners), " / ".join(times)]


def _scales(names: list[str], runs: int, rounds: int, suffix: str = "") -> None:
    header = ["Model", "Runs", "Pulls", "Winners among equal arms", "Median pulls to stop"]
    for name in names:
        row = [f"`{name}`{suffix}", *_over_scales(name, runs, rounds)]
        publish_rows("best-arm", "scales", header, [row])


def scales() -> None:
    """Equal arms under priors that do not suit them, with a verdict after every row."""
    _scales(["Bernoulli", "Poisson", *_OF_UNKNOWN_NOISE], 100, 150)


def gallery_scales() -> None:
    _scales(["outliers"], 20, 40)


def undiscounted() -> None:
    jax.clear_caches()
    with patch.object(Discounts, "applied", lambda self, costs, *_: costs):
        _scales(_OF_UNKNOWN_NOISE, 100, 150, ", with no discounts")
    jax.clear_caches()


def on_model(name: str, policy: str, runs: int) -> list[object]:
    model, arms, settings, env = model_file.load(MODELS / f"{name}.py")
    agent = pb.Agent(model, arms, policy=named_policy(policy), seed=0, **settings)
    warned: list[str] = []
    with counting_warnings(warned):
        result = pb.identify(agent, env, delta=0.05, runs=runs, max_rounds=50_000)
    print(*warned, sep="\n", file=sys.stderr)
    counts = _wrong(result), int((~result.stopped).sum())
    return [f"`{name}`", policy, runs, *counts, mean_and_error(result.stopping_time.values)]


def gallery() -> None:
    rows: list[list[object]] = []
    for name in ("waiting_times", "log_concave"):
        for policy in ("t3c, adaptive", "round-robin"):
            _note(rows, *on_model(name, policy, runs=20))
    publish(
        "best-arm",
        "gallery",
        ["Model", "Policy", "Runs", "Wrong", "Unfinished", "Pulls"],
        rows,
    )


def budget() -> None:
    """Three instances of Audibert and Bubeck (2010)."""
    cases = [
        ([0.5] + [0.4] * 19, 2000),
        ([0.5, 0.3631, 0.449347, 0.48125839], 2000),
        ([0.5, 0.42, 0.4, 0.4, 0.35, 0.35], 600),
    ]
    policies, rows = ["round-robin", "sequential-halving", "successive-rejects", "eb-tci"], []
    for means, pulls in cases:
        rates = []
        for policy in policies:
            agent = pb.Agent(pb.families.Bernoulli(), len(means), sampler="exact", policy=policy)
            result = pb.identify(agent, pb.envs.Bernoulli(means), budget=pulls, runs=1000)
            rates.append(mean_and_error(100.0 * ~result.correct.values))
        _note(rows, len(means), pulls, *rates)
    publish("best-arm", "budget", ["Arms", "Budget", *policies], rows)


if __name__ == "__main__":
    run_parts(reference, errors, ties, scales, gallery_scales, undiscounted, gallery, budget)
