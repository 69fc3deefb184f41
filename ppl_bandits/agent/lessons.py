"""From a ledger's events to an experiment that has learnt them. Every process does the same."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_bandits.agent import (
    arm_changes,
    arm_constants,
    by_id,
    maturing,
    outcomes,
    precision,
    updates,
    vacating,
)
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
# Events that add arms are learnt together, as those of decisions are.
_ADDITION = "addition"

type Step = Callable[[Experiment, Sequence[Lesson]], Experiment]
# What to do with an event that does not suit the model.
type Unsuited = Callable[[Lesson, Exception], None]
# From a change of arms to the one that is to be made in its place, if any.
type Revise = Callable[[Lesson], Lesson | None]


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


def refuse(lesson: Lesson, error: Exception, way_out: str = "") -> None:
    raise ModelError(
        f"The stored {_named(lesson)} does not suit this model, so nothing was changed. "
        f"{error} {way_out}".rstrip()
    ) from error


def _noted_and_passed_over(ledger: Ledger, lesson: Lesson, error: Exception) -> None:
    ledger.note_unsuited(lesson)
    pass_over(lesson, error)


def next_learnt(
    now: Experiment, ledger: Ledger, unsuited: Unsuited | None = None, revise: Revise | None = None
) -> Experiment:
    """With some more of the events that the ledger has taken in, if it has any.

    The bandit that serves is left for `maturing.refreshed`. By default, an event that does not
    suit is passed over.
    """
    if not (lessons := ledger.lessons(now.learnt, _AT_ONCE)):
        return now
    unsuited = unsuited or partial(_noted_and_passed_over, ledger)
    return precision.attempt(_with_lessons, now, lessons, unsuited, revise)


def _with_lessons(
    now: Experiment, lessons: list[Lesson], unsuited: Unsuited, revise: Revise | None
) -> Experiment:
    now = now._replace(learnt=lessons[-1].number)
    if revise is not None:
        lessons = list(filter(None, (revise(x) if x.kind == ARM else x for x in lessons)))
    if now.awaits_shapes and (first := next((x for x in lessons if x.kind in WITH_DATA), None)):
        now = shapes.shaped(now, [first])
    return _learnt(now, lessons, unsuited)


def _kind_of_run(lesson: Lesson) -> str:
    if lesson.kind == ARM and lesson.body["params"] is not None:
        return _ADDITION
    return DECISION if lesson.kind in BY_ID else lesson.kind


@np.errstate(all="ignore")
def _learnt(now: Experiment, lessons: Sequence[Lesson], unsuited: Unsuited) -> Experiment:
    for kind, run in groupby(lessons, _kind_of_run):
        if kind == DECISION:
            now = _with_decisions(now, list(run), unsuited)
        elif kind == ROW:
            now = _in_pieces(now, list(run), _with_single_rows, unsuited)
        elif kind == _ADDITION:
            now = _in_pieces(now, list(run), _with_additions, unsuited)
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
    if made := [x.body.number for x in lessons if x.kind == DECISION]:
        waiting = made[-1] + 1 - sum(now.answers)
        now = now._replace(suspicions=now.suspicions._replace(waiting=waiting))
    if not (settled := [x for x in lessons if x.kind != DECISION]):
        return now
    rewards = [x for x in settled if x.kind == REWARD]
    reported, missing = now.answers
    now = now._replace(
        answers=Answers(reported + len(rewards), missing + len(settled) - len(rewards))
    )
    return _in_pieces(now, [x for x in rewards if now.has_arm_of(x.body)], _with_rewards, unsuited)


def _rows(now: Experiment, lessons: Sequence[Lesson]) -> tuple[Experiment, Any, Any]:
    """As `outcomes.checked`, for decisions with their rewards or else with the default."""
    if len(lessons) == 1 and lessons[0].row is not None:
        arm = now.setup.arms.index(lessons[0].body.arm)
        return now, arm, _with_index(now, arm, lessons[0].row)
    if all(x.row is not None for x in lessons):
        arms = now.setup.arms.indices([x.body.arm for x in lessons])
        rows = jax.tree.map(lambda *x: np.array(x), *(x.row for x in lessons))
        return now, arms, _with_index(now, arms, rows)
    default = now.setup.terms.default_reward
    given = [
        by_id.outcome_of(x.body, x.body.reward if x.kind == REWARD else default) for x in lessons
    ]
    return outcomes.checked(now, [x.body.arm for x in lessons], given)


def _with_index(now: Experiment, arms: Any, rows: Any) -> Any:
    """The arms may have been renumbered since these rows were checked."""
    return rows | {"arm": now.running.evaluator.index_of(arms)} if "arm" in rows else rows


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
        return _without_arm(now, body["label"], body.get("forget", False))
    labels, given, counts, weights = body
    arms, given = now.setup.arms.indices(labels), outcomes.completed(now, given, len(labels))
    return maturing.taught(now, lambda x: updates.with_outcomes(x, arms, given, counts, weights))


def _with_additions(now: Experiment, lessons: Sequence[Lesson]) -> Experiment:
    return with_arms(now, [x.body for x in lessons], lessons[0].body["decisions"])


def with_arms(now: Experiment, bodies: list[dict[str, Any]], decisions: int) -> Experiment:
    """With those that some events add. An agent starts with the arms that it was given."""
    arms, constants = now.setup.arms, dict[Any, Any]()
    for body in bodies:
        if (label := body["label"]) not in arms:
            constants.setdefault(label, arm_constants.used(now.setup, body["params"]))
        elif arms.index(label) in arms.removed:
            constants[label] = {}
    return maturing.on_both(now, partial(arm_changes.add, constants=constants, decisions=decisions))


def _without_arm(now: Experiment, label: Any, forget: bool) -> Experiment:
    arms = now.setup.arms
    if label not in arms or (arms.index(label) in arms.removed and not forget):
        return now
    if forget:
        return vacating.forget(now, label)
    return maturing.on_both(now, partial(arm_changes.remove, label=label))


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
        if lesson.kind == REWARD and entry.number >= first and now.has_arm_of(entry):
            clock = max(clock, entry.reported)
            # A default that is reported counts as silence, since it may come sooner than others.
            if not by_id.is_default(entry.reward, now.setup.terms.default_reward):
                rewards.append(lesson)
    # Another thread may have forgotten an arm between its being chosen and its being recorded.
    own, known_unsuited = [x for x in made if now.has_arm_of(x.body)], now.unsuited
    now = _in_pieces(now, own, _with_made, unsuited)
    young = now.young
    if now.unsuited > known_unsuited or len(own) < len(made):
        stop = made[-1].body.number + 1
        young = extended(now, stop)._replace(gaps_until=stop)
        young = young._replace(unsuited_until=stop) if now.unsuited > known_unsuited else young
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
