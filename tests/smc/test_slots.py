"""A table's snapshots stay as they were, whatever becomes of their successors."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppl_bandits.smc import slots, weights
from ppl_bandits.smc.slots import Table

POOLS, CHAINS = 5, 11


@pytest.fixture(autouse=True, scope="module")
def little_room():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots, "_LEAST_SPARE_BYTES", 0)
        yield


def random_weights(rng, count):
    found = rng.dirichlet(np.ones(CHAINS), count) * (rng.random((count, CHAINS)) < 0.7)
    found[:, rng.integers(CHAINS)] += 0.01
    return found / found.sum(axis=1, keepdims=True)


@given(st.integers(0, 10**6))
def test_every_snapshot_of_a_branching_history_keeps_its_weights_and_draws_by_them(seed):
    rng, everyone = np.random.default_rng(seed), np.arange(POOLS)
    first = random_weights(rng, 1)
    snapshots = [(Table.of((first, first.cumsum(axis=1)), 0 * everyone), first.repeat(POOLS, 0))]
    for _ in range(40):
        table, expected = snapshots[rng.integers(len(snapshots))]
        pools = rng.permutation(POOLS)[: rng.integers(1, POOLS + 1)]
        expected = expected.copy()
        expected[pools] = random_weights(rng, len(pools))
        if len(pools) == 1:
            table, slot = table.with_blank(pools.item())
            given = expected[pools.item()], np.zeros(CHAINS)
            weights.reweigh_one(*given, *(column[slot] for column in table.columns))
        else:
            table = table.put(pools, (expected[pools], expected[pools].cumsum(axis=1)))
        snapshots.append((table, expected))
    uniforms = rng.random((100, POOLS))
    snapshots.append((pickle.loads(pickle.dumps(table)), expected))
    for table, expected in snapshots:
        np.testing.assert_allclose(table.take(everyone)[0], expected, rtol=1e-14)
        by_definition = (expected.cumsum(axis=1) < uniforms[..., None]).sum(axis=2)
        for size in 1, len(uniforms):
            found = weights.chains_at(table.columns[1], table.places, uniforms[:size])
            np.testing.assert_array_equal(found, by_definition[:size])
        np.testing.assert_array_equal(weights.picked(expected, uniforms.T).T, by_definition)


def test_a_change_copies_no_other_entry_and_memory_stays_in_proportion():
    table = Table.of((np.zeros((100, 3)),), np.arange(100))
    copies = 0
    for number in range(1000):
        after = table.put([number % 100], (np.full((1, 3), number),))
        copies += after.columns[0] is not table.columns[0]
        assert len(after.columns[0]) <= 303
        table = after
    assert copies <= 1000 / 200
    assert table.take(np.arange(100))[0][:, 0].tolist() == list(range(900, 1000))


def test_pools_that_share_an_entry_go_on_sharing_it():
    table = Table.of((np.zeros((1, 3)),), np.zeros(1000, int))
    for number in range(50):
        table = table.put([0], (np.full((1, 3), number),))
    assert len(table.columns[0]) < 10


def test_systematic_resampling_is_unbiased_and_never_takes_a_chain_with_no_weight():
    rng = np.random.default_rng(0)
    own = random_weights(rng, 1)
    chosen = weights.resampled(rng, own.repeat(5000, 0), CHAINS)
    counts = (chosen[..., None] == np.arange(CHAINS)).sum(axis=1)
    assert (abs(counts - CHAINS * own) < 1).all() and not counts[:, own[0] == 0].any()
    assert (abs(counts.mean(axis=0) - CHAINS * own[0]) <= 4.4 * stats.sem(counts) + 1e-9).all()
