"""How a running agent is doing: its arms, its verdict and its activity."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits._utils._output import records
from ppl_bandits.agent import audience
from ppl_bandits.agent.access import experiment_of, ledger_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.looking import DRAWS, LEVEL
from ppl_bandits.errors import InputError, SamplerError
from ppl_bandits.forgetting.rules import Adaptive
from ppl_bandits.forgetting.watching import Change
from ppl_bandits.service import activity
from ppl_bandits.service.activity import Activity
from ppl_bandits.storage.events import Entry, Terms

DELTA = 0.05
# With many arms or parameters there are fewer draws and requests, to keep a look quick.
_MOST_NUMBERS, _FEWEST_DRAWS = 2**18, 256
_MOST_REQUESTS, _FEWEST_REQUESTS, _MOST_PAIRS = 200, 16, 2**14
_KEPT_SECONDS, _KEPT_FOR_COST = 30, 100
_COLUMNS = "mean", "lower", "upper", "p_best", "expected_loss"
_NO_REQUESTS = "An arm's value depends on the request, and there is none yet to average it over."


class Status(NamedTuple):
    """As of `time`, and of so many `events`. Working it out took so many `seconds`.

    Attributes
    ----------
    arms
        The table of `Agent.summary`, best first, with each arm's `share` of the recent decisions.
        It has only that and `pulls` if `obstacle` says why there are no values.
    averaged_over
        The number of recent requests behind the values, if the model takes contexts.
    verdict
        None if there is an `obstacle`.
    """

    name: str
    time: float
    seconds: float
    events: int
    terms: Terms
    decisions: int
    waiting: int
    arms: pandas.DataFrame
    averaged_over: int | None
    verdict: Verdict | None
    obstacle: str | None
    watches_for_changes: bool
    changes: tuple[Change, ...]
    activity: Activity

    def to_dict(self) -> dict[str, Any]:
        """In plain values, for JSON."""
        traffic, delays, verdict = self.activity.traffic, self.activity.delays, self.verdict
        arms = self.arms.reindex(columns=[*dict.fromkeys(["pulls", *_COLUMNS, *self.arms])])
        quantiles = np.quantile(delays, [0.5, 0.9, 0.99]).tolist() if len(delays) else [None] * 3
        return {
            "name": self.name,
            "time": self.time,
            "decisions": self.decisions,
            "waiting": self.waiting,
            "arms": records(arms),
            "averaged_over": self.averaged_over,
            "verdict": verdict and asdict(verdict) | {"text": str(verdict)},
            "obstacle": self.obstacle,
            "changes": [dict(zip(Change._fields[:3], x, strict=False)) for x in self.changes],
            "delays": dict(zip(["median", "p90", "p99"], quantiles, strict=True)),
            "traffic": traffic
            and {
                "start": traffic.start,
                "step": traffic.step,
                "decisions": np.sum([*traffic.counts.values()], axis=0).round().tolist(),
                "is_sample": traffic.is_sample,
            },
        }


def renewed(agent: Agent, last: Status) -> Status:
    """The last one again, if it is recent and nothing has been stored since."""
    agent.sync()
    is_recent = time.time() - last.time < max(_KEPT_SECONDS, _KEPT_FOR_COST * last.seconds)
    return last if is_recent and last.events == ledger_of(agent).events else of(agent)


def of(agent: Agent) -> Status:
    """With all that any process has stored so far."""
    began, ledger = time.time(), ledger_of(agent)
    agent.sync()
    events, decisions, waiting = ledger.events, ledger.count, ledger.n_waiting
    lately = activity.of(ledger, began)
    table, averaged_over, verdict, obstacle = _pulls(experiment_of(agent)), None, None, None
    try:
        summarise, judge, averaged_over = _readers(agent, lately.recent)
        table = summarise().sort_values("expected_loss", kind="stable")
        verdict = judge()
    except (InputError, SamplerError) as error:
        obstacle = str(error)
    served = Counter(entry.arm for entry in lately.recent)
    table["share"] = [served[arm] / max(served.total(), 1) for arm in table.index]
    now = experiment_of(agent)
    return Status(
        name=ledger.store.name,
        time=began,
        seconds=time.time() - began,
        events=events,
        terms=ledger.terms,
        decisions=decisions,
        waiting=waiting,
        arms=table,
        averaged_over=averaged_over,
        verdict=verdict,
        obstacle=obstacle,
        watches_for_changes=isinstance(now.setup.forget, Adaptive),
        changes=now.changes,
        activity=lately,
    )


def _pulls(now: Experiment) -> pandas.DataFrame:
    present = now.setup.arms.present
    pulls = 0 if now.bandit is None else now.bandit.history.pulls[present].astype(int)
    index = pandas.Index(now.setup.arms.at(present), dtype=object, name="arm")
    return pandas.DataFrame({"pulls": pulls}, index)


def _readers(
    agent: Agent, recent: list[Entry]
) -> tuple[Callable[[], pandas.DataFrame], Callable[[], Verdict], int | None]:
    """What gives the table, what gives the verdict, and the number of requests behind both."""
    now, n_arms = experiment_of(agent), len(agent.arms)
    size = n_arms * (1 if now.bandit is None else now.bandit.model.density.dim)
    draws = max(min(DRAWS, _MOST_NUMBERS // size), _FEWEST_DRAWS)
    if not audience.takes_contexts(now):
        return partial(agent.summary, draws=draws), partial(agent.best_arm, DELTA), None
    most = max(min(_MOST_REQUESTS, _MOST_PAIRS // n_arms), _FEWEST_REQUESTS)
    if not (requests := audience.of(now, recent)[-most:]):
        raise InputError(_NO_REQUESTS)
    summarise = partial(audience.summary, agent, requests, LEVEL, draws)
    return summarise, partial(audience.verdict, agent, requests, DELTA), len(requests)
