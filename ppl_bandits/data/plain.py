"""A short cut for the numbers, arrays and dicts of a running agent's usual calls.

It accepts only what the general reader would read the same way, and leaves all else, and every
error, to that.
"""

import math
from typing import Any

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data.frames import Columns

# Every stored type of number holds whole numbers this far exactly.
_LARGEST = 2**24
# The least that float32 holds with all its digits.
_SMALLEST = float(np.finfo(np.float32).tiny)
_FLOAT64 = np.dtype(np.float64)
_SHORT = 64
_NUMBERS = (float, int, np.integer, np.floating, np.bool_)


class _NotPlain(Exception):
    pass


def read(stored: Tree, columns: Columns, given: dict[str, Any]) -> dict[str, Tree] | None:
    """One row or request in the `stored` types, or None if it needs a closer look.

    A row, which has a reward, has float64 wherever it might otherwise lose digits.
    """
    if "arm_context" in stored and "arm_context" not in given:
        return None
    found, is_row = {}, "reward" in given
    try:
        for name, value in given.items():
            if name in stored:
                is_named = type(value) is dict and name in columns
                found[name] = (
                    _named(value, stored[name], columns[name], is_row)
                    if is_named
                    else _array(value, stored[name], is_row)
                )
            elif value is not None:
                return None
    except (_NotPlain, KeyError, OverflowError, TypeError, ValueError):
        return None
    return found


def only_entries(batch: dict[str, Any]) -> dict[str, Any] | None:
    """The entries of a batch whose columns are all lists or arrays of one, and otherwise None."""
    entries = {}
    for name, column in batch.items():
        is_sequence = type(column) is list or (type(column) is np.ndarray and column.ndim > 0)
        if column is not None and not (is_sequence and len(column) == 1):
            return None
        entries[name] = None if column is None else column[0]
    return entries


def _named(value: dict[Any, Any], stored: Tree, columns: tuple[Any, ...], is_row: bool) -> Tree:
    if isinstance(stored, dict):
        return {key: _array(value[key], stored[key], is_row) for key in columns}
    if len(stored.shape) != 1:
        raise _NotPlain
    return _array([value[key] for key in columns], stored, is_row)


def _array(value: Any, stored: Any, is_row: bool) -> Any:
    if type(stored) is dict:
        raise _NotPlain
    dtype = stored.dtype
    if type(value) is not np.ndarray and isinstance(value, _NUMBERS):
        if stored.shape or not -_LARGEST <= (number := float(value)) <= _LARGEST:
            raise _NotPlain
        converted = dtype.type(value)
        if is_row and number and dtype.kind == "f":
            if abs(number) < _SMALLEST:
                raise _NotPlain
            return converted if float(converted) == number else np.float64(number)
    else:
        if type(value) is not np.ndarray:
            # Entries with names, such as a pandas row, are matched by those.
            if type(value) is not list or (value and hasattr(value[0], "keys")):
                raise _NotPlain
            value = np.asarray(value)
        if not value.shape or value.shape != stored.shape or value.dtype.kind not in "biuf":
            raise _NotPlain
        is_short = value.ndim == 1 and len(value) <= _SHORT
        length = (
            math.hypot(*(entries := value.tolist()))
            if is_short
            else np.abs(value, dtype=float).max()
        )
        if not length <= _LARGEST:
            raise _NotPlain
        if is_row and dtype.kind == "f":
            if is_short:
                least = min(map(abs, filter(None, entries)), default=1)
            else:
                least = np.abs(value, dtype=float).min(initial=1, where=value != 0)
            if least < _SMALLEST:
                raise _NotPlain
            dtype = dtype if value.dtype == dtype else _FLOAT64
        converted = value.astype(dtype)
    if dtype.kind != "f" and np.count_nonzero(converted != value):
        raise _NotPlain
    return converted
