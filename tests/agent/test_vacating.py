"""Batches of new arms, and arms that are forgotten."""

import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent.stored import checkpointing
from ppl_bandits.data import limits
from ppl_bandits.samplers.pools.posteriors import Pools
from tests.agent.test_agent import future
from tests.agent.test_arm_changes import changed, pooled
from tests.checks import assert_follows

LATE = {"timeout": 1000, "default_reward": 0}


def coins(arms=("a", "b"), **options):
    return pb.Agent(pb.families.Bernoulli(), arms, sampler="exact", seed=0, **options)


def tallies(agent):
    """Each present arm's matured clicks and misses, from its Beta posterior."""
    now = agent._now
    hyper = (now.matured or now.bandit).posteriors.hyper[now.setup.arms.present] - 1
    return dict(zip(agent.arms, hyper.tolist(), strict=True))


def test_a_batch_takes_lists_labels_and_single_numbers_and_brings_arms_back():
    agent = changed()
    alpha = pandas.Series({"y": 7, "green": 1, "x": 5})
    agent.add_arms(np.array(["x", "green", "y"]), alpha=alpha, beta=1)
    agent.add_arms([])
    assert agent.arms == ["red", "green", "blue", "new", "x", "y"]
    assert [tallies(agent)[x] for x in ("green", "x", "y")] == [[200, 0], [4, 0], [6, 0]]


