"""The shapes and the columns of a stored agent's contexts, which come from its ledger."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ppl_bandits._utils._numerics import each
from ppl_bandits.agent import by_id, outcomes, reading
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.errors import InputError
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.storage.events import DECISION, ROW, Lesson

# A column that no model reads, which turns an absent context into a dict.
_BLANK = "\0"


@np.errstate(all="ignore")
def shaped(now: Experiment, samples: Sequence[Lesson]) -> Experiment:
    """One that has learnt nothing, with the shapes of the first sample that its model can take."""
    now = now._replace(awaits_shapes=False)
    if set(CONTEXTS) & set(now.setup.model.data_arguments) <= now.example.keys():
        return now
    columns = {name: keys for name, keys in now.columns.items() if name in now.example}
    blank = now._replace(bandit=None, shown=None, columns=columns, set_aside=())
    rows = [outcomes.taken(now, _first_row(sample)) for sample in samples]
    for show in (_shown, _shown_with_further_columns):
        for row in rows:
            with suppress(InputError):
                return show(blank, row)._replace(categories=now.categories)
    return now


def _first_row(sample: Lesson) -> dict[str, Any]:
    if sample.kind == DECISION:
        return {name: by_id.outcome_of(sample.body, None)[name] for name in CONTEXTS}
    if sample.kind == ROW:
        return sample.body[1]
    return each(lambda column: None if column is None else column[0], sample.body[1])


def _shown(now: Experiment, row: dict[str, Any]) -> Experiment:
    return reading.one_row(now, **row)[0]


def _shown_with_further_columns(now: Experiment, row: dict[str, Any]) -> Experiment:
    """A model that reads columns by name shows which others it wants, by asking for each."""
    takes = now.setup.model.data_arguments
    names = [name for name in CONTEXTS if name in takes and isinstance(row[name], dict | None)]
    known = {key for name in names for key in row[name] or ()}
    added: dict[Any, Any] = dict.fromkeys(key for key in now.categories if key not in known)
    if now.setup.family is not None:
        return _shown(now, row | {name: (row[name] or {}) | added for name in names})
    added[_BLANK] = 0
    while True:
        try:
            found = _shown(now, row | {name: added | (row[name] or {}) for name in names})
        except InputError as error:
            if (key := _lacking(error)) in added:
                raise
            added[key] = None if key in now.categories else 0
        else:
            if any(_BLANK in found.columns[name] for name in names):
                raise InputError("The model takes no named columns.")
            return found


def _lacking(error: BaseException | None) -> Any:
    """The key that the model could not find, if that is the cause."""
    while error is not None and not isinstance(error, KeyError):
        error = error.__cause__
    return error.args[0] if error is not None and error.args else _BLANK
