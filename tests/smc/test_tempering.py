"""Pools that are tempered and moved together each reach their own posterior."""

import numpy as np
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.langevin import problems, trajectory
from ppl_bandits.smc.path import Path
from ppl_bandits.smc.source import Source
from tests.checks import assert_follows, assert_share, law_on
from tests.pools import pool_of
from tests.smc.numpy_model import NumpyModel, Run, normal_mean

RNG = np.random.default_rng(0)


def test_pools_of_every_scale_size_and_surprise_in_several_batches():
    scales, sizes = 10.0 ** RNG.integers(-3, 4, 40), RNG.choice([1, 3, 40, 700], 40)
    rewards = [x * RNG.normal(RNG.normal(0, 10), 1, n) for x, n in zip(scales, sizes, strict=True)]
    tables = [np.c_[y, 0 * y + x] for y, x in zip(rewards, scales, strict=True)]
    run = Run(NumpyModel(normal_mean, scales), tables)
    # Straight from tempering, with no further move to mend anything.
    scores = [
        (pool.z[0] - y.sum() / (len(y) + 1)) * (len(y) + 1) ** 0.5 / scale
        for pool, y, scale in zip(run.pools.values(), rewards, scales, strict=True)
    ]
    assert_follows(np.concatenate(scores), stats.norm())
    assert abs(np.mean(scores, axis=1)).max() < 4.4 / 16
    assert [pool.rows for pool in run.pools.values()] == sizes.tolist()


def test_a_posterior_that_is_thousands_of_sd_from_the_prior():
    distances = [2e3, 1e4, 2e4] * 2
    run = Run(NumpyModel(normal_mean, [1.0] * 6), [[[x, 1e-3]] for x in distances])
    for pool, distance in zip(run.pools.values(), distances, strict=True):
        assert not pool.stats.problems
        assert_follows((pool.z[0] - distance / (1 + 1e-6)) * 1e3, stats.norm())


def student(z, rows):
    """Rows whose gradient is far from linear, so that no Newton step can be trusted."""
    gaps = rows - z
    return -3 * np.log1p(gaps**2), (6 * gaps / (1 + gaps**2))[:, None]


def test_a_pool_that_has_shrunk_to_a_point_on_a_slope_is_never_left_there():
    run = Run(NumpyModel(student, [10.0] * 8), [np.zeros(30)] * 8)
    for place, pool in run.pools.items():
        run.pools[place] = pool._replace(z=5 + 1e-9 * pool.z)
    truth = law_on(grid := np.linspace(-1, 1, 4000), -90 * np.log1p(grid**2) - grid**2 / 200)
    run.move()
    silent = [x.z[0] for x in run.pools.values() if not x.stats.problems]
    assert stats.kstest(np.concatenate(silent), truth.cdf).pvalue > 1e-5
    assert all(abs(np.median(x.z)) < truth.std() for x in run.pools.values())


def shaped(z, rows):
    """A row (y, 0) is normal about z, (y, 1) about its square, and (y, 2) Poisson in exp(z)."""
    y, kind = rows[:, :1], rows[:, 1:]
    logs = [-((y - z) ** 2) / 2, -((y - z**2) ** 2) / 2 + 0.02 * z, y * z - np.exp(z)]
    slopes = [y - z, 2 * z * (y - z**2) + 0.02, y - np.exp(z)]
    kinds = [np.broadcast_to(kind == number, logs[0].shape) for number in range(3)]
    return np.select(kinds, logs), np.select(kinds, slopes)[:, None]


SHAPES = [np.tile([4.0, 0], (20, 1)), np.tile([4.0, 1], (20, 1)), np.array([[0.0, 2]])]
GRID = np.linspace(-25, 8, 40_000)


def shaped_posterior(rows):
    return law_on(GRID, shaped(GRID[None], rows)[0].sum(axis=0) + stats.norm.logpdf(GRID, 0, 4))


