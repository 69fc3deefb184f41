"""Changes of arms that can safely be asked for twice. A label comes as text, as in a URL."""

import re
from collections.abc import Mapping
from typing import Any

from ppl_bandits.agent import arm_constants
from ppl_bandits.agent.access import experiment_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.data.arms import Label
from ppl_bandits.errors import ConflictError, InputError, UnknownError


def label_of(agent: Agent, text: str) -> Label:
    """Digits stand for a number if that is an arm, or if all arms are numbers."""
    arms = experiment_of(agent).setup.arms
    if text in arms or not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return text
    is_number = int(text) in arms or all(isinstance(x, int) for x in arms.at(arms.occupied))
    return int(text) if is_number else text


def put(agent: Agent, text: str, constants: Mapping[str, Any]) -> tuple[Label, bool]:
    """Add an arm, unless it is there with these constants. Returns whether it was added."""
    agent.sync()
    label = label_of(agent, text)
    try:
        agent.add_arm(label, **constants)
    except InputError as error:
        setup = experiment_of(agent).setup
        if label not in setup.arms:
            raise
        if changed := arm_constants.differing(setup, label, constants):
            raise ConflictError(
                f"The arm {label!r} has other constants than these: {changed!r:.200}. "
                "Give a changed arm a new label."
            ) from error
        if label not in agent.arms:
            raise
        return label, False
    return label, True


def delete(agent: Agent, text: str, forget: bool = False) -> tuple[Label, bool]:
    """Remove an arm, unless that has been done. Returns whether it was removed."""
    agent.sync()
    if (label := label_of(agent, text)) not in experiment_of(agent).setup.arms:
        raise UnknownError(f"{label!r} is not an arm.")
    try:
        agent.remove_arm(label, forget=forget)
    except InputError as error:
        if label in agent.arms:
            raise ConflictError(str(error)) from error
        return label, False
    return label, True
