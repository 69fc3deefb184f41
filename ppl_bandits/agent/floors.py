"""The traffic that arms get outright: the agent's floor, and its checks of neglected arms."""

import numpy as np

from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.forgetting import neglect
from ppl_bandits.forgetting.rules import Adaptive


def of_arms(now: Experiment, candidates: np.ndarray, runs: np.ndarray | None = None) -> np.ndarray:
    """Each arm's share, with a row for each of a simulation's `runs` if they differ."""
    offered, floor = now.setup.arms.mask(candidates), now.setup.floor
    if not _checks_arms(now):
        return floor * offered
    waiting = now.suspicions.waiting if now.young is None else now.young.stop - now.young.first
    checks = neglect.chances(now.suspicions, offered, len(now.setup.arms.present), waiting)
    return beneath(floor * offered, checks[0 if runs is None else runs])


def are_any(now: Experiment) -> bool:
    return bool(now.setup.floor) or _checks_arms(now)


def _checks_arms(now: Experiment) -> bool:
    """After a change of arms it does not, until the next row has been learnt."""
    _, history, _, chooser = now.running
    return (
        isinstance(now.setup.forget, Adaptive)
        and len(now.suspicions.amounts) == len(history.pulls)
        and not chooser.is_uniform
    )


def beneath(floors: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The arms' chances, if what their `floors` leave is given out in these `shares`."""
    return floors + np.maximum(1 - floors.sum(axis=-1, keepdims=True), 0) * shares