def test_a_normal_two_modes_and_a_skewed_posterior_in_one_batch():
    run = Run(NumpyModel(shaped, [4.0] * 3), SHAPES)
    for draws, rows in zip(run.draws()[:, 0], SHAPES, strict=True):
        assert_follows(draws, shaped_posterior(rows), 0.15)
    normal, two_modes, skewed = (pool.stats for pool in run.pools.values())
    assert (normal.modes, two_modes.modes, skewed.modes) == (1, 2, 1)
    # The easy one does not pay for its neighbours.
    assert normal.gradients == 2 < min(two_modes.gradients, skewed.gradients)
    assert not any(x.problems for x in (normal, two_modes, skewed))


def test_with_no_metropolis_test_the_skewed_one_would_be_wrong(monkeypatch):
    kernel = trajectory._trajectory

    def lenient(random, evaluate, mass, start, leapfrog):
        return kernel(random, evaluate, mass, start, leapfrog._replace(slack=leapfrog.slack + 50))

    monkeypatch.setattr(trajectory, "_trajectory", lenient)
    draws = Run(NumpyModel(shaped, [4.0]), SHAPES[2:]).draws()[0, 0]
    with pytest.raises(AssertionError):
        assert_follows(draws, shaped_posterior(SHAPES[2]), 0.15)


def test_the_shares_of_modes_are_right_in_every_pool_of_a_batch():
    run = Run(NumpyModel(shaped, [4.0] * 12), [SHAPES[1]] * 12)
    for draws in run.draws(8)[:, 0]:
        assert_share(draws[::2] > 0, shaped_posterior(SHAPES[1]).sf(0))


def regression(z, rows):
    residuals = rows[:, :1] - rows[:, 1:] @ z
    return -(residuals**2) / 2, rows[:, 1:, None] * residuals[:, None]


@pytest.mark.parametrize(("dim", "chains"), [(6, 256), (40, 64)], ids=["dense", "low rank"])
def test_correlated_regressions(dim, chains):
    rng = np.random.default_rng(0)
    features = [rng.normal(size=(n, 1)) + rng.normal(size=(n, dim)) / 2 for n in (5, 60)]
    rewards = [x @ rng.normal(size=dim) + rng.normal(size=len(x)) for x in features]
    model = NumpyModel(regression, [1.0, 1.0], dim, chains)
    run = Run(model, list(map(np.column_stack, zip(rewards, features, strict=True))))
    for draws, x, y in zip(run.draws(2048 // chains), features, rewards, strict=True):
        covariance = np.linalg.inv(x.T @ x + np.eye(dim))
        for direction in (np.ones(dim), np.eye(dim)[0]):
            mean, variance = direction @ covariance @ x.T @ y, direction @ covariance @ direction
            assert_follows(direction @ draws, stats.norm(mean, variance**0.5), 0.15)


def test_rows_that_no_chain_could_have_produced_spoil_only_their_own_pool():
    tables = [np.array([[1.0, 1]]), np.array([[np.inf, 1]]), np.array([[-1.0, 1]])]
    run = Run(NumpyModel(normal_mean, [1.0] * 3), tables)
    assert [pool.stats.problems for pool in run.pools.values()] == [0, problems.DRAW_NOT_FINITE, 0]
    draws = run.draws(8)[:, 0]
    assert np.isnan(draws[1]).all()
    assert_follows(draws[0], stats.norm(0.5, 0.5**0.5))
    assert_follows(draws[2], stats.norm(-0.5, 0.5**0.5))


@pytest.mark.parametrize(
    ("rows", "fault", "begins_again"),
    [(63, "slow_mixing", True), (64, "slow_mixing", False), (63, "diverging", False)],
)
def test_a_slow_pool_begins_again_when_its_rows_pass_a_power_of_two(rows, fault, begins_again):
    agent = pb.Agent(pb.families.Gaussian(), 1, seed=0)
    agent.update_batch([0] * 100, np.sin(np.arange(100)))
    bandit, pool = agent._now.bandit, pool_of(agent)
    pool = pool._replace(rows=rows, stats=pool.stats._replace(problems=problems.BITS[fault]))
    recipe = bandit.posteriors.design.recipe
    assert Path(pool, Source(recipe.model, bandit.history, 0), recipe).needs_start == begins_again
