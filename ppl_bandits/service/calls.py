"""Decisions and rewards, in a form that a client can safely ask for twice."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ppl_bandits.agent import by_id, decision_log, together
from ppl_bandits.agent.access import experiment_of, ledger_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.decision_log import Decision
from ppl_bandits.agent.stored.arms import StoredArms
from ppl_bandits.agent.together import Report, Request
from ppl_bandits.data.arms import Label
from ppl_bandits.errors import ConflictError, InputError, InputTypeError
from ppl_bandits.storage import lookups
from ppl_bandits.storage.events import EXPIRY, Entry


class Answer(NamedTuple):
    decision: Decision
    is_new: bool


class Receipt(NamedTuple):
    outcome: Literal["learnt", "repeated", "late"]
    arm: Label


def decide(agent: Agent, requests: Sequence[Request]) -> list[Answer | Exception]:
    """Each one's answer or its error. A request that was made before gets the same decision."""
    pairs = list(zip(requests, together.decide(agent, requests), strict=True))
    # A retry may fail for more than its id, as when one of its candidates has been removed.
    failed = {x.id for x, made in pairs if x.id is not None and not isinstance(made, list)}
    earlier, answers = lookups.decisions(ledger_of(agent).store, failed), list[Answer | Exception]()
    for request, made in pairs:
        if isinstance(made, list):
            answers.append(Answer(decision_log.decision_of(made), True))
        elif request.id not in earlier:
            assert made is not None
            answers.append(made)
        elif _is_retry(agent, request, entries := earlier[request.id]):
            answers.append(Answer(decision_log.decision_of(entries), False))
        else:
            answers.append(ConflictError(f"The id {request.id!r} is in use for another request."))
    return answers


def _is_retry(agent: Agent, request: Request, made: list[Entry]) -> bool:
    setup, stored = experiment_of(agent).setup, made[0].request
    context, arm_context, among, k, _ = request
    if among is None and arm_context is not None:
        # It was stored with the arms of its time as its candidates.
        among = by_id.request_in(stored)[2]
    try:
        text = by_id.request_text(setup.arms, context, arm_context, among)
    except (InputError, InputTypeError):
        return False
    # The order of keys does not count, and a NaN is to equal itself.
    ours, theirs = (json.loads(x or "null", parse_constant=str) for x in (text, stored))
    if ours != theirs or (k is None) != (made[0].position is None):
        return False
    if k is None or k <= len(made) or setup.require is not None:
        return len(made) <= (k or 1)
    # `k` is not stored, and a slate is shorter than that only if it has every candidate.
    return len(made) == (len(among) if among else _arms_before(agent, made[0]))


def _arms_before(agent: Agent, entry: Entry) -> int:
    store = ledger_of(agent).store
    number = lookups.number_of(store, entry.id)
    then = StoredArms.of([event for event in store.arm_events() if event[0] < number])
    return len(then.added.keys() - then.removed)


def report(agent: Agent, reports: Sequence[Report]) -> list[Receipt | Exception]:
    """What has become of each, or its error."""
    receipts: list[Receipt | Exception] = []
    for own, settled in zip(reports, together.report(agent, reports), strict=True):
        if isinstance(settled, Exception):
            receipts.append(settled)
        elif settled is None:
            receipts.append(_settled_before(agent, own))
        else:
            # One that outlives an arm which has been forgotten is too late as well.
            counts = settled.status != "expired" and experiment_of(agent).has_arm_of(settled)
            receipts.append(Receipt("learnt" if counts else "late", settled.arm))
    return receipts


def _settled_before(agent: Agent, report: Report) -> Receipt:
    store = ledger_of(agent).store
    entry = by_id.entry_for(store.made(report.id), report.arm)
    settlement = lookups.settlement(store, entry.key)
    return Receipt("late" if settlement and settlement.kind == EXPIRY else "repeated", entry.arm)
