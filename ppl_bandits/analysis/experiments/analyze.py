"""From an experiment's log to the table of its arms, a verdict, and notes on both."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas

from ppl_bandits.agent import segments
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.analysis.experiments import fitting, splits, verdicts
from ppl_bandits.analysis.experiments.checks import findings_of
from ppl_bandits.analysis.experiments.checks.study import Finding, Study
from ppl_bandits.analysis.experiments.design import Design, Given, design_of
from ppl_bandits.analysis.experiments.fitting import Fit, Judge
from ppl_bandits.analysis.experiments.layout import layout_of
from ppl_bandits.analysis.experiments.log_rows import Columns, Log, LogRows, Source, rows_of
from ppl_bandits.analysis.experiments.scatter import Scatter
from ppl_bandits.analysis.log_model import LogModel
from ppl_bandits.analysis.logs.tables import matches
from ppl_bandits.data.arrays import RowError
from ppl_bandits.errors import InputError, SamplerWarning

_MOST_SEGMENTS, _MOST_NOTES_ON_SEGMENTS = 100, 3


class Options(NamedTuple):
    sampler: str | None
    floor: float
    delta: float
    epsilon: float
    seed: int
    period: str | None = None
    by: str | None = None
    split: list[str] | None = None
    unit: str | None = None


class Analysis(NamedTuple):
    """What a log shows.

    Attributes
    ----------
    title, rows
        The log's name, and its number of rows.
    table
        The arms, in order of their chances of being best.
    verdict, sentence
        Whether to stop, and that in words. If a check objects, it is never to stop, and unproven.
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
    others = [name for name in (options.period, options.by, options.unit) if name]
    log = source.read(model.settings.get("categories") or (), others)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SamplerWarning)
        try:
            found = _Analyst(log, source.columns, model, options).analysis()
        except RowError as error:
            raise InputError(
                f"{log.table.title}, {log.table.place(error.row)}: {error.reason}"
            ) from error
    warned = dict.fromkeys(str(warning.message) for warning in caught)
    return found._replace(notes=[*warned, *found.notes, *log.table.notes])


class _Analyst:
    """Studies a log, or some of its rows, under one model and one set of options."""

    def __init__(self, log: Log, columns: Columns, model: LogModel, options: Options) -> None:
        self.log, self.model, self.options = log, model, options
        self.labels = model.labels(log.labels)
        self.rows = rows_of(log, columns, model.model, self.labels)
        if not len(self.rows.arms):
            raise InputError(f"{log.table.title} has no trials.")
        self.planned = splits.planned_shares(options.split, self.labels) if options.split else None
        layout = layout_of(log, columns, options.period, options.unit)
        if layout.latest is not None:
            self.rows = self.rows.only(layout.latest[self.rows.sources])
        period = options.period if layout.times else None
        self.given = Given(
            model=model.model,
            n_arms=len(self.labels),
            layout=layout,
            has_totals=bool(columns.trials),
            has_contexts=bool(columns.contexts),
            period=period,
            unit=options.unit,
        )

    def analysis(self) -> Analysis:
        study, judge = self._study(self.rows)
        findings, verdict = findings_of(study), self._verdict(study, judge)
        sentence = str(verdict)
        objection = next(filter(None, (x.objection for x in findings)), None)
        if objection and not verdict.objection:
            verdict = replace(verdict, stop=False, guarantee="unproven", objection=objection)
            sentence = f"Keep going: arm {verdict.arm!r} leads, but {objection}."
        notes, by_segment = [finding.text for finding in findings], None
        if self.rows.contexts:
            notes.append("Values and traffic are averages over the log's contexts.")
        if self.options.by:
            by_segment, more = self._by_segment(study, findings)
            notes += more[:_MOST_NOTES_ON_SEGMENTS]
        return Analysis(
            title=self.log.table.title,
            rows=len(self.log.arms),
            table=study.table.sort_values(
                ["p_best", "expected_loss"], ascending=[False, True], kind="stable"
            ),
            verdict=verdict,
            sentence=sentence,
            assumes=_assumptions(study),
            notes=notes,
            segments=by_segment,
            split_p_value=None if study.split is None else study.split.p_value,
        )

    def _fit(self, design: Design, scatter: Scatter | None) -> Fit:
        sampler, floor, seed = self.options.sampler, self.options.floor, self.options.seed
        agent = self.model.agent(self.labels, self.log.levels, sampler, floor=floor, seed=seed)
        return fitting.fitted(agent, self.model.model, design, scatter)

    def _study(self, rows: LogRows) -> tuple[Study, Judge]:
        design = design_of(rows, self.given)
        fit = self._fit(design, design.hinted)
        table, judge = fitting.summarised(fit)
        split = None
        if self.planned is not None:
            compared = design.periods if design.is_within else np.zeros_like(rows.arms)
            split = splits.tested(self.planned, compared, rows.arms, design.assignments)
        return Study(self.given, design, fit, table, split, self.log.is_mostly_missing), judge

    def _verdict(self, study: Study, judge: Judge) -> Verdict:
        design, delta, epsilon = study.design, self.options.delta, self.options.epsilon
        if verdicts.goes_by_means(self.model.model, design):
            return verdicts.of_means(design.cells, study.table, design.clear, delta, epsilon)
        if design.hinted is not None and design.clear is None:
            _, judge = fitting.summarised(self._fit(design, None))
        return verdicts.of_model(judge(delta, epsilon), design, study.fit, study.table)

    def _by_segment(
        self, whole: Study, findings: list[Finding]
    ) -> tuple[pandas.DataFrame, list[str]]:
        """The table, and the objections that hold in a segment and not in the whole log."""
        by = self.options.by
        labels, codes = self.log.table.labels(by)
        if len(labels) > _MOST_SEGMENTS:
            raise InputError(
                f"--by allows {_MOST_SEGMENTS} segments, and {by!r} has {len(labels):,}."
            )
        keys = pandas.DataFrame({by: np.array(labels, object)[codes[self.rows.sources]]})
        if matches(list(self.rows.contexts or ()), by):
            return fitting.by_context(whole.fit, keys), []
        # The model knows nothing of the segments, so each is learnt apart.
        names, places = segments.grouped(keys)
        known, tables, notes = {finding.objection for finding in findings} | {None}, [], []
        for name, own in zip(names[by], places, strict=True):
            study, _ = self._study(self.rows.only(own))
            tables.append(study.table)
            news = [x.text for x in findings_of(study) if x.objection not in known]
            notes += [f"Where {by!r} is {name!r}: {text}" for text in news]
        return segments.joined(names, tables), notes


def _assumptions(study: Study) -> str:
    design, unit = study.design, study.given.unit
    if unit:
        units = f"Each value of {unit!r} counts once, and is taken as independent of the others."
    else:
        units = "Rows are taken as independent, as far as the log does not show otherwise."
    if not design.is_within:
        return (
            f"{units} This assumes that the arms' split or the base rate was steady throughout. If "
            "both changed, as in a ramped test or a bandit's log, pass --period."
        )
    reason = "" if study.given.period else f"The split changes with {design.period!r}. "
    return (
        f"{units} {reason}Arms are compared within {design.periods.max() + 1:,} periods of "
        f"{design.period!r}, in each of which the split is taken as steady."
    )
