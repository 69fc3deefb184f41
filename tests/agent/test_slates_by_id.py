"""Slates as decisions, and the model's argument `position`."""

import copy
import pickle
from collections import Counter

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent import lessons
from tests.agent.test_by_id import tallies
from tests.checks import assert_follows

ARMS = ["a", "b", "c", "d"]
LATE = {"timeout": 10, "default_reward": 0}


def stories(**options):
    return pb.Agent(pb.families.Bernoulli(), ARMS, sampler="exact", seed=0, **options)


def fading(position, reward):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    numpyro.sample("reward", dist.Normal(mean - jnp.array([0.0, 2.0, 5.0])[position]), obs=reward)


def rows_of(agent):
    history = (agent._now.matured or agent._now.bandit).history
    data = history.take(slice(history.size))[0]
    return list(zip(data["position"].tolist(), data["reward"].tolist(), strict=True))


@given(st.lists(st.tuples(st.sampled_from("dddrrrrx"), *map(st.integers, [0] * 3, [4, 3, 30]))))
def test_each_arm_of_a_slate_is_counted_once_whatever_the_order(events):
    agent, slates, waiting, settled = stories(**LATE), {}, {}, {}
    for kind, id, place, now in events:
        key = id, ARMS[place]
        if kind == "d" and id not in slates:
            slates[id] = agent.decide(id=id, now=now, k=place or None).arms
            waiting |= {(id, arm): now for arm in slates[id]}
        elif kind == "x":
            late = [key for key, began in waiting.items() if now - began > 10]
            assert agent.expire(now) == len(late)
            settled |= {key: 0 * waiting.pop(key) for key in late}
        elif kind == "r" and key in waiting:
            settled[key] = int(now - waiting.pop(key) <= 10)
            assert agent.report(id, 1, arm=key[1], now=now) == settled[key]
        elif kind == "r" and key in settled:
            assert agent.report(id, 1, arm=key[1], now=now) is False
        else:
            with pytest.raises(ValueError, match=r"already a decision|No decision has|and not '"):
                agent.decide(id=id, k=4) if kind == "d" else agent.report(id, 1, arm=key[1])
    assert {(x.id, x.arm): x.reward for x in agent.log().itertuples()} == settled
    assert {(x.id, x.arm) for x in agent.waiting().itertuples()} == waiting.keys()
    agent.expire(99)
    counts = Counter((arm, x) for (_, arm), x in (dict.fromkeys(waiting, 0) | settled).items())
    assert tallies(agent) == [[counts[arm, x] for x in (1, 0)] for arm in ARMS]


def test_a_slate_has_its_arms_and_chances_by_position_and_still_unpacks():
    agent = stories()
    agent.update_batch(ARMS, [1, 1, 0, 0], counts=[900, 1, 900, 900])
    slate = agent.decide(k=2, among=["a", "b", "c"], id="page")
    assert slate.arms == ["a", "b"]
    assert slate.probabilities == pytest.approx([1, 1], abs=0.02)
    assert tuple(slate) == ("page", "a", slate.probabilities[0])
    assert pickle.loads(pickle.dumps(slate)).arms == copy.copy(slate).arms == slate.arms
    waiting = agent.waiting()
    assert waiting["position"].tolist() == [0, 1]
    assert waiting["probability"].tolist() == slate.probabilities
    assert waiting["among"].tolist() == [["a", "b", "c"]] * 2
    single = agent.decide()
    assert (single.arms, single.probabilities) == ([single.arm], [single.probability])


