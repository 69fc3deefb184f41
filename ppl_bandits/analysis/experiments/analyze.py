"""From an experiment's log to the table of its arms, a verdict, and notes on both."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas

from ppl_bandits.agent import segments
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.analysis.experiments import checks, fitting
from ppl_bandits.analysis.experiments.fitting import Fit
from ppl_bandits.analysis.experiments.log_rows import Columns, Log, LogRows, Source, rows_of
from ppl_bandits.analysis.log_model import LogModel
from ppl_bandits.analysis.logs import dates
from ppl_bandits.analysis.logs.tables import matches
from ppl_bandits.data.arrays import RowError
from ppl_bandits.errors import InputError, SamplerWarning

_MOST_SEGMENTS = 100
_STEADY = (
    "This assumes that the arms' split or the base rate was steady throughout. If both changed, as "
    "in a ramped test or a bandit's log, pass --period."
)
_WITHIN = (
    "Arms are compared within the {:,} periods of {!r}, in each of which the split is taken as "
    "steady."
)


class Options(NamedTuple):
    sampler: str | None
    floor: float
    delta: float
    epsilon: float
    seed: int
    period: str | None = None
    by: str | None = None
    split: list[str] | None = None


class Analysis(NamedTuple):
    """What a log shows.

    Attributes
    ----------
    title, rows
        The log's name, and its number of rows.
    table
        The arms, in order of their chances of being best.
    verdict, sentence
        Whether to stop, and that in words. It never says to stop if a check objects.
    assumes, notes
        What the verdict rests on, and what the checks, the sampler and the reader remarked.
    segments, split_p_value
        The table for each segment and the test of the planned split, if they were asked for.
    """

    title: str
    rows: int
    table: pandas.DataFrame
    verdict: Verdict
    sentence: str
    assumes: str
    notes: list[str]
    segments: pandas.DataFrame | None
    split_p_value: float | None

    @property
    def observations(self) -> int:
        return int(self.table["pulls"].sum())


def analyze(source: Source, model: LogModel, options: Options) -> Analysis:
    if options.period and len(source.columns.rewards) > 1:
        raise InputError("--period compares mean rewards, so it goes with one --reward.")
    others = [name for name in (options.period, options.by) if name]
    log = source.read(model.settings.get("categories") or (), others)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SamplerWarning)
        try:
            found = _analysed(log, source.columns, model, options)
        except RowError as error:
            raise InputError(
                f"{log.table.title}, {log.table.place(error.row)}: {error.reason}"
            ) from error
    warned = dict.fromkeys(str(warning.message) for warning in caught)
    return found._replace(notes=[*warned, *found.notes, *log.table.notes])


def _analysed(log: Log, columns: Columns, model: LogModel, options: Options) -> Analysis:
    labels = model.labels(log.labels)
    rows = rows_of(log, columns, model.model, labels)
    if not rows.counts.any():
        raise InputError(f"{log.table.title} has no trials.")
    planned = checks.planned_shares(options.split, labels) if options.split else None
    own_periods = dates.periods_of(log.table, options.period, log.arms) if options.period else None
    has_totals = bool(columns.trials)

    def fit_to(rows: LogRows) -> Fit:
        agent = model.agent(
            labels, log.levels, options.sampler, floor=options.floor, seed=options.seed
        )
        return fitting.fitted(agent, model.model, rows, own_periods, has_totals)

    fit = fit_to(rows)
    table, verdict = fitting.judged(fit, options.delta, options.epsilon)

    notes = checks.of_labels(log)
    # A reason not to stop, whatever the evidence.
    objection = None
    if fit.cells is None:
        assumes = _STEADY
        used = [columns.arm, *columns.rewards, columns.trials or "", *columns.contexts]
        confounders, is_reversed = checks.of_other_columns(log, rows, used, table)
        notes += confounders + checks.of_constants(model.model, rows, table, has_totals)
        if is_reversed:
            objection = "another column reverses its lead"
    else:
        assumes = _WITHIN.format(len(np.unique(fit.cells.periods)), options.period)
        notes += checks.of_periods(fit.cells, table)
    if model.settings.get("require"):
        objection = "no stopping rule allows for the model's requirement"
    if log.is_mostly_missing:
        objection = "most rewards are missing"
    p_value = None
    if planned is not None:
        p_value, note = checks.of_split(table["pulls"], planned)
        notes.append(note)
        if p_value < checks.BROKEN_SPLIT:
            objection = "the split is not as planned"
    if rows.contexts:
        notes.append("Values and traffic are averages over the log's contexts.")

    sentence = str(verdict)
    if verdict.stop and objection:
        verdict = replace(verdict, stop=False)
        sentence = f"Keep going: arm {verdict.arm!r} leads, but {objection}."
    return Analysis(
        title=log.table.title,
        rows=len(log.arms),
        table=table.sort_values(["p_best", "mean"], ascending=False, kind="stable"),
        verdict=verdict,
        sentence=sentence,
        assumes=assumes,
        notes=notes,
        segments=_by_segment(log, fit, fit_to, options) if options.by else None,
        split_p_value=p_value,
    )


def _by_segment(
    log: Log, fit: Fit, fit_to: Callable[[LogRows], Fit], options: Options
) -> pandas.DataFrame:
    labels, codes = log.table.labels(options.by)
    if len(labels) > _MOST_SEGMENTS:
        raise InputError(
            f"--by allows {_MOST_SEGMENTS} segments, and {options.by!r} has {len(labels):,}."
        )
    fit = fit._replace(rows=fit.rows.only(fit.rows.counts > 0))
    keys = pandas.DataFrame({options.by: np.array(labels, object)[codes[fit.rows.sources]]})
    if matches(list(fit.rows.contexts or ()), options.by):
        return fitting.by_context(fit, keys)
    # The model knows nothing of the segments, so each is learnt apart.
    names, places = segments.grouped(keys)
    tables = [
        fitting.judged(fit_to(fit.rows.only(own)), options.delta, options.epsilon)[0]
        for own in places
    ]
    return segments.joined(names, tables)
