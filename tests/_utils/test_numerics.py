"""The small tools for compiled code."""

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import RunningSum, when


def test_a_running_sum_stays_exact_where_float32_drifts():
    def add(_, sums):
        return sums[0].add(jnp.float32(0.1)), sums[1] + jnp.float32(0.1)

    zero = jnp.float32(0)
    compensated, plain = jax.lax.fori_loop(0, 10**6, add, (RunningSum.like(zero), zero))
    assert abs(compensated.value - 1e5) < 0.01 < 100 < abs(plain - 1e5)


def test_when_skips_its_work_under_vmap_unless_a_lane_needs_it():
    calls = []

    def double(x):
        jax.debug.callback(lambda: calls.append(1))
        return 2 * x

    mapped = jax.jit(jax.vmap(jax.vmap(lambda x: when(x > 2, double, x))))
    assert mapped(jnp.array([[0, 1], [2, 0]])).tolist() == [[0, 1], [2, 0]]
    assert calls == []
    assert mapped(jnp.array([[0, 1], [3, 0]])).tolist() == [[0, 1], [6, 0]]
    assert calls
