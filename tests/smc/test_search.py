"""Posteriors that tempering from the prior would miss, or would take too long to reach."""

import numpy as np
import pytest
from scipy import special, stats

from ppl_bandits.langevin import problems
from ppl_bandits.smc import allowance, leap, search
from ppl_bandits.smc.descent import descended
from tests.checks import assert_follows, assert_share, law_on
from tests.smc.numpy_model import NumpyModel, Run

PRIOR_SD = 3.0


def level_and_noise(z, rows):
    """The parameters are the mean and the log of the sd."""
    scores = (rows - z[0]) * np.exp(-z[1])
    return -z[1] - scores**2 / 2, np.stack([scores * np.exp(-z[1]), scores**2 - 1], axis=1)


def log_noise_law(y):
    """With the mean integrated out."""
    grid, size = np.linspace(-10, 20, 60_000), len(y)
    fit = -(size - 1) * grid - size * y.var() / 2 * np.exp(-2 * grid)
    fit += stats.norm.logpdf(y.mean(), 0, np.sqrt(PRIOR_SD**2 + np.exp(2 * grid) / size))
    return law_on(grid, fit + stats.norm.logpdf(grid, 0, PRIOR_SD))


def learnt(tables):
    return Run(NumpyModel(level_and_noise, [PRIOR_SD] * len(tables), dim=2), tables)


def test_the_mode_with_the_mass_is_found_whether_the_noise_or_the_mean_explains_the_rows():
    rng = np.random.default_rng(0)
    settings = [
        (40, 1, 10),
        (40, 1, 80),
        (100, 0.01, 200),
        (1e4, 1, 200),
        (0, 1e5, 50),
        (2, 1e-3, 50),
    ]
    tables = [rng.normal(*own) for own in settings]
    # The prior wins against few rows, or against a level that is very far off.
    assert [abs(log_noise_law(y).mean() - np.log(y.std())) < 0.5 for y in tables] == [
        0,
        1,
        1,
        0,
        1,
        1,
    ]
    for draws, y in zip(learnt(tables).draws(8), tables, strict=True):
        assert_follows(draws[1], log_noise_law(y), 0.15)


def test_with_no_search_it_would_be_missed(monkeypatch):
    monkeypatch.setattr(search, "search", lambda *given: None)
    y = np.random.default_rng(0).normal(100, 0.01, 200)
    with pytest.raises(AssertionError):
        assert_follows(learnt([y]).draws(4)[0, 1], log_noise_law(y), 0.15)


def test_two_distant_modes_that_both_have_mass_get_their_shares():
    y = np.random.default_rng(0).normal(40, 1, 60)
    shares = {size: log_noise_law(y[:size]).cdf(2) for size in range(20, 60)}
    size = min(shares, key=lambda size: abs(shares[size] - 0.5))
    assert 0.1 < shares[size] < 0.9
    assert_share(learnt([y[:size]]).draws(8)[0, 1, ::4] < 2, shares[size])


def logistic(z, rows):
    logits = z[0] + z[1] * rows[:, 1:]
    surprise = rows[:, :1] - special.expit(logits)
    gradients = np.stack([surprise, surprise * rows[:, 1:]], axis=1)
    return rows[:, :1] * logits - np.logaddexp(0, logits), gradients


def test_a_load_whose_first_rows_say_nothing_under_a_vague_prior_leaps_past_them():
    size, rng = 8000, np.random.default_rng(0)
    x, clicks = rng.normal(size=size), np.arange(size) >= size - 5
    model = NumpyModel(logistic, [100.0], dim=2, chains=128)
    run = Run(model, [np.c_[clicks, x]])
    assert model.rows_read < 100 * size
    levels, slopes = np.linspace(-16, -5, 400), np.linspace(-3, 3, 100)
    # So few clicks are a Poisson count.
    rates = np.exp(np.outer(slopes, x)).sum(axis=1)
    fit = 5 * levels[:, None] + slopes * x[clicks].sum() - np.exp(levels[:, None]) * rates
    assert_follows(run.draws(8)[0, 0], law_on(levels, special.logsumexp(fit, axis=1)), 0.15)


def test_a_pool_that_has_spent_its_allowance_still_ends_on_its_posterior(monkeypatch):
    leaps, real = [], leap.leap
    monkeypatch.setattr(allowance, "_GRADIENTS", 0)
    monkeypatch.setattr(leap, "leap", lambda *given: leaps.append(real(*given)))
    y = np.random.default_rng(0).normal(1, 1e-3, 300)
    (pool,) = learnt([y]).pools.values()
    assert len(leaps) == 1 and not pool.stats.problems
    assert_follows(pool.z[1], log_noise_law(y), 0.15)


def test_a_hard_posterior_of_a_few_rows_is_marked_as_rough_and_costs_a_bounded_effort():
    model = NumpyModel(level_and_noise, [30.0], dim=2)
    (pool,) = Run(model, [np.array([0.5])]).pools.values()
    assert pool.stats.problems == problems.BITS["rough"]
    assert model.rows_read < 2000


def test_descent_reaches_an_optimum_whose_scales_are_nothing_like_those_it_is_given():
    centre, sds = np.array([[1e7], [-3.0], [2e-3]]), np.array([[1e5], [1.0], [1e-5]])
    shear = np.array([[1, 0.9, 0], [0, 0.4, 0.5], [0, 0, 1.0]])

    def evaluate(z):
        scores = shear @ ((z - centre) / sds)
        energy = (scores**2).sum(axis=0) / 2
        return np.vstack([energy, energy, shear.T @ scores / sds])

    rng = np.random.default_rng(0)
    found = descended(rng, evaluate, rng.normal(size=(3, 256)), np.ones(3), np.arange(3))
    assert evaluate(found[:, None])[0] < 0.5
