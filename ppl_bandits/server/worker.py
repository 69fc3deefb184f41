"""One process's agent, with the threads that use it and the counts of what they do."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from ppl_bandits.agent.access import ledger_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.decision_log import Decision
from ppl_bandits.agent.together import Report, Request
from ppl_bandits.errors import StorageError, UnknownError
from ppl_bandits.server.batching import Batcher
from ppl_bandits.server.bodies import Asked, Reported
from ppl_bandits.server.metrics import Metrics
from ppl_bandits.service import calls, status
from ppl_bandits.service.calls import Receipt
from ppl_bandits.service.status import Status
from ppl_bandits.service.upkeep import Upkeep

_PATIENCE, _KEPT_FOR_COST = 3, 5


class Worker:
    def __init__(self, agent: Agent, metrics: Metrics) -> None:
        self._agent, self._metrics = agent, metrics
        self.upkeep = Upkeep(agent, metrics.caught_up.set)
        self.decisions = Batcher(self._decide)
        self.rewards = Batcher(self._report)
        self.statuses = Batcher(self._look)
        # A first look compiles what later ones need, so its time says nothing of theirs.
        self._status = status.of(agent)._replace(seconds=0)
        self._renewal: asyncio.Task[Status] | None = None

    def _decide(self, requests: list[Asked]) -> list[Decision | Exception]:
        asked = [Request(x.context, x.arm_context, x.among, x.k, x.id) for x in requests]
        answers = calls.decide(self._agent, asked)
        made = [x.decision for x in answers if isinstance(x, calls.Answer) and x.is_new]
        self._metrics.note_decisions(arm for x in made for arm in x.arms)
        return [x if isinstance(x, Exception) else x.decision for x in answers]

    def _report(self, reports: list[Reported]) -> list[Receipt | Exception]:
        receipts = calls.report(self._agent, [Report(x.id, x.reward, x.arm) for x in reports])
        self.upkeep.wake()
        learnt = []
        for receipt in receipts:
            if isinstance(receipt, UnknownError):
                self._metrics.ignored["unknown"].inc()
            elif isinstance(receipt, Receipt) and receipt.outcome == "learnt":
                learnt.append(receipt.arm)
            elif isinstance(receipt, Receipt):
                self._metrics.ignored[receipt.outcome].inc()
        self._metrics.note_rewards(learnt)
        return receipts

    def _look(self, requests: list[Any]) -> list[Status]:
        self._status = status.renewed(self._agent, self._status)
        return [self._status] * len(requests)

    async def status_for_page(self) -> Status:
        """If a new one takes over a few seconds, the last is shown, and is seldom renewed."""
        last = self._status
        is_due = last.seconds < _PATIENCE or time.time() - last.time > _KEPT_FOR_COST * last.seconds
        if not is_due and self.upkeep.failure is None:
            return last
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self.statuses.submit(None))
        done, _ = await asyncio.wait([self._renewal], timeout=_PATIENCE)
        return done.pop().result() if done else last

    def waiting(self) -> int:
        """The number of decisions that wait, as far as the database can be asked."""
        ledger = ledger_of(self._agent)
        if self.upkeep.failure is None:
            with suppress(StorageError):
                ledger.fetch()
        return ledger.n_waiting
