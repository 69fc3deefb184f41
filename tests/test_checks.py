"""The statistical assertions must be able to fail."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import truth
from tests.checks import assert_follows, assert_same_law

EXACT, OTHER = np.random.default_rng(0).normal(size=(2, 5000))
BROKEN = {
    "shifted": EXACT + 0.2,
    "wide": EXACT * 1.3,
    "narrow": EXACT / 1.3,
    "skewed": np.exp(EXACT / 2) - 1.13,
    "stuck": np.repeat(EXACT[:10], 500),
}


def test_exact_draws_pass():
    assert_follows(EXACT, stats.norm())
    assert_same_law(EXACT, OTHER)


@pytest.mark.parametrize("draws", BROKEN.values(), ids=BROKEN)
def test_broken_draws_fail(draws):
    with pytest.raises(AssertionError):
        assert_follows(draws, stats.norm())
    with pytest.raises(AssertionError):
        assert_same_law(draws, OTHER)


def test_sticky_draws_fail():
    with pytest.raises(AssertionError):
        assert_follows(np.repeat(EXACT, 2), stats.norm())


def test_distances_measure_a_known_shift():
    assert truth.w2_to_law(3 * EXACT + 1.5, stats.norm(0, 3)) == pytest.approx(0.5, abs=0.06)
    assert truth.w2_to_sample(EXACT + 0.5, OTHER) == pytest.approx(0.5, abs=0.09)
