"""A small network whose pool is given a fixed effort, together with the agent's other features."""

import numpy as np
import pytest

import ppl_bandits as pb
from models.network import model
from ppl_bandits.smc import fixed_effort

RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 2))
MEANS = 2 * np.tanh(2 * np.c_[X[:, 0], -X[:, 0], X[:, 1]])
NOISE = RNG.normal(0, 0.5, len(X))


@pytest.fixture(autouse=True)
def dear_after_a_hundred_rows(monkeypatch):
    monkeypatch.setattr(fixed_effort, "is_too_dear", lambda recipe, source, *_: source.size > 100)


def play(agent, rounds):
    """The mean regret."""
    regret = 0
    for t in rounds:
        arm = agent.select(X[t])
        agent.update(arm, MEANS[t, arm] + NOISE[t], X[t])
        regret += MEANS[t].max() - MEANS[t, arm]
    return regret / len(rounds)


def is_stepping(agent):
    return agent._now.bandit.posteriors.stack.pool(0).stepping is not None


UNIFORM_REGRET = (MEANS.max(axis=1) - MEANS.mean(axis=1)).mean()


@pytest.mark.parametrize("forget", [None, pb.forgetting.Window(200)])
def test_it_learns_and_says_that_its_draws_are_rough(forget):
    agent = pb.Agent(model, 3, forget=forget, seed=0)
    play(agent, range(600))
    assert play(agent, range(600, 900)) < UNIFORM_REGRET / 10 and is_stepping(agent)
    with pytest.warns(pb.SamplerWarning) as caught:
        assert agent.posterior(100, 1).sample_stats["rough"].all()
    assert any("fixed effort" in str(x.message) for x in caught)


def test_it_resumes_from_a_file(tmp_path):
    agent = pb.Agent(model, 3, seed=0)
    play(agent, range(203))
    agent.save(tmp_path / "agent.zip")
    loaded = pb.Agent.load(tmp_path / "agent.zip", model)
    assert is_stepping(loaded) and play(loaded, range(203, 300)) == play(agent, range(203, 300))
    with pytest.warns(pb.SamplerWarning, match="only roughly"):
        np.testing.assert_array_equal(*(x.draw(X[0], size=9, seed=0) for x in (loaded, agent)))


def test_it_learns_from_late_rewards_and_from_a_load():
    agent, arms = pb.Agent(model, 3, timeout=50, default_reward=0, seed=0), np.arange(300) % 3
    agent.update_batch(arms, MEANS[range(300), arms] + NOISE[:300], X[:300])
    regret = []
    for t in range(300, 500):
        made = agent.decide(X[t], now=t)
        regret.append(MEANS[t].max() - MEANS[t, made.arm])
        if t % 20:
            agent.report(made.id, MEANS[t, made.arm] + NOISE[t], now=t + 1)
        agent.expire(t)
    assert np.mean(regret) < UNIFORM_REGRET / 10 and is_stepping(agent)


def test_probabilities_describe_the_colder_chains_that_serve():
    agent, arms = pb.Agent(model, 3, seed=0), np.arange(150) % 3
    agent.update_batch(arms, MEANS[range(150), arms] + NOISE[:150], X[:150])
    play(agent, range(150, 170))
    with pytest.warns(pb.SamplerWarning, match="only roughly"):
        # A request at which the posterior has a favourite, but is not sure of it.
        chances = [agent.summary(x, draws=512, seed=0)["p_best"] for x in X[:40] / 4]
    place = np.argmin([abs(x.max() - 0.75) for x in chances])
    request, favourite = X[place] / 4, chances[place].idxmax()
    served = [
        np.mean(np.array(agent.select_batch([request] * 256)) == favourite) for _ in range(32)
    ]
    stated = agent.probabilities(request, draws=8192, seed=0)[favourite]
    # So few chains wander too slowly for a Monte Carlo error, so the posterior sets the scale.
    assert abs(stated - np.mean(served)) < (np.mean(served) - chances[place].max()) / 2
