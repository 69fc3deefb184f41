"""A log of decisions with their chances, checked."""

import ast
import re
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import each
from ppl_bandits.agent import decision_log
from ppl_bandits.analysis.logs.decisions import read_decisions
from ppl_bandits.analysis.logs.numbers import is_text, numbers
from ppl_bandits.analysis.logs.sources import Reading, table_of
from ppl_bandits.analysis.logs.tables import GAP, Table, matches
from ppl_bandits.analysis.off_policy import slate_rows
from ppl_bandits.analysis.off_policy.slate_rows import SlateRows
from ppl_bandits.errors import InputError

# A chance that has been rounded may pass 1 by this much.
_ROUNDING = 1e-9
# An agent's log has a column for each named outcome, which begins with this.
OUTCOME = "reward."


class Names(NamedTuple):
    arm: Any
    reward: Any
    probability: Any
    context: Any
    value: Any = None
    unit: Any = None
    position: Any = None


class Logged(NamedTuple):
    """`rows` are the table's that are used, and `arms` and `chances` have an entry for each.

    `parsed` has the whole columns of outcomes. `warnings` are those of the table's notes that a
    user would not expect. `slates` is None if each row is a decision of its own.
    """

    table: Table
    names: Names
    labels: list[str]
    rows: slice
    arms: np.ndarray
    chances: np.ndarray
    parsed: dict[Any, np.ndarray]
    decimal: str | None
    warnings: tuple[str, ...]
    is_mostly_missing: bool
    slates: SlateRows | None

    @property
    def size(self) -> int:
        return len(self.arms)

    def part(self, start: int, stop: int) -> "Logged":
        rows, own = slice(self.rows.start + start, self.rows.start + stop), slice(start, stop)
        slates = self.slates and self.slates.part(own)
        return self._replace(
            rows=rows, arms=self.arms[own], chances=self.chances[own], slates=slates
        )

    def by_position(self, rows: np.ndarray) -> list[tuple[int | None, np.ndarray]]:
        """Some rows, in a group for each position. With no slates they have the position None."""
        if self.slates is None or not len(rows):
            return [(None, rows)]
        rows = rows[self.slates.positions[rows].argsort(kind="stable")]
        positions, starts = np.unique(self.slates.positions[rows], return_index=True)
        return list(zip(positions.tolist(), np.split(rows, starts[1:]), strict=True))

    def has(self, name: Any) -> bool:
        return bool(matches(self.table.header, name))

    def row_error(self, row: int, reason: str) -> InputError:
        return self.table.error(f"{self.table.place(self.rows.start + row)}: {reason}")

    def column(self, name: Any) -> np.ndarray:
        """Its numbers, or its lists of numbers. An empty cell is NaN."""
        if name in self.parsed:
            return self.parsed[name][self.rows]
        if not _holds_lists(self.table, name):
            return numbers(self.table, [name], [name], self.decimal)[name][self.rows]
        cells = self.objects(name)
        try:
            return np.array(cells, float)
        except (TypeError, ValueError) as error:
            raise self.table.error(
                f"column {name!r} must hold lists of numbers, all of one length."
            ) from error

    def filled_column(self, name: Any) -> np.ndarray:
        """One number for each row."""
        found = self.parsed.get(name)
        if found is None or np.isnan(found.sum()):
            # It names the cell that is at fault.
            found = numbers(self.table, [name], (), self.decimal)[name]
        return found[self.rows]

    def texts(self, name: Any) -> tuple[list[str], np.ndarray]:
        """A column's distinct texts, and each row's place among them."""
        labels, codes = self.table.labels(name)
        return labels, codes[self.rows]

    def objects(self, name: str) -> list[Any]:
        """A column of lists or dicts, which a file holds as their text."""

        def value(cell: Any) -> Any:
            if isinstance(cell, str):
                return ast.literal_eval(cell) if cell.strip() else None
            cell = each(lambda x: x.tolist() if hasattr(x, "tolist") else x, cell)
            return cell if isinstance(cell, list | tuple | dict) else None

        cells = self.table.column(name)
        cells = GAP.join(cells).split(GAP) if isinstance(cells, list) else cells
        try:
            return list(map(value, cells[self.rows]))
        except (ValueError, SyntaxError) as error:
            raise self.table.error(
                f"column {name!r} must hold lists, as agent.log() has them."
            ) from error

    def context_columns(self, known: Any = None) -> dict[Any, Any]:
        """The columns of the context, by the names that a model knows them by."""
        given, header = self.names.context, self.table.header
        if given is not None:
            return {name: name for name in ([given] if isinstance(given, str) else given)}
        has_slates = self.has(decision_log.context_column("position", has_slates=True))
        columns = {key: decision_log.context_column(key, has_slates) for key in known or ()}
        if columns and all(map(self.has, columns.values())):
            return columns
        if vector := [name for name in header if re.fullmatch(r"context(_\d+)?", str(name))]:
            return {name: name for name in vector}
        if not (self.has("status") and self.has("id")):
            return {name: name for name in known or ()}
        others = (*decision_log.COLUMNS, self.names.value)
        after = [x for x in header[self.table.find("status") + 1 :] if x not in others]
        return {x.removeprefix("context.") if isinstance(x, str) else x: x for x in after}

    def text_levels(self) -> dict[str, list[str]]:
        found = {
            key: name
            for key, name in self.context_columns().items()
            if not _holds_lists(self.table, name) and is_text(self.table, name)
        }
        return {k: sorted(filter(None, self.table.labels(x)[0])) for k, x in found.items()}


def _holds_lists(table: Table, name: Any) -> bool:
    first = table.column(name)[0]
    return first.lstrip(f" {GAP}").startswith("[") if isinstance(first, str) else np.ndim(first) > 0


def outcome_columns(table: Table) -> list[str]:
    return [name for name in table.header if str(name).startswith(OUTCOME)]


def read_logged(log: Any, names: Names, reading: Reading, decimal: str | None = None) -> Logged:
    # Only a model can tell whether the default column of rewards is needed.
    named = [None if names.reward == "reward" else names.reward, names.value, names.unit]
    named.append(names.position)
    required = [names.arm, names.probability, *(name for name in named if name is not None)]
    whole = table_of(log, required, reading)
    outcomes = [names.reward] * bool(matches(whole.header, names.reward)) + outcome_columns(whole)
    values = [] if names.value is None else [names.value]
    table, labels, arms, is_mostly_missing = read_decisions(whole, names.arm, outcomes or values)
    plain = [name for name in (*outcomes, *values) if not _holds_lists(table, name)]
    # Together, since one column may show the decimal mark of another.
    parsed = numbers(table, [*plain, names.probability], plain, decimal)
    chances = parsed[names.probability]
    if not 0 < chances.min() <= chances.max() <= 1 + _ROUNDING:
        row = int(np.argmin((chances > 0) & (chances <= 1 + _ROUNDING)))
        raise table.error(
            f"{table.place(row)} has {chances[row]:g} in column {names.probability!r}, but a "
            "chance must be above 0 and at most 1."
        )
    rows, warnings = slice(0, table.size), tuple(table.notes[len(whole.notes) :])
    slates, notes = slate_rows.read(table, names.position, decimal)
    table = table._replace(notes=(*table.notes, *notes))
    warnings += tuple(notes if slates else ())
    found = rows, arms, chances, parsed, decimal, warnings, is_mostly_missing, slates
    return Logged(table, names, labels, *found)
