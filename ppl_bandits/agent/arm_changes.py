"""Arms that come and go, in one bandit. `maturing.on_both` makes a change in an agent's two."""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each, padded
from ppl_bandits.agent import arm_constants
from ppl_bandits.agent.arm_constants import Constants
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import ageing
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.data.history import History
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.model import added_arms

_LEAST_SPARE = 7


def check_removal(arms: Arms, label: Label, forget: bool) -> int:
    """Returns the arm's index. One that has been removed can still be forgotten."""
    index = arms.index(label)
    if index in arms.removed and not forget:
        raise InputError(f"{label!r} has already been removed.")
    if len(arms.present) == 1 and index not in arms.removed:
        raise InputError(f"{label!r} is the last arm. Add another before removing it.")
    return index


def remove(now: Experiment, label: Label) -> Experiment:
    arms = now.setup.arms
    return relabelled(now, arms.with_removed(arms.removed | {check_removal(arms, label, False)}))


def relabelled(now: Experiment, arms: Arms) -> Experiment:
    """With as many arms as before, of which others are present."""
    setup, bandit = replace(now.setup, arms=arms), now.bandit
    if bandit is not None:
        bandit = bandit._replace(chooser=setup.chooser(bandit.model.density))
    return now._replace(setup=setup, bandit=bandit)


def add(now: Experiment, constants: Constants, decisions: int) -> Experiment:
    """With new arms, and with removed ones brought back, after so many `decisions` by id."""
    arms, new = now.setup.arms, {k: x for k, x in constants.items() if k not in now.setup.arms}
    if back := {_returning(now.setup, k, x) for k, x in constants.items() if k in arms}:
        now = relabelled(now, arms.with_removed(arms.removed - back))
    if not new:
        return now
    if now.since is not None:
        now = now._replace(since=now.since | dict.fromkeys(new, decisions))
    setup = arm_constants.with_arms(now.setup, now.setup.arms.extended(new), slice(None), new)
    after = now._replace(setup=setup, warned=padded(now.warned, len(setup.arms)))
    # A joint model's parameters may change their number.
    after = after._replace(watches={}) if setup.model.joint else after
    if (before := now.bandit) is None:
        return after
    history = before.history.regrouped(partial(padded, size=len(setup.arms)))
    kept = np.arange(len(arms))
    return carried(now, after, history, kept) or regrouped(now, after, history, kept)


def _returning(setup: Setup, label: Label, params: Any) -> int:
    if (index := setup.arms.index(label)) not in setup.arms.removed:
        raise InputError(f"{label!r} is already an arm.")
    arm_constants.check_unchanged(setup, label, params)
    return index


def regrouped(now: Experiment, after: Experiment, history: History, kept: np.ndarray) -> Experiment:
    """`after`, whose first arms are those `kept` of `now`, with a bandit on these rows.

    If its model is another, it is left to be fitted again, unless a decision would wait long.
    """
    setup, before = after.setup, now.running
    known, posteriors = before.model.density, before.posteriors
    if setup.is_shaped_by_arms:
        known.refuse_if_changed()
        evaluator, posteriors = setup.describe(now.shown), None  # type: ignore[assignment]
    else:
        evaluator = setup.checked_evaluator(known, now.shown)
    setup.check_state(evaluator, history.sizes)
    if evaluator.model.density.row != known.row:
        raise ModelError("With these arms the model needs its data in other types than before.")
    if posteriors is not None:
        posteriors = posteriors.regroup(evaluator, history, before.model.posteriors_of(kept))
    chooser = setup.chooser(evaluator.model.density)
    after = after.with_bandit(Bandit(evaluator, history, posteriors, chooser))
    return after.ready({}) if before.posteriors and before.posteriors.is_large else after


