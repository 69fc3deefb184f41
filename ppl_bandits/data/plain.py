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
_SHORT = 64
_NUMBERS = (float, int, np.integer, np.floating, np.bool_)


class _NotPlain(Exception):
    pass


def read(stored: Tree, columns: Columns, given: dict[str, Any]) -> dict[str, Tree] | None:
    """One row or request in the `stored` types, or None if it needs a closer look."""
    if "arm_context" in stored and "arm_context" not in given:
        return None
    found = {}
    try:
        for name, value in given.items():
            if name in stored:
                is_named = type(value) is dict and name in columns
                found[name] = (
                    _named(value, stored[name], columns[name])
                    if is_named
                    else _array(value, stored[name])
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


def _named(value: dict[Any, Any], stored: Tree, columns: tuple[Any, ...]) -> Tree:
    if isinstance(stored, dict):
        return {key: _array(value[key], stored[key]) for key in columns}
    if len(stored.shape) != 1:
        raise _NotPlain
    return _array([value[key] for key in columns], stored)


def _array(value: Any, stored: Any) -> Any:
    if type(stored) is dict:
        raise _NotPlain
    dtype = stored.dtype
    if type(value) is not np.ndarray and isinstance(value, _NUMBERS):
        if stored.shape or not (_SMALLEST <= abs(float(value)) <= _LARGEST or value == 0):
            raise _NotPlain
        converted = dtype.type(value)
    else:
        if type(value) is not np.ndarray:
            # Entries with names, such as a pandas row, are matched by those.
            if type(value) is not list or (value and hasattr(value[0], "keys")):
                raise _NotPlain
            value = np.asarray(value)
        if not value.shape or value.shape != stored.shape or value.dtype.kind not in "biuf":
            raise _NotPlain
        if value.ndim == 1 and len(value) <= _SHORT:
            entries = value.tolist()
            most, least = math.hypot(*entries), min(map(abs, filter(None, entries)), default=1)
        else:
            sizes = np.abs(value, dtype=float)
            most, least = sizes.max(), sizes.min(initial=1, where=sizes > 0)
        if not (most <= _LARGEST and least >= _SMALLEST):
            raise _NotPlain
        converted = value.astype(dtype)
    if dtype.kind != "f" and np.count_nonzero(converted != value):
        raise _NotPlain
    return converted
