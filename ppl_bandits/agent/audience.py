"""The summary and the verdict for the requests behind some decisions, taken as one audience."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_bandits.agent import best_arm, by_id, maturing, outcomes, population, reading, segments
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.drawing import Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.stopping.rule import DRAWS
from ppl_bandits.storage.events import Entry

if TYPE_CHECKING:
    import pandas

type Audience = Sequence[dict[str, Any]]


def takes_contexts(now: Experiment) -> bool:
    return not set(CONTEXTS).isdisjoint(now.setup.model.data_arguments)


def of(now: Experiment, entries: Sequence[Entry]) -> Audience:
    """Their requests, less any that do not have the features of every present arm."""
    present, found = now.setup.arms.at(now.setup.arms.present), []
    for context, arm_context, among in (
        by_id.request_in(x.request) for x in entries if not x.position
    ):
        request = outcomes.completed(now, {"context": context, "arm_context": arm_context})
        if request["arm_context"] is None or among == present:
            found.append(request)
    return found


def _requests(audience: Audience, now: Experiment) -> tuple[Experiment, Requests]:
    given = (outcomes.column(now, name, [x[name] for x in audience]) for name in CONTEXTS)
    contexts, arm_context = given
    return reading.requests(now, contexts, arm_context, len(audience), now.setup.arms.present)


@read_only
def summary(agent: Agent, audience: Audience, level: float, draws: int) -> "pandas.DataFrame":
    """As `Agent.summary`, for the arms' values averaged over the audience."""
    import pandas

    now, requests = agent._read(partial(_requests, audience))
    keys, rng = pandas.DataFrame({"all": np.zeros(len(audience))}), now.streams.read_only
    return segments.table(now, rng.generator(), requests, keys, draws, level).droplevel("all")


@read_only
def verdict(agent: Agent, audience: Audience, delta: float) -> Verdict:
    """As `Agent.best_arm`, for those same values."""
    now, requests = agent._read(partial(_requests, audience), maturing.for_verdicts)
    group = population.Group(requests.varying, np.ones(len(audience)))
    rng = now.streams.read_only.generator()
    found = population.averaged_draws(now, rng, [group], DRAWS, requests.shared)
    overdue = 0 if now.young else len(agent._ledger.overdue())
    return best_arm.with_decisions(population.judged(now, found, delta, 0.0), now, overdue)
