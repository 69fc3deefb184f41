"""A log of decisions with their chances, checked, and its rows as an agent takes them."""

import ast
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import decision_log
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.analysis.logs.numbers import is_text, numbers
from ppl_bandits.analysis.logs.sources import Reading, table_of
from ppl_bandits.analysis.logs.tables import GAP, Table, matches
from ppl_bandits.errors import InputError

# A chance that has been rounded may pass 1 by this much.
_ROUNDING = 1e-9


class Names(NamedTuple):
    arm: Any
    reward: Any
    probability: Any
    context: Any


class Logged(NamedTuple):
    """`rows` are the table's that are used, and the next three arrays have an entry for each."""

    table: Table
    names: Names
    labels: list[str]
    rows: np.ndarray
    arms: np.ndarray
    rewards: np.ndarray
    chances: np.ndarray
    notes: list[str]
    decimal: str | None
    missing: int

    def part(self, chosen: slice) -> "Logged":
        return self._replace(**{name: getattr(self, name)[chosen] for name in self._fields[3:7]})

    @property
    def is_mostly_missing(self) -> bool:
        """Whether most of its decisions expired with no reward."""
        return self.missing > self.table.size / 2

    def has(self, name: Any) -> bool:
        return bool(matches(self.table.header, name))

    def row_error(self, row: int, reason: str) -> InputError:
        return self.table.error(f"{self.table.place(self.rows.item(row))}: {reason}")

    def column(self, name: Any, as_text: bool = False) -> np.ndarray:
        if as_text:
            labels, codes = self.table.labels(name)
            return np.array(labels, object)[codes[self.rows]]
        return numbers(self.table, [name], [name], self.decimal)[name][self.rows]

    def objects(self, name: str) -> list[Any]:
        """A column of lists or dicts, which a file holds as their text."""

        def value(cell: Any) -> Any:
            if isinstance(cell, str):
                return ast.literal_eval(cell) if cell.strip() else None
            cell = each(lambda x: x.tolist() if hasattr(x, "tolist") else x, cell)
            return cell if isinstance(cell, list | dict) else None

        cells = self.table.column(name)
        cells = GAP.join(cells).split(GAP) if isinstance(cells, list) else cells
        try:
            return [value(cells[row]) for row in self.rows.tolist()]
        except (ValueError, SyntaxError) as error:
            raise self.table.error(
                f"column {name!r} must hold lists, as agent.log() has them."
            ) from error

    def context_columns(self, known: Any = None) -> dict[Any, Any]:
        """The columns of the context, by the names that a model knows them by."""
        given, header = self.names.context, self.table.header
        if given is not None:
            return {name: name for name in ([given] if isinstance(given, str) else given)}
        if known and all(self.has(decision_log.context_column(key)) for key in known):
            return {key: decision_log.context_column(key) for key in known}
        if vector := [name for name in header if re.fullmatch(r"context(_\d+)?", str(name))]:
            return {name: name for name in vector}
        if not (self.has("status") and self.has("id")):
            return {name: name for name in known or ()}
        after = [
            x for x in header[self.table.find("status") + 1 :] if x not in decision_log.COLUMNS
        ]
        return {x.removeprefix("context.") if isinstance(x, str) else x: x for x in after}

    def text_levels(self) -> dict[str, list[str]]:
        found = {k: x for k, x in self.context_columns().items() if is_text(self.table, x)}
        return {k: sorted(filter(None, self.table.labels(x)[0])) for k, x in found.items()}


def read_logged(log: Any, names: Names, reading: Reading, decimal: str | None = None) -> Logged:
    table = table_of(log, names[:3], reading)
    labels, arms = table.filled_labels(names.arm)
    may_be_empty = [names.reward] if matches(table.header, "status") else []
    found = numbers(table, [names.reward, names.probability], may_be_empty, decimal)
    rewards, chances = found[names.reward], found[names.probability]
    is_bad = (chances <= 0) | (chances > 1 + _ROUNDING)
    if is_bad.any():
        row = int(is_bad.argmax())
        raise table.error(
            f"{table.place(row)} has {chances[row]:g} in column {names.probability!r}, but a "
            "chance must be above 0 and at most 1."
        )
    rows, notes = np.flatnonzero(~np.isnan(rewards)), list(table.notes)
    if missing := table.size - len(rows):
        statuses, codes = table.labels("status")
        has_expired = (np.array(statuses) == "expired")[codes]
        for row in np.flatnonzero(np.isnan(rewards) & ~(has_expired & bool(len(rows))))[
            :1
        ].tolist():
            raise table.error(f"{table.place(row)} has no reward in column {names.reward!r}.")
        notes.append(
            f"{missing:,} decisions expired with no reward, and are left out. If silence means "
            "failure, that flatters every policy: give the agent a default_reward."
            + " Most rewards are missing, so there is no verdict."
            * (missing > len(rows))
        )
    return Logged(
        table,
        names,
        labels,
        rows,
        arms[rows],
        rewards[rows],
        chances[rows],
        notes,
        decimal,
        missing,
    )


