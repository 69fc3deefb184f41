"""What a policy would have chosen in each logged row, and what that is expected to earn."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import decisions, floors, guardrails, health, reading, slates, updates
from ppl_bandits.agent.drawing import Drawn, Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.analysis.off_policy import estimators
from ppl_bandits.analysis.off_policy.agent_rows import AgentRows, blaming
from ppl_bandits.analysis.off_policy.estimators import Block, EarlierMeans, Predictions
from ppl_bandits.analysis.off_policy.logged import Logged
from ppl_bandits.model import overflow

# The frozen policy is so many draws, of which each row's chances are counted over some.
_DRAWS, _DRAWS_FOR_A_ROW, _FEWEST_DRAWS, _MOST_NUMBERS = 4096, 64, 256, 2**26
_DRAWS_FOR_A_MEAN = 16
_FIRST_STRETCH, _GROWTH = 32, 1.5
# Further rows would hardly improve the reward model, which only lessens an estimate's noise.
_MOST_LEARNT = 2**20
_AT_ONCE = 2**18


def of_fixed(
    logged: Logged, rewards: np.ndarray, chances_of: Callable[[slice], np.ndarray]
) -> Predictions:
    """With no model, each row's reward is predicted by the earlier rows that the policy shares."""

    def blocks() -> Iterator[Block]:
        earlier = EarlierMeans()
        for rows in estimators.slices(logged.size):
            chances = chances_of(rows)
            means = earlier.of_next(rewards[rows], chances)
            yield Block(rows, chances / logged.chances[rows], rewards[rows], means, means)

    return Predictions(blocks)


def taught(now: Experiment, logged: Logged, own: AgentRows, rows: np.ndarray) -> Experiment:
    """With those of some rows learnt whose arms it has."""
    own.require_outcomes(now, logged)
    with blaming(logged, rows := rows[own.arms[rows] >= 0]):
        return (
            updates.with_outcomes(now, own.arms[rows], own.given(rows), None, None)
            if len(rows)
            else now
        )


def _requests(
    now: Experiment,
    logged: Logged,
    own: AgentRows,
    rows: np.ndarray,
    candidates: np.ndarray,
    features: Tree,
) -> tuple[Experiment, Requests]:
    with blaming(logged, rows):
        return reading.requests(now, own.contexts_at(rows), features, len(rows), candidates, False)


