"""The package's own access to an agent, which is not part of the public interface."""

import copy
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, cast

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import arm_changes, maturing, reading
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.decision_log import Decision
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import View
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.errors import InputTypeError
from ppl_bandits.storage.ledger import Contents

if TYPE_CHECKING:
    from ppl_bandits.storage.stored_ledger import StoredLedger


def experiment_of(agent: Agent) -> Experiment:
    return agent._now


def ledger_of(agent: Agent) -> "StoredLedger":
    """That of an agent with `storage`."""
    return cast("StoredLedger", agent._ledger)


def reading_of[T](
    agent: Agent, read: Callable[[Experiment], tuple[Experiment, T]]
) -> tuple[Experiment, T]:
    return agent._read(read)


def read_only_stream(agent: Agent, seed: int | None) -> Stream:
    return agent._now.streams.for_reading(seed)


def agent_of(now: Experiment) -> Agent:
    """One in memory that has made no decisions by id."""
    agent = Agent.__new__(Agent)
    agent.__setstate__((now._replace(since=None), Contents()))
    return agent


def decided(agent: Agent, request: Tree, among: Any, id: int, time: float) -> Decision:
    """As `decide`, but with no propensity, which can cost far more than the decision."""
    return agent._decide(request.get("context"), request.get("arm_context"), among, id, time, False)


def frozen_policy(agent: Agent) -> Experiment:
    """A copy that has caught up with its young decisions."""
    return maturing.for_decisions(copy.copy(agent)._now)


def settled_arms(agent: Agent) -> dict[tuple[str, int], str]:
    """The arm of each settled decision by its id and its position. Ids and arms are as text."""
    return {(str(x.id), x.position or 0): str(x.arm) for x in agent._ledger.log().settled}


def snapshot(
    agent: Agent, seen: dict[str, Tree] | None = None, view: View = maturing.for_summaries
) -> tuple[Setup, Bandit]:
    """The present arms' bandit, which later calls leave alone. `seen` may settle its shapes."""

    def read(now: Experiment) -> tuple[Experiment, None]:
        return (now if now.bandit is None and seen is None else now.ready(seen or {})), None

    now, _ = agent._read(read, view)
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
