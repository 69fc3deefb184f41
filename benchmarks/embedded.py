"""A linear regression on embeddings around a few topics, whose posterior is known exactly."""

from itertools import pairwise
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

WIDTH, TOPICS, NOISE, BATCH = 300, 12, 2.0, 50


def model(context: Any, reward: Any) -> None:
    w = numpyro.sample("w", dist.Normal().expand([WIDTH + 1]))
    numpyro.sample("reward", dist.Normal(context @ w, NOISE), obs=reward)


def served_variances(seed: int, arms: int, loaded: int, rows: int) -> dict[str, float]:
    """The mean squared errors of the chains that decisions use, over the posterior's variances.

    Every arm gets the same rows: so many `loaded` at once, and the others in batches.
    """
    rng = np.random.default_rng(seed)
    x = rng.choice(rng.normal(size=(TOPICS, WIDTH)), rows) + 0.7 * rng.normal(size=(rows, WIDTH))
    x = np.c_[np.ones(rows), 2 * x / np.linalg.norm(x, axis=1, keepdims=True)]
    y = x @ rng.normal(size=WIDTH + 1) + NOISE * rng.normal(size=rows)
    agent = pb.Agent(model, arms, seed=seed)
    for start, stop in pairwise([0, *range(loaded, rows + 1, BATCH)]):
        chosen = np.tile(np.arange(start, stop), arms)
        agent.update_batch(np.arange(arms).repeat(stop - start), y[chosen], x[chosen])

    squares: dict[str, list[float]] = {"Intercept": [], "Topics": [], "Values": []}
    for pool in map(agent._now.bandit.posteriors.stack.pool, range(arms)):
        # The last few rows may still be waiting for a move.
        seen = x[: pool.rows]
        precision = seen.T @ seen / NOISE**2 + np.eye(WIDTH + 1)
        covariance, stiffest = np.linalg.inv(precision), np.linalg.eigh(precision)[1][:, -TOPICS:]
        errors = pool.z.T - covariance @ seen.T @ y[: pool.rows] / NOISE**2
        for name, directions in zip(squares, (np.eye(1, WIDTH + 1).T, stiffest, x.T), strict=True):
            variances = (directions * (covariance @ directions)).sum(axis=0)
            squares[name].append(np.mean(pool.weights @ (errors @ directions) ** 2 / variances))
    return {name: float(np.mean(own)) for name, own in squares.items()}
