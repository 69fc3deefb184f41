"""A tree of arrays as named arrays, which are restored only into a tree of the same shapes."""

from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import Tree, is_key


def named_arrays(tree: Tree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path): jax.random.key_data(x) if is_key(x) else x
        for path, x in jax.tree.leaves_with_path(tree)
    }


def from_named_arrays(saved: dict[str, Any], like: Tree) -> tuple[Tree] | None:
    """The tree, in a tuple since it may itself be None; or None if the arrays do not fit."""

    def layout(arrays: dict[str, Any]) -> list[tuple[str, Any, Any]]:
        return [(name, x.shape, x.dtype) for name, x in arrays.items()]

    def as_leaf(array: Any, model: jax.Array) -> Any:
        if is_key(model):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(model))
        return array

    if layout(saved) != layout(named_arrays(like)):
        return None
    leaves, structure = jax.tree.flatten(like)
    return (jax.tree.unflatten(structure, map(as_leaf, saved.values(), leaves)),)
