"""Listing, adding and removing arms."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits.agent import arm_changes, maturing
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import AgentState
from ppl_bandits.data.arms import Label
from ppl_bandits.storage.events import ARM, Event


class ArmMethods(AgentState):
    @property
    def arms(self) -> list[Label]:
        """The labels of the arms that can be chosen, in the order that `draw` uses."""
        arms = self._now.setup.arms
        return arms.at(arms.present)

    def add_arm(self, label: Label, /, **params: Any) -> None:
        """Add an arm, or bring back one that was removed with all that it had learnt.

        Parameters
        ----------
        label
            A string or an integer.
        **params
            The new arm's entry of each of `arm_params`.
        """
        self._change(label, params, partial(arm_changes.add, label=label, params=params))

    def remove_arm(self, label: Label) -> None:
        """Stop serving an arm. Its rows are kept, and late rewards for it are still learnt.

        Parameters
        ----------
        label
            That of any arm but the last one left.
        """
        self._change(label, None, partial(arm_changes.remove, label=label))

    def _change(
        self, label: Label, params: Any, change: Callable[[Experiment], Experiment]
    ) -> None:
        refuse_if_forked()
        if not self._ledger.is_stored:
            return self._teach(partial(maturing.on_both, change=change))

        def event_in(now: Experiment) -> Event:
            arms = change(now).setup.arms
            own = arms.labels[arms.index(label)]
            return Event(ARM, {"label": own, "params": params, "is_listed": False})

        self._sync()
        self._store(event_in)
