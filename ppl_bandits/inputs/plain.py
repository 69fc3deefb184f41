"""A short cut for the numbers, arrays and dicts of a running agent's usual calls.

It accepts only what the general reader would read the same way, and leaves all else, and every
error, to that. It takes a tenth of the time, which is half of a live round.
"""

from typing import Any

import numpy as np

from ppl_bandits._numerics import Tree
from ppl_bandits.inputs.frames import Columns

# Every stored type of number holds this much without overflow.
_LARGEST = 2**31 - 1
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
                found[name] = _entry(value, stored[name], columns.get(name))
            elif value is not None:
                return None
    except (_NotPlain, KeyError, OverflowError, TypeError, ValueError):
        return None
    return found


def _entry(value: Any, stored: Tree, columns: tuple[Any, ...] | None) -> Tree:
    if type(value) is not dict or not columns:
        return _array(value, stored)
    if isinstance(stored, dict):
        return {key: _array(value[key], stored[key]) for key in columns}
    if len(stored.shape) != 1:
        raise _NotPlain
    return _array([value[key] for key in columns], stored)


def _array(value: Any, stored: Any) -> Any:
    if type(stored) is dict:
        raise _NotPlain
    dtype = stored.dtype
    if isinstance(value, _NUMBERS):
        if stored.shape or not -_LARGEST <= float(value) <= _LARGEST:
            raise _NotPlain
        converted = dtype.type(value)
    else:
        # Entries with names, such as a pandas row, are matched by those.
        is_list = type(value) is list and not (value and hasattr(value[0], "keys"))
        if not (is_list or type(value) is np.ndarray):
            raise _NotPlain
        value = np.asarray(value)
        if value.shape != stored.shape or value.dtype.kind not in "biuf":
            raise _NotPlain
        size = (
            np.vdot(value, value) if value.dtype.char == "d" else np.square(value, dtype="d").sum()
        )
        if not size <= _LARGEST**2:
            raise _NotPlain
        converted = value.astype(dtype)[()]
    if dtype.kind != "f" and np.count_nonzero(converted != value):
        raise _NotPlain
    return converted
