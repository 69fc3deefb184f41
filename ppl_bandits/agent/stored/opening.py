"""Creates or resumes a stored agent: from a checkpoint that suits it, or else from every event."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits.agent import arm_constants, lessons, maturing, precision
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import loading
from ppl_bandits.agent.setup import Setup
from ppl_bandits.agent.stored import shapes
from ppl_bandits.agent.stored.arms import StoredArms, listing
from ppl_bandits.agent.stored.checkpointing import Checkpoints, options_of
from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.storage.database import Database
from ppl_bandits.storage.events import Event, Lesson
from ppl_bandits.storage.ledger import Contents
from ppl_bandits.storage.stored_ledger import Store, StoredLedger

type Start = Callable[[Setup, int | None], Experiment]


class Opened(NamedTuple):
    now: Experiment
    ledger: StoredLedger
    checkpoints: Checkpoints


def opened(
    storage: Any, name: str, model: Any, given: Setup, start: Start, seed: int | None
) -> Opened:
    """`start` makes a new experiment. No event is written until the model has learnt all others."""
    store = Store(Database(storage), name)
    if store.agent is None:
        # So that options which are refused leave no empty agent behind.
        start(given, seed)
    seed = _own_seed(seed, store.enter(is_seeded=seed is not None))

    def begun(setup: Setup) -> Experiment:
        return start(setup, seed)._replace(keeps_unread=False, awaits_shapes=True)

    while True:
        stored = StoredArms.of(events := store.arm_events())
        labels = stored.new_among(given, name)
        fresh = begun(setup := stored.setup_of(given, stored, labels))
        new = [listing(setup, label) for label in labels]
        checkpoints = Checkpoints(store, options_of(fresh))
        with _progress.showing("Opening the stored agent"):
            resumed = _resumed(store, checkpoints, model, fresh, new)
            if resumed:
                now, ledger = resumed
            elif stored.forgotten:
                now, ledger = _replayed(store, given, events, begun)
                now = _with_listed(now, new)
            else:
                now, ledger = _refitted(store, fresh, partial(stored.revised, given, stored.last))
        # One that has none may only be looking, so it leaves that until it lets a decision expire.
        if setup.terms.default_reward is not None:
            store.record_default(setup.terms.default_reward)
        # Another process may have changed the arms meanwhile.
        if new and (
            StoredArms.of(store.arm_events()).last != stored.last
            or not ledger.append(new, now.learnt)
        ):
            continue
        now = precision.attempt(maturing.refreshed, _caught_up(now, ledger))
        if now.bandit is not None and not resumed and (now.size or ledger.count):
            checkpoints.write(now, ledger.contents(now.learnt))
        return Opened(now, ledger, checkpoints)


def _own_seed(seed: int | None, openings: int) -> int | None:
    """Workers that are given one seed must not all make the same decisions."""
    if seed is None or not openings:
        return seed
    return np.random.SeedSequence([seed, openings]).generate_state(1, np.uint64).item()


def _caught_up(
    now: Experiment,
    ledger: StoredLedger,
    unsuited: lessons.Unsuited | None = None,
    revise: lessons.Revise | None = None,
) -> Experiment:
    is_behind = True
    while is_behind:
        is_behind = ledger.fetch()
        while now.learnt < ledger.events:
            now = lessons.next_learnt(now, ledger, unsuited, revise)
            ledger.trim(now.n_matured)
    return now


def _resumed(
    store: Store, checkpoints: Checkpoints, model: Any, fresh: Experiment, new: list[Event]
) -> tuple[Experiment, StoredLedger] | None:
    setup = fresh.setup
    for written_for, saved in checkpoints.documents():
        try:
            now, contents = loading.resumed(saved, model, setup, fresh.streams)
        except (InputError, InputTypeError):
            continue
        if checkpoints.label(now) != written_for:
            continue
        checkpoints.begin_at(now, contents)
        ledger = StoredLedger(store, setup.terms, contents)
        now = _caught_up(now, ledger)
        with suppress(InputError):
            now = _with_listed(now, new)
            if _has_constants(now.setup, setup):
                return now, ledger
    return None


def _with_listed(now: Experiment, new: list[Event]) -> Experiment:
    """With arms that the ledger has never had, and that no earlier decision can have served."""
    return precision.attempt(lessons.with_arms, now, [event.body for event in new], 0)


def _has_constants(setup: Setup, wanted: Setup) -> bool:
    setup = arm_constants.with_arms(setup, setup.arms.closed_up(), setup.arms.occupied, {})
    ours, theirs = (x.arm_params | {"gamma": x.gamma} for x in (setup, wanted))
    if setup.arms.labels != wanted.arms.labels or ours.keys() != theirs.keys():
        return False
    return all(np.array_equal(x, theirs[name]) for name, x in ours.items())


def _replayed(
    store: Store,
    given: Setup,
    arm_events: list[tuple[int, Event]],
    begun: Callable[[Setup], Experiment],
) -> tuple[Experiment, StoredLedger]:
    """Refitted with every change of arms made again in its turn, from the first that forgets."""
    stored = StoredArms.of(arm_events)
    early = StoredArms.of([*takewhile(lambda x: not x[1].body.get("forget"), arm_events)])
    # There may once have been more arms than the floor now allows.
    first = begun(stored.setup_of(replace(given, floor=0.0), early))
    now, ledger = _refitted(store, first, partial(stored.revised, given, early.last))
    return now._replace(setup=replace(now.setup, floor=given.floor)), ledger


def _refitted(
    store: Store, fresh: Experiment, revise: lessons.Revise
) -> tuple[Experiment, StoredLedger]:
    ledger = StoredLedger(store, fresh.setup.terms, Contents())
    now = (
        precision.attempt(shapes.shaped, fresh, samples) if (samples := store.samples()) else fresh
    )
    passed_over = store.passed_over()

    def unsuited(lesson: Lesson, error: Exception) -> None:
        """A model may fail on an event only if a running agent has already done so."""
        if lesson.subject in passed_over:
            lessons.pass_over(lesson, error)
        else:
            lessons.refuse(lesson, error, "To start afresh, give another name or storage.")

    return _caught_up(now, ledger, unsuited, revise), ledger
