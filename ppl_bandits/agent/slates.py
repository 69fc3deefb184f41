"""Slates: several arms for one request, in order."""

from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import decisions, propensities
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
    rng, floor = now.streams.acting, 0.0
    if explores:
        floor = 1.0 if now.running.chooser.is_uniform else now.setup.floor
    now, drawn = decisions.draw(now, rng, decisions.Requests(request, {}, 1), 1, candidates)
    (order,), (length,) = decisions.orders(rng, drawn, candidates)
    arms = order[:length]
    arms = (rng.permutation(arms) if floor and rng.random() < floor * length else arms)[:k]
    if not wants_propensities:
        return Slate(now, arms, None)
    given = request, candidates, arms, floor, drawn, order
    return Slate(now, arms, propensities.of_slate(now, *given))
