"""From a column of dates or other labels to each row's period."""

import re
from datetime import datetime

import numpy as np
import pandas
from dateutil import parser

from ppl_bandits.analysis.logs.tables import Table

_TIME = re.compile(r"[T ,]+\d\d?:\d\d.*", re.I)
_DATE = re.compile(
    r"\d+([-/.]) ?\w+\1 ?\d+|[a-z]{3}.*\d\d?.* \d{4}|\d\d?\w*\.? [a-z]{3}.* \d{4}", re.I
)
_NUMERIC_DATE = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?\d\d")
_FIRST_UNIX_TIME, _DAY = 10**9, 86_400


def _as_days(labels: list[str]) -> list[str]:
    """Without the time of day, which may be in text or in Unix seconds or milliseconds."""
    numbers = pandas.to_numeric(np.array(labels, object), errors="coerce")
    if (numbers > _FIRST_UNIX_TIME).all():
        return list(map(str, numbers // (_DAY * (1000 if numbers.min() > 1e12 else 1))))
    return [_TIME.sub("", label) for label in labels]


def _spelt(label: str, day_first: bool) -> str:
    """One spelling for each date. Anything else is left as it is."""
    if _DATE.match(label):
        try:
            is_day_first = day_first and bool(_NUMERIC_DATE.match(label))
            return str(parser.parse(label, default=datetime(2000, 1, 1), dayfirst=is_day_first))
        except (ValueError, OverflowError):
            pass
    return label.casefold()


def shared_rows(periods: np.ndarray, arms: np.ndarray) -> np.ndarray:
    """Which rows lie in a period that has several arms."""
    some_arm = np.zeros(periods.max() + 1, arms.dtype)
    some_arm[periods] = arms
    return np.bincount(periods, arms != some_arm[periods])[periods] > 0


def periods_of(table: Table, name: str, arms: np.ndarray) -> np.ndarray:
    """Each row's, as a number. Times that are not shared by the arms are put into days.

    Only which rows belong together matters, so 1/2/2026 may mean either date.
    """
    labels, codes = table.filled_labels(name)
    if shared_rows(codes, arms).mean() < 0.9:
        places, days = pandas.factorize(np.array(_as_days(labels), object))
        labels, codes = list(days), places[codes]
    fields = [list(map(int, x.groups())) for label in labels if (x := _NUMERIC_DATE.match(label))]
    first, second = np.max([[0, 0], *fields], axis=0)
    orders = [day_first for day_first, month in [(True, second), (False, first)] if month <= 12]
    readings = [
        pandas.factorize(np.array([_spelt(x, day_first) for x in labels], object))[0]
        for day_first in orders or [False]
    ]
    if (differs := readings[0] != readings[-1]).any():
        label = next(x for x in labels if _NUMERIC_DATE.match(x))
        raise table.error(
            f"column {name!r} spells dates in several ways, and {label!r} could have its day "
            f"or its month first, which matters beside {labels[differs.argmax()]!r}. Use one "
            "spelling."
        )
    return readings[0][codes]
