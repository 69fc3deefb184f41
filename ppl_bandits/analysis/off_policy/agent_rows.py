"""A log's rows as an agent takes them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import reading
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.analysis.off_policy.logged import OUTCOME, Logged, outcome_columns
from ppl_bandits.analysis.off_policy.slate_rows import UNUSED
from ppl_bandits.data.arrays import RowError
from ppl_bandits.data.spelling import spelt_as

_SHOWN_ROWS = 256


@contextmanager
def blaming(logged: Logged, rows: np.ndarray) -> Iterator[None]:
    """Reports a bad one of these rows by its place in the log."""
    try:
        yield
    except RowError as error:
        raise logged.row_error(rows.item(error.row), error.reason) from error


class Offers(NamedTuple):
    """For each row: the labels of its candidates, their features, and those of the logged arm."""

    among: list[list[str] | None]
    features: list[Tree] | None
    served: list[Tree] | None


class AgentRows(NamedTuple):
    """A log's rows for one agent. `known` has the indices of its present arms by their labels.

    `arms` are -1 where it lacks a row's arm, and `ever` are so only if it has never had that arm.
    `outcomes` is None if the log lacks some that the model needs, and `positions` unless the
    model takes them and the log has them.
    """

    arms: np.ndarray
    ever: np.ndarray
    outcomes: Tree
    contexts: Tree
    offers: Offers | None
    known: dict[str, int]
    positions: np.ndarray | None

    @classmethod
    def of(cls, logged: Logged, now: Experiment) -> "AgentRows":
        arms = now.setup.arms
        index = {str(label): i for i, label in enumerate(arms.labels) if label is not None}
        known = {label: i for label, i in index.items() if i not in arms.removed}
        labels = list(map(spelt_as(index), logged.labels))
        present, ever = (
            np.array([indices.get(label, -1) for label in labels])[logged.arms]
            for indices in (known, index)
        )
        outcomes, contexts = _outcomes(logged, now), _contexts(logged, now)
        offers, positions = _offers(logged, now, labels), None
        if logged.slates is not None and "position" in now.setup.model.data_arguments:
            positions = logged.slates.positions
        return cls(present, ever, outcomes, contexts, offers, known, positions)

    def warnings(self, logged: Logged) -> list[str]:
        """The log's, and one if it has positions that mean nothing to this agent."""
        is_context = isinstance(self.contexts, dict) and "position" in self.contexts
        is_ignored = UNUSED in logged.table.notes and not is_context
        return [*logged.warnings, *[UNUSED] * is_ignored]

    def contexts_at(self, rows: Any) -> Tree:
        return None if self.contexts is None else each(itemgetter(rows), self.contexts)

    def offer(self, row: int) -> tuple[tuple[int, ...], Tree]:
        """A row's candidates that the agent has, and their features."""
        if self.offers is None or (labels := self.offers.among[row]) is None:
            return tuple(self.known.values()), None
        places = [i for i, label in enumerate(labels) if label in self.known]
        features = self.offers.features and each(
            lambda x: [x[i] for i in places], self.offers.features[row]
        )
        return tuple(self.known[labels[i]] for i in places), features

    def groups(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Tree]]:
        """Some rows by their candidates, with those and their features."""
        if self.offers is None:
            yield rows, np.array([*self.known.values()]), None
            return
        found: dict[tuple[int, ...], list[tuple[int, Tree]]] = {}
        for row in rows.tolist():
            candidates, features = self.offer(row)
            found.setdefault(candidates, []).append((row, features))
        for candidates, members in found.items():
            own, listed = zip(*members, strict=True)
            if candidates:
                yield np.array(own), np.array(candidates), self.offers.features and list(listed)

    def given(self, rows: Any) -> dict[str, Tree]:
        """One row or an array of them, as an update takes them."""
        found = {"context": self.contexts_at(rows), "arm_context": None}
        if self.offers is not None and (served := self.offers.served) is not None:
            found["arm_context"] = [served[i] for i in rows] if np.ndim(rows) else served[rows]
        if self.outcomes is not None:
            found["reward"] = each(itemgetter(rows), self.outcomes)
        if self.positions is not None:
            found["position"] = self.positions[rows]
        return found

    def read(self, now: Experiment, logged: Logged, rows: np.ndarray) -> tuple[Experiment, Tree]:
        """Some rows as arrays, and an experiment that is ready for them but has no new levels."""
        # Rows that are only looked at must not warn that a category has run out of room.
        quiet = {name: x._replace(learns=False) for name, x in now.categories.items()}
        with blaming(logged, rows):
            ready, data = reading.rows(
                now._replace(categories=quiet), len(rows), **self.given(rows)
            )
        return ready._replace(categories=now.categories), data

    def ready(self, now: Experiment, logged: Logged) -> Experiment:
        """An experiment that knows the shapes of these rows."""
        return self.read(now, logged, np.arange(min(logged.size, _SHOWN_ROWS)))[0]

    def require_outcomes(self, now: Experiment, logged: Logged) -> None:
        if self.outcomes is None:
            wanted = now.columns.get("reward", [logged.names.reward])
            raise logged.table.error(
                f"the model needs a column for each of {list(wanted)}. "
                f"The columns are {str(logged.table.header)[1:-1]:.1000}."
            )


def _offers(logged: Logged, now: Experiment, labels: list[str]) -> Offers | None:
    """`labels` are the log's, as the agent spells them."""
    has_features = "arm_context" in now.setup.model.data_arguments
    if has_features and not (logged.has("among") and logged.has("arm_context")):
        raise logged.table.error(
            "the model takes arm_context, so the log needs the columns 'among' and "
            "'arm_context', with each row's candidates and their features."
        )
    if not logged.has("among"):
        return None
    spelt = spelt_as(map(str, now.setup.arms.labels))
    among = [None if x is None else list(map(spelt, x)) for x in logged.objects("among")]
    if not has_features:
        return Offers(among, None, None)
    features, served = logged.objects("arm_context"), []
    for row, (candidates, arm) in enumerate(zip(among, logged.arms.tolist(), strict=True)):
        if features[row] is None or candidates is None or labels[arm] not in candidates:
            raise logged.row_error(row, "Its arm must be in 'among', and have an 'arm_context'.")
        served.append(each(itemgetter(candidates.index(labels[arm])), features[row]))
    return Offers(among, features, served)


def _outcomes(logged: Logged, now: Experiment) -> Tree:
    if (keys := now.columns.get("reward")) is None:
        if logged.has(logged.names.reward):
            return logged.column(logged.names.reward)
        keys = tuple(name.removeprefix(OUTCOME) for name in outcome_columns(logged.table))
        if not keys or now.knows_rewards or now.setup.family is not None:
            return None
    names = {k: next((x for x in (f"{OUTCOME}{k}", k) if logged.has(x)), None) for k in keys}
    if list(names.values()) == [None] and logged.has(logged.names.reward):
        names = dict.fromkeys(keys, logged.names.reward)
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

    def column(key: Any, name: Any) -> np.ndarray:
        if key not in now.categories:
            return logged.column(name)
        levels, codes = logged.texts(name)
        return np.array(list(map(spelt_as(now.categories[key].codes), levels)), object)[codes]

    found = {key: column(key, name) for key, name in columns.items()}
    is_plain = all(re.fullmatch(r"context(_\d+)?", str(x)) for x in columns) and not now.categories
    if is_plain and not set(known or ()) & set(columns):
        return found["context"] if "context" in found else np.column_stack([*found.values()])
    return found
