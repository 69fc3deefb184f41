"""Gamma draws in logs. JAX's own take a loop and several keys for each number."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._arrays import Array, Random

# Each is accepted with a chance of over 95%, so the loop almost never runs twice.
_CANDIDATES = 3
_FEW = 24


def log_gamma(random: Random, shape: Array, size: tuple[int, ...] = ()) -> Array:
    """The logs of Gamma(`shape`, 1) draws, with the axes `size` before those of `shape`."""
    if not isinstance(random, np.random.Generator):
        return _marsaglia_tsang(random, jnp.broadcast_to(shape, size + shape.shape))
    smallest = min(shape.ravel().tolist()) if shape.size <= _FEW else shape.min()
    if smallest >= 1:
        return np.log(random.standard_gamma(shape, size + shape.shape if size else None))
    size += shape.shape
    # A small shape's draw could underflow. It is a larger one's, times a power of a uniform.
    larger = random.standard_gamma(np.fmax(shape, 0) + 1, size)
    return np.log(larger) - random.standard_exponential(size) / shape


def _marsaglia_tsang(key: jax.Array, shape: jax.Array) -> jax.Array:
    """The method of Marsaglia and Tsang (2000)."""
    small = shape < 1
    d = jnp.where(small, shape + 1, shape) - 1 / 3

    def attempt(carry: Any) -> Any:
        number, waiting, found = carry
        own_key, size = jax.random.fold_in(key, number), (2 * _CANDIDATES + 1) * d.size
        # On one axis, since the generator's loops vectorise only along the last.
        flat = jax.random.uniform(own_key, (size,), d.dtype, jnp.finfo(d.dtype).epsneg - 1, 1)
        flat = flat.reshape(-1, *d.shape)
        x, logs = 2**0.5 * jax.lax.erf_inv(flat[:_CANDIDATES]), jnp.log((1 - flat) / 2)
        t = x / jnp.sqrt(9 * d)
        # A test for refusal, so that a shape that is NaN ends the loop.
        refused = (t <= -1) | (logs[_CANDIDATES:-1] > 3 * d * _series_tail(t))
        draws = jnp.log(d) + 3 * jnp.log1p(t) + jnp.where(small, logs[-1] / shape, 0)
        for candidate in range(_CANDIDATES):
            found = jnp.where(waiting, draws[candidate], found)
            waiting &= refused[candidate]
        return number + 1, waiting, found

    start = jnp.int32(0), jnp.ones(d.shape, bool), jnp.zeros_like(d)
    return jax.lax.while_loop(lambda carry: carry[1].any(), attempt, start)[2]


def _series_tail(t: jax.Array) -> jax.Array:
    """log(1 + t) less its first three terms, which would cancel to mere rounding for small t."""
    direct = jnp.log1p(t) - t * (1 - t * (1 / 2 - t / 3))
    series = jnp.zeros_like(t)
    for power in range(4 + jnp.finfo(t.dtype).precision, 3, -1):
        series = 1 / power - t * series
    return jnp.where(jnp.abs(t) < 0.1, -(t**4) * series, direct)
