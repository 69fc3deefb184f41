"""The public interface as data. After a release, run this there to write interface.json again."""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import typer

import ppl_bandits as pb
from ppl_bandits import cli

PATH = Path(__file__).with_suffix(".json")
# The API reference shows these too, though no `__all__` lists them.
EXTRAS = ("tuning.BanditSearchCV", "tuning.OptunaSampler")
RETURNED = ("agent.decision_log.Decision", "agent.best_arm.Verdict")
# It leaves these out, or says that they may change.
UNPROMISED = {"density", "reads_first", "signed"}


def find(name):
    if name in RETURNED:
        return pkgutil.resolve_name(f"ppl_bandits.{name}")
    found = pb
    for part in name.split("."):
        found = getattr(found, part)
    return found


def parameters(function):
    """Each as `name`, `name=default`, and so on, with the markers `/` and `*`."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in bare]


def _ours(thing):
    return getattr(thing, "__module__", "").startswith("ppl_bandits")


def _members(name, cls):
    own = {x for base in cls.__mro__ if _ours(base) for x in vars(base) if not x.startswith("_")}
    if dataclasses.is_dataclass(cls):
        own |= {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    for member in sorted(own - UNPROMISED):
        value = getattr(cls, member, None)
        yield f"{name}.{member}", parameters(value) if inspect.isroutine(value) else None


def names():
    """Every public name, with its parameters if it can be called."""
    listed, found = [*EXTRAS, *RETURNED], {}
    for name in pb.__all__:
        inner = find(name).__all__ if inspect.ismodule(find(name)) else None
        listed += [name] if inner is None else [f"{name}.{x}" for x in inner]
    for name in listed:
        thing = find(name)
        is_error = inspect.isclass(thing) and issubclass(thing, BaseException)
        found[name] = parameters(thing) if callable(thing) and not is_error else None
        if inspect.isclass(thing):
            found |= _members(name, thing)
    return found


def flags(command=None, name="ppl-bandits"):
    """Every command's arguments and options, with their defaults."""
    command = command or typer.main.get_command(cli.app)
    found = {
        name: [[p.opts + p.secondary_opts, p.required, repr(p.default)] for p in command.params]
    }
    for word, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{name} {word}")
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (names() | flags()).items()]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
