"""Two ways in which draws that are nearly right cost far more than logarithmic regret."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas
import xarray
from matplotlib.figure import Figure

from ppl_bandits import envs, families
from ppl_bandits._utils import _output as output
from ppl_bandits.agent.agent import Agent
from ppl_bandits.reproduce.example_one import SometimesTwo
from ppl_bandits.simulation.regret_bands import mean_and_band, plot_regret, with_band
from ppl_bandits.simulation.simulate import simulate

ALPHAS = (0.25, 0.5, 0.75)
CLOSE_MEANS = (0.03, 0.0)
CLOSE_SAMPLERS = {"exact": "Exact", "sgld": "Our default", "sgld-paper": "SGLD (paper)"}
_TITLES = {"example_1": "Example 1", "close_arms": "Close arms"}


def _unit_normal(reward: jax.Array, corrupted: jax.Array) -> None:
    families.Gaussian()(reward)


def _regrets(agents: dict[str, Agent], means: Any, **options: Any) -> xarray.Dataset:
    results = [simulate(agent, envs.Gaussian(means), **options) for agent in agents.values()]
    return xarray.concat(results, pandas.Index(agents, name="sampler"))


def example_one(**options: Any) -> xarray.Dataset:
    """Only the worse arm's draws are corrupted."""
    agents = {"Exact": Agent(families.Gaussian(), 2, sampler="exact")}
    for alpha in ALPHAS:
        settings: dict[str, Any] = {
            "sampler": SometimesTwo(alpha),
            "arm_params": {"corrupted": [0, 1]},
        }
        agents[f"alpha = {alpha}"] = Agent(_unit_normal, 2, **settings)
    return _regrets(agents, [1, 0], **options)


def close_arms(**options: Any) -> xarray.Dataset:
    agents = {
        label: Agent(families.Gaussian(), 2, sampler=name, seed=0)
        for name, label in CLOSE_SAMPLERS.items()
    }
    return _regrets(agents, CLOSE_MEANS, **options)


def reproduce(out: Path, *, runs: int, horizon: int, seed: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    options = {"runs": runs, "horizon": horizon, "seed": seed}
    results = {"example_1": example_one(**options), "close_arms": close_arms(**options)}
    xarray.DataTree.from_dict(results).to_netcdf(out / "approximation.nc", engine="h5netcdf")
    _figure(results).savefig(out / "approximation.png", dpi=130)

    parts = {_TITLES[name]: _final(result.regret) for name, result in results.items()}
    final = pandas.concat(parts, names=["experiment"])
    final.to_csv(out / "approximation.csv")
    text = {
        "regret": final["regret"].combine(final["half_width_95"], with_band),
        "exponent": final["exponent"].map("{:.2f}".format),
    }
    output.show(
        f"Regret after {horizon:,} rounds (mean of {runs:,} runs, with a 95% interval), and the "
        "power of the round at which it grew in the second half",
        pandas.DataFrame(text),
    )
    print(f"Wrote approximation.png, approximation.csv and approximation.nc in {out}")


def _final(regret: xarray.DataArray) -> pandas.DataFrame:
    mean, band = mean_and_band(regret)
    ends = mean.isel(round=[(mean.sizes["round"] - 1) // 2, -1])
    with np.errstate(all="ignore"):
        exponent = np.diff(np.log(ends.values))[:, 0] / np.diff(np.log(ends["round"].values))
    columns = {"regret": mean[:, -1].values, "half_width_95": band[:, -1].values}
    return pandas.DataFrame(columns | {"exponent": exponent}, regret.get_index("sampler"))


def _figure(results: dict[str, xarray.Dataset]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    corrupted, close = figure.subplots(1, 2)
    for axes, result in zip((corrupted, close), results.values(), strict=True):
        for regret in result.regret:
            plot_regret(axes, regret, regret["sampler"].item())
        axes.set_ylabel(f"Regret: mean of {result.sizes['run']:,} runs, 95% band")
    rounds = results["example_1"]["round"].values
    for alpha in ALPHAS:
        # The worse arm's pulls grow as dn/dt = n^-alpha.
        label = "predicted" if alpha == ALPHAS[-1] else None
        corrupted.plot(rounds, ((1 + alpha) * rounds) ** (1 / (1 + alpha)), "k:", label=label)
    corrupted.set(xscale="log", yscale="log")
    corrupted.set_title("Example 1: a draw is 2 with chance $n^{-\\alpha}$")
    close.set(title=f"Two arms {CLOSE_MEANS[0]} apart", ylim=(0, None))
    corrupted.legend()
    close.legend()
    return figure
