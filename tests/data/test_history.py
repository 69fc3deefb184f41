"""Seeded property tests of the rows on the host."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ppl_bandits.data import distinct
from ppl_bandits.data.history import History

ROW = {"reward": jax.ShapeDtypeStruct((), np.float32)}
BURSTS = st.lists(
    st.tuples(st.sampled_from(["one", "many", "failed"]), st.integers(1, 700)), max_size=6
)


@given(BURSTS, st.booleans())
def test_each_snapshot_keeps_its_own_rows_whatever_follows(bursts, joint):
    rng, kept = np.random.default_rng(0), []
    history, rows = History.empty(ROW, 3, joint), np.zeros((0, 3), int)
    for kind, size in bursts:
        new = rng.integers([0, 0, 1], [3, 5, 2 if kind == "one" else 2**40], (size, 3))
        if kind == "one":
            for arm, reward, _ in new.tolist():
                history = history.appended_one(arm, {"reward": np.float32(reward)})
        else:
            grown = history.appended(new[:, 0], {"reward": new[:, 1]}, new[:, 2])
            distinct.merged(grown, 0, 0, grown.sizes.item(0))
            history = history if kind == "failed" else grown
        rows = rows if kind == "failed" else np.vstack([rows, new])
        kept.append((history, rows))
        assert_merged(history, rows if joint else rows[rows[:, 0] == 0])
    for snapshot, rows in kept:
        for posterior in range(1 if joint else 3):
            own = rows if joint else rows[rows[:, 0] == posterior]
            data, weights = snapshot.take(snapshot.places(posterior))
            assert (data["reward"].tolist(), weights.tolist()) == tuple(own.T[1:].tolist())
        assert snapshot.pulls.tolist() == np.bincount(rows[:, 0], rows[:, 2], 3).tolist()
        np.testing.assert_allclose(
            snapshot.reward_sums, np.bincount(rows[:, 0], rows[:, 1:].prod(1), 3)
        )


def assert_merged(history, rows):
    found = distinct.merged(history, 0, 0, len(rows))
    assert (found is None) == (len(rows) < 32)
    if found is not None:
        rewards = history.take(found.places)[0]["reward"].astype(int)
        assert len(set(rewards)) == len(rewards)
        expected = np.bincount(rows[:, 1], rows[:, 2], 5)
        np.testing.assert_allclose(np.bincount(rewards, found.weights, 5), expected)
