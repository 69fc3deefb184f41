"""Small JAX tools shared by every layer."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

type Tree = Any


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


def on_demand[T](condition: jax.Array, change: Callable[..., T], state: T, *inputs: Tree) -> T:
    """`change(state, *inputs)` if `condition` holds, for work that is rare and costly.

    Under `vmap` the lanes that need it take turns, and the others pay nothing. `change` must close
    over no arrays.
    """

    @jax.custom_batching.custom_vmap
    def apply(condition: jax.Array, state: T, inputs: Tree) -> T:
        # Unlike a cond, a loop leaves a large state where it is when it has nothing to do.
        def once(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            return jnp.array(False), change(carry[1], *inputs)

        return jax.lax.while_loop(lambda carry: carry[0], once, (condition, state))[1]

    @apply.def_vmap
    def in_turn(size: int, mapped: Tree, conditions: Tree, states: T, inputs: Tree) -> Tree:
        def with_lanes(x: jax.Array, has_lanes: bool) -> jax.Array:
            return x if has_lanes else jnp.broadcast_to(x, (size, *x.shape))

        def each_in_need(states: T, conditions: jax.Array, inputs: Tree) -> T:
            def step(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
                waiting, states = carry
                lane = waiting.argmax()
                own = jax.tree.map(lambda x, lanes: x[lane] if lanes else x, inputs, mapped[2])
                changed = change(jax.tree.map(itemgetter(lane), states), *own)
                states = jax.tree.map(lambda x, new: x.at[lane].set(new), states, changed)
                return waiting.at[lane].set(False), states

            return jax.lax.while_loop(lambda carry: carry[0].any(), step, (conditions, states))[1]

        conditions, states = jax.tree.map(with_lanes, (conditions, states), tuple(mapped[:2]))
        changed = on_demand(conditions.any(), each_in_need, states, conditions, inputs)
        return changed, jax.tree.map(lambda _: True, changed)

    return apply(condition, state, inputs)


def each(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """`jax.tree.map` for nested dicts, at a fraction of its cost."""
    if type(tree) is dict:
        return {key: each(function, branch) for key, branch in tree.items()}
    return function(tree)


def firm_types(tree: Tree) -> Tree:
    """Drop weak types, which would make the same state compile twice."""
    return jax.tree.map(
        lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf,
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
