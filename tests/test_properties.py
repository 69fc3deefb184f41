"""Seeded property tests of the store, the batch and the sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ppl_bandits.langevin.batch import Batch, absorb
from ppl_bandits.langevin.potential import Frame

import ppl_bandits as pb
from ppl_bandits._numerics import RunningSum, when
from ppl_bandits.agent.setup import configure
from ppl_bandits.inputs.arms import Arms
from ppl_bandits.model.rows import Store, capacity_for, rows_of
from tests.checks import SIGMAS

ROW = {"reward": jax.ShapeDtypeStruct((), np.float32)}
append, resize = jax.jit(Store.append), jax.jit(Store.resized, static_argnums=1)
read = jax.jit(lambda store, arm: store.view(arm).take(jnp.arange(256)))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 64), st.integers(1, 9)), max_size=4))
def test_the_store_gives_each_arm_its_own_rows_in_order(bursts):
    store, expected = Store.empty(ROW, 4, 64), [[] for _ in range(4)]
    rows = [(arm, count) for arm, length, count in bursts for _ in range(length)]
    for i, (arm, count) in enumerate(rows):
        store = resize(store, 256) if i == 64 else store
        store = append(store, arm, {"reward": np.float32(i)}, count)
        expected[arm].append((i, count))
    for arm in range(4):
        data, counts = jax.device_get(read(store, arm))
        assert (
            list(zip(data["reward"][counts > 0], counts[counts > 0], strict=True)) == expected[arm]
        )


@given(st.integers(0, 10**8))
def test_capacity_holds_the_rows_and_wastes_little_once_large(size):
    assert size <= capacity_for(size, ROW) <= max(2 * size, 2**23 // 16)


@pytest.fixture(scope="module")
def summarise():
    _, targets = configure(pb.families.Gaussian(), Arms(1), None, "sgld", "thompson").describe({})
    target = jax.tree.map(lambda x: x[0], targets)

    def one(key, rewards):
        rows = rows_of({"reward": rewards})
        return absorb(key, Batch.empty(ROW, 8), target, Frame.unit(jnp.zeros(1)), rows)

    batched = jax.jit(jax.vmap(one, (0, None)))
    keys = jax.random.split(jax.random.key(0), 2000)
    return lambda rewards, copies: jax.device_get(batched(keys[:copies], np.array(rewards, "f")))


@given(st.integers(1, 12), st.integers(0, 1000))
def test_a_batch_keeps_the_total_and_is_complete_exactly_when_all_values_fit(
    summarise, levels, seed
):
    rewards = np.random.default_rng(seed).integers(levels, size=100)
    data, (weights,), (complete,) = summarise(rewards, 1)
    assert weights.sum() == 100
    assert set(data["reward"][0]) <= set(rewards)
    assert complete == (len(set(rewards)) <= 8)
    if complete:
        held = np.bincount(data["reward"][0].astype(int), weights)
        np.testing.assert_array_equal(held, np.bincount(rewards))


def test_sums_over_a_batch_are_unbiased_and_an_outlier_keeps_its_own_slot(summarise):
    rewards = np.random.default_rng(0).exponential(size=100)
    rewards[40] = 500
    data, weights, _ = summarise(rewards, 2000)
    assert (np.sum(weights * (data["reward"] == 500), axis=1) == 1).all()
    for function in (np.sqrt, np.sin, lambda x: x < 0.3):
        sums = np.sum(weights * function(data["reward"]), axis=1)
        assert abs(sums.mean() - function(rewards).sum()) < SIGMAS * sums.std() / np.sqrt(2000)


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
