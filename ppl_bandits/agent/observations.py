"""An agent's weighted rows as a plain list of observations, which is what ArviZ takes."""

from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data.history import History


class Observations(NamedTuple):
    """In order of arrival.

    Attributes
    ----------
    data
        Their rows.
    rows
        The numbers of those among the rows that still count.
    arms
        Their arms' places among the present ones.
    shares
        How much of each the posterior has learnt: 1, unless its whole row weighs less.
    """

    data: Tree
    rows: np.ndarray
    arms: np.ndarray
    shares: np.ndarray


class Listing(NamedTuple):
    """The `places` of a history's rows that still count, and how often each is listed."""

    history: History
    present: np.ndarray
    places: np.ndarray
    copies: np.ndarray

    @classmethod
    def of(cls, history: History, present: np.ndarray, most: int | None) -> "Listing":
        """Each row of the `present` arms as often as it weighs, or in proportion up to `most`."""
        weights = history.weights_at(np.arange(history.size))
        places = weights.nonzero()[0]
        weights = weights[places] * np.isin(history.buffers.arms[places], present)
        if most is not None and weights.sum() > most:
            weights *= most / weights.sum()
        return cls(history, present, places, _rounded(weights))

    @property
    def size(self) -> int:
        return int(self.copies.sum())

    def observations(self) -> Observations:
        rows = np.repeat(np.arange(len(self.places)), self.copies)
        data, weights = self.history.take(self.places[rows])
        arms = self.present.searchsorted(self.history.buffers.arms[self.places[rows]])
        return Observations(data, rows, arms, np.minimum(weights, 1))


def _rounded(weights: np.ndarray) -> np.ndarray:
    """Each up or down without bias, by systematic resampling in a shuffled order.

    All agents with these weights must list the same rows, so the random numbers are fixed. They
    run from the newest row back, since agents may differ in the faded rows that they still hold.
    """
    rng = np.random.default_rng(0)
    offset, order = rng.random(), rng.random(len(weights))[::-1].argsort()
    fractions, copies = np.modf(weights)
    copies[order] += np.diff(np.floor(offset + fractions[order].cumsum()), prepend=0)
    return copies.astype(np.int64)
