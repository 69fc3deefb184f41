"""The default sampler on hierarchies, several modes, flat priors and walls."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.infer import MCMC
from scipy import stats

import ppl_bandits as pb
from tests.checks import SIGMAS, assert_follows, assert_share, law_on


def squared(reward):
    m = numpyro.sample("m", dist.Normal(0.3, 1))
    numpyro.sample("reward", dist.Normal(m**2, 1), obs=reward)


Y = np.random.default_rng(0).normal(2, 1, 1000)
# The modes are narrow and mirror each other, so only the prior tells them apart.
POSITIVE = 1 / (1 + np.exp(-0.6 * Y.mean() ** 0.5))


@pytest.mark.parametrize("singly", [False, True])
def test_two_modes_keep_their_shares(singly):
    agent = pb.Agent(squared, 1, seed=0)
    if singly:
        for reward in Y:
            agent.update(agent.select(), reward)
    else:
        agent.update_batch([0] * len(Y), Y)
    draws = agent.posterior(4000, 1).posterior["m"].values.ravel()
    assert_share(draws[::2] > 0, POSITIVE)
    assert_follows(abs(draws), stats.norm(Y.mean() ** 0.5, (4 * Y.sum()) ** -0.5), 0.15)


def test_the_kernel_jumps_between_them_too():
    mcmc = MCMC(pb.SGLD(squared), num_warmup=5, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), Y)
    assert_share(mcmc.get_samples()["m"][::2] > 0, POSITIVE)


def test_a_mode_that_early_rows_spoke_against_is_found_again():
    def model(context, reward):
        m = numpyro.sample("m", dist.Normal(0, 2))
        numpyro.sample("reward", dist.Normal(m**2 + context * m, 1), obs=reward)

    agent, rng = pb.Agent(model, 1, seed=0), np.random.default_rng(0)
    # Three rows rule out m = -2, and the many that follow favour it but little each.
    x = np.concatenate([np.zeros(20), np.ones(3), np.full(2000, 0.1)])
    y = 4 + x * np.where(np.arange(len(x)) < 23, 2, -2) + rng.normal(size=len(x)) * (x < 1)
    for part in np.split(np.arange(len(x)), [20, 23, *range(50, 2000, 50)]):
        agent.update_batch([0] * len(part), y[part], x[part])
    grid = np.linspace(-3, 3, 20_000)
    fit = stats.norm.logpdf(y[:, None], grid**2 + x[:, None] * grid).sum(axis=0)
    draws = agent.posterior(2000, 1).posterior["m"].values.ravel()
    assert_follows(draws, law_on(grid, fit + stats.norm.logpdf(grid, 0, 2)))


def schools(form):
    def model(arm, n_arms, context, reward):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        spread = numpyro.sample("spread", dist.HalfCauchy(5))
        if form == "centred":
            effect = numpyro.sample("effect", dist.Normal(mean, spread).expand([n_arms]))[arm]
        else:
            effect = mean + spread * numpyro.sample("raw", dist.Normal().expand([n_arms]))[arm]
        numpyro.sample("reward", dist.Normal(effect, context), obs=reward)

    return model


def log_spread_law(y, noise):
    """With the effects and their mean integrated out."""
    grid = np.linspace(-12, 6, 4000)
    precisions = 1 / (noise[:, None] ** 2 + np.exp(2 * grid))
    total, pull = precisions.sum(axis=0) + 1 / 25, y @ precisions
    fit = np.log(precisions).sum(axis=0) - np.log(total) - y**2 @ precisions + pull**2 / total
    return law_on(grid, fit / 2 + stats.halfcauchy.logpdf(np.exp(grid), scale=5) + grid)


@pytest.mark.parametrize("form", ["centred", "non-centred"])
def test_either_form_with_weak_rows_and_with_lopsided_ones(form):
    rng = np.random.default_rng(0)
    for noise in (np.full(8, 12.0), np.array([0.05, 0.1, 0.1, 1, 1, 10, 10, 10])):
        y, agent = rng.normal(4, np.hypot(noise, 2)), pb.Agent(schools(form), 8, seed=0)
        agent.update_batch(range(8), y, noise)
        found = agent.posterior(4000, 1)
        spread = found.posterior["spread"].values.ravel()
        assert_follows(np.log(spread), log_spread_law(y, noise), 0.15)
        assert found.sample_stats["n_steps"].mean() < 400


def test_an_improper_posterior_says_so_and_then_recovers():
    def model(reward):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
        numpyro.sample("reward", dist.Normal(mu, sigma), obs=reward)

    agent, y = pb.Agent(model, 1, seed=0), np.random.default_rng(0).normal(3, 1, 200)
    with pytest.warns(pb.SamplerWarning, match="improper"):
        agent.select()
    for reward in y:
        agent.update(0, reward)
    # With so wide a prior on mu, the variance is an inverse gamma.
    law = stats.invgamma((len(y) - 2) / 2, scale=len(y) * y.var() / 2)
    assert_follows(agent.posterior(3000, 1).posterior["sigma"].values.ravel() ** 2, law)


def test_flat_weights_are_improper_while_features_are_collinear():
    def model(context, reward):
        w = numpyro.sample("w", dist.ImproperUniform(constraints.real, (), (2,)))
        numpyro.sample("reward", dist.Normal(context @ w, 1), obs=reward)

    agent, y = pb.Agent(model, 1, seed=0), np.random.default_rng(0).normal(size=30)
    agent.update_batch([0] * 30, y, np.tile([1.0, 2.0], (30, 1)))
    with pytest.warns(pb.SamplerWarning, match="improper"):
        agent.posterior(10, 1)
    agent.update(0, 5.0, [1.0, 0.0])
    assert_follows(agent.draw([1.0, 0.0], size=3000)[:, 0], stats.norm(5, 1))


def test_divergences_at_a_wall_warn_and_the_advice_suits_the_model():
    def model(reward):
        high = numpyro.sample("high", dist.LogNormal(0, 1))
        numpyro.sample("reward", dist.Uniform(0, high), obs=reward)

    agent = pb.Agent(model, 1, sampler=pb.samplers.SGLD(max_gradients=256), seed=0)
    # Nearer the prior's middle, the wall stops half of the chains, and that is an error.
    agent.update(0, 0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stats_ = agent.posterior(200, 1).sample_stats
    assert stats_["diverged"].any()
    assert any("diverging" in str(warning.message) for warning in caught)
    assert not any("centred" in str(warning.message) for warning in caught)


def test_a_posterior_on_which_no_chain_can_move_is_not_served():
    def model(reward):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        # Finite wherever a chain lies, but with a gradient that sends it off at any step.
        jolt = 1e17 * (mean - jax.lax.stop_gradient(mean)) * jnp.sign(jnp.sin(1e4 * mean))
        numpyro.sample("reward", dist.Normal(mean + jolt * reward, 1), obs=reward)
        numpyro.deterministic("value", mean)

    agent = pb.Agent(model, 1, sampler=pb.samplers.SGLD(max_gradients=64), seed=0)
    agent.update_batch([0] * 50, np.ones(50))
    with pytest.raises(pb.SamplerError, match="do not follow the posterior"):
        agent.select()


def test_a_horseshoe_with_one_row_a_feature():
    def model(context, reward):
        local = numpyro.sample("local", dist.HalfCauchy(1).expand([4]))
        w = numpyro.deterministic(
            "w", 0.1 * local * numpyro.sample("raw", dist.Normal().expand([4]))
        )
        numpyro.sample("reward", dist.Normal(context @ w, 1), obs=reward)

    agent, y = pb.Agent(model, 1, seed=0), np.array([0.0, 3.0, 4.0, 30.0])
    agent.update_batch([0] * 4, y, np.eye(4))
    draws = np.log(agent.posterior(4000, 1).posterior["local"].values[0, :, 0])
    grid = np.linspace(-14, 16, 4000)
    for own, reward in zip(draws.T, y, strict=True):
        fit = stats.norm.logpdf(reward, 0, np.hypot(1, 0.1 * np.exp(grid)))
        law = law_on(grid, fit + stats.halfcauchy.logpdf(np.exp(grid)) + grid)
        assert abs(own.mean() - law.mean()) < SIGMAS * law.std() / 3000**0.5
        assert_follows(own, law, 0.15)
