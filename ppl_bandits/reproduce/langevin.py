"""Figure 1 of Mazumdar, Pacchiano, Ma, Bartlett and Jordan (2020)."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas
import xarray
from matplotlib.figure import Figure

from ppl_bandits import envs, families, policies
from ppl_bandits._utils import _output as output
from ppl_bandits.agent.agent import Agent
from ppl_bandits.simulation.regret_bands import mean_and_band, plot_regret, with_band
from ppl_bandits.simulation.simulate import simulate

MEANS = np.arange(1.0, 11.0)
PRIOR_SD = 2.0
PRIOR_MEANS = {
    "good": np.linspace(5, 10, 10),
    "flat": np.full(10, 7.5),
    "bad": np.linspace(10, 5, 10),
}
LABELS = {
    "exact": "Exact",
    "sgld": "Our default",
    "ula-paper": "ULA (paper)",
    "sgld-paper": "SGLD (paper)",
    "ucb": "UCB",
}


def experiment(algorithms: list[str], *, runs: int, horizon: int, seed: int) -> xarray.Dataset:
    """Every algorithm under every prior, on the same random rewards."""
    env = envs.Gaussian(MEANS)

    def play(algorithm: str, prior_means: np.ndarray) -> xarray.Dataset:
        options: dict[str, Any] = {"sampler": algorithm}
        if algorithm == "ucb":
            options = {"sampler": "exact", "policy": policies.UCB(horizon=horizon)}
        agent = Agent(families.Gaussian(prior_means, PRIOR_SD), len(MEANS), seed=seed, **options)
        return simulate(agent, env, horizon=horizon, runs=runs, seed=seed)

    grid = [[play(algorithm, prior) for prior in PRIOR_MEANS.values()] for algorithm in algorithms]
    result = xarray.combine_nested(grid, ["algorithm", "prior"]).transpose(
        "algorithm", "prior", ...
    )
    gaps = MEANS.max() - MEANS[:-1]
    return result.assign_coords(algorithm=algorithms, prior=list(PRIOR_MEANS)).assign(
        lai_robbins=np.sum(2 / gaps) * np.log(result["round"])
    )


def reproduce(out: Path, *, runs: int, horizon: int, seed: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    print(f"Simulating {len(LABELS)} algorithms under {len(PRIOR_MEANS)} priors.", flush=True)
    result = experiment(list(LABELS), runs=runs, horizon=horizon, seed=seed)
    result.assign_attrs(seed=str(seed)).to_netcdf(out / "langevin.nc", engine="h5netcdf")
    _figure(result).savefig(out / "langevin.png", dpi=130)

    mean, band = mean_and_band(result.regret.isel(round=-1, drop=True))
    final = pandas.DataFrame({"regret": mean.to_series(), "half_width_95": band.to_series()})
    final.to_csv(out / "langevin.csv")
    cells = xarray.apply_ufunc(with_band, mean, band, vectorize=True, output_dtypes=[object])
    output.show(
        f"Regret after {horizon:,} rounds (mean of {runs:,} runs, with a 95% interval)",
        pandas.DataFrame(cells.to_pandas()).rename(index=LABELS, columns="{} prior".format),
    )
    print(f"Wrote langevin.png, langevin.csv and langevin.nc in {out}")


def _figure(result: xarray.Dataset) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, len(PRIOR_MEANS), sharey=True)
    for axes, prior in zip(panels, PRIOR_MEANS, strict=True):
        for algorithm, label in LABELS.items():
            regret = result.regret.sel(algorithm=algorithm, prior=prior)
            plot_regret(axes, regret, label, linestyle="--" if "paper" in algorithm else "-")
        axes.plot(result["round"], result.lai_robbins, "k:", label="Lai-Robbins (asymptotic)")
        axes.set_title(f"{prior.capitalize()} prior")
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel(f"Regret: mean of {result.sizes['run']:,} runs, 95% band")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure
