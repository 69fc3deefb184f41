"""Small JAX tools shared by every layer."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

type Tree = Any

# JAX reads an array that is aligned like this where it lies, and copies any other.
_ALIGNMENT = 64


def select[T](condition: jax.Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def any_lane(condition: jax.Array) -> jax.Array:
    """`condition`, or under `vmap` whether it holds in any lane."""
    return condition


@any_lane.def_vmap
def _any_lane_rule(size: int, batched: list[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(condition.any()), False


def when[T](condition: jax.Array, change: Callable[[T], T], state: T) -> T:
    """Apply `change` if `condition` holds.

    Under `vmap` a plain `cond` always runs both branches. This one is skipped unless some lane
    needs it.
    """
    return jax.lax.cond(
        any_lane(condition), lambda: select(condition, change(state), state), lambda: state
    )


def each(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """`jax.tree.map` for nested dicts, at a fraction of its cost."""
    if type(tree) is dict:
        return {key: each(function, branch) for key, branch in tree.items()}
    return function(tree)


def firm_types(tree: Tree) -> Tree:
    """Drop weak types, which would make the same state compile twice."""
    return jax.tree.map(
        lambda leaf: leaf.astype(leaf.dtype) if not is_key(leaf) and leaf.weak_type else leaf,
        jax.tree.map(jnp.asarray, tree),
    )


def all_finite(tree: Tree) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def bytes_of(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_host(leaf: jax.Array) -> Any:
    """As a NumPy array, unless it is a random key, which has no such form."""
    return leaf if is_key(leaf) else np.asarray(leaf)


def aligned(shape: tuple[int, ...], dtype: Any, make: Callable[..., Any] = np.empty) -> np.ndarray:
    """A new array that a compiled function can take with no copy."""
    raw = make(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(
        shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % _ALIGNMENT
    )


def padded(column: Any, size: int, mode: Any = "constant") -> np.ndarray:
    """With `size` entries on its first axis, the new ones 0 or as `numpy.pad` makes them."""
    return np.pad(column, [(0, size - len(column))] + [(0, 0)] * (column.ndim - 1), mode)


def spacing(value: jax.Array) -> jax.Array:
    """An upper bound on the gap between `value` and the next floating-point number."""
    return jnp.finfo(value.dtype).eps * abs(value)


class RunningSum(NamedTuple):
    """A compensated (Kahan) sum of trees. A plain float32 sum drifts after 10^5 terms."""

    value: Tree
    lost: Tree

    @classmethod
    def like(cls, term: Tree) -> "RunningSum":
        return cls(zeros_like(term), zeros_like(term))

    def add(self, term: Tree) -> "RunningSum":
        term = jax.tree.map(jnp.add, term, self.lost)
        value = jax.tree.map(jnp.add, self.value, term)
        lost = jax.tree.map(
            lambda t, new, old: jnp.where(jnp.isfinite(new), t - (new - old), 0),
            term,
            value,
            self.value,
        )
        return RunningSum(value, lost)
