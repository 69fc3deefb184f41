"""Runs the Python examples of each page, in order, and the example models."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import ppl_bandits as pb
from ppl_bandits.cli import model_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


# The next test runs experiment.md.
@pytest.mark.parametrize("page", [x for x in EXAMPLES if EXAMPLES[x] and x != "experiment.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)


def test_the_experiments_command_reports_what_its_agent_learnt(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(EXAMPLES["experiment.md"]), names := {})
    capsys.readouterr()
    (command,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/experiment.md").read_text(), re.S)
    status, out, _ = run(*command.replace("\\\n", "").split()[1:], "--json")
    best = json.loads(out)["arms"][0]
    assert status == 0 and (tmp_path / "report.html").exists()
    assert (best["arm"], best["pulls"]) == ("quote", names["summary"].loc["quote", "pulls"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


class PriorCentre:
    def init(self, key, target):
        return target.prior_centre()

    def observe(self, key, state, target, rows, new):
        return state

    def draw(self, key, state, target, rows):
        return state, state, {}


class Scripted:
    """An environment whose world and rounds come from known keys, so that a test can see them."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def init(self, key):
        return self.env.init(jax.random.key(0))

    def round(self, key, world, t):
        return self.env.round(jax.random.key(t), world, t)

    def reward(self, key, world, now, arm):
        return self.env.reward(key, world, now, arm)

    def true_means(self, rounds):
        means = jax.vmap(lambda t: self.round(None, self.init(None), t).means)
        return np.asarray(jax.jit(means)(rounds))


@pytest.mark.parametrize("path", sorted((ROOT / "models").glob("*.py")), ids=lambda path: path.name)
def test_each_example_model_suits_its_scenario(path):
    model, arms, settings, env = model_file.load(path)
    # The real samplers meet these models in other tests, and take far longer to compile.
    agent = pb.Agent(model, arms, sampler=PriorCentre(), **settings)
    result = pb.simulate(agent, scripted := Scripted(env), horizon=50, seed=0).isel(run=0)

    # Each round's regret is one arm's true gap, and those arms are the ones that were counted.
    means = scripted.true_means(np.arange(50))
    gaps, regrets = means.max(axis=1, keepdims=True) - means, np.diff(result.regret, prepend=0)
    chosen = abs(gaps - regrets[:, None]).argmin(axis=1)
    assert regrets == pytest.approx(gaps[np.arange(50), chosen], abs=1e-4)
    assert result.pulls.values.tolist() == np.bincount(chosen, minlength=len(agent.arms)).tolist()
    # A scenario whose arms were all alike would leave nothing to learn.
    assert gaps.max(axis=1).mean() > 0.01
