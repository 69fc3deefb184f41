"""The best-arm experiments of Shang et al. (2020), and the linear ones of Degenne et al. (2020)."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
import xarray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppl_bandits import envs, families, theory
from ppl_bandits._utils import _output as output
from ppl_bandits.agent.agent import Agent
from ppl_bandits.policies.registry import BY_NAME
from ppl_bandits.simulation import identify
from ppl_bandits.simulation.regret_bands import mean_and_band, with_band
from ppl_bandits.stopping.thresholds import check_delta

POLICIES = {
    "best-arm": {
        "t3c, adaptive": "T3C, adaptive",
        "t3c": "T3C",
        "ttts": "TTTS",
        "eb-tci": "EB-TCI",
        "ttei": "TTEI",
        "track-and-stop": "Track-and-Stop",
        "lucb": "LUCB",
        "round-robin": "Uniform",
    },
    "linear": {
        "l-t3c-greedy": "L-T3C-Greedy",
        "lingape": "LinGapE",
        "lingame": "LinGame",
        "lingame-c": "LinGame-C",
        "xy-allocation": "XY-static",
        "g-allocation": "G-static",
        "round-robin": "Uniform",
        "l-t3c": "L-T3C",
        "l-t3s": "L-T3S",
    },
}
MEANS = {"mu1": [0.5, 0.9, 0.4, 0.45, 0.44999], "mu2": [1, 0.8, 0.75, 0.7]}
ANGLES = {"pi/6": np.pi / 6, "pi/4": np.pi / 4}


class _Instance(NamedTuple):
    model: Any
    env: Any
    complexity: theory.Complexity


def named_policy(name: str) -> Any:
    """A policy's name, to which ", adaptive" may be added."""
    rule, _, beta = name.partition(", ")
    return BY_NAME[rule](beta=beta) if beta else rule


def hard_instance(dim: int, angle: float, length: float) -> tuple[np.ndarray, np.ndarray]:
    """The axes and one arm at `angle` to the first and best, with the true weights."""
    axes = np.eye(dim)
    return np.vstack([axes, np.cos(angle) * axes[0] + np.sin(angle) * axes[1]]), length * axes[0]


def _instances(experiment: str) -> dict[str, _Instance]:
    if experiment == "best-arm":
        # The papers' prior is flat.
        model = families.Gaussian(prior_sd=1000)
        return {
            name: _Instance(model, envs.Gaussian(means), theory.characteristic_time(means))
            for name, means in MEANS.items()
        }
    return {
        f"angle {name}": _Instance(
            families.LinearArms(arms[0]),
            envs.Linear(*arms),
            theory.linear_characteristic_time(*arms),
        )
        for name, angle in ANGLES.items()
        for arms in [hard_instance(2, angle, 1)]
    }


def _play(instance: _Instance, policy: str, runs: int, delta: float, seed: int) -> xarray.Dataset:
    n_arms, rule = len(instance.env.means), named_policy(policy)
    agent = Agent(instance.model, n_arms, sampler="exact", policy=rule, seed=seed)
    goal = identify.Goal(delta=delta, threshold="heuristic")
    result, _, seconds = identify.run(agent, instance.env, goal, runs=runs, seed=seed)
    return result.assign(microseconds=1e6 * seconds / result.stopping_time.sum())


