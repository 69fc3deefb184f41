"""`ppl-bandits diagnose` and `ppl-bandits compare`."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.streams import Stream
from ppl_bandits.cli import model_file, output
from ppl_bandits.diagnostics import comparison
from ppl_bandits.diagnostics.diagnosis import check_size
from ppl_bandits.diagnostics.report import Report
from ppl_bandits.simulation.simulate import fit_together, play


@dataclass(frozen=True)
class Destination:
    as_json: bool
    html: Path | None
    netcdf: Path | None

    def __post_init__(self) -> None:
        # Now, so that a path that cannot be written fails before the work and not after it.
        for path in filter(None, (self.html, self.netcdf)):
            path.parent.mkdir(parents=True, exist_ok=True)
        if self.html and self.netcdf and self.html.resolve() == self.netcdf.resolve():
            raise ValueError(f"--html and --netcdf both name {self.html}.")

    def deliver(self, report: Report) -> None:
        if self.as_json:
            print(json.dumps(report.to_dict(), indent=2))
        else:
            output.show_view(report._view, report.status, report.verdict, report.findings)
        if self.html:
            report.to_html(self.html)
        if self.netcdf:
            report.tree.to_netcdf(self.netcdf, engine="h5netcdf")
        for path in filter(None, (self.html, self.netcdf)):
            print(f"Wrote {path}", file=sys.stderr)


def diagnose(
    path: Path, sampler: str, policy: str, reference: str, *, horizon: int, draws: int, seed: int
) -> Report:
    model, arms, settings, env = model_file.load(path)
    agent = Agent(model, arms, sampler=sampler, policy=policy, seed=seed, **settings)
    setup, bandit = fit_together(agent, env)
    check_size(bandit, draws)
    played = play(setup, bandit, env, horizon=horizon, runs=1, seed=seed, progress=None)
    _, stream = Stream.spawn(seed, 2)
    return comparison.diagnose_first_run(played, env, stream, choice=reference, draws=draws)


def compare(
    path: Path, samplers: list[str], policy: str, *, runs: int, horizon: int, seed: int
) -> Report:
    model, arms, settings, env = model_file.load(path)
    first = next(iter(samplers), "sgld")
    agent = Agent(model, arms, sampler=first, policy=policy, seed=seed, **settings)
    return comparison.compare(agent, env, samplers=samplers, horizon=horizon, runs=runs, seed=seed)
