"""`ppl-bandits evaluate`."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas

from ppl_bandits import families
from ppl_bandits._utils import _options, _progress
from ppl_bandits._utils import _output as output
from ppl_bandits._utils._view import View, cells, digits_for
from ppl_bandits.agent.access import experiment_of
from ppl_bandits.cli import log_model
from ppl_bandits.errors import InputError, SamplerWarning
from ppl_bandits.evaluation import predictions, result
from ppl_bandits.evaluation.estimators import Robust
from ppl_bandits.evaluation.evaluate import judged
from ppl_bandits.evaluation.logged import AgentRows, Logged
from ppl_bandits.evaluation.result import Evaluation
from ppl_bandits.model import sites

_KEY = (
    "Each model learnt the first {:,} rows, and was then frozen and judged on the other {:,}. The "
    "estimate is its doubly robust mean reward under Thompson sampling. Behind the first is the "
    "interval of its paired difference from the model at the top."
)


class Options(NamedTuple):
    sampler: str | None
    train: float
    level: float
    seed: int


def _evaluated(
    logged: Logged, choice: str, learnt: int, options: Options
) -> tuple[Evaluation, Robust]:
    model = log_model.read(choice)
    function = getattr(model.model, "model", model.model)
    levels = logged.text_levels() if "context" in sites.signature(function).parameters else {}
    agent = model.agent(model.labels(logged.labels), levels, options.sampler, seed=options.seed)
    now, parts = experiment_of(agent), [logged.part(np.s_[:learnt]), logged.part(np.s_[learnt:])]
    early, late = (AgentRows.of(part, now) for part in parts)
    if isinstance(model.model, families.LinearGaussian):
        early, late = _with_intercept(early), _with_intercept(late)
    now = predictions.taught(now, parts[0], early, np.arange(learnt))
    predicted = predictions.of_agent(
        now, parts[1], late, now.streams.for_reading(options.seed).generator()
    )
    return judged(parts[1], predicted, options.level, [])


def _with_intercept(rows: AgentRows) -> AgentRows:
    ones, own = np.ones(len(rows.arms)), rows.contexts
    return rows._replace(
        contexts=own | {"(intercept)": ones}
        if isinstance(own, dict)
        else np.column_stack([own, ones])
    )


def _behind(own: Robust, first: Robust, level: float) -> tuple[float, float]:
    """The interval of one estimate less another. Each brings its own allowance for unseen rows."""
    if own is first or not own.effective_rows:
        return np.nan, np.nan
    below, above = own._replace(added_variance=own.added_variance + first.added_variance).margins(
        level, first.influence
    )
    lower, higher = first._replace(added_variance=0).margins(level, first.influence)
    gap = own.estimate - first.estimate
    return gap - below - higher, gap + above + lower


def run(
    logged: Logged, choices: list[str], options: Options, as_json: bool, html: Path | None
) -> None:
    level, size = _options.share("--level", options.level), len(logged.rows)
    if not 0 <= options.train < 1 or size - (learnt := int(options.train * size)) < 2:
        raise InputError(
            f"--train must be a share from 0 to 1 that leaves rows to judge, not {options.train}."
        )
    found, notes = {}, list(logged.notes)
    with _progress.showing("Evaluating"):
        for choice in _progress.each_of(list(dict.fromkeys(choices))):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SamplerWarning)
                try:
                    found[choice] = _evaluated(logged, choice, learnt, options)
                except InputError as error:
                    raise InputError(f"With {choice}: {error}") from error
            doubts = dict.fromkeys([*found[choice][0].findings, *(str(x.message) for x in caught)])
            notes += [f"{choice}: {doubt}" for doubt in doubts]

    order = sorted(found, key=lambda choice: -np.nan_to_num(found[choice][0].estimate, nan=-np.inf))
    best, first = found[order[0]]
    table = pandas.DataFrame(
        [
            (
                own.estimate,
                own.lower,
                own.upper,
                *_behind(robust, first, level),
                own.effective_rows,
                own.status,
            )
            for own, robust in map(found.__getitem__, order)
        ],
        pandas.Index(order, name="model"),
        ["estimate", "lower", "upper", "behind_lower", "behind_upper", "effective_rows", "status"],
    )
    words = (
        f"{order[0]} ranks first"
        + _about_the_rest(table)
        + f". {best.verdict.replace('The policy', 'It').replace('the policy', 'it')}"
    )
    plot = partial(result.plot, table, best.logged, level)
    view = View(
        f"{logged.table.title}: {size:,} rows",
        _as_text(table),
        _KEY.format(learnt, size - learnt),
        plot,
    )
    if as_json:
        heading = {"rows": size, "learnt": learnt, "logged": best.logged, "verdict": words}
        print(json.dumps(heading | {"findings": notes, "models": output.records(table)}, indent=2))
    else:
        output.show_view(view, best.status, words, notes)
    if html is not None:
        view.to_html(html, best.status, words, notes)
        print(f"Wrote {html}", file=sys.stderr)


def _about_the_rest(table: pandas.DataFrame) -> str:
    if close := table.index[1:][~(table["behind_upper"].iloc[1:] < 0)].tolist():
        return f", but is not clearly ahead of {', '.join(close)}"
    return ", and is clearly ahead of the rest" if len(table) > 1 else ""


def _as_text(table: pandas.DataFrame) -> pandas.DataFrame:
    number = digits_for(table["upper"] - table["lower"])
    more = {
        "behind the first": cells(
            f"{number} to {number}", -table["behind_upper"], -table["behind_lower"]
        ),
        "effective rows": cells("{:,.0f}", table["effective_rows"]),
        "beside the log": table["status"],
    }
    return result.as_cells(table).assign(**more)
