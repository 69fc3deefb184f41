"""Propensities against enumeration, quadrature and the decisions themselves."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import integrate, stats

import ppl_bandits as pb
from benchmarks import truth
from models import hierarchical_clicks
from ppl_bandits.agent import propensities
from ppl_bandits.families.value_laws import ValueLaws
from ppl_bandits.samplers.chances import (
    chance_if_independent,
    chance_if_joint,
    chances_by_quadrature,
)
from tests.checks import SIGMAS

SHAPE = (3, 4)


@given(
    arrays(int, SHAPE, elements=st.integers(0, 3)), arrays(int, SHAPE, elements=st.integers(1, 9))
)
def test_independent_pools_with_ties_agree_with_enumeration(values, weights):
    weights, arms, expected = weights / weights.sum(axis=0), np.arange(4), np.zeros((4, 4))
    tie_breaks = np.array(list(itertools.permutations(arms))) / 4
    for picks in itertools.product(range(3), repeat=4):
        orders = (-values[picks, arms] - tie_breaks).argsort(axis=1)
        shares = (arms[:, None, None] == orders.T).mean(axis=2)
        expected += weights[picks, arms].prod() * shares
    found = [[chance_if_independent(1.0 * values.T, weights.T, a, at) for at in arms] for a in arms]
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_joint_pool_shares_tied_positions():
    values, weights = np.array([[3, 1, 1], [0, 2, 1]]), np.array([0.4, 0.6])
    found = [chance_if_joint(values, weights, 1, position) for position in range(3)]
    assert found == pytest.approx([0.6, 0.2, 0.2])


def test_a_counted_propensitys_inverse_is_unbiased_under_a_floor():
    # The second arm is best with a chance of 0.005, and a linear family's chances are counted.
    features = np.array([[1.0, 0.0], [0.0, 1.0]])
    family = pb.families.LinearArms(features)
    agent = pb.Agent(family, 2, sampler="exact", floor=0.001, seed=0)
    agent.update_batch([0, 1], [2.576 * 2**0.5 * 10 / 99, 0], counts=[99, 99])
    right, inverses = 0.001 + 0.998 * 0.005, []
    while len(inverses) < 300:
        served, chances = agent.select_batch(size=256, return_probability=True)
        inverses += [1 / chances[served.index(1)]] if 1 in served else []
    assert abs(np.mean(inverses) - 1 / right) < SIGMAS * stats.sem(inverses) < 0.12 / right


@pytest.mark.parametrize("joint", [False, True])
def test_inverse_propensities_of_pools_weigh_each_arm_as_one(joint):
    context = None if joint else [1.0, 0.5]
    agent = pb.Agent(hierarchical_clicks.model if joint else truth.logistic, 3, seed=0)
    for arm, reward in zip([0, 1, 2, 0, 1, 2, 0], [1, 0, 0, 1, 1, 0, 0], strict=True):
        agent.update(arm, reward, context)
    decisions = [agent.select(context, return_probability=True) for _ in range(4000)]
    served, chances = map(np.array, zip(*decisions, strict=True))
    for arm in range(3):
        weights = (served == arm) / chances
        assert abs(weights.mean() - 1) < SIGMAS * stats.sem(weights)
    # No pool has been moved this soon, so each arm has one propensity, and they add up.
    first = dict(decisions[:120])
    assert set(decisions[:120]) == set(first.items()) and sum(first.values()) == pytest.approx(1)


F, COUNTS, MEANS = pb.families, np.array([3, 40_000, 50]), np.array([1 / 3, 0.4, 0.34])
SUMS = COUNTS * MEANS
SPREADS = 1 + (SUMS - SUMS**2 / (COUNTS + 1)) / 2
LAWS = {
    F.Bernoulli: stats.beta(1 + SUMS, 1 + COUNTS - SUMS),
    F.Poisson: stats.gamma(1 + SUMS, scale=1 / (1 + COUNTS)),
    F.Gaussian: stats.norm(SUMS / (1 + COUNTS), (1 + COUNTS) ** -0.5),
    F.LinearGaussian: stats.norm(SUMS / (1 + COUNTS), (1 + COUNTS) ** -0.5),
    F.NormalInverseGamma: stats.t(
        4 + COUNTS, SUMS / (1 + COUNTS), (SPREADS / (2 + COUNTS / 2) / (1 + COUNTS)) ** 0.5
    ),
}


@pytest.mark.parametrize("family", LAWS)
def test_a_familys_propensities_agree_with_scipy(family):
    agent, law = pb.Agent(family(), 3, sampler="exact", seed=0), LAWS[family]
    contexts = np.tile([0.6, 0.8], (300, 1)) if family is F.LinearGaussian else None
    counts = np.append(SUMS, COUNTS - SUMS).round()
    seen = None if contexts is None else contexts[:6]
    agent.update_batch([0, 1, 2] * 2, [1, 1, 1, 0, 0, 0], seen, counts=counts)
    served, chances = agent.select_batch(contexts, size=300, return_probability=True)
    for arm in range(3):

        def density(x, arm=arm):
            return law.pdf(x)[arm] * np.delete(law.cdf(x), arm).prod()

        expected = integrate.quad(density, 0.3, 30, points=[0.38, 0.4, 0.42, 1, 2])[0]
        assert chances[served.index(arm)] == pytest.approx(expected, rel=2e-3)


def test_arms_that_tie_for_certain_share_the_chance():
    agent = pb.Agent(F.LinearGaussian(), 4, sampler="exact", seed=0)
    agent.update(0, 1.0, [1.0, 2.0])
    assert agent.select([0.0, 0.0], return_probability=True)[1] == pytest.approx(0.25, abs=1e-3)


@given(
    st.lists(st.tuples(st.floats(0, 7), st.floats(-3, 3)), min_size=2, max_size=6),
    st.floats(0.01, 0.99),
)
def test_the_chances_of_arms_of_any_widths_add_up(arms, rate):
    powers, scores = np.transpose(arms)
    counts = 10**powers
    clicks = (counts * rate + scores * np.sqrt(counts * rate * (1 - rate))).clip(0, counts)
    laws = ValueLaws.beta(0.5 + np.column_stack([clicks, counts - clicks]))
    chances = [chances_by_quadrature(laws, [arm])[0] for arm in range(len(arms))]
    assert sum(chances) == pytest.approx(1, abs=1e-3)


def test_a_count_goes_on_until_a_rare_arm_has_won_again(monkeypatch):
    monkeypatch.setattr(propensities, "TRIALS", 8)
    agent = pb.Agent(F.Bernoulli(0.4, 0.4), 40, sampler="exact", seed=0)
    inverses = [1 / agent.select(return_probability=True)[1] for _ in range(400)]
    assert abs(np.mean(inverses) - 40) < SIGMAS * stats.sem(inverses) < 10
