"""`ppl-bandits analyze`."""

import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits._utils import _output as output
from ppl_bandits._utils._view import View, cells, digits_for
from ppl_bandits.agent import segments, summary
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.methods.looking import LEVEL
from ppl_bandits.cli import dates, doubts, findings, log_model
from ppl_bandits.cli.findings import Fit
from ppl_bandits.cli.log_rows import Log, LogRows, Source, rows_of
from ppl_bandits.data.arrays import RowError
from ppl_bandits.errors import InputError, SamplerWarning
from ppl_bandits.evaluation import periods
from ppl_bandits.logs.tables import matches

_MOST_SEGMENTS = 100
_KEY = (
    "Value is the posterior mean, with a 95% interval, and average is the log's own. Expected loss "
    "is what the arm gives up against the best, on average. Next traffic is Thompson sampling's. "
    "The verdict allows for looking again and again, so it asks for more than a high chance. "
)
_STEADY = (
    "This assumes that the arms' split or the base rate was steady throughout. If both changed, as "
    "in a ramped test or a bandit's log, pass --period."
)
_WITHIN = (
    "Arms are compared within the {:,} periods of {!r}, in each of which the split is taken as "
    "steady."
)
_SEGMENTS_KEY = (
    "Among many segments, some arm will lead one by chance, so treat a narrow lead with care."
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
    """`objection` is a reason not to stop, whatever the evidence."""

    table: pandas.DataFrame
    verdict: Verdict
    objection: str | None
    assumes: str
    notes: list[str]
    segments: pandas.DataFrame | None
    split: float | None


def run(source: Source, choice: str, options: Options, as_json: bool, html: Path | None) -> None:
    model, others = log_model.read(choice), [x for x in (options.period, options.by) if x]
    if options.period and len(source.columns.rewards) > 1:
        raise InputError("--period compares mean rewards, so it goes with one --reward.")
    log = source.read(model.settings.get("categories") or (), others)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SamplerWarning)
        try:
            found = _analysed(source, log, model, options)
        except RowError as error:
            raise InputError(
                f"{log.table.title}, {log.table.place(error.row)}: {error.reason}"
            ) from error
    notes = [*dict.fromkeys(str(warning.message) for warning in caught), *found.notes]
    _deliver(log, found._replace(notes=[*notes, *log.table.notes]), as_json, html)


def _analysed(source: Source, log: Log, model: log_model.LogModel, options: Options) -> Analysis:
    labels, columns = model.labels(log.labels), source.columns
    rows = rows_of(log, columns, model.model, labels)
    if not rows.counts.any():
        raise InputError(f"{log.table.title} has no trials.")
    planned = options.split and doubts.planned_shares(options.split, labels)
    own_periods = dates.periods_of(log.table, options.period, log.arms) if options.period else None

    def fit_to(rows: LogRows) -> Fit:
        agent = model.agent(
            labels, log.levels, options.sampler, floor=options.floor, seed=options.seed
        )
        return findings.fitted(agent, model.model, rows, own_periods, bool(columns.trials))

    table, verdict = findings.judged(fit := fit_to(rows), options.delta, options.epsilon)
    notes, objection, p_value = doubts.of_labels(log), None, None
    if fit.cells is None:
        used = [columns.arm, *columns.rewards, columns.trials or "", *columns.contexts]
        confounders, is_reversed = doubts.of_other_columns(log, rows, used, table)
        notes += confounders + doubts.of_constants(model.model, rows, table, bool(columns.trials))
        assumes, objection = _STEADY, "another column reverses its lead" if is_reversed else None
    else:
        notes += _about_periods(fit.cells, table)
        assumes = _WITHIN.format(len(np.unique(fit.cells.periods)), options.period)
    if model.settings.get("require"):
        objection = "no stopping rule allows for the model's requirement"
    if options.split:
        p_value, words = doubts.of_split(table["pulls"], np.asarray(planned))
        notes.append(words)
        objection = "the split is not as planned" if p_value < doubts.BROKEN_SPLIT else objection
    if rows.contexts:
        notes.append("Values and traffic are averages over the log's contexts.")
    parts = _by_segment(log, fit, fit_to, options) if options.by else None
    return Analysis(table, verdict, objection, assumes, notes, parts, p_value)


