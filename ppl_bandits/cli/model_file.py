"""Loads a model file: Python source that defines `model` and its settings."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from ppl_bandits.envs.from_model import FromModel
from ppl_bandits.envs.protocol import Environment, Round
from ppl_bandits.errors import InputError
from ppl_bandits.simulation import worlds

_OF_MODEL = ("arm_params", "example", "categories")
_SETTINGS = (*_OF_MODEL, "forget", "require", "timeout", "default_reward")


class ModelFile(NamedTuple):
    """`settings` are the keyword arguments for `Agent` that the file gives."""

    model: Callable[..., Any]
    arms: Any
    settings: dict[str, Any]
    env: Environment


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Report an error in the user's code by its line."""
    try:
        # What the file prints must not end up in a command's JSON.
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The names that the file defines, and those among them that are settings for `Agent`."""
    # As when Python runs a script, the file may import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    with _blaming(path):
        names = runpy.run_path(str(path))
    if "model" not in names:
        raise InputError(f"{path} defines no `model`: a NumPyro function or a family.")
    return names, {key: names[key] for key in _SETTINGS if key in names}


def load(path: Path) -> ModelFile:
    names, settings = read(path)
    arms = names.get("arms")

    if "scenario" not in names:
        if arms is None:
            raise InputError(f"{path} needs `arms`, or a `scenario()` that returns an environment.")
        try:
            of_model = {k: x for k, x in settings.items() if k in _OF_MODEL}
            env: Environment = FromModel(names["model"], arms, **of_model)
        except ValueError as error:
            raise InputError(
                f"{path} has no `scenario()`, and rewards cannot be drawn from its prior. {error}"
            ) from error
        return ModelFile(names["model"], arms, settings, env)

    env = scenario(path, names)
    arms = len(first_round(path, env).means) if arms is None else arms
    return ModelFile(names["model"], arms, settings, env)


def scenario(path: Path, names: dict[str, Any]) -> Environment:
    with _blaming(path):
        env = names["scenario"]()
    if not isinstance(env, Environment):
        raise InputError(f"scenario() in {path} must return an environment, not {env!r}.")
    return env


def first_round(path: Path, env: Environment) -> Round:
    with _blaming(path):
        return worlds.trial_round(worlds.as_argument(env))[0]
