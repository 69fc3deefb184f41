"""Ranks models that learn the first rows of a log by what they would have earned on the rest."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas

from ppl_bandits import families
from ppl_bandits._utils import _options, _progress
from ppl_bandits.agent import precision
from ppl_bandits.agent.access import experiment_of
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.analysis.log_model import LogModel
from ppl_bandits.analysis.off_policy import predictions
from ppl_bandits.analysis.off_policy.estimators import Predictions, Robust
from ppl_bandits.analysis.off_policy.evaluate import judged
from ppl_bandits.analysis.off_policy.logged import AgentRows, Logged
from ppl_bandits.analysis.off_policy.result import Evaluation
from ppl_bandits.errors import InputError, SamplerWarning
from ppl_bandits.model import sites


class Options(NamedTuple):
    sampler: str | None
    train: float
    level: float
    seed: int


class Ranking(NamedTuple):
    """`table` has the best model first, and `best` is its evaluation. Each `learnt` some rows."""

    learnt: int
    table: pandas.DataFrame
    best: Evaluation
    verdict: str
    notes: list[str]


def rank(
    logged: Logged, names: list[str], model_named: Callable[[str], LogModel], options: Options
) -> Ranking:
    level, size = _options.share("--level", options.level), len(logged.rows)
    if not 0 <= options.train < 1 or size - int(options.train * size) < 2:
        raise InputError(
            f"--train must be a share from 0 to 1 that leaves rows to judge, not {options.train}."
        )
    learnt = int(options.train * size)

    evaluations: dict[str, Evaluation] = {}
    estimates: dict[str, Robust] = {}
    notes = list(logged.notes)
    with _progress.showing("Evaluating"):
        for name in _progress.each_of(list(dict.fromkeys(names))):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SamplerWarning)
                try:
                    model = model_named(name)
                    evaluations[name], estimates[name] = _evaluated(logged, model, learnt, options)
                except InputError as error:
                    raise InputError(f"With {name}: {error}") from error
            own_notes = [*evaluations[name].findings, *(str(x.message) for x in caught)]
            notes += [f"{name}: {note}" for note in dict.fromkeys(own_notes)]

    table = _table(evaluations, estimates, level)
    first = table.index[0]
    best = evaluations[first]
    beside_the_log = best.verdict.replace("The policy", "It").replace("the policy", "it")
    verdict = f"{first} ranks first{_about_the_rest(table)}. {beside_the_log}"
    return Ranking(learnt, table, best, verdict, notes)


def _evaluated(
    logged: Logged, model: LogModel, learnt: int, options: Options
) -> tuple[Evaluation, Robust]:
    function = getattr(model.model, "model", model.model)
    levels = logged.text_levels() if "context" in sites.signature(function).parameters else {}
    agent = model.agent(model.labels(logged.labels), levels, options.sampler, seed=options.seed)
    now = experiment_of(agent)
    early, late = logged.part(np.s_[:learnt]), logged.part(np.s_[learnt:])
    early_rows, late_rows = AgentRows.of(early, now), AgentRows.of(late, now)
    if isinstance(model.model, families.LinearGaussian):
        early_rows, late_rows = _with_intercept(early_rows), _with_intercept(late_rows)

    def predicted(now: Experiment) -> Predictions:
        now = predictions.taught(now, early, early_rows, np.arange(learnt))
        rng = now.streams.for_reading(options.seed).generator()
        return predictions.of_agent(now, late, late_rows, rng)

    return judged(late, precision.attempt(predicted, now), options.level, [])


def _with_intercept(rows: AgentRows) -> AgentRows:
    ones = np.ones(len(rows.arms))
    if isinstance(rows.contexts, dict):
        return rows._replace(contexts=rows.contexts | {"(intercept)": ones})
    return rows._replace(contexts=np.column_stack([rows.contexts, ones]))


def _table(
    evaluations: dict[str, Evaluation], estimates: dict[str, Robust], level: float
) -> pandas.DataFrame:
    order = sorted(evaluations, key=lambda x: -np.nan_to_num(evaluations[x].estimate, nan=-np.inf))
    rows = []
    for name in order:
        own = evaluations[name]
        behind_lower, behind_upper = _behind(estimates[name], estimates[order[0]], level)
        rows.append(
            {
                "estimate": own.estimate,
                "lower": own.lower,
                "upper": own.upper,
                "behind_lower": behind_lower,
                "behind_upper": behind_upper,
                "effective_rows": own.effective_rows,
                "status": own.status,
            }
        )
    return pandas.DataFrame(rows, pandas.Index(order, name="model"))


def _behind(own: Robust, first: Robust, level: float) -> tuple[float, float]:
    """The interval of one estimate less another. Each brings its own allowance for unseen rows."""
    if own is first or not own.effective_rows:
        return np.nan, np.nan
    widened = own._replace(added_variance=own.added_variance + first.added_variance)
    below, above = widened.margins(level, first.influence)
    lower, higher = first._replace(added_variance=0).margins(level, first.influence)
    gap = own.estimate - first.estimate
    return gap - below - higher, gap + above + lower


def _about_the_rest(table: pandas.DataFrame) -> str:
    if close := table.index[1:][~(table["behind_upper"].iloc[1:] < 0)].tolist():
        return f", but is not clearly ahead of {', '.join(close)}"
    return ", and is clearly ahead of the rest" if len(table) > 1 else ""
