"""From a column of dates, times or other labels to each row's period."""

import re
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas
from dateutil import parser

from ppl_bandits.analysis.logs.names import words_of
from ppl_bandits.errors import InputError

_TIME = re.compile(r"(?:^|[T ,]+)(\d\d?):(\d\d)(?::(\d\d))?[.,\d]* ?(?:([ap])\.?m)?.*", re.I)
_DATE = re.compile(
    r"\d+([-/.]) ?\w+\1 ?\d+|[a-z]{3}.*\d\d?.* \d{4}|\d\d?\w*\.? [a-z]{3}.* \d{4}", re.I
)
_NUMERIC_DATE = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?\d\d")
_COMPACT = re.compile(
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)[T _-]?(\d\d)?(\d\d)?(\d\d)?[.\d]*Z?"
)
# Seconds since 1970, or thousandths, millionths or billionths of them.
_UNIX = re.compile(r"([1-3]\d{9})(?:\d{3}){0,3}(?:\.\d*)?")
_EXPONENT = re.compile(r"(\d)\.(\d+)e\+?(\d\d)", re.I)
_DAY, _MOST_UNSHARED_PERIODS = 86_400, 100

_NAMES_A_PERIOD = re.compile(
    r"(?:(?:test|experiment) )?(?:date|day|week|month|hour|period|batch|datum|tag|woche|jour|fecha)"
    r"(?: (?:id|no|number|index))?"
)
_NAMES_A_TIME = re.compile(r"date|time|\b(?:day|ts|dt|at|created|when)\b")
# An arm can affect such a time, and comparing within it would then hide part of the arm's effect.
_NAMES_A_LATER_EVENT = re.compile(
    r"\b(?:last|latest|end|ended|exit)\b|updat|modif|conver|purchas|churn|cancel|clos|finish|complet"
)


class Times(NamedTuple):
    """Each has an entry for every row, which grows with time as far as the labels show it.

    `instants` order the rows within a period. They are None if the column shows no such order.
    """

    periods: np.ndarray
    days: np.ndarray
    instants: np.ndarray | None


def shared_rows(periods: np.ndarray, arms: np.ndarray) -> np.ndarray:
    """Which rows lie in a period that has several arms."""
    some_arm = np.zeros(periods.max() + 1, arms.dtype)
    some_arm[periods] = arms
    return np.bincount(periods, arms != some_arm[periods])[periods] > 0


def tells_the_time(name: object, first_labels: list[str]) -> bool:
    """Whether a column, by its name and its first distinct labels, says when arms were served."""
    words, labels = words_of(name), [label for label in first_labels if label]
    if not labels or _NAMES_A_LATER_EVENT.search(words):
        return False
    if _NAMES_A_PERIOD.fullmatch(words):
        return True
    if words in ("time", "timestamp"):
        # It could as well be a duration, unless the log is in its order.
        numbers = pandas.Series(pandas.to_numeric(np.array(labels, object), errors="coerce"))
        if numbers.is_monotonic_increasing or all(map(_TIME.fullmatch, labels)):
            return True
    # Ids and version numbers can look like times, so all but the plainest dates need the name too.
    is_named = bool(_NAMES_A_TIME.search(words))
    days = days_and_seconds(labels)[0] if is_named else [_TIME.sub("", x) for x in labels]
    return all(
        _as_date(day, False) and (is_named or re.search(r"\b(19|20)\d\d\b|/", day))
        for day in set(days)
    )


def times_of(name: object, labels: list[str], codes: np.ndarray, arms: np.ndarray) -> Times:
    """From a column's distinct labels, and each row's place among them.

    Times that the arms share are periods as they stand, and the others are put into days.
    """
    texts, seconds = days_and_seconds(labels)
    places, distinct = pandas.factorize(np.array(texts, object))
    days = _in_order(name, list(distinct))[places]
    shared = shared_rows(codes, arms).mean()
    if seconds.any():
        instants = np.unique(days * _DAY + seconds, return_inverse=True)[1][codes]
        if shared >= 0.9:
            return Times(instants, days[codes], None)
        return Times(days[codes], days[codes], instants)
    is_counter = shared < 0.5 and len(distinct) > _MOST_UNSHARED_PERIODS
    if is_counter and all(re.fullmatch(r"[\d.]+(e[-+]?\d+)?", x) for x in distinct if x):
        # A counter, or a clock in an unknown unit, shows the order of the rows and no more.
        return Times(np.zeros_like(codes), np.zeros_like(codes), days[codes])
    return Times(days[codes], days[codes], None)


