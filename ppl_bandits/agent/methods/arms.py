"""Listing, adding and removing arms."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits.agent import arm_changes, arm_constants, maturing, vacating
from ppl_bandits.agent.arm_constants import Constants
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import AgentState
from ppl_bandits.data.arms import Arms, Label, as_list
from ppl_bandits.errors import InputTypeError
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
        self._add({Arms([label]).labels[0]: params})

    def add_arms(self, labels: Iterable[Label], /, **params: Any) -> None:
        """Add many arms, in about the time that one takes. If any is bad, none is added.

        Parameters
        ----------
        labels
            Each as for `add_arm`, and none twice.
        **params
            Each of `arm_params`, with an entry for each of these arms, or one number for all.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.Bernoulli(), ["a"], sampler="exact")
        >>> agent.add_arms(["b", "c"], alpha=[1, 2], beta=9)
        >>> agent.arms
        ['a', 'b', 'c']
        """
        if isinstance(labels, set):
            raise InputTypeError("labels must be a list, since a set has no order.")
        self._add(arm_constants.of_batch(as_list(labels), params))

    def _add(self, constants: Constants) -> None:
        refuse_if_forked()

        def change(now: Experiment) -> Experiment:
            return arm_changes.add(now, constants, self._ledger.count)

        def events_in(now: Experiment) -> list[Event]:
            change(now)
            return [_event(label, params) for label, params in constants.items()]

        self._change(partial(maturing.on_both, change=change), events_in)

    def remove_arm(self, label: Label, *, forget: bool = False) -> None:
        """Stop serving an arm. Its rows are kept, and late rewards for it are still learnt.

        Parameters
        ----------
        label
            That of any arm but the last one left.
        forget
            Drop its rows instead, and free its place. A joint model loses what they taught it, and
            the label may be given to a new arm. This can be done later, to an arm that is removed.
        """
        refuse_if_forked()

        def change(now: Experiment) -> Experiment:
            if forget:
                return vacating.forget(now, label)
            return maturing.on_both(now, partial(arm_changes.remove, label=label))

        def events_in(now: Experiment) -> list[Event]:
            arms = now.setup.arms
            own = arms.labels[arm_changes.check_removal(arms, label, forget)]
            return [_event(own, None, forget=True) if forget else _event(own, None)]

        self._change(change, events_in)

    def _change(
        self,
        change: Callable[[Experiment], Experiment],
        events_in: Callable[[Experiment], list[Event]],
    ) -> None:
        """A stored agent records the events, and learns the change from those."""
        if not self._ledger.is_stored:
            return self._teach(change)
        self._sync()
        self._record(events_in)
        self._learn()
        self._keep_checkpoint()


def _event(label: Label, params: Any, **more: Any) -> Event:
    return Event(ARM, {"label": label, "params": params, "is_listed": False, **more})
