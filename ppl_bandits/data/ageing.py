"""Lowers the weights of a history's rows, and drops the rows that no longer count.

Ageing writes nothing into the rows' buffers, so its cost does not grow with them. Compacting
copies them, and is done only when the rows have grown by a share.
"""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import each
from ppl_bandits.data.history import Age, History, Selection

# A row whose weight has fallen below this is dropped.
NEGLIGIBLE = 1e-6
_GROWTH, _LEAST_GROWTH = 1.25, 256


class Fade(NamedTuple):
    """Every weight was multiplied by `factor`, and then those of some `rows` were changed.

    The weights in `rows` are what was added to them, which is negative for a row that has left.
    `owners` are those rows' posteriors, in rising order.
    """

    factor: float
    rows: Selection
    owners: np.ndarray

    def posteriors(self, history: History) -> np.ndarray:
        """Those that it changes."""
        if self.factor != 1:
            return history.sizes.nonzero()[0]
        return self.owners if len(self.owners) < 2 else np.unique(self.owners)

    def rows_of(self, posterior: int) -> Selection:
        own = slice(
            bisect_left(self.owners.data, posterior), bisect_right(self.owners.data, posterior)
        )
        return Selection(self.rows.places[own], self.rows.weights[own])


def changes(history: History, old: Age, new: Age) -> Selection:
    """The rows whose share differs between two ages, with the change at the new scale."""
    if old.edge == new.edge:
        return Selection(np.zeros(0, int), np.zeros(0))
    places = np.arange(min(old.first, new.first), max(old.whole, new.whole))
    shares = new.shares(places) - old.shares(places)
    places, shares = places[shares != 0], shares[shares != 0]
    return Selection(places, new.scale * shares * history.buffers.weights[places])


def changes_in(history: History, posterior: int, rows: int, old: Age) -> Selection:
    """The same since `old`, among a posterior's first `rows` rows."""
    places, weights = changes(history, old, history.age)
    own = places <= history.places(posterior, rows - 1, rows).item()
    own &= history.posterior_of(history.buffers.arms[places]) == posterior
    return Selection(places[own], weights[own])


def aged(history: History, age: Age) -> tuple[History, Fade]:
    """The history at a later age, and what that changes."""
    history, buffers = history.weighted(), history.buffers
    old, sums, rewards = history.age, history.reward_sums, buffers.data["reward"]
    factor = age.scale / old.scale
    masses, sums = factor * history.observed, None if sums is None else factor * sums
    unowned = None if history.unowned is None else factor * history.unowned
    scaled = history._replace(masses=masses, reward_sums=sums, unowned=unowned, age=age)
    if old.first == old.whole == age.first - 1 == age.whole - 1 and unowned is None:
        # A window loses one row in each round, which plain numbers handle far sooner.
        place, arm = old.first, buffers.arms.item(old.first)
        weight = -age.scale * buffers.weights.item(place)
        masses[arm] = max(masses.item(arm) + weight, 0)
        if sums is not None and abs(reward := rewards.item(place)) > 0:
            sums[arm] = sums.item(arm) + weight * reward
        rows = Selection(np.array([place]), np.array([weight]))
        return scaled, Fade(factor, rows, np.array([history.posterior_of(arm)]))
    places, weights = changes(history, old, age)
    arms = buffers.arms[places]
    if len(places):
        scaled = scaled.credited(arms, weights, each(itemgetter(places), rewards))
    order = np.argsort(owners := history.posterior_of(arms), kind="stable")
    return scaled, Fade(factor, Selection(places[order], weights[order]), owners[order])


def needs_compacting(history: History) -> bool:
    age, kept = history.age, history.compacted
    if age.scale < NEGLIGIBLE:
        return True
    has_faded = age.scale < 1 or age.first > 0
    return has_faded and history.size > max(_GROWTH * kept, kept + _LEAST_GROWTH * history.runs)


def compacted(history: History, factors: np.ndarray | float = 1.0) -> History:
    """With only the rows that still count, once their weights are multiplied by `factors`."""
    age, old, size = history.age, history.buffers, history.size
    weights = age.scale * factors * old.weights[:size]
    weights[: age.first] = 0
    kept = np.flatnonzero(weights >= NEGLIGIBLE)
    row = each(lambda x: x[0, ...], old.data)
    is_timed = old.clocks is not None
    fresh = History.empty(row, len(history.pulls), history.joint, is_timed, history.runs)
    unowned = None if history.unowned is None else np.zeros(history.runs)
    fresh = fresh.weighted()._replace(unowned=unowned)
    fresh = fresh.stored(
        old.arms[kept],
        history.as_given(kept),
        weights[kept],
        old.clocks and (old.clocks[0][kept], old.clocks[1][kept]),
    )
    fresh = fresh._replace(pulls=history.pulls, total=history.total, compacted=len(kept))
    whole = int(kept.searchsorted(age.whole))
    return aged(fresh, Age(1.0, age.clock, 0, whole, age.share if whole else 1.0))[0]


def renumbered(history: History, present: np.ndarray) -> History:
    """A copy whose rows know their arms by their places among those `present`.

    Only a joint model goes on learning from the rows of other arms.
    """
    numbers, copy = np.full(len(history.pulls), -1), history.copy()
    numbers[present] = np.arange(len(present))
    arms = copy.buffers.arms[: copy.size]
    arms[:] = numbers[arms]
    if history.joint:
        copy = copy._replace(unowned=history.observed[numbers < 0].sum(keepdims=True))
    else:
        copy.buffers.weights[: copy.size][arms < 0] = 0
        arms.clip(0, out=arms)
    return copy.regrouped(itemgetter(present))
