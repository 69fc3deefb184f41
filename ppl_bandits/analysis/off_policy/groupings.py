"""The ways in which a log's rows may go together: by period, and by user."""

import re
from typing import Any

import numpy as np
import pandas

from ppl_bandits.analysis.logs.dates import periods_of
from ppl_bandits.analysis.off_policy.logged import Logged
from ppl_bandits.analysis.off_policy.scatter import Grouping
from ppl_bandits.errors import InputError

_TIMES = ("day", "date", "time", "timestamp", "datetime")
_FEWEST_DAYS, _MOST_DAYS, _STRETCHES, _DAY = 6, 30, 12, 86_400
_PEOPLE = "user|customer|visitor|session|account|client|member|player|patient|subscriber|device"
_UNIT = re.compile(rf"(.*[\W_])?(({_PEOPLE}|cookie|person)[\W_]?(id|key|uuid)?|uid|email)", re.I)
# A column with fewer values, such as the kind of device, is a feature and no id.
_FEWEST_UNITS = 20


def of(logged: Logged) -> list[Grouping]:
    """The periods come first."""
    if (unit := logged.names.unit) is not None:
        return [_periods(logged), _units(logged, unit)[0]]
    names = [name for name in logged.table.header if _UNIT.fullmatch(str(name).strip())]
    found = [_units(logged, name) for name in names if name not in logged.names[:3]]
    repeated = [x for x, distinct in found if distinct >= _FEWEST_UNITS and x.count < logged.size]
    return [_periods(logged), *repeated]


def _units(logged: Logged, name: Any) -> tuple[Grouping, int]:
    """With the number of its distinct ids. A row with none is a unit of its own."""
    labels, codes = logged.texts(name)
    if "" in labels:
        codes = np.where(codes == labels.index(""), -1 - np.arange(len(codes)), codes)
    codes, distinct = pandas.factorize(codes)
    return Grouping(len(distinct), codes.__getitem__, str(name)), len(labels)


def _periods(logged: Logged) -> Grouping:
    """Its days, which are joined if they are many, or else equal stretches of its rows."""
    days, size = _days(logged), logged.size
    if days is None or (count := int(days.max()) + 1) < _FEWEST_DAYS:
        return Grouping(_STRETCHES, lambda x: np.arange(x.start, x.stop) * _STRETCHES // size)
    periods = count if count <= _MOST_DAYS else _STRETCHES
    return Grouping(periods, lambda rows: days[rows] * periods // count)


def _days(logged: Logged) -> np.ndarray | None:
    """Each row's, numbered in order of appearance, if a column shows them."""
    table = logged.table
    if (name := next(filter(logged.has, _TIMES), None)) is None:
        return None
    try:
        if name == "time" and table.is_of_an_agent:
            days = logged.filled_column(name) // _DAY
        else:
            days = periods_of(table, name, table.labels(logged.names.arm)[1])[logged.rows]
    except InputError:
        # Nobody has asked for this column to be read, and the order of the rows will serve.
        return None
    return pandas.factorize(days)[0]
