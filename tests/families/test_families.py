"""Each family's closed form against quadrature of its own NumPyro model."""

import jax
import numpy as np
import pytest
from numpyro.infer.util import potential_energy
from scipy import special, stats
from scipy.special import softmax

import ppl_bandits as pb
from ppl_bandits.agent.access import snapshot
from ppl_bandits.families.gamma import log_gamma
from tests.checks import SIGMAS, assert_follows

F = pb.families
RNG = np.random.default_rng(0)
CASES = {
    "gaussian": (F.Gaussian(1, 2, 0.5), {"reward": RNG.normal(size=6)}),
    "bernoulli": (F.Bernoulli(2, 3), {"reward": np.array([0.0, 1, 1, 0, 0, 0])}),
    "poisson": (F.Poisson(2, 0.5), {"reward": np.array([0.0, 4, 1, 3, 7, 2])}),
    "normal-inverse-gamma": (F.NormalInverseGamma(1, 2, 3, 4), {"reward": RNG.normal(2, 1, 6)}),
    "linear": (
        F.LinearGaussian(2, 0.7),
        {"reward": RNG.normal(size=6), "context": RNG.normal(size=(6, 2))},
    ),
    "linear arms": (
        F.LinearArms([[1, 0], [0.5, 1]], 2, [0.7, 1.5]),
        {"reward": RNG.normal(size=6), "arm": np.array([0, 1, 1, 0, 1, 1])},
    ),
}


@pytest.mark.parametrize("gamma", [1.0, 0.6])
@pytest.mark.parametrize("name", CASES)
def test_the_closed_form_is_the_models_posterior(name, gamma):
    family, data = CASES[name]
    agent = pb.Agent(family, 2, sampler=pb.samplers.Exact(gamma=gamma), seed=0)
    arms, contexts = data.get("arm", np.zeros(6, int)), data.get("context")
    for part in (slice(2), slice(2, 6)):
        agent.update_batch(
            arms[part], data["reward"][part], None if contexts is None else contexts[part]
        )

    bandit = snapshot(agent)[1]
    density = bandit.model.density
    z = bandit.served_draws(np.random.default_rng(0), 20_000)[:, 0]

    axes = np.meshgrid(*[np.linspace(-12, 12, 801)] * density.dim)
    grid = np.stack(axes, axis=-1).reshape(-1, density.dim)
    energy = jax.jit(jax.vmap(lambda z: potential_energy(family, (), data, density.unflatten(z))))
    weights = softmax(-gamma * np.asarray(energy(grid), float))
    for moment in (lambda z: z, np.square, lambda z: z * z[:, ::-1]):
        error = moment(z).std(axis=0) / np.sqrt(len(z))
        assert np.all(np.abs(moment(z).mean(axis=0) - weights @ moment(grid)) < SIGMAS * error)


def test_a_large_mean_does_not_swamp_a_small_variance():
    y = RNG.normal(1000, 0.5, 2000).astype(np.float32).astype(float)
    agent = pb.Agent(F.NormalInverseGamma(1000, 1e-3), 2, sampler="exact", seed=0)
    agent.update_batch([0] * 2000, y)
    variance = agent.posterior(4000, 1).posterior["variance"].values[0, :, 0]
    assert_follows(variance, stats.invgamma(1002, scale=1 + 1000 * y.var()))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: F.Gaussian(prior_sd=0), "prior_sd must be above 0"),
        (lambda: F.Bernoulli(alpha="one"), "alpha must be numeric"),
        (lambda: F.LinearArms([1, 2]), "matrix"),
        (lambda: pb.Agent(F.Poisson(shape=[1, 2]), 3), "shape must be a number or have one entry"),
        (lambda: pb.Agent(F.LinearArms(np.eye(2)), 3), "each of the 3 arms"),
        (lambda: pb.Agent(F.LinearGaussian(), 2).select(1.0), "vector of features"),
    ],
)
def test_bad_constants(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.parametrize("on_host", [False, True])
def test_log_gamma_has_the_gamma_law(on_host):
    shapes, size = np.float32([0.001, 0.3, 1, 1.5, 7, 300, 1e6]), 100_000
    draw = log_gamma if on_host else jax.jit(log_gamma, static_argnums=2)
    random = np.random.default_rng(0) if on_host else jax.random.key(0)
    logs = draw(random, shapes, (size,))
    for shape, drawn in zip(shapes.astype(float), np.asarray(logs, float).T, strict=True):
        assert stats.kstest(drawn, stats.loggamma(shape).cdf).pvalue > 0.001
        assert abs(drawn.mean() - special.digamma(shape)) < 4 * drawn.std() / size**0.5
    assert np.isnan(draw(random, np.array(np.nan), ()))
