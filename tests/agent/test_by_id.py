import copy
import enum
import itertools
import linecache
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from unittest import mock

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb
from benchmarks import truth
from ppl_bandits.smc import deferral
from ppl_bandits.storage import ledger
from tests.checks import assert_follows


def coins(**options):
    return pb.Agent(pb.families.Bernoulli(), ["a", "b"], sampler="exact", seed=0, **options)


def tallies(agent):
    """Each arm's clicks and misses, from the Beta posterior of its matured decisions."""
    return ((agent._now.matured or agent._now.bandit).posteriors.hyper - 1).tolist()


@given(st.lists(st.tuples(st.sampled_from("dddrrrx"), st.integers(0, 7), st.integers(0, 30))))
def test_each_decision_is_counted_once_whatever_the_order(events):
    agent, waiting, settled = coins(timeout=10, default_reward=0), {}, {}
    for kind, id, now in events:
        if kind == "d" and id not in waiting | settled:
            waiting[id] = agent.decide(id=id, now=now).arm, now
        elif kind == "x":
            late = [key for key, (_, began) in waiting.items() if now - began > 10]
            assert agent.expire(now) == len(late)
            settled |= {key: (waiting.pop(key)[0], 0) for key in late}
        elif kind == "r" and id in waiting:
            arm, began = waiting.pop(id)
            settled[id] = arm, 1 * (now - began <= 10)
            assert agent.report(id, 1, now=now) == (now - began <= 10)
        elif kind == "r" and id in settled:
            assert agent.report(id, 1, now=now) is False
        else:
            with pytest.raises(ValueError, match="already a decision|No decision has the id"):
                agent.decide(id=id) if kind == "d" else agent.report(id, 1)
    assert {x.id: (x.arm, x.reward) for x in agent.log().itertuples()} == settled
    assert agent.expire(99) == len(waiting)
    outcomes = [*settled.values(), *((arm, 0) for arm, _ in waiting.values())]
    assert tallies(agent) == [[outcomes.count((arm, x)) for x in (1, 0)] for arm in "ab"]


def offers(context, arm_context, reward, levels):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([levels["time"]]))
    mean = w[context["time"]] * arm_context * context["age"]
    numpyro.sample("spent", dist.Normal(mean, 1), obs=reward["spent"])
    numpyro.deterministic("value", mean)


def test_a_request_is_kept_as_it_was_and_survives_a_save(tmp_path):
    options = {"categories": {"time": 3}, "timeout": timedelta(hours=1), "seed": 0}
    agent = pb.Agent(offers, ["=a", "b", 3], default_reward={"spent": 0}, **options)
    prices, noon = np.array([1.0, 2.0]), datetime(2026, 1, 1, 12)
    made = [
        agent.decide(
            {"time": when, "age": 0.1}, arm_context=prices, among=[3, "=a"], id=id, now=noon
        )
        for id, when in [('<"1">', "dawn"), (2, "dusk"), ("3", None), ("4", "dusk")]
    ]
    prices[:] = 0
    agent.report(2, {"spent": 7}, now=noon)
    agent.save(tmp_path / "agent")
    for twin in (pb.Agent.load(tmp_path / "agent", offers), copy.copy(agent), agent):
        assert twin.report('<"1">', {"spent": 5}, now=noon) and not twin.report(2, {"spent": 7})
        assert twin.expire(noon + timedelta(minutes=61)) == 2
        log, rows = twin.log(), twin._now.bandit.history.take(slice(4))[0]
        assert log[["id", "arm", "probability"]].to_numpy().tolist() == list(map(list, made))
        assert log["reward.spent"].tolist() == [5, 7, 0, 0] and log["age"].eq(0.1).all()
        assert log["context.time"].fillna("").tolist() == ["dawn", "dusk", "", "dusk"]
        assert log["status"].tolist() == ["reported"] * 2 + ["expired"] * 2
        assert rows["context"]["time"].tolist() == [0, 1, 3, 1]
        assert rows["arm_context"].tolist() == [1 + (made[i].arm != 3) for i in range(4)]


def test_a_bad_reward_leaves_the_decision_waiting():
    agent = coins()
    decision = agent.decide()
    with pytest.raises(ValueError, match="The reward 7"):
        agent.report(decision.id, 7)
    assert agent.log().empty and agent.expire() == 0 and agent.report(decision.id, 1)
    with pytest.raises(ValueError, match="default_reward does not suit"):
        coins(timeout=1, default_reward=-1).decide()


