"""What users pass, as plain data and as JSON text. Reading it back runs no code."""

import base64
import json
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np

from ppl_bandits.data.exact import unrounded

# JSON has no keys but text, and is slow for long arrays. These keys mark the forms that stand in.
_PAIRS, _ARRAY = "\0pairs", "\0array"
_MARK = '"\\u0000'
_LONGEST_LIST = 4096
_SCALARS = (str, int, float, bool, type(None))
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def plain(value: Any, packs_arrays: bool = False) -> Any:
    """In the types that JSON has. What has no such form becomes its text."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return [x if type(x) in _SCALARS else plain(x, packs_arrays) for x in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and key[:1] != "\0" for key in value):
            return {key: plain(x, packs_arrays) for key, x in value.items()}
        return {_PAIRS: [[plain(key), plain(x, packs_arrays)] for key, x in value.items()]}
    if hasattr(value, "__array__"):
        return _of_array(value, packs_arrays)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    # A member of an enumeration becomes what it would as the level of a category.
    return value if isinstance(value, int | float) else str(value)


def _of_array(value: Any, packs_arrays: bool) -> Any:
    array = np.asanyarray(unrounded(value))
    if array.dtype.kind in "mM":
        return np.ma.array(array.astype(str), mask=np.isnat(array)).tolist()
    if array.dtype.kind not in "biuf":
        return plain(array.tolist())
    if packs_arrays and array.size > _LONGEST_LIST and not np.ma.is_masked(array):
        return {_ARRAY: [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}
    return array.tolist()


def as_text(data: Any) -> str:
    """`data` is plain."""
    return _encode(data)


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_restored) if _MARK in text else json.loads(text)


def as_key(saved: Any) -> Any:
    """A dict's key from its saved form, in which a tuple is a list and a NumPy number an array."""
    if type(saved) is list:
        return tuple(map(as_key, saved))
    return saved.item() if isinstance(saved, np.ndarray) else saved


def _restored(entry: dict[str, Any]) -> Any:
    if _PAIRS in entry:
        return {as_key(key): x for key, x in entry[_PAIRS]}
    if _ARRAY in entry:
        dtype, shape, packed = entry[_ARRAY]
        return np.frombuffer(base64.b64decode(packed), dtype).reshape(shape)
    return entry
