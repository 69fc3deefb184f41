"""What a chunk of runs gives back, wherever it was played."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import health
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.arms import Arms
from ppl_bandits.langevin.problems import NOT_OF_DECISIONS


class Ending(NamedTuple):
    """A run's key and world, and the bandit as it has left it."""

    key: jax.Array
    world: Tree
    bandit: Bandit


class Simulated(NamedTuple):
    """Each run's recorded regret, pulls, faults and changes found, and any endings that are wanted.

    Its two times are in seconds. `violations` are each run's pulls that failed a requirement.
    """

    regret: np.ndarray
    pulls: np.ndarray
    faults: np.ndarray
    changes: np.ndarray
    endings: Sequence[Any]
    compiling: float
    playing: float
    violations: Any = None


class Outcome(NamedTuple):
    """A run of `identify` at its latest check. The answer is the arm with the highest standing."""

    ended: Any
    stopped: Any
    rounds: Any
    next_check: Any
    pulls: Any
    standings: Any


class Results(NamedTuple):
    """Arrays with an entry for each run of `identify`. `truth` is the arms' true worth."""

    outcome: Outcome
    truth: Any
    faults: Any


class Searched(NamedTuple):
    """With the seconds spent compiling, and then playing."""

    results: Results
    compiling: float
    playing: float


def warn_of(faults: np.ndarray, arms: Arms, advice: str) -> None:
    faults = faults & ~NOT_OF_DECISIONS
    where = f", in {np.count_nonzero(faults.any(axis=1))} of {len(faults)} runs"
    health.report(np.bitwise_or.reduce(faults), arms, where, advice)
