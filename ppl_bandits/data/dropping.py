"""Takes the rows of forgotten arms out of a history. Each function copies all the other rows."""

import numpy as np

from ppl_bandits._utils._numerics import each
from ppl_bandits.data.history import History


def emptied(history: History, arms: list[int]) -> History:
    """With no rows of these arms, which keep their indices."""
    numbers = np.arange(len(history.pulls))
    numbers[arms] = -1
    return _renumbered(history, numbers, len(numbers))


def only(history: History, arms: np.ndarray) -> History:
    """With only these arms and their rows. Their indices become 0, 1, 2 and so on."""
    numbers = np.full(len(history.pulls), -1)
    numbers[arms] = np.arange(len(arms))
    return _renumbered(history, numbers, len(arms))


def _renumbered(history: History, numbers: np.ndarray, n_arms: int) -> History:
    """`numbers` has each arm's new index, or -1. The rows that stay keep their weights exactly."""
    old, age = history.buffers, history.age
    arms = numbers[old.arms[: history.size]]
    kept = np.flatnonzero(arms >= 0)
    rows, clocks = history.as_given(kept), old.clocks and (old.clocks[0][kept], old.clocks[1][kept])
    if "arm" in rows:
        rows["arm"] = arms[kept].astype(rows["arm"].dtype)
    blank = History.empty(each(lambda x: x[0, ...], old.data), n_arms, history.joint, bool(clocks))
    stored = blank.stored(arms[kept], rows, old.weights[kept], clocks)

    def carried(totals: np.ndarray) -> np.ndarray:
        found = np.zeros(n_arms, totals.dtype)
        found[numbers[numbers >= 0]] = totals[numbers >= 0]
        return found

    first, whole, compacted = kept.searchsorted([age.first, age.whole, history.compacted]).tolist()
    return stored._replace(
        pulls=carried(history.pulls),
        masses=None if history.masses is None else carried(history.masses),
        reward_sums=None if history.reward_sums is None else carried(history.reward_sums),
        # If rows age, this is their clock, which never goes back.
        total=history.total - (0 if clocks else int(history.pulls[numbers < 0].sum())),
        age=age._replace(first=first, whole=whole, share=age.share if whole else 1.0),
        compacted=compacted,
    )
