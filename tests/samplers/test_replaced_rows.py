"""Pools that are carried over to other rows, against the closed form of a regression."""

import numpy as np
import pytest

import ppl_bandits as pb
from ppl_bandits.data.history import History
from ppl_bandits.samplers.pools import replacing
from ppl_bandits.samplers.posteriors import Replaced
from tests.checks import SIGMAS

DIM, SHARED, LATER = 20, 200, 400
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(SHARED + LATER, DIM)), RNG.normal(size=SHARED + LATER)


@pytest.mark.parametrize(
    ("shift", "weight", "way"),
    [(0, 0.97, None), (0.035, 1, "behind"), (1, 1, "lost"), (0, 0.1, "lost")],
)
def test_the_pool_has_the_posterior_of_the_new_rows(shift, weight, way):
    agent = pb.Agent(pb.families.LinearGaussian(), 1, seed=0)
    agent.update_batch([0] * len(X), NOISE, X)
    evaluator, before, pools, _ = agent._now.bandit
    is_later = np.arange(len(X)) >= SHARED
    rewards, weights = NOISE + is_later * shift * X.sum(axis=1), np.where(is_later, weight, 1.0)
    history = History.empty(evaluator.row, 1, False).weighted()
    history = history.stored(
        np.zeros(len(X), int), {"context": X, "reward": rewards}, weights, None
    )

    shared = np.array([SHARED])
    found = replacing.carried(
        pools.design.recipe, pools.stack, history, before, np.arange(1), shared
    )
    assert [name for name in ("behind", "lost") if len(getattr(found, name))] == [way] * bool(way)
    pool = pools.reweigh(history, before, Replaced(shared)).stack.pool(0)
    precision = np.eye(DIM) + (X.T * weights) @ X
    mean = np.linalg.solve(precision, (X.T * weights) @ rewards)
    whitened = np.linalg.cholesky(precision).T @ (pool.z - mean[:, None])
    # Half of the chains' own number, since they correlate a little.
    error = (2 * pool.weights @ pool.weights / DIM) ** 0.5
    assert abs(whitened.mean(axis=0) @ pool.weights) < SIGMAS * error
    assert abs(np.square(whitened).mean(axis=0) @ pool.weights - 1) < SIGMAS * error * 2**0.5
