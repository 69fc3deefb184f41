"""Stopping times and error rates of best-arm identification.

python -m benchmarks.best_arm [reference] [errors] [ties] [every_look] [gallery] [budget]
"""

import sys
from pathlib import Path

import numpy as np
import xarray

import ppl_bandits as pb
from benchmarks import instances
from benchmarks.report import counting_warnings, mean_and_error, publish, run_parts, table
from ppl_bandits.cli import model_file
from ppl_bandits.cli.papers.best_arm import named_policy

MODELS = Path(__file__).parents[1] / "models"
# Pull by pull, 10,000 runs of these would take hours, so a round is the mean of this many pulls.
BLOCKS = {
    ("gk_mu1", "gaussian"): 25,
    ("gk_mu2", "gaussian"): 16,
    ("ten_equal_gaps", "gaussian"): 9,
    ("hard_d2_a0.1_c1", "linear"): 16,
    ("hard_d2_a0.1_c2", "linear"): 4,
    ("hard_d2_a0.01_c2", "linear"): 400,
    ("hard_d5_a0.1_c2", "linear"): 4,
    ("basis_shang_mu2", "linear"): 4,
}


def _note(rows: list[list[object]], *row: object) -> None:
    rows.append(list(row))
    print(row, file=sys.stderr, flush=True)


def _wrong(result: xarray.Dataset) -> int:
    return int((result.stopped & ~result.correct).sum())


def reference() -> None:
    rows: list[list[object]] = []
    for (name, family, delta, policy), (mean, error) in instances.STOPPING_TIMES.items():
        agent, env = instances.problem(name, family, policy)
        result = pb.identify(agent, env, delta=delta, threshold="heuristic", runs=2000)
        times = result.stopping_time.values
        z = (times.mean() - mean) / np.sqrt(error**2 + times.var(ddof=1) / len(times))
        found = mean_and_error(times), f"{mean:,.1f} ± {error}", f"{z:+.1f}", _wrong(result)
        _note(rows, f"`{name}`", family, f"{delta:g}", policy, *found)
    table(
        ["Instance", "Arms", "δ", "Policy", "Ours", "Reference", "Apart, in errors", "Wrong"], rows
    )


def error_rate(name: str, family: str) -> list[object]:
    block, linear = BLOCKS.get((name, family), 1), family == "linear"
    policy = "lingape" if linear else "eb-tci, adaptive"
    agent, env = instances.problem(name, family, policy, noise_sd=block**-0.5)
    # The true length is the tightest bound that is valid, and so the hardest test.
    bound = float(np.linalg.norm(env.theta)) if linear else None
    if linear:
        hardness = pb.theory.linear_characteristic_time(env.features, env.theta, env.noise_sd)
    else:
        noise_sd = getattr(env, "noise_sd", None)
        hardness = pb.theory.characteristic_time(env.means, family, noise_sd=noise_sd)
    options = {"threshold": "proven", "norm_bound": bound}
    result = pb.identify(agent, env, delta=0.1, runs=10_000, max_rounds=10**7, **options)
    pulls, estimate = result.stopping_time.mean().item(), hardness.samples(0.1, **options)
    counts = _wrong(result), int((~result.stopped).sum())
    return [f"`{name}`", family, block, *counts, round(block * pulls), round(block * estimate)]


def errors() -> None:
    rows: list[list[object]] = []
    for name, family in [*instances.TIMES, *((name, "linear") for name in instances.LINEAR)]:
        _note(rows, *error_rate(name, family))
    table(["Instance", "Arms", "Block", "Wrong", "Unfinished", "Pulls", "`samples`"], rows)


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
        settings = {"delta": 0.05, "runs": 1000, "max_rounds": 5000}
        default = pb.identify(agent, env, **settings, **options)
        heuristic = pb.identify(agent, env, threshold="heuristic", **settings)
        slack = pb.identify(agent, env, epsilon=epsilon, runs=1000, **options)
        winners = (int(result.stopped.sum()) for result in (default, heuristic))
        ended = f"{epsilon:g}", int(slack.stopped.sum()), mean_and_error(slack.stopping_time.values)
        _note(rows, name, default.guarantee, *winners, *ended)
    table(["Arms", "Default", "Winners", "Heuristic's winners", "ε", "Stopped", "Pulls"], rows)


def every_look() -> None:
    """A verdict from draws is noisy, and asking after every pull gives that noise most chances."""
    agent = pb.Agent(pb.families.NormalInverseGamma(), 2, sampler="exact", policy="round-robin")
    result = pb.identify(agent, pb.envs.Gaussian([0, 0]), look_every=1, max_rounds=2000, runs=500)
    table(["Runs", "Winners"], [[result.sizes["run"], int(result.stopped.sum())]])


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
    for name in ("outliers", "waiting_times", "log_concave"):
        for policy, runs in [("t3c, adaptive", 1000), ("round-robin", 250)]:
            _note(rows, *on_model(name, policy, runs))
    publish(
        "best-arm-benchmarks",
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
    table(["Arms", "Budget", *policies], rows)


if __name__ == "__main__":
    run_parts(reference, errors, ties, every_look, gallery, budget)
