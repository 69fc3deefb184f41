"""Compiled functions of one pool, called for any number of pools with no new compilation.

A call has room for a fixed number of pools, its lanes, and loops over those that are filled.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import call, jitted
from ppl_bandits._utils._numerics import Tree, aligned

_NUMBERS_IN_A_CALL, _MOST_LANES = 2**16, 64


def lanes_for(dim: int, chains: int) -> int:
    """As many pools as keep a call's arrays in the cache."""
    return min(max(_NUMBERS_IN_A_CALL // ((dim + 2) * chains), 1), _MOST_LANES)


def in_lanes(column: np.ndarray, lanes: int) -> np.ndarray:
    """With room for so many entries, in the type that JAX computes in. The rest are never read."""
    room = aligned((lanes, *column.shape[1:]), jax.dtypes.canonicalize_dtype(column.dtype))
    room[: len(column)] = column
    return room


@cache
def _looped(function: Callable[..., Tree]) -> Callable[..., Tree]:
    def looped(static: Any, count: jax.Array, stacked: Tree) -> Tree:
        lanes, one = len(jax.tree.leaves(stacked)[0]), jax.jit(partial(function, static))

        def fill(lane: jax.Array, results: Tree) -> Tree:
            found = one(*jax.tree.map(itemgetter(lane), stacked))
            return jax.tree.map(lambda column, x: column.at[lane].set(x), results, found)

        shapes = one.eval_shape(*jax.tree.map(itemgetter(0), stacked))
        blank = jax.tree.map(lambda x: jnp.zeros((lanes, *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(0, count, fill, blank)

    looped.__name__ = function.__name__
    return looped


def for_each_pool(
    function: Callable[..., Tree], static: Any, stacked: Tree, lanes: int, runs_once: bool = False
) -> Tree:
    """The results of `function(static, *entries)` for each entry of the arrays `stacked`."""
    program = jitted(_looped(function), runs_once, static_argnums=0)
    leaves, structure = jax.tree.flatten(stacked)
    parts = []
    for start in range(0, len(leaves[0]), lanes):
        own = [x[start : start + lanes] for x in leaves]
        given = jax.tree.unflatten(structure, [in_lanes(x, lanes) for x in own])
        found, results = jax.tree.flatten(call(program, static, len(own[0]), given))
        parts.append([np.asarray(x)[: len(own[0])] for x in found])
    return jax.tree.unflatten(results, map(np.concatenate, zip(*parts, strict=True)))
