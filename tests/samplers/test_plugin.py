"""The how-to's sampler, built and installed as a package of its own."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ppl_bandits as pb
from ppl_bandits.reproduce import example_one

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
SOURCE, PROJECT = (
    re.findall(rf"```{kind}\n(.*?)```", PAGE, re.S)[0] for kind in ("python", "toml")
)


def test_an_installed_plug_in_is_found_by_name(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="No sampler is named 'sometimes-two'"):
        pb.Agent(pb.families.Gaussian(), 1, sampler="sometimes-two")
    (tmp_path / "sometimes_two.py").write_text(SOURCE)
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    install = ["pip", "install", *offline, "--target", tmp_path / "site", tmp_path]
    subprocess.run([sys.executable, "-m", *install], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    importlib.invalidate_caches()

    agent = pb.Agent(pb.families.Gaussian(), 1, sampler="sometimes-two", seed=0)
    assert type(agent._now.setup.sampler).__module__ == "sometimes_two"
    agent.update_batch([0], [0.0], counts=[25])
    assert (agent.draw(size=4000) == 2).mean() == pytest.approx(0.2, abs=4.4 * 0.4 / 4000**0.5)


def test_the_how_to_shows_the_code_that_the_command_runs():
    assert ast.dump(ast.parse(SOURCE).body[-1]) == ast.dump(
        ast.parse(inspect.getsource(example_one.SometimesTwo)).body[0]
    )
