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
from ppl_bandits.analysis.off_policy import checks, earnings, estimators, groupings, predictions
from ppl_bandits.analysis.off_policy.agent_rows import AgentRows
from ppl_bandits.analysis.off_policy.estimators import Predictions, Robust
from ppl_bandits.analysis.off_policy.logged import Logged
from ppl_bandits.analysis.off_policy.result import Evaluation, evaluation_of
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
    level, size = _options.share("--level", options.level), logged.size
    if not 0 <= options.train < 1 or size - int(options.train * size) < 2:
        raise InputError(
            f"--train must be a share from 0 to 1 that leaves rows to judge, not {options.train}."
        )
    learnt = int(options.train * size)

    early, late = logged.part(0, learnt), logged.part(learnt, size)
    groups = groupings.of(late)

    evaluations: dict[str, Evaluation] = {}
    estimates: dict[str, Robust] = {}
    earned: dict[str, np.ndarray] = {}
    notes = list(logged.table.notes)
    with _progress.showing("Evaluating"):
        for name in _progress.each_of(list(dict.fromkeys(names))):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SamplerWarning)
                try:
                    predicted, earned[name] = _predicted(early, late, model_named(name), options)
                except InputError as error:
                    raise InputError(f"With {name}: {error}") from error
            _require_same_worth(earned, names[0], name)
            estimates[name] = robust = Robust.of(predicted, groups, level)
            doubts = checks.doubts_of(checks.Evidence(robust, False, logged.is_mostly_missing))
            evaluations[name] = evaluation_of(robust, late, doubts, ())
            own_notes = [*evaluations[name].findings, *(str(x.message) for x in caught)]
            notes += [f"{name}: {note}" for note in dict.fromkeys(own_notes)]

    table = _table(evaluations, estimates)
    first = table.index[0]
    best = evaluations[first]
    beside_the_log = best.verdict.replace("The policy ", "It ").replace("the policy ", "it ")
    verdict = f"{first} ranks first{_about_the_rest(table, evaluations)}. {beside_the_log}"
    return Ranking(learnt, table, best, verdict, notes)


def _predicted(
    early: Logged, late: Logged, model: LogModel, options: Options
) -> tuple[Predictions, np.ndarray]:
    """For the late rows, with what each of them earned."""
    function = getattr(model.model, "model", model.model)
    levels = late.text_levels() if "context" in sites.signature(function).parameters else {}
    agent = model.agent(model.labels(late.labels), levels, options.sampler, seed=options.seed)
    now = experiment_of(agent)
    early_rows, late_rows = AgentRows.of(early, now), AgentRows.of(late, now)
    if isinstance(model.model, families.LinearGaussian):
        early_rows, late_rows = _with_intercept(early_rows), _with_intercept(late_rows)

    def predicted(now: Experiment) -> tuple[Predictions, np.ndarray]:
        now = predictions.taught(now, early, early_rows, np.arange(early.size))
        now, rng = late_rows.ready(now, late), now.streams.for_reading(options.seed).generator()
        rewards = earnings.of_agent(now, late, late_rows)
        return predictions.of_agent(now, late, late_rows, rewards, rng), rewards

    return precision.attempt(predicted, now)


def _require_same_worth(earned: dict[str, np.ndarray], first: str, name: str) -> None:
    if not np.allclose(earned[name], earned[first], rtol=1e-6, atol=0):
        raise InputError(
            f"{first} and {name} maximise different things, so they cannot be ranked by those. "
            "Add a column with what each row earned, and name it with --value."
        )


def _with_intercept(rows: AgentRows) -> AgentRows:
    ones = np.ones(len(rows.arms))
    if isinstance(rows.contexts, dict):
        return rows._replace(contexts=rows.contexts | {"(intercept)": ones})
    return rows._replace(contexts=np.column_stack([rows.contexts, ones]))


def _table(evaluations: dict[str, Evaluation], estimates: dict[str, Robust]) -> pandas.DataFrame:
    order = sorted(evaluations, key=lambda x: -np.nan_to_num(evaluations[x].estimate, nan=-np.inf))
    rows = []
    for name in order:
        own = evaluations[name]
        behind_lower, behind_upper = _behind(estimates[name], estimates[order[0]])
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


def _behind(own: Robust, first: Robust) -> tuple[float, float]:
    if own is first or not own.means.ratio:
        return np.nan, np.nan
    return estimators.difference(own, first)[1:]


def _about_the_rest(table: pandas.DataFrame, evaluations: dict[str, Evaluation]) -> str:
    first, *rest = table.index

    def is_clearly_behind(name: str) -> bool:
        is_sound = not (evaluations[first].obstacle or evaluations[name].obstacle)
        return is_sound and table.at[name, "behind_upper"] < 0

    if close := [name for name in rest if not is_clearly_behind(name)]:
        return f", but is not clearly ahead of {', '.join(close)}"
    return ", and is clearly ahead of the rest" if rest else ""
