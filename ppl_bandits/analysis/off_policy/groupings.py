"""The ways in which a log's rows may go together: by period, by user, and by slate."""

from typing import Any

import numpy as np
import pandas

from ppl_bandits.analysis.logs.dates import days_and_seconds
from ppl_bandits.analysis.logs.names import names_a_unit
from ppl_bandits.analysis.off_policy.logged import Logged
from ppl_bandits.analysis.off_policy.scatter import SLATE, Grouping
from ppl_bandits.errors import InputError

_TIMES = ("day", "date", "time", "timestamp", "datetime")
_FEWEST_DAYS, _MOST_DAYS, _STRETCHES, _DAY = 6, 40, 16, 86_400
_FIRST_UNIX_TIME = 10**9
# A column with fewer values, such as the kind of device, is a feature and no id.
_FEWEST_UNITS = 20


def of(logged: Logged) -> list[Grouping]:
    """The periods come first."""
    found = [_periods(logged), *_users(logged)]
    if logged.slates is not None:
        codes, distinct = pandas.factorize(logged.slates.slates)
        found.append(Grouping(len(distinct), codes.__getitem__, SLATE))
    return found


def _users(logged: Logged) -> list[Grouping]:
    if (unit := logged.names.unit) is not None:
        return [_units(logged, unit)[0]]
    names = [name for name in logged.table.header if names_a_unit(name)]
    found = [_units(logged, name) for name in names if name not in logged.names[:3]]
    return [x for x, distinct in found if distinct >= _FEWEST_UNITS and x.n_groups < logged.size]


def _units(logged: Logged, name: Any) -> tuple[Grouping, int]:
    """With the number of its distinct ids. A row with none is a unit of its own."""
    labels, codes = logged.texts(name)
    if "" in labels:
        codes = np.where(codes == labels.index(""), -1 - np.arange(len(codes)), codes)
    codes, distinct = pandas.factorize(codes)
    return Grouping(len(distinct), codes.__getitem__, str(name)), len(labels)


def _periods(logged: Logged) -> Grouping:
    """Its days, or if it does not show a suitable number of them, equal stretches of its rows."""
    name, size = next(filter(logged.has, _TIMES), None), logged.size
    if name is not None:
        try:
            days, distinct = pandas.factorize(_days(logged, name), use_na_sentinel=False)
        except InputError:
            # Nobody has asked for this column to be read, and the order of the rows will serve.
            distinct = ()
        if _FEWEST_DAYS <= len(distinct) <= _MOST_DAYS:
            return Grouping(len(distinct), days.__getitem__)
    return Grouping(_STRETCHES, lambda rows: np.arange(rows.start, rows.stop) * _STRETCHES // size)


def _days(logged: Logged, name: str) -> np.ndarray:
    """Something that is the same for the rows of one day."""
    if isinstance(column := logged.table.column(name), np.ndarray):
        times = column[logged.rows]
        if times.dtype.kind == "M":
            return times.astype("datetime64[D]")
        if times.dtype.kind in "iuf":
            if not _FIRST_UNIX_TIME < times[0] < np.inf:
                return times
            # They count seconds, or thousandths, millionths or billionths of them.
            in_a_second = 1000 ** int(np.log10(times[0] / _FIRST_UNIX_TIME) // 3)
            return times // (_DAY * in_a_second)
    labels, codes = logged.texts(name)
    days, _ = days_and_seconds(labels)
    return pandas.factorize(np.array(days, object))[0][codes]
