"""Stochastic gradients are used where they pass their audit, and never cost accuracy."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.langevin import estimator
from tests.checks import assert_follows, law_on

Y = np.random.default_rng(0).laplace(size=3000)
GRID = np.linspace(-0.2, 0.2, 2001)


def fitted(model, rewards=Y):
    agent = pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * len(rewards), rewards)
    return agent


def batch_of(agent):
    return agent._now.bandit.posteriors.pools[0].chains.anchor.batch


def median(reward):
    centre = numpyro.sample("centre", dist.Normal(0, 10))
    numpyro.sample("reward", dist.Laplace(centre, 1), obs=reward)


MEDIAN = law_on(GRID, -np.abs(Y - GRID[:, None]).sum(axis=1))


def test_a_smooth_likelihood_needs_only_the_first_batch():
    def robust(reward):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
        numpyro.sample("reward", dist.StudentT(4, centre), obs=reward)

    agent, law = fitted(robust), law_on(GRID, stats.t(4).logpdf(Y - GRID[:, None]).sum(axis=1))
    assert_follows(agent.draw(size=4000)[:, 0], law)
    assert batch_of(agent) == 32


def test_a_kinked_likelihood_gets_more_rows_and_is_right():
    agent = fitted(median)
    assert_follows(agent.draw(size=4000)[:, 0], MEDIAN)
    assert batch_of(agent) > 32


@pytest.mark.filterwarnings("ignore::ppl_bandits.SamplerWarning")
def test_with_no_audit_it_would_be_wrong(monkeypatch):
    monkeypatch.setattr(estimator, "_TOLERANCE", 1e6)
    with pytest.raises(AssertionError):
        assert_follows(fitted(median).draw(size=4000)[:, 0], MEDIAN)


def test_jumps_in_the_likelihood_count_though_no_gradient_shows_them():
    def stepped(reward):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
        numpyro.sample("reward", dist.Normal(centre, 1), obs=reward)
        numpyro.factor("jump", jnp.where(reward > centre, 0.02, 0))

    residuals = Y - GRID[:, None]
    law = law_on(GRID, (0.02 * (residuals > 0) - residuals**2 / 2).sum(axis=1))
    assert_follows(fitted(stepped).draw(size=4000)[:, 0], law)