@pytest.mark.parametrize(
    ("labels", "params", "cause"),
    [
        (["x", "y", "x"], {}, "'x' is given to two arms"),
        (["x", "green", "red"], {}, "'red' is already an arm"),
        (["x", "y"], {"alpha": [1, -1]}, "alpha must be above 0"),
        (["x", "y"], {"alpha": [1, 2, 3]}, "each of the 2 arms"),
        (["x", "y"], {"alpha": {"x": 1, "z": 2}}, "no entry for 'y'"),
        (["x", None], {}, "string or an integer"),
        ("xy", {}, "list of arms"),
        ({"x", "y"}, {}, "no order"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(labels, params, cause):
    agent = changed()
    with pytest.raises((ValueError, TypeError), match=cause):
        agent.add_arms(labels, **params)
    assert agent.arms == changed().arms
    assert future(agent) == future(changed())


def test_only_present_arms_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARMS", 2)
    agent = coins()
    agent.remove_arm("a")
    agent.add_arm("c")
    for label in "ad":
        with pytest.raises(ValueError, match="at most 2 arms at a time"):
            agent.add_arm(label)


def play(agents, steps, reopened):
    """Takes the steps in turn on some agents, and returns what they should all have learnt."""
    lives, present, waiting = {x: Counter() for x in range(12)}, set(range(12)), []
    for id, (kind, label) in enumerate(steps):
        agent = agents[id % len(agents)]
        if kind == "d":
            waiting += [(id, arm, lives[arm]) for arm in agent.decide(id=id, k=6, now=id).arms]
        elif kind == "r" and waiting:
            made, arm, life = waiting.pop(label % len(waiting))
            assert agent.report(made, 1, arm=arm, now=id) == (lives.get(arm) is life)
            life[1] += 1
        elif kind == "u" and label in lives:
            agent.update(label, 1)
            lives[label][1] += 1
        elif kind == "a" and label not in present:
            agent.add_arms([label])
            present.add(label), lives.setdefault(label, Counter())
        elif kind in "fx" and label in (lives if kind == "f" else present) and len(present) > 1:
            agent.remove_arm(label, forget=kind == "f")
            present.discard(label)
            lives = {k: x for k, x in lives.items() if k != label or kind == "x"}
        elif kind == "s":
            agents[id % len(agents)] = reopened(agent)
    assert agents[0].expire(10**6) == len(waiting) * (agents[0]._now.young is not None)
    for _, _, life in waiting if agents[0]._now.young is not None else ():
        life[0] += 1
    return {label: [x[1], x[0]] for label, x in lives.items() if label in present}


STEPS = st.lists(
    st.tuples(st.sampled_from("ddrrruaaafffxs"), st.sampled_from([0, 1, 2, 7, 12])),
    min_size=15,
    max_size=40,
)


@pytest.mark.parametrize("options", [{}, LATE])
@given(steps=STEPS)
def test_each_arm_learns_only_its_own_decisions_whatever_the_order(
    tmp_path_factory, options, steps
):
    path = tmp_path_factory.getbasetemp() / "churned"

    def reopened(agent):
        agent.save(path)
        return pb.Agent.load(path)

    agents = [coins(12, **options)]
    expected = play(agents, steps, reopened)
    assert list(tallies(agents[0]).items()) == list(expected.items())


@pytest.mark.parametrize("fewest_events", [4, 5000])
def test_processes_and_later_openings_agree_on_forgotten_arms(tmp_path, monkeypatch, fewest_events):
    monkeypatch.setattr(checkpointing, "_FEWEST_EVENTS", fewest_events)

    def opened(*_, **options):
        return coins(12, storage=tmp_path / "bandit.db", **LATE, **options)

    rng = np.random.default_rng(fewest_events)
    steps = zip(
        rng.choice([*"ddrrruaaafffxs"], 120), rng.integers(5, size=120).tolist(), strict=True
    )
    agents = [opened(), opened()]
    expected = play(agents, steps, opened)
    agents[1].sync()
    # Other options, so that every event is learnt again.
    for agent in (*agents, opened(), opened(example={"reward": 1})):
        assert list(tallies(agent).items()) == list(expected.items())


def test_a_stored_label_that_comes_back_keeps_its_new_constants(tmp_path):
    def opened(**options):
        family = pb.families.Bernoulli(alpha=[2, 3, 4])
        return pb.Agent(
            family, ["a", "b", "c"], sampler="exact", storage=tmp_path / "db", **options
        )

    agent = opened()
    agent.update_batch(["a", "b", "c"], [0, 0, 0])
    agent.remove_arm("a", forget=True), agent.remove_arm("b", forget=True)
    agent.add_arm("a", alpha=9)
    with pytest.raises(ValueError, match="two arms"):
        agent.add_arms(["x", "x"], alpha=1)
    for other in (agent, opened(floor=0.3), opened(forget="auto")):
        assert list(tallies(other).items()) == [("c", [3, 1]), ("a", [8, 0])]


def test_a_forgotten_arm_leaves_its_rewards_in_the_log_and_nothing_else():
    agent = coins(**LATE)
    agent.decide(among=["a"], id="old", now=0)
    agent.remove_arm("a", forget=True)
    for call in (lambda: agent.update("a", 1), lambda: agent.remove_arm("a", forget=True)):
        with pytest.raises(ValueError, match="'a' is not an arm"):
            call()
    with pytest.raises(ValueError, match="last arm"):
        agent.remove_arm("b", forget=True)
    with pytest.raises(ValueError, match="must be numeric"):
        agent.report("old", "yes", now=1)
    assert agent.report("old", 1, now=1) is False
    assert agent.log()[["arm", "reward"]].values.tolist() == [["a", 1]]
    assert repr(agent) == "<Agent with 1 arms and 0 observations>"


@pytest.mark.parametrize("rule", [pb.forgetting.Window(50), pb.forgetting.HalfLife(30)])
def test_the_other_arms_go_on_ageing_as_they_would_have(rule):
    forgetful, steady = (coins(["a", "b", "c"], forget=rule) for _ in range(2))
    rng = np.random.default_rng(0)
    for agent in (forgetful, steady):
        agent.update_batch(["a", "b", "c"], [1, 1, 0], counts=[9, 9, 9])
    for round in range(80):
        arm, reward = rng.choice(["b", "c"] if round > 30 else ["a", "b", "c"]), rng.integers(2)
        forgetful.update(arm, reward), steady.update(arm, reward)
        if round == 30:
            forgetful.remove_arm("a", forget=True), steady.remove_arm("a")
        if round >= 30:
            np.testing.assert_allclose(*([*tallies(x).values()] for x in (forgetful, steady)))


def test_a_change_is_still_found_among_the_decisions_of_forgotten_arms():
    agent = coins(["a"], forget="auto", timeout=5, default_reward=0)
    agent.update_batch(["a"] * 300, np.arange(300) % 20 == 0)
    with pytest.warns(pb.forgetting.ChangeWarning):
        for round in range(40):
            agent.add_arm("brief")
            for _ in range(2):
                agent.report(agent.decide(k=2, now=round).id, 1, arm="a", now=round)
            agent.remove_arm("brief", forget=True)


def law_of_a_new_arm(means, usual):
    """Under `pooled`, given one row of each of some arms whose `usual` is 0."""
    precision = 1 + len(means) / 2
    return stats.norm(usual + sum(means) / 2 / precision, (1 + 1 / precision) ** 0.5)


@pytest.mark.parametrize(("sampler", "count"), [("sgld", 3), ("sgld", 12), ("laplace", 3)])
def test_a_joint_model_is_that_of_the_rows_that_are_left(tmp_path, sampler, count):
    usual = {"usual": [5.0] + [0.0] * (count - 1)}
    agent = pb.Agent(pooled, count, arm_params=usual, sampler=sampler, seed=0)
    means = [-40.0, *np.linspace(1, 4, count - 1)]
    agent.update_batch(range(count), means)
    agent.remove_arm(0, forget=True)
    agent.add_arm(0, usual=10.0)
    agent.save(tmp_path / "saved")
    for own in (agent, pb.Agent.load(tmp_path / "saved", pooled)):
        draws = own.posterior(1500, 1, seed=0).posterior["own"]
        assert draws["arm"].values.tolist() == [*range(1, count), 0]
        assert_follows(draws.sel(arm=0).values[0], new := law_of_a_new_arm(means[1:], 10))
        law = stats.norm((new.mean() - 10 + 1) / 2, (0.5 + (new.var() - 1) / 4) ** 0.5)
        assert_follows(draws.sel(arm=1).values[0], law)


@pytest.mark.parametrize("kind", ["independent", "joint", "family"])
def test_steady_churn_compiles_nothing_and_keeps_its_size(compilations, kind):
    model, name, first = {
        "independent": (pb.families.Gaussian(), "prior_mean", 0.0),
        "joint": (pooled, "usual", 0.0),
        "family": (pb.families.LinearArms(np.ones((10, 2))), "features", [1.0, 2.0]),
    }[kind]
    params = {name: [first] * 10} if kind == "joint" else None
    agent = pb.Agent(model, 10, arm_params=params, timeout=2, default_reward=0, seed=0)
    for round in range(24):
        if round == 8:
            del compilations[:]
        agent.add_arm(10 + round, **{name: first})
        slate = agent.decide(k=3, now=round)
        agent.report(slate.id, 1.0, arm=slate.arms[1], now=round)
        agent.expire(round)
        agent.remove_arm(round, forget=True)
        now = agent._now
        sizes = now.setup.arms, now.bandit.history.pulls, now.young.matured.rewards, now.since
        assert max(map(len, sizes)) <= 11
    assert not compilations
    assert pickle.loads(pickle.dumps(agent)).arms == list(range(24, 34))


def test_a_large_pool_is_kept_unless_the_arm_had_sway(monkeypatch):
    count, starts = 200, []
    agent = pb.Agent(pooled, count, arm_params={"usual": np.zeros(count)}, seed=0)
    means = np.random.default_rng(0).normal(2, 2**0.5, count)
    means[0] = 200
    agent.update_batch(range(count), means)
    moved = Pools._moved

    def counting(self, history, due, lost=None, *more, **options):
        starts.extend([] if lost is None else lost)
        return moved(self, history, due, lost, *more, **options)

    monkeypatch.setattr(Pools, "_moved", counting)
    for label in range(40):
        agent.remove_arm(label, forget=True)
        assert len(starts) == 1
    agent.add_arm("new", usual=0.0)
    assert len(agent._now.setup.arms) < 180
    # Decisions draw from the pool as it stands.
    bandit = agent._now.bandit
    served = bandit.evaluator.values(bandit.served_draws(np.random.default_rng(0), 500), {})
    shared = law_of_a_new_arm(means[40:], 0).mean()
    own = served.mean(axis=0)[agent._now.setup.arms.present[:-1]]
    # The mean of 32 chains has an sd of an eighth, and the arms' means one of 0.7.
    assert (own - (means[40:] + shared) / 2).std() < 0.3
    draws = agent.posterior(1000, 1, seed=0).posterior["own"].sel(arm="new")
    assert_follows(draws.values[0], law_of_a_new_arm(means[40:], 0))


@pytest.mark.parametrize("form", ["own table", "first is special", "fixed size"])
def test_arms_whose_indices_mean_something_are_never_renumbered(form):
    offsets = jnp.array([30.0, 0, 0, 0] if form == "first is special" else [0.0, 10, 20, 30])

    def sized(arm, n_arms, reward):
        own = numpyro.sample("own", dist.Normal().expand([n_arms]))
        numpyro.sample("reward", dist.Normal(own[arm] + offsets[arm]), obs=reward)

    model = (lambda arm, reward: sized(arm, 4, reward)) if form == "fixed size" else sized
    agent = pb.Agent(model, 4, sampler="laplace", seed=0)
    agent.update_batch([0, 3], [5.0, float(offsets[3])])
    agent.remove_arm(0, forget=True)
    assert agent._now.size == 1
    np.testing.assert_allclose(agent.draw(size=400).mean(axis=0), offsets[1:], atol=0.25)


def test_reports_from_other_threads_reach_the_right_arms():
    agent, done = coins(10, **LATE), []

    def serve():
        while not done:
            slate = agent.decide(k=2)
            for arm in slate.arms:
                agent.report(slate.id, arm % 2, arm=arm)

    with ThreadPoolExecutor(2) as threads:
        serving = [threads.submit(serve) for _ in range(2)]
        try:
            for label in range(60):
                agent.add_arm(10 + label)
                agent.remove_arm(label, forget=True)
        finally:
            done.append(True)
        [x.result() for x in serving]
    counts = Counter(agent.log()["arm"])
    assert tallies(agent) == {x: [counts[x] * (x % 2), counts[x] * (1 - x % 2)] for x in agent.arms}
