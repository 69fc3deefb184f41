"""Identical rows as one, with the sum of their weights, so that clicks cost next to nothing."""

from typing import NamedTuple

import numpy as np
from jax.tree_util import tree_leaves

from ppl_bandits.model.history import History

# Rows are worth merging if this share of the first few, or later the first many, are repeats.
_FEW, _MANY, _REPEATS = 32, 1024, 0.1
_MOST_DISTINCT = 8192
_CHUNK = 2**16


class Selection(NamedTuple):
    """Some of a history's rows, with the weights by which they stand for others."""

    places: np.ndarray
    weights: np.ndarray


class Tally(NamedTuple):
    """The distinct rows among a posterior's first `rows`, or None if merging does not pay."""

    rows: int
    sample: int
    found: Selection | None


def every_row(history: History, posterior: int, start: int, stop: int) -> Selection:
    places = history.places(posterior, start, stop)
    return Selection(places, history.buffers.weights[places])


def merged(history: History, posterior: int, start: int, stop: int) -> Selection | None:
    """The distinct rows from `start` to `stop`, if there are few.

    The result depends on the rows alone, and not on what was asked before.
    """
    if stop - start < _FEW:
        return None
    sample, tallies = _FEW if stop - start < _MANY else _MANY, history.buffers.tallies
    tally = None if start else tallies.get(posterior)
    if tally is None or tally.rows > stop or tally.sample != sample:
        found = _distinct(history, every_row(history, posterior, start, start + sample))
        repeat = len(found.places) <= (1 - _REPEATS) * sample
        tally = Tally(start + sample, sample, found if repeat else None)
    while tally.found is not None and tally.rows < stop:
        end = min(tally.rows + _CHUNK, stop)
        added = every_row(history, posterior, tally.rows, end)
        found = _distinct(history, Selection(*map(np.concatenate, zip(tally.found, added))))  # noqa: B905
        tally = Tally(end, sample, found if len(found.places) <= _MOST_DISTINCT else None)
    if not start:
        tallies[posterior] = tally
    return tally.found


def _distinct(history: History, rows: Selection) -> Selection:
    size = len(rows.places)
    columns = [x[rows.places].reshape(size, -1) for x in tree_leaves(history.buffers.data)]
    table = np.hstack([np.ascontiguousarray(column).view(np.uint8) for column in columns])
    width = table.shape[1]
    keys = table.view(f"u{width}" if width in (4, 8) else f"V{width}").ravel()
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    return Selection(rows.places[firsts], np.bincount(kinds, rows.weights))
