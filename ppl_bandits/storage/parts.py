"""Samplers and policies as a name and options. A name can only ever pick one of our own classes."""

from dataclasses import fields
from types import ModuleType
from typing import Any

import numpy as np
import numpyro.infer
from numpyro.infer.mcmc import MCMCKernel

from ppl_bandits import samplers
from ppl_bandits.errors import InputError, InputTypeError

type Record = dict[str, Any]


def built_in(package: ModuleType, name: str) -> Any:
    return getattr(package, name) if name in package.__all__ else None


def describe(part: Any, package: ModuleType, **overrides: Any) -> Record:
    """`options` is None for what cannot be rebuilt from JSON, and has to be passed in again."""
    name = type(part).__name__
    if built_in(package, name) is not type(part):
        return {"name": name, "options": None}
    if isinstance(part, samplers.Kernel):
        given = {
            "steps": part.steps,
            "warmup": part.warmup,
            "gamma": part.gamma,
            **dict(part.options),
        }
        if type(part) is samplers.Kernel:
            is_numpyros = built_in(numpyro.infer, part.kernel.__name__) is part.kernel
            given["kernel"] = part.kernel.__name__ if is_numpyros else part.kernel
    else:
        given = {field.name: getattr(part, field.name) for field in fields(part) if field.init}
    try:
        return {"name": name, "options": {k: _plain(v) for k, v in (given | overrides).items()}}
    except TypeError:
        return {"name": name, "options": None}


def are_same(current: Record, saved: Record, package: ModuleType) -> bool:
    """An option that a class has gained since `saved` was made counts as at its default."""
    if current["name"] != saved["name"] or None in (current["options"], saved["options"]):
        return current == saved
    return current == describe(rebuild(saved, package, "part"), package)


def _plain(value: Any) -> Any:
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputTypeError(f"{value!r} has no form in JSON.")


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def rebuild(record: Record, package: ModuleType, role: str) -> Any:
    name = record["name"]
    if record["options"] is None or not (kind := built_in(package, name)):
        raise InputError(
            f"The agent was saved with the {role} {name}, which a file cannot hold. "
            f"Pass it again, as in Agent.load(path, model, {role}=...)."
        )
    options = {key: _hashable(value) for key, value in record["options"].items()}
    if kind is samplers.Kernel:
        kernel = options["kernel"] = built_in(numpyro.infer, options["kernel"])
        if not (isinstance(kernel, type) and issubclass(kernel, MCMCKernel)):
            raise InputError(f"NumPyro has no kernel {record['options']['kernel']!r:.80}.")
    return kind(**options)