def _frozen_draws(now: Experiment, rng: np.random.Generator) -> np.ndarray:
    """Those of the present arms' posteriors."""
    bandit, arms = now.running, now.setup.arms
    numbers = len(bandit.model.posteriors_of(arms.present)) * bandit.model.density.dim
    size = int(np.clip(_MOST_NUMBERS // numbers, _FEWEST_DRAWS, _DRAWS))
    blocks = list(bandit.policy_draws(rng, size, arms.present))
    z = np.concatenate([x.z[0] for x in blocks])
    known = np.bitwise_or.reduce([x.faults for x in blocks])
    faults = health.faults_of(z, np.zeros(len(arms.present)), known)
    health.report(arms.spread(faults), arms, advice=bandit.posteriors.advice)
    return z


def _chances(
    now: Experiment,
    rng: np.random.Generator,
    z: np.ndarray,
    requests: Requests,
    candidates: np.ndarray,
    trials: int,
    position: int | None,
) -> np.ndarray:
    """Each arm's for each request, from so many imagined decisions that have their own draws.

    With a `position`, they are those of standing there in a slate.
    """
    bandit, require, n_arms = now.running, now.setup.require, len(now.setup.arms)
    offered = now.setup.arms.mask(candidates)
    each = max(bandit.chooser.n_draws, 1) if position is None else 1
    if (position or 0) >= len(candidates):
        return np.zeros((requests.size, n_arms))
    if bandit.chooser.is_uniform and require is None:
        return np.tile(offered / len(candidates), (requests.size, 1))
    if bandit.chooser.chances and position is None:
        return decisions.stated_chances(now._replace(is_quiet=True), requests, candidates)[1]
    z = z[(rng.integers(len(z)) + np.arange(trials * each)) % len(z)]
    given = requests.over_draws(), (requests.size,), now.setup.arms.present
    spread, values = now.setup.arms.spread, bandit.evaluator.values(z, *given)
    cause = partial(overflow.in_values, bandit.evaluator, z, given[0], given[2])
    health.report(spread(health.faults_of(z, values)) * offered, now.setup.arms, cause=cause)
    values = spread(values).reshape(-1, each, n_arms)
    drawn, counted = Drawn(values[:, : bandit.chooser.n_draws], None), None
    if require is not None:
        margins = spread(bandit.evaluator.margins(require, z[::each], *given))
        drawn = drawn._replace(qualified=guardrails.eligible(margins, offered).reshape(-1, n_arms))
        counted = guardrails.weights_as_served(offered & (margins > 0)).ravel()
    if position is not None:
        found = slates.chances_at(now, drawn._replace(values=values), candidates, position)
        weights = np.ones(len(found)) if counted is None else counted
        found = (weights[:, None] * found).reshape(requests.size, trials, n_arms).sum(axis=1)
        return found / weights.reshape(requests.size, trials).sum(axis=1, keepdims=True)
    arms = decisions.choose(now, bandit, rng, drawn, candidates)[1]
    arms = arms if require is None else decisions.floored(now, rng, arms, drawn, candidates)
    places = np.arange(requests.size).repeat(trials) * n_arms + arms
    tally = np.bincount(places, counted, requests.size * n_arms).reshape(-1, n_arms)
    shares = tally / tally.sum(axis=1, keepdims=True)
    return shares if require else floors.beneath(floors.of_arms(now, candidates), shares)


def _blank(now: Experiment) -> Experiment:
    """The same model with no rows, which forgets nothing."""
    setup = replace(now.setup, forget=None, require=None)
    bandit = setup.begin(now.streams.entropy, now.running.evaluator)
    return now._replace(setup=setup, bandit=bandit, watches={}, is_quiet=True)


def _calibration(
    values: np.ndarray, rewards: np.ndarray, ratios: np.ndarray
) -> tuple[float, float]:
    """The line that best turned values into rewards, as a value need not be their mean.

    An error adds to the estimate's variance by the square of its row's ratio.
    """
    if not len(values):
        return 0.0, 0.0
    weights = (ratios**2 + 1e-3) / (ratios**2 + 1e-3).sum()
    spread, errors = values - weights @ values, rewards - weights @ rewards
    terms = weights * spread * errors
    covariance, variance = terms.sum(), weights @ spread**2
    slope = 0.0
    if covariance > 0 and variance > 1e-20:
        # It is shrunk by its own error, so that chance alone gives next to no slope.
        slope = max(covariance - terms @ terms / covariance, 0) / variance
    return weights @ (rewards - slope * values), slope


def _stretches(size: int) -> list[tuple[int, int]]:
    """Of rows, after each of which the reward model is fitted again."""
    edges = [0]
    while edges[-1] < size:
        edges.append(min(max(edges[-1] + _FIRST_STRETCH, int(edges[-1] * _GROWTH)), size))
    return list(pairwise(edges))


def of_agent(
    now: Experiment, logged: Logged, own: AgentRows, rewards: np.ndarray, rng: np.random.Generator
) -> Predictions:
    """`now` is ready for the rows, and `rewards` are what they earned."""
    size, n_arms = logged.size, len(now.setup.arms)
    chances, values, means, spreads, fitted, overall = np.zeros((6, size))
    z, model, baseline = _frozen_draws(now, rng), _blank(now), EarlierMeans()
    width = n_arms * _DRAWS_FOR_A_ROW * max(z.shape[-1] // 8, 1)
    for start, stop in _progress.each_of(_stretches(size)):
        bandit = model.running
        own_z = bandit.served_draws(rng, _DRAWS_FOR_A_MEAN)
        new = np.arange(start, stop)
        fitted[new] = overall[new] = baseline.of_next(rewards[new], np.zeros(len(new)))
        earlier = dict(
            logged.by_position(np.flatnonzero(own.arms[start // 2 : start] >= 0) + start // 2)
        )
        for position, placed in logged.by_position(new):
            for rows, candidates, features in own.groups(placed):
                requests = _requests(now, logged, own, rows, candidates, features)[1]
                # Rows that share their draws share their errors, so a block is a small part of all.
                block = (
                    max(min(_AT_ONCE // width, size // 64), 1) if requests.varying else len(rows)
                )
                for first in range(0, len(rows), block):
                    part, at = requests.part(first, first + block), rows[first : first + block]
                    part = part if requests.varying else part._replace(size=1)
                    trials = _DRAWS_FOR_A_ROW if requests.varying else len(z)
                    shares = _chances(now, rng, z, part, candidates, trials, position)
                    drawn = bandit.evaluator.values(own_z, part.over_draws(), (part.size,))
                    worth = np.nan_to_num(drawn.mean(axis=1, dtype=float), posinf=0, neginf=0)
                    place = np.arange(len(at)) % part.size, own.arms[at]
                    chances[at], values[at] = shares[place] * (own.arms[at] >= 0), worth[place]
                    # Under a requirement, a position is not always filled.
                    shares = shares / shares.sum(axis=1, keepdims=True).clip(1e-12)
                    means[at] = mean = np.vecdot(shares, worth)
                    spreads[at] = np.vecdot(shares, (worth - mean[:, None]) ** 2)
            # Each position turns values into rewards in its own way.
            level, slope = fitted[placed], 0.0
            if len(seen := earlier.get(position, ())):
                ratios = chances[seen] / logged.chances[seen]
                level, slope = _calibration(values[seen], rewards[seen], ratios)
            fitted[placed] = level + slope * values[placed]
            overall[placed] = level + slope * means[placed]
            spreads[placed] *= slope**2
        if own.outcomes is not None and stop < min(size, _MOST_LEARNT + 1):
            model = taught(model, logged, own, np.arange(start, stop))
    is_exact = now.running.chooser.is_uniform and now.setup.require is None

    def blocks() -> Iterator[Block]:
        for rows in estimators.slices(size):
            ratios = chances[rows] / logged.chances[rows]
            yield Block(rows, ratios, rewards[rows], fitted[rows], overall[rows])

    return Predictions(blocks, 0 if is_exact else spreads[size // 2 :].mean() / len(z))
