"""From a ledger's events to an experiment that has learnt them. Every process does the same."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_bandits.agent import arm_changes, by_id, maturing, outcomes, precision, updates
from ppl_bandits.agent.experiment import Answers, Experiment
from ppl_bandits.agent.stored import shapes
from ppl_bandits.delays.young import Young
from ppl_bandits.errors import InputError, InputTypeError, ModelError
from ppl_bandits.storage.events import (
    ARM,
    BY_ID,
    DECAY,
    DECISION,
    REWARD,
    ROW,
    UNSUITED,
    WITH_DATA,
    Lesson,
)
from ppl_bandits.storage.ledger import Ledger

_AT_ONCE = 20_000

type Step = Callable[[Experiment, Sequence[Lesson]], Experiment]
# What to do with an event that does not suit the model.
type Unsuited = Callable[[Lesson, Exception], None]


def _named(lesson: Lesson) -> str:
    if lesson.kind in BY_ID:
        return f"decision {lesson.body.id!r:.80}"
    if lesson.kind == ARM:
        return f"arm {lesson.body['label']!r:.80}"
    return f"update in event {lesson.number:,}"


def pass_over(lesson: Lesson, error: Exception) -> None:
    """So that no one event can block the rest. It comes from a process with another model."""
    warnings.warn(
        f"This agent cannot learn the {_named(lesson)}, which stays in the ledger. {error}",
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )


def refuse(lesson: Lesson, error: Exception) -> None:
    raise ModelError(
        f"The stored {_named(lesson)} does not suit this model, so nothing was changed. {error}"
    ) from error


def _noted_and_passed_over(ledger: Ledger, lesson: Lesson, error: Exception) -> None:
    ledger.note_unsuited(lesson)
    pass_over(lesson, error)


def next_learnt(
    now: Experiment, ledger: Ledger, unsuited: Unsuited | None = None, arms_until: int = 0
) -> Experiment:
    """With some more of the events that the ledger has taken in, if it has any.

    The changes of arms up to the event `arms_until` have been made already. The bandit that serves
    is left for `maturing.refreshed`. By default, an event that does not suit is passed over.
    """
    if not (lessons := ledger.lessons(now.learnt, _AT_ONCE)):
        return now
    unsuited = unsuited or partial(_noted_and_passed_over, ledger)
    return precision.attempt(_with_lessons, now, lessons, unsuited, arms_until)


def _with_lessons(
    now: Experiment, lessons: list[Lesson], unsuited: Unsuited, arms_until: int
) -> Experiment:
    now = now._replace(learnt=lessons[-1].number)
    if lessons[0].number <= arms_until:
        lessons = [x for x in lessons if x.kind != ARM or x.number > arms_until]
    if now.awaits_shapes and (first := next((x for x in lessons if x.kind in WITH_DATA), None)):
        now = shapes.shaped(now, [first])
    return _learnt(now, lessons, unsuited)


@np.errstate(all="ignore")
def _learnt(now: Experiment, lessons: Sequence[Lesson], unsuited: Unsuited) -> Experiment:
    for kind, run in groupby(lessons, lambda x: DECISION if x.kind in BY_ID else x.kind):
        if kind == DECISION:
            now = _with_decisions(now, list(run), unsuited)
        elif kind == ROW:
            now = _in_pieces(now, list(run), _with_single_rows, unsuited)
        elif kind != UNSUITED:
            for lesson in run:
                now = _in_pieces(now, [lesson], _with_change, unsuited)
    return now


def _in_pieces(
    now: Experiment, lessons: Sequence[Lesson], step: Step, unsuited: Unsuited
) -> Experiment:
    """A step for all at once, or if it refuses them, for each half. It checks before it writes."""
    if not lessons:
        return now
    try:
        return step(now, lessons)
    except (InputError, InputTypeError) as error:
        if len(lessons) == 1:
            unsuited(lessons[0], error)
            return now._replace(unsuited=now.unsuited + 1)
    now = _in_pieces(now, lessons[: len(lessons) // 2], step, unsuited)
    return _in_pieces(now, lessons[len(lessons) // 2 :], step, unsuited)


def _with_decisions(now: Experiment, lessons: list[Lesson], unsuited: Unsuited) -> Experiment:
    if now.young is not None:
        return maturing.ripened(with_young(now, lessons, unsuited))
    if not (settled := [x for x in lessons if x.kind != DECISION]):
        return now
    rewards = [x for x in settled if x.kind == REWARD]
    reported, missing = now.answers
    now = now._replace(
        answers=Answers(reported + len(rewards), missing + len(settled) - len(rewards))
    )
    return _in_pieces(now, rewards, _with_rewards, unsuited)


def _rows(now: Experiment, lessons: Sequence[Lesson]) -> tuple[Experiment, Any, Any]:
    """As `outcomes.checked`, for decisions with their rewards or else with the default."""
    if len(lessons) == 1 and lessons[0].row is not None:
        return now, now.setup.arms.index(lessons[0].body.arm), lessons[0].row
    if all(x.row is not None for x in lessons):
        arms = now.setup.arms.indices([x.body.arm for x in lessons])
        return now, arms, jax.tree.map(lambda *x: np.array(x), *(x.row for x in lessons))
    default = now.setup.terms.default_reward
    given = [
        by_id.outcome_of(x.body, x.body.reward if x.kind == REWARD else default) for x in lessons
    ]
    return outcomes.checked(now, [x.body.arm for x in lessons], given)


def _with_rows(now: Experiment, arms: Any, rows: Any, weights: list[float]) -> Experiment:
    if len(weights) == 1:
        return updates.with_row(now.ready({}), arms, rows, weights[0])
    return updates.with_rows(now.ready({}), arms, rows, np.ones(len(arms), int), np.array(weights))


def _with_rewards(now: Experiment, lessons: Sequence[Lesson]) -> Experiment:
    return _with_rows(*_rows(now, lessons), [1.0] * len(lessons))


def _with_single_rows(now: Experiment, lessons: Sequence[Lesson]) -> Experiment:
    labels, given, weights = map(list, zip(*(x.body for x in lessons), strict=True))
    return maturing.taught(now, lambda x: _with_rows(*outcomes.checked(x, labels, given), weights))


def _with_change(now: Experiment, lessons: Sequence[Lesson]) -> Experiment:
    ((_, kind, body, _),) = lessons
    if kind == DECAY:
        return maturing.decayed(now, body)
    if kind == ARM:
        return with_arm(now, **body)
    labels, given, counts, weights = body
    arms, given = now.setup.arms.indices(labels), outcomes.completed(now, given, len(labels))
    return maturing.taught(now, lambda x: updates.with_outcomes(x, arms, given, counts, weights))


def with_arm(now: Experiment, label: Any, params: Any, is_listed: bool) -> Experiment:
    """`params` is None for a removal. An agent starts with the arms that it was given."""
    arms = now.setup.arms
    if (label in arms and arms.index(label) not in arms.removed) == (params is not None):
        return now
    if params is None:
        return maturing.on_both(now, partial(arm_changes.remove, label=label))
    params = {} if label in arms else arm_changes.used(now.setup, params)
    return maturing.on_both(now, partial(arm_changes.add, label=label, params=params))


def with_young(now: Experiment, lessons: list[Lesson], unsuited: Unsuited) -> Experiment:
    """With these decisions made or settled among the young ones, of which none matures yet."""
    assert now.young is not None
    made, rewards, settled, first, clock = [], [], [], now.young.first, now.young.clock
    for lesson in lessons:
        entry = lesson.body
        if lesson.kind == DECISION:
            made.append(lesson)
            # It may set the clock back, so that one wrong time does no lasting harm.
            clock = entry.time
        elif entry.number >= first:
            settled.append(entry.number)
        if lesson.kind == REWARD and entry.number >= first:
            clock = max(clock, entry.reported)
            # A default that is reported counts as silence, since it may come sooner than others.
            if not by_id.is_default(entry.reward, now.setup.terms.default_reward):
                rewards.append(lesson)
    known_unsuited, now = now.unsuited, _in_pieces(now, made, _with_made, unsuited)
    young = now.young
    if now.unsuited > known_unsuited:
        stop = made[-1].body.number + 1
        young = extended(now, stop)._replace(gaps_until=stop)
    assert young is not None
    if young is not now.young or clock != young.clock:
        now = now._replace(young=young._replace(clock=clock))
    now = _in_pieces(now, rewards, _with_late_rewards, unsuited)
    young.settle(settled)
    return now


def extended(now: Experiment, stop: int) -> Young:
    """Its young decisions, with gaps up to this number."""
    assert now.young is not None
    return now.young.extended(stop, {} if now.bandit is None else now.running.evaluator.full_row)


def _noted(now: Experiment, arms: Any) -> Any:
    """The backlog with an event for each of these arms, or for this one."""
    masses = now.running.observed_of_arms
    if type(arms) is int:
        return now.backlog.plus(1, 1 / (1 + masses.item(arms)))
    return now.backlog.joined(np.bincount(arms, minlength=len(masses)), masses)


def _numbers_and_times(lessons: Sequence[Lesson], time: str) -> tuple[Any, Any]:
    if len(lessons) == 1:
        return lessons[0].body.number, getattr(lessons[0].body, time)
    numbers, times = [x.body.number for x in lessons], [getattr(x.body, time) for x in lessons]
    return np.array(numbers), np.array(times)


def _with_made(now: Experiment, lessons: Sequence[Lesson]) -> Experiment:
    now, arms, rows = _rows(now, lessons)
    young = extended(now, lessons[-1].body.number + 1)
    young.open(*_numbers_and_times(lessons, "time"), arms, rows)
    return now._replace(young=young, backlog=_noted(now, arms))


def _with_late_rewards(now: Experiment, lessons: Sequence[Lesson]) -> Experiment:
    now, arms, rows = _rows(now, lessons)
    assert now.young is not None
    now.young.reward(*_numbers_and_times(lessons, "reported"), rows)
    return now._replace(backlog=_noted(now, arms))