def carried(
    now: Experiment, after: Experiment, history: History, kept: np.ndarray
) -> Experiment | None:
    """The same for a joint model that its arms shape, if the change is nothing to those `kept`.

    The model is given spare arms, so that it need not be compiled again for each change.
    """
    setup, before = after.setup, now.running
    if not (setup.model.joint and setup.is_shaped_by_arms):
        return None
    known, count, size = (
        before.model.density,
        len(setup.arms),
        now.setup.room or len(now.setup.arms),
    )
    # A compiled sampler knows the number of arms, and would gain nothing from spare ones.
    may_have_room = setup.capabilities.begin is not None
    if may_have_room and count <= size <= 2 * (count + _LEAST_SPARE):
        setup = setup.with_room(size)
        evaluator = setup.checked_evaluator(known, now.shown)
    else:
        known.refuse_if_changed()
        setup = setup.with_room(count + max(_LEAST_SPARE, count // 4) if may_have_room else 0)
        try:
            evaluator = setup.describe(now.shown)
        except ModelError:
            return None
    if evaluator.model.density.row != known.row or not added_arms.agree(
        before.evaluator, evaluator, kept, any_row(now)
    ):
        return None
    setup.check_state(evaluator, history.sizes)
    carry = setup.capabilities.with_arms_added
    posteriors: Any = (
        carry and before.posteriors and carry(before.posteriors, evaluator, history, kept)
    )
    chooser = setup.chooser(evaluator.model.density)
    return after._replace(setup=setup, bandit=Bandit(evaluator, history, posteriors, chooser))


def any_row(now: Experiment) -> Tree:
    """One that suits a joint model."""
    history, density = now.running.history, now.running.model.density
    return history.first(0) if history.size else density.blank() | each(itemgetter(0), now.shown)


def without_room(now: Experiment) -> tuple[Setup, Bandit]:
    """The bandit with no spare arms, as the user's own model has it."""
    if not now.setup.room:
        return now.setup, now.running
    setup, bandit = now.setup.with_room(0), now.running
    bandit.model.density.refuse_if_changed()
    evaluator = setup.describe(now.shown)
    if (carry := setup.capabilities.with_arms_added) is None:
        return setup, setup.restart(now.streams.entropy, bandit._replace(evaluator=evaluator))
    posteriors = carry(bandit.posteriors, evaluator, bandit.history, np.arange(len(setup.arms)))
    return setup, bandit._replace(evaluator=evaluator, posteriors=posteriors)


def present_only(setup: Setup, bandit: Bandit) -> tuple[Setup, Bandit]:
    """The bandit as though the present arms were all, though a joint model keeps every row."""
    present, joint = setup.arms.present, bandit.model.joint
    if len(present) == len(setup.arms):
        return setup, bandit
    pick, arms = itemgetter(present), Arms(setup.arms.at(present))
    if joint:
        has_use = "arm" in setup.model.data_arguments or setup.params or setup.model.n_arms
        setup = replace(setup, arms=arms, indices=tuple(present.tolist()) if has_use else None)
    else:
        params, gamma = jax.tree.map(pick, (setup.params, setup.gamma))
        setup = replace(setup, arms=arms, params=params, gamma=gamma)
    evaluator, history = setup.evaluator(bandit.model.density), bandit.history
    history = (
        ageing.renumbered(history, present) if history.is_weighted else history.regrouped(pick)
    )
    posteriors = bandit.posteriors.regroup(
        evaluator, history, np.zeros(1, int) if joint else present
    )
    chooser = setup.chooser(bandit.model.density)

    def carried_on(fresh: Any, own: Any) -> Any:
        """The policy's state, less the removed arms along each axis that runs over arms."""
        for axis, (new, old) in enumerate(zip(fresh.shape, own.shape, strict=True)):
            own = own if new == old else own.take(present, axis)
        return own if own.shape == fresh.shape else fresh

    if len({jax.tree.structure(x.state) for x in (chooser, bandit.chooser)}) == 1:
        chooser = chooser._replace(
            state=jax.tree.map(carried_on, chooser.state, bandit.chooser.state)
        )
    return setup, Bandit(evaluator, history, posteriors, chooser)