def test_bad_slates_and_bad_reports_change_nothing():
    agent = stories(**LATE)
    assert sorted(agent.decide(k=9, among=["a", "b"], id=1, now=0).arms) == ["a", "b"]
    for k in (0, -1, 1.5, "2", True):
        with pytest.raises((ValueError, TypeError), match="k must"):
            agent.decide(k=k)
    for arm, reward, cause in [
        (None, 1, "Say which"),
        ("c", 1, "and not 'c'"),
        (["a"], 1, "label of one arm"),
        ("a", 7, "reward 7"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            agent.report(1, reward, arm=arm, now=1)
    assert (len(agent.waiting()), len(agent.log())) == (2, 0)


def test_rows_are_learnt_at_their_positions_and_values_are_those_of_the_first():
    agent = pb.Agent(fading, ["a", "b"], seed=0)
    agent.update_batch(["a"] * 3, [1.0, -1.0, -4.0], positions=[0, 1, 2])
    agent.update("a", -4.0, position=2)
    agent.update("a", 1.0)
    assert_follows(agent.draw(size=2000)[:, 0], stats.norm(5 / 6, 6**-0.5))
    for position, cause in [(-1, "negative"), (0.5, "whole number"), (3, "from 0 to 2")]:
        with pytest.raises(ValueError, match=cause):
            agent.update("a", 0.0, position=position)
        with pytest.raises(ValueError, match=f"Row 1.*{cause}"):
            agent.update_batch(["a", "b"], [0.0, 0.0], positions=[0, position])
    assert rows_of(agent) == [(0, 1), (1, -1), (2, -4), (2, -4), (0, 1)]
    with pytest.raises(ValueError, match="no argument named 'position'"):
        stories().update("a", 1, position=1)


@pytest.mark.parametrize("options", [{}, LATE])
def test_a_slate_that_is_too_long_for_the_model_is_refused(options):
    agent = pb.Agent(fading, ARMS, **options)
    with pytest.raises(ValueError, match="position gives the index 3"):
        agent.decide(k=4)
    assert agent.waiting().empty


def test_a_constant_called_position_is_still_a_constant():
    def model(position, reward):
        numpyro.sample(
            "reward", dist.Normal(numpyro.sample("m", dist.Normal(position))), obs=reward
        )

    agent = pb.Agent(model, 2, arm_params={"position": [0.5, 50.0]}, seed=0)
    slate = agent.decide(k=2)
    assert slate.arms == [1, 0]
    assert agent.report(slate.id, 0.0, arm=0)


@pytest.mark.parametrize("options", [{}, LATE])
def test_a_slate_that_is_partly_reported_survives_a_save(tmp_path, options):
    agent = pb.Agent(fading, ARMS, seed=0, **options)
    slate = agent.decide(k=3, among=ARMS[:3], now=0)
    agent.report(slate.id, 2.0, arm=slate.arms[1], now=1)
    agent.save(tmp_path / "saved")
    loaded = pb.Agent.load(tmp_path / "saved", fading)
    assert loaded.waiting().equals(agent.waiting())
    reported = [loaded.report(slate.id, 3.0, arm=arm, now=2) for arm in slate.arms]
    assert reported == [True, False, True]
    assert sorted(rows_of(loaded)) == [(0, 3), (1, 2), (2, 3)]


def test_processes_share_a_slate_and_a_later_model_learns_its_positions(tmp_path, monkeypatch):
    monkeypatch.setattr(lessons, "_AT_ONCE", 2)
    options = {"storage": tmp_path / "bandit.db", **LATE}
    first, second = stories(**options), stories(**options)
    slate = first.decide({"position": "manager"}, k=3, id=7, now=0)
    assert second.report(7, 1, arm=slate.arms[2], now=1)
    assert not first.report(7, 1, arm=slate.arms[2], now=2)
    assert first.expire(20) == 2
    assert not second.report(7, 1, arm=slate.arms[0], now=3)
    with pytest.raises(ValueError, match="and not"):
        second.report(7, 1, arm=({*ARMS} - {*slate.arms}).pop())
    with pytest.raises(ValueError, match="already a decision"):
        second.decide(id=7, k=4)
    first.update("a", 1, position=1)
    log = second.log()
    assert log["arm"].tolist() == slate.arms
    assert log["position"].tolist() == [0, 1, 2]
    assert log["context.position"].tolist() == ["manager"] * 3
    assert rows_of(pb.Agent(fading, ARMS, **options)) == [(0, 0), (1, 0), (2, 1), (1, 1)]


def test_each_arm_is_learnt_with_its_own_features():
    def model(arm_context, position, reward):
        weight = numpyro.sample("weight", dist.Normal())
        numpyro.sample("reward", dist.Normal(weight * arm_context - position), obs=reward)

    agent = pb.Agent(model, 3, seed=0, **LATE)
    slate = agent.decide(arm_context=np.array([10.0, 11.0, 12.0]), k=3, now=0)
    agent.expire(20)
    data = agent._now.bandit.history.take(slice(3))[0]
    assert data["arm_context"].tolist() == [10 + arm for arm in slate.arms]
    assert data["position"].tolist() == [0, 1, 2]


def test_limits_count_each_arm_and_leave_nothing_behind():
    agent = stories(max_log=4, max_waiting=4)
    with pytest.warns(UserWarning, match="Too many decisions"):
        [agent.decide(id=id, k=3) for id in range(3)]
    assert agent.waiting()["id"].tolist() == [1, 2, 2, 2]
    assert agent.log()["id"].tolist() == [0, 0, 1, 1]
    with pytest.warns(UserWarning, match="Too many decisions"):
        agent.decide(id=3, k=3)
    assert not agent._ledger.knows(0)


def test_text_that_is_not_valid_unicode_does_not_cost_the_log():
    agent = stories()
    agent.report(agent.decide(k=1, id="\ud800").id, 1)
    assert agent.log()[["id", "position", "reward"]].values.tolist() == [["\ud800", 0, 1]]
