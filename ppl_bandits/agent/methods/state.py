"""An agent's one value of state, its ledger, and the locks under which they are changed."""

import copy
import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax

from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits._utils._numerics import on_host
from ppl_bandits._utils._precision import TooCoarse, as_a_whole, can_widen, is_float64
from ppl_bandits.agent import lessons, maturing, precision
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.stored.checkpointing import Checkpoints
from ppl_bandits.bandit import Bandit
from ppl_bandits.forgetting import watching
from ppl_bandits.smc.deferral import is_deciding
from ppl_bandits.storage.events import Event
from ppl_bandits.storage.ledger import Contents, Ledger

type View = Callable[[Experiment], Experiment]


class AgentState:
    """What all of an agent's methods share."""

    def _begin(self, now: Experiment, ledger: Ledger, checkpoints: Checkpoints | None) -> None:
        # Decisions take turns under the first lock, and changes under the second. A change takes
        # the first too, but only to put its finished result in place.
        self._now, self._acting, self._learning = now, threading.RLock(), threading.RLock()
        self._ledger, self._checkpoints = ledger, checkpoints

    def __setstate__(self, state: tuple[Experiment, Contents]) -> None:
        now, contents = state
        self._begin(now, Ledger(now.setup.terms, contents), None)

    def __getstate__(self) -> tuple[Experiment, Contents]:
        """What `copy` takes: nothing that a later call changes in place, and no storage."""
        now, contents = self._frozen()
        bandit, matured = (x and _detached(x) for x in (now.bandit, now.matured))
        return now._replace(bandit=bandit, matured=matured), contents  # type: ignore[arg-type]

    def _commit(self, before: Experiment, after: Experiment) -> None:
        with self._acting:
            if (latest := self._now) is before:
                self._now = after
            elif latest.setup.is_float64 == before.setup.is_float64 == after.setup.is_float64:
                self._now = after.merged(before, latest)
            else:
                # One of the two has changed to float64, and there is no way back.
                self._now = precision.widened(after)
        if after.n_changes != before.n_changes and not after.is_quiet:
            watching.warn(after.changes[before.n_changes - after.n_changes :])

    def _teach(self, change: Callable[[Experiment], Experiment]) -> None:
        """Make a change that no ledger records."""
        with self._learning:
            if self._now.learnt < self._ledger.events:
                self._learn(refreshes=False)
            now = self._now
            self._commit(now, precision.attempt(lambda x: maturing.refreshed(change(x)), now))

    def _record(self, events_in: Callable[[Experiment], Sequence[Event]]) -> list[bool]:
        """Append the events that suit the agent as it is, and say of each whether it counts."""
        while True:
            seen = self._now.learnt
            if not (events := precision.attempt(events_in, self._now)):
                return []
            if (counted := self._ledger.append(events, seen)) is not None:
                return counted
            self._sync()

    def _store(self, event_in: Callable[[Experiment], Event | None]) -> None:
        """Make a change to a stored agent. `event_in` refuses what could not be learnt."""
        self._record(lambda now: [event] if (event := event_in(now)) else [])
        self._learn()
        self._keep_checkpoint()

    def _learn(self, clock: float | None = None, refreshes: bool = True) -> None:
        """Learn what the ledger has taken in, and catch up with the time.

        Unless it `refreshes` the bandit that serves, it changes no later decision.
        """
        with self._learning:
            while True:
                before = self._now
                now = lessons.next_learnt(before, self._ledger)
                is_last = now.learnt >= self._ledger.events or now is before
                if is_last and refreshes:
                    now = precision.attempt(maturing.refreshed, now, clock)
                if now is not before:
                    self._commit(before, now)
                    self._ledger.trim(now.n_matured)
                if is_last:
                    return

    def _learn_unless_busy(self, clock: float | None = None, refreshes: bool = True) -> None:
        """What is left is learnt by the next call."""
        if self._learning.acquire(blocking=False):
            try:
                self._learn(clock, refreshes)
            finally:
                self._learning.release()

    def _sync(self) -> None:
        while self._ledger.fetch():
            self._learn(refreshes=False)
        self._learn(refreshes=self._ledger.is_stored)

    def _know_arms(self, labels: Sequence[Any]) -> None:
        """Catch up if another process may have added some, or if that was last done long ago."""
        arms = self._now.setup.arms
        known = [arms.index(x) for x in labels if isinstance(x, str | int) and x in arms]
        if len(known) < len(labels) or arms.removed.intersection(known):
            self._sync()
        elif self._ledger.may_be_behind:
            learn = self._learn_unless_busy if is_deciding() else self._learn
            while self._ledger.fetch():
                learn(refreshes=False)

    def _keep_checkpoint(self) -> None:
        if self._checkpoints is not None and self._checkpoints.claim(self._now):
            self._checkpoints.write(*self._frozen())

    def _frozen(self) -> tuple[Experiment, Contents]:
        """A snapshot, with the decisions that the ledger then had in memory."""
        refuse_if_forked()
        with self._learning:
            self._learn(refreshes=False)
            with self._acting:
                now = self._now.with_own_streams()
            now = now._replace(young=now.young and now.young.copy())
            return now, self._ledger.contents(now.learnt)

    def _read[T](
        self,
        read: Callable[[Experiment], tuple[Experiment, T]],
        view: View = maturing.for_summaries,
    ) -> tuple[Experiment, T]:
        """What a `read_only` method needs. Shapes that it settles are kept, as they are costly."""
        refuse_if_forked()
        if self._now.learnt < self._ledger.events:
            self._learn_unless_busy(refreshes=False)
        before = self._now
        if before.setup.is_float64 != is_float64():
            raise TooCoarse  # Another thread has changed it since this call began.
        now, found = read(before)
        if now is not before:
            with self._acting:
                self._now = now if self._now is before else self._now
        return view(now), found


def _detached(bandit: Bandit) -> Bandit:
    """With rows of its own. JAX would round its float64 arrays on copying or unpickling them."""

    def kept(leaf: Any) -> Any:
        return on_host(leaf) if isinstance(leaf, jax.Array) and leaf.dtype.itemsize > 4 else leaf

    posteriors, chooser = jax.tree.map(kept, (bandit.posteriors, bandit.chooser))
    return Bandit(bandit.evaluator, bandit.history.copy(), posteriors, chooser)


def read_only[F: Callable[..., Any]](function: F) -> F:
    """Runs a function that leaves an agent, its first argument, as it is, in the agent's precision.

    If it asks for float64, it is run again on a copy that has that.
    """
    name = next(iter(inspect.signature(function).parameters))

    @wraps(function)
    def in_precision(*args: Any, **options: Any) -> Any:
        if not args and name in options:
            args = (options.pop(name),)
        if not (args and isinstance(agent := args[0], AgentState)):
            return function(*args, **options)
        first = agent._now

        def work(subject: Any) -> Any:
            own = agent if subject is first else subject
            return as_a_whole(can_widen(), partial(function, own, *args[1:], **options))

        return precision.attempt(work, first, widen=lambda _: _stand_in(agent))

    return in_precision  # type: ignore[return-value]


def _stand_in(agent: AgentState) -> AgentState:
    """A copy in float64, whose read-only methods use the agent's own random numbers."""
    found = copy.copy(agent)
    now = precision.widened(found._now)
    found._now = now._replace(streams=now.streams._replace(read_only=agent._now.streams.read_only))
    return found
