"""Lets built-in environments that differ only in their numbers share compiled code."""

from typing import Any

import jax

TRACEABLE: set[type] = set()


def traceable[T](cls: type[T]) -> type[T]:
    """Make a class a pytree of its attributes: arrays, apart from tuples, which are static."""

    def flatten(env: T) -> tuple[tuple[dict[str, Any]], tuple[tuple[str, Any], ...]]:
        static = tuple((k, v) for k, v in vars(env).items() if isinstance(v, tuple))
        return ({k: v for k, v in vars(env).items() if not isinstance(v, tuple)},), static

    def unflatten(static: tuple[tuple[str, Any], ...], arrays: Any) -> T:
        env = object.__new__(cls)
        vars(env).update(static, **arrays[0])
        return env

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    TRACEABLE.add(cls)
    return cls
