"""The precision in which this thread computes, and the way to ask for more of it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

# Whether the work in hand would be done again in float64. It is None outside an agent's work.
MAY_WIDEN: ContextVar[bool | None] = ContextVar("may_widen", default=None)


class TooCoarse(Exception):
    """Ends some work in float32, which `agent/precision.py` then does again in float64."""


def is_float64() -> bool:
    return jax.enable_x64.value


def ask_for_float64() -> None:
    """It returns only if there is no more precision to be had, and the caller then does without."""
    if MAY_WIDEN.get():
        raise TooCoarse


def computed[T](in_float64: bool, may_widen: bool, work: Callable[..., T], given: Any = ()) -> T:
    """`work(*given)` in some precision. JAX's setting changes for this call and thread."""
    token = MAY_WIDEN.set(may_widen)
    try:
        if in_float64 == jax.enable_x64.value:
            return work(*given)
        with jax.enable_x64(in_float64):
            return work(*given)
    finally:
        MAY_WIDEN.reset(token)
