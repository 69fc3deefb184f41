"""Creates or resumes a stored agent: from a checkpoint that suits it, or else from every event."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits.agent import arm_changes, lessons, maturing, precision
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import loading
from ppl_bandits.agent.setup import Setup, has_gamma_by_arm
from ppl_bandits.agent.stored import shapes
from ppl_bandits.agent.stored.checkpointing import Checkpoints, options_of
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.storage.database import Database
from ppl_bandits.storage.events import ARM, Event, Lesson
from ppl_bandits.storage.ledger import Contents
from ppl_bandits.storage.stored_ledger import Store, StoredLedger

type Start = Callable[[Setup, int | None], Experiment]


class Opened(NamedTuple):
    now: Experiment
    ledger: StoredLedger
    checkpoints: Checkpoints


class _StoredArms(NamedTuple):
    """As of the event `last`. `listed` ones came from the argument `arms`, and not `add_arm`."""

    params: dict[Label, dict[str, Any]]
    removed: set[Label]
    listed: set[Label]
    last: int

    @classmethod
    def of(cls, events: Sequence[tuple[int, Event]]) -> "_StoredArms":
        found = cls({}, set(), set(), events[-1][0] if events else 0)
        for body in (event.body for _, event in events):
            if body["params"] is None:
                found.removed.add(body["label"])
            else:
                found.params.setdefault(body["label"], body["params"])
                found.removed.discard(body["label"])
            if body["is_listed"]:
                found.listed.add(body["label"])
        return found


def opened(
    storage: Any, name: str, model: Any, given: Setup, start: Start, seed: int | None
) -> Opened:
    """`start` makes a new experiment. No event is written until the model has learnt all others."""
    store = Store(Database(storage), name)
    if store.agent is None:
        # So that options which are refused leave no empty agent behind.
        start(given, seed)
    seed = _own_seed(seed, store.enter(is_seeded=seed is not None))
    while True:
        stored = _StoredArms.of(store.arm_events())
        setup = _with_stored_arms(given, stored, store)
        fresh = start(setup, seed)._replace(keeps_unread=False, awaits_shapes=True)
        checkpoints = Checkpoints(store, options_of(fresh))
        with _progress.showing("Opening the stored agent"):
            resumed = _resumed(store, checkpoints, model, fresh, stored)
            now, ledger = resumed or _refitted(store, fresh, stored)
        # One that has none may only be looking, so it leaves that until it lets a decision expire.
        if setup.terms.default_reward is not None:
            store.record_default(setup.terms.default_reward)
        new = [_listing(setup, label) for label in given.arms.labels if label not in stored.params]
        # Another process may have changed the arms meanwhile.
        if new and (
            _StoredArms.of(store.arm_events()) != stored or not ledger.append(new, now.learnt)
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


def _listing(setup: Setup, label: Label) -> Event:
    index = setup.arms.index(label)
    params = {name: x[index] for name, x in setup.arm_params.items() if name not in setup.defaults}
    params |= {"gamma": setup.gamma[index]} if has_gamma_by_arm(setup.sampler) else {}
    return Event(ARM, {"label": label, "params": params, "is_listed": True})


def _with_stored_arms(given: Setup, stored: _StoredArms, store: Store) -> Setup:
    """The stored arms in their order, and then any new ones. Constants that are given win."""
    new = [label for label in given.arms.labels if label not in stored.params]
    expected = stored.listed - stored.removed
    lacking = [label for label in stored.params if label in expected and label not in given.arms]
    if lacking:
        subject = (
            f"The stored agent {store.name!r} has the arms {lacking!r:.200}, which `arms` lacks"
        )
        if new:
            raise InputError(
                f"{subject}, and not {new!r:.200}. For another experiment, give another name. To "
                "change this one's arms, use add_arm and remove_arm."
            )
        warnings.warn(f"{subject}. They are served until remove_arm is called.", stacklevel=4)
    labels = [*stored.params, *new]
    arms = Arms(labels, [index for index, label in enumerate(labels) if label in stored.removed])
    others = {
        k: arm_changes.used(given, x) for k, x in stored.params.items() if k not in given.arms
    }
    return arm_changes.with_arms(given, arms, others)


def _caught_up(
    now: Experiment,
    ledger: StoredLedger,
    unsuited: lessons.Unsuited | None = None,
    arms_until: int = 0,
) -> Experiment:
    """The changes of arms up to the event `arms_until` have been made already."""
    is_behind = True
    while is_behind:
        is_behind = ledger.fetch()
        while now.learnt < ledger.events:
            now = lessons.next_learnt(now, ledger, unsuited, arms_until)
            ledger.trim(now.n_matured)
    return now


def _resumed(
    store: Store, checkpoints: Checkpoints, model: Any, fresh: Experiment, stored: _StoredArms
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
            for label in setup.arms.labels[len(stored.params) :]:
                now = precision.attempt(
                    partial(lessons.with_arm, **_listing(setup, label).body), now
                )
            if _has_constants(now.setup, setup):
                return now, ledger
    return None


def _has_constants(setup: Setup, wanted: Setup) -> bool:
    ours, theirs = (x.arm_params | {"gamma": x.gamma} for x in (setup, wanted))
    if setup.arms.labels != wanted.arms.labels or ours.keys() != theirs.keys():
        return False
    return all(np.array_equal(x, theirs[name]) for name, x in ours.items())


def _refitted(
    store: Store, fresh: Experiment, stored: _StoredArms
) -> tuple[Experiment, StoredLedger]:
    ledger = StoredLedger(store, fresh.setup.terms, Contents())
    now = (
        precision.attempt(shapes.shaped, fresh, samples) if (samples := store.samples()) else fresh
    )
    passed_over = store.passed_over()

    def unsuited(lesson: Lesson, error: Exception) -> None:
        """A model may fail on an event only if a running agent has already done so."""
        (lessons.pass_over if lesson.subject in passed_over else lessons.refuse)(lesson, error)

    return _caught_up(now, ledger, unsuited, stored.last), ledger
