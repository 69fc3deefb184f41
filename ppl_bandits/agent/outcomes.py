"""From the outcomes in a ledger to checked rows. A ledger may be older than the model."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import by_id, precision, reading, rounding, row_checks, updates
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data import arrays, frames
from ppl_bandits.data.arms import Label
from ppl_bandits.errors import InputError
from ppl_bandits.model import support
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.storage.events import ROW, ROWS, Entry, Event

type Given = dict[str, Any]


def taken(now: Experiment, given: Given) -> Given:
    """Without any context or position that the model has no argument for."""
    takes = now.setup.model.data_arguments
    found = {name: x if name in takes else None for name, x in given.items()}
    if "position" not in takes:
        found.pop("position", None)
    return found


def completed(now: Experiment, given: Given, rows: int | None = None) -> Given:
    """One outcome, or so many `rows`, in which a column that is lacking counts as missing."""
    if given["context"] is None and given["arm_context"] is None and not now.columns:
        return taken(now, given) if "position" in given else given
    given = taken(now, given)
    for name in CONTEXTS:
        value = {} if given[name] is None else given[name]
        if type(value) is dict and (
            keys := [k for k in now.columns.get(name, ()) if k not in value]
        ):
            given[name] = value | dict.fromkeys(keys, None if rows is None else [None] * rows)
    return given


def checked(
    now: Experiment, labels: Sequence[Label], outcomes: Sequence[Given]
) -> tuple[Experiment, Any, Tree]:
    """Their arms and their rows, which have no leading axis if there is only one."""
    if len(labels) == 1:
        arm = now.setup.arms.index(labels[0])
        now, row = updates.checked_row(now, arm, completed(now, outcomes[0]))
        return now, arm, row
    arms, outcomes = now.setup.arms.indices(labels), [completed(now, x) for x in outcomes]
    given = {name: column(now, name, [x[name] for x in outcomes]) for name in ("reward", *CONTEXTS)}
    if "position" in now.setup.model.data_arguments:
        given["position"] = [x.get("position", 0) for x in outcomes]
    now, data = reading.rows(now, len(arms), **given)
    return now, arms, row_checks.checked_rows(now.running.evaluator, arms, data)


def column(now: Experiment, name: str, entries: list[Any]) -> Any:
    """One argument of several outcomes or requests, as a batch takes it."""
    forms = set(map(type, entries))
    if forms == {type(None)}:
        return None
    if dict not in forms:
        return entries
    if forms != {dict} or name not in now.columns:
        raise InputError(f"These rows have to be read one at a time, to learn the form of {name}.")
    return {key: [x.get(key) for x in entries] for key in now.columns[name]}


@np.errstate(all="ignore")
def row_event(now: Experiment, arm: Label, given: Given, weight: Any) -> Event:
    """That of an update, once it has been checked."""
    index, given = now.setup.arms.index(arm), {k: frames.of_one_row(k, x) for k, x in given.items()}
    now, weight = updates.checked_row(now, index, taken(now, given))[0], arrays.as_weight(weight)
    updates.check_room(now, np.ones(1), np.array([weight]))
    return Event(ROW, [now.setup.arms.labels[index], given, weight])


def rows_event(
    now: Experiment, labels: list[Any], given: Given, counts: Any, weights: Any
) -> Event | None:
    """The same for a batch, if it has anything to learn."""
    arms, given = now.setup.arms, {k: frames.of_rows(k, x) for k, x in given.items()}
    indices = arms.indices(labels, in_rows=True)
    now, batch = updates.checked_batch(now, indices, taken(now, given), counts, weights)
    if batch is None:
        return None
    updates.check_room(now, *batch[2:])
    return Event(ROWS, [arms.at(indices), given, counts, weights])


@np.errstate(all="ignore")
def check_reward(now: Experiment, entry: Entry, reward: Any) -> Tree:
    """Refuse one that could not be learnt. Returns its row, if any later state would make that."""
    if not now.has_arm_of(entry):
        return precision.attempt(_check_form, now, by_id.outcome_of(entry, reward))
    after, _, row = precision.attempt(checked, now, [entry.arm], [by_id.outcome_of(entry, reward)])
    return row if after is now else None


def _check_form(now: Experiment, given: Given) -> None:
    """The model can no longer judge the reward of a forgotten arm, but the log has to hold it."""
    now, data = reading.one_row(now, **completed(now, given))
    arrays.conform("reward", data["reward"], now.stored["reward"], missing_ok=True)


def check_request(now: Experiment, entries: list[Entry]) -> list[Tree] | None:
    """The same for a decision, since choosing an arm reads less of the model than learning does."""
    is_bare = not entries[0].request and (
        len(entries) == 1 or "position" not in now.setup.model.data_arguments
    )
    if (default := now.setup.terms.default_reward) is None:
        return None if is_bare else precision.attempt(_check_with_any_reward, now, entries)
    if len(entries) > 1 and now.running.model.density.is_sparse:
        # Such a model checks many rows as soon as one. A fault is named below.
        with suppress(InputError), np.errstate(all="ignore"):
            given = [by_id.outcome_of(entry, default) for entry in entries]
            after, _, rows = precision.attempt(checked, now, [x.arm for x in entries], given)
            return (
                [each(itemgetter(i), rows) for i in range(len(entries))] if after is now else None
            )
    try:
        return [check_reward(now, entry, default) for entry in entries]
    except InputError as error:
        subject = "the model" if is_bare else "this request, or the model"
        raise InputError(f"default_reward does not suit {subject}. {error}") from error


@np.errstate(all="ignore")
def _check_with_any_reward(now: Experiment, entries: list[Entry]) -> None:
    """Some rewards stand in for the real one. It is no fault if the model rules those out."""
    doubted = []
    for entry in entries:
        now, row = _row_with_ones(now, entry)
        arm = now.setup.arms.index(entry.arm)
        if not row_checks.is_plainly_valid(now.running.evaluator, arm, row):
            doubted.append((arm, row))
    if not doubted:
        return
    evaluator, count = now.running.evaluator, len(doubted)
    # Each row comes twice, and the second time with rewards of 0.
    arms, rows = jax.tree.map(lambda *x: np.stack(x), *doubted, *doubted)
    for column in jax.tree.leaves(rows["reward"]):
        column[count:] = 0
    arrays.refuse_stray(evaluator.stray_row(arms[:count], each(lambda x: x[:count], rows)), 1)
    density = evaluator.model.density
    faults = row_checks.with_overflows(evaluator, rows, *evaluator.faults(arms, rows))
    if len(bad := (faults == support.not_finite(density)).reshape(2, -1).all(axis=0).nonzero()[0]):
        rounding.check_refused(evaluator, arms[bad], each(itemgetter(bad), rows))
        raise InputError(
            f"Any reward for this request {support.describe_fault(density, faults[bad[0]])}."
        )


def _row_with_ones(now: Experiment, entry: Entry) -> tuple[Experiment, Tree]:
    """That of a decision, with rewards of 1 and no arm."""
    given = {k: x for k, x in taken(now, by_id.outcome_of(entry, None)).items() if k in CONTEXTS}
    if (row := reading.as_plain(now, given)) is None:
        now, data = reading.one_row(now, **given)
        row = each(lambda x: x[0], arrays.check_contexts(data, now.running.evaluator))
    if "position" in now.stored:
        row["position"] = now.stored["position"].dtype.type(entry.position or 0)
    row["reward"] = each(lambda x: np.ones(x.shape, x.dtype)[()], now.stored["reward"])
    return now, row
