"""Notices that a posterior's latest rows come from other parameters than its earlier ones.

Some draws from the posterior give each new row's predictive likelihood. Some *rivals*, which are
points farther out, give its likelihood after a change. Each rival keeps Page's cumulative sum of
the log ratio, and the mean of their exponentials is a Bayes factor for a change at the best time.
A rival is always chosen before the rows that it is judged on, so with steady arms and exact
predictions, false alarms are on average at least as many rows apart as the threshold.
"""

import math
from typing import Any, NamedTuple

import numpy as np

DRAWS, RIVALS = 128, 256
# The key of the sums over all of a posterior's rows. A joint model also has sums for each arm.
EVERY_ARM = -1
# No observation counts for more than this, so that an outlier or two is not a change.
MOST_A_ROW, _LEAST_A_ROW = 3.0, -50.0
# The threshold rises in proportion to the observations past so many.
_STEADY_FROM = 300
# A change in one arm is the simpler account, so one in all arms at once needs more evidence.
_MARGIN_FOR_ALL = math.log(10)
_FEWEST_EFFECTIVE = DRAWS / 3
# A rival with a higher sum than this is on to something, and is kept when the rest are renewed.
_PROMISING = 1.0
_NEAREST_RIVAL, _SHARE_SHRUNK = 2.0, 0.25


class Sums(NamedTuple):
    """Each rival's cumulative sum, and the clock's reading when that was last 0."""

    evidence: np.ndarray
    since: np.ndarray


class Watch(NamedTuple):
    """`z` has the draws and then the rivals, which were `born` at some reading of the clock.

    The draws were made when the posterior had `mass` observations, and later rows have given them
    `log_weights`.
    """

    z: np.ndarray
    log_weights: np.ndarray
    mass: float
    born: np.ndarray
    sums: dict[int, Sums]


class Alarm(NamedTuple):
    """A change after the clock read `since`, in one arm of a joint model or in `EVERY_ARM`.

    `rival` is the place in the watch's `z` of the point with most evidence.
    """

    key: int
    since: int
    noticed: int
    rival: int


def needs_renewing(watch: Watch, mass: float) -> bool:
    weights = np.exp(watch.log_weights)
    return not (mass <= 2 * watch.mass + 1 and weights @ weights < 1 / _FEWEST_EFFECTIVE)


def renewed(
    rng: np.random.Generator,
    watch: Watch | None,
    draws: np.ndarray,
    centre: np.ndarray,
    mass: float,
    clock: int,
) -> Watch:
    """With new draws from the posterior, and new rivals in place of those that show no promise.

    Rivals are spread from twice the posterior's width to that which one row would leave. In many
    dimensions those seldom point the right way, so others lie towards the prior's `centre`.
    """
    mean = draws.mean(axis=0)
    offsets = np.concatenate([draws - mean, mean - draws])
    widest = max(mass**0.5, 2 * _NEAREST_RIVAL)
    widths = np.exp(rng.uniform(math.log(_NEAREST_RIVAL), math.log(widest), (RIVALS, 1)))
    shrunk = centre + rng.uniform(-1, 1, (RIVALS, 1)) * (mean - centre) + offsets
    rivals = np.where(rng.random((RIVALS, 1)) < _SHARE_SHRUNK, shrunk, mean + widths * offsets)
    born, sums = np.full(RIVALS, clock), {}
    if watch is not None:
        own = [np.where(x.since < watch.born, 0, x.evidence) for x in watch.sums.values()]
        best = np.max([np.zeros(RIVALS), *own], axis=0)
        kept = best > max(_PROMISING, np.median(best))
        rivals[kept], born[kept], sums = watch.z[DRAWS:][kept], watch.born[kept], watch.sums
    z = np.concatenate([draws, rivals]).astype(draws.dtype)
    return Watch(z, np.full(DRAWS, -math.log(DRAWS)), mass, born, sums)


class Steps(NamedTuple):
    """Rows in order, with the axes (watch, row): several for one watch, or one for each of several.

    `terms` has their log likelihoods at every point of the watch's `z`. `keys` are their arms if
    the model is joint and knows them. `counts` are their observations.
    """

    terms: np.ndarray
    counts: np.ndarray
    keys: np.ndarray | None
    begins: np.ndarray
    ends: np.ndarray


def log_sum(logs: np.ndarray) -> np.ndarray:
    top = logs.max(axis=-1)
    return top + np.log(np.exp(logs - top[..., None]).sum(axis=-1))


