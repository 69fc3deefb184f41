"""From `--model` and a log's labels to the arguments of an agent."""

import ast
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ppl_bandits import families, models
from ppl_bandits.agent.agent import Agent
from ppl_bandits.cli import model_file
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.errors import InputError
from ppl_bandits.families.base import Family

_FAMILIES = {name.lower(): getattr(families, name) for name in families.__all__}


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
        categories = {k: x or 1 for k, x in levels.items()} | dict(
            self.settings.get("categories") or {}
        )
        settings: dict[str, Any] = (
            self.settings | {"categories": categories, "sampler": sampler} | options
        )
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
        unknown = sorted(set(in_log) - set(map(str, listed.labels)))
        if unknown and by_arm:
            raise InputError(
                f"The log has the arm {unknown[0]!r}, but the model has constants only for "
                f"{listed.named()}."
            )
        return [*sorted(in_log)] if unknown else list(listed.labels)


def read(choice: str) -> LogModel:
    name, bracket, options = choice.partition("(")
    if family := _FAMILIES.get(name.strip().lower().replace("-", "").replace("_", "")):
        return LogModel(family(**_keywords(bracket + options)), {}, None)
    if choice.strip().lower().replace("_", "-") == "pooled-bernoulli":
        return LogModel(models.pooled_bernoulli, {}, None)
    if not Path(choice).is_file():
        raise InputError(
            f"--model {choice!r} is neither a file nor a family. The families are "
            "bernoulli, pooled-bernoulli, poisson, gaussian, normal-inverse-gamma and "
            "linear-gaussian."
        )
    names, settings = model_file.read(Path(choice))
    return LogModel(names["model"], settings, names.get("arms"))


def _keywords(text: str) -> dict[str, Any]:
    try:
        call: Any = ast.parse(f"family{text or '()'}", mode="eval").body
        if not call.args:
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        pass
    raise InputError(f"A family takes numbers by name, as in 'bernoulli(beta=50)', not {text}.")
