"""A short cut for the numbers, arrays and dicts of a running agent's usual calls.

It accepts only what `reading` would read the same way, and leaves all else, and every error, to it.
"""

from typing import Any

import numpy as np

from ppl_bandits._numerics import Tree
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.live import Packed

# Every stored type of number holds this much without overflow.
_LARGEST = 2**31 - 1


class _NotPlain(Exception):
    pass


def read(now: Experiment, **given: Any) -> dict[str, Tree] | None:
    """One row or request in the stored types, or None if it needs a closer look."""
    if not (isinstance(now.held, Packed) and now.size):
        return None
    stored, found = now.stored, {}
    if "arm_context" in stored and "arm_context" not in given:
        return None
    try:
        for name, value in given.items():
            if name in stored:
                found[name] = _entry(value, stored[name], now.columns.get(name, ()))
            elif value is not None:
                return None
    except (_NotPlain, KeyError, TypeError, ValueError):
        return None
    return found


def _entry(value: Any, stored: Tree, columns: tuple[Any, ...]) -> Tree:
    if type(value) is not dict or not columns:
        return _array(value, stored)
    if isinstance(stored, dict):
        return {key: _array(value[key], stored[key]) for key in columns}
    if len(stored.shape) != 1:
        raise _NotPlain
    return _array([value[key] for key in columns], stored)


def _array(value: Any, stored: Any) -> np.ndarray:
    if isinstance(stored, dict) or not isinstance(
        value, np.ndarray | np.generic | list | float | int
    ):
        raise _NotPlain
    # Entries with names, such as a pandas row, are matched by those.
    if isinstance(value, list) and value and hasattr(value[0], "keys"):
        raise _NotPlain
    array = np.asarray(value)
    if array.shape != stored.shape or array.dtype.kind not in "biuf":
        raise _NotPlain
    if not abs(abs(array).max().item() if array.ndim else array.item()) <= _LARGEST:
        raise _NotPlain
    converted = array.astype(stored.dtype)
    if stored.dtype.kind != "f" and np.count_nonzero(converted != array):
        raise _NotPlain
    return converted
