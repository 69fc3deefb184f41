"""Stochastic gradients are used where they pass their audit, and never cost accuracy."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.smc import control_variate
from tests.checks import assert_follows, law_on
from tests.smc.numpy_model import NumpyModel, Run

Y = np.random.default_rng(0).laplace(size=3000)
GRID = np.linspace(-0.2, 0.2, 2001)


def robust(z, rows):
    residuals = rows - z
    return -2.5 * np.log1p(residuals**2 / 4), (5 * residuals / (4 + residuals**2))[:, None]


def median(z, rows):
    return -abs(rows - z), np.sign(rows - z)[:, None]


def fitted(of_rows):
    return Run(NumpyModel(of_rows, [10.0]), [Y])


def posterior(of_rows):
    log_prior = stats.norm.logpdf(GRID, 0, 10)
    return law_on(GRID, of_rows(GRID[None], Y[:, None])[0].sum(axis=0) + log_prior)


def test_a_smooth_likelihood_needs_only_the_first_batch():
    run = fitted(robust)
    run.recipe.model.rows_read = 0
    assert_follows(run.draws()[0, 0], posterior(robust))
    assert run.pools[0].reference.batch == 32
    # Sixteen moves read fewer rows than two gradients of all of them would.
    assert run.recipe.model.rows_read < 2 * len(Y)


def test_a_kinked_likelihood_gets_more_rows_and_is_right():
    run = fitted(median)
    assert_follows(run.draws()[0, 0], posterior(median))
    assert run.pools[0].reference.batch > 32


def test_with_no_audit_it_would_be_wrong(monkeypatch):
    monkeypatch.setattr(control_variate, "_TOLERANCE", 1e6)
    with pytest.raises(AssertionError):
        assert_follows(fitted(median).draws()[0, 0], posterior(median))


def test_jumps_in_the_likelihood_count_though_no_gradient_shows_them():
    # Jumps make the steps short and many, which takes NumPy too long.
    def stepped(reward):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
        numpyro.sample("reward", dist.Normal(centre, 1), obs=reward)
        numpyro.factor("jump", jnp.where(reward > centre, 0.02, 0))

    agent, residuals = pb.Agent(stepped, 1, seed=0), Y - GRID[:, None]
    agent.update_batch([0] * len(Y), Y)
    law = law_on(GRID, (0.02 * (residuals > 0) - residuals**2 / 2).sum(axis=1))
    assert_follows(agent.draw(size=4000)[:, 0], law)
