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


def restored(saved: list[dict[str, Any]], like: Tree, spare: int) -> tuple[Tree] | None:
    """The state, in a tuple since it may itself be None; or None if it does not fit.

    A file may have `spare` places for arms to come, at the end of each axis of arms.
    """

    def trimmed(entry: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        array, sizes = entry["array"], zip(entry["array"].shape, model["array"].shape, strict=False)
        return entry | {"array": array[*(slice(n if m == n + spare else m) for m, n in sizes), ...]}

    def layout(entries: list[dict[str, Any]]) -> list[tuple[str, Any, Any]]:
        return [(x["name"], x["array"].shape, x["array"].dtype) for x in entries]

    def as_leaf(array: np.ndarray, model: jax.Array) -> jax.Array:
        if is_key(model):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(model))
        return array  # type: ignore[return-value]

    if len(saved) != len(expected := flattened(like)):
        return None
    if layout(saved := list(map(trimmed, saved, expected))) != layout(expected):
        return None
    leaves, structure = jax.tree.flatten(like)
    return (jax.tree.unflatten(structure, map(as_leaf, (x["array"] for x in saved), leaves)),)
