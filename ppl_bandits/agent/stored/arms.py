"""The arms of a stored agent, from its events and the arms that it is opened with."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.agent import arm_constants
from ppl_bandits.agent.setup import Setup, has_gamma_by_arm
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.errors import InputError
from ppl_bandits.storage.events import ARM, Event, Lesson


class StoredArms(NamedTuple):
    """As of the event `last`. `listed` ones came from the argument `arms`, and not `add_arm`.

    `added` has the number and the constants of the event that made each arm, and `forgotten` the
    number of the last event that forgot one of each label.
    """

    added: dict[Label, tuple[int, dict[str, Any]]]
    removed: set[Label]
    listed: set[Label]
    forgotten: dict[Label, int]
    last: int

    @classmethod
    def of(cls, events: Sequence[tuple[int, Event]]) -> "StoredArms":
        found = cls({}, set(), set(), {}, events[-1][0] if events else 0)
        for number, (_, body, _) in events:
            label = body["label"]
            if body.get("forget"):
                found.added.pop(label, None)
                found.listed.discard(label)
                found.forgotten[label] = number
            elif body["params"] is None:
                found.removed.add(label)
            else:
                found.added.setdefault(label, (number, body["params"]))
                found.removed.discard(label)
            if body["is_listed"]:
                found.listed.add(label)
        return found

    def new_among(self, given: Setup, name: str) -> list[Label]:
        """The labels that the stored agent of this name has never had."""
        new = [x for x in given.arms.labels if x not in self.added and x not in self.forgotten]
        expected = self.listed - self.removed
        if lacking := [x for x in self.added if x in expected and x not in given.arms]:
            subject = f"The stored agent {name!r} has the arms {lacking!r:.200}, which `arms` lacks"
            if new:
                raise InputError(
                    f"{subject}, and not {new!r:.200}. For another experiment, give another name. "
                    "To change this one's arms, use add_arm and remove_arm."
                )
            warnings.warn(f"{subject}. They are served until remove_arm is called.", stacklevel=4)
        return new

    def setup_of(self, given: Setup, then: "StoredArms", new: Sequence[Label] = ()) -> Setup:
        """With the arms that there were `then`, in their order, and after those some `new` ones."""
        labels = [*then.added, *new]
        arms = Arms(labels, [index for index, label in enumerate(labels) if label in then.removed])
        others = {
            label: self._constants(given, label, *event)
            for label, event in then.added.items()
            if not self._is_given(given, label, event[0])
        }
        places = {label: len(given.arms) + place for place, label in enumerate(others)}
        order = [places[x] if x in places else given.arms.index(x) for x in labels]
        return arm_constants.with_arms(given, arms, order, others)

    def revised(self, given: Setup, made_until: int, lesson: Lesson) -> Lesson | None:
        """A change of arms, for an agent that began with all those up to the event `made_until`."""
        if lesson.number <= made_until:
            return None
        if (params := lesson.body["params"]) is None:
            return lesson
        params = self._constants(given, lesson.body["label"], lesson.number, params)
        return lesson._replace(body=lesson.body | {"params": params})

    def _is_given(self, given: Setup, label: Label, number: int) -> bool:
        """Constants that are given win, but not over those of a label that has come back."""
        return label in given.arms and number < self.forgotten.get(label, np.inf)

    def _constants(self, given: Setup, label: Label, number: int, params: Any) -> dict[str, Any]:
        """Those of the arm that the event of this number adds."""
        if self._is_given(given, label, number):
            return listing(given, label).body["params"]
        params = arm_constants.used(given, params)
        if label in given.arms:
            return listing(given, label).body["params"] | params
        # Nobody can be asked for a new model's constants of an arm that is gone.
        if number < self.forgotten.get(label, 0):
            return listing(given, given.arms.labels[0]).body["params"] | params
        return params


def listing(setup: Setup, label: Label) -> Event:
    index = setup.arms.index(label)
    params = {name: x[index] for name, x in setup.arm_params.items() if name not in setup.defaults}
    params |= {"gamma": setup.gamma[index]} if has_gamma_by_arm(setup.sampler) else {}
    return Event(ARM, {"label": label, "params": params, "is_listed": True})
