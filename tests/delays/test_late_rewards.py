"""Agents whose rewards come late, with every feature that reads rewards."""

import copy
import warnings
from itertools import islice

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.late_traffic import geometric, in_time, served
from models import hierarchical_clicks
from ppl_bandits.evaluation import OverlapWarning
from tests.checks import SIGMAS, assert_follows, law_on


def clicks(arms, timeout, sampler="exact", model=None, seed=0, **options):
    options |= {"sampler": sampler, "timeout": timeout, "default_reward": 0, "seed": seed}
    return pb.Agent(model or pb.families.Bernoulli(), arms, **options)


def play(agent, rates, delays, rounds, seed=0):
    return list(islice(served(agent, rates, geometric(delays), seed), rounds))


def assert_near(table, rates):
    errors = (table["upper"] - table["lower"]) / 2 / 1.96
    assert (abs(table["mean"] - rates) < SIGMAS * errors).all()


@pytest.mark.parametrize("sampler", ["exact", "sgld", "laplace"])
def test_a_slow_arm_is_not_taken_for_a_worse_one(sampler):
    rates, delays = [0.2, 0.3], [10, 300]
    agent = clicks(2, 1200, sampler, policy="uniform")
    play(agent, rates, delays, 1000)
    table = agent.summary()
    assert_near(table, in_time(rates, delays, 1200))
    assert (table["upper"] - table["lower"] < 0.35).all()
    assert table["pulls"].sum() == len(agent.log()) == 1000 - len(agent.waiting())
    assert repr(agent).endswith(f" {len(agent.log())} observations>")


def test_intervals_cover_before_any_decision_has_timed_out():
    rates, delays, covered = [0.6, 0.3], [100, 100], []
    for seed in range(25):
        play(agent := clicks(2, 600, seed=seed), rates, delays, 200, seed)
        table, true = agent.summary(), in_time(rates, delays, 600)
        covered += ((table["lower"] < true) & (true < table["upper"])).tolist()
    # The two arms of a run share the estimate of their delays.
    assert np.mean(covered) > 0.95 - SIGMAS * (0.95 * 0.05 / 25) ** 0.5


@pytest.mark.parametrize("sampler", ["exact", "sgld"])
def test_regret_is_far_below_that_of_waiting_for_the_timeout(sampler):
    env = pb.envs.Delayed(pb.envs.Bernoulli([0.6, 0.4]), 50)
    result = pb.simulate(clicks(2, 2000, sampler), env, horizon=1000, runs=3)
    # Uniform play has 100.
    assert result.regret[:, -1].mean() < 30 and (result.pulls.sum("arm") == 1000).all()


@pytest.mark.parametrize("forget", [None, pb.forgetting.HalfLife(150), pb.forgetting.Window(300)])
def test_served_pools_follow_their_weighted_rows(forget):
    agent, scores = clicks(2, 300, "sgld", forget=forget, policy="thompson", floor=0.2), []
    for t, _ in enumerate(islice(served(agent, [0.5, 0.3], geometric([60, 60]), 0), 1500)):
        history = agent._now.bandit.history
        alpha, beta = 1 + history.reward_sums, 1 + history.observed - history.reward_sums
        z = agent._now.bandit.served_draws(np.random.default_rng(t), 1)[0, :, 0]
        scores.append(special.ndtri(special.betainc(alpha, beta, special.expit(z))))
    # Successive draws come from a few dozen pools of 256 chains.
    for own in np.transpose(scores):
        assert_follows(own, stats.norm(), correlation=0.2)


def test_pools_with_a_control_variate_follow_their_rows():
    rng, agent = np.random.default_rng(0), clicks(1, 400, "sgld", truth.logistic)
    x = rng.normal(size=(6000, 1))
    converts = rng.random(6000) < special.expit(x[:, 0])
    agent.update_batch([0] * 5000, converts[:5000], x[:5000])
    for t in range(1000):
        agent.decide(x[5000 + t], id=t, now=t)
        if t >= 30 and converts[4970 + t]:
            agent.report(t - 30, 1, now=t)
        agent.expire(t)
    bandit, grid = agent._now.bandit, np.linspace(0.7, 1.3, 600)
    assert bandit.posteriors.stack.pool(0).reference and agent._now.matured
    rows, weights = bandit.history.take(slice(bandit.history.size))
    logs = -np.logaddexp(0, np.outer(grid, rows["context"][:, 0] * (1 - 2 * rows["reward"])))
    (drawn,) = bandit.fresh_draws(rng, 1, 2000)
    assert_follows(drawn.z.ravel(), law_on(grid, logs @ weights - grid**2 / 2))


def test_equal_arms_give_no_winner_though_one_converts_sooner():
    env = pb.envs.Delayed(pb.envs.Bernoulli([0.5, 0.5]), [1, 40])
    agent, options = clicks(2, 400, policy="uniform"), {"look_every": 10, "runs": 3}
    result = pb.identify(agent, env, delta=0.05, max_rounds=700, **options)
    assert not result.stopped.any() and result.guarantee == "proven"
    env = pb.envs.Delayed(pb.envs.Bernoulli([0.2, 0.7]), [1, 40])
    result = pb.identify(agent, env, delta=0.05, max_rounds=700, **options)
    assert result.stopped.all() and result.correct.all() and (result.stopping_time > 400).all()
    assert (result.pulls.sum("arm") == result.stopping_time).all()


