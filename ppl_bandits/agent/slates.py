"""Slates: several arms for one request, in order."""

from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import decisions, drawing, propensities
from ppl_bandits.agent.experiment import Experiment


class Slate(NamedTuple):
    """The arms by position, and each one's chance of standing there, if that was asked for."""

    after: Experiment
    arms: np.ndarray
    propensities: np.ndarray | None


def choose(
    now: Experiment,
    request: Tree,
    candidates: np.ndarray,
    k: int | None,
    wants_propensities: bool = True,
    explores: bool = True,
) -> Slate:
    """The first `k` eligible candidates, or all of them if there are fewer or `k` is None.

    They are in the order of one draw. If it `explores`, a share of the slates are in a random order
    instead: all under the uniform policy, and else enough to give each its floor at each position.
    """
    rng, floor = now.streams.acting, _floor(now) if explores else 0.0
    now, drawn = drawing.draw(now, rng, drawing.Requests(request, {}, 1), 1, candidates)
    (order,), (length,) = decisions.orders(rng, drawn, candidates)
    arms = order[:length]
    arms = (rng.permutation(arms) if floor and rng.random() < floor * length else arms)[:k]
    if not wants_propensities:
        return Slate(now, arms, None)
    given = request, candidates, arms, floor, drawn, order
    return Slate(now, arms, propensities.of_slate(now, *given))


def _floor(now: Experiment) -> float:
    return 1.0 if now.running.chooser.is_uniform else now.setup.floor


def chances_at(
    now: Experiment, drawn: drawing.Drawn, candidates: np.ndarray, position: int
) -> np.ndarray:
    """Those (decision, arm) of standing at a position in a slate that explores, given its draw."""
    values = drawn.values[:, 0]
    eligible = np.broadcast_to(drawn.eligible(candidates), values.shape)
    scores, lengths = np.where(eligible, values, -np.inf), eligible.sum(axis=1, keepdims=True)
    is_there = scores == np.partition(scores, -1 - position)[:, -1 - position, None]
    least = np.minimum(_floor(now), 1 / lengths)
    by_draw = (1 - least * lengths) / is_there.sum(axis=1, keepdims=True)
    return (least * eligible + by_draw * is_there) * (position < lengths)
