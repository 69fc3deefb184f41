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
) -> Slate:
    """The first `k` eligible candidates, or all of them if there are fewer or `k` is None."""
    now, order = decisions.rank(now, request, candidates)
    arms = order[:k]
    if not wants_propensities:
        return Slate(now, arms, None)
    return Slate(now, arms, propensities.of_slate(now, request, candidates, arms))
