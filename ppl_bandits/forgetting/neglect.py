"""Looks again at arms that the policy has given up, since they may have improved.

An arm's *suspicion* stands for the odds that it has. It grows by up to 1 in each *interval* that
passes, and a row multiplies it by the likelihood ratio for "this arm is now far better". That is
the statistic of Shiryaev and Roberts. An arm is soon served once its suspicion nears 1, so it is
checked about once an interval, and again at once if it does well.

With K arms and t observations, an interval is a multiple of sqrt(K t). The regret of the checks and
that of the wait for one then both grow as sqrt(K t), so neither comes to outweigh the other.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl_bandits.data.history import History
from ppl_bandits.forgetting.detection import DRAWS, MOST_A_ROW, log_sum

_INTERVAL = 2.5
# "Far better" is so many of a watch's rivals, namely those that would make the arm worth most.
_BEST_RIVALS = 8
# Suspicion grows more slowly in an arm that would then gain less than a check of it loses.
_SLOWEST_PACE = 0.1
_MOST_SUSPICION = 10.0
_ROWS_IN_THE_EARNINGS = 32
# An arm's chance of being checked, in checks an interval, is a steep power of its suspicion.
# So checks are evenly spaced, and yet each is a matter of chance and has a propensity.
_RATE, _STEEPNESS, _LEAST_CHECKED = 6.0, 6, 0.4
# That is bounded, and more tightly if so many checks would be made before any was answered.
_HIGHEST_RATE, _LOWEST_BOUND, _MOST_UNANSWERED = 40.0, 2.0, 3.0
_MOST_TRAFFIC = 0.25


class Suspicions(NamedTuple):
    """Those of the arms, as of a reading of the `clock`.

    Attributes
    ----------
    amounts
        Each arm's suspicion.
    values, hopes
        What each was worth at its latest row, and would have been if far better. NaN if unknown.
    earnings
        For each run, the recent mean value of the arms that were served.
    batch, waiting
        The observations in the latest update, and the decisions by id that have no reward yet.
    """

    amounts: np.ndarray = np.zeros(0)
    values: np.ndarray = np.zeros(0)
    hopes: np.ndarray = np.zeros(0)
    earnings: np.ndarray = np.zeros(0)
    clock: int = 0
    batch: int = 1
    waiting: int = 0


def _interval(clock: int, n_arms: int) -> float:
    return _INTERVAL * math.sqrt(n_arms * max(clock, 1))


def prospects(terms: np.ndarray, values: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """For each (watch, row): the log ratio for a far better arm, its value now, and its value so.

    `terms` are as in `Steps`, and `values` are those of the row's arm at the same points.
    """
    terms, values = np.fmax(terms, -1e30), values.astype(float)
    best = DRAWS + np.argpartition(-values[..., DRAWS:], _BEST_RIVALS)[..., :_BEST_RIVALS]
    improved = log_sum(np.take_along_axis(terms, best, -1)) - math.log(_BEST_RIVALS)
    ratios = improved - log_sum(log_weights[:, None] + terms[..., :DRAWS])
    hoped = np.take_along_axis(values, best, -1).mean(axis=-1)
    present = np.vecdot(values[..., :DRAWS], np.exp(log_weights[:, None]))
    return np.stack([np.minimum(ratios, MOST_A_ROW), present, hoped], axis=-1)


def _from_rows(history: History, interval: float) -> Suspicions:
    """By when each arm was last pulled. One with no rows is left to the policy for now."""
    assert history.buffers.clocks is not None
    arms, ends = (x[: history.size] for x in (history.buffers.arms, history.buffers.clocks[1]))
    last = np.zeros(len(history.pulls))
    np.maximum.at(last, arms[arms >= 0], ends[arms >= 0])
    amounts = np.where(last > 0, history.total - last, 0) / interval
    unknown = np.full(len(last), np.nan)
    return Suspicions(amounts, unknown, unknown, np.full(history.runs, np.nan), history.total)


def _paces(suspicions: Suspicions) -> np.ndarray:
    """What each arm's suspicion gains in an interval."""
    earned = suspicions.earnings.repeat(len(suspicions.values) // len(suspicions.earnings))
    gains, losses = suspicions.hopes - earned, earned - suspicions.values
    return np.where(losses > 0, (gains / losses).clip(_SLOWEST_PACE, 1), 1)


def after_rows(
    before: Suspicions,
    history: History,
    present: int,
    arms: np.ndarray,
    counts: np.ndarray,
    found: np.ndarray,
) -> Suspicions:
    """With rows that `history` has yet to learn, and their `prospects`, among `present` arms.

    A row with no prospects, which are then NaN, clears its arm.
    """
    passed = history.duration(counts)
    interval = _interval(history.total + passed, present)
    known = before if len(before.amounts) == len(history.pulls) else _from_rows(history, interval)
    amounts = np.minimum(known.amounts + _paces(known) * (passed / interval), _MOST_SUSPICION)
    values, hopes, earnings = (x.copy() for x in (known.values, known.hopes, known.earnings))
    for arm, (ratio, value, hoped) in zip(arms.tolist(), found.tolist(), strict=True):
        if not math.isfinite(ratio + value) or math.isnan(hoped):
            amounts[arm] = 0
            continue
        amount = amounts.item(arm) * math.exp(ratio)
        # What a check leaves is squared, or the next would follow well within an interval.
        amounts[arm] = min(amount, amount**2, _MOST_SUSPICION)
        values[arm], hopes[arm], run = value, hoped, arm * history.runs // len(amounts)
        earned = value if math.isnan(earnings.item(run)) else earnings.item(run)
        earnings[run] = earned + (value - earned) / _ROWS_IN_THE_EARNINGS
    return Suspicions(
        amounts, values, hopes, earnings, history.total + passed, before.batch, before.waiting
    )


def cleared(before: Suspicions, arms: list[int]) -> Suspicions:
    """Once the change in some arms has been found."""
    amounts = before.amounts.copy()
    amounts[arms] = 0
    return before._replace(amounts=amounts)


def chances(suspicions: Suspicions, offered: np.ndarray, present: int, waiting: int) -> np.ndarray:
    """Each arm's of being checked in a decision, with the axes (run, arm)."""
    interval, lag = _interval(suspicions.clock, present), max(suspicions.batch, waiting)
    bound = min(max(_MOST_UNANSWERED * interval / lag, _LOWEST_BOUND), _HIGHEST_RATE)
    rates = np.minimum(_RATE * suspicions.amounts**_STEEPNESS, bound)
    rates[suspicions.amounts < _LEAST_CHECKED] = 0
    found = rates.reshape(-1, len(offered)) * (offered / interval)
    return found / np.maximum(found.sum(axis=1, keepdims=True) / _MOST_TRAFFIC, 1)
