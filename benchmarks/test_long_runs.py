"""Statistical tests that take too long for CI. `make test-long` runs them."""

import os
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit

import ppl_bandits as pb
from benchmarks import truth
from models import hierarchical_clicks, hierarchical_clicks_centred, hierarchical_scores
from tests import test_default_sampler as quick
from tests.checks import assert_follows, assert_same_law


@pytest.mark.parametrize("name", ["unknown noise", "counts", "waits"])
def test_the_other_conjugate_models(name):
    quick.test_conjugate_models_at_every_scale_singly_and_in_bulk(name)


def test_a_million_counts():
    quick.test_a_million_observations("counts")


def test_the_first_draw_after_a_huge_surprise_is_right():
    agent = pb.Agent(truth.waits, 3, arm_params={"scale": [1, 1, 1]}, seed=0)
    rewards = np.append(np.random.default_rng(0).exponential(size=500), 1e5)
    agent.update_batch([0] * 500, rewards[:-1])
    agent.update(0, rewards[-1])
    firsts = np.array([agent.draw()[0, 0] for _ in range(1000)])
    assert_follows(firsts, truth.CONJUGATE["waits"].posterior(rewards, 1))


def test_logistic_regression_against_nuts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 10))
    y = 1.0 * (rng.random(600) < expit(x @ rng.normal(size=10)))
    agent = pb.Agent(truth.logistic, 1, seed=0)
    for row, reward in zip(x, y, strict=True):
        agent.update(0, reward, row)
    reference = truth.nuts(truth.logistic, 4000, thinning=2)(0, context=x, reward=y)
    assert_same_law(agent.posterior(4000, 1).posterior["w"].values[0, :, 0], reference["w"])


def test_a_rough_chain_catches_up_after_many_updates_with_no_draw_between():
    agent = pb.Agent(hierarchical_clicks.model, 8, seed=0)
    y = np.random.default_rng(0).random(3000) < np.where(np.arange(3000) < 1000, 0.03, 0.2)
    agent.update_batch([0] * 1000, y[:1000])
    agent.select()
    assert agent._now.bandit.state[0].chain.learning
    for reward in y[1000:]:
        agent.update(0, reward)
    firsts = np.array([agent.draw()[0, 0] for _ in range(100)])
    # With 400 clicks the prior moves this arm's rate by about a tenth of its sd.
    assert_follows(firsts, stats.beta(y.sum(), 3000 - y.sum()))


def test_a_non_centred_hierarchy_of_scores_is_right_and_stays_cheap():
    rng = np.random.default_rng(0)
    arms = rng.choice(6, 3000, p=[0.95] + [0.01] * 5)
    y = rng.normal(0, 0.5, 6)[arms] + rng.normal(size=3000)
    agent = pb.Agent(hierarchical_scores.model, 6, seed=0)
    agent.update_batch(arms[:-50], y[:-50])
    anchors = set()
    for arm, reward in zip(arms[-50:], y[-50:], strict=True):
        agent.select()
        agent.update(arm, reward)
        anchors.add(agent._now.bandit.state[0].summary.anchor.set_at.item())
    assert_same_law(agent.draw(size=3000), truth.normal_hierarchy_gains(0, arms, y, 3000))
    # Instalments need 21 updates for a new anchor. More anchors would mean passes over all rows.
    assert len(anchors) <= 4

    # A million more observations of one arm must leave the others their place in the batch.
    more = rng.normal(y[arms == 0].mean(), 1, 500)
    agent.update_batch([0] * 500, more, counts=[2000] * 500)
    assert (
        np.bincount(agent._now.bandit.state[0].summary.batch.data["arm"][0], minlength=6).min() > 1
    )


def test_newton_finds_no_mode_in_a_centred_funnel():
    agent = pb.Agent(hierarchical_clicks_centred.model, 8, sampler="laplace", seed=0)
    for clicks in range(30):
        agent.update_batch([0, 0, 1], [0, 1, 0], counts=[30, clicks % 3, 1])
        assert agent._now.bandit.state[0].roughness == np.inf


def test_parallel_chains():
    script = """
from tests.langevin.test_kernels import *
assert jax.local_device_count() == 2
run = mcmc(pb.SGLD(regression), num_chains=2, chain_method="parallel")
run.run(jax.random.PRNGKey(0), jax.numpy.asarray(X), np.ones(2), y=Y)
assert_right(run.get_samples()["beta"], X, Y)
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    )


def test_exact_draws_pass_in_95_of_100_seeds():
    # A skewed posterior beside a prior, on the fewest draws allowed.
    agent = pb.Agent(pb.families.Bernoulli(), 2, sampler="exact")
    agent.update_batch([0, 0], [0, 1], counts=[99, 1])
    assert sum(pb.diagnose(agent, draws=1000, seed=seed).ok for seed in range(100)) >= 95


def test_tuning_with_a_numpyro_model_of_heavy_tailed_scores():
    def scores(reward):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
        numpyro.sample("reward", dist.StudentT(3, centre), obs=reward)

    rng, method = np.random.default_rng(0), pb.tuning.DTTTS(model=scores, cap=6)
    found = pb.tuning.maximize(
        lambda config: config["x"] + rng.standard_t(3),
        {"x": range(6)},
        budget=120,
        method=method,
        seed=0,
    )
    assert found.best_config == {"x": 5} and found.configs["evaluations"].iloc[0] > 40
