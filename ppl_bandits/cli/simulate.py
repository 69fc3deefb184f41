"""`ppl-bandits simulate`."""

from pathlib import Path

import pandas
from matplotlib.figure import Figure

from ppl_bandits._utils import _output as output
from ppl_bandits.agent.agent import Agent
from ppl_bandits.cli import model_file
from ppl_bandits.simulation.regret_bands import mean_and_band, plot_regret, with_band
from ppl_bandits.simulation.simulate import simulate


def run(
    path: Path, sampler: str, policy: str, out: Path | None, *, runs: int, horizon: int, seed: int
) -> None:
    model, arms, settings, env = model_file.load(path)
    agent = Agent(model, arms, sampler=sampler, policy=policy, seed=seed, **settings)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    result = simulate(agent, env, horizon=horizon, runs=runs, seed=seed)

    mean, band = mean_and_band(result.regret)
    pulls = result.pulls.mean("run").to_series()
    output.show(
        f"Regret after {horizon:,} rounds: {with_band(mean[-1].item(), band[-1].item())} "
        f"(mean of {runs:,} runs, with a 95% interval)",
        pandas.DataFrame(
            {"pulls": pulls.map("{:,.1f}".format), "share": (pulls / horizon).map("{:.1%}".format)}
        ),
    )
    if out is None:
        return
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    plot_regret(axes, result.regret, sampler)
    axes.set_title(f"{path.name}: {policy}, {sampler}", parse_math=False)
    axes.set_ylabel("Regret, with a 95% band")
    figure.savefig(out / "regret.png", dpi=130)
    curve = pandas.DataFrame({"regret": mean.to_series(), "half_width_95": band.to_series()})
    curve.to_csv(out / "regret.csv")
    result.assign_attrs(sampler=sampler, policy=policy, seed=str(seed)).to_netcdf(
        out / "regret.nc", engine="h5netcdf"
    )
    print(f"Wrote regret.png, regret.csv and regret.nc in {out}")
