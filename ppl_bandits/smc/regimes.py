"""All that differs between the pool of a small model and that of a large one."""

from typing import Any, Protocol

import numpy as np

from ppl_bandits.smc.weights import MOVE_BELOW, TEMPER_BELOW

_FEWEST_LARGE, _POINTS_IF_DENSE = 128, 128


class Regime(Protocol):
    """The rules of one model's pools.

    Attributes
    ----------
    is_large
        Whether its chains are few and its moves dear, so that no decision waits for one.
    move_below, refuse_below
        Effective shares. Weights that leave less than the first call for a move. Those that would
        leave less than the second are not applied, and their rows wait for the move.
    slack
        The error in the energy that the Metropolis test lets pass between stages of tempering.
    weighs_modes, follows_discounts
        Whether it searches for modes, and whether its weights follow rows that are forgotten.
    least_kept
        The share of its observations that a pool must still have, or else be moved.
    """

    is_large: bool
    move_below: float
    refuse_below: float
    slack: float
    weighs_modes: bool
    follows_discounts: bool
    least_kept: float

    def draws_between_moves(self, rows: np.ndarray) -> np.ndarray:
        """How many a pool may serve, on average."""

    def most_waiting(self, rows: Any) -> Any:
        """How many rows may wait for the next move of a pool that has learnt so many."""

    def is_routine(self, rows: int, size: int) -> bool:
        """Whether a pool of `rows` rows is so near the posterior of `size` that less will do."""

    def stage(self, bearable: float, power: float, rows: int, new: int, is_last: bool) -> float:
        """The power that a stage adds to that of `new` rows, given what the weights can bear.

        `is_last` says whether they are the last block.
        """


class Small:
    """The weights follow every row."""

    is_large = False
    move_below, refuse_below, slack = MOVE_BELOW, TEMPER_BELOW, 0.0
    weighs_modes = follows_discounts = True
    # Forgetting widens a posterior, and weights cannot put chains where there are none.
    least_kept = 1 / 3

    def __init__(self, dim: int, chains: int) -> None:
        self._dim, self._chains = dim, chains

    def draws_between_moves(self, rows: np.ndarray) -> np.ndarray:
        # A pool that stands still serves its tail in bursts, or not at all. A burst is cut short if
        # its own rewards move the posterior, which they do while there are few rows a parameter.
        return self._chains * np.minimum(np.maximum(rows / (8 * self._dim), 0.75), 6)

    def most_waiting(self, rows: Any) -> Any:
        return 0

    def is_routine(self, rows: int, size: int) -> bool:
        return False

    def stage(self, bearable: float, power: float, rows: int, new: int, is_last: bool) -> float:
        return bearable


class Large:
    """With so many parameters the weights would last a few rows, and every move is dear."""

    is_large = True
    move_below = refuse_below = 0.5
    weighs_modes = follows_discounts = False
    # It lags behind forgetting by no more than it does behind new rows.
    least_kept = 0.95
    _LAST_STAGE_FROM = 0.9

    def __init__(self, dim: int) -> None:
        # Far from the posterior, many parameters' errors add up to more than any step could pass.
        self._dim, self.slack = dim, 0.003 * dim

    def draws_between_moves(self, rows: np.ndarray) -> np.ndarray:
        return np.maximum(rows / 8, 256)

    def most_waiting(self, rows: Any) -> Any:
        return rows // 20

    def is_routine(self, rows: int, size: int) -> bool:
        return rows > 0 and size - rows <= 1 + rows // 10

    def stage(self, bearable: float, power: float, rows: int, new: int, is_last: bool) -> float:
        """Stages that the weights can bear would number some multiple of sqrt(parameters).

        So the weights only weed out chains that are stuck, and the move does the rest. The last
        stage is short, so that it starts near its goal.
        """
        leap = 2 * bearable * self._dim**0.5
        if not rows:
            # The first rows at most triple their power.
            leap = min(leap, max(bearable, 2 * power))
        are_many = is_last and new > 4 + rows // 4 and bearable < 1 - power
        if are_many and power < self._LAST_STAGE_FROM - 1e-3:
            return min(leap, self._LAST_STAGE_FROM - power)
        return leap


def regime_for(dim: int, chains: int) -> Regime:
    return Large(dim) if dim > max(chains // 2, _FEWEST_LARGE) else Small(dim, chains)


def points_for(density: Any, chains: int) -> int:
    """How many a mass matrix is fitted to. It can allow for a quarter as many directions.

    Where every row reads every parameter, more cost little beside the rows, and are often needed.
    """
    points = chains
    while points < _POINTS_IF_DENSE < density.dim and not density.is_sparse:
        points *= 2
    return points
