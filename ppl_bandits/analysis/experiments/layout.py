"""What a log's other columns say about its rows: when they came, and from whom."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits.analysis.experiments.groups import crossed, sum_around
from ppl_bandits.analysis.experiments.log_rows import Columns, Log
from ppl_bandits.analysis.logs import dates, totals
from ppl_bandits.analysis.logs.dates import Times, shared_rows
from ppl_bandits.analysis.logs.names import names_a_unit, words_of
from ppl_bandits.analysis.logs.tables import matches
from ppl_bandits.errors import InputError

_MOST_COLUMNS, _FIRST_ROWS = 30, 200
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?")
# A column with fewer values describes the arms, and one with fewer repeats may agree by chance.
_LEAST_UNITS_AN_ARM, _LEAST_REPEATS = 5, 30


class Layout(NamedTuple):
    """Columns by name, each as groups of the log's rows.

    Attributes
    ----------
    times
        Those that say when. The first gives the periods, and is `--period` if that was passed.
    ids
        Those whose values repeat, and may be users. With `--unit` there is only that one.
    others
        The rest, without those that the model reads.
    latest
        If the rows look like running totals, those that hold the last of them. Otherwise None.
    """

    times: dict[Any, Times]
    ids: dict[Any, np.ndarray]
    others: dict[Any, np.ndarray]
    latest: np.ndarray | None


def layout_of(log: Log, columns: Columns, period: str | None, unit: str | None) -> Layout:
    table, times, ids, others = log.table, {}, {}, {}
    if period:
        labels, codes = table.filled_labels(period)
        try:
            times[period] = dates.times_of(period, labels, codes, log.arms)
        except InputError as error:
            raise table.error(str(error)) from None
    if unit:
        ids[unit] = table.filled_labels(unit)[1]

    used = [columns.arm, *columns.rewards, *filter(None, [columns.trials, period, unit])]
    names = [x for x in table.header if len(matches(table.header, x)) == 1 and not matches(used, x)]
    # Columns whose names promise a time or a user are read however many come before them.
    names = names[:_MOST_COLUMNS] + [x for x in names[_MOST_COLUMNS:] if _is_promising(x)]
    top = table.without(np.arange(table.size) >= _FIRST_ROWS, "")
    for name in names:
        try:
            first_labels = top.labels(name)[0]
            is_time = dates.tells_the_time(name, first_labels)
            is_measure = not is_time and any(map(_FRACTION.fullmatch, first_labels))
            if is_measure and len(first_labels) > _FIRST_ROWS / 2:
                continue  # It groups nothing, and would be slow to read as labels.
            labels, codes = table.labels(name)
            is_empty = np.array([not label for label in labels])[codes]
            # A cell that is often empty tends to be filled by the outcome, as a date of sale is.
            if len(labels) == 1 or is_empty.mean() > 0.5:
                continue
            if is_time and is_empty.mean() < 0.05:
                times[name] = dates.times_of(name, labels, codes, log.arms)
                continue
        except (InputError, TypeError):
            continue  # It has nested or faulty cells, which matter only in a column that is used.
        if matches(columns.contexts, name):
            continue
        # Rows with no id are not known to go together.
        units = np.where(is_empty, len(labels) + is_empty.cumsum(), codes)
        if not unit and not is_measure and _holds_ids(name, units, log.arms):
            ids[name] = units
        elif not is_empty.any():
            others[name] = codes
    latest = _latest(log, columns, times, ids | others)
    return Layout(times if latest is None else {}, ids, others, latest)


def _is_promising(name: Any) -> bool:
    return names_a_unit(name) or bool(re.search(r"date|time|day|week", words_of(name)))


def _holds_ids(name: Any, units: np.ndarray, arms: np.ndarray) -> bool:
    sizes = np.bincount(units)
    if sizes.max() == 1 or np.count_nonzero(sizes) < _LEAST_UNITS_AN_ARM * (arms.max() + 1):
        return False
    if names_a_unit(name):
        return True
    return int(sizes[sizes > 1].sum()) >= _LEAST_REPEATS and keep_their_arms(units, arms)


def keep_their_arms(units: np.ndarray, arms: np.ndarray) -> bool:
    """Whether two rows of a unit have one arm more like always than like by chance."""
    others, alike = sum_around(units) - 1, sum_around(crossed(units, arms)) - 1
    if not others.any():
        return True
    by_chance = np.sum((np.bincount(arms) / len(arms)) ** 2)
    return bool(np.mean(alike[others > 0] / others[others > 0]) > (1 + by_chance) / 2)


def alike_across_arms(
    blocks: np.ndarray, columns: list[np.ndarray], arms: np.ndarray
) -> np.ndarray:
    """The blocks, divided by each of the columns that leaves most rows with another arm's."""
    for codes in columns:
        finer = crossed(blocks, codes)
        if shared_rows(finer, arms).mean() >= 0.75 * shared_rows(blocks, arms).mean():
            blocks = finer
    return blocks


def _latest(
    log: Log, columns: Columns, times: dict[Any, Times], keys: dict[Any, np.ndarray]
) -> np.ndarray | None:
    """A total may run for each arm, or for each arm in each segment."""
    if not columns.trials:
        return None
    keys = keys | {name: pandas.factorize(log.columns[name])[0] for name in columns.contexts}
    whole = np.zeros_like(log.arms)
    orders = [x.periods if x.instants is None else x.instants for x in times.values()]
    if not orders:
        # The rows may be in order of time, but those of different countries are no series.
        words = [
            x for name, x in keys.items() if not re.search(r"\d", log.table.labels(name)[0][0])
        ]
        whole, orders = alike_across_arms(whole, words, log.arms), [np.arange(len(log.arms))]
    rewards, trials = log.columns[columns.rewards[0]], log.columns[columns.trials]
    for key in [whole, alike_across_arms(whole, list(keys.values()), log.arms), *keys.values()]:
        series = crossed(log.arms, whole, key)
        if 2 * (series.max() + 1) > len(series):
            continue  # Most are single rows, and the others can rise by chance.
        for order in orders:
            if crossed(series, order).max() + 1 < len(series):
                continue  # A series has one row at a time.
            if (found := totals.last_of_running(series, order, rewards, trials)) is not None:
                return found
    return None