def _about_periods(own: periods.Cells, table: pandas.DataFrame) -> list[str]:
    leader = int(table["mean"].argmax())
    found, first = periods.contrasts(own, leader, len(table)), table.index.tolist()[leader]
    rivals = [arm for arm in np.argsort(-table["mean"].to_numpy()) if arm != leader]
    notes = [
        f"{first!r} is ahead of {table.index.tolist()[arm]!r} in "
        f"{int(found.periods_ahead[arm]):,} of the "
        f"{int(found.periods[arm]):,} periods that they share."
        + " The plain averages say the opposite, because the split changed."
        * bool(table["average"].iloc[arm] > table["average"].iloc[leader] and found.total[arm] > 0)
        for arm in rivals[:1]
        if found.periods[arm]
    ]
    if apart := [table.index.tolist()[arm] for arm in rivals if not found.periods[arm]]:
        notes.append(
            f"{first!r} shares no period with {apart!r:.200}, so it cannot be shown to beat them. "
            "Use longer periods, or leave those arms out of the log."
        )
    if len(np.unique(own.periods)) == 1:
        notes.append("All rows lie in one period, so --period corrects nothing.")
    return notes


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
        return findings.by_context(fit, keys)
    # The model knows nothing of the segments, so each is learnt apart.
    names, places = segments.grouped(keys)
    tables = [
        findings.judged(fit_to(fit.rows.only(own)), options.delta, options.epsilon)[0]
        for own in places
    ]
    return segments.joined(names, tables)


def _deliver(log: Log, found: Analysis, as_json: bool, html: Path | None) -> None:
    table, verdict = (
        found.table.sort_values(["p_best", "mean"], ascending=False, kind="stable"),
        found.verdict,
    )
    sentence = str(verdict)
    if verdict.stop and found.objection:
        verdict = replace(verdict, stop=False)
        sentence = f"Keep going: arm {verdict.arm!r} leads, but {found.objection}."
    status, words = "stop" if verdict.stop else "continue", sentence.partition(": ")[2]
    observations = int(table["pulls"].sum())
    title = f"{log.table.title}: {len(log.arms):,} rows, {observations:,} observations"
    view = View(title, _as_text(table), _KEY + found.assumes, partial(summary.plot, table, LEVEL))
    more = []
    if (parts := found.segments) is not None:
        plot = partial(segments.plot, parts, LEVEL)
        more = [View(f"By {parts.index.names[0]}", _as_text(parts), _SEGMENTS_KEY, plot)]
    if as_json:
        result: dict[str, Any] = {
            "rows": len(log.arms),
            "observations": observations,
            "verdict": sentence,
        }
        result["best_arm"] = {k: None if v == np.inf else v for k, v in asdict(verdict).items()}
        result |= {"assumes": found.assumes, "findings": found.notes, "arms": output.records(table)}
        result |= (
            {}
            if parts is None
            else {"segments": output.records(parts.rename_axis(["segment", "arm"]))}
        )
        result |= {} if found.split is None else {"split_p_value": found.split}
        print(json.dumps(result, indent=2))
    else:
        output.show_view(view, status, words, found.notes, more)
    if html is not None:
        view.to_html(html, status, words, found.notes, more)
        print(f"Wrote {html}", file=sys.stderr)


def _as_text(table: pandas.DataFrame) -> pandas.DataFrame:
    number = digits_for(table["upper"] - table["lower"])
    shown = {
        "pulls": cells("{:,}", table["pulls"]),
        "average": cells(number, table["average"]) if "average" in table else None,
        "value": cells(number, table["mean"]),
        "interval": cells(f"{number} to {number}", table["lower"], table["upper"]),
        "qualifies": cells("{:.1%}", table["p_qualifies"]) if "p_qualifies" in table else None,
        "chance best": cells("{:.1%}", table["p_best"]),
        "expected loss": cells(number, table["expected_loss"]),
        "next traffic": cells("{:.1%}", table["traffic"]),
    }
    found = pandas.DataFrame({name: text for name, text in shown.items() if text is not None})
    return found.rename_axis([f"{x} (segment)" if x in found else x for x in found.index.names])
