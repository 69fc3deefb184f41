"""Decisions that have an id, and wait for their reward."""

import warnings
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits.agent import by_id
from ppl_bandits.agent.decision_log import Decision, DecisionLog, Entry
from ppl_bandits.agent.methods.deciding import DecidingMethods
from ppl_bandits.data.arms import Label
from ppl_bandits.errors import InputError

if TYPE_CHECKING:
    import pandas

type Time = float | datetime | None


class ByIdMethods(DecidingMethods):
    def decide(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        id: str | int | None = None,
        now: Time = None,
    ) -> Decision:
        """Choose an arm as `select` does, and remember the decision until its reward is reported.

        Parameters
        ----------
        context, arm_context, among
            As for `select`.
        id
            Text or an integer that no waiting or logged decision has. By default it is random.
        now
            The time, as a `datetime` or in seconds. By default it is `time.time()`.

        Returns
        -------
        Decision
            Its `id`, its `arm`, and the `probability` that this arm had.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.Bernoulli(), 2, timeout=600, default_reward=0)
        >>> first, second = agent.decide(now=0), agent.decide(now=5)
        >>> agent.report(second.id, 1, now=30)
        True
        >>> agent.expire(now=700)
        1
        >>> agent.log()["reward"].tolist()
        [0, 1]
        """
        id = by_id.new_id() if id is None else by_id.checked_id(id)
        with self._acting:
            time, log, arms = by_id.seconds(now), self._now.decisions, self._now.setup.arms
            if log.find(id):
                raise InputError(f"There is already a decision with the id {id!r:.200}.")
            among = None if among is None else arms.at(arms.candidates(among))
            offer = {"arm_context": arm_context, "among": among}
            arm, chance = self.select(context, **offer, return_probability=True)
            request = by_id.request_text(self._now, context, arm_context, among)
            entry = Entry(id, log.count, time, arm, float(chance), request)
            if not log.count:
                by_id.check_default(self._now, entry)
            log.open(entry)
            is_crowded = bool(log.crowded_out())
        if is_crowded and self._expire(DecisionLog.crowded_out):
            warnings.warn(
                "Too many decisions are waiting for a reward, so the oldest expire early. "
                "Call expire() now and then, or raise max_waiting.",
                stacklevel=2,
            )
        return Decision(id, arm, entry.probability)

    def report(self, id: str | int, reward: Any, *, now: Time = None) -> bool:
        """Learn the outcome of a decision from `decide`. No decision is ever counted twice.

        Parameters
        ----------
        id
            The decision's.
        reward
            As for `update`. If it is bad, the decision goes on waiting.
        now
            As for `decide`.

        Returns
        -------
        bool
            Whether the reward was learnt. It is not if the decision was already settled, nor if it
            comes after the timeout. The decision then expires, as under `expire`.

        Raises
        ------
        ValueError
            If no waiting or logged decision has this id.
        """
        refuse_if_forked()
        id, time = by_id.checked_id(id), by_id.seconds(now)
        with self._learning:
            with self._acting:
                before, entry = self._now, self._now.decisions.find(id)
            if entry is None:
                raise InputError(
                    f"No decision has the id {id!r:.200}. It may have been made after the last "
                    "save before a restart, or have left the log."
                )
            if entry.status != "waiting":
                return False
            if is_late := before.decisions.is_late(entry, time):
                self._commit(before, *by_id.expired(before, [entry]))
            else:
                self._commit(before, *by_id.reported(before, entry, reward))
        return not is_late

    def expire(self, now: Time = None) -> int:
        """Settle the decisions that have waited longer than `timeout`, with `default_reward`.

        Parameters
        ----------
        now
            As for `decide`.

        Returns
        -------
        int
            How many expired. With no timeout, none does.
        """
        refuse_if_forked()
        return self._expire(partial(DecisionLog.overdue, time=by_id.seconds(now)))

    def _expire(self, chosen: Callable[[DecisionLog], list[Entry]]) -> int:
        with self._learning:
            with self._acting:
                before, entries = self._now, chosen(self._now.decisions)
            self._commit(before, *by_id.expired(before, entries))
        return len(entries)

    def log(self) -> "pandas.DataFrame":
        """The settled decisions from `decide`, in the order in which they were made.

        `pb.evaluate` and `pb.replay` read it as it is.

        Returns
        -------
        pandas.DataFrame
            The columns are `id`, `time` (in seconds), `arm`, `probability`, `reward`, `status`
            ("reported" or "expired"), and the context's own, or `context_0`, `context_1` and so on
            for a vector. A reward that is a dict has a column `reward.KEY` for each key. `among`
            and `arm_context` follow if any decision had them.
        """
        with self._acting:
            columns, entries = self._now.columns, self._now.decisions.settled
        return by_id.table(entries, columns)
