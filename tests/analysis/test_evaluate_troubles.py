"""Logs on which a plain interval is wrong, and assumptions that a log shows to be broken."""

import json
import warnings

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb
from benchmarks import bandit_logs
from ppl_bandits._utils._digits import decimals_for, with_interval
from ppl_bandits.evaluation import OverlapWarning

pytestmark = pytest.mark.filterwarnings("error::ppl_bandits.evaluation.OverlapWarning")
LEARNT = "has learnt from rows of this log"


def troubled(name, size=4000, seed=0):
    return pandas.DataFrame(bandit_logs.TROUBLES[name](np.random.default_rng(seed), size)[0])


def clicks(size, seed, rates=0.3):
    return pandas.DataFrame(bandit_logs.two_arms(np.random.default_rng(seed), size, rates)[0])


def noise(size, seed, features=30):
    rng = np.random.default_rng(seed)
    log = pandas.DataFrame(rng.normal(size=(size, features))).add_prefix("x")
    return log.assign(arm=rng.integers(2, size=size), reward=rng.normal(size=size), probability=0.5)


def taught(*logs, **options):
    has_context = "x0" in logs[0]
    family = pb.families.LinearGaussian() if has_context else pb.families.Bernoulli()
    agent = pb.Agent(family, 2, sampler="exact", seed=0, **options)
    for log in logs:
        agent.update_batch(log["arm"], log["reward"], log.filter(like="x") if has_context else None)
    return agent


def assert_recognised(agent, log):
    with pytest.warns(OverlapWarning, match=LEARNT):
        result = pb.evaluate(agent, log)
    assert result.status == "unclear" and result.verdict.startswith("The agent has learnt")
    return result


@pytest.mark.parametrize("name", bandit_logs.TROUBLES)
def test_identical_arms_get_no_verdict_and_an_interval_that_covers(name):
    warnings.simplefilter("ignore", OverlapWarning)
    rng, count, verdicts, misses = np.random.default_rng(0), 80, 0, 0
    for _ in range(count):
        log, truth = bandit_logs.TROUBLES[name](rng, 4000)
        result = pb.evaluate(1, log)
        verdicts += result.status != "unclear"
        misses += not result.lower <= truth <= result.upper
    assert stats.binom.sf(max(verdicts, misses) - 1, count, 0.05) > 1e-3


