import json
import time

import numpy as np
import pytest
from bs4 import BeautifulSoup
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent.access import ledger_of
from ppl_bandits.service import activity, page, status, words
from ppl_bandits.service.upkeep import Upkeep
from tests.server.processes import until


@pytest.fixture
def opened(tmp_path):
    def agent(arms=("a", "b"), model=None, **options):
        model, storage = model or pb.families.Bernoulli(), tmp_path / "agent.db"
        return pb.Agent(model, arms, sampler="exact", storage=storage, seed=0, **options)

    return agent


def shown(agent, notices=(), search=""):
    found = status.of(agent)
    json.dumps(found.to_dict())
    return BeautifulSoup(page.html(found, notices, search), "html.parser")


def headline(agent):
    return shown(agent).select_one("#overview .verdict").text


def test_the_verdict_follows_the_evidence_of_every_process(opened):
    agent, other = opened(), opened()
    assert headline(agent).startswith("No data yet")
    other.decide()
    assert headline(agent).startswith("No rewards yet")
    other.update_batch(["a", "a", "b", "b"], [1, 0, 1, 0], counts=[10, 90, 14, 86])
    assert headline(agent).startswith("No winner yet: “b” leads")
    row = status.of(agent).to_dict()["arms"][0]
    truth = stats.beta(15, 87)
    assert [row["lower"], row["upper"]] == pytest.approx(truth.ppf([0.025, 0.975]), abs=0.008)
    other.update_batch(["a", "a", "b", "b"], [1, 0, 1, 0], counts=[100, 900, 200, 800])
    assert headline(agent).startswith("Clear winner: “b”")


def test_a_status_is_used_again_only_while_nothing_is_stored(opened):
    agent, other = opened(), opened()
    first = status.of(agent)._replace(seconds=3600)
    assert status.renewed(agent, first) is first
    other.decide()
    assert status.renewed(agent, first).decisions == 1


def test_values_are_averaged_over_recent_requests_and_removed_arms_do_not_compete(opened):
    agent, rng = opened(["gone", "a", "b"], pb.families.LinearGaussian()), np.random.default_rng(0)
    assert "none yet" in shown(agent).select_one("#arms").text
    contexts, arms = rng.normal(size=(3000, 2)), np.arange(3000) % 3
    means = (contexts * np.array([[9, 9], [1, 0], [0, 1]])[arms]).sum(axis=1)
    agent.update_batch(np.array(agent.arms)[arms], rng.normal(means), contexts)
    agent.remove_arm("gone")
    for context in [[9.0, 0.0]] * 5 + [[0.0, 1.0], [2.0, 3.0]] * 100:
        agent.decide(context)
    found = status.of(agent)
    # Each weight has a standard error of 0.03.
    assert found.arms["mean"].to_dict() == pytest.approx({"b": 2, "a": 1}, abs=0.25)
    assert (found.averaged_over, found.verdict.arm, found.verdict.stop) == (200, "b", True)
    assert "best arm on average" in headline(agent)


def test_traffic_and_delays_from_a_sample_match_the_whole(opened, monkeypatch):
    agent, end = opened(), 1_800_000_000
    for second in range(300):
        made = agent.decide(among=["a" if second < 100 else "b"], now=end - 300 + second)
        agent.report(made.id, 1, now=end - 300 + second + (5 if second % 4 else 90))
    whole = activity.of(ledger_of(agent), end)
    assert (whole.traffic.start, whole.traffic.step) == (end - 300, 10)
    assert whole.traffic.counts["a"].tolist() == [10] * 10 + [0] * 21
    assert sorted(whole.delays) == [5] * 225 + [90] * 75 and len(whole.recent) == 300

    monkeypatch.setattr(activity, "SAMPLED_EVENTS", 301)
    sample = activity.of(ledger_of(agent), end)
    # One of each two events is taken, so a total of n has the standard error sqrt(n).
    totals = {arm: counts.sum() for arm, counts in sample.traffic.counts.items()}
    assert sample.traffic.is_sample and totals == pytest.approx({"a": 100, "b": 200}, abs=45)
    assert set(sample.delays) == {5, 90}


def test_thousands_of_arms_make_a_short_page_that_can_be_searched(opened):
    agent = opened([f"item {i}" for i in range(5000)])
    agent.update_batch(["item 4321"], [1], counts=[10**6])
    agent.decide(k=2, among=agent.arms[:9])
    found = status.of(agent)
    text = page.html(found, [])
    assert len(text) < 40_000 and "top 20 of 5,000 arms" in text
    assert found.arms.index[0] == "item 4321" and len(found.to_dict()["arms"]) == 5000
    searched = BeautifulSoup(page.html(found, [], "ITEM 4999"), "html.parser")
    assert [x.text for x in searched.select("tbody th")] == ["item 4999"]


@pytest.mark.filterwarnings("ignore::ppl_bandits.forgetting.ChangeWarning")
def test_users_text_stays_text_in_every_part(opened):
    text = '"><marquee>$body{{ 7 * 7 }}'
    agent = opened([text, "b"], forget="auto", name=text)
    agent.update_batch([text] * 400, [0] * 200 + [1] * 200)
    agent.decide(among=[text])
    soup = shown(agent, [page.Notice(time.time(), text, x) for x in (True, False)], text)
    assert not soup.select("marquee") and soup.select_one("input")["value"] == text
    for part in "title", "#overview", "#arms", ".legend", "#activity li", "#health":
        assert text in soup.select_one(part).text


def test_it_says_when_silence_is_not_being_counted(opened, monkeypatch):
    monkeypatch.setattr(words, "_MANY_DECISIONS", 2)
    agent = opened()
    made = [agent.decide() for _ in range(4)]
    assert "default reward" in shown(agent).select_one("#overview").text
    for decision in made[:2]:
        agent.report(decision.id, 1)
    assert "default reward" not in shown(agent).select_one("#overview").text


def test_upkeep_learns_and_expires_unasked(opened):
    agent, other = (opened(timeout=600, default_reward=0) for _ in range(2))
    upkeep = Upkeep(agent, lambda _: None)
    upkeep.start()
    other.decide(now=time.time() - 700)
    other.report(other.decide().id, 1)
    until(lambda: repr(agent) == "<Agent with 2 arms and 2 observations>")
    upkeep.stop()
    assert other.log()["status"].tolist() == ["expired", "reported"]
