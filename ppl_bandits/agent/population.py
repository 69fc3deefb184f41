"""The arms' values averaged over many contexts, as for a whole audience."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import best_arm, guardrails, health
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.drawing import Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data import limits
from ppl_bandits.model import overflow
from ppl_bandits.model.tracing.margins import UNGRADED
from ppl_bandits.stopping.rule import DRAWS

_SAMPLE = 2048
_AT_ONCE = 2**19
# A margin may be infinite, and they are to be averaged.
_WIDEST = 1e30


class Group(NamedTuple):
    """Requests with a leading axis, and how many people each stands for."""

    requests: dict[str, Tree]
    counts: np.ndarray

    def only(self, chosen: Any) -> "Group":
        return Group(jax.tree.map(itemgetter(chosen), self.requests), self.counts[chosen])


class Averages(NamedTuple):
    """`z` has the first draws' parameters, and `values` the axes (group, draw, arm).

    Under a requirement, `margins` has the same axes, and is above 0 where the arm meets it for most
    requests. `wins`, by group and arm, is the share of requests that Thompson sampling gives it.
    All of them leave out the arms that have been removed.
    """

    z: np.ndarray
    values: np.ndarray
    wins: np.ndarray
    margins: np.ndarray | None


def _sampled(rng: np.random.Generator, group: Group) -> tuple[Group, bool]:
    """At most `_SAMPLE` distinct requests with weights that sum to 1, and whether some are lost."""
    weights = group.counts / group.counts.sum()
    if not (columns := jax.tree.leaves(group.requests)):
        return Group({}, np.ones(1)), False
    chosen = np.arange(len(weights))
    if is_sample := len(weights) > _SAMPLE:
        chosen = weights.cumsum().searchsorted((np.arange(_SAMPLE) + rng.random(_SAMPLE)) / _SAMPLE)
        chosen, weights = chosen.clip(max=len(weights) - 1), np.full(_SAMPLE, 1 / _SAMPLE)
    table = np.hstack([x[chosen].reshape(len(chosen), -1) for x in columns])
    _, firsts, kinds = np.unique(table, axis=0, return_index=True, return_inverse=True)
    requests = jax.tree.map(itemgetter(chosen[firsts]), group.requests)
    return Group(requests, np.bincount(kinds.ravel(), weights)), is_sample


def _sums(now: Experiment, z: np.ndarray, shared: Tree, group: Group) -> np.ndarray:
    """The weighted sums of values, wins, qualifying and margins, with the axes (4, draw, arm)."""
    evaluator, present, size = now.running.evaluator, now.setup.arms.present, len(group.counts)
    width = len(present) * max(z.shape[-1] // 4, 1)
    requests, totals = Requests(shared, group.requests, size), np.zeros((4, len(z), len(present)))
    length = min(max(_AT_ONCE // width, 1), size)
    step = max(_AT_ONCE // (length * width), 1)
    for first in range(0, size, length):
        part, weights = requests.part(first, first + length), group.counts[first : first + length]
        for start in range(0, len(z), step):
            given = z[start : start + step], part.over_draws(), (part.size,), present
            # By arm, since NumPy is slow along a short last axis.
            values, allowed, shares = evaluator.values(*given).T.copy(), np.array(True), weights
            if now.setup.require is not None:
                margins = evaluator.margins(now.setup.require, *given)
                allowed = guardrails.eligible(margins).T
                shares = weights * guardrails.weights_as_served(margins > 0).T
                totals[2, start : start + step] += ((margins > 0).T @ weights).T
                totals[3, start : start + step] += (margins.clip(-_WIDEST, _WIDEST).T @ weights).T
            scores = values if allowed.all() else np.where(allowed, values, -np.inf)
            wins = (scores == scores.max(axis=0)) & allowed
            totals[0, start : start + step] += (values @ weights).T
            totals[1, start : start + step] += np.vecdot(wins, shares / wins.sum(0).clip(1)).T
    return totals


def averaged_draws(
    now: Experiment, rng: np.random.Generator, groups: list[Group], size: int, shared: Tree = None
) -> Averages:
    """`shared` is what all requests have in common.

    Many requests are stood in for by a sample. Its error could outweigh a narrow posterior, so it
    only measures how draws differ from the last, whose average is over all the requests.
    """
    arms = now.setup.arms
    limits.check_draws(size, len(groups) * len(arms.present))
    bandit, samples, shared = now.running, [_sampled(rng, x) for x in groups], shared or {}
    kept: list[np.ndarray] = []
    blocks, margins, wins = [], [], np.zeros((len(groups), len(arms.present)))
    faults = np.zeros(len(arms.present), np.int32)
    for (z,), _, known in bandit.fresh_draws(rng, 1, size, arms.present):
        kept += list(z[: DRAWS - len(kept)].copy())
        sums = np.array([_sums(now, z, shared, x) for x, _ in _progress.each_of(samples)])
        blocks.append(sums[:, 0].copy())
        if now.setup.require is not None:
            mean = sums[:, 3].astype(np.float32)
            margins.append(np.where(sums[:, 2] > 0.5, mean.clip(UNGRADED), mean.clip(max=0)))
        wins += sums[:, 1].sum(axis=1) / size
        faults |= health.faults_of(z, blocks[-1], known)
    values = np.concatenate(blocks, axis=1)
    for own, group, (_, is_sample) in zip(values, groups, samples, strict=True):
        if is_sample:
            whole = group._replace(counts=group.counts / group.counts.sum())
            own += _sums(now, z[-1:], shared, whole)[0, 0] - own[-1]
    faults = arms.spread(faults | health.faults_of(z, values))

    def cause() -> str:
        given = bandit.evaluator, np.array(kept)
        found = (overflow.in_values(*given, shared | x.requests, arms.present) for x in groups)
        return next(filter(None, found), "")

    health.report(faults, arms, advice=bandit.posteriors.advice, cause=cause)
    return Averages(
        np.array(kept), values, wins, np.concatenate(margins, axis=1) if margins else None
    )


def judged(now: Experiment, found: Averages, delta: float, epsilon: float) -> Verdict:
    """The agent's own verdict on the averages over one group."""
    arms, z = now.setup.arms, found.z
    (values,) = arms.spread(found.values)
    if not now.running.model.joint:
        # A removed arm borrows another's parameters. It does not compete, so they do not count.
        z = z[:, arms.spread(np.arange(len(arms.present)))]
    draws = best_arm.Draws(
        lambda size: values[:: len(values) // size][:size],
        lambda size: (z[:size], values[:size]),
        now.setup.require,
        lambda _, z: None if found.margins is None else arms.spread(found.margins[0, : len(z)]),
    )
    options = {"threshold": "auto", "rule": "chernoff", "norm_bound": None}
    return best_arm.judge(now.running, arms, draws, delta=delta, epsilon=epsilon, **options)
