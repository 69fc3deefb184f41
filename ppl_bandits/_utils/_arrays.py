"""Lets one function run in NumPy on the host, and also in JAX inside a compiled loop.

The arguments decide which: NumPy arrays and a `Generator` get Python's own control flow, and JAX
arrays and a key get `jax.lax`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

type Array = Any
type Random = np.random.Generator | jax.Array

_ON_HOST = (np.ndarray, np.generic, np.random.Generator, int, float)


def on_host(value: Any) -> bool:
    return isinstance(value, _ON_HOST)


def namespace(value: Any) -> Any:
    return np if isinstance(value, _ON_HOST) else jnp


def fold_in(random: Random, number: Any) -> Any:
    """An independent source for each `number`. A `Generator` is that already, as it advances."""
    return random if isinstance(random, np.random.Generator) else jax.random.fold_in(random, number)


def normal(random: Random, shape: tuple[int, ...]) -> Array:
    if isinstance(random, np.random.Generator):
        return random.standard_normal(shape)
    return jax.random.normal(random, shape)


def uniform(random: Random, shape: tuple[int, ...] = ()) -> Array:
    if isinstance(random, np.random.Generator):
        return random.random(shape)
    return jax.random.uniform(random, shape)


def typed_like[T](before: T, after: T) -> T:
    return jax.tree.map(lambda old, new: jnp.asarray(new, jnp.result_type(old)), before, after)


def while_loop[T](xp: Any, condition: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if xp is jnp:
        state = typed_like(state, state)
        return jax.lax.while_loop(condition, lambda now: typed_like(now, step(now)), state)
    while condition(state):
        state = step(state)
    return state


def changed_if[T](condition: Any, change: Callable[[T], T], state: T) -> T:
    """`change(state)` if `condition` holds, and otherwise `state`."""
    if on_host(condition):
        return change(state) if condition else state
    state = typed_like(state, state)
    return jax.lax.cond(condition, lambda: typed_like(state, change(state)), lambda: state)


def branch[T](condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """On the host only one of them is called. In compiled code, `if_false` should be cheap."""
    if on_host(condition):
        return if_true() if condition else if_false()
    return changed_if(condition, lambda _: if_true(), if_false())


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """For one condition. On the host, Python's numbers stay as they are."""
    if on_host(condition):
        return if_true if condition else if_false
    return jnp.where(condition, if_true, if_false)


def least(first: Any, second: Any) -> Any:
    return where(first < second, first, second)


def greatest(first: Any, second: Any) -> Any:
    return where(first > second, first, second)


def negation(condition: Any) -> Any:
    return (not condition) if on_host(condition) else ~condition


def cholesky(matrix: Array) -> Array:
    """The lower factor, or NaN if there is none, as in JAX."""
    try:
        return namespace(matrix).linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def invert_lower(matrix: Array) -> Array:
    if on_host(matrix):
        return scipy.linalg.lapack.dtrtri(matrix, lower=True)[0]
    return jax.scipy.linalg.solve_triangular(matrix, jnp.eye(len(matrix)), lower=True)
