"""What a stored agent has been doing, from a bounded number of its events."""

import math
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

import numpy as np

from ppl_bandits.data.arms import Label
from ppl_bandits.storage import lookups
from ppl_bandits.storage.events import DECISION, REWARD, Entry, Id
from ppl_bandits.storage.stored_ledger import StoredLedger

SAMPLED_EVENTS, RECENT_DECISIONS, TIMED_REWARDS = 10_000, 1000, 500
# The sample may hold no recent decision, so those are looked for apart, back from the end.
_SEARCHED_AT_ONCE, _MOST_SEARCHED = 1000, 50_000
_MOST_STEPS = 40
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_STEPS = (
    *(1, 2, 5, 10, 30),
    *(n * _MINUTE for n in (1, 2, 5, 10, 30)),
    *(n * _HOUR for n in (1, 2, 6, 12)),
)


class Traffic(NamedTuple):
    """The decisions for each arm in periods of `step` seconds, of which the last is under way."""

    start: float
    step: int
    counts: dict[Label, np.ndarray]
    is_sample: bool


class Activity(NamedTuple):
    """`recent` has the latest decisions, and `delays` the seconds that some rewards took."""

    traffic: Traffic | None
    recent: list[Entry]
    delays: np.ndarray


def of(ledger: StoredLedger, time: float) -> Activity:
    events = ledger.events
    numbers = _spread_over(events)
    made, rewarded = [], []
    for event in lookups.numbered(ledger.store, numbers):
        if event.kind == DECISION:
            made += [(entry.time, entry.arm) for entry in Entry.made_by(event, 0)]
        elif event.kind == REWARD:
            rewarded.append((event.body[0], event.body[1]))
    traffic = _traffic(made, events / len(numbers), time) if made else None
    return Activity(traffic, _recent(ledger, events), _delays(ledger, rewarded[-TIMED_REWARDS:]))


def _spread_over(events: int) -> list[int]:
    """All events' numbers, or one from each of many equal stretches.

    It lies anywhere in its stretch, since decisions and rewards may well take turns.
    """
    if events <= SAMPLED_EVENTS:
        return list(range(1, events + 1))
    edges = np.linspace(0, events, SAMPLED_EVENTS + 1).astype(int)
    return (1 + np.random.default_rng(0).integers(edges[:-1], edges[1:])).tolist()


def _traffic(made: list[tuple[float, Label]], weight: float, time: float) -> Traffic:
    times = [moment for moment, _ in made]
    first, last = min(times), max(time, *times)
    least = (last - first) / _MOST_STEPS
    step = next((x for x in _STEPS if x >= least), _DAY * math.ceil(least / _DAY))
    start = first // step * step
    size, counts = (
        int((last - start) // step) + 1,
        defaultdict[Label, np.ndarray](lambda: np.zeros(size)),
    )
    for moment, arm in made:
        counts[arm][int((moment - start) // step)] += weight
    return Traffic(start, step, dict(counts), weight > 1)


def _recent(ledger: StoredLedger, events: int) -> list[Entry]:
    found: list[Entry] = []
    wanted = min(RECENT_DECISIONS, ledger.count)
    for last in islice(range(events, 0, -_SEARCHED_AT_ONCE), _MOST_SEARCHED // _SEARCHED_AT_ONCE):
        if len(found) >= wanted:
            break
        numbers = range(max(last - _SEARCHED_AT_ONCE, 0) + 1, last + 1)
        own = lookups.numbered(ledger.store, numbers)
        found = [
            x for event in own if event.kind == DECISION for x in Entry.made_by(event, 0)
        ] + found
    return found[-RECENT_DECISIONS:]


def _delays(ledger: StoredLedger, rewarded: list[tuple[Id, float]]) -> np.ndarray:
    made = lookups.decisions(ledger.store, {id for id, _ in rewarded})
    # Two machines' clocks may differ.
    return np.array([max(time - made[id][0].time, 0.0) for id, time in rewarded])