def test_with_no_default_an_expired_decision_teaches_nothing():
    agent = coins(timeout=1)
    agent.decide(now=0)
    assert agent.expire(2) == 1 and tallies(agent) == [[0, 0]] * 2
    assert agent.log()["reward"].isna().all()


def test_ids_are_not_repeated_after_a_restart(tmp_path):
    coins().save(tmp_path / "agent")
    assert len({pb.Agent.load(tmp_path / "agent").decide().id for _ in range(2)}) == 2


def test_both_bounds_hold(monkeypatch):
    agent = coins(max_waiting=3, max_log=4, timeout=9**9, default_reward=0)
    with pytest.warns(UserWarning, match="the oldest expire early"):
        for id in range(10):
            agent.decide(id=id)
    assert agent.log()["id"].tolist() == [3, 4, 5, 6] and np.sum(tallies(agent)) == 7
    with pytest.raises(ValueError, match="have left the log"):
        agent.report(0, 1)
    monkeypatch.setattr(ledger, "MAX_TEXT", 250)
    with pytest.warns(UserWarning):
        for letter in "pqr":
            agent.decide(id=100 * letter)
    assert [id[0] for id in agent.waiting()["id"]] == ["q", "r"]


def test_threads_that_report_the_same_ids():
    agent = coins()
    with ThreadPoolExecutor(4) as threads:
        ids = list(threads.map(lambda _: agent.decide().id, range(200)))
        learnt = list(threads.map(lambda id: agent.report(id, 1), pandas.Series(ids).repeat(3)))
    assert sum(learnt) == np.sum(tallies(agent)) == len(agent.log()) == 200


def test_a_default_reward_needs_a_timeout():
    with pytest.raises(ValueError, match="default_reward needs a timeout"):
        coins(default_reward=0)


def noise_by_code(context, reward):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    noise = numpyro.sample("noise", dist.LogNormal(0, 1).expand([3]))
    numpyro.sample("reward", dist.Normal(mean, noise[context["code"]]), obs=reward)
    numpyro.deterministic("value", mean)


LINEAR, NAMED = pb.families.LinearGaussian(), {"x": 1.0, "y": 2.0}


@pytest.mark.parametrize("default", [0, None])
@pytest.mark.parametrize(
    ("model", "good", "bad", "message"),
    [
        (noise_by_code, {"code": 1}, {"code": 7}, "gives the index 7"),
        (LINEAR, NAMED, [1.0, 2.0], "must come in the same form"),
        (LINEAR, [1.0, 2.0], NAMED, "must come in the same form"),
        (LINEAR, NAMED, {"x": 1e200, "y": 2.0}, "is not finite"),
    ],
)
def test_a_request_that_could_not_be_learnt_is_refused(model, good, bad, message, default):
    sampler = "exact" if model is LINEAR else "sgld"
    agent = pb.Agent(model, 2, sampler=sampler, timeout=9, default_reward=default)
    agent.decide(good, now=0)
    with pytest.raises(ValueError, match=message):
        agent.decide(bad, now=0)
    assert agent.report(agent.decide(good, now=0).id, 1, now=0) and agent.expire(99) == 1


def test_text_that_the_model_does_not_read_is_only_logged():
    agent = pb.Agent(noise_by_code, 2)
    agent.report(agent.decide({"user": "=ann", "code": 1}).id, 1)
    agent.report(agent.decide({"code": 2, "page": 3}).id, 1)
    cells = agent.log()[["user", "code", "page"]].astype(object).fillna(0).to_numpy().tolist()
    assert cells == [["=ann", 1, 0], [0, 2, 3]]
    # Text may not drop out of a vector, nor stand for a column that is read.
    for model, context in [
        (truth.logistic, {"x": 1, "town": "n"}),
        (noise_by_code, {"x": 1, "code": "n"}),
    ]:
        with pytest.raises(ValueError, match="Name any columns of text in categories"):
            pb.Agent(model, 2).decide(context)


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the zone cannot be set")
def test_times_mean_what_they_do_in_datetime():
    with mock.patch.dict(os.environ, TZ="EST5"):
        time.tzset()
        agent = coins(timeout=np.timedelta64(10, "m"), default_reward=0)
        times = pandas.Timestamp.now(), np.datetime64(datetime.now()), pandas.Timestamp.now("UTC")
        made = [agent.decide(now=now) for now in times]
    time.tzset()
    assert all(agent.report(x.id, 1) for x in made)
    assert np.ptp([*agent.log()["time"], time.time()]) < 300
    assert (
        agent._ledger.terms.timeout
        == coins(timeout=pandas.Timedelta("10min"))._ledger.terms.timeout
        == 600
    )
    for now in (
        pandas.NaT,
        np.datetime64("NaT", "s"),
        np.timedelta64(1, "s"),
        "noon",
        1000 * time.time(),
    ):
        with pytest.raises(ValueError, match="^now "):
            agent.decide(now=now)
    for timeout in (np.timedelta64("NaT", "s"), pandas.NaT, timedelta(0)):
        with pytest.raises(ValueError, match="timeout must be"):
            coins(timeout=timeout)