class AgentRows(NamedTuple):
    """A log's rows for one agent. `arms` are its indices from `known`, or -1 if it lacks the arm.

    `outcomes` is None if the log lacks some that the model needs. `among` has each row's candidates
    as the log names them, and `arm_contexts` their features, where the log has those.
    """

    arms: np.ndarray
    outcomes: Tree
    contexts: Tree
    among: list[Any] | None
    arm_contexts: list[Any] | None
    known: dict[str, int]

    @classmethod
    def of(cls, logged: Logged, now: Experiment) -> "AgentRows":
        arms, model = now.setup.arms, now.setup.model
        index = {str(arms.labels[i]).strip(): i for i in arms.present.tolist()}
        own = np.array([index.get(label, -1) for label in logged.labels])[logged.arms]
        among = logged.objects("among") if logged.has("among") else None
        features = None
        if "arm_context" in model.data_arguments:
            if among is None or not logged.has("arm_context"):
                raise logged.table.error(
                    "the model takes arm_context, so the log needs the columns 'among' and "
                    "'arm_context', with each row's candidates and their features."
                )
            features = logged.objects("arm_context")
        return cls(own, _outcomes(logged, now), _contexts(logged, now), among, features, index)

    def contexts_at(self, rows: Any) -> Tree:
        return None if self.contexts is None else each(itemgetter(rows), self.contexts)

    def offer(self, row: int) -> tuple[tuple[int, ...], Tree]:
        """A row's candidates that the agent has, and their features."""
        if self.among is None or (labels := self.among[row]) is None:
            return tuple(self.known.values()), None
        places = [i for i, label in enumerate(labels) if str(label).strip() in self.known]
        features = self.arm_contexts and each(
            lambda x: [x[i] for i in places], self.arm_contexts[row]
        )
        return tuple(self.known[str(labels[i]).strip()] for i in places), features

    def groups(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Tree]]:
        """Some rows by their candidates, with those and their features."""
        if self.among is None:
            yield rows, np.array([*self.known.values()]), None
            return
        found: dict[tuple[int, ...], list[tuple[int, Tree]]] = {}
        for row in rows.tolist():
            candidates, features = self.offer(row)
            found.setdefault(candidates, []).append((row, features))
        for candidates, members in found.items():
            own, listed = zip(*members, strict=True)
            if candidates:
                yield np.array(own), np.array(candidates), self.arm_contexts and list(listed)

    def given(self, rows: Any) -> dict[str, Tree]:
        """One row or an array of them, as an update takes them."""

        def features(row: int) -> Tree:
            candidates, found = self.offer(row)
            return each(itemgetter(candidates.index(self.arms.item(row))), found)

        own = None
        if self.arm_contexts is not None:
            own = list(map(features, rows.tolist())) if np.ndim(rows) else features(rows)
        rewards = each(itemgetter(rows), self.outcomes)
        return {"reward": rewards, "context": self.contexts_at(rows), "arm_context": own}


def _outcomes(logged: Logged, now: Experiment) -> Tree:
    if (keys := now.columns.get("reward")) is None:
        return logged.rewards
    names = {k: next((x for x in (f"reward.{k}", k) if logged.has(x)), None) for k in keys}
    return None if None in names.values() else {k: logged.column(x) for k, x in names.items()}


def _contexts(logged: Logged, now: Experiment) -> Tree:
    model, known = now.setup.model, now.columns.get("context")
    if "context" not in model.data_arguments:
        return None
    if not (columns := logged.context_columns(known)):
        if "context" in model.optional:
            return None
        raise logged.table.error(
            "the model takes a context. Name its columns, with context=[...] or --context."
        )
    if list(columns) == ["context"] and np.ndim(logged.table.column("context")[0]):
        return np.array(logged.objects("context"))
    found = {k: logged.column(x, k in now.categories) for k, x in columns.items()}
    is_plain = all(re.fullmatch(r"context(_\d+)?", str(x)) for x in columns) and not now.categories
    if is_plain and not set(known or ()) & set(columns):
        return found["context"] if "context" in found else np.column_stack([*found.values()])
    return found
