"""What is particular to each sampler other than the default."""

import numpy as np
import pytest
from numpyro.infer import AIES, NUTS, BarkerMH
from scipy import stats

import ppl_bandits as pb
from benchmarks import truth
from ppl_bandits.samplers.registry import resolve
from tests.checks import assert_follows

S = pb.samplers
REWARDS = np.random.default_rng(0).normal(size=10_000)


def loaded(sampler, n, model=None):
    agent = pb.Agent(model or pb.families.Gaussian(), 1, sampler=sampler, seed=0)
    agent.update_batch([0] * n, REWARDS[:n])
    return agent


def test_names_come_from_entry_points():
    names = ["sgld", "ula", "sgld-paper", "ula-paper", "nuts", "laplace", "exact"]
    classes = [S.SGLD, S.ULA, S.PaperSGLD, S.PaperULA, S.NUTS, S.Laplace, S.Exact]
    assert [type(resolve(name)) for name in names] == classes
    assert resolve(BarkerMH) == S.Kernel(BarkerMH)
    assert resolve(pb.SGLD) == S.SGLD()


def test_a_kernel_that_takes_only_a_model_and_has_no_refresh():
    class ModelOnly(BarkerMH):
        def __init__(self, model):
            super().__init__(model)

    draws = loaded(ModelOnly, 50).draw(size=2000)[:, 0]
    assert_follows(draws, stats.norm(REWARDS[:50].sum() / 51, 51**-0.5))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: resolve("sgdl"), "No sampler is named 'sgdl'.*sgld"),
        (lambda: resolve(NUTS(truth.clicks)), "not NUTS\\(model\\)"),
        (lambda: S.SGLD(batch_size=1), "batch_size"),
        (lambda: S.SGLD(pool_size=8), "pool_size"),
        (lambda: S.SGLD(precondition=False), "needs a step_size"),
        (lambda: S.SGLD(step_size=2), "at most 1"),
        (lambda: S.PaperSGLD(m=1), "L is missing"),
        (lambda: S.PaperULA(m=2, L=1, nu=1), "m cannot exceed L"),
        (lambda: loaded(S.Exact(gamma=0), 1), "gamma must be above 0"),
        (lambda: loaded(S.Exact(gamma=[1, 2]), 1), "gamma must have a numeric entry for each"),
        (lambda: loaded(S.Exact(gamma=[1]), 1, pb.families.LinearArms([[1]])), "joint model"),
        (lambda: loaded("exact", 1, lambda reward: truth.normal(reward, 1.0)), "pb.families"),
        (lambda: loaded(AIES, 1), "needs many chains"),
    ],
)
def test_bad_options_are_refused(build, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        build()


def euler_variance(step, precision, gradient_variance=0.0):
    """The stationary variance of a linear Euler chain."""
    return (2 * step + step**2 * gradient_variance) / (1 - (1 - step * precision) ** 2)


@pytest.mark.parametrize("n", [100, 10_000])
def test_the_papers_sgld_stops_concentrating_just_as_its_constants_predict(n):
    variance = euler_variance(1 / (32 * n), n + 1, n**2 * REWARDS[:n].var() / 32) + 1 / n
    draws = loaded("sgld-paper", n).draw(size=4001)[1:, 0]
    assert_follows(draws, stats.norm(REWARDS[:n].sum() / (n + 1), np.sqrt(variance)))


@pytest.mark.parametrize("sampler", [S.PaperULA, S.PaperSGLD])
def test_the_theorems_constants(sampler):
    n, m, smoothness, nu = 20, 0.9, 1.1, 1.0
    step = m / (32 * n * (smoothness + smoothness / n) ** 2)
    gamma = nu * m**2 / (32 * (16 * smoothness * nu * m + 4 * smoothness**3))
    variance = euler_variance(step, n + 1) + 1 / (n * smoothness * gamma)
    draws = loaded(sampler(m=m, L=smoothness, nu=nu), n).draw(size=2000)[:, 0]
    assert_follows(draws, stats.norm(REWARDS[:n].sum() / (n + 1), np.sqrt(variance)))


def test_output_noise_adds_the_posteriors_variance_over_gamma():
    draws = loaded(S.ULA(output_noise=True, gamma=0.5), 50).draw(size=4000)[:, 0]
    assert_follows(draws, stats.norm(REWARDS[:50].sum() / 51, np.sqrt(3 / 51)))


@pytest.mark.parametrize("noise_sd", [0.001, 0.12])
def test_a_diverged_chain_is_reported_and_decides_nothing(noise_sd):
    agent = loaded("sgld-paper", 100, pb.families.Gaussian(noise_sd=noise_sd))
    with pytest.raises(pb.SamplerError, match="Arm 0: the sampler diverged"):
        agent.select()


def test_laplace_warns_where_it_is_wrong():
    agent = pb.Agent(pb.families.Bernoulli(), 1, sampler="laplace", seed=0)
    agent.update_batch([0], [0], counts=[100])
    with pytest.warns(pb.SamplerWarning, match="too far from a Gaussian"):
        draws = agent.draw(size=5000)[:, 0]
    assert truth.w2_to_law(draws, stats.beta(1, 101)) > 0.5
