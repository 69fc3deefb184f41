"""Finds whether a log's rows are the arms of slates, and each one's position."""

from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits.analysis.logs.numbers import numbers
from ppl_bandits.analysis.logs.tables import Table, matches
from ppl_bandits.errors import InputError

_COLUMN = "position"
# With no ids, this share of the rows past a first position must follow on from the row before.
_IN_ORDER = 0.98
_MOST_POSITIONS = 100_000
UNUSED = (
    "The rows do not lie in slates, so each is taken for a decision of its own. If the column "
    "'position' is a row's place in a slate, say so with position='position' or --position."
)
_FROM_ONE = "No row has the position 0, so positions are taken to count from 1."


class SlateRows(NamedTuple):
    """Each row's position from 0, and a number that the rows of one slate share."""

    positions: np.ndarray
    slates: np.ndarray

    def part(self, rows: slice) -> "SlateRows":
        return SlateRows(self.positions[rows], self.slates[rows])


def read(table: Table, name: Any, decimal: str | None) -> tuple[SlateRows | None, list[str]]:
    """With notes on what was assumed. `name` is that of the column, if the user has given it."""
    if name is None and not _may_have_slates(table):
        return None, []
    try:
        positions = _positions(table, _COLUMN if name is None else name, decimal)
    except InputError:
        if name is not None:
            raise
        return None, []  # It is something else, such as a job.
    notes = [] if positions.min() != 1 or table.is_of_an_agent else [_FROM_ONE]
    positions -= len(notes)
    slates, are_evident = _slates(table, positions)
    if name is None and not (are_evident or table.is_of_an_agent):
        return None, [UNUSED] if positions.any() else []
    return SlateRows(positions, slates), notes


def _may_have_slates(table: Table) -> bool:
    """In an agent's log, the columns after the status are those of the context."""
    found = matches(table.header, _COLUMN)
    return len(found) == 1 and not (table.is_of_an_agent and found[0] > table.find("status"))


def _positions(table: Table, name: Any, decimal: str | None) -> np.ndarray:
    found = numbers(table, [name], (), decimal)[name]
    if (is_bad := (found < 0) | (found > _MOST_POSITIONS) | (found != found.round())).any():
        row = int(is_bad.argmax())
        raise table.error(
            f"{table.place(row)} has {found[row]:g} in column {name!r}, but a position must be a "
            f"whole number from 0 to {_MOST_POSITIONS:,}."
        )
    return found.astype(int)


def _slates(table: Table, positions: np.ndarray) -> tuple[np.ndarray, bool]:
    """Each row's, and whether the log itself shows that there are slates.

    They go by a column of ids that repeat, if no id has one position twice. Otherwise one begins
    wherever the position does not rise.
    """
    if len(matches(table.header, "id")) == 1:
        ids = table.labels("id")[1].astype(np.int64)
        places = ids * (positions.max() + 1) + positions
        if len(pandas.unique(ids)) < len(pandas.unique(places)) == len(ids):
            return ids, True
    steps = np.diff(positions, prepend=positions[0])
    follows_on = steps[positions > 0] == 1
    return np.cumsum(steps <= 0), bool(len(follows_on) and follows_on.mean() >= _IN_ORDER)
