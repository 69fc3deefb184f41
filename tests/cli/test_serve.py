"""The agent that `serve` opens. tests/server runs the command itself."""

import sys
from pathlib import Path

import pytest

from ppl_bandits.agent.access import experiment_of
from ppl_bandits.cli.serve import Served

CLICKS = Path(__file__).parents[2] / "models/clicks.py"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    blank = Served("bernoulli", str(tmp_path / "bandit.db"), "default", None, None, None, None)
    return lambda **given: blank._replace(**given).open()


def test_a_family_has_the_given_arms_or_the_stored_ones_or_two(opened):
    opened(arms="red, blue").add_arm("green", alpha=1000)
    agent = opened()
    assert agent.arms == ["red", "blue", "green"] and agent.summary()["mean"]["green"] > 0.99
    assert opened(name="other").arms == ["A", "B"]
    with pytest.raises(ValueError, match="two or more"):
        opened(arms="3")


def test_options_win_over_the_model_file(opened, tmp_path):
    source = "import ppl_bandits as pb\nmodel, arms = pb.families.Bernoulli(), 4\n"
    (path := tmp_path / "coins.py").write_text(
        f"{source}timeout, floor, policy = 5, 0.1, 'uniform'"
    )
    agent = opened(model=str(path), timeout=60.0, default_reward=0.0)
    agent.update_batch([0], [1], counts=[1000])
    setup = experiment_of(agent).setup
    assert (setup.terms[:2], setup.floor, agent.decide().probability) == ((60, 0), 0.1, 0.25)


def test_a_scenario_warms_the_model_up_and_leaves_its_shapes_open(opened, compilations):
    agent, other = opened(model=str(CLICKS)), opened(model=str(CLICKS), name="other")
    compilations.clear()
    for _ in range(20):
        agent.report(agent.decide([1, 0.5, -1, 2]).id, 1)
    assert not compilations
    assert other.decide([1, 0.5, -1]).arm in other.arms
