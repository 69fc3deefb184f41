"""The package's own access to an agent, which is not part of the public interface."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import arm_changes, reading
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.errors import InputTypeError


def experiment_of(agent: Agent) -> Experiment:
    return agent._now


def read_only[T](
    agent: Agent, read: Callable[[Experiment], tuple[Experiment, T]]
) -> tuple[Experiment, T]:
    return agent._read(read)


def read_only_stream(agent: Agent, seed: int | None) -> Stream:
    return agent._now.streams.for_reading(seed)


def snapshot(agent: Agent, seen: dict[str, Tree] | None = None) -> tuple[Setup, Bandit]:
    """The present arms' bandit, which later calls leave alone. `seen` may settle its shapes."""

    def read(now: Experiment) -> tuple[Experiment, None]:
        return (now if now.bandit is None and seen is None else now.ready(seen or {})), None

    now, _ = agent._read(read)
    return arm_changes.present_only(*arm_changes.without_room(now))


def snapshot_at(agent: Agent, context: Any, arm_context: Any) -> tuple[Setup, Bandit, Tree]:
    """The same, and a request with an `arm_context` for each of the present arms."""
    now, request = agent._read(partial(reading.request, context=context, arm_context=arm_context))
    if "arm_context" in request:
        request["arm_context"] = each(itemgetter(now.setup.arms.present), request["arm_context"])
    return *arm_changes.present_only(*arm_changes.without_room(now)), request


def require_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise InputTypeError(f"Expected a pb.Agent, as in pb.Agent(model, arms), not {agent!r}.")
