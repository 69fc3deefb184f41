"""Large joint models with an effect for each arm: whom they serve, and what they log."""

import copy

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import ppl_bandits as pb
from benchmarks import truth
from ppl_bandits.agent import slates
from ppl_bandits.samplers.pools import item_chances
from ppl_bandits.samplers.posteriors import Guard, Served
from ppl_bandits.smc import tempering
from tests.checks import SIGMAS, assert_share
from tests.pools import pool_of

ARMS = 300
SHOWN = np.where(np.arange(ARMS) < 150, 40, 0)
RATES = special.expit(np.random.default_rng(1).normal(-3, 0.8, ARMS))
CLICKS = np.random.default_rng(2).binomial(SHOWN, RATES)


def catalogue(**options):
    return pb.Agent(pb.models.pooled_bernoulli, ARMS, seed=0, **options)


def taught(agent):
    agent.update_batch(
        [*range(ARMS)] * 2, [1] * ARMS + [0] * ARMS, counts=[*CLICKS, *SHOWN - CLICKS]
    )
    return agent


@pytest.fixture(scope="module")
def learnt():
    return taught(catalogue())


@pytest.fixture
def moves(monkeypatch):
    made, temper = [], tempering.temper
    monkeypatch.setattr(tempering, "temper", lambda *x, **y: made.append(1) or temper(*x, **y))
    return made


def test_arms_with_no_rows_are_all_served_and_logged_alike():
    served, chances = catalogue().select_batch(size=250, return_probability=True)
    # Uniform play reaches 170 arms, with an sd of 5.3.
    assert abs(len(set(served)) - 170) < SIGMAS * 5.3
    assert ARMS * chances.min() > 0.7 and ARMS * chances.max() < 1.4


def test_arms_are_served_at_their_posterior_chances(learnt):
    right = truth.pooled_chances(CLICKS, SHOWN)
    z = learnt._now.bandit.served_draws(np.random.default_rng(0), 20_000)[:, 0]
    shares = np.bincount(z[:, :ARMS].argmax(axis=1), minlength=ARMS) / len(z)
    # The 32 chains alone would be 0.5 or more away. What is left is their error in the spread.
    assert abs(shares - right).sum() / 2 < 0.1
    assert (shares[right > 1e-3] > 0).all()


@pytest.mark.parametrize("floor", [0, 0.001])
def test_a_slates_propensities_match_its_frequencies(learnt, floor):
    agent = taught(catalogue(floor=floor)) if floor else copy.copy(learnt)
    z = agent._now.bandit.served_draws(np.random.default_rng(0), 20_000)[:, 0, :ARMS]
    orders, now, ratios = (-z).argsort(axis=1)[:, :3], agent._now, []
    shares = np.array([np.bincount(x, minlength=ARMS) for x in orders.T]) / len(z)
    shares = floor + (1 - floor * ARMS) * shares
    for _ in range(200):
        slate = slates.choose(now, {}, now.setup.arms.present, 3)
        ratios.append(shares[range(3), slate.arms] / slate.propensities)
    assert (abs(np.mean(ratios, axis=0) - 1) < SIGMAS * stats.sem(ratios)).all()
    assert np.std(ratios) < 0.2


class Shaped:
    """An evaluator whose arms' values are some function of their own entries of a draw."""

    def __init__(self, shape, arms):
        self.model = type("Model", (), {"n_arms": arms})
        self.index_of = lambda arms: arms
        self.values = lambda z, request, more, arms: shape(z[:, 0])[:, arms]
        self.draws_at_once = lambda arms: 100
        self.margins = lambda site, z, request, more=(), arms=None: (1 - z[:, 0])[
            :, np.s_[:] if arms is None else arms
        ]
        self.values_of_many = lambda z, request, arms: shape(z[:, 0])


def standard_pool(agent, means):
    """One whose arms have normal effects with an sd of 1, and that has no other parameters."""
    pool, arms = pool_of(agent), np.arange(len(means))
    laws = np.array([0, 1, 1e-4, 1e-4])[:, None, None] * np.ones((32, len(means)))
    laws[0] = means
    return pool._replace(
        z=laws[0].T, effects=pool.effects._replace(places=arms, arms=arms, laws=laws)
    )


@pytest.mark.parametrize("floor", [0, 0.02])
def test_chances_under_a_requirement_agree_with_decisions(learnt, floor):
    # An arm qualifies while its value is under 1, so the best lie just at the limit.
    means, rng, slate = np.linspace(-1.5, 1.5, 20), np.random.default_rng(0), [12, 19, 2]
    z = rng.normal(means, 1, (200_000, 20))
    orders, holds = np.where(z < 1, -z, np.inf).argsort(axis=1), z < 1
    left = 1 - floor * holds.sum(axis=1, keepdims=True)
    right = (floor * holds[:, slate] + left * (orders[:, :3] == slate)).mean(axis=0)
    given = rng, Shaped(np.positive, 20), standard_pool(learnt, means)
    found = [
        item_chances.chances_of_slate(
            *given, Served(own, {}, np.arange(20), slate, Guard("", floor))
        )
        for own in z[:30, None]
    ]
    error = np.hypot(stats.sem(found), np.sqrt(right / len(z)))
    assert (abs(np.mean(found, axis=0) - right) < SIGMAS * error).all()


