"""How some rows of a log came about, and so how their arms may be compared."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits import families
from ppl_bandits.analysis.experiments import periods, scatter, splits
from ppl_bandits.analysis.experiments.groups import crossed, one_of_each, sum_around
from ppl_bandits.analysis.experiments.layout import Layout, alike_across_arms, keep_their_arms
from ppl_bandits.analysis.experiments.log_rows import KNOWN_NOISE, LogRows
from ppl_bandits.analysis.experiments.scatter import Clusters, Scatter
from ppl_bandits.analysis.logs.dates import shared_rows

# The arms may differ from one value of a context to the next, if it has no more values than this.
_MOST_LEVELS = 20


class Given(NamedTuple):
    """What holds for all of a log's rows. `period` and `unit` are the options of those names."""

    model: Any
    n_arms: int
    layout: Layout
    has_totals: bool
    has_contexts: bool
    period: str | None
    unit: str | None


class Units(NamedTuple):
    """Each row's user, or whatever else the column holds, and how they scatter."""

    column: Any
    groups: np.ndarray
    scatter: Scatter


class Design(NamedTuple):
    """The arrays have an entry for each of the `rows`.

    Attributes
    ----------
    rows
        With `--unit`, their weights make each unit count alike.
    units
        Those of `--unit`, or else of the column of ids that scatters most, if there is one.
    assignments
        How many times an arm was chosen for each row. A unit's rows add up to one.
    period, periods
        The column of times, and its periods. With no such column, `period` is None and all rows
        lie in one period.
    cells
        The rows summed up by arm, and by period if the arms are compared within those.
    by_column
        The periods of each column of times.
    is_within
        Whether arms are compared within the periods.
    hinted, clear
        The scatter that the intervals allow for, and the scatter that the verdict does.
    """

    rows: LogRows
    units: Units | None
    assignments: np.ndarray
    period: Any
    periods: np.ndarray
    cells: periods.Cells
    by_column: dict[Any, np.ndarray]
    is_within: bool
    hinted: Scatter | None
    clear: Scatter | None


def design_of(rows: LogRows, given: Given) -> Design:
    layout = given.layout
    if given.unit:
        rows = rows._replace(weights=_by_unit(rows, layout.ids[given.unit][rows.sources]))
    measure = partial(
        scatter.measured, rows, kinds=_kinds(rows), noise=_noise(given), n_arms=given.n_arms
    )
    candidates = [
        Units(name, own := ids[rows.sources], measure(Clusters(f"the values of {name!r}", own)))
        for name, ids in layout.ids.items()
    ]
    units = max(candidates, key=lambda x: x.scatter.effects.mean(), default=None)
    assignments = rows.counts / (1 if units is None else sum_around(units.groups, rows.counts))

    by_column = {name: _cut(rows, given, name, None, assignments) for name in layout.times}
    period = next(iter(by_column), None)
    own = by_column.get(period, np.zeros_like(rows.arms))
    if by_column and units and keep_their_arms(units.groups, rows.arms):
        own = _cut(rows, given, period, units.groups, assignments)
    # A context may explain the periods' levels, and taking them out as well would count it twice.
    is_within = bool(given.period) or (
        len(rows.outcomes) == 1
        and not given.has_contexts
        and not splits.is_steady(own, rows.arms, assignments)
        and periods.are_linked(rows.arms, own)
    )
    cells = _cells(rows, own if is_within else np.zeros_like(own), given)

    larger = list(map(measure, _larger_clusters(rows, given, by_column, units)))

    def shown(counts: Callable[[Scatter], bool]) -> Scatter | None:
        found = [units.scatter] if units and (given.unit or counts(units.scatter)) else []
        if beyond := [x for x in larger if counts(x)]:
            found.append(scatter.widest(beyond))
        return reduce(Scatter.times, found) if found else None

    hinted, clear = shown(lambda x: x.is_hinted), shown(lambda x: x.is_clear)
    return Design(rows, units, assignments, period, own, cells, by_column, is_within, hinted, clear)


