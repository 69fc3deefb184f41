"""The weights of young decisions, against the true law of their delays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppl_bandits.delays import estimate
from ppl_bandits.delays.estimate import Delays
from tests.checks import SIGMAS

SIZE = 40_000
LAWS = {
    "exponential": stats.expon(scale=0.15),
    "heavy tail": stats.lognorm(2, scale=0.01),
    "a nightly job": stats.uniform(0.2, 0.2),
    "at once": stats.uniform(0, 1e-9),
}


def traffic(rng, law, rate):
    ages, delays = rng.random(SIZE), law.rvs(SIZE, random_state=rng)
    return ages, np.where((rng.random(SIZE) < rate) & (delays <= ages), delays, np.nan)


@pytest.mark.parametrize("rate", [0.05, 0.6])
@pytest.mark.parametrize("name", LAWS)
def test_weighted_rows_give_each_arm_its_rate_whatever_its_delays(name, rate):
    rng, laws = np.random.default_rng(0), [LAWS[name], LAWS["exponential"]]
    ages, delays = np.hstack([traffic(rng, law, rate) for law in laws])
    arms = np.repeat([0, 2], SIZE)
    weights, trust = estimate.weights(Delays.none(3), np.zeros(3), arms, ages, delays)
    for arm, law in zip([0, 2], laws, strict=True):
        own, came = arms == arm, ~np.isnan(delays)
        found, truth = (came & own).sum() / weights[own].sum(), rate * law.cdf(1)
        # Over half of the decisions are old enough to have shown their rewards.
        error = (truth * (1 - truth) / (SIZE / 2)) ** 0.5
        assert abs(found - truth) < SIGMAS * error
        assert 0.3 < trust[own][0] <= 1


def test_delays_that_may_run_past_all_that_has_been_seen_lower_the_trust():
    ages, delays = traffic(np.random.default_rng(0), stats.expon(scale=10), 0.5)
    given = np.zeros(SIZE, int), ages / 100, delays / 100
    assert estimate.weights(Delays.none(1), np.zeros(1), *given).trust[0] < 0.1


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.floats(0, 1), st.none() | st.floats(0, 1)), min_size=1
    ),
    st.lists(st.none() | st.floats(0, 1)),
)
def test_silence_weighs_more_with_age_up_to_a_whole_row(young, earlier):
    arms, ages, shares = np.array([*young, (0, 1, None)], float).T
    arms, earlier = arms.astype(int), np.array(earlier, float)
    matured = Delays.none(3).joined(np.zeros(len(earlier), int), earlier).faded()
    weights, trust = estimate.weights(matured, matured.decisions, arms, ages, shares * ages)
    assert ((weights >= 0) & (weights <= 1 + 1e-12) & (trust > 0) & (trust <= 1)).all()
    assert (weights[~np.isnan(shares)] == 1).all() and weights[-1] == pytest.approx(1)
    for arm in range(3):
        own = (arms == arm) & np.isnan(shares)
        assert (np.diff(weights[own][ages[own].argsort()]) >= -1e-12).all()