def reproduce(experiment: str, out: Path, *, runs: int, delta: float, seed: int) -> None:
    delta, labels, instances = check_delta(delta), POLICIES[experiment], _instances(experiment)
    out.mkdir(parents=True, exist_ok=True)
    print(f"Running {len(labels)} policies on {len(instances)} instances.", flush=True)
    results = {}
    for name, instance in instances.items():
        played = [_play(instance, policy, runs, delta, seed) for policy in labels]
        results[name] = xarray.concat(played, pandas.Index(labels.values(), name="policy")).assign(
            mean_reward=("arm", instance.env.means),
            optimal_weight=("arm", instance.complexity.weights),
            lower_bound=instance.complexity.lower_bound(delta),
        )
    # A group's name cannot hold a slash.
    groups = {name.replace("/", "_").replace(" ", "_"): x for name, x in results.items()}
    tree = xarray.DataTree.from_dict(groups | {"/": xarray.Dataset(attrs={"seed": str(seed)})})
    tree.to_netcdf(out / f"{experiment}.nc", engine="h5netcdf")
    _figure(results).savefig(out / f"{experiment}.png", dpi=110)

    table = pandas.concat({name: _table(x) for name, x in results.items()}, names=["instance"])
    table.to_csv(out / f"{experiment}.csv")
    shown = {
        "pulls": list(map(with_band, table.stopping_time, table.half_width_95)),
        "lower bound": table.lower_bound.map("{:,.0f}".format),
        "wrong": table.wrong,
        "unfinished": table.unfinished,
        "µs a round": table.microseconds.map("{:.1f}".format),
    }
    output.show(
        f"Pulls until the heuristic threshold at delta = {delta:g} "
        f"(mean of {runs:,} runs, with a 95% interval)",
        pandas.DataFrame(shown, index=table.index),
    )
    print(f"Wrote {experiment}.png, {experiment}.csv and {experiment}.nc in {out}")


def _table(result: xarray.Dataset) -> pandas.DataFrame:
    mean, band = mean_and_band(result.stopping_time)
    columns = {
        "stopping_time": mean,
        "half_width_95": band,
        "median": result.stopping_time.median("run"),
        "lower_bound": result.lower_bound,
        "wrong": (result.stopped & ~result.correct).sum("run"),
        "unfinished": (~result.stopped).sum("run"),
        "microseconds": result.microseconds,
    }
    return xarray.Dataset(columns).to_dataframe()


def _figure(results: dict[str, xarray.Dataset]) -> Figure:
    figure = Figure(figsize=(13, 3.8 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 3, width_ratios=(3, 3, 1.6), squeeze=False)
    for (times, shares, speed), (name, result) in zip(rows, results.items(), strict=True):
        _plot_times(times, result, name)
        _plot_shares(shares, result)
        bars = speed.barh(result.policy.values, result.microseconds, color="grey")
        speed.bar_label(bars, fmt="%.1f", padding=2)
        speed.set(title="Time a round", xlabel="µs, without compiling")
        speed.margins(x=0.2)
        for axes in (times, shares, speed):
            axes.set_ylim(result.sizes["policy"] - 0.4, -1.7)
    return figure


def _plot_times(axes: Axes, result: xarray.Dataset, name: str) -> None:
    times, names = result.stopping_time, result.policy.values
    low, first, median, third, high = times.quantile([0.05, 0.25, 0.5, 0.75, 0.95], "run").values
    axes.barh(names, third - first, 0.6, left=first, color="lightsteelblue")
    axes.errorbar(median, names, xerr=[median - low, high - median], fmt="k|", lw=1, ms=10)
    axes.plot(times.mean("run"), names, "^", color="darkorange")
    axes.axvline(result.lower_bound.item(), color="red", ls=":", label="Lower bound on the mean")
    axes.set(title=f"Stopping times on {name}", xlabel="Pulls: quartiles, 5% to 95%, and mean (▲)")
    axes.set_xlim(left=0)
    axes.legend(loc="upper right")


def _plot_shares(axes: Axes, result: xarray.Dataset) -> None:
    shares = (result.pulls.sum("run") / result.stopping_time.sum("run")).transpose("policy", "arm")
    rows = np.vstack([result.optimal_weight, shares])
    places, starts = np.arange(-1, len(shares)), rows.cumsum(axis=1) - rows
    for arm, mean in enumerate(result.mean_reward.values):
        axes.barh(places, rows[:, arm], left=starts[:, arm], label=f"{mean:.5g}")
    for edge in starts[0, 1:]:
        axes.axvline(edge, color="black", ls=":", lw=1)
    axes.set_yticks(places, ["Optimal weights", *result.policy.values])
    axes.set(title="Allocation", xlabel="Share of the pulls", xlim=(0, 1))
    axes.legend(title="Arm's mean", loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
