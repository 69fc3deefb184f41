"""The ways in which a log's rows may go together: by period, and by user."""

import re
from typing import Any

import numpy as np
import pandas

from ppl_bandits.analysis.off_policy.logged import Logged
from ppl_bandits.analysis.off_policy.scatter import Grouping
from ppl_bandits.errors import InputError

_TIMES = ("day", "date", "time", "timestamp", "datetime")
_FEWEST_DAYS, _MOST_DAYS, _STRETCHES, _DAY = 6, 40, 16, 86_400
_FIRST_UNIX_TIME = 10**9
_UNIX_TIME = re.compile(r"\d{10}(\.\d*)?")
_TIME_OF_DAY = re.compile(r"[T ,]+\d\d?:\d\d.*")
_PEOPLE = (
    "user|customer|visitor|session|account|client|member|player|patient|subscriber|device|cookie|"
    "person|anonymous|distinct"
)
# As in user, UserID, fullVisitorId and user_pseudo_id.
_UNIT = re.compile(rf".*({_PEOPLE})(([\W_]\w+[\W_]|[\W_])?(id|key|uuid))?|uid|email", re.I)
# A column with fewer values, such as the kind of device, is a feature and no id.
_FEWEST_UNITS = 20


def of(logged: Logged) -> list[Grouping]:
    """The periods come first."""
    if (unit := logged.names.unit) is not None:
        return [_periods(logged), _units(logged, unit)[0]]
    names = [name for name in logged.table.header if _UNIT.fullmatch(str(name).strip())]
    found = [_units(logged, name) for name in names if name not in logged.names[:3]]
    repeated = [
        x for x, distinct in found if distinct >= _FEWEST_UNITS and x.n_groups < logged.size
    ]
    return [_periods(logged), *repeated]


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
            return times // _DAY if times[0] > _FIRST_UNIX_TIME else times
    labels, codes = logged.texts(name)
    days = [
        int(label[:10]) // _DAY if _UNIX_TIME.fullmatch(label) else _TIME_OF_DAY.sub("", label)
        for label in labels
    ]
    return pandas.factorize(np.array(days, object))[0][codes]
