"""Marks the work of a decision, which leaves a large model's moves to the next update."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

_is_deciding = ContextVar("is_deciding", default=False)
is_deciding = _is_deciding.get


def deciding[F: Callable[..., Any]](function: F) -> F:
    @wraps(function)
    def marked(*args: Any, **options: Any) -> Any:
        token = _is_deciding.set(True)
        try:
            return function(*args, **options)
        finally:
            _is_deciding.reset(token)

    return marked  # type: ignore[return-value]
