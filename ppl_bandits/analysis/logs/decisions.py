"""The reader that `analyze` and `evaluate` share: a log's answered decisions, with their arms."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from ppl_bandits.analysis.logs.numbers import is_empty
from ppl_bandits.analysis.logs.tables import Table, matches
from ppl_bandits.data.spelling import label_key

_MOST_NOTES_ON_LABELS = 3


class Decisions(NamedTuple):
    """`arms` has each row's place among the `labels`. The table's notes are all the reader's."""

    table: Table
    labels: list[str]
    arms: np.ndarray
    is_mostly_missing: bool


def read_decisions(table: Table, arm: Any, rewards: Sequence[Any]) -> Decisions:
    """From the result of `table_of`, and the columns that hold the arm and the outcomes."""
    answered = _answered(table, rewards)
    labels, arms = answered.filled_labels(arm)
    answered = answered._replace(notes=(*answered.notes, *_notes_on(labels)))
    return Decisions(answered, labels, arms, table.size > 2 * answered.size)


def _answered(table: Table, rewards: Sequence[Any]) -> Table:
    """Without the decisions of an agent with no default reward that expired."""
    if len(matches(table.header, "status")) != 1 or not rewards:
        return table
    is_missing = table.has_label("status", "expired")
    if not is_missing.any():
        return table
    is_missing &= np.all([is_empty(table, name) for name in rewards], axis=0)
    if is_missing.all():
        raise table.error("every decision expired with no reward.")
    advice = " If silence means failure, that flatters every arm: give the agent a default_reward."
    return table.without(is_missing, "expired with no reward", advice)


def _notes_on(labels: list[str]) -> list[str]:
    spellings = defaultdict(list)
    for label in labels:
        text = " ".join(normalize("NFKC", label_key(label)).casefold().split())
        spellings[re.sub(r"(?<=\w)\W+$", "", text)].append(repr(label))
    return [
        f"{' and '.join(alike)} are spelt almost alike, but count as different arms."
        for alike in spellings.values()
        if len(alike) > 1
    ][:_MOST_NOTES_ON_LABELS]
