"""How far the bandit that serves is behind the young decisions, and when it must catch up."""

import math
from typing import NamedTuple

import numpy as np

from ppl_bandits.delays.young import Columns

# A posterior moves by about the root of the share by which its observations grow, in sd. So this
# much growth, summed over the arms, leaves it about a quarter of an sd behind. Among many arms
# the sum may be a few times as much, since several share it.
_MOST_GROWTH, _MOST_SHARERS = 1 / 16, 4
# Catching up reads every row and visits every arm. So it waits for an event for each so many rows
# and arms, and for a few in any case, unless there have been few decisions at all.
_ROWS_AN_EVENT, _ARMS_AN_EVENT, _FEW_EVENTS = 2000, 4, 16
# Silent decisions have gained much of their weight once they have aged by this share.
_AGEING = 0.25


class Backlog(NamedTuple):
    """`events` have been missed, and `growth` is their sum as shares of their arms' observations.

    The next two are what the silent decisions will add to those, once the clock passes `aged_at`.
    """

    events: float = 0.0
    growth: float = 0.0
    silent_events: float = 0.0
    silent_growth: float = 0.0
    aged_at: float = math.inf

    @classmethod
    def after(
        cls, clock: float, own: Columns, weights: np.ndarray, masses: np.ndarray
    ) -> "Backlog":
        """That of a bandit which has just given these weights to the young decisions."""
        lacking = 1 - weights
        if not (events := lacking.sum().item()):
            return cls()
        age = max((lacking @ (clock - own.times)).item() / events, 0)
        growth = (lacking @ (1 / (1 + masses[own.arms]))).item()
        return cls(0.0, 0.0, events, growth, clock + _AGEING * age)

    def joined(self, events: np.ndarray, masses: np.ndarray) -> "Backlog":
        """With more events, by arm."""
        return self.plus(events.sum().item(), (events @ (1 / (1 + masses))).item())

    def plus(self, events: float, growth: float) -> "Backlog":
        return Backlog(self.events + events, self.growth + growth, *self[2:])

    def urgent(self) -> "Backlog":
        return self.plus(math.inf, math.inf)

    @property
    def is_urgent(self) -> bool:
        return self.events == math.inf

    def is_due(self, clock: float, decisions: int, rows: int, arms: int) -> bool:
        events, growth = self.events, self.growth
        if clock > self.aged_at:
            events, growth = events + self.silent_events, growth + self.silent_growth
        if growth < _MOST_GROWTH * min(max(arms / _ARMS_AN_EVENT, 1), _MOST_SHARERS):
            return False
        fewest = min(max(_FEW_EVENTS, arms / _ARMS_AN_EVENT), _MOST_GROWTH * decisions)
        return events >= max(fewest, rows / _ROWS_AN_EVENT)


NO_BACKLOG = Backlog()
