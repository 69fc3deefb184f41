"""Opens a stored agent, and compiles all that its requests will need."""

import logging
from collections.abc import Callable
from typing import Any

import jax

from ppl_bandits.agent.access import experiment_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.data.arms import Label
from ppl_bandits.envs.protocol import Round
from ppl_bandits.errors import InputError
from ppl_bandits.storage.database import Database
from ppl_bandits.storage.stored_ledger import Store

_log = logging.getLogger(__name__)


def listed_arms(storage: str, name: str) -> list[Label]:
    """Those that a stored agent has been opened with. Added ones keep their own constants."""
    events = Store(Database(storage), name).arm_events()
    return [event.body["label"] for _, event in events if event.body["is_listed"]]


def started(
    model: Any,
    arms: Any,
    settings: dict[str, Any],
    place: dict[str, str],
    sample: Callable[[], Round] | None,
) -> Agent:
    """`place` has its `storage` and `name`. `sample` gives a round of some made-up world."""
    agent = Agent(model, arms, **settings, **place)  # type: ignore[arg-type]
    if experiment_of(agent).bandit is not None:
        agent.warm_up()
        return agent
    # The first real request is to settle the shapes. So a guess at them goes to a stand-in, whose
    # compiled code the agent shares if the guess is right.
    try:
        context, arm_context = dict.fromkeys(settings.get("categories") or ()) or None, None
        if sample is not None:
            _, context, arm_context, _ = jax.device_get(sample())
        Agent(model, arms, **settings).warm_up(context, arm_context=arm_context)
    except InputError:
        _log.info(
            "The first request will wait for the model to compile. To avoid that, define "
            '`example = {"context": ...}` in the model file.'
        )
    return agent
