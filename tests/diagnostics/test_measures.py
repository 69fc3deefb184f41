"""The distance between samples, against SciPy and closed forms."""

import numpy as np
import pytest
from scipy import stats

from ppl_bandits.diagnostics.measures import wasserstein

SIZES = [(1, 1), (1, 7), (40, 40), (30, 45), (101, 13)]


def samples(n, m):
    """Three columns each, with ties."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, 3)).round(1), rng.exponential(size=(m, 3)).round(1)


@pytest.mark.parametrize(("n", "m"), SIZES)
def test_the_first_distance_is_scipys(n, m):
    one, other = samples(n, m)
    expected = list(map(stats.wasserstein_distance, one.T, other.T))
    np.testing.assert_allclose(wasserstein(one, other, 1), expected)


@pytest.mark.parametrize("p", [1.5, 2, 4])
@pytest.mark.parametrize(("n", "m"), SIZES)
def test_any_distance_pairs_the_draws_in_order_once_they_are_equally_many(n, m, p):
    one, other = samples(n, m)
    gaps = np.sort(one.repeat(m, axis=0), axis=0) - np.sort(other.repeat(n, axis=0), axis=0)
    np.testing.assert_allclose(wasserstein(one, other, p), np.mean(abs(gaps) ** p, 0) ** (1 / p))


def test_two_normals_are_as_far_apart_as_their_means_and_sds():
    # The product of these sizes would overflow 32 bits.
    one, other = (stats.norm.ppf((np.arange(n) + 0.5) / n) for n in (70_001, 50_000))
    assert wasserstein(one, 3 + 5 * other, 2) == pytest.approx(np.hypot(3, 5 - 1), rel=1e-4)


def test_a_draw_that_is_not_finite_spoils_only_its_column():
    one, other = samples(30, 45)
    clean = wasserstein(one, other, 2)
    one[0, :2] = np.nan, np.inf
    np.testing.assert_allclose(wasserstein(one, other, 2), [np.nan, np.inf, clean[2]])
