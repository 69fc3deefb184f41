"""`pb.compare`: samplers side by side on regret, fidelity and time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas
import xarray

from ppl_bandits._utils import _options
from ppl_bandits._utils._streams import Stream
from ppl_bandits._utils._view import View, cells
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.agent.setup import Setup
from ppl_bandits.diagnostics import diagnosis, plots, verdict
from ppl_bandits.diagnostics.report import Report, Status
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.errors import InputError, InputTypeError, SamplerError
from ppl_bandits.samplers import Exact
from ppl_bandits.samplers.kernel import is_nuts
from ppl_bandits.simulation.regret_bands import mean_and_band, with_band
from ppl_bandits.simulation.simulate import Played, fit_together, play

_MAX_EXCESS = 0.1
_COLUMNS = [
    *("regret", "regret_band", "excess", "excess_band", "wasserstein", "floor", "ks", "fidelity"),
    *("seconds_per_decision", "seconds_compiling", "runs_warned"),
]
_KEY = (
    "Regret is the mean over runs, and excess its difference from {baseline} on the same random "
    "numbers, each with a 95% interval. W2 (in posterior sd, with its floor) and KS are for the "
    "worst arm's value at the end of the first run, and fidelity is the diagnosis there. A "
    "decision's time includes its update and the simulated world, and excludes compiling."
)


class _Trial(NamedTuple):
    result: xarray.Dataset
    diagnosis: Report
    figures: dict[str, Any]


@read_only
def compare(
    agent: Agent,
    env: Environment,
    *,
    samplers: Iterable[Any] | Mapping[str, Any],
    horizon: int,
    runs: int,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Report:
    """Simulate the agent under each sampler, on common random numbers, and diagnose each.

    The verdict is on the first sampler. It passes if its draws do, and if its regret is not
    clearly over 10% above the baseline's: that of "exact" or NUTS if listed, or else the second.

    Parameters
    ----------
    agent, env, horizon, runs
        As for `simulate`. Each sampler takes over the agent's model, policy and rows.
    samplers
        A list of whatever `Agent` takes as its `sampler`, or a dict of them by name.
    seed, progress, executor
        As for `simulate`. The diagnoses are made in this process.

    Returns
    -------
    Report
        Its `table` has each sampler's regret, distance from the posterior, and time for a decision.

    Examples
    --------
    >>> agent, env = pb.Agent(pb.families.Gaussian(), 2), pb.envs.Gaussian([0, 1])
    >>> report = pb.compare(agent, env, samplers=["exact"], horizon=100, runs=5)
    >>> report.ok, report.table.index.tolist()
    (True, ['exact'])
    """
    horizon = _options.whole_number("horizon", horizon)
    runs = _options.whole_number("runs", runs, 2)
    setup, bandit = fit_together(agent, env)
    diagnosis.check_size(bandit, diagnosis.DRAWS)
    setups = {name: setup.with_sampler(sampler) for name, sampler in _named(samplers).items()}
    seed = int(np.random.SeedSequence().generate_state(1)[0]) if seed is None else seed
    entropy = Stream.spawn(seed, 2)[1].entropy()
    # All start before any plays, so that a sampler which cannot take the model is refused early.
    starts = {name: own.restart(entropy, bandit) for name, own in setups.items()}

    trials, crashes = {}, {}
    for name, start in starts.items():
        try:
            played = play(
                setups[name],
                start,
                env,
                horizon=horizon,
                runs=runs,
                seed=seed,
                progress=progress,
                executor=executor,
            )
            trials[name] = _assess(played, env, Stream.spawn(seed, 2)[1])
        except SamplerError as error:
            crashes[name] = f"{name} stopped. {error}"
    if not trials:
        raise SamplerError(" ".join(crashes.values()))
    return _report(setups, trials, crashes)


def _named(samplers: Iterable[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(samplers, str) or not isinstance(samplers, Iterable):
        raise InputTypeError(
            f'samplers must be a list, such as ["sgld", "nuts"], not {samplers!r}.'
        )
    named, seen = {}, Counter[str]()
    if isinstance(samplers, Mapping):
        named = {str(name): sampler for name, sampler in samplers.items()}
    else:
        for sampler in samplers:
            kind = getattr(sampler, "__name__", type(sampler).__name__)
            name = sampler if isinstance(sampler, str) else kind
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = sampler
    if not named:
        raise InputError("samplers is empty, so there is nothing to compare.")
    return named


def diagnose_first_run(played: Played, env: Environment, stream: Stream, **options: Any) -> Report:
    bandit, request = played.endings[0].bandit, played.next_request(env, 0)
    return diagnosis.judge(played.setup, bandit, request, stream, **options)


def _assess(played: Played, env: Environment, stream: Stream) -> _Trial:
    judged = diagnose_first_run(played, env, stream)
    values = judged.table.xs("value", level="quantity")
    worst = values.iloc[int(values["wasserstein"].fillna(np.inf).to_numpy().argmax())]
    figures = {
        "wasserstein": worst["wasserstein"],
        "floor": worst["floor"],
        "ks": values["ks"].max(),
        "fidelity": judged.status,
        "seconds_per_decision": played.playing / played.result.pulls.sum().item(),
        "seconds_compiling": played.compiling,
        "runs_warned": np.count_nonzero(np.any(played.faults, axis=1)),
    }
    return _Trial(played.result, judged, figures)


def _report(setups: dict[str, Setup], trials: dict[str, _Trial], crashes: dict[str, str]) -> Report:
    first = next(iter(setups))

    def trust(name: str) -> tuple[bool, ...]:
        sampler = setups[name].sampler
        return isinstance(sampler, Exact), is_nuts(sampler), name != first

    baseline = max(trials, key=trust)
    results = xarray.concat(
        [t.result for t in trials.values()], pandas.Index(trials, name="sampler")
    )
    final = results.regret.isel(round=-1, drop=True)
    table = pandas.DataFrame([t.figures for t in trials.values()], list(trials), _COLUMNS)
    for name, regret in (("regret", final), ("excess", final - final.sel(sampler=baseline))):
        table[name], table[f"{name}_band"] = (x.values for x in mean_and_band(regret))
    table = table.reindex(pandas.Index(setups, name="sampler")).fillna({"fidelity": "fail"})
    allowed = _MAX_EXCESS * table.loc[baseline, "regret"]
    costly = table["excess"] - table["excess_band"] > allowed
    table["ok"] = (table["fidelity"] == "pass") & ~costly

    findings = list(crashes.values())
    for name, trial in trials.items():
        if costly[name]:
            findings.append(f"{name} has clearly more regret than {baseline}.")
        findings += _remarks(name, trial, setups[name])

    status: Status = "fail" if costly[first] else table.loc[first, "fidelity"]
    headline = {
        "pass": f"The draws of {first} follow the posterior",
        "fail": f"The sampler {first} should not be trusted on this problem",
        "inconclusive": f"The draws of {first} cannot be judged",
    }[status]
    if first != baseline and first in trials:
        excess = with_band(*table.loc[first, ["excess", "excess_band"]])
        headline += f". Its regret differs from that of {baseline} by {excess}"
    draws = trials[first].diagnosis.tree.children if first in trials else {}
    tree = xarray.DataTree.from_dict({"runs": results, **draws})
    title = f"Samplers compared: {len(final.run):,} runs of {int(results['round'][-1]):,} rounds"
    plot = partial(plots.comparison, results.regret, table)
    view = View(title, _as_text(table), _KEY.format(baseline=baseline), plot)
    return Report(status, f"{headline}.", tuple(findings), table, tree, view)


def _remarks(name: str, trial: _Trial, setup: Setup) -> list[str]:
    judged, remarks = trial.diagnosis, []
    if judged.status == "fail":
        advice = verdict.advice(setup.sampler, set(judged.table["problem"]))
        remarks.append(f"{name} fails its diagnosis. {judged.findings[0]} {advice}")
    elif judged.status == "inconclusive":
        remarks.append(
            f"{name} cannot be judged, as the reference is in doubt. {judged.findings[0]}"
        )
    if warned := trial.figures["runs_warned"]:
        remarks.append(
            f"{name} warned of its draws in {warned} of {trial.result.sizes['run']} runs."
        )
    return remarks


def _as_text(t: pandas.DataFrame) -> pandas.DataFrame:
    return pandas.DataFrame(
        {
            "regret": cells("{:,.1f} ± {:,.1f}", t["regret"], t["regret_band"]),
            "excess": cells("{:+z,.1f} ± {:,.1f}", t["excess"], t["excess_band"]),
            "W2": cells("{:.2f} ({:.2f})", t["wasserstein"], t["floor"]),
            "KS": cells("{:.2f}", t["ks"]),
            "fidelity": t["fidelity"],
            "a decision": cells("{:,.1f} µs", 1e6 * t["seconds_per_decision"]),
            "compiling": cells("{:.0f} s", t["seconds_compiling"]),
        }
    )
