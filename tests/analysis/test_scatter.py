"""The design effect, and the changes of a split, against what they are known to be."""

import numpy as np
import pytest
from scipy import stats

from ppl_bandits.analysis.experiments import scatter, splits
from ppl_bandits.analysis.experiments.log_rows import LogRows
from tests.checks import SIGMAS


def measured(arms, rewards, groups, blocks=None, parts=None):
    ones = np.ones(len(arms))
    rows = LogRows(np.arange(len(arms)), rewards.astype(float), None, ones, arms, ones)
    clusters = scatter.Clusters("them", groups, blocks, parts)
    return scatter.measured(rows, clusters, arms, None, arms.max() + 1)


@pytest.mark.parametrize(("size", "correlation"), [(2, 0.8), (10, 0.2), (10, 0)])
def test_the_design_effect_is_that_of_the_correlation_within_users(size, correlation):
    rng, users = np.random.default_rng(0), np.arange(4000).repeat(size)
    rewards = rng.normal(0, correlation**0.5, 4000)[users]
    rewards += rng.normal(0, (1 - correlation) ** 0.5, len(users))
    found = measured(users % 2, rewards, users)
    expected = 1 + (size - 1) * correlation
    assert found.effects == pytest.approx(expected, rel=SIGMAS * (2 / 2000) ** 0.5)
    assert found.freedom == pytest.approx(1999)
    assert (found.p_value < scatter.CLEAR) == (correlation > 0)


@pytest.mark.parametrize(
    ("days", "share", "base"), [(4, 0.5, 0.2), (14, 0.1, 0.2), (14, 0.5, 0.005), (300, 0.5, 0.2)]
)
def test_a_base_rate_that_moves_all_arms_seldom_passes_for_scatter(days, share, base):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(100):
        day, arms = np.arange(1200) % days, (rng.random(1200) < share).astype(int)
        rewards = rng.random(1200) < base * rng.uniform(0.3, 3, days)[day]
        p_values.append(measured(arms, rewards, day, day).p_value)
    for level in (scatter.CLEAR, scatter.HINTED):
        assert np.less(p_values, level).sum() <= stats.binom.isf(0.001, 100, level)


def test_days_do_not_scatter_for_what_their_users_explain():
    rng, users = np.random.default_rng(0), np.arange(2800).repeat(10)
    rewards, day = rng.normal(size=2800)[users], users // 100
    assert measured(users % 2, rewards, day, day).effects.min() > 5
    assert measured(users % 2, rewards, day, day, users).effects.max() < 2


@pytest.mark.parametrize("seed", range(5))
def test_periods_are_cut_at_each_change_of_the_split_whatever_the_order_of_the_rows(seed):
    rng = np.random.default_rng(seed)
    instants = rng.permutation(6000)
    shares = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])
    stretches = np.searchsorted([1000, 2200], instants, "right")
    arms = rng.multinomial(1, shares[stretches]).argmax(axis=1)
    found = splits.cut(instants // 4000, instants, arms, np.ones(6000))
    cuts = np.flatnonzero(np.diff(found[np.argsort(instants)])) + 1
    assert 4000 in cuts and len(cuts) <= 5
    assert all(abs(cuts - change).min() < 20 for change in (1000, 2200))
    assert not splits.is_steady(found, arms, np.ones(6000))
    assert splits.is_steady(found, rng.permutation(arms), np.ones(6000))
