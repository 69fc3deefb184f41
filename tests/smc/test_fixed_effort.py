"""Pools whose chains are scattered over many modes, and the fixed effort that they get."""

import numpy as np
import pytest
from scipy import stats

from ppl_bandits.langevin import problems
from ppl_bandits.smc import fixed_effort
from ppl_bandits.smc.source import Source
from tests.checks import assert_follows
from tests.smc.numpy_model import NumpyModel, Run

DIM = 12


def linear(z, rows):
    residuals = rows[:, :1] - rows[:, 1:] @ z
    return -(residuals**2) / 2, rows[:, 1:, None] * residuals[:, None]


def squares(z, rows):
    """Any parameter can change its sign, which makes 4,096 modes."""
    logs, gradients = linear(z**2, rows)
    return logs, 2 * z * gradients


def table(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, DIM)) * np.geomspace(0.5, 5, DIM)
    return np.c_[x.sum(axis=1) + rng.normal(size=size), x]


@pytest.mark.parametrize(("of_rows", "is_scattered"), [(linear, False), (squares, True)])
def test_only_chains_in_very_many_modes_are_scattered(of_rows, is_scattered):
    (pool,) = Run(NumpyModel(of_rows, [1.0], DIM, 64), [table(60)]).pools.values()
    assert problems.has(pool.stats.problems, "scattered") == is_scattered


@pytest.mark.parametrize(("thorough", "temperature"), [(True, 1), (False, 0.25)])
def test_steps_follow_a_normal_posterior_at_their_temperature(thorough, temperature):
    rows = table(150)
    run = Run(NumpyModel(linear, [1.0], DIM, 64), [rows])
    source, pool, draws = Source(run.recipe.model, run.history, 0), run.pools[0], []
    for _ in range(60 if thorough else 200):
        pool = fixed_effort.stepped(run.rng, run.recipe, source, pool, thorough)
        draws.append(pool.z[:, :8])
    covariance = np.linalg.inv(rows[:, 1:].T @ rows[:, 1:] + np.eye(DIM))
    mean, sds = covariance @ rows[:, 1:].T @ rows[:, 0], np.sqrt(temperature * np.diag(covariance))
    scores = (np.array(draws[10:]) - mean[:, None]) / sds[:, None]
    assert_follows(scores[:: 1 if thorough else 3].ravel(), stats.norm(), 0.25)


def test_the_effort_for_new_rows_does_not_grow_with_the_old_ones():
    efforts = []
    for size in (200, 20_000):
        run = Run(model := NumpyModel(linear, [1.0], DIM, 64), [table(size)])
        given = run.rng, run.recipe, Source(model, run.history, 0)
        pool = fixed_effort.stepped(*given, run.pools[0], False)
        model.rows_read = 0
        pool = fixed_effort.stepped(*given, pool, False)
        assert problems.has(pool.stats.problems, "rough")
        efforts.append(model.rows_read)
    assert efforts[0] == efforts[1] > 0