def is_interrupted(call, lines):
    """Whether it took more than so many of the package's lines, after which it is interrupted."""
    left = iter(range(lines))

    def trace(frame, event, _):
        if "ppl_bandits" not in frame.f_code.co_filename:
            return None
        # Python itself takes no interrupt between the end of a block and the release of its lock.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and not text.startswith("with ") and next(left, None) is None:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("default", [0, None])
def test_a_call_that_is_interrupted_at_any_line_and_made_again_counts_once(
    default, is_stored, tmp_path
):
    agent = coins(timeout=5, default_reward=default, storage=tmp_path / "db" if is_stored else None)

    def decide(id, now):
        with suppress(ValueError):
            agent.decide(id=id, now=now)

    for lines in itertools.count():
        t = 10 * lines
        calls = [
            partial(decide, t, t),
            partial(decide, t + 1, t + 1),
            partial(agent.report, t + 1, 1, now=t + 2),
            partial(agent.expire, t + 9),
        ]
        interrupted = [(is_interrupted(call, lines), call())[0] for call in calls]
        # Or else no large model in this thread would ever be moved again.
        assert not deferral.is_deciding()
        agent.sync()
        if not any(interrupted):
            break
    assert np.sum(tallies(agent), axis=0).tolist() == [lines + 1, (lines + 1) * (default == 0)]
    assert agent.log()["status"].tolist() == ["expired", "reported"] * (lines + 1) and lines > 200


def test_threads_decide_while_others_report_and_expire():
    agent = pb.Agent(pb.families.Bernoulli(), 2, timeout=100, default_reward=0, seed=0)

    def visit(t):
        made = agent.decide(now=t)
        is_click = t % 10 < 2 + 5 * made.arm and agent.report(made.id, 1, now=t)
        return made.arm, is_click, agent.expire(t - 50)

    with ThreadPoolExecutor(4) as threads:
        arms, clicks, _ = np.transpose(list(threads.map(visit, range(1000))))
    agent.expire(9999)
    assert agent.summary()["pulls"].tolist() == np.bincount(arms).tolist() and arms.mean() > 0.8
    law = stats.beta(1 + arms @ clicks, 1 + arms @ (1 - clicks))
    assert_follows(agent.draw(size=2000)[:, 1], law)


def test_a_log_that_is_cut_short_is_still_a_fair_sample():
    agent = coins(timeout=60, default_reward=0, max_log=100)
    for t in range(300):
        agent.decide(id=t, now=t)
        if t % 2:
            agent.report(t, 1, now=t)
        agent.expire(t)
    agent.expire(999)
    assert agent.log()["id"].tolist() == list(range(200, 300))


def test_a_decision_from_the_future_is_pointed_out():
    agent = coins(timeout=60, default_reward=0)
    agent.decide(id="early", now=10**7)
    with pytest.warns(UserWarning, match="'early' is dated 116 days ahead"):
        agent.expire(0)


def test_a_member_of_an_enumeration_is_one_level_in_deciding_and_learning():
    side = enum.Enum("Side", {"LEFT": "l", "RIGHT": "r"}, type=str)
    agent = pb.Agent(LINEAR, 1, sampler="exact", categories={"side": list(side)})
    for _ in range(30):
        agent.report(agent.decide({"side": side.LEFT}).id, 5.0)
    assert agent.summary({"side": side.LEFT})["lower"].item() > 4
