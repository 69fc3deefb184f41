"""Columns of pandas, Polars and Arrow as Python values, so that no id is rounded to a float."""

import re
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

# From here on, one float stands for several whole numbers.
LEAST_INEXACT = 2**53
_WHOLE_TYPES = re.compile("int|categor", re.I)


def as_value(entry: Any) -> Any:
    """A NumPy or Arrow scalar as Python's own, and a whole `Decimal` as an integer."""
    if hasattr(entry, "as_py"):
        entry = entry.as_py()
    elif hasattr(entry, "tolist"):
        entry = entry.tolist()
    if isinstance(entry, Decimal) and entry.is_finite() and entry == int(entry):
        return int(entry)
    return entry


def as_values(column: Any) -> list[Any]:
    if hasattr(column, "to_pylist"):
        entries = column.to_pylist()
    else:
        entries = column.tolist() if hasattr(column, "tolist") else list(column)
    return entries if set(map(type, entries)) <= {str, int} else list(map(as_value, entries))


def may_be_rounded(array: np.ndarray) -> bool:
    """Whether it has floats so large that whole numbers would have lost digits in them."""
    return array.dtype == np.float64 and bool((abs(array) >= LEAST_INEXACT).any())


def unrounded(column: Any) -> Any:
    """The column as objects if an array of it would round its integers, and otherwise itself.

    pandas, Polars and Arrow all give floats for integers among which one is missing.
    """
    if isinstance(column, list | tuple):
        is_large = any(isinstance(x, Integral) and abs(int(x)) >= LEAST_INEXACT for x in column)
        return np.array(column, object) if is_large else column
    dtype = getattr(column, "dtype", getattr(column, "type", None))
    if isinstance(dtype, np.dtype) or not _WHOLE_TYPES.search(str(dtype)):
        return column
    # NumPy has no type for Polars' widest integers.
    if not str(dtype).endswith("Int128") and not may_be_rounded(np.asarray(column)):
        return column
    return column.astype(object) if hasattr(column, "isna") else np.array(as_values(column), object)
