"""Arms that come and go."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import each, padded
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.setup import Setup, has_gamma_by_arm
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import ageing, arrays
from ppl_bandits.data.arms import Arms, Label, as_list
from ppl_bandits.data.history import History
from ppl_bandits.errors import InputError, InputTypeError, ModelError
from ppl_bandits.model import added_arms

_LEAST_SPARE = 7


def remove(now: Experiment, label: Label) -> Experiment:
    arms = now.setup.arms
    index = arms.index(label)
    if index in arms.removed:
        raise InputError(f"{label!r} has already been removed.")
    if len(arms.present) == 1:
        raise InputError(f"{label!r} is the last arm. Add another before removing it.")
    return _with_removed(now, arms.removed | {index})


def _with_removed(now: Experiment, removed: frozenset[int]) -> Experiment:
    setup, bandit = replace(now.setup, arms=Arms(now.setup.arms.labels, removed)), now.bandit
    if bandit is not None:
        bandit = bandit._replace(chooser=setup.chooser(bandit.model.density))
    return now._replace(setup=setup, bandit=bandit)


def add(now: Experiment, label: Label, params: Mapping[str, Any]) -> Experiment:
    (label,) = Arms(as_list([label])).labels
    if label in now.setup.arms:
        return _bring_back(now, label, params)
    arms = Arms([*now.setup.arms.labels, label], now.setup.arms.removed)
    setup, before, room = with_arms(now.setup, arms, {label: params}), now.bandit, now.setup.room
    now = now._replace(setup=setup, warned=padded(now.warned, len(setup.arms)))
    # A joint model's parameters may change their number.
    now = now._replace(watches={}) if setup.model.joint else now
    if before is None:
        return now

    # The model is another if it is told the number of arms, or is given all their constants.
    reshaped = bool(setup.model.n_arms or (setup.model.joint and setup.params))
    if reshaped:
        before.model.density.refuse_if_changed()
    history = before.history.regrouped(partial(padded, size=len(setup.arms)))
    if reshaped and (found := _carried(now, before, history, room)):
        return found
    known, posteriors = before.model.density, before.posteriors
    evaluator = setup.describe(now.shown) if reshaped else setup.checked_evaluator(known, now.shown)
    setup.check_state(evaluator, history.sizes)
    if evaluator.model.density.row != known.row:
        raise ModelError(f"With {label!r} the model needs its data in other types than before.")
    if reshaped:
        posteriors = None  # type: ignore[assignment]
    elif posteriors is not None:
        posteriors = posteriors.regroup(evaluator, history, np.arange(before.model.n_posteriors))
    chooser = setup.chooser(evaluator.model.density)
    return now.with_bandit(Bandit(evaluator, history, posteriors, chooser))


def _carried(now: Experiment, before: Bandit, history: History, room: int) -> Experiment | None:
    """With a joint model's posterior kept, if the new arm changes nothing for the others.

    The model is given spare arms, so that it need not be compiled again for each new one.
    """
    setup, known, arms = now.setup, before.model.density, before.model.n_arms
    carry = setup.capabilities.with_arms_added
    if not (setup.model.joint and before.posteriors and carry):
        return None
    if arms < room:
        setup = setup.with_room(room)
        evaluator = setup.checked_evaluator(known, now.shown)
    else:
        # The theory of a family reads its constants, and must find no spare ones.
        setup = setup.with_room(0 if setup.family else arms + 1 + max(_LEAST_SPARE, arms // 4))
        try:
            evaluator = setup.describe(now.shown)
        except ModelError:
            return None
    row = history.first(0) if history.size else known.blank() | each(itemgetter(0), now.shown)
    if evaluator.model.density.row != known.row or not added_arms.agree(
        before.evaluator, evaluator, arms, row
    ):
        return None
    setup.check_state(evaluator, history.sizes)
    posteriors = carry(before.posteriors, evaluator, history, arms)
    chooser = setup.chooser(evaluator.model.density)
    return now._replace(setup=setup, bandit=Bandit(evaluator, history, posteriors, chooser))


def without_room(now: Experiment) -> tuple[Setup, Bandit]:
    """The bandit with no spare arms, as the user's own model has it."""
    if not now.setup.room:
        return now.setup, now.running
    setup, bandit = now.setup.with_room(0), now.running
    bandit.model.density.refuse_if_changed()
    evaluator = setup.describe(now.shown)
    if (carry := setup.capabilities.with_arms_added) is None:
        return setup, setup.restart(now.streams.entropy, bandit._replace(evaluator=evaluator))
    posteriors = carry(bandit.posteriors, evaluator, bandit.history, len(setup.arms))
    return setup, bandit._replace(evaluator=evaluator, posteriors=posteriors)


