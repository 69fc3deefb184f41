"""What a model makes of some rows of a log: the table of arms, and the verdict."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits import families
from ppl_bandits._utils._precision import computed
from ppl_bandits.agent import best_arm, population, reading, segments, summary
from ppl_bandits.agent.access import reading_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.looking import LEVEL
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.analysis.experiments import periods
from ppl_bandits.analysis.experiments.log_rows import LogRows
from ppl_bandits.data.arrays import RowError
from ppl_bandits.policies import choosing
from ppl_bandits.stopping import thresholds

DRAWS = 10_240
_KNOWN_NOISE = families.Gaussian | families.LinearGaussian | families.LinearArms


class Fit(NamedTuple):
    """An agent that has learnt `rows`, which `cells` sum up by arm and period if there are any."""

    agent: Agent
    rows: LogRows
    cells: periods.Cells | None


def fitted(
    agent: Agent, model: Any, rows: LogRows, own_periods: np.ndarray | None, totals: bool
) -> Fit:
    """`own_periods` has an entry for each row of the log. A bad row's error names the log's."""
    rewards, weights, cells = rows.rewards, None, None
    if own_periods is not None:
        cells = periods.Cells.of(rows.arms, own_periods[rows.sources], rewards, rows.counts)
        rewards, weights = _without_periods(model, rows, own_periods[rows.sources], cells)
        if isinstance(model, families.Poisson):
            cells = cells._replace(
                variances=np.maximum(cells.variances, cells.means), reach=max(cells.reach, 1)
            )
        elif totals and isinstance(model, _KNOWN_NOISE):
            noise = np.broadcast_to(model.constants["noise_sd"].max(), cells.means.shape)
            cells = cells._replace(variances=noise**2, reach=0.0)
    try:
        labels = np.array(agent.arms, object)[rows.arms]
        agent.update_batch(labels, rewards, rows.contexts, counts=rows.counts, weights=weights)
    except RowError as error:
        raise RowError(error.reason, int(rows.sources[error.row])) from error
    return Fit(agent, rows, cells)


def _without_periods(
    model: Any, rows: LogRows, own_periods: np.ndarray, cells: periods.Cells
) -> tuple[np.ndarray, np.ndarray]:
    """Rewards and weights from which a model learns each arm's mean apart from the periods'."""
    is_normal = isinstance(model, _KNOWN_NOISE | families.NormalInverseGamma)
    found = periods.adjusted(cells, rows.arms.max() + 1, not is_normal and rows.rewards.min() >= 0)
    weights = found.worth[rows.arms]
    if is_normal:
        return rows.rewards - found.shifts[own_periods.clip(max=len(found.shifts) - 1)], weights
    # Another model may not allow shifted rewards, so its rows are weighted instead.
    order = np.flatnonzero(rows.counts)[np.argsort(rows.arms[rows.counts > 0], kind="stable")]
    for own in np.split(order, np.flatnonzero(np.diff(rows.arms[order])) + 1):
        weights[own] *= periods.tilted(
            rows.rewards[own], rows.counts[own], found.means[rows.arms[own[0]]]
        )
    return rows.rewards, weights


@read_only
def _averages(
    agent: Agent, rows: LogRows, places: list[Any]
) -> tuple[Experiment, population.Averages]:
    def read(now: Experiment) -> tuple[Experiment, Any]:
        if rows.contexts is None:
            return now, {}
        now, found = reading.requests(now, rows.contexts, None, None, now.setup.arms.present, False)
        return now, found.varying

    now, requests = reading_of(agent, read)
    groups = [population.Group(requests, rows.counts).only(own) for own in places]
    return now, population.averaged_draws(now, now.streams.read_only.generator(), groups, DRAWS)


def _table(
    now: Experiment, rows: LogRows, found: population.Averages, group: int
) -> pandas.DataFrame:
    labels = list(now.setup.arms.labels)
    pulls, wins = np.bincount(rows.arms, rows.counts, len(labels)), found.wins[group]
    qualified = None if now.setup.require is None else found.qualifying[group] > 0.5
    table = summary.table(labels, pulls, found.values[group], LEVEL, qualified)
    shares = (wins + 1e-300) / (wins + 1e-300).sum()
    table["traffic"] = choosing.with_floor(shares, now.setup.floor, len(labels))
    if not isinstance(rows.rewards, dict):
        sums = np.bincount(rows.arms, rows.counts * rows.rewards, len(labels))
        table.insert(1, "average", sums / np.where(pulls, pulls, np.nan))
    return table


def judged(fit: Fit, delta: float, epsilon: float) -> tuple[pandas.DataFrame, Verdict]:
    now, found = _averages(fit.agent, fit.rows, [slice(None)])
    table, (values,) = _table(now, fit.rows, found, 0), found.values
    if fit.cells is not None:
        return table, verdict_within_periods(fit.cells, table, delta, epsilon)
    judge = partial(
        best_arm.judge,
        now.running,
        now.setup.arms,
        lambda size: values[:: len(values) // size][:size],
        lambda size: (found.z[:size], values[:size]),
        delta=delta,
        epsilon=epsilon,
        threshold="auto",
        rule="chernoff",
        norm_bound=None,
    )
    return table, computed(now.setup.is_float64, judge)


def verdict_within_periods(
    cells: periods.Cells, table: pandas.DataFrame, delta: float, epsilon: float
) -> Verdict:
    leader, epsilon = int(table["mean"].argmax()), thresholds.check_epsilon(epsilon)
    evidence = periods.evidence(periods.contrasts(cells, leader, len(table)), cells.reach, epsilon)
    least = float(np.delete(evidence, leader).min(initial=np.inf))
    needed = float(thresholds.choose("approximate", delta, len(table), None).at(cells.sizes.sum()))
    return Verdict(
        table.index.tolist()[leader], least > needed, least, needed, "approximate", delta, epsilon
    )


def by_context(fit: Fit, keys: pandas.DataFrame) -> pandas.DataFrame:
    """The table for each segment, from one model that reads the segments' column."""
    names, places = segments.grouped(keys)
    now, found = _averages(fit.agent, fit.rows, places)
    tables = [_table(now, fit.rows.only(own), found, i) for i, own in enumerate(places)]
    return segments.joined(names, tables)
