"""A sampler's or policy's state as named arrays, restored only into a state of the same shape."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree, is_key

# Raise this when a built-in state changes its meaning but keeps its shape.
REVISION = 1


def flattened(state: Tree) -> list[dict[str, Any]]:
    return [
        {"name": jax.tree_util.keystr(path), "array": jax.random.key_data(x) if is_key(x) else x}
        for path, x in jax.tree.leaves_with_path(state)
    ]


def restored(saved: list[dict[str, Any]], like: Tree) -> tuple[Tree] | None:
    """The state, in a tuple since it may itself be None; or None if it does not fit."""
    if _layout(saved) != _layout(flattened(like)):
        return None
    likes, structure = jax.tree.flatten(like)
    leaves = [_as_leaf(entry["array"], leaf) for entry, leaf in zip(saved, likes, strict=True)]
    return (jax.tree.unflatten(structure, leaves),)


def _layout(entries: list[dict[str, Any]]) -> list[tuple[str, Any, Any]]:
    return [(x["name"], x["array"].shape, x["array"].dtype) for x in entries]


def _as_leaf(array: np.ndarray, like: jax.Array) -> np.ndarray | jax.Array:
    if is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(like))
    return array
