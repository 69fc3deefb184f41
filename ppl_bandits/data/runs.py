"""From one history to that of a simulation's runs, and back."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np

from ppl_bandits._utils._numerics import each
from ppl_bandits.data.history import History


def for_runs(history: History, runs: int) -> History:
    """One in which each of so many runs has all of these rows."""
    n_arms, numbers = len(history.pulls), np.arange(runs, dtype=np.int32)
    if history.joint:
        # Rows with no weights never change a total, so those of removed arms can have any arm.
        kept, arms = np.arange(history.size), history.buffers.arms[: history.size]
        arms = arms.clip(max=n_arms - 1)[:, None]
    else:
        arms = np.full(history.size, -1, np.int32)
        for arm in history.sizes.nonzero()[0].tolist():
            arms[history.places(arm)] = arm
        kept = (arms >= 0).nonzero()[0]
        arms = arms[kept, None]
    arms = np.where(arms < 0, ~numbers, arms + n_arms * numbers).ravel()
    unowned = None if history.unowned is None else np.tile(history.unowned, runs)
    return _of_rows(history, kept.repeat(runs), arms, runs, partial(np.tile, reps=runs), unowned)


def of_run(history: History, run: int) -> History:
    n_arms, arms = len(history.pulls) // history.runs, history.buffers.arms[: history.size]
    kept = (history.run_of(arms) == run).nonzero()[0]
    arms = np.where(arms[kept] < 0, ~0, arms[kept] % n_arms)
    unowned = None if history.unowned is None else history.unowned[[run]]
    own = itemgetter(slice(run * n_arms, (run + 1) * n_arms))
    return _of_rows(history, kept, arms, 1, own, unowned)


def _of_rows(
    history: History,
    places: np.ndarray,
    arms: np.ndarray,
    runs: int,
    regrouped: Callable[[np.ndarray], np.ndarray],
    unowned: np.ndarray | None,
) -> History:
    """`places` are in rising order. `regrouped` makes the new arms' totals from the old ones'."""
    old, age, pulls = history.buffers, history.age, regrouped(history.pulls)
    row = each(lambda x: x[0, ...], old.data)
    fresh = History.empty(row, len(pulls), history.joint, old.clocks is not None, runs)
    fresh = fresh._replace(unowned=unowned)
    clocks = old.clocks and (old.clocks[0][places], old.clocks[1][places])
    fresh = fresh.stored(arms, history.as_given(places), old.weights[places], clocks)
    first, whole, compacted = places.searchsorted(
        [age.first, age.whole, history.compacted]
    ).tolist()
    return fresh._replace(
        pulls=pulls,
        reward_sums=None if history.reward_sums is None else regrouped(history.reward_sums),
        masses=None if history.masses is None else regrouped(history.masses),
        unowned=unowned,
        total=history.total,
        age=age._replace(first=first, whole=whole),
        compacted=compacted,
    )