def _bring_back(now: Experiment, label: Label, params: Mapping[str, Any]) -> Experiment:
    setup = now.setup
    if (index := setup.arms.index(label)) not in setup.arms.removed:
        raise InputError(f"{label!r} is already an arm.")
    own = setup.arm_params | ({"gamma": setup.gamma} if has_gamma_by_arm(setup.sampler) else {})
    for name, value in params.items():
        if name not in own or not _is_same(value, own[name][index]):
            raise InputError(
                f"{label!r} was removed, and comes back as it was, so it cannot take "
                f"{name}={value!r}. Give a changed arm a new label."
            )
    return _with_removed(now, setup.arms.removed - {index})


def _is_same(given: Any, kept: np.ndarray) -> bool:
    # An agent that an earlier release saved has its constants in float32.
    return np.array_equal(np.array(given, kept.dtype).astype("f"), kept.astype("f"))


def with_arms(setup: Setup, arms: Arms, constants: Mapping[Label, Mapping[str, Any]]) -> Setup:
    """For these `arms`, which are its own in any order, and others that have these `constants`."""
    model = setup.model
    if constants and "arm" in model.data_arguments and model.n_arms is None and not setup.params:
        raise ModelError(
            "The model takes `arm`, but nothing tells it how many arms there are. Give it an "
            "argument `n_arms`, and use that for the size of its plate."
        )
    entries = [_constants(setup, label, given) for label, given in constants.items()]
    order = Arms([*setup.arms.labels, *constants]).indices(arms.labels)

    def arranged(column: np.ndarray, name: str) -> np.ndarray:
        return np.concatenate([column, *(own.get(name, column[:1]) for own in entries)])[order]

    params = {name: arranged(x, name) for name, x in setup.arm_params.items()}
    return replace(
        setup,
        arms=arms,
        params=arrays.one_row(params) if model.joint else params,
        gamma=setup.gamma if model.joint else arranged(setup.gamma, "gamma"),
    ).with_room(0)


def used(setup: Setup, params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an arm's stored constants that this model and sampler take."""
    names = {*setup.params, *["gamma"] * has_gamma_by_arm(setup.sampler)}
    return {name: x for name, x in params.items() if name in names}


def _constants(setup: Setup, label: Label, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A new arm's constants, each with a leading axis of 1."""
    shapes = {name: x.shape[1:] for name, x in setup.arm_params.items()}
    by_arm = has_gamma_by_arm(setup.sampler)
    shapes |= {"gamma": ()} if by_arm else {}
    values: dict[str, Any] = setup.defaults | dict(given)
    if values.keys() != shapes.keys():
        raise InputTypeError(
            f"Each arm has the constants {sorted(shapes)}, but for {label!r} "
            f"there are {sorted(values)}. Pass them by name, as in add_arm(label, price=9)."
        )
    entries = {name: Arms([label]).one_each(name, [value]) for name, value in values.items()}
    for name, entry in entries.items():
        if entry.shape[1:] != shapes[name]:
            raise InputError(f"{name} must have shape {shapes[name]}, not {entry.shape[1:]}.")
    if by_arm:
        _options.positive("gamma", values["gamma"])
    if family := setup.family:
        family(**{k: entries[k] if shapes[k] else values[k] for k in setup.params})
        for name in family.common:
            if not np.allclose(entries[name], setup.arm_params[name][0]):
                raise InputError(f"All arms of {family.__name__} share one {name}.")
    return entries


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
