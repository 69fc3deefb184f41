"""Adding and removing arms."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from tests.agent.test_agent import clicks, future
from tests.checks import assert_follows, assert_share
from tests.pools import pool_of


def changed(**options):
    agent = clicks(**options)
    agent.update_batch(["red", "green", "blue", "blue"], [1, 1, 1, 0], counts=[3, 200, 2, 6])
    agent.remove_arm("green")
    agent.add_arm("new", alpha=2)
    return agent


def test_others_keep_their_state_and_a_late_reward_is_kept():
    agent = changed()
    agent.update_batch(["green"], [0], counts=[50])
    assert agent.arms == ["red", "blue", "new"] == list(agent.probabilities())
    for draws, law in zip(agent.draw(size=3000).T, [(4, 1), (3, 7), (2, 1)], strict=True):
        assert_follows(draws, stats.beta(*law))
    assert "green" not in {*agent.select_batch(size=500), *agent.rank(), agent.select()}
    assert agent.summary()["pulls"].to_dict() == {"red": 3, "blue": 8, "new": 0}
    agent.add_arm("green")
    assert_follows(agent.draw(size=3000)[:, 1], stats.beta(201, 51))


def test_looks_and_simulations_see_only_the_present_arms():
    agent = changed()
    rates = agent.posterior(500, 2).posterior["rate"]
    assert rates["arm"].values.tolist() == agent.arms
    assert_follows(rates.sel(arm="blue").values.ravel(), stats.beta(3, 7))
    pulls = pb.simulate(agent, pb.envs.Bernoulli([0.1, 0.1, 0.9]), horizon=3000).pulls
    assert pulls.sel(arm="new") > 2900
    assert pb.diagnose(agent, seed=0).ok


def test_most_changes_compile_nothing(compilations):
    agent = changed()
    future(agent)
    del compilations[:]
    agent.remove_arm("red")
    for label in range(4):
        agent.add_arm(label)
    future(agent)
    assert compilations == []


def test_a_warm_chain_survives_and_a_new_one_starts_from_its_prior():
    agent = pb.Agent(pb.families.Gaussian(), 2, seed=0)
    agent.update(0, 3.0)
    agent.add_arm("new", prior_mean=5, prior_sd=0.5)
    draws = agent.draw(size=3000)
    assert_follows(draws[:, 0], stats.norm(1.5, 0.5**0.5))
    assert_follows(draws[:, 2], stats.norm(5, 0.5))


def siblings(arm, n_arms, reward):
    typical = numpyro.sample("typical", dist.Normal(0, 10))
    with numpyro.plate("arms", n_arms):
        mean = numpyro.sample("mean", dist.Normal(typical, 0.5))
    numpyro.sample("reward", dist.Normal(mean[arm]), obs=reward)


def test_in_a_joint_model_a_new_arm_borrows_from_the_rest_even_removed_ones():
    agent = pb.Agent(siblings, ["a", "b"], sampler="laplace", seed=0)
    agent.update_batch(["a", "b"], [4, 6], counts=[100, 100])
    agent.remove_arm("a")
    agent.add_arm("c")
    # Each arm's average is Normal(typical, 0.25 + 1/100).
    precision = 1 / 100 + 2 / 0.26
    law = stats.norm(10 / 0.26 / precision, np.sqrt(1 / precision + 0.25))
    assert_follows(agent.draw(size=3000)[:, 1], law)
    posterior = agent.posterior(1500, 1).posterior
    assert_follows(posterior["mean"].sel(arm="c").values[0], law)
    np.testing.assert_array_equal(posterior["mean"], posterior["value"])
    assert "a" not in agent.select_batch(size=50)


def test_arms_may_change_before_the_shapes_are_known():
    agent = pb.Agent(pb.families.LinearGaussian(), ["a", "b"], sampler="exact", floor=0.5, seed=0)
    with pytest.raises(ValueError, match="at most 1/3"):
        agent.add_arm("c")
    agent.remove_arm("a")
    agent.add_arm("c")
    assert_share(np.array(agent.select_batch(np.ones((400, 2)))) == "c", 0.5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda a: a.add_arm("red"), "already an arm"),
        (lambda a: a.add_arm(0.5), "string or an integer"),
        (lambda a: a.add_arm("x", alpha=-1), "alpha must be above 0"),
        (lambda a: a.add_arm("x", alpha=[1, 2]), "must have shape \\(\\)"),
        (lambda a: a.add_arm("x", alhpa=1), "constants \\['alpha', 'beta'\\]"),
        (lambda a: a.add_arm("green", alpha=5), "comes back as it was"),
        (lambda a: a.remove_arm("green"), "already been removed"),
        (lambda a: a.remove_arm("rde"), "Did you mean 'red'"),
        (lambda a: a.select(among=["red", "green"]), "'green', which has been removed"),
    ],
)
def test_a_bad_change_is_named_and_changes_nothing(call, cause):
    agent = changed()
    with pytest.raises((ValueError, TypeError), match=cause):
        call(agent)
    assert future(agent) == future(changed())


def test_the_last_arm_stays():
    agent = clicks()
    agent.remove_arm("red"), agent.remove_arm("blue")
    with pytest.raises(ValueError, match="last arm"):
        agent.remove_arm("green")


def test_a_model_with_its_number_of_arms_written_in_cannot_grow():
    def two(arm, reward):
        mean = numpyro.sample("mean", dist.Normal().expand([2]).to_event(1))
        numpyro.sample("reward", dist.Normal(mean[arm]), obs=reward)

    with pytest.raises(pb.ModelError, match="n_arms"):
        pb.Agent(two, 2, sampler="laplace").add_arm(2)


def pooled(arm, n_arms, reward, usual):
    shared = numpyro.sample("shared", dist.Normal(0, 1))
    own = numpyro.sample("own", dist.Normal(shared + usual, 1).expand([n_arms]))
    numpyro.sample("reward", dist.Normal(own[arm], 1), obs=reward)


def test_a_joint_model_keeps_its_pool_and_compiles_only_for_the_first_new_arm(
    compilations, tmp_path
):
    agent = pb.Agent(pooled, ["a", "b"], arm_params={"usual": [0.0, 0.0]}, seed=0)
    agent.update_batch(["a", "b"], [3.0, 3.0])
    before = pool_of(agent)
    agent.add_arm("c", usual=1.0)
    after = pool_of(agent)
    np.testing.assert_array_equal(before.z[:2], after.z[:2])
    agent.posterior(300, 1)
    agent.update(agent.select(among=["a"]), 2.5)

    del compilations[:]
    for label in "defg":
        agent.add_arm(label, usual=10.0)
    served = agent.select_batch(size=100)
    own = agent.posterior(3000, 1).posterior["own"]
    assert not compilations and set(served) == set("defg")
    assert own["arm"].values.tolist() == list("abcdefg")
    # Arm a's mean of 2.75 has variance 1 + 1/2 about the shared one, and b's 3 has 2.
    precision = 1 + 1 / 1.5 + 1 / 2
    law = stats.norm(10 + (2.75 / 1.5 + 3 / 2) / precision, (1 + 1 / precision) ** 0.5)
    assert_follows(own.sel(arm="f").values.ravel(), law)

    agent.save(tmp_path / "agent")
    twin = pb.Agent.load(tmp_path / "agent", pooled)
    assert twin.select_batch(size=500) == agent.select_batch(size=500)
    assert pb.diagnose(twin, draws=1000, seed=0).ok


@pytest.mark.parametrize("form", ["sums to zero", "centres its constants"])
def test_a_new_arm_that_changes_the_model_of_the_others_refits_them(form):
    def model(arm, n_arms, reward, price):
        own = numpyro.sample("own", dist.Normal(0, 1).expand([n_arms]))
        own = own - own.mean() if form == "sums to zero" else own + price - price.mean()
        numpyro.sample("reward", dist.Normal(own[arm], 1), obs=reward)

    agent = pb.Agent(model, 2, arm_params={"price": [0.0, 2.0]}, seed=0)
    agent.update(0, 0.0)
    # The first leaves the mean price as it was.
    for label, price in ((2, 1.0), (3, 9.0)):
        agent.add_arm(label, price=price)
    mean, variance = (0, 3 / 4) if form == "sums to zero" else (-3, 1)
    law = stats.norm(mean / (1 + variance), (variance / (1 + variance)) ** 0.5)
    assert_follows(agent.draw(size=3000)[:, 0], law)
