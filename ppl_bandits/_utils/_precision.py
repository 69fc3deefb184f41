"""The precision in which this thread computes, and the way to ask for more of it."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import jax

# None leaves it to each call of an agent to change to float64. Some larger work, such as a
# simulation, sets it to True if it will itself begin again in float64, and otherwise to False.
MAY_WIDEN: ContextVar[bool | None] = ContextVar("may_widen", default=None)


class TooCoarse(Exception):
    """Ends some work in float32, which `agent/precision.py` then does again in float64."""


def is_float64() -> bool:
    return jax.enable_x64.value


def can_widen() -> bool:
    return MAY_WIDEN.get() is not False and not is_float64()


def ask_for_float64() -> None:
    """It returns only if there is no more precision to be had, and the caller then does without."""
    if can_widen():
        raise TooCoarse


def computed[T](float64: bool, work: Callable[..., T], *given: Any) -> T:
    """`work(*given)`, with JAX's setting changed for this call and this thread alone."""
    if float64 == is_float64():
        return work(*given)
    with jax.enable_x64(float64):
        return work(*given)


def as_a_whole[T](may_widen: bool, work: Callable[..., T], *given: Any) -> T:
    """`work(*given)`, within which no agent changes to float64 by itself."""
    # In a context of its own, so that no interrupt can leave the variable set.
    context = copy_context()
    context.run(MAY_WIDEN.set, may_widen)
    return context.run(work, *given)
