"""For the few formulas that run both in NumPy on the host and in compiled code.

The arguments decide which: NumPy arrays and a `Generator`, or JAX arrays and a key.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Array = Any
type Random = np.random.Generator | jax.Array

_ON_HOST = (np.ndarray, np.generic, np.random.Generator, int, float)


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


def repeat[T](random: Random, count: Any, step: Callable[[Any, T], T], state: T) -> T:
    """Apply `step(number, state)` so many times, in the kind of loop that goes with `random`."""
    if not isinstance(random, np.random.Generator):
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state)
    for number in range(count):
        state = step(number, state)
    return state
