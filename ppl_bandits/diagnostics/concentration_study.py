"""The concentration study: how a sampler's draws close in on the truth as rows accumulate."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas
import xarray
from scipy import stats

from ppl_bandits._utils import _options
from ppl_bandits._utils._progress import progress_bar
from ppl_bandits._utils._streams import Stream
from ppl_bandits._utils._view import View, cells
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.agent.setup import Setup
from ppl_bandits.diagnostics import assumptions, bounds, concentration_plot, verdict
from ppl_bandits.diagnostics.replicates import DRAWS, LEVEL, Replicate
from ppl_bandits.diagnostics.report import Report, Status
from ppl_bandits.diagnostics.worlds import own_world
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.errors import InputError

MAX_ROWS = 10**7
_RATE_TOLERANCE = 0.1
_COVERAGE_TOLERANCE = 0.03
_MAX_DIVERGENT_SHARE = 0.01
_AXES = {
    "value_to_truth": ["arm"],
    "reference_value_to_truth": ["arm"],
    "optimistic": ["gamma", "arm"],
}
_KEY = (
    "To truth is the root mean square distance of draws from the true unconstrained parameters. To "
    "posterior is W2 in posterior sd, with its floor. Coverage is that of 90% intervals. Warm and "
    "cold are the distance of the next draw from the posterior's mean, in sd (1 is right), and its "
    "time, from the running chain and from a new one. Radius holds 90% of draws, and is followed "
    "by the bounds of Theorem 1 and Lemma 3."
)


@read_only
def concentration(
    agent: Agent,
    env: Environment | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    sizes: Iterable[int] = (10, 100, 1000, 10_000),
    gammas: Iterable[float] = (1, 0.5, 0.1),
    runs: int = 30,
    seed: int | None = 0,
    progress: bool | None = None,
) -> Report:
    """Feed the sampler `runs` growing data sets from its own model, and watch it concentrate.

    The last five rows of each size arrive singly, with a draw between. 500 draws are then compared
    with as many from the exact posterior or from NUTS, in the unconstrained parameters. A data set
    may have 10 million rows, and a posterior 200 parameters.

    Parameters
    ----------
    agent
        It gives the model, the sampler and the policy. What it has learnt is ignored.
    env
        Supplies contexts, and nothing else. By default they are resampled from the agent's rows.
    params
        The true parameters, as for `FromModel`. By default each run draws its own from the prior.
    sizes
        The numbers of rows for each arm at which to measure.
    gammas
        The values of the sampler's `gamma` at which to find the chance of an optimistic draw.
    runs
        The number of data sets.
    seed, progress
        As for `simulate`.

    Returns
    -------
    Report
        It fails if the values' rate is clearly not the posterior's own, the draws are far from the
        posterior, or coverage is clearly low. `tree["study"]` has every run, and `table` has a row
        for each size:

        - `to_truth`, `radius`: the draws' root mean square distance from the true parameters, and
          the distance that holds 90% of them.
        - `rate`, `value_rate`, and each with `_se`: the slope of log distance on log size, over the
          larger half of the sizes. It is -1/2 when right, unless the data leave a parameter open.
        - `to_posterior`, `floor`, `to_posterior_unscaled`: each parameter's W2 to the posterior,
          combined in sd and in their own units. It is a lower bound on the joint W2.
        - `coverage`: how often a 90% interval holds the truth.
        - `warm_offset`, `cold_offset`, and each with `_seconds`: the next draw's distance from the
          posterior's mean in sd, which is 1 when right, from the running chain and from a new one.
        - `optimistic_` and `inverse_chance_`, for each of `gammas`: the mean chance p that a draw
          reaches its arm's true value, and the mean of 1/p, which is at most 501.
        - `theorem_1`, `lemma_3`, `theorem_3`: the bounds of Mazumdar et al. (2020) on `radius` for
          exact draws and for their Langevin draws, and on the W2 of their chain. They are many
          standard deviations wide, and play no part in the verdict.
    """
    sizes = sorted({_options.whole_number("Each of sizes", size) for size in sizes})
    tempers = _options.positive("gammas", list(dict.fromkeys(gammas)))
    runs = _options.whole_number("runs", runs, 5)
    if len(sizes) < 2 or not len(tempers):
        raise InputError("A rate needs at least two sizes, and gammas may not be empty.")
    (stream,) = Stream.spawn(seed, 1)
    setup, bandit, world = own_world(agent, env, params, stream)
    if sizes[-1] * len(setup.arms) > MAX_ROWS:
        raise InputError(
            f"A data set holds at most {MAX_ROWS:,} rows, so the largest size can be "
            f"{MAX_ROWS // len(setup.arms):,}."
        )
    theory = assumptions.assess(setup, bandit, world, stream)

    found = []
    with progress_bar(f"Growing {runs:,} data sets", runs, progress) as tick:
        for _ in range(runs):
            data = Replicate.new(setup, bandit, world, sizes[-1], stream)
            found.append([data.advance_to(*step, tempers) for step in pairwise([0, *sizes])])
            tick(1)

    study = xarray.Dataset(coords={"size": sizes, "gamma": tempers, "arm": setup.arms.coordinate()})
    for name in found[0][0]:
        array = np.array([[at_size[name] for at_size in run] for run in found], float)
        study[name] = ["run", "size", *_AXES.get(name, ["posterior"])][: array.ndim], array
    study["inverse_chance"] = (DRAWS + 1) / (study["optimistic"] + 1)
    study["optimistic"] /= DRAWS
    study = study.assign(bounds.of_paper(study, theory, bandit.model.density.dim, setup.gamma))
    return _report(setup, study, theory, truth_is_fixed=params is not None)


def _rate(distance: xarray.DataArray) -> tuple[float, float]:
    """The slope of log distance on log size, over the larger sizes, and its standard error."""
    later = distance.isel(size=slice((distance.sizes["size"] - 1) // 2, None))
    # An arm whose value is a constant has no distance, and no rate.
    logs = np.nanmean(np.log(later.where(later > 0).values), axis=2)
    slopes = np.polyfit(np.log(later["size"]), logs.T, 1)[0]
    return slopes.mean(), stats.sem(slopes)


def _table(study: xarray.Dataset) -> pandas.DataFrame:
    pooled = ["run", "posterior"]
    medians = [
        "to_truth",
        "to_posterior",
        "floor",
        "radius",
        "to_posterior_unscaled",
        *bounds.NAMES,
    ]
    table = study[medians].median(pooled).to_dataframe()
    table["coverage"] = study["coverage"].mean(pooled)
    for start in ("warm", "cold"):
        table[f"{start}_offset"] = np.sqrt((study[f"{start}_offset"] ** 2).mean(pooled))
        table[f"{start}_seconds"] = study[f"{start}_seconds"].median("run")
    for gamma, own in study.groupby("gamma"):
        table[f"optimistic_{gamma:g}"] = own["optimistic"].mean(["run", "gamma", "arm"])
        table[f"inverse_chance_{gamma:g}"] = own["inverse_chance"].mean(["run", "gamma", "arm"])
    return table


def _report(setup: Setup, study: xarray.Dataset, theory: Report, truth_is_fixed: bool) -> Report:
    table = _table(study)
    (rate, error), (value_rate, value_error) = map(_rate, (study.to_truth, study.value_to_truth))
    rates = {"rate": rate, "rate_se": error, "value_rate": value_rate, "value_rate_se": value_error}
    table, study = table.assign(**rates), study.assign(rates)

    failures = []
    # Values decide, since data need not pin down every parameter, as with a hierarchy's scale.
    gap, gap_error = _rate(study.value_to_truth / study.reference_value_to_truth)
    if abs(gap) > _RATE_TOLERANCE + 3 * gap_error:
        failures.append(
            f"The values close in at a rate of {value_rate:.2f}, and the posterior's own at "
            f"{value_rate - gap:.2f}."
        )
    far = table.index[
        table["to_posterior"] > np.maximum(verdict.MAX_WASSERSTEIN, 2 * table["floor"])
    ]
    trusted = study["reference_diverged"].mean("run").max() <= _MAX_DIVERGENT_SHARE
    if len(far) and trusted:
        failures.append(f"The draws are far from the posterior at {_listed(far)} rows.")
    trials = study.sizes["run"] * study.sizes["posterior"]
    slack = _COVERAGE_TOLERANCE + 3.5 * np.sqrt(LEVEL * (1 - LEVEL) / trials)
    # At one fixed truth, even the exact posterior covers only once the data outweigh the prior.
    judged = table[-1:] if truth_is_fixed else table
    if len(short := judged.index[judged["coverage"] < LEVEL - slack]):
        failures.append(f"90% intervals miss the truth too often at {_listed(short)} rows.")

    findings = list(failures)
    if failures:
        findings.append(verdict.advice(setup.sampler, {"too narrow" if len(short) else "too wide"}))
    if abs(value_rate - gap + 0.5) > _RATE_TOLERANCE:
        findings.append("At these sizes the posterior itself is not at a rate of -0.5. Try larger.")
    if not trusted:
        findings.append("NUTS diverged on these data, so distances to the posterior are in doubt.")
    findings += [bounds.summary(study)] if theory.ok else [theory.verdict, *theory.findings[:-1]]
    findings.append(_optimism(study, hasattr(setup.sampler, "gamma")))

    status: Status = "fail" if failures else "pass" if trusted else "inconclusive"
    headline = (
        f"The values drawn by {type(setup.sampler).__name__} close in on the truth at a rate of "
        f"{value_rate:.2f} ± {value_error:.2f}, and its parameters at {rate:.2f} ± {error:.2f}. "
        "The right rate is -0.5."
    )
    view = View(
        "Concentration", _as_text(table), _KEY, partial(concentration_plot.plot, study, table)
    )
    tree = xarray.DataTree.from_dict(
        {"study": study, "constants": theory.table.to_xarray().rename(arm="of")}
    )
    return Report(status, headline, tuple(findings), table, tree, view)


def _optimism(study: xarray.Dataset, has_gamma: bool) -> str:
    waits = study["inverse_chance"].mean(["run", "size", "arm"]).to_series()
    listed = ", ".join(f"{wait:.1f} at gamma = {gamma:g}" for gamma, wait in waits.items())
    caveat = "" if has_gamma else " This sampler has no gamma, and may be ignoring it."
    return f"The mean number of draws until one reaches an arm's true value is {listed}.{caveat}"


def _listed(sizes: pandas.Index) -> str:
    return " and ".join(f"{size:,}" for size in sizes)


def _as_text(t: pandas.DataFrame) -> pandas.DataFrame:
    text = {
        "to truth": cells("{:.3g}", t["to_truth"]),
        "to posterior": cells("{:.2f} ({:.2f})", t["to_posterior"], t["floor"]),
        "coverage": cells("{:.0%}", t["coverage"]),
        **{
            start: cells("{:.2f} in {:.1f} ms", t[f"{start}_offset"], 1e3 * t[f"{start}_seconds"])
            for start in ("warm", "cold")
        },
        "radius": cells("{:.2g}", t["radius"])
        + cells(" ({:.2g}, {:.2g})", t["theorem_1"], t["lemma_3"]),
    }
    return pandas.DataFrame(text)
