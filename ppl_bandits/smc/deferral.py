"""Marks the work of a decision, which leaves a large model's moves to the next update."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any

_is_deciding = ContextVar("is_deciding", default=False)
is_deciding = _is_deciding.get


def deciding[F: Callable[..., Any]](function: F) -> F:
    @wraps(function)
    def marked(*args: Any, **options: Any) -> Any:
        # In a copy, since an interrupt could skip a reset, and no later update would then move.
        context = copy_context()
        context.run(_is_deciding.set, True)
        return context.run(function, *args, **options)

    return marked  # type: ignore[return-value]
