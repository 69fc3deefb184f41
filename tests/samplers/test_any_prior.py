"""The default sampler under priors that are far from the data, or vaguer than numbers can be."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent import rounding
from ppl_bandits.model.tails import Tail
from tests.checks import assert_follows, assert_share
from tests.pools import pool_of, stack_of


def heavy_tailed(reward):
    level = numpyro.sample("level", dist.StudentT(3, 0, 2.5))
    noise = numpyro.sample("noise", dist.HalfCauchy(2.5))
    numpyro.sample("reward", dist.Normal(level, noise), obs=reward)


Y = np.random.default_rng(0).normal(1e4, 1000, 300)


def level_law(y):
    """So far out, the prior only tilts the usual law, by its log's slope of -4 / level."""
    variance = y.var() / len(y)
    return stats.t(len(y), y.mean() - 4 * variance / y.mean(), variance**0.5)


@pytest.mark.parametrize("singly", [False, True])
def test_rewards_far_from_the_prior_are_not_taken_for_noise(singly):
    agent = pb.Agent(heavy_tailed, 2, seed=0)
    for part in np.split(Y, len(Y) if singly else 1):
        agent.update_batch([0] * len(part) + [1] * len(part), np.r_[part, part + 2000])
    assert set(agent.select_batch(size=200)) == {1}
    for draws, y in zip(agent.draw(size=2000).T, (Y, Y + 2000), strict=True):
        assert_follows(draws, level_law(y))


def test_nor_are_they_by_the_kernel():
    mcmc = MCMC(pb.SGLD(heavy_tailed), num_warmup=5, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), Y)
    assert_follows(np.asarray(mcmc.get_samples()["level"]), level_law(Y), 0.15)


def test_nor_in_a_hierarchy_whose_spread_could_stand_in_for_its_mean():
    def model(arm, n_arms, reward):
        mean = numpyro.sample("mean", dist.StudentT(3, 0, 2.5))
        spread = numpyro.sample("spread", dist.HalfCauchy(2.5))
        effects = numpyro.sample("effects", dist.Normal(mean, spread).expand([n_arms]))
        numpyro.sample("reward", dist.Normal(effects[arm], 1), obs=reward)

    agent, y = pb.Agent(model, 20, seed=0), np.random.default_rng(0).normal(1e4, 50, 20)
    agent.update_batch(range(20), y)
    assert_follows(agent.posterior(1000, 1).posterior["mean"].values[0], level_law(y), 0.15)


@pytest.mark.filterwarnings("ignore::ppl_bandits.SamplerWarning")
@pytest.mark.parametrize("reward", [0, 5])
def test_equal_rewards_under_an_unknown_noise_stop_no_decision(reward):
    agent = pb.Agent(heavy_tailed, 1, sampler=pb.samplers.SGLD(max_gradients=1000), seed=0)
    for _ in range(14):
        agent.update(agent.select(), reward)
    y = np.r_[np.full(14, reward), Y]
    agent.update_batch([0] * len(Y), Y)
    assert_follows(agent.draw(size=2000)[:, 0], level_law(y))


def test_a_posterior_that_lies_mostly_under_the_smallest_number():
    def model(reward):
        rate = numpyro.sample("rate", dist.Gamma(0.001, 0.001))
        numpyro.sample("reward", dist.Poisson(rate), obs=reward)

    agent = pb.Agent(model, 1, seed=0)
    for events, count in [(0, 0), (0, 100_000)]:
        agent.update_batch([0], [events], counts=[count])
        draws, law = agent.draw(size=8000)[:, 0], stats.gamma(0.001, scale=1 / (count + 0.001))
        for rate in (1e-20, 1e-7):
            assert_share(draws[::2] > rate, law.sf(rate))


@pytest.mark.parametrize("slope", [1e-4, 0.03, 0.4, 7.0])
def test_a_tail_keeps_its_mass_and_its_draws_follow_its_density(slope):
    tail, depths = Tail(-1, -55.0, slope), np.linspace(0, 40 / max(slope, 0.1), 4001)
    density = np.exp(jax.vmap(tail.log_density)(-55 - depths))
    assert np.trapezoid(density, depths) == pytest.approx(1 / slope, rel=1e-3)
    drawn = -55 - np.asarray(tail.gathered(jax.random.key(0), np.full(4000, -99.0)))
    assert_follows(drawn, stats.rv_histogram(((density[1:] + density[:-1]) / 2, depths)))


def test_a_pool_whose_moves_are_dear_is_moved_seldom():
    def model(context, reward):
        w = numpyro.sample("w", dist.Normal(0, 100).expand([2]))
        numpyro.sample("reward", dist.Bernoulli(logits=w[0] + w[1] * context), obs=reward)

    x, agent = np.random.default_rng(0).normal(size=5000), pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * 5000, np.zeros(5000), x)
    before = stack_of(agent).moved.moves.item()
    # A cheap pool serves at most 2,048 draws.
    for _ in range(25):
        agent.select_batch(x[:100])
    assert pool_of(agent).stats.rows_read == 5000
    assert stack_of(agent).moved.moves.item() == before


def test_precision_is_judged_only_once_a_posterior_is_proper(monkeypatch):
    def model(context, reward):
        w = numpyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        numpyro.sample("reward", dist.Normal(w[0] + w[1] * context, 1), obs=reward)

    # As the wild draws of an improper posterior can make it seem.
    monkeypatch.setattr(rounding, "_is_coarse", lambda *_: True)
    agent = pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * 4, np.ones(4), np.zeros(4))
    assert not agent._now.setup.is_float64
    agent.update_batch([0] * 12, np.ones(12), np.ones(12))
    assert agent._now.setup.is_float64
