"""Identical rows as one, with the sum of their weights, so that clicks cost next to nothing."""

from typing import NamedTuple

import numpy as np
from jax.tree_util import tree_leaves

from ppl_bandits.data import ageing
from ppl_bandits.data.history import Age, History, Selection

# Rows are worth merging if this share of the first few, or later the first many, are repeats.
_FEW, _MANY, _REPEATS = 32, 1024, 0.1
_MOST_DISTINCT = 8192
_CHUNK = 2**16


class Tally(NamedTuple):
    """The distinct rows among a posterior's first `rows`, or None if merging does not pay."""

    rows: int
    sample: int
    found: Selection | None
    age: Age


def every_row(history: History, posterior: int, start: int, stop: int) -> Selection:
    places = history.places(posterior, start, stop)
    return Selection(places, history.weights_at(places))


def counting(rows: Selection) -> Selection:
    """Without the rows that are forgotten, or are what rounding has left of such rows."""
    if (kept := rows.weights > 1e-12 * rows.weights.max(initial=0)).all():
        return rows
    return Selection(rows.places[kept], rows.weights[kept])


def merged(history: History, posterior: int, start: int, stop: int) -> Selection | None:
    """The distinct rows from `start` to `stop`, if there are few.

    The result depends on the rows alone, and not on what was asked before.
    """
    if stop - start < _FEW:
        return None
    sample, tallies = _FEW if stop - start < _MANY else _MANY, history.buffers.tallies
    tally = None if start else tallies.found.get(posterior)
    if tally is None or tally.rows > stop or tally.sample != sample:
        found = _distinct(history, every_row(history, posterior, start, start + sample))
        repeat = len(found.places) <= (1 - _REPEATS) * sample
        tally = Tally(start + sample, sample, found if repeat else None, history.age)
    if tally.found is not None and tally.age != history.age:
        places, weights = tally.found
        scaled = Selection(places, weights * (history.age.scale / tally.age.scale))
        changed = ageing.changes_in(history, posterior, tally.rows, tally.age)
        tally = tally._replace(found=_joined(history, scaled, changed), age=history.age)
    while tally.found is not None and tally.rows < stop:
        end = min(tally.rows + _CHUNK, stop)
        added = every_row(history, posterior, tally.rows, end)
        found = _joined(history, tally.found, added)
        tally = Tally(
            end, sample, found if len(found.places) <= _MOST_DISTINCT else None, history.age
        )
    if not start:
        tallies.size = max(tallies.size, history.size)
        tallies.found[posterior] = tally
    return tally.found and counting(tally.found) if history.is_weighted else tally.found


def _joined(history: History, *parts: Selection) -> Selection:
    return _distinct(history, Selection(*map(np.concatenate, zip(*parts, strict=True))))


def _distinct(history: History, rows: Selection) -> Selection:
    size = len(rows.places)
    columns = [x[rows.places].reshape(size, -1) for x in tree_leaves(history.buffers.data)]
    table = np.hstack([np.ascontiguousarray(column).view(np.uint8) for column in columns])
    width = table.shape[1]
    keys = table.view(f"u{width}" if width in (4, 8) else f"V{width}").ravel()
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    return Selection(rows.places[firsts], np.bincount(kinds, rows.weights))