def watched(watches: list[Watch], steps: Steps, odds: float) -> list[tuple[Watch, Alarm | None]]:
    """Each watch after its rows, and the first alarm that they raise. NumPy must not warn."""
    terms, log_weights = np.fmax(steps.terms, -1e30), np.array([x.log_weights for x in watches])
    paths = log_weights[:, None] + _running(np.add, terms[..., :DRAWS])
    totals = log_sum(paths)
    predictive = totals.copy()
    predictive[:, 1:] -= totals[:, :-1]
    gains = terms[..., DRAWS:] - predictive[..., None]
    gains = np.maximum(np.minimum(gains, MOST_A_ROW * steps.counts[..., None]), _LEAST_A_ROW)

    thresholds = np.log([odds * max(x.mass / _STEADY_FROM, 1) * RIVALS for x in watches])
    born = np.array([x.born for x in watches])
    sums, alarms = [dict(x.sums) for x in watches], [list[Alarm]() for _ in watches]
    for keys, rows in _parts(steps):
        is_for_all_of_several = keys[0] == EVERY_ARM and steps.keys is not None
        needed = thresholds + _MARGIN_FOR_ALL * is_for_all_of_several
        before = [own.get(key) for own, key in zip(sums, keys, strict=True)]
        clocks = steps.begins[:, rows], steps.ends[:, rows]
        after, found = _accumulated(before, born, gains[:, rows], *clocks, needed)
        for own, key, new in zip(sums, keys, after, strict=True):
            own[key] = new
        for place, alarm in found.items():
            alarms[place].append(Alarm(keys[place], *alarm))

    log_weights = paths[:, -1] - totals[:, -1:]
    return [
        (
            Watch(x.z, weights.copy(), x.mass, x.born, own),
            min(raised, key=lambda alarm: (alarm.noticed, -alarm.key)) if raised else None,
        )
        for x, weights, own, raised in zip(watches, log_weights, sums, alarms, strict=True)
    ]


def _running(operation: np.ufunc, x: np.ndarray) -> np.ndarray:
    # NumPy is slow to accumulate along an axis of length 1.
    return x if x.shape[1] == 1 else operation.accumulate(x, axis=1)


def _parts(steps: Steps) -> list[tuple[list[int], Any]]:
    """For each of the sums that these rows add to, its key in every watch, and its rows."""
    everything = [EVERY_ARM] * len(steps.terms), slice(None)
    if steps.keys is None:
        return [everything]
    if steps.keys.shape[1] == 1:
        return [(steps.keys[:, 0].tolist(), slice(None)), everything]
    return [*(([key], steps.keys[0] == key) for key in set(steps.keys[0].tolist())), everything]


def _accumulated(
    sums: list[Sums | None],
    born: np.ndarray,
    gains: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    thresholds: np.ndarray,
) -> tuple[list[Sums], dict[int, tuple[int, int, int]]]:
    """Page's recursion for many rows at once: a sum is its path's height above its lowest point.

    Also, for each watch that passes its threshold, an alarm's `since`, `noticed` and `rival`.
    """
    known = [x or Sums(np.zeros(RIVALS), own) for x, own in zip(sums, born, strict=True)]
    evidence, since = np.array([x.evidence for x in known]), np.array([x.since for x in known])
    evidence[since < born] = 0
    since = np.where(evidence > 0, since, np.maximum(begins[:, :1], born))
    paths = evidence[:, None] + _running(np.add, gains)
    lowest = _running(np.minimum, np.minimum(paths, 0))
    heights = paths - lowest

    def began(row: int) -> np.ndarray:
        at_lowest = ends[0, paths[0, : row + 1].argmin(axis=0)] if row else ends[:, :1]
        return np.where(lowest[:, row] < 0, at_lowest, since)

    found = {}
    for place in (heights.max(axis=(1, 2)) > thresholds - math.log(RIVALS)).nonzero()[0].tolist():
        if len(over := (log_sum(heights[place]) > thresholds[place]).nonzero()[0]):
            row = over.item(0)
            rival = int(heights[place, row].argmax())
            found[place] = began(row).item(place, rival), ends.item(place, row), DRAWS + rival
    # Copies, so that a watch that is seldom changed does not keep a whole batch's arrays alive.
    last = zip(heights[:, -1], began(paths.shape[1] - 1), strict=True)
    return [Sums(height.copy(), start.copy()) for height, start in last], found
