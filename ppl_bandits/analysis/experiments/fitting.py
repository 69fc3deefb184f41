"""What a model makes of some rows of a log: the table of arms, and its own verdict."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits import families
from ppl_bandits._utils._precision import computed
from ppl_bandits.agent import floors, guardrails, population, reading, segments, summary
from ppl_bandits.agent.access import reading_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.looking import LEVEL
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.analysis.experiments import periods
from ppl_bandits.analysis.experiments.design import Design
from ppl_bandits.analysis.experiments.log_rows import KNOWN_NOISE, LogRows
from ppl_bandits.analysis.experiments.scatter import Scatter
from ppl_bandits.data.arrays import RowError

DRAWS = 10_240

type Judge = Callable[[float, float], Verdict]


class Fit(NamedTuple):
    """An agent that has learnt `rows`, with these `rewards` and `weights` in place of theirs."""

    agent: Agent
    rows: LogRows
    rewards: Any
    weights: np.ndarray


def fitted(agent: Agent, model: Any, design: Design, scatter: Scatter | None) -> Fit:
    """The more the rows `scatter`, the less each counts. A bad row's error names the log's."""
    rows = design.rows
    rewards, weights = rows.rewards, rows.weights
    if design.is_within:
        rewards, weights = _without_periods(model, rows, design.periods, design.cells)
    if scatter is not None:
        weights = weights / scatter.widening[rows.arms]
    try:
        agent.update_batch(
            np.array(agent.arms, object)[rows.arms],
            rewards,
            rows.contexts,
            counts=rows.counts,
            # No threshold is proven for an agent that was given weights.
            weights=None if (weights == 1).all() else weights,
        )
    except RowError as error:
        raise RowError(error.reason, int(rows.sources[error.row])) from error
    return Fit(agent, rows, rewards, weights)


def _without_periods(
    model: Any, rows: LogRows, own_periods: np.ndarray, cells: periods.Cells
) -> tuple[np.ndarray, np.ndarray]:
    """Rewards and weights from which a model learns each arm's mean apart from the periods'."""
    is_normal = isinstance(model, KNOWN_NOISE | families.NormalInverseGamma)
    found = periods.adjusted(cells, rows.arms.max() + 1, not is_normal and rows.rewards.min() >= 0)
    weights = rows.weights * found.worth[rows.arms]
    if is_normal:
        return rows.rewards - found.shifts[own_periods], weights
    # Another model may not allow shifted rewards, so its rows are weighted instead.
    order, sizes = np.argsort(rows.arms, kind="stable"), rows.sizes
    for own in np.split(order, np.flatnonzero(np.diff(rows.arms[order])) + 1):
        weights[own] *= periods.tilted(
            rows.rewards[own], sizes[own], found.means[rows.arms[own[0]]]
        )
    return rows.rewards, weights


def averages(arms: np.ndarray, rewards: np.ndarray, sizes: np.ndarray, n_arms: int) -> np.ndarray:
    """Each arm's, or NaN for one with no rows."""
    totals = np.bincount(arms, sizes, n_arms)
    return np.bincount(arms, sizes * rewards, n_arms) / np.where(totals, totals, np.nan)


@read_only
def _draws(
    agent: Agent, rows: LogRows, places: list[Any]
) -> tuple[Experiment, population.Averages]:
    def read(now: Experiment) -> tuple[Experiment, Any]:
        if rows.contexts is None:
            return now, {}
        now, found = reading.requests(now, rows.contexts, None, None, now.setup.arms.present, False)
        return now, found.varying

    now, requests = reading_of(agent, read)
    groups = [population.Group(requests, rows.sizes).only(own) for own in places]
    return now, population.averaged_draws(now, now.streams.read_only.generator(), groups, DRAWS)


def _table(
    now: Experiment, rows: LogRows, found: population.Averages, group: int
) -> pandas.DataFrame:
    labels = list(now.setup.arms.labels)
    pulls, wins = np.bincount(rows.arms, rows.counts, len(labels)), found.wins[group]
    margins = None if found.margins is None else found.margins[group]
    table = summary.table(labels, pulls, found.values[group], LEVEL, margins)
    shares = (wins + 1e-300) / (wins + 1e-300).sum()
    least = np.full(len(labels), now.setup.floor)
    if margins is not None:
        served = guardrails.weights_as_served(margins > 0)
        least *= served @ guardrails.eligible(margins) / len(margins)
    table["traffic"] = floors.beneath(least, shares)
    if not isinstance(rows.rewards, dict):
        table.insert(1, "average", averages(rows.arms, rows.rewards, rows.sizes, len(labels)))
    return table


def summarised(fit: Fit) -> tuple[pandas.DataFrame, Judge]:
    """The table of arms, and what gives the agent's own verdict from the same draws."""
    now, found = _draws(fit.agent, fit.rows, [slice(None)])
    judged = partial(computed, now.setup.is_float64, population.judged, now, found)
    return _table(now, fit.rows, found, 0), judged


def by_context(fit: Fit, keys: pandas.DataFrame) -> pandas.DataFrame:
    """The table for each segment, from one model that reads the segments' column."""
    names, places = segments.grouped(keys)
    now, found = _draws(fit.agent, fit.rows, places)
    tables = [_table(now, fit.rows.only(own), found, i) for i, own in enumerate(places)]
    return segments.joined(names, tables)
