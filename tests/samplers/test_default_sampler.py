"""The default sampler against closed forms and NUTS, with nothing tuned."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit

import ppl_bandits as pb
from benchmarks import truth
from models import hierarchical_clicks, hierarchical_scores
from tests.checks import assert_follows, assert_same_law, law_on
from tests.pools import pool_of, stack_of


@pytest.mark.parametrize("name", truth.CONJUGATE)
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


@pytest.mark.parametrize("name", ["normal", "clicks", "counts"])
def test_a_million_observations(name):
    case, rng = truth.CONJUGATE[name], np.random.default_rng(1)
    rewards = [case.rewards(rng, scale, 1000) for scale in case.scales]
    agent = pb.Agent(case.model, 3, arm_params={"scale": case.scales}, seed=0)
    agent.update_batch(np.repeat(range(3), 1000), np.concatenate(rewards), counts=[1000] * 3000)
    for arm, scale in enumerate(case.scales):
        law = case.posterior(np.repeat(rewards[arm], 1000), scale)
        assert truth.w2_to_law(agent.draw(size=5000)[:, arm], law) < 0.1


def test_a_gaussian_posterior_costs_two_gradients_a_move():
    agent = pb.Agent(truth.normal, 3, arm_params={"scale": [1, 1, 1]}, seed=0)
    agent.update_batch([0] * 100, np.arange(100.0))
    assert agent.posterior(50, 1).sample_stats["n_steps"].max() == 2


def test_a_posterior_that_float32_cannot_resolve_is_drawn_in_float64():
    agent = pb.Agent(truth.normal, 3, arm_params={"scale": [1, 1, 1]}, seed=0)
    agent.update_batch([1], [1e4], counts=[10**6])
    draws = agent.draw(size=3000)[:, 1]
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


def test_a_pool_starved_of_effort_warns():
    agent = pb.Agent(hierarchical_clicks.model, 8, sampler=pb.samplers.ULA(max_gradients=4), seed=0)
    agent.update_batch([0, 0, 1], [0, 1, 0], counts=[95_000, 5000, 10])
    with pytest.warns(pb.SamplerWarning) as caught:
        draws = agent.draw(size=2000)
    assert any("mixes slowly" in str(warning.message) for warning in caught)
    assert truth.lag_one(draws).max() > 0.5


def test_the_first_draw_after_a_huge_surprise_is_right():
    agent = pb.Agent(truth.waits, 150, arm_params={"scale": np.ones(150)}, seed=0)
    rewards = np.append(np.random.default_rng(0).exponential(size=50), 1e5)
    for arm in agent.arms:
        agent.update_batch([arm] * 50, rewards[:-1])
        agent.update(arm, rewards[-1])
    assert_follows(agent.draw()[0], truth.CONJUGATE["waits"].posterior(rewards, 1))


@pytest.mark.parametrize("name", ["unknown noise", "clicks"])
def test_the_weighted_pools_that_decisions_use_follow_the_posterior(name):
    # Many arms with the same rows give independent draws, each from a pool between two moves.
    case, arms = truth.CONJUGATE[name], 300
    scale = case.scales[1]
    agent = pb.Agent(case.model, arms, arm_params={"scale": [scale] * arms}, seed=0)
    rewards = case.rewards(np.random.default_rng(0), scale, 30)
    for n, reward in enumerate(rewards, 1):
        for arm in range(arms):
            agent.update(arm, reward)
        if n in (1, 2, 5, 12, 30):
            draws = np.concatenate([agent.draw()[0] for _ in range(3)])
            assert_follows(draws, case.posterior(rewards[:n], scale))


def logistic_rows(size, features):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, features))
    return x, 1.0 * (rng.random(size) < expit(x @ rng.normal(size=features)))


def test_the_readmes_model_row_by_row_against_nuts():
    (x, y), agent = logistic_rows(1500, 10), pb.Agent(truth.logistic, 1, seed=0)
    for row, reward in zip(x, y, strict=True):
        agent.update(agent.select(row), reward, row)
    reference = truth.nuts(truth.logistic, 4000, thinning=2)(0, context=x, reward=y)
    assert_same_law(agent.posterior(4000, 1).posterior["w"].values[0, :, 0], reference["w"])
    # So many rows are past the batch, which has passed its audit.
    assert pool_of(agent).reference.batch < 1000


def test_the_readmes_model_in_a_simulation_is_calibrated():
    agent = pb.Agent(truth.logistic, 2, seed=0)
    world = pb.envs.FromModel(truth.logistic, 2, context=lambda key: jax.random.normal(key, (3,)))
    assert pb.diagnostics.calibration(agent, world, horizon=60, runs=200).ok


def test_a_non_centred_hierarchy_of_scores_with_one_busy_arm():
    rng = np.random.default_rng(0)
    arms = rng.choice(6, 20_000, p=[0.99] + [0.002] * 5)
    y = rng.normal(0, 0.5, 6)[arms] + rng.normal(size=len(arms))
    agent = pb.Agent(hierarchical_scores.model, 6, seed=0)
    agent.update_batch(arms[:-50], y[:-50])
    for arm, reward in zip(arms[-50:], y[-50:], strict=True):
        agent.select()
        agent.update(arm, reward)
    assert_same_law(agent.draw(size=3000), truth.normal_hierarchy_gains(0, arms, y, 3000))


def test_a_slow_scale_among_many_parameters_is_not_biased_by_its_own_mass_matrix():
    def groups(arm, n_arms, reward):
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        offset = numpyro.sample("offset", dist.Normal(0, 1).expand([n_arms]))
        numpyro.sample("reward", dist.Normal(spread * offset[arm], 1), obs=reward)

    rng, arms = np.random.default_rng(0), np.arange(900) % 90
    y = rng.normal(0, 0.4, 90)[arms] + rng.normal(size=900)
    agent = pb.Agent(groups, 90, seed=0)
    agent.update_batch(arms, y)
    # Given the spread, the groups' means are independent normals.
    grid, means = np.linspace(0.01, 1.2, 2000), np.bincount(arms, y) / 10
    fit = stats.norm.logpdf(means[:, None], 0, (grid**2 + 0.1) ** 0.5).sum(axis=0) - grid**2 / 2
    draws = agent.posterior(12_000, 1).posterior["spread"].values.ravel()
    assert_follows(draws, law_on(grid, fit))


def test_a_subclass_that_changes_draw_is_obeyed():
    class Shifted(pb.samplers.Exact):
        def draw(self, key, state, target, rows):
            state, z, info = super().draw(key, state, target, rows)
            return state, z + 100, info

    assert pb.Agent(pb.families.Gaussian(), 1, sampler=Shifted(), seed=0).draw().item() > 90


def test_constrained_latents_on_one_row():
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


def test_linear_model_has_the_right_width():
    def model(context, reward):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        with numpyro.plate("rows", len(reward)):
            numpyro.sample("reward", dist.Normal(slope * context, 1), obs=reward)

    y = np.random.default_rng(0).normal(0.7, 1, 400)
    agent = pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * 400, y, np.ones(400))
    assert_follows(agent.draw(1.0, size=5000)[:, 0], stats.norm(y.sum() / 401, 401**-0.5))


def test_few_rows_weigh_the_pools_of_a_model_that_has_no_translation():
    def model(reward, noise):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        # Sorting one number changes nothing, but NumPy's translation does not know it.
        numpyro.sample("reward", dist.Normal(jnp.sort(mean * jnp.ones(2))[0], noise), obs=reward)

    noises, rewards = np.array([3.0, 4.0, 5.0]), np.array([2.0, -3.0, 4.0, 1.0])
    agent = pb.Agent(model, 3, arm_params={"noise": noises}, seed=0)
    before = stack_of(agent)
    agent.update_batch(arms := np.array([2, 0, 2, 1]), rewards)
    assert not agent._now.running.evaluator.programs.log_likelihood.is_translated
    for arm, noise in enumerate(noises):
        z = before.positions(arm)
        likelihoods = stats.norm.pdf(rewards[arms == arm], z, noise).prod(axis=1)
        expected = likelihoods / likelihoods.sum()
        np.testing.assert_allclose(stack_of(agent).weights_of(arm), expected, rtol=1e-4)
