"""Seeded property tests of the store of rows."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ppl_bandits.data.rows import Store, capacity_for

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