def _by_unit(rows: LogRows, units: np.ndarray) -> np.ndarray:
    """Weights that sum to the same in each unit, and in each arm to what its outcomes are worth.

    That worth is for independent outcomes (Kish's effective size). The scatter then lessens it.
    """
    weights = 1 / sum_around(units, rows.counts)
    sizes, scales = rows.counts * weights, []
    for rewards in rows.outcomes:
        means = sum_around(rows.arms, sizes * rewards) / sum_around(rows.arms, sizes)
        squares = sizes * ((rewards - means) ** 2).clip(1e-100)
        scales.append(sum_around(rows.arms, squares) / sum_around(rows.arms, squares * weights))
    return weights * np.min(scales, axis=0)


def _context_groups(rows: LogRows) -> list[np.ndarray]:
    return [pandas.factorize(x, use_na_sentinel=False)[0] for x in (rows.contexts or {}).values()]


def _kinds(rows: LogRows) -> np.ndarray:
    return crossed(rows.arms, *(x for x in _context_groups(rows) if x.max() < _MOST_LEVELS))


def _noise(given: Given) -> scatter.Noise | None:
    if given.has_totals and isinstance(given.model, families.Poisson):
        return lambda arms, means: means.clip(0)
    if given.has_totals and isinstance(given.model, KNOWN_NOISE):
        variances = np.broadcast_to(given.model.constants["noise_sd"], given.n_arms) ** 2
        return lambda arms, means: variances[arms]
    return None


def _cells(rows: LogRows, own_periods: np.ndarray, given: Given) -> periods.Cells:
    """With the variances that the model assumes, where the rows may not show them."""
    cells = periods.Cells.of(rows.arms, own_periods, rows.outcomes[0], rows.sizes)
    if isinstance(given.model, families.Poisson):
        variances = np.maximum(cells.variances, cells.means)
        return cells._replace(variances=variances, reach=max(cells.reach, 1))
    if noise := _noise(given):
        return cells._replace(variances=noise(cells.arms, cells.means), reach=0.0)
    return cells


def _cut(
    rows: LogRows, given: Given, column: Any, units: np.ndarray | None, assignments: np.ndarray
) -> np.ndarray:
    """The periods of a column of times, cut where the split changes.

    If there are `units`, each got its arm when it first came. It is comparable with those that came
    with it, so all its rows go into the period of its first.
    """
    times = given.layout.times
    own = times[column].periods[rows.sources]
    # The time of day may stand in a column of its own.
    clocks = [x.instants for x in (times[column], *times.values()) if x.instants is not None]
    instants = clocks[0][rows.sources] if clocks else np.zeros_like(own)
    if given.has_totals and not shared_rows(instants, rows.arms).any():
        instants = np.zeros_like(own)  # They say when each total was taken, not what it spans.
    if units is not None:
        order = np.lexsort((instants, own))
        firsts = order[np.unique(units[order], return_index=True)[1]]
        firsts = one_of_each(units[firsts], firsts)[units]
        own, instants = own[firsts], instants[firsts]
    return splits.cut(own, instants, rows.arms, assignments)


def _larger_clusters(
    rows: LogRows, given: Given, by_column: dict[Any, np.ndarray], units: Units | None
) -> list[Clusters]:
    """The days and the periods of each column of times, and the rows of totals."""
    found, parts = [], None if units is None else units.groups
    # Where the arms took turns, a period's level cannot be told from its arm's luck.
    levels = {name: x for name, x in by_column.items() if periods.are_linked(rows.arms, x)}
    for name, own in by_column.items():
        days = crossed(given.layout.times[name].days[rows.sources])
        for groups in [days] if days.max() == own.max() else [days, own]:
            if groups.any():
                words = f"the periods of {name!r}"
                found.append(Clusters(words, groups, levels.get(name), parts, are_periods=True))
    if given.has_totals and units is None:
        keys = [codes[rows.sources] for codes in given.layout.others.values()] + _context_groups(
            rows
        )
        blocks = next(iter(levels.values()), np.zeros_like(rows.arms))
        blocks = alike_across_arms(blocks, keys, rows.arms)
        found.append(Clusters("the rows of totals", rows.sources, blocks if blocks.any() else None))
    return found