def test_identify_by_draws_and_on_a_budget():
    env = pb.envs.Delayed(pb.envs.Bernoulli([0.1, 0.8]), 5)
    agent = clicks(2, 60, "sgld", hierarchical_clicks.model, policy="uniform")
    assert pb.identify(agent, env, delta=0.05, max_rounds=600).correct.all()
    assert pb.identify(clicks(2, 999, policy="uniform"), env, budget=100, runs=3).correct.all()


def test_a_verdict_reads_only_matured_decisions():
    agent = clicks(2, 1000, policy="uniform")
    play(agent, [0.9, 0.1], [1, 1], 300)
    verdict = agent.best_arm()
    assert not verdict.stop and verdict.young > 290 and "have not matured" in str(verdict)
    agent.expire(2000)
    verdict = agent.best_arm()
    assert (verdict.arm, verdict.stop, verdict.guarantee, verdict.young) == (0, True, "proven", 0)


def test_late_rewards_pass_for_no_change_and_hide_none():
    steady = pb.envs.Bernoulli([0.3, 0.5])
    agent, sizes = clicks(2, 200, forget="auto"), {"horizon": 1500, "runs": 2}
    assert not pb.simulate(agent, pb.envs.Delayed(steady, 30), **sizes).changes.any()
    changing = pb.envs.Switching([steady, pb.envs.Bernoulli([0.3, 0.02])], every=600)
    result = pb.simulate(agent, pb.envs.Delayed(changing, 30), **sizes)
    assert result.changes.all() and (result.pulls.sel(arm=0) > 500).all()


@pytest.mark.parametrize("forget", [pb.forgetting.HalfLife(100), pb.forgetting.Window(150), None])
def test_young_decisions_are_forgotten_like_any_others(forget):
    agent, rng = clicks(1, 10**4, forget=forget), np.random.default_rng(0)
    for t in range(1200):
        agent.decide(id=t, now=t)
        if rng.random() < (0.8 if t < 500 else 0.2):
            agent.report(t, 1, now=t)
        if t == 499 and forget is None:
            agent.decay(0.001)
    before = agent.summary(seed=0)
    assert_near(before, 0.2)
    agent.expire(10**5)
    np.testing.assert_allclose(agent.summary(seed=0).iloc[:, 1:4], before.iloc[:, 1:4], atol=0.01)


def sales(reward):
    rate, size = numpyro.sample("rate", dist.Beta(1, 1)), numpyro.sample("size", dist.Normal(0, 3))
    numpyro.sample("bought", dist.Bernoulli(rate), obs=reward["bought"])
    with numpyro.handlers.mask(mask=reward["bought"] == 1):
        numpyro.sample("amount", dist.Normal(size, 1), obs=reward["amount"])
    numpyro.deterministic("value", rate * size)
    numpyro.deterministic("safe", rate < 0.5)


class Shop:
    def init(self, key):
        return None

    def round(self, key, world, t):
        return pb.envs.Round(np.array([0.3 * 2, 0.8 * 2]))

    def reward(self, key, world, now, arm):
        bought = dist.Bernoulli(0.3 + 0.5 * arm).sample(key)
        return {"bought": bought, "amount": 2.0 * bought}


def test_a_guardrail_holds_while_rewards_are_late():
    """On the early rewards alone, both rates would seem to be near 1."""
    default = {"bought": 0, "amount": 0}
    agent = pb.Agent(sales, 2, require="safe", timeout=2000, default_reward=default)
    assert pb.simulate(agent, pb.envs.Delayed(Shop(), 30), horizon=700).pulls[0, 0] > 500


def test_zeros_that_are_reported_sooner_than_conversions_do_not_bias_the_rate():
    agent, rng, coming = clicks(1, 2000), np.random.default_rng(0), {}
    for t in range(1500):
        agent.decide(id=t, now=t)
        reward = int(rng.random() < 0.5)
        coming.setdefault(t + reward * int(rng.geometric(1 / 300)), []).append((t, reward))
        for id, reward in coming.pop(t, ()):
            agent.report(id, reward, now=t)
    assert_near(table := agent.summary(), 0.5)
    assert table["upper"].item() < 0.6


def test_silence_counts_as_time_passes_even_with_no_other_news():
    agent = clicks(["a", "b"], 10**5)
    for t in range(200):
        agent.decide(among=["a"], id=t, now=t)
        if t % 2:
            agent.report(t, 1, now=t + 0.5)
    for _ in range(200):
        agent.decide(among=["b"], now=200)
    assert {agent.decide(now=900).arm for _ in range(20)} == {"a"}


