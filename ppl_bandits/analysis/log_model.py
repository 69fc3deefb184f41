"""From a model and a log's labels to the arguments of an agent."""

from numbers import Integral
from typing import Any, NamedTuple

from ppl_bandits.agent.agent import Agent
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.data.spelling import spelt_as
from ppl_bandits.errors import InputError
from ppl_bandits.families.base import Family


class LogModel(NamedTuple):
    """`arms` are those that a model file lists or counts, if it does."""

    model: Any
    settings: dict[str, Any]
    arms: Any

    def agent(
        self, labels: list[Label], levels: dict[str, list[str]], sampler: str | None, **options: Any
    ) -> Agent:
        """`levels` are those of the log's text columns, for which the model's own come first."""
        sampler = sampler or ("exact" if isinstance(self.model, Family) else "sgld")
        # A column with no text at all still needs room for one level.
        categories: dict[str, Any] = {name: found or 1 for name, found in levels.items()}
        categories |= self.settings.get("categories") or {}
        settings: dict[str, Any] = self.settings | {"categories": categories, "sampler": sampler}
        settings |= options
        return Agent(self.model, labels, **settings)

    def labels(self, in_log: list[str]) -> list[Label]:
        """The file's arms, if it has constants for them or lists all of the log's."""
        constants = self.model.constants.values() if isinstance(self.model, Family) else ()
        by_arm = bool(self.settings.get("arm_params")) or any(x.ndim for x in constants)
        if self.arms is None and by_arm:
            raise InputError("Constants for each arm need a model file that lists its `arms`.")
        if self.arms is None or (isinstance(self.arms, Integral) and not by_arm):
            return [*sorted(in_log)]
        listed = Arms(self.arms)
        texts = list(map(str, listed.labels))
        unknown = sorted(set(map(spelt_as(texts), in_log)) - set(texts))
        if unknown and by_arm:
            raise InputError(
                f"The log has the arm {unknown[0]!r}, but the model has constants only for "
                f"{listed.named()}."
            )
        return [*sorted(in_log)] if unknown else list(listed.labels)
