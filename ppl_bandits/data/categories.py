"""Columns of text, and the integer codes that a model gets for them."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits.data.arrays import as_arrays
from ppl_bandits.data.exact import LEAST_INEXACT, as_value, as_values, unrounded
from ppl_bandits.data.spelling import ROUNDED_ID, first_rounded, label_key
from ppl_bandits.errors import InputError, InputTypeError

MAX_LEVELS = 1_000_000
# A family gets a feature for each level, and keeps their dense covariance.
MAX_INDICATORS = 1000


class Codes(np.ndarray):
    """A view of a column that holds codes already, as an agent's own rows do."""


class Category(NamedTuple):
    """`codes` has the levels so far, and `room` is the most that it may have.

    The code `room` is the last level, which stands for every other value and for missing ones.
    """

    codes: dict[str, int]
    room: int
    learns: bool

    @property
    def other(self) -> str:
        """A name for the last level."""
        name = "(other)"
        while name in self.codes:
            name = f"({name})"
        return name


type Categories = Mapping[str, Category]


def as_level(column: str, value: Any) -> str | None:
    """A value's text, or None if it is missing. So 17, 17.0 and "17" are one level."""
    if isinstance(value, str):
        return str(value) or None
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, float | np.floating) and value.is_integer():
        if abs(int(value)) >= LEAST_INEXACT:
            raise InputError(f"The level {value} of {column!r} {ROUNDED_ID}.")
        return str(int(value))
    if isinstance(value, Decimal) and isinstance(whole := as_value(value), int):
        return str(whole)
    # pandas' NA refuses to be true or false.
    if (
        value is None
        or type(value).__name__ == "NAType"
        or (np.ndim(value) == 0 and value != value)
    ):
        return None
    raise InputError(f"A level of {column!r} must be text or a whole number, not {value!r:.80}.")


def read(given: Any) -> Categories:
    """From the argument `categories`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputTypeError(
            "categories must be a dict from a column's name to its levels, or the room for them, "
            f"as in {{'country': ['de', 'fr'], 'site': 500}}, not {given!r:.200}."
        )
    return {name: _category(name, levels) for name, levels in given.items()}


def _category(name: str, given: Any) -> Category:
    if isinstance(given, str | set) or not np.iterable(given):
        found = Category({}, _options.whole_number(f"The room for {name!r}", given), True)
    else:
        levels = [as_level(name, value) for value in as_values(given)]
        if not levels or None in levels or len(set(levels)) < len(levels):
            raise InputError(
                f"The levels of {name!r} must be distinct, and none missing: {levels!r:.200}."
            )
        found = Category(
            {str(level): code for code, level in enumerate(levels)}, len(levels), False
        )
    if found.room > MAX_LEVELS:
        raise InputError(f"{name!r} may have at most {MAX_LEVELS:,} levels, not {found.room:,}.")
    return found


def sizes(categories: Categories) -> tuple[tuple[str, int], ...]:
    """The number of each column's levels, with the last."""
    return tuple((name, category.room + 1) for name, category in categories.items())


def as_levels(column: str, values: Any) -> Any:
    """Values of any shape as nested lists of text."""
    if isinstance(values, str):
        return str(values) or None
    # A list keeps its integers as they are.
    values = values if isinstance(values, list) else unrounded(values)
    array = np.ma.filled(np.ma.asarray(values, object), np.nan)
    levels = [as_level(column, value) for value in array.flat]
    return np.array(levels, object).reshape(array.shape).tolist()


def _encoded(column: str, category: Category, values: Any) -> tuple[Category, Any, list[str]]:
    """The category with any new levels, the codes, and the levels that found no room."""
    if isinstance(values, Codes):
        return category, np.asarray(values), []
    if type(values) is str and values in category.codes:
        return category, category.codes[values], []
    levels = np.array(as_levels(column, values), object)
    meant = _meant(column, category, dict.fromkeys(levels.flat))
    new = [x for x in dict.fromkeys(meant.values()) if x not in category.codes]
    free = category.room - len(category.codes)
    if new and free:
        codes = {level: len(category.codes) + i for i, level in enumerate(new[:free])}
        category = category._replace(codes=category.codes | codes)
    own = {given: category.codes.get(level, category.room) for given, level in meant.items()}
    found = np.array([own.get(level, category.room) for level in levels.flat], np.int32)
    return category, found.reshape(levels.shape), new[free:] if category.learns else []


def _meant(column: str, category: Category, given: Collection[str | None]) -> dict[str, str]:
    """The level of each text: itself, or an earlier spelling of it, as "17" is of "17.0"."""
    meant = {text: text for text in given if text is not None}
    if unknown := [text for text in meant if text not in category.codes]:
        if rounded := first_rounded(unknown):
            raise InputError(f"The level {rounded} of {column!r} {ROUNDED_ID}.")
        known, new = _by_key(tuple(category.codes)), dict[str, str]()
        for text in unknown:
            key = label_key(text)
            meant[text] = known.get(key) or new.setdefault(key, text)
    return meant


@lru_cache(8)
def _by_key(levels: tuple[str, ...]) -> dict[str, str]:
    return {label_key(level): level for level in reversed(levels)}


def with_codes(
    categories: Categories, given: dict[str, Any], as_indicators: bool
) -> tuple[Categories, dict[str, Any], dict[str, str]]:
    """The categories with any new levels, the data with codes, and a level left out of each."""
    if any(isinstance(value, Codes) for value in given.values()):
        return categories, given, {}
    after, data = dict(categories), dict(given)
    left_out: dict[str, str] = {}
    for column in categories:
        holders = [
            name
            for name in ("context", "arm_context")
            if isinstance(data.get(name), Mapping) and column in data[name]
        ]
        if not holders:
            raise InputError(
                f"categories names the column {column!r}, but neither context nor arm_context has "
                "it. Give them as dicts or frames with that column."
            )
        for name in holders:
            after[column], codes, lost = _encoded(column, after[column], data[name][column])
            data[name] = {**data[name], column: codes}
            left_out |= {column: lost[0]} if lost else {}
    if as_indicators:
        data["context"] = _with_indicators(categories, as_arrays("context", data["context"]))
    return after, data, left_out


def _with_indicators(categories: Categories, context: Mapping[str, np.ndarray]) -> np.ndarray:
    """Columns side by side, with a feature of 0 or 1 for each level in place of a code."""
    parts = [
        x[..., None] == np.arange(categories[name].room + 1) if name in categories else x[..., None]
        for name, x in context.items()
    ]
    if len({part.shape[:-1] for part in parts}) > 1:
        raise InputError("Each column of the context must have one value for each row.")
    return np.concatenate(parts, axis=-1)


def as_codes(categories: Categories, data: Any) -> Any:
    """Stored rows or a stored request, marked so that they are not encoded again."""
    if not isinstance(data, dict):
        return np.asarray(data).view(Codes) if categories else data
    return {k: np.asarray(x).view(Codes) if k in categories else x for k, x in data.items()}


def known_codes(categories: Categories, context: Any) -> dict[str, Any] | None:
    """One context with codes, if it is a dict that has a known level of every category."""
    try:
        codes = {name: x.codes[context[name]] for name, x in categories.items()}
    except (KeyError, IndexError, TypeError, ValueError):
        return None
    return context | codes if type(context) is dict else None
