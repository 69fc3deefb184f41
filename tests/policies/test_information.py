from dataclasses import dataclass

import numpy as np
import pytest

import ppl_bandits as pb
from benchmarks import truth
from ppl_bandits.policies import information
from tests.checks import SIGMAS, assert_share

GRID = np.linspace(0, 1, 2001)[:, None, None]


def least_ratio(regret, gain):
    """Over every pair of arms, and a grid of their shares."""
    mixed = (GRID * x[:, None] + (1 - GRID) * x for x in (regret, gain))
    return (next(mixed) ** 2 / next(mixed)).min()


@pytest.mark.parametrize("seed", range(20))
def test_the_pair_has_the_least_ratio_of_all(seed):
    rng = np.random.default_rng(seed)
    loadings, eligible = rng.normal(size=(3, 9)) * rng.exponential(size=9), np.arange(9) != seed
    draws = rng.normal(size=(2, 200, 3)) @ loadings + rng.normal(size=9) * rng.exponential(2)
    eligible = np.tile(eligible, (2, 1))
    found = information._regret_and_information(draws, eligible)
    first, second, share = (x[1, 0] for x in information._best_pair(*found, eligible))

    own = draws[1][:, eligible[1]]
    best, regret = own.argmax(axis=1), own.max(axis=1).mean() - own.mean(axis=0)
    gain = np.array([own[best == x].mean(axis=0) for x in best]).var(axis=0) + 1e-100
    chances = np.bincount([first, second], [1 - share, share], 9)[eligible[1]]
    assert chances.sum() == pytest.approx(1)
    ratio = (chances @ regret) ** 2 / (chances @ gain)
    assert ratio <= least_ratio(regret, gain) * (1 + 1e-6) + 1e-12


def clicks(**options):
    agent = pb.Agent(pb.families.Bernoulli(), 4, policy="ids", seed=0, **options)
    agent.update_batch([0, 0, 1, 1, 2, 3], [0, 1, 0, 1, 0, 0], counts=[40, 60, 5, 4, 30, 1])
    return agent


@pytest.mark.parametrize("sampler", ["exact", "sgld"])
def test_propensities_are_the_frequencies_and_the_probabilities(sampler):
    agent = clicks(sampler=sampler, floor=0.02)
    chances = agent.probabilities()
    arms, logged = agent.select_batch(size=3000, return_probability=True)
    np.testing.assert_allclose(logged, [chances[arm] for arm in arms])
    for arm, chance in chances.items():
        assert_share(np.array(arms) == arm, chance)
    assert chances[2] == 0.02 and sum(chances.values()) == pytest.approx(1)
    decision = agent.decide()
    assert decision.probability == chances[decision.arm]


def test_arms_that_are_alike_share_a_batch_and_others_get_none():
    agent = pb.Agent(pb.families.Bernoulli(), 7, sampler="exact", policy="ids", seed=0)
    agent.remove_arm(0)
    assert set(agent.select_batch(size=200, among=[1, 2, 3, 4])) == {1, 2, 3, 4}


def test_each_context_has_its_own_chances_in_a_batch_as_alone():
    agent, rng = pb.Agent(truth.logistic, 3, policy="ids", seed=0), np.random.default_rng(0)
    x, arms = rng.normal(size=(90, 5)), np.arange(90) % 3
    agent.update_batch(arms, x[np.arange(90), arms] > 0, x)
    served, logged = agent.select_batch(x[:20], return_probability=True)
    alone = [agent.probabilities(own)[arm] for own, arm in zip(x, served, strict=False)]
    np.testing.assert_allclose(logged, alone, rtol=1e-3)
    assert len(set(served)) == 3


def test_it_has_less_regret_than_thompson_sampling():
    world = pb.envs.FromModel(pb.families.Bernoulli(), 10)
    agents = (
        pb.Agent(pb.families.Bernoulli(), 10, sampler="exact", policy=x)
        for x in ("thompson", "ids")
    )
    thompson, ids = (
        pb.simulate(x, world, horizon=60, runs=64).regret.values[:, -1] for x in agents
    )
    assert np.mean(thompson - ids) > 3 * np.std(thompson - ids) / 8


@dataclass(frozen=True, kw_only=True)
class Wrapped(pb.policies.InformationDirected):
    def choose(self, key, state, evidence):
        return super().choose(key, state, evidence)


def test_a_plug_in_can_build_on_it():
    agent = pb.Agent(pb.families.Bernoulli(), 3, sampler="exact", policy=Wrapped(), seed=0)
    agent.update_batch([2], [0], counts=[100])
    arms = np.array(agent.select_batch(size=100))
    assert 2 not in arms and abs(arms.mean() - 0.5) < SIGMAS * 0.05


def test_it_is_saved_with_its_options(tmp_path):
    policy = pb.policies.InformationDirected(draws=64)
    agent = pb.Agent(pb.families.Bernoulli(), 3, sampler="exact", policy=policy, seed=0)
    agent.update_batch([0, 1, 2], [1, 0, 1], counts=[3, 2, 1])
    agent.save(tmp_path / "agent")
    assert pb.Agent.load(tmp_path / "agent").probabilities() == agent.probabilities()
    with pytest.raises(ValueError, match="draws must be a whole number of at least 16"):
        pb.policies.InformationDirected(draws=1)