def test_evaluate_reads_only_matured_decisions(tmp_path):
    agent, rng = clicks(2, 1000, policy="uniform"), np.random.default_rng(0)
    for t in range(2000):
        agent.decide(id=t, now=t)
        if rng.random() < 0.2:
            agent.report(t, 1, now=t)
        if t == 900:
            with pytest.raises(ValueError, match="none of its decisions has matured"):
                pb.evaluate(0, agent.log()[~agent.log()["matured"]])
    agent.expire(2000)
    (log := agent.log()).to_csv(tmp_path / "log.csv")
    error = SIGMAS * (0.2 * 0.8 / 1000) ** 0.5
    assert log["reward"].mean() > 0.2 + 2 * error
    for given in (log, tmp_path / "log.csv"):
        result = pb.evaluate(0, given)
        assert abs(result.logged - 0.2) < error and "have not matured" in result.findings[-1]
    assert pb.evaluate(1.0 * (log["arm"] == 0), log).estimate == pytest.approx(result.estimate)


def test_with_no_default_and_most_rewards_missing_there_is_no_verdict(run, tmp_path):
    agent = pb.Agent(
        pb.families.Gaussian(), 2, sampler="exact", policy="uniform", timeout=5, seed=0
    )
    for t in range(900):
        made = agent.decide(now=t)
        if t % 3 == 0:
            agent.report(made.id, 3.0 * made.arm, now=t)
    assert not (verdict := agent.best_arm()).stop and "Most rewards are missing" in str(verdict)
    with pytest.warns(UserWarning, match="Most rewards are missing"):
        agent.expire(999)
    assert not agent.best_arm().stop
    with pytest.warns(OverlapWarning, match="Most rewards are missing"):
        result = pb.evaluate(1, agent.log())
    assert result.status == "unclear" and result.verdict.startswith("Most rewards are missing")
    agent.log().to_csv(path := tmp_path / "log.csv")
    _, out, _ = run("analyze", path, "--arm=arm", "--reward=reward", "--model=gaussian", "--json")
    assert "but most rewards are missing" in out and "600 decisions expired" in out


@pytest.mark.parametrize("model", [None, hierarchical_clicks.model])
def test_arms_change_while_decisions_wait(model):
    agent, rates = clicks(2, 400, "sgld", model, floor=0.2), [0.2, 0.4, 0.7]
    traffic = served(agent, rates, geometric([20] * 3), 0)
    list(islice(traffic, 300))
    agent.add_arm(2)
    agent.remove_arm(0)
    assert set(islice(traffic, 400)) == {1, 2}
    agent.add_arm(0)
    assert_near(agent.summary(), rates)


@pytest.mark.parametrize(
    ("sampler", "forget"), [("exact", "auto"), ("sgld", None), ("sgld", pb.forgetting.HalfLife(99))]
)
def test_a_seeded_agent_resumes_exactly_and_looking_changes_nothing(sampler, forget, tmp_path):
    def carried_on(agent):
        made = []
        for t in range(300, 450):
            made.append(agent.decide(id=t, now=t))
            agent.report(t - 40, t % 3 == 0, now=t)
            agent.expire(t)
        return made

    agent, twin = (clicks(2, 120, sampler, forget=forget) for _ in range(2))
    with warnings.catch_warnings(action="ignore", category=pb.forgetting.ChangeWarning):
        for own in (agent, twin):
            play(own, [0.3, 0.4], [30, 30], 250)
            for t in range(250, 300):
                own.decide(id=t, now=t)
                if own is agent:
                    agent.waiting(), agent.draw(), copy.copy(agent)
        agent.summary(), agent.best_arm(), agent.probabilities(), agent.save(tmp_path / "agent")
        others = [pb.Agent.load(tmp_path / "agent"), copy.copy(agent), agent]
        expected = carried_on(twin)
        for other in others:
            found = carried_on(other)
            assert [x.arm for x in found] == [x.arm for x in expected]
            np.testing.assert_allclose([x[2] for x in found], [x[2] for x in expected], 1e-6)


def test_an_unseeded_agent_is_loaded_with_its_young_decisions_and_fresh_draws(tmp_path):
    agent = clicks(2, 500, seed=None, max_log=5)
    play(agent, [0.3, 0.3], [30, 30], 400)
    agent.save(tmp_path / "agent")
    loaded = [pb.Agent.load(tmp_path / "agent") for _ in range(4)]
    np.testing.assert_allclose(loaded[0].draw(size=9, seed=0), agent.draw(size=9, seed=0))
    assert len({x._now.streams.acting.random() for x in loaded}) == 4
    assert loaded[0]._now.bandit.history.observed.sum() > 300


def test_bad_delays():
    env = pb.envs.Bernoulli({"a": 0.1, "b": 0.2})
    for delay in (0.5, np.nan, [[1]]):
        with pytest.raises(ValueError, match="mean_delay"):
            pb.envs.Delayed(env, delay)
    with pytest.raises(ValueError, match="2 arms, but there are 3 delays"):
        pb.simulate(clicks(["a", "b"], 9), pb.envs.Delayed(env, [1, 2, 3]), horizon=9)
    with pytest.raises(TypeError, match="around the whole"):
        pb.envs.Switching([pb.envs.Delayed(env, 2)], 10)
    for delays in ([1, 9], {"b": 9, "a": 1}):
        assert pb.envs.Delayed(env, delays)._for_arms(("b", "a")).tolist() == [9, 1]
