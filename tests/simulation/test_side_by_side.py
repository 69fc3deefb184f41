"""Runs on the host: the sampler that serves, with all that a live agent has."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.forgetting import HalfLife, Window
from ppl_bandits.simulation import side_by_side
from ppl_bandits.simulation.simulate import fit_together, play
from ppl_bandits.smc import pool
from tests.checks import SIGMAS, assert_follows, assert_share

GAUSSIAN = pb.families.Gaussian()
WORLD = pb.envs.Gaussian([0.5, 0.0, -1.0])


def endings(agent, env, horizon, runs):
    given = {"horizon": horizon, "runs": runs, "keep": runs, "seed": 0, "progress": False}
    played = play(*fit_together(agent, env), env, **given)
    played.warn()
    return [ending.bandit for ending in played.endings]


def scores(bandit, weights):
    """A served draw of each unit Gaussian arm, standardised by the closed form on its rows."""
    history, rng = bandit.history, np.random.default_rng(bandit.history.pulls)
    rewards, arms = (
        x[: history.size] for x in (history.buffers.data["reward"], history.buffers.arms)
    )
    precisions = 1 + np.bincount(arms, weights, 3)
    means = np.bincount(arms, weights * rewards, 3) / precisions
    return (bandit.served_draws(rng, 8)[..., 0] - means) * precisions**0.5


@pytest.mark.parametrize("sampler", ["sgld", "exact"])
@pytest.mark.parametrize("rule", [None, HalfLife(25), Window(40)], ids=repr)
def test_each_run_ends_with_the_posterior_of_its_own_weighted_rows(rule, sampler):
    agent = pb.Agent(GAUSSIAN, 3, sampler=sampler, forget=rule, seed=0)
    agent.update_batch([0, 1, 2, 2], [0.0, 1.0, 2.0, 3.0], weights=[2.5, 1, 1, 1])
    found = []
    for bandit in endings(agent, WORLD, 330, 60):
        ages = 334 - bandit.history.buffers.clocks[1][: bandit.history.size] if rule else None
        if rule is None:
            weights = np.r_[2.5, np.ones(333)]
        elif isinstance(rule, Window):
            weights = 1.0 * (ages < 40)
            assert weights.sum() == 40
        else:
            weights = np.where(ages == 333, 2.5, 1) * 0.5 ** (ages / 25)
        assert bandit.history.pulls.sum() == 334
        found.append(scores(bandit, weights))
    assert_follows(np.ravel(found), stats.norm())


def live_regret(make, env, horizon, seed):
    agent, rng, lost = make(seed), np.random.default_rng(seed), 0.0
    for t in range(horizon):
        means = env(t)
        agent.update(arm := agent.select(), rng.normal(means[arm]))
        lost += max(means) - means[arm]
    return lost


@pytest.mark.parametrize("forget", [None, HalfLife(20), "auto"], ids=repr)
@pytest.mark.filterwarnings("ignore::ppl_bandits.forgetting.ChangeWarning")
def test_regret_is_that_of_live_agents(forget):
    def make(seed):
        return pb.Agent(GAUSSIAN, 3, forget=forget, floor=0.02, seed=seed)

    means = [[2.0, 0.0, -1.0], [-2.0, 0.0, 1.0]]
    env = pb.envs.Switching([pb.envs.Gaussian(x) for x in means], 60)
    result = pb.simulate(make(0), env, horizon=120, runs=100)
    live = [live_regret(make, lambda t: means[t // 60], 120, seed) for seed in range(30)]
    assert stats.ttest_ind(result.regret[:, -1], live, equal_var=False).pvalue > 1e-4
    if forget == "auto":
        assert 0.8 < result.changes.mean() < 1.5 and result.changes.max() <= 3


def squared(reward):
    m = numpyro.sample("m", dist.Normal(0.3, 1))
    numpyro.sample("reward", dist.Normal(m**2, 1), obs=reward)


def test_two_modes_keep_their_shares_in_every_run_with_no_warning():
    for bandit in endings(pb.Agent(squared, 1), pb.envs.Gaussian([2.0]), 300, 10):
        # The modes are narrow and mirror each other, so only the prior tells them apart.
        positive = 1 / (1 + np.exp(-0.6 * bandit.history.mean_rewards.item() ** 0.5))
        pool = bandit.posteriors.stack.pool(0)
        assert (
            abs(pool.weights @ (pool.z[0] > 0) - positive)
            < SIGMAS * (positive * (1 - positive) / 64) ** 0.5
        )
        (drawn,) = bandit.fresh_draws(np.random.default_rng(0), 1, 2000)
        assert_share(drawn.z.ravel()[::2] > 0, positive)


def guarded(reward, limit):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    numpyro.deterministic("safe", mean < limit)
    numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)


def guarded_world(limit):
    given = {"params": {"mean": [3.0, 0.0, -2.0]}, "arm_params": {"limit": [limit] * 3}}
    return pb.envs.FromModel(guarded, 3, **given)


def test_a_requirement_holds_in_each_run_and_says_in_how_many_none_met_it():
    def make(limit):
        return pb.Agent(guarded, 3, arm_params={"limit": [limit] * 3}, require="safe")

    result = pb.simulate(make(1.0), guarded_world(1.0), horizon=150, runs=20)
    assert (result.pulls.idxmax("arm") == 1).all()
    np.testing.assert_allclose(result.regret[:, -1], result.pulls.values @ [5, 0, 2], rtol=1e-5)
    assert (result.violations == result.pulls[:, 0]).all()
    with pytest.warns(pb.SamplerWarning, match="in 20 of 20 runs: no candidate met"):
        result = pb.simulate(make(-50.0), guarded_world(-50.0), horizon=15, runs=20)
    assert result.pulls.sum("run").idxmax() == 2 and (result.violations == 15).all()
    np.testing.assert_allclose(result.regret[:, -1], result.pulls.values @ [5, 5, 0], rtol=1e-5)
    with pytest.warns(RuntimeWarning, match="does not say which arms meet the requirement"):
        pb.simulate(make(1.0), WORLD, horizon=2)


def test_a_world_of_ones_own_can_say_which_arms_qualify():
    class Own(pb.envs.Gaussian):
        def margins(self, site, world, now):
            return now.means < 1

    agent = pb.Agent(guarded, ["a", "b", "c"], arm_params={"limit": [1.0] * 3}, require="safe")
    world = pb.envs.Switching([Own({"c": 3.0, "a": 0.0, "b": -2.0})] * 2, every=5)
    result = pb.simulate(agent, world, horizon=10, runs=4)
    np.testing.assert_allclose(result.regret[:, -1], result.pulls.values @ [0, 2, 5], rtol=1e-5)


@pytest.mark.parametrize(
    ("policy", "budget", "delay"),
    [("t3c", None, 0), ("uniform", None, 3), ("ids", 60, 0)],
)
def test_identify_names_the_best_arm_that_qualifies(policy, budget, delay):
    agent = pb.Agent(guarded, 3, arm_params={"limit": [1.0] * 3}, require="safe", policy=policy)
    world = pb.envs.Delayed(guarded_world(1.0), delay) if delay else guarded_world(1.0)
    result = pb.identify(agent, world, budget=budget, runs=2 if delay else 6)
    assert (result.answer == 1).all() and result.correct.all() and result.stopped.all()
    assert result.stopping_time.max() < 400


def test_identify_gives_up_once_every_arm_has_failed():
    agent = pb.Agent(guarded, 3, arm_params={"limit": [-5.0] * 3}, require="safe", policy="uniform")
    result = pb.identify(agent, guarded_world(-5.0), runs=2)
    assert not result.stopped.any() and result.stopping_time.max() < 400


def siblings(arm, n_arms, reward):
    shared = numpyro.sample("shared", dist.Normal(0, 1))
    own = numpyro.sample("own", dist.Normal(0, 1).expand([n_arms]))
    numpyro.sample("reward", dist.Normal(shared + own[arm], 1), obs=reward)


@pytest.mark.parametrize("rule", [None, Window(30)], ids=repr)
def test_a_joint_model_with_a_removed_arm_keeps_what_that_taught_it(rule):
    agent = pb.Agent(siblings, list("abc"), forget=rule, seed=0)
    agent.update_batch(["a"] * 10, [4.0] * 10)
    agent.remove_arm("a")
    found = []
    for run, bandit in enumerate(endings(agent, pb.envs.Gaussian([0.0, 1.0]), 25, 40)):
        rows, weights = bandit.history.take(slice(35))
        assert weights.sum() == (30 if rule else 35) and set(rows["arm"][10:]) <= {1, 2}
        x = np.c_[np.ones(35), np.eye(3)[rows["arm"]]]
        covariance = np.linalg.inv((x.T * weights) @ x + np.eye(4))
        mean = covariance @ (x.T * weights) @ rows["reward"]
        shared = bandit.evaluator.sites(bandit.served_draws(np.random.default_rng(run), 16))[
            "shared"
        ]
        found.append((shared - mean[0]) / covariance[0, 0] ** 0.5)
    assert_follows(np.ravel(found), stats.norm())


def test_runs_do_not_share_the_luck_of_the_agents_own_pools():
    agent = pb.Agent(GAUSSIAN, 3, seed=0)
    agent.update_batch([0, 1], [0.3, 0.1])
    chains = [x.posteriors.stack.positions(np.arange(3)) for x in endings(agent, WORLD, 1, 5)]
    assert len(np.unique(chains)) > 0.95 * np.size(chains)


def test_an_executor_changes_no_result(monkeypatch):
    monkeypatch.setattr(side_by_side, "_MOST_RUNS", 4)
    agent = pb.Agent(GAUSSIAN, 3, policy="t3c", forget=HalfLife(50))
    for call, options in [(pb.simulate, {"horizon": 30}), (pb.identify, {"max_rounds": 50})]:
        with ThreadPoolExecutor(2) as executor:
            there = call(agent, WORLD, runs=8, executor=executor, **options)
        assert there.identical(call(agent, WORLD, runs=8, **options))
        assert len(np.unique(there.pulls, axis=0)) > 4


def test_a_run_meets_the_same_world_under_any_sampler_and_among_any_number_of_runs():
    env = pb.envs.FromModel(GAUSSIAN, 3)
    few, many = (
        pb.simulate(
            pb.Agent(GAUSSIAN, 3, sampler=sampler, policy="round-robin", forget=forget),
            env,
            horizon=6,
            runs=runs,
        )
        for sampler, forget, runs in [("exact", None, 3), ("sgld", Window(9), 7)]
    )
    np.testing.assert_allclose(few.regret, many.regret[:3], rtol=1e-5)


def test_simulating_compiles_only_the_world_and_leaves_the_agent_alone(compilations, monkeypatch):
    def model(reward):
        guarded(reward, 1.0)

    agent = pb.Agent(model, 3, seed=0)
    agent.warm_up()
    before = agent.draw(size=5, seed=0)
    compilations.clear()
    pb.simulate(agent, WORLD, horizon=50, runs=11)
    assert set(compilations) <= {"jit(trial_round)", "jit(worlds_of)", "jit(rounds_from)"}

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool, "move", interrupted)
        pb.simulate(agent, WORLD, horizon=50, runs=11)
    np.testing.assert_array_equal(agent.draw(size=5, seed=0), before)


@dataclass(frozen=True)
class Spoilt:
    """From its fourth round on, one thing is wrong."""

    part: str

    def init(self, key):
        return None

    def _value(self, part, t, good):
        return jnp.where((self.part == part) & (t >= 3), jnp.inf, good)

    def round(self, key, world, t):
        means, context = (
            self._value("means", t, jnp.zeros(2)),
            self._value("context", t, jnp.ones(1)),
        )
        return pb.envs.Round(means, context, hidden=t)

    def reward(self, key, world, now, arm):
        return self._value("reward", now.hidden, jax.random.normal(key))


@pytest.mark.parametrize(
    ("part", "cause"),
    [("means", "mean is not finite"), ("context", "context"), ("reward", "reward")],
)
def test_bad_data_are_named_with_their_run_and_round(part, cause):
    with pytest.raises(ValueError, match=f"In run 0, round 4, the environment gave .*{cause}"):
        pb.simulate(pb.Agent(pb.families.LinearGaussian(), 2), Spoilt(part), horizon=9, runs=3)


def test_a_reward_outside_the_support_and_a_job_too_large_are_refused():
    agent = pb.Agent(guarded, 3, arm_params={"limit": [1.0] * 3})
    with pytest.raises(ValueError, match="One run could hold .* Lower horizon"):
        pb.simulate(agent, WORLD, horizon=10**9)
    with pytest.raises(ValueError, match="In run 0, round 1, .* outside the support"):
        pb.simulate(
            pb.Agent(pb.families.Bernoulli(), 3, sampler="exact", forget=Window(9)),
            WORLD,
            horizon=5,
        )


def stopping_times(agent, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = pb.identify(agent, pb.envs.Gaussian([1.0, 0.0, -1.0]), **options)
    assert (result.pulls.sum("arm") == result.stopping_time).all() and result.stopped.all()
    return result


def test_identify_stops_when_exact_sampling_does():
    ours, theirs = (
        stopping_times(pb.Agent(GAUSSIAN, 3, sampler=sampler, policy="t3c"), runs=120)
        for sampler in ("sgld", "exact")
    )
    assert ours.guarantee == "proven" and ours.correct.all()
    assert stats.ks_2samp(ours.stopping_time, theirs.stopping_time).pvalue > 1e-4


def test_identify_from_draws_stops_when_the_compiled_loop_does():
    family = pb.families.NormalInverseGamma()
    ours, theirs = (
        stopping_times(pb.Agent(family, 3, sampler="exact", policy="uniform", forget=rule), runs=60)
        for rule in (Window(10**6), None)
    )
    assert (ours.guarantee, theirs.guarantee) == ("unproven", "approximate")
    assert ours.correct.all()
    assert stats.ttest_rel(ours.stopping_time, theirs.stopping_time).pvalue > 1e-4


@pytest.mark.parametrize("budget", [None, 60])
def test_identify_on_a_model_with_no_closed_form(budget):
    agent = pb.Agent(guarded, 3, arm_params={"limit": [1.0] * 3}, policy="t3c")
    result = stopping_times(agent, runs=12, budget=budget)
    assert result.correct.all()
    assert (result.stopping_time == budget).all() if budget else result.stopping_time.max() < 300


def joint(arm, n_arms, reward):
    mean = numpyro.sample("mean", dist.Normal(0, 3).expand([n_arms]))
    numpyro.sample("reward", dist.Normal(mean[arm], 1), obs=reward)


@pytest.mark.parametrize("rule", [Window(250), HalfLife(200), "auto"], ids=str)
def test_a_removed_arms_rows_count_for_a_joint_posterior_and_for_no_other_arm(rule):
    agent = pb.Agent(joint, 3, policy=pb.policies.UCB(), forget=rule, seed=0)
    agent.update_batch([2] * 200 + [0, 1] * 20, [0.0] * 200 + [2.0, -1.0] * 20)
    agent.remove_arm(2)
    for bandit in endings(agent, pb.envs.Gaussian([2.0, -1.0]), horizon=60, runs=2):
        history = bandit.history
        rows, weights = history.take(slice(history.size))
        # UCB never pulls the worse arm, but "auto" checks it now and then.
        checks = history.pulls[1] - 20
        assert history.pulls.sum() == 100 and checks in range(6 if rule == "auto" else 1)
        np.testing.assert_allclose(history.masses, np.bincount(rows["arm"], weights)[:2])
        np.testing.assert_allclose(history.mean_rewards, [2, -1], atol=0.5)
        assert history.mass(0) == pytest.approx(weights.sum()) and weights.sum() > 150


class KeepsAKey:
    n_draws = 0

    def init(self, n_arms):
        return {"key": jax.random.key(1)}

    def choose(self, key, state, evidence):
        kept, used = jax.random.split(state["key"])
        return {"key": kept}, evidence.best(key, jax.random.uniform(used, evidence.pulls.shape))


def test_a_policys_state_may_hold_a_key(tmp_path):
    agent = pb.Agent(GAUSSIAN, 3, policy=KeepsAKey(), forget=Window(50), seed=0)
    pulls = pb.simulate(agent, WORLD, horizon=30, runs=2).pulls
    served = [agent.select() for _ in range(30)]
    assert (pulls == np.bincount(served)).all()
    agent.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", GAUSSIAN, policy=KeepsAKey())
    assert [loaded.select() for _ in range(20)] == [agent.select() for _ in range(20)]
