"""An agent's one value of state, and the locks under which it is read and replaced."""

import threading
from collections.abc import Callable, Iterable

from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits.agent.decision_log import DecisionLog, Entry
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.forgetting import watching


class AgentState:
    """What all of an agent's methods share."""

    def __setstate__(self, now: Experiment) -> None:
        # Decisions take turns under the first lock, and changes under the second. A change takes
        # the first too, but only to put its finished result in place.
        self._now, self._acting, self._learning = now, threading.RLock(), threading.RLock()

    def __getstate__(self) -> Experiment:
        """What `copy` takes: nothing that a later call changes in place."""
        now, *entries = self._frozen()
        now = now._replace(decisions=DecisionLog(now.decisions.terms, *entries))
        if now.bandit is None:
            return now
        return now.with_bandit(now.bandit._replace(history=now.bandit.history.copy()))

    def _commit(self, before: Experiment, after: Experiment, settled: Iterable[Entry] = ()) -> None:
        with self._acting:
            self._now = after if self._now is before else after.merged(before, self._now)
            if settled:
                after.decisions.settle(settled)
        if after.n_changes != before.n_changes:
            watching.warn(after.changes[before.n_changes - after.n_changes :])

    def _frozen(self) -> tuple[Experiment, list[Entry], list[Entry]]:
        """A snapshot, with its waiting and its settled decisions."""
        refuse_if_forked()
        with self._acting:
            now = self._now
            return now.with_own_streams(), now.decisions.waiting, now.decisions.settled

    def _read[T](self, read: Callable[[Experiment], tuple[Experiment, T]]) -> tuple[Experiment, T]:
        """What a read-only method needs. Shapes that it settles are kept, as they are costly."""
        refuse_if_forked()
        before = self._now
        now, found = read(before)
        if now is not before:
            with self._acting:
                self._now = now if self._now is before else self._now
        return now.up_to_date(), found