def days_and_seconds(labels: list[str]) -> tuple[list[str], np.ndarray]:
    """Each label without its time of day, and that time."""
    filled = [_in_full(label) for label in labels if label]
    if all(map(_COMPACT.fullmatch, filled)):
        parts = map(_of_compact, filled)
    elif all(map(_UNIX.fullmatch, filled)):
        parts = map(_of_unix, filled)
    else:
        parts = map(_of_text, filter(None, labels))
    days, seconds = zip(*(next(parts) if label else ("", 0) for label in labels), strict=True)
    return list(days), np.array(seconds, np.int64)


def _in_full(label: str) -> str:
    """The digits of a large number that a program wrote as in 1.767312e+18."""
    if not (found := _EXPONENT.fullmatch(label)):
        return label
    length = int(found[3]) + 1
    return (found[1] + found[2]).ljust(length, "0")[:length]


def _seconds(hours: str | None, minutes: str | None, seconds: str | None) -> int:
    return 3600 * int(hours or 0) + 60 * int(minutes or 0) + int(seconds or 0)


def _of_compact(label: str) -> tuple[str, int]:
    year, month, day, *time = _COMPACT.fullmatch(label).groups()  # type: ignore[union-attr]
    return f"{year}-{month}-{day}", _seconds(*time)


def _of_unix(label: str) -> tuple[str, int]:
    day, seconds = divmod(int(label[:10]), _DAY)
    return str(np.datetime64(day, "D")), seconds


def _of_text(label: str) -> tuple[str, int]:
    if not (found := _TIME.search(label)):
        return label, 0
    seconds = _seconds(found[1], found[2], found[3])
    if half := found[4]:
        seconds = seconds % (_DAY // 2) + (_DAY // 2 if half in "pP" else 0)
    return label[: found.start()], seconds


def _as_date(label: str, day_first: bool) -> str | None:
    """One spelling for each date, or None for anything else."""
    if not _DATE.match(label):
        return None
    try:
        is_day_first = day_first and bool(_NUMERIC_DATE.match(label))
        return str(parser.parse(label, default=datetime(2000, 1, 1), dayfirst=is_day_first))
    except (ValueError, OverflowError):
        return None


def _in_order(name: object, labels: list[str]) -> np.ndarray:
    """A number for each label, which is the same for the spellings of one date."""
    fields = [list(map(int, x.groups())) for label in labels if (x := _NUMERIC_DATE.match(label))]
    first, second = np.max([[0, 0], *fields], axis=0)
    orders = [day_first for day_first, month in [(True, second), (False, first)] if month <= 12]
    readings = [
        pandas.factorize(np.array([_as_date(x, day_first) or x.casefold() for x in labels], object))
        for day_first in (orders if fields and orders else [False])
    ]
    # 1/2/2026 may mean either date, unless that changes which rows belong together.
    places, spelt = readings[-1]
    if (differs := readings[0][0] != places).any():
        label = next(x for x in labels if _NUMERIC_DATE.match(x))
        raise InputError(
            f"column {name!r} spells dates in several ways, and {label!r} could have its day "
            f"or its month first, which matters beside {labels[differs.argmax()]!r}. Use one "
            "spelling."
        )
    if not all(re.search(r"\d", text) for text in spelt if text):
        return places
    # Padded with zeros, "week 9" comes before "week 10", and 9.5 before 10.25.
    padded = [re.sub(r"(?<![.\d])\d+", lambda x: x[0].zfill(20), text) for text in spelt]
    return np.argsort(np.argsort(np.array(padded, object), kind="stable"))[places]