@pytest.mark.parametrize(
    "shape", [np.exp, np.negative, np.square, lambda x: x.clip(max=0), np.zeros_like]
)
def test_values_that_fall_turn_or_tie_give_alike_arms_equal_chances(learnt, shape):
    arms, rng = 6, np.random.default_rng(0)
    given = Shaped(shape, arms), standard_pool(learnt, np.zeros(arms))
    found = [
        item_chances.chances_of_slate(rng, *given, Served(own, {}, np.arange(arms), range(arms)))
        for own in rng.normal(size=(20, 1, arms))
    ]
    # A draw's own term lies between 0 and 1, so its sd is under 0.37.
    np.testing.assert_allclose(np.mean(found, axis=0), 1 / arms, atol=SIGMAS * 0.37 / 100)


def test_a_saved_agent_carries_on_alike_and_propensities_change_no_decision(learnt, tmp_path):
    learnt.save(tmp_path / "agent")
    twin, agent = pb.Agent.load(tmp_path / "agent", pb.models.pooled_bernoulli), copy.copy(learnt)
    assert twin.select_batch(size=30, return_probability=True)[0] == agent.select_batch(size=30)


def test_a_state_that_was_saved_with_no_laws_gets_them(learnt):
    bandit = learnt._now.bandit
    saved = {k: x for k, x in bandit.posteriors.save().items() if not k.startswith("effects.")}
    laws = bandit.posteriors.load(saved, bandit.history).stack.pool(0).effects.laws
    np.testing.assert_allclose(laws, pool_of(learnt).effects.laws, atol=1e-5)


def test_decisions_leave_a_move_to_the_next_update(learnt, moves):
    agent = copy.copy(learnt)
    agent.select_batch(size=400)
    agent.rank(k=2), agent.select(), agent.decide()
    assert not moves
    agent.update(0, 0)
    assert len(moves) == 1


def test_late_rewards_and_other_processes_make_no_decision_wait(tmp_path, moves):
    options = {"timeout": 50, "default_reward": 0, "storage": tmp_path / "ledger.db"}
    agent, other = catalogue(**options), catalogue(**options)
    for time in range(30):
        slate = other.decide(k=3, now=time)
        other.report(slate.id, 1, arm=slate.arms[0], now=time)
    taught(other)
    del moves[:]
    for time in range(30, 100):
        agent.decide(k=3, now=time)
    assert not moves and (agent._now.matured or agent._now.bandit).history.total >= SHOWN.sum()
    agent.expire(now=100)
    assert moves and pool_of(agent).rows == agent._now.size


def test_a_slate_by_id_has_the_floor_and_a_ranking_does_not():
    agent = pb.Agent(pb.families.Bernoulli(), 4, sampler="exact", floor=0.1, seed=0)
    agent.update_batch(
        [*range(4)] * 2, [1] * 4 + [0] * 4, counts=[800, 600, 400, 200, 200, 400, 600, 800]
    )
    made = [agent.decide(k=2) for _ in range(400)]
    for position in range(2):
        is_usual = np.array([x.arms[position] == position for x in made])
        assert_share(is_usual, 0.7)
        logged = [x.probabilities[position] for x in made]
        np.testing.assert_allclose(logged, np.where(is_usual, 0.7, 0.1), atol=1e-6)
    assert all(agent.rank(k=2) == [0, 1] for _ in range(20))


def test_arms_that_come_and_go_are_served_at_once_by_their_own_priors(moves):
    def model(arm, prior_mean, reward):
        odds = numpyro.sample("odds", dist.Normal(prior_mean, 1).to_event(1))
        numpyro.sample("reward", dist.Bernoulli(logits=odds[arm]), obs=reward)

    agent = pb.Agent(model, 150, arm_params={"prior_mean": np.full(150, -3.0)}, seed=0)
    for first in (0, 15):
        for arm in range(first, first + 15):
            agent.remove_arm(arm, forget=True)
        agent.add_arms(range(150 + first, 164 + first), prior_mean=-3.0)
        agent.add_arm(f"star {first}", prior_mean=-1.0 if first else -3.0)
    del moves[:]
    served, chances = agent.select_batch(size=300, return_probability=True)
    right = stats.norm(2).expect(lambda x: stats.norm.cdf(x) ** 149)
    assert_share(is_star := np.array(served, object) == "star 15", right)
    assert chances[is_star].mean() == pytest.approx(right, rel=0.1) and not moves


def test_a_lower_temperature_narrows_only_the_items_effects():
    agent = catalogue(sampler=pb.samplers.SGLD(item_temperature=0.25))
    z = agent._now.bandit.served_draws(np.random.default_rng(0), 100)[:, 0]
    scores = (z[:, :ARMS] - z[:, -1:]) / np.exp(z[:, -2:-1])
    assert scores.std() == pytest.approx(0.5, rel=SIGMAS / (2 * scores.size) ** 0.5)
    with pytest.raises(ValueError, match="item_temperature"):
        pb.samplers.SGLD(item_temperature=0)


@pytest.mark.filterwarnings("ignore::ppl_bandits.evaluation.OverlapWarning")
def test_probabilities_and_evaluation_go_by_the_items_temperature():
    agent = taught(catalogue(sampler=pb.samplers.SGLD(item_temperature=0.25)))
    best, size = int(CLICKS.argmax()), 4096
    served = np.mean(np.array(agent.select_batch(size=size)) == best)
    # Only this arm pays, so the policy's value is its chance.
    arms = np.tile(np.arange(ARMS), 4)
    log = {"arm": arms, "reward": 1 * (arms == best), "probability": np.full(len(arms), 1 / ARMS)}
    value = pb.evaluate(agent, log, seed=0).table.loc["ips"].iloc[0]
    slack = SIGMAS * (2 * served * (1 - served) / size) ** 0.5
    assert agent.probabilities(draws=size, seed=0)[best] == pytest.approx(served, abs=slack)
    assert value == pytest.approx(served, abs=slack)
    assert truth.pooled_chances(CLICKS, SHOWN)[best] < served - 2 * slack
