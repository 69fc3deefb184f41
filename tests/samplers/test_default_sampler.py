"""The default sampler against closed forms and NUTS, with nothing tuned."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit

import ppl_bandits as pb
from benchmarks import truth
from models import hierarchical_clicks
from tests.checks import assert_follows, assert_same_law


@pytest.mark.parametrize("name", ["normal", "clicks"])
def test_conjugate_models_at_every_scale_singly_and_in_bulk(name):
    case, rng = truth.CONJUGATE[name], np.random.default_rng(0)
    rewards = [case.rewards(rng, scale, 1300) for scale in case.scales]
    agent = pb.Agent(case.model, 3, arm_params={"scale": case.scales}, seed=0)
    seen = 0
    for n, singly in [(0, True), (3, True), (40, True), (1200, False), (1300, True)]:
        for arm, y in enumerate(rewards):
            for piece in np.split(y[seen:n], max(n - seen, 1) if singly else 1):
                agent.update_batch([arm] * len(piece), piece)
        seen, draws = n, agent.draw(size=5000)
        for arm, scale in enumerate(case.scales):
            assert_follows(draws[:, arm], case.posterior(rewards[arm][:n], scale))


@pytest.mark.parametrize("name", ["normal", "clicks"])
def test_a_million_observations(name):
    case, rng = truth.CONJUGATE[name], np.random.default_rng(1)
    rewards = [case.rewards(rng, scale, 1000) for scale in case.scales]
    agent = pb.Agent(case.model, 3, arm_params={"scale": case.scales}, seed=0)
    agent.update_batch(np.repeat(range(3), 1000), np.concatenate(rewards), counts=[1000] * 3000)
    for arm, scale in enumerate(case.scales):
        law = case.posterior(np.repeat(rewards[arm], 1000), scale)
        assert truth.w2_to_law(agent.draw(size=5000)[:, arm], law) < 0.1


def test_a_gaussian_posterior_costs_two_gradients_a_draw():
    agent = pb.Agent(truth.normal, 3, arm_params={"scale": [1, 1, 1]}, seed=0)
    agent.update_batch([0] * 100, np.arange(100.0))
    assert agent.posterior(50, 1).sample_stats["n_steps"].max() == 2


def test_float32_that_cannot_resolve_the_posterior_is_reported():
    agent = pb.Agent(truth.normal, 3, arm_params={"scale": [1, 1, 1]}, seed=0)
    agent.update_batch([1], [1e4], counts=[10**6])
    with pytest.warns(pb.SamplerWarning) as caught:
        agent.draw()
    assert any("Arm 1" in str(w.message) and "JAX_ENABLE_X64" in str(w.message) for w in caught)


def test_and_float64_then_resolves_it():
    with jax.enable_x64(True):
        agent = pb.Agent(truth.normal, 1, arm_params={"scale": [1.0]}, seed=0)
        agent.update_batch([0], [1e4], counts=[10**6])
        draws = agent.draw(size=3000)[:, 0]
    assert_follows(draws, truth.CONJUGATE["normal"].posterior(np.full(10**6, 1e4), 1))


def lopsided_clicks(n):
    rng = np.random.default_rng(0)
    arms = rng.choice(8, n, p=[0.93] + [0.01] * 7)
    return arms, 1.0 * (rng.random(n) < expit(rng.normal(-3, 0.5, 8))[arms])


def test_hierarchical_clicks_against_nuts():
    arms, y = lopsided_clicks(2000)
    agent = pb.Agent(hierarchical_clicks.model, 8, seed=0)
    agent.update_batch(arms[:1800], y[:1800])
    for arm, reward in zip(arms[1800:], y[1800:], strict=True):
        agent.select()
        agent.update(arm, reward)
    totals = {"trials": np.bincount(arms), "successes": np.bincount(arms, y)}
    reference = truth.nuts(truth.binomial_hierarchy, 4000, thinning=5, target_accept_prob=0.95)
    assert_same_law(agent.draw(size=4000), expit(reference(0, **totals)["logit"]))
    assert agent.posterior(10, 1).posterior["logit"].dims == ("chain", "draw", "arm")


def test_a_chain_starved_of_effort_warns():
    agent = pb.Agent(hierarchical_clicks.model, 8, sampler=pb.samplers.ULA(max_gradients=4), seed=0)
    agent.update_batch([0, 0, 1], [0, 1, 0], counts=[95_000, 5000, 10])
    with pytest.warns(pb.SamplerWarning, match='mixes slowly.*sampler="nuts"'):
        draws = agent.draw(size=2000)
    assert truth.lag_one(draws).max() > 0.5


def test_a_batch_that_cannot_represent_the_rows_warns():
    def median(reward):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
        numpyro.sample("reward", dist.Laplace(centre, 1), obs=reward)

    agent = pb.Agent(median, 1, seed=0)
    agent.update_batch([0] * 3000, np.random.default_rng(0).laplace(size=3000))
    with pytest.warns(pb.SamplerWarning) as caught:
        agent.draw()
    assert any("does not represent the rows" in str(warning.message) for warning in caught)


def test_case_7_constrained_latents_on_one_row():
    def model(context, reward):
        slope = numpyro.sample("slope", dist.Beta(10, 10))
        noise = numpyro.sample("noise", dist.Gamma(90, 80))
        numpyro.sample("reward", dist.Normal(slope * context, noise), obs=reward)

    agent = pb.Agent(model, 1, seed=0)
    agent.update(0, 2.5, 3.0)
    ours = agent.posterior(4000, 1).posterior
    assert ((ours["slope"] > 0) & (ours["slope"] < 1) & (ours["noise"] > 0)).all()

    # Rejection sampling from the prior is exact, and much quicker to run than NUTS.
    rng = np.random.default_rng(0)
    slope, noise = rng.beta(10, 10, 20_000), rng.gamma(90, 1 / 80, 20_000)
    kept = rng.random(20_000) < stats.norm.pdf(2.5, 3 * slope, noise)
    assert_same_law(ours["slope"].values.ravel(), slope[kept])
    assert_same_law(ours["noise"].values.ravel(), noise[kept])


def test_case_8_linear_model_has_the_right_width():
    def model(context, reward):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        with numpyro.plate("rows", len(reward)):
            numpyro.sample("reward", dist.Normal(slope * context, 1), obs=reward)

    y = np.random.default_rng(0).normal(0.7, 1, 400)
    agent = pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * 400, y, np.ones(400))
    assert_follows(agent.draw(1.0, size=5000)[:, 0], stats.norm(y.sum() / 401, 401**-0.5))
