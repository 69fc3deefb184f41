"""Lets environments that differ only in their numbers share compiled code."""

from typing import Any

import jax
import numpy as np


class ArrayEnvironment:
    """Makes each subclass a pytree of its attributes that are arrays."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[tuple[dict[str, Any]], dict[str, Any]]:
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray | jax.Array)}
        return (arrays,), {k: v for k, v in vars(self).items() if k not in arrays}

    @classmethod
    def tree_unflatten(cls, others: dict[str, Any], arrays: tuple[dict[str, Any]]) -> Any:
        env = object.__new__(cls)
        vars(env).update(others | arrays[0])
        return env
