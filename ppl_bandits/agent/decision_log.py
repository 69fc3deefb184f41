"""Decisions as users see them: one at a time, and as a table."""

import math
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl_bandits.agent import by_id
from ppl_bandits.data.arms import Label
from ppl_bandits.data.exact import unrounded
from ppl_bandits.storage.events import Entry

if TYPE_CHECKING:
    import pandas

COLUMNS = (
    "id",
    "time",
    "arm",
    "probability",
    "reward",
    "matured",
    "status",
    "among",
    "arm_context",
)


class Decision(NamedTuple):
    """What `Agent.decide` chose.

    Attributes
    ----------
    id
        What to pass to `Agent.report` with the reward.
    arm
        The label of the arm to serve, or of the first in a slate.
    probability
        The chance that this arm had of being chosen.
    """

    id: str | int
    arm: Label
    probability: float

    @property
    def arms(self) -> list[Label]:
        """The labels of a slate, by position. A decision that had no `k` has one."""
        return [self.arm]

    @property
    def probabilities(self) -> list[float]:
        """The chance that each of `arms` had of standing at its position."""
        return [self.probability]


class SlateDecision(Decision):
    """It unpacks into the same three fields, so the rest of the slate is kept beside them."""

    _entries: list[Entry]

    @property
    def arms(self) -> list[Label]:
        return [entry.arm for entry in self._entries]

    @property
    def probabilities(self) -> list[float]:
        return [entry.probability for entry in self._entries]

    def __repr__(self) -> str:
        return f"Decision(id={self.id!r}, arms={self.arms}, probabilities={self.probabilities})"


def decision_of(entries: list[Entry]) -> Decision:
    """From the entries that it made."""
    first = entries[0]
    if first.position is None:
        return Decision(first.id, first.arm, first.probability)
    slate = SlateDecision(first.id, first.arm, first.probability)
    slate._entries = [entry._replace(request="") for entry in entries]
    return slate


def context_column(key: Any, has_slates: bool = False) -> Any:
    """The log's name for a named column of the context."""
    is_taken = key in COLUMNS or (has_slates and key == "position")
    return f"context.{key}" if is_taken or str(key).startswith("reward.") else key


def table(entries: Iterable[Entry], default_reward: Any, matured: int) -> "pandas.DataFrame":
    """`matured` is the number of decisions before the oldest that waits."""
    import pandas

    entries = sorted(entries, key=attrgetter("number"))
    found: dict[Any, Any] = {name: list(map(attrgetter(name), entries)) for name in COLUMNS[:4]}
    if has_slates := any(x.position is not None for x in entries):
        found["position"] = [x.position or 0 for x in entries]
    rewards = [default_reward if x.status == "expired" else x.reward for x in entries]
    named = [x for x in (default_reward, *rewards) if isinstance(x, dict)]
    for key in dict.fromkeys(key for reward in named for key in reward):
        own = [x.get(key) if isinstance(x, dict) else None for x in rewards]
        found[f"reward.{key}"] = _as_numbers(own)
    if not named or any(not isinstance(x, dict | None) for x in rewards):
        found["reward"] = _as_numbers([None if isinstance(x, dict) else x for x in rewards])
    # With no default reward, a decision is learnt as soon as it is settled.
    limit = math.inf if default_reward is None else matured
    found["matured"] = np.array([x.status != "waiting" and x.number < limit for x in entries], bool)
    found["status"] = [x.status for x in entries]

    requests = []
    for _, slate in groupby(entries, attrgetter("id")):
        first, *others = slate
        requests += [by_id.request_in(first.request)] * (1 + len(others))
    contexts, arm_contexts, amongs = zip(*requests, strict=True) if requests else ((), (), ())
    if any(x is not None for x in contexts):
        cells = [_cells(context, has_slates) for context in contexts]
        names = dict.fromkeys(name for row in cells for name in row)
        found |= {name: unrounded([row.get(name) for row in cells]) for name in names}
    for name, column in (("among", amongs), ("arm_context", arm_contexts)):
        if any(x is not None for x in column):
            found[name] = pandas.Series(column, dtype=object)
    try:
        return pandas.DataFrame(found)
    except UnicodeEncodeError:
        # Arrow, in which pandas keeps text, has no lone surrogates. One must not cost the log.
        return pandas.DataFrame({name: _with_text_as_objects(x) for name, x in found.items()})


def _with_text_as_objects(column: Any) -> Any:
    import pandas

    has_text = any(isinstance(cell, str) for cell in column)
    return pandas.Series(column, dtype=object) if has_text else column


def _as_numbers(column: list[Any]) -> list[Any]:
    return [np.nan if x is None else int(x) if type(x) is bool else x for x in column]


def _cells(context: Any, has_slates: bool) -> dict[Any, Any]:
    if isinstance(context, dict):
        return {context_column(key, has_slates): x for key, x in context.items()}
    if isinstance(context, list) and not any(isinstance(x, list) for x in context):
        return {f"context_{i}": x for i, x in enumerate(context)}
    return {} if context is None else {"context": context}
