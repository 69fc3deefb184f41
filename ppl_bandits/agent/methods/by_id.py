"""Decisions that have an id, and wait for their reward."""

import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits.agent import best_arm, by_id, decision_log, maturing, outcomes
from ppl_bandits.agent.decision_log import Decision
from ppl_bandits.agent.methods.deciding import DecidingMethods
from ppl_bandits.data.arms import Label, as_list
from ppl_bandits.errors import InputError, StorageError, UnknownError
from ppl_bandits.smc.deferral import deciding, is_deciding
from ppl_bandits.storage.events import DECISION, Entry, Event, Id

if TYPE_CHECKING:
    import pandas

type Time = float | datetime | None

# Other writers wait while so many expiries are committed.
_EXPIRED_AT_ONCE = 5000
_CROWDED = (
    "Too many decisions are waiting for a reward, so the oldest expire early. "
    "Call expire() now and then, or raise max_waiting."
)
_LOST = " It may have been made after the last save before a restart, or have left the log."


def _in_use(id: Id) -> InputError:
    return InputError(f"There is already a decision with the id {id!r:.200}.")


class ByIdMethods(DecidingMethods):
    def decide(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        id: str | int | None = None,
        now: Time = None,
        k: int | None = None,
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
        k
            The length of a slate, which is chosen as by `rank`, but with any floor. It is shorter
            if there are fewer candidates. Each of its arms waits for a reward of its own.

        Returns
        -------
        Decision
            Its `id`, its `arm`, and the `probability` that this arm had. A slate has `arms` and
            `probabilities`, by position.

        Raises
        ------
        ValueError
            If the id is in use, or if the model could not learn from this request later.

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
        return self._decide(context, arm_context, among, id, now, True, k)

    @deciding
    def _decide(
        self,
        context: Any,
        arm_context: Any,
        among: Any,
        id: Any,
        now: Time,
        wants_chance: bool,
        k: int | None = None,
    ) -> Decision:
        refuse_if_forked()
        ledger, time = self._ledger, by_id.seconds(now)
        id = by_id.new_id() if id is None else by_id.checked_id(id)
        among = None if among is None else as_list(among)
        if ledger.knows(id):
            raise _in_use(id)
        if ledger.is_stored:
            self._know_arms(among or [])
        # A decision is learnt by the next call, which is often its own report.
        if self._now.learnt < ledger.events or maturing.is_due(self._now, time):
            self._learn_unless_busy(time)
        while True:
            seen = self._now.learnt
            event, entries = self._chosen(id, time, context, arm_context, among, wants_chance, k)
            if (counted := ledger.append([event], seen)) is not None:
                break
            self._sync()
        if not counted[0]:
            raise _in_use(id)
        self._make_room()
        return decision_log.decision_of(entries)

    def _make_room(self) -> None:
        if crowded := self._ledger.crowded_out():
            # The decision is stored, so it must be returned. The next one will try again.
            with suppress(StorageError):
                if self._expire(crowded):
                    warnings.warn(_CROWDED, stacklevel=4)

    def _chosen(
        self,
        id: Id,
        time: float,
        context: Any,
        arm_context: Any,
        among: Any,
        wants_chance: bool,
        k: int | None,
    ) -> tuple[Event, list[Entry]]:
        """A decision that could be learnt later, which has yet to be recorded."""
        with self._acting:
            now = self._now
            arms, read = now.setup.arms, {"context": context, "arm_context": arm_context}
            among = None if among is None else arms.at(arms.candidates(among))
            # A stored agent keeps a request for later models, whatever this one takes.
            read = outcomes.taken(now, read) if self._ledger.is_stored else read
            choose = self.select if k is None else partial(self._slate, k, True)
            chosen = choose(**read, among=among, return_probability=wants_chance)
            before, now = now, self._now
        arm, chance = chosen if wants_chance else (chosen, math.nan)
        try:
            request = by_id.request_text(arms, context, arm_context, among)
            body = id, time, arm, np.asarray(chance, float).tolist(), request
            entries = Entry.made_by(Event(DECISION, body), 0)
            if "context" in now.setup.model.data_arguments:
                by_id.check_form(entries[0], self._ledger.latest)
            rows = outcomes.check_request(now, entries)
        except InputError:
            # A request that is refused must not settle the shapes of later ones.
            with self._acting:
                self._now = before if self._now is now else self._now
            raise
        return Event(DECISION, body, rows), entries

    def report(
        self, id: str | int, reward: Any, *, arm: Label | None = None, now: Time = None
    ) -> bool:
        """Learn the outcome of a decision from `decide`. No decision is ever counted twice.

        Parameters
        ----------
        id
            The decision's.
        reward
            As for `update`. If it is bad, the decision goes on waiting.
        arm
            Which arm of a slate has earned it. The others go on waiting.
        now
            As for `decide`.

        Returns
        -------
        bool
            Whether the reward was learnt. It is not if the decision was already settled, nor if it
            comes after the timeout. The decision then expires, as under `expire`. A reward for an
            arm that has been forgotten is logged, and not learnt.

        Raises
        ------
        ValueError
            If no waiting or logged decision has this id, or if it did not serve this `arm`.
        """
        refuse_if_forked()
        ledger, id, time = self._ledger, by_id.checked_id(id), by_id.seconds(now)
        if (entry := self._waiting_entry(id, arm)) is None:
            return False
        if ledger.is_late(entry, time):
            self._expire([entry], time)
            return False
        event = self._rewarded(entry, reward, time)
        (counts,) = self._record(lambda _: [event])
        self._learn()
        self._keep_checkpoint()
        return counts and self._now.has_arm_of(entry)

    def _rewarded(self, entry: Entry, reward: Any, time: float) -> Event:
        """A reward that could be learnt, which has yet to be recorded."""
        if not self._now.has_arm_of(entry):
            self._learn()
        reward = by_id.kept_reward(reward)
        return entry.rewarded(time, reward, outcomes.check_reward(self._now, entry, reward))

    def _waiting_entry(self, id: Id, arm: Label | None) -> Entry | None:
        """The one that a reward is for, or None if that has been settled."""
        ledger, arm = self._ledger, None if arm is None else by_id.checked_arm(arm)
        if entry := ledger.waiting_entry(id if arm is None else (id, arm)):
            return entry
        if not (made := ledger.made(id)):
            raise UnknownError(
                f"No decision has the id {id!r:.200}." + _LOST * (not ledger.is_stored)
            )
        key = by_id.entry_for(made, arm).key
        self._sync()
        return ledger.waiting_entry(key)

    def expire(self, now: Time = None) -> int:
        """Settle the decisions that have waited longer than `timeout`, with `default_reward`.

        Parameters
        ----------
        now
            As for `decide`.

        Returns
        -------
        int
            How many expired, with each arm of a slate counted as one. With no timeout, none does.
        """
        refuse_if_forked()
        time = by_id.seconds(now)
        if self._ledger.is_stored:
            self._sync()
        by_id.warn_if_postdated(self._ledger.oldest_waiting(), time, self._ledger.terms)
        return self._expire(self._ledger.overdue(time), time)

    def _expire(self, entries: list[Entry], time: float | None = None) -> int:
        count, before = 0, self._now.answers
        for part in batched(entries, _EXPIRED_AT_ONCE):
            events = [entry.expired() for entry in part]
            count += sum(self._record(lambda _, events=events: events))  # type: ignore[misc]
        (self._learn_unless_busy if is_deciding() else self._learn)(time)
        self._keep_checkpoint()
        now = self._now
        if now.answers.are_mostly_missing and not (before.are_mostly_missing or now.is_quiet):
            warnings.warn(best_arm.MOSTLY_MISSING, stacklevel=3)
        return count

    def sync(self) -> None:
        """Learn what other processes have stored.

        Every call that changes a stored agent does so too. A process that only selects or reads
        should call this now and then. With no `storage` there is nothing to learn.
        """
        refuse_if_forked()
        self._sync()
        self._keep_checkpoint()

    def log(self) -> "pandas.DataFrame":
        """The settled decisions from `decide`, in the order in which they were made.

        `pb.evaluate` and `pb.replay` read it as it is. That of a stored agent has every decision
        of every process.

        Returns
        -------
        pandas.DataFrame
            The columns are `id`, `time` (in seconds), `arm`, `probability`, `reward`, `matured`,
            `status` ("reported" or "expired"), and all of the context's own, or `context_0`,
            `context_1` and so on for a vector. A reward that is a dict has a column `reward.KEY`
            for each key. `among` and `arm_context` follow if any decision had them. Only the rows
            that have `matured` are a fair sample: the rest are rewards that came early. A slate
            has a row for each of its arms, and then the log has a column `position`.
        """
        refuse_if_forked()
        contents, terms = self._ledger.log(), self._ledger.terms
        entries = contents.settled if self._ledger.is_stored else contents.latest(terms.max_log)
        return decision_log.table(entries, terms.default_reward, contents.matured)

    def waiting(self) -> "pandas.DataFrame":
        """The decisions that have no reward yet, in the order in which they were made.

        Returns
        -------
        pandas.DataFrame
            With the columns of `log`. The `status` is "waiting", and the reward is NaN.
        """
        self.sync()
        return decision_log.table(
            self._ledger.contents().waiting, self._ledger.terms.default_reward, 0
        )
