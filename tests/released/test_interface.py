"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.released import interface

RELEASED = json.loads(interface.PATH.read_text())
# Released names that are gone on purpose. The changelog says what to do about each.
DELIBERATE_BREAKS = [
    "samplers.SGLD.init",
    "samplers.SGLD.observe",
    "samplers.SGLD.draw",
    "samplers.ULA.init",
    "samplers.ULA.observe",
    "samplers.ULA.draw",
]
# Its default was a word for the same guess as now, and so could not be asked for strictly.
CHANGED_FLAG = [["--encoding"], False, "'utf-8'"], [["--encoding"], False, "None"]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """The released parameters that were lost, moved or changed, and new ones with no default."""
    lost = [p for p in old if p not in new]
    before, after = ([p for p in x if p[1] in POSITIONAL] for x in (old, new))
    moved = [p for p, q in zip(before, after, strict=False) if p != q]
    return lost + moved + [p for p in new if p not in old and p[2] is None and "VAR" not in p[1]]


def test_every_released_name_takes_what_it_took():
    today = interface.names()
    released = {k: v for k, v in RELEASED.items() if not k.startswith("ppl-bandits")}
    released = {k: v for k, v in released.items() if k not in DELIBERATE_BREAKS}
    assert sorted(released.keys() - today.keys()) == []
    broken = {k: breaks(old, today[k]) for k, old in released.items() if old is not None}
    assert {name: found for name, found in broken.items() if found} == {}


@pytest.mark.parametrize("name", DELIBERATE_BREAKS)
def test_a_deliberate_break_is_in_the_changelog(name):
    assert name in RELEASED
    assert f"`pb.{name}`" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


def test_every_released_command_takes_its_flags():
    today = interface.flags()
    for command in (name for name in RELEASED if name.startswith("ppl-bandits")):
        old = [CHANGED_FLAG[1] if x == CHANGED_FLAG[0] else x for x in RELEASED[command]]
        new = today[command]
        assert [flag for flag in old if flag not in new] == []
        assert [flag for flag in new if flag not in old and flag[1]] == []


@pytest.mark.parametrize(
    "changed",
    [lambda b, a=1: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0, lambda a: 0],
)
def test_the_comparison_notices_a_break(changed):
    old = interface.parameters(lambda a, b=1: 0)
    assert breaks(old, interface.parameters(changed))
    assert not breaks(old, interface.parameters(lambda a, b=1, c=2, *, d=3: 0))
