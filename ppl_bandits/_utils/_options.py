"""Checks on the numbers that users pass as options."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from ppl_bandits.errors import InputError


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def ability(part: Any, name: str, *protocol: str) -> Any:
    """A sampler's or policy's optional attribute, or None.

    It stands in for the methods in `protocol`, so it does not pass to a subclass that changes them.
    """
    for cls in type(part).__mro__:
        if name in vars(cls):
            return getattr(part, name)
        if vars(cls).keys() & protocol:
            break
    return None


def finite(name: str, value: Any) -> np.ndarray:
    try:
        array = np.ma.filled(np.ma.asarray(value, float), np.nan)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numeric, not {value!r}.") from None
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, not {value!r}.")
    return array


def positive(name: str, value: Any) -> np.ndarray:
    array = finite(name, value)
    if not (array > 0).all():
        raise InputError(f"{name} must be above 0, not {value!r}.")
    return array


def share(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must be between 0 and 1, such as 0.95, not {value!r}.")
    return float(value)