def test_a_logger_that_soon_settles_on_the_policys_arm_needs_a_wider_margin():
    def margin(share):
        rewards = (np.arange(4000) // 8) % 2
        arms = 1 * (np.arange(4000) % 4 < 4 * share)
        log = {"arm": arms, "reward": rewards, "probability": np.where(arms, share, 1 - share)}
        gain = pb.evaluate(1, log).gain
        return gain.upper - gain.lower

    settling = np.repeat([0.5, 1], [1000, 3000])
    assert margin(settling) > 1.2 * margin(settling[::-1])


def test_a_heavy_customer_is_known_by_the_name_of_a_column_or_by_unit():
    warnings.simplefilter("ignore", OverlapWarning)
    log = troubled("One customer adds 150 orders")
    result = pb.evaluate(1, log)
    assert result.status == "unclear" and "same 'user_id' go together" in result.findings[0]
    renamed = log.rename(columns={"user_id": "household"})
    assert pb.evaluate(1, renamed).status != "unclear"
    assert pb.evaluate(1, renamed, unit="household").gain == result.gain
    # Rows with no id are not one user's, and long ids are not merged.
    long = pandas.array([10**17 + x if x % 2 == 0 else None for x in log["user_id"]], "Int64")
    as_text = log.assign(user_id=[None if pandas.isna(x) else str(x) for x in long])
    assert pb.evaluate(1, as_text).gain == pytest.approx(result.gain)
    with pytest.raises(ValueError, match="no column 'home'"):
        pb.evaluate(1, log, unit="home")


def test_a_clear_gain_is_found_in_spite_of_users_days_and_a_ramp():
    rng, size = np.random.default_rng(1), 8000
    more = {"user_id": rng.integers(900, size=size), "day": np.arange(size) // 500}
    log, _ = bandit_logs.two_arms(rng, size, [0.1, 0.5], np.linspace(0.1, 0.9, size), **more)
    result = pb.evaluate(1, log)
    assert result.status == "better" and result.findings == ()


def test_days_are_read_from_dates_and_from_an_agents_times():
    log = troubled("Days scatter 10 times too much", 7000)
    result, seconds = pb.evaluate(1, log), 86_400 * (20_000 + np.arange(7000) / 500)
    assert "varies over time" in result.findings[0]
    undated = log.drop(columns="day")
    of_agent = undated.assign(time=seconds, matured=True, status="reported")
    dated = undated.assign(date=pandas.to_datetime(seconds, unit="s"))
    for same in (dated, dated.astype({"date": str}), of_agent, of_agent.astype({"time": str})):
        assert pb.evaluate(1, same).gain == pytest.approx(result.gain)
    assert pb.evaluate(1, undated).gain != pytest.approx(result.gain)


def test_wrong_chances_give_no_verdict():
    rng, rates = np.random.default_rng(0), [0.1, 0.3]
    ramped = bandit_logs.two_arms(rng, 4000, rates, np.linspace(0.1, 0.9, 4000))[0]
    even = clicks(4000, 0, rates)
    assert pb.evaluate(1, ramped).status == pb.evaluate(1, even).status == "better"
    for log, cause in [
        (ramped | {"probability": 0.5}, "In part of the log"),
        (even.sort_values("arm"), "not in order of time"),
        (even.assign(probability=0.4), "should average 1"),
        (even.assign(probability=0.6), "never went"),
    ]:
        with pytest.warns(OverlapWarning, match=cause):
            result = pb.evaluate(1, log)
        assert result.status == "unclear" and result.verdict.startswith(result.obstacle)


def test_learnt_rows_are_recognised_however_they_came(tmp_path):
    log, other = noise(1000, 0), noise(1000, 1)
    agent = taught(log)
    assert assert_recognised(agent, log).gain.lower > 0
    agent.save(tmp_path / "agent.zip")
    log.to_csv(tmp_path / "log.csv")
    assert_recognised(
        pb.Agent.load(tmp_path / "agent.zip", pb.families.LinearGaussian()), tmp_path / "log.csv"
    )
    assert_recognised(taught(other, log.sample(100, random_state=0)), log)
    assert_recognised(taught(log, log), log)
    assert_recognised(taught(log, forget=pb.forgetting.Window(300)), log)
    assert pb.evaluate(agent, other).obstacle is None
    with pytest.warns(OverlapWarning, match=LEARNT):
        pb.replay(agent, log[:200])


def test_users_who_return_with_the_same_features_are_not_learnt_rows():
    def visits(seed):
        log = noise(1000, 0, 3).assign(arm=np.random.default_rng(seed).integers(2, size=1000))
        return log.assign(reward=1.0 * (log["x0"] > 0))

    assert pb.evaluate(taught(visits(1)), visits(2)).obstacle is None
    assert_recognised(taught(visits(2).sample(frac=1, random_state=0)[:900]), visits(2))


@pytest.mark.parametrize("rate", [0.3, 0.002])
def test_plain_clicks_are_recognised_by_their_order_or_their_totals(rate):
    log = clicks(3000, 0, rate)
    assert_recognised(taught(clicks(500, 1, rate), log[1000:1600]), log)
    totals = log.groupby(["arm", "reward"]).size().reset_index()
    agent = taught(log[:0])
    agent.update_batch(totals["arm"], totals["reward"], counts=totals[0])
    assert_recognised(agent, log)
    for seed in range(1, 6):
        assert pb.evaluate(taught(clicks(3000, seed, rate)), log).obstacle is None


def test_an_agents_own_log_is_known_by_its_ids_but_anothers_is_not():
    def served(seed):
        rng = np.random.default_rng(seed)
        agent = pb.Agent(pb.families.Bernoulli(), 2, sampler="exact", floor=0.4, seed=seed)
        for t in range(90):
            agent.report(agent.decide(id=t).id, rng.random() < 0.5)
        return agent

    agent = served(0)
    assert_recognised(agent, agent.log())
    assert pb.evaluate(agent, served(1).log()).obstacle is None


def test_levels_and_arms_match_however_they_are_spelt(tmp_path):
    rng = np.random.default_rng(0)
    shops, arms = rng.choice([17, 42], 1500), rng.choice(["no ad", "7"], 1500)
    rewards = 1.0 * ((shops == 17) == (arms == "7")) + rng.normal(0, 0.1, 1500)
    log = pandas.DataFrame({"arm": arms, "reward": rewards, "probability": 0.5, "shop": shops})
    family, options = pb.families.LinearGaussian(), {"categories": {"shop": [17, 42]}}
    agent = pb.Agent(family, ["no ad", 7], sampler="exact", **options)
    agent.update_batch(
        [7 if x == "7" else x for x in arms[:300]], rewards[:300], {"shop": shops[:300]}
    )
    clean = pb.evaluate(agent, log := log[300:])
    assert clean.lower < 1 < clean.upper
    respelt = log.replace({"arm": {"no ad": "no\N{NO-BREAK SPACE}ad", "7": "7.0"}})
    respelt.astype({"shop": float}).to_csv(tmp_path / "log.csv")
    for same in (log.astype({"shop": str}), log.astype({"shop": float}), tmp_path / "log.csv"):
        assert pb.evaluate(agent, same).estimate == pytest.approx(clean.estimate)
    for arm in ("no ad", 7):
        assert pb.evaluate(arm, respelt).estimate == pb.evaluate(arm, log).estimate


def test_both_commands_give_the_readers_notes(run, tmp_path):
    log = clicks(600, 0).assign(matured=True, status="reported").astype({"reward": float})
    log["arm"] = np.where(log["arm"], "New", "new")
    log.loc[:9, ["reward", "status"]] = np.nan, "expired"
    log.loc[595:, "matured"] = False
    log.to_csv(path := tmp_path / "log.csv")
    with pytest.warns(OverlapWarning, match="10 decisions expired|almost alike"):
        notes = pb.evaluate(1.0 * (log["arm"] == "new"), log).findings[-3:]
    assert ["not matured" in notes[0], "expired" in notes[1], "alike" in notes[2]] == [True] * 3
    found = json.loads(run("evaluate", path, "--model=bernoulli", "--json")[1])["findings"]
    assert tuple(found[:3]) == notes


def test_a_rare_click_is_printed_with_its_digits_and_a_wide_interval_with_its_cause(tmp_path):
    log = pandas.DataFrame({"arm": np.arange(600) % 2, "reward": 0, "probability": 0.5})
    log.loc[301, "reward"] = 1
    result = pb.evaluate(1, log)
    result.to_html(tmp_path / "page.html")
    for text in (repr(result), (tmp_path / "page.html").read_text("utf-8")):
        assert "0.0033" in text and "0.0017" in text
    rarer = pb.evaluate(1, log.assign(reward=0))
    assert "far wider" in rarer.findings[0] and "rare rewards" in rarer.findings[0]
    assert pb.evaluate(1, clicks(4000, 0)).findings == ()


def test_digits_by_hand():
    assert with_interval(0.00312, 0.0, 0.0131) == "0.0031 (0.0000 to 0.0131)"
    assert with_interval(0.00312, 0.00284, 0.0034) == "0.00312 (0.00284 to 0.00340)"
    assert with_interval(-1e-9, -1234.5, 1234.5) == "0 (-1,234 to 1,234)"
    assert decimals_for(np.nan, np.nan) == decimals_for(0, np.inf) == 3


@given(st.floats(1e-8, 1e8), st.floats(1e-3, 10))
def test_the_printed_ends_give_an_intervals_width(lower, growth):
    upper = lower * (1 + growth)
    places = decimals_for(lower, upper)
    assert round(upper, places) - round(lower, places) == pytest.approx(upper - lower, rel=0.11)
