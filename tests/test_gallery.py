"""Each example in models/, against its own scenario."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import ppl_bandits as pb
from ppl_bandits.cli import model_file
from ppl_bandits.simulation.simulate import fit_together
from tests.compiling import quick_jit
from tests.model.tracing.test_numpy_code import assert_translations_agree

MODELS = sorted((Path(__file__).parents[1] / "models").glob("*.py"))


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
        return np.asarray(quick_jit(means)(rounds))


@pytest.fixture(scope="module", params=MODELS, ids=lambda path: path.stem)
def example(request):
    """A file is loaded once, since each load makes new functions, which would compile again."""
    model, arms, settings, env = model_file.load(request.param)
    return partial(pb.Agent, model, arms, **settings), Scripted(env)


def test_a_model_suits_its_scenario(example):
    make_agent, env = example
    # The real samplers meet these models in other tests, and take far longer to compile.
    agent = make_agent(sampler=PriorCentre())
    result = pb.simulate(agent, env, horizon=50, seed=0).isel(run=0)

    # Each round's regret is one arm's true gap, and those arms are the ones that were counted.
    means = env.true_means(np.arange(50))
    gaps, regrets = means.max(axis=1, keepdims=True) - means, np.diff(result.regret, prepend=0)
    if "violations" in result:
        # The last arm earns most, and fails the requirement.
        gaps = np.column_stack([gaps[:, :-1] - gaps[:, :-1].min(), gaps.max(axis=1)])
    chosen = abs(gaps - regrets[:, None]).argmin(axis=1)
    assert regrets == pytest.approx(gaps[np.arange(50), chosen], abs=1e-4)
    assert result.pulls.values.tolist() == np.bincount(chosen, minlength=len(agent.arms)).tolist()
    # A scenario whose arms were all alike would leave nothing to learn.
    assert gaps.max(axis=1).mean() > 0.01


def test_a_models_translation_into_numpy_agrees_with_jax(example):
    make_agent, env = example
    assert_translations_agree(fit_together(make_agent(), env)[1])
