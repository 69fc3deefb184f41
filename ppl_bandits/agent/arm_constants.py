"""The constants of arms that are added, and a setup that has them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._labels import by_label
from ppl_bandits.agent.setup import Setup, has_gamma_by_arm
from ppl_bandits.data import arrays
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.errors import InputError, InputTypeError, ModelError

# Each arm's constants, by name.
type Constants = Mapping[Label, Mapping[str, Any]]


def of_batch(labels: list[Any], params: Mapping[str, Any]) -> Constants:
    """Each of `params` has an entry for each label, or is one number for all."""
    if not labels:
        return {}
    arms, columns = Arms(labels), {}
    for name, value in params.items():
        value = by_label(name, value, labels)
        columns[name] = arms.one_each(name, value if np.iterable(value) else [value] * len(arms))
    return {
        label: {name: column[place] for name, column in columns.items()}
        for place, label in enumerate(labels)
    }


def used(setup: Setup, params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an arm's stored constants that this model and sampler take."""
    names = _columns(setup)
    return {name: x for name, x in params.items() if name in names}


def _columns(setup: Setup) -> dict[str, np.ndarray]:
    return setup.arm_params | ({"gamma": setup.gamma} if has_gamma_by_arm(setup.sampler) else {})


def with_arms(setup: Setup, arms: Arms, order: Any, constants: Constants) -> Setup:
    """For other `arms`, each of which is one of its own or has some of these `constants`.

    `order` has their places among its own arms and then the others.
    """
    model, entries = setup.model, _entries(setup, constants) if constants else {}

    def arranged(column: np.ndarray, name: str) -> np.ndarray:
        added = entries.get(name, column[:1].repeat(len(constants), axis=0))
        return np.concatenate([column, added])[order]

    params = {name: arranged(x, name) for name, x in setup.arm_params.items()}
    return replace(
        setup,
        arms=arms,
        params=arrays.one_row(params) if model.joint else params,
        gamma=setup.gamma if model.joint else arranged(setup.gamma, "gamma"),
    ).with_room(0)


def _entries(setup: Setup, constants: Constants) -> dict[str, np.ndarray]:
    """The checked constants of new arms, stacked over those."""
    if setup.has_fixed_size:
        raise ModelError(
            "The model takes `arm`, but nothing tells it how many arms there are. Give it an "
            "argument `n_arms`, and use that for the size of its plate."
        )
    shapes = {name: x.shape[1:] for name, x in _columns(setup).items()}
    listed: dict[str, list[np.ndarray]] = {name: [] for name in shapes}
    for label, given in constants.items():
        values: dict[str, Any] = setup.defaults | dict(given)
        if values.keys() != shapes.keys():
            raise InputTypeError(
                f"Each arm has the constants {sorted(shapes)}, but for {label!r} "
                f"there are {sorted(values)}. Pass them by name, as in add_arm(label, price=9)."
            )
        for name, value in values.items():
            if (shape := _options.finite(name, value).shape) != shapes[name]:
                raise InputError(f"{name} must have shape {shapes[name]}, not {shape}.")
            listed[name].append(value)
    entries = {name: Arms(len(constants)).one_each(name, x) for name, x in listed.items()}
    if has_gamma_by_arm(setup.sampler):
        _options.positive("gamma", entries["gamma"].tolist())
    if family := setup.family:
        family(**{k: entries[k][0] if k in family.common else entries[k] for k in setup.params})
        for name in family.common:
            if not np.allclose(entries[name], setup.arm_params[name][0]):
                raise InputError(f"All arms of {family.__name__} share one {name}.")
    return entries


def check_unchanged(setup: Setup, label: Label, params: Mapping[str, Any]) -> None:
    """For a removed arm that is brought back."""
    if changed := differing(setup, label, params):
        name = changed[0]
        raise InputError(
            f"{label!r} was removed, and comes back as it was, so it cannot take "
            f"{name}={params[name]!r}. Give a changed arm a new label, or forget the old one first."
        )


def differing(setup: Setup, label: Label, params: Mapping[str, Any]) -> list[str]:
    """The names of those among these constants that an arm does not have."""
    own, index = _columns(setup), setup.arms.index(label)
    return [k for k, x in params.items() if k not in own or not _is_same(x, own[k][index])]


def _is_same(given: Any, kept: np.ndarray) -> bool:
    try:
        # An agent that an earlier release saved has its constants in float32.
        return np.array_equal(np.array(given, "f"), kept.astype("f"))
    except (TypeError, ValueError, OverflowError):
        return False
