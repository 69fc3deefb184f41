"""`decide` and `report` for many callers in one commit, which leave all learning to `sync`.

Each call has its own result or its own error. Only a failure of the database is raised, for all.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ppl_bandits.agent import by_id
from ppl_bandits.agent.agent import Agent
from ppl_bandits.data.arms import Label
from ppl_bandits.errors import StorageError
from ppl_bandits.smc.deferral import deciding
from ppl_bandits.storage.events import Entry, Event, Id


class Request(NamedTuple):
    """The arguments of `decide`."""

    context: Any = None
    arm_context: Any = None
    among: list[Label] | None = None
    k: int | None = None
    id: Id | None = None


class Report(NamedTuple):
    """Those of `report`."""

    id: Id
    reward: Any
    arm: Label | None = None


class _Prepared[T](NamedTuple):
    """An event that has yet to be recorded, and the call's result if that counts."""

    event: Event
    result: T


@deciding
def decide(agent: Agent, requests: Sequence[Request]) -> list[list[Entry] | Exception | None]:
    """The entries that each has made, or None if its id is in use."""
    now, first = time.time(), list[Entry]()

    def prepare(request: Request) -> _Prepared[list[Entry]] | None:
        context, arm_context, among, k, id = request
        if id is not None and agent._ledger.knows(id):
            return None
        agent._know_arms(among or [])
        id = by_id.new_id() if id is None else id
        event, entries = agent._chosen(id, now, context, arm_context, among, True, k)
        if not agent._ledger.count and "context" in agent._now.setup.model.data_arguments:
            # The ledger has no earlier decision to hold these to.
            first[:] = first or entries
            by_id.check_form(entries[0], first[0])
        return _Prepared(event, entries)

    results = _recorded(agent, prepare, requests)
    agent._make_room()
    return results


def report(agent: Agent, reports: Sequence[Report]) -> list[Entry | Exception | None]:
    """The entry that each has settled, which is "expired" if it is late, or else None."""
    now, ledger = time.time(), agent._ledger
    if not all(ledger.knows(x.id) for x in reports):
        # Another process has made some, and this finds them all at once.
        ledger.fetch()
    return _recorded(agent, partial(_settlement, agent, now), reports)


def _settlement(agent: Agent, now: float, report: Report) -> _Prepared[Entry] | None:
    if (entry := agent._waiting_entry(report.id, report.arm)) is None:
        return None
    is_late = agent._ledger.is_late(entry, now)
    event = entry.expired() if is_late else agent._rewarded(entry, report.reward, now)
    return _Prepared(event, entry.after(event))


def _recorded[C, T](
    agent: Agent, prepare: Callable[[C], _Prepared[T] | None], calls: Sequence[C]
) -> list[T | Exception | None]:
    while True:
        seen, prepared = agent._now.learnt, [_or_error(prepare, call) for call in calls]
        events = [x.event for x in prepared if isinstance(x, _Prepared)]
        if (counted := agent._ledger.append(events, seen) if events else []) is not None:
            break
        agent._sync()
    counts = iter(counted)
    return [
        (x.result if next(counts) else None) if isinstance(x, _Prepared) else x for x in prepared
    ]


def _or_error[C, T](function: Callable[[C], T], call: C) -> T | Exception:
    try:
        return function(call)
    except StorageError:
        raise
    except Exception as error:
        return error
