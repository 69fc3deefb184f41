"""`forget="auto"`, and simulations of a changing world."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_bandits as pb
from ppl_bandits.forgetting import ChangeWarning
from tests.checks import assert_share

E = pb.envs


def coins(arms=("a", "b"), sampler="exact", **options):
    return pb.Agent(pb.families.Bernoulli(), arms, sampler=sampler, seed=0, **options)


@pytest.mark.parametrize("sampler", ["exact", "sgld", "nuts"])
@pytest.mark.parametrize("batched", [False, True])
def test_it_says_which_arm_changed_and_when(sampler, batched):
    rng, agent = np.random.default_rng(0), coins(sampler=sampler, forget="auto")
    arms = np.array(["a", "b"] * 250)
    clicks = rng.random(500) < np.where((arms == "b") & (np.arange(500) < 400), 0.9, 0.2)
    with pytest.warns(ChangeWarning, match="Arm 'b' changed at about observation [34]"):
        if batched:
            agent.update_batch(arms, clicks)
        for arm, click in [] if batched else zip(arms, clicks, strict=True):
            agent.update(arm, click)
    ((arm, began, noticed),) = agent.changes().to_numpy()
    assert arm == "b" and abs(began - 400) < 20 and noticed < 450
    assert agent.summary(draws=256).loc["b", "mean"] < 0.35


@pytest.mark.filterwarnings("error")
def test_steady_rewards_an_outlier_and_totals_raise_no_alarm():
    rng = np.random.default_rng(0)
    agent = pb.Agent(pb.families.Gaussian(prior_sd=1000), 2, sampler="exact", forget="auto", seed=0)
    rewards = rng.normal(50, 1, 6000)
    rewards[3000] = 60
    agent.update_batch([0, 1] * 3000, rewards)
    daily = coins(forget="auto")
    for clicks in rng.binomial(5000, 0.03, 40):
        daily.update_batch(["a", "a"], [1, 0], counts=[clicks, 5000 - clicks])
    assert agent.changes().empty and daily.changes().empty
    with pytest.warns(ChangeWarning, match="observation 200,001"):
        daily.update_batch(["a", "a"], [1, 0], counts=[300, 4700])
    assert daily.summary().loc["a", "mean"] == pytest.approx(0.06, abs=0.002)


@pytest.mark.parametrize("family", ["Gaussian", "NormalInverseGamma"])
def test_a_prior_that_misleads_is_no_change(family):
    agent = pb.Agent(getattr(pb.families, family)(), 1, sampler="exact", forget="auto", seed=0)
    for reward in np.random.default_rng(0).normal(50, 1, 500):
        agent.update(0, reward)
    assert agent.changes().empty
    with pytest.warns(ChangeWarning, match="observation (49|50)"):
        agent.update_batch([0] * 50, np.random.default_rng(1).normal(40, 1, 50))


def pooled(arm, n_arms, reward):
    base = numpyro.sample("base", dist.Normal(0, 2))
    effect = numpyro.sample("effect", dist.Normal(0, 2).expand([n_arms]))
    numpyro.sample("reward", dist.Normal(base + effect[arm], 1), obs=reward)


def test_a_joint_model_forgets_only_the_arm_that_changed():
    arms, found = np.arange(1200) % 4, []
    for seed in range(8):
        rng, agent = np.random.default_rng(seed), pb.Agent(pooled, 4, forget="auto", seed=seed)
        with pytest.warns(ChangeWarning) as caught:
            agent.update_batch(arms, rng.normal(2.0 * ((arms == 2) & (np.arange(1200) > 800))))
        assert any("Arm 2" in str(warning.message) for warning in caught)
        np.testing.assert_allclose(agent.summary()["mean"], [0, 0, 2, 0], atol=0.4)
        found.append(agent.changes()["arm"].tolist())
    # About one stream in fifteen also has a false alarm.
    assert found.count([2]) >= 6
    agent.remove_arm(0)
    result = pb.simulate(agent, E.Gaussian([3, -1, -1]), horizon=400)
    assert result.pulls.idxmax("arm").item() == 1 and result.changes.item() > 0


def test_forgetting_pays_in_a_switching_world():
    env = E.Switching([E.Bernoulli([0.3, 0.9]), E.Bernoulli([0.3, 0.05])], every=600)
    regrets = [
        pb.simulate(coins(forget=forget), env, horizon=1200, runs=4).regret[:, -1].mean()
        for forget in (None, pb.forgetting.Window(100), "auto")
    ]
    assert regrets[0] > 2 * max(regrets[1:])


def test_an_arm_that_improves_while_it_is_neglected_is_found():
    env = E.Switching([E.Bernoulli([0.05, 0.5]), E.Bernoulli([0.95, 0.5])], every=600)
    result = pb.simulate(coins(forget="auto"), env, horizon=1000, runs=16)
    # Thompson sampling alone would pull that arm about once more, and lose most of 180.
    assert (result.changes > 0).mean() > 0.85 and result.regret[:, -1].mean() < 70
    assert result.regret.sel(round=600).mean() < 20


def neglecting(rounds=2000, **options):
    """The first of three arms is hopeless, and has not been pulled for so many rounds."""
    agent = coins(3, forget="auto", **options)
    agent.update_batch([0] * 40 + [1, 2] * (rounds // 2), [0] * 40 + [0, 0, 1, 1] * (rounds // 4))
    agent.update_batch([1, 2] * 10, [0, 0, 1, 1] * 5)
    return agent


@pytest.mark.parametrize(
    "options", [{}, {"sampler": "sgld"}, {"policy": "ids"}, {"policy": "ucb"}, {"floor": 0.05}]
)
def test_checks_are_part_of_the_propensities(options):
    if options.get("policy") == "ucb":
        options = {"policy": pb.policies.UCB(noise_sd=0.1)}
    agent = neglecting(**options)
    chance = agent.probabilities()[0]
    arms, logged = map(np.array, agent.select_batch(size=600, return_probability=True))
    assert chance > 0.1 + options.get("floor", 0)
    assert_share(arms == 0, chance)
    np.testing.assert_allclose(logged[arms == 0], chance, atol=0.01)
    assert sum(logged[arms == arm].mean() for arm in set(arms)) == pytest.approx(1, abs=0.1)
    assert 0 not in agent.select_batch(size=50, among=[1, 2])


def test_a_check_ends_with_poor_rewards_and_outlasts_saving_and_new_arms(tmp_path):
    agent = neglecting()
    agent.save(tmp_path / "agent")
    assert pb.Agent.load(tmp_path / "agent").select_batch(size=50) == agent.select_batch(size=50)
    agent.add_arm(3), agent.select(), agent.update(3, 0), agent.remove_arm(1, forget=True)
    agent.update(2, 1)
    assert agent.probabilities()[0] > 0.1
    for _ in range(12):
        agent.update(0, 0)
    assert agent.probabilities()[0] == 0


@pytest.mark.parametrize("options", [None, {}, {"timeout": 10**6, "default_reward": 0}])
def test_checks_are_few_while_their_rewards_lag(options):
    agent = neglecting(**options or {})
    if options is None:
        agent.update_batch([1, 2] * 150, [0, 0, 1, 1] * 75)
    else:
        for _ in range(300):
            agent.decide(among=[1])
    assert 0 < agent.probabilities()[0] < 4 / 300


def test_both_loops_meet_the_same_world():
    class Drawn:
        def init(self, key):
            return dist.Normal().sample(key, (2,))

        def round(self, key, world, t):
            return E.Round(world + dist.Normal().sample(key, (2,)))

        def reward(self, key, world, now, arm):
            return 1

    class First:
        n_draws = 0

        def init(self, n_arms):
            return None

        def choose(self, key, state, evidence):
            return state, 0

    compiled, hosted = (
        pb.simulate(coins(policy=First(), forget=forget), Drawn(), horizon=30, runs=2)
        for forget in (None, pb.forgetting.Window(5))
    )
    np.testing.assert_allclose(compiled.regret, hosted.regret, 1e-5)
    assert compiled.regret[:, -1].min() > 0


def test_switching_matches_labels_and_the_last_world_stays():
    worlds = [E.Bernoulli({"b": 0, "a": 1}), E.Bernoulli({"a": 0.25, "b": 1})]
    result = pb.simulate(coins(policy="uniform"), E.Switching(worlds, 100), horizon=400)
    steps = np.diff(result.regret[0], prepend=0)
    assert set(steps[:100]) == {0, 1} and set(steps[100:]) == {0, 0.75}
    assert result.pulls.sel(arm="b").item() == (steps == 1).sum() + (steps[100:] == 0).sum()
    with pytest.raises(ValueError, match="Environment 1 has the shapes"):
        E.Switching([E.Bernoulli([0.1, 0.2]), E.Bernoulli([0.1])], 5)
    with pytest.raises(ValueError, match="In run 0, round 1, the environment gave bad data"):
        pb.simulate(coins(forget="auto"), E.Gaussian([5, 5]), horizon=5)
