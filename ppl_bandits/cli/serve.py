"""`ppl-bandits serve`. Only its workers import JAX."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ppl_bandits.errors import InputError

if TYPE_CHECKING:
    from fastapi import FastAPI

    from ppl_bandits.agent.agent import Agent

_DEFAULT_ARMS = ["A", "B"]
_EXTRA = "fastapi", "fastapi_offline", "jinja2", "prometheus_client", "uvicorn"
_SERVED = "PPL_BANDITS_SERVED"


class Served(NamedTuple):
    """The command's arguments that describe the agent."""

    model: str
    storage: str
    name: str
    arms: str | None
    timeout: float | None
    default_reward: float | None
    sampler: str | None

    def open(self) -> "Agent":
        from ppl_bandits.cli import model_file, model_option
        from ppl_bandits.families.base import Family
        from ppl_bandits.service.starting import listed_arms, started

        names, settings = model_option.definitions(self.model, "MODEL")
        settings |= {key: names[key] for key in ("floor", "policy") if key in names}
        settings["sampler"] = "exact" if isinstance(names["model"], Family) else "sgld"
        given = {key: getattr(self, key) for key in ("timeout", "default_reward", "sampler")}
        settings |= {key: x for key, x in given.items() if x is not None}
        if self.default_reward is not None and self.default_reward.is_integer():
            settings["default_reward"] = int(self.default_reward)

        def sample() -> Any:
            path = Path(self.model)
            return model_file.first_round(path, model_file.scenario(path, names))

        arms, has_scenario = self._labels() or names.get("arms"), "scenario" in names
        if arms is None and has_scenario:
            arms = len(sample().means)
        if arms is None:
            arms = listed_arms(self.storage, self.name) or _DEFAULT_ARMS
        place = {"storage": self.storage, "name": self.name}
        return started(names["model"], arms, settings, place, sample if has_scenario else None)

    def _labels(self) -> list[str] | None:
        if self.arms is None:
            return None
        if not all(labels := [label.strip() for label in self.arms.split(",")]) or len(labels) < 2:
            raise InputError(f"--arms takes two or more labels, as in red,blue, not {self.arms!r}.")
        return labels


def run(served: Served, host: str, port: int, workers: int) -> None:
    if lacking := [name for name in _EXTRA if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"serve needs {lacking[0]}. Install the extra `serve` of ppl-bandits."
        )
    from ppl_bandits.server import running

    # A worker is a new process, which takes its arguments from the environment.
    os.environ[_SERVED] = json.dumps(served)
    running.run(f"{__name__}:app", host, port, workers)


def app() -> "FastAPI":
    from ppl_bandits.server import running

    return running.worker(Served(*json.loads(os.environ[_SERVED])).open)
