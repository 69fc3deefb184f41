"""Weights, decay, half-lives and windows, against the closed form of the weighted posterior."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent.access import snapshot
from ppl_bandits.forgetting import HalfLife, Window
from tests.checks import assert_follows
from tests.pools import pool_of

RULES = [HalfLife(40), Window(90)]


def normal(reward):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)


def weights_under(rule, size):
    ages = np.arange(size)[::-1]
    if isinstance(rule, HalfLife):
        return 0.5 ** (ages / rule.observations)
    return 1.0 * (ages < rule.observations)


def law(rewards, weights):
    precision = 1 + weights.sum()
    return stats.norm(weights @ rewards / precision, precision**-0.5)


def stream(size, seed=0):
    """Two arms whose means jump half way."""
    rng = np.random.default_rng(seed)
    arms = 1 * (rng.random(size) < 0.3)
    return arms, np.where(np.arange(size) < size / 2, 2.0, -1.0) + arms + rng.normal(size=size)


def exact(**options):
    return pb.Agent(pb.families.Gaussian(), 2, sampler="exact", seed=0, **options)


def assert_is_posterior(agent, arms, rewards, weights, rtol=1e-4):
    mean, sd = snapshot(agent)[1].posteriors.hyper
    laws = [law(rewards, weights * (arms == arm)) for arm in range(2)]
    np.testing.assert_allclose(mean[:, 0], [x.mean() for x in laws], rtol, rtol)
    np.testing.assert_allclose(sd[:, 0], [x.std() for x in laws], rtol)


@given(
    st.sampled_from([HalfLife(1), HalfLife(7.5), HalfLife(300), Window(1), Window(50)]),
    st.lists(st.sampled_from([1, 1, 2, 30, 700]), min_size=1, max_size=12),
)
def test_rows_weigh_the_same_however_they_are_batched(rule, lengths):
    (arms, rewards), agent = stream(size := sum(lengths)), exact(forget=rule)
    own = np.random.default_rng(1).uniform(0.5, 3, size)
    for part in np.split(np.arange(size), np.cumsum(lengths)[:-1]):
        if len(part) == 1:
            agent.update(arms[part[0]], rewards[part[0]], weight=own[part[0]])
        else:
            agent.update_batch(arms[part], rewards[part], weights=own[part])
    assert_is_posterior(agent, arms, rewards, own * weights_under(rule, size))
    assert agent.summary()["pulls"].tolist() == np.bincount(arms, minlength=2).tolist()


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("sampler", ["sgld", "nuts"])
def test_draws_follow_the_weighted_posterior(rule, sampler):
    (arms, rewards), agent = stream(400), pb.Agent(normal, 2, sampler=sampler, forget=rule, seed=0)
    agent.update_batch(arms[:150], rewards[:150])
    for arm, reward in zip(arms[150:], rewards[150:], strict=True):
        agent.update(arm, reward)
    for arm, draws in enumerate(agent.draw(size=2000).T):
        assert_follows(draws, law(rewards, weights_under(rule, 400) * (arms == arm)), 0.2)


@pytest.mark.parametrize("rule", [HalfLife(60), Window(100), HalfLife(400), Window(1500)], ids=repr)
def test_the_pools_that_serve_follow_it_too(rule):
    (arms, rewards), scores = stream(size := 4000), []
    agent = pb.Agent(normal, 2, forget=rule, seed=0)
    for t in range(size):
        agent.update(arms[t], rewards[t])
        if t % 4 == 0:
            weights = weights_under(rule, t + 1) * (arms[: t + 1] == 0)
            precision, pool = 1 + weights.sum(), pool_of(agent)
            own = (pool.z[0] - weights @ rewards[: t + 1] / precision) * precision**0.5
            scores.append([pool.weights @ own, pool.weights @ own**2])
    # Some forty independent pools of at least 64 effective chains.
    assert abs(np.mean(scores, axis=0) - [0, 1]).max() < 0.1
    assert abs(np.array(scores)[:, 0]).max() < 0.6


def test_a_regression_with_a_control_variate_forgets():
    def linear(context, reward):
        w = numpyro.sample("w", dist.Normal(0, 1).expand([2]))
        numpyro.sample("reward", dist.Normal(context @ w, 1), obs=reward)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(9000, 2))
    y = np.where(np.arange(9000) < 5000, x @ [1, -1], x @ [-1, 0.5]) + rng.normal(size=9000)
    for rule in (Window(4500), HalfLife(1000)):
        agent, weights = pb.Agent(linear, 1, forget=rule, seed=0), weights_under(rule, 9000)
        for part in np.split(np.arange(9000), range(6000, 9000, 25)):
            agent.update_batch([0] * len(part), y[part], x[part])
        assert pool_of(agent).reference.batch < 1000
        covariance = np.linalg.inv(np.eye(2) + (x.T * weights) @ x)
        mean = covariance @ ((x.T * weights) @ y)
        assert_follows(
            agent.draw([1, 0], size=2000)[:, 0], stats.norm(mean[0], covariance[0, 0] ** 0.5)
        )


@pytest.mark.parametrize("sampler", ["exact", "sgld", "nuts", "laplace"])
def test_weights_and_decay(sampler):
    model = pb.families.Gaussian() if sampler == "exact" else normal
    agent = pb.Agent(model, 2, sampler=sampler, seed=0)
    agent.update_batch([0, 0, 1], [3.0, 1.0, -2.0], counts=[100, 1, 1], weights=[0.25, 1.5, 40])
    agent.decay(0.8)
    agent.decay(0.05)
    agent.update(0, -1.0, weight=0.3)
    draws = agent.draw(size=2000)
    assert_follows(draws[:, 0], law(np.array([3, 1, -1]), np.array([1, 0.06, 0.3])), 0.2)
    assert_follows(draws[:, 1], law(np.array([-2]), np.array([1.6])), 0.2)
    agent.decay(1e-300)
    assert agent._now.size == 0
    assert_follows(agent.draw(size=2000)[:, 1], stats.norm(), 0.2)


class Summing:
    """A plug-in that only ever adds new rows to its sums."""

    def init(self, key, target):
        return np.zeros(2, np.float32)

    def observe(self, key, state, target, rows, new):
        return state + new.sum(
            lambda data, w: (w * (data["reward"] ** np.arange(2)[:, None])).sum(1)
        )

    def draw(self, key, state, target, rows):
        return state, state[1:] / (1 + state[0]), {}


def test_a_plug_in_that_sums_new_rows_forgets_too():
    (arms, rewards), agent = stream(60), pb.Agent(normal, 2, sampler=Summing(), forget=Window(20))
    for arm, reward in zip(arms, rewards, strict=True):
        agent.update(arm, reward)
    means = [law(rewards[40:], 1.0 * (arms[40:] == arm)).mean() for arm in range(2)]
    np.testing.assert_allclose(agent.draw()[0], means, 1e-5)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_totals_have_no_order_among_them(rule):
    agent = exact(forget=rule)
    agent.update_batch([0, 0, 1], [1.0, 0.0, 5.0], counts=[20, 80, 50])
    agent.update(1, 2.0)
    shared = weights_under(rule, 151)[:-1].mean()
    weights = np.array([20 * shared, 80 * shared, 50 * shared, 1])
    assert_is_posterior(agent, np.array([0, 0, 1, 1]), np.array([1, 0, 5, 2]), weights)


def test_an_outlier_leaves_no_trace():
    agent = exact(forget=Window(3))
    for reward in (0.1, 1e17, 0.2, 0.3, 0.4):
        agent.update(0, reward)
    assert_is_posterior(agent, np.zeros(3), np.array([0.2, 0.3, 0.4]), np.ones(3))


@pytest.mark.parametrize(
    ("rule", "most"),
    [(HalfLife(10), 456), (Window(100), 356), (pb.forgetting.Adaptive(max_observations=100), 356)],
    ids=repr,
)
def test_memory_is_bounded(rule, most):
    agent, rng = exact(forget=rule), np.random.default_rng(0)
    for _ in range(1500):
        agent.update(agent.select(), rng.normal())
        assert agent._now.size <= most + 1
    agent.update_batch([0] * 3000, rng.normal(size=3000))
    assert agent._now.size <= most + 1


@pytest.mark.parametrize("forget", [*RULES, "auto"], ids=repr)
@pytest.mark.parametrize("sampler", ["exact", "sgld"])
@pytest.mark.filterwarnings("ignore::ppl_bandits.forgetting.ChangeWarning")
def test_a_saved_agent_forgets_as_it_would_have(forget, sampler, tmp_path):
    def play(agent, rounds):
        for t in rounds:
            arm = agent.select()
            agent.update(arm, noise[t] + 3 * (arm == t // 200 % 2))
            yield arm

    noise = np.random.default_rng(0).normal(size=700)
    agent = pb.Agent(pb.families.Gaussian(), 2, sampler=sampler, forget=forget, seed=0)
    list(play(agent, range(333)))
    agent.save(tmp_path / "agent")
    twin = pb.Agent.load(tmp_path / "agent")
    assert list(play(agent, range(333, 700))) == list(play(twin, range(333, 700)))
    assert twin.changes().equals(agent.changes()) and len(twin.changes()) >= (forget == "auto")
    np.testing.assert_allclose(twin.draw(seed=0), agent.draw(seed=0), 1e-4)


def test_diagnose_judges_by_the_weighted_posterior():
    (arms, rewards), agent = stream(400), pb.Agent(normal, 2, forget=HalfLife(40), seed=0)
    agent.update_batch(arms, rewards)
    right = law(rewards, weights_under(HalfLife(40), 400) * (arms == 0))
    for reference in ("nuts", pb.families.Gaussian()):
        report = pb.diagnose(agent, reference=reference, draws=2000, seed=0)
        assert report.ok
        assert_follows(report.tree["reference"]["mean"].values[..., 0].ravel(), right, 0.6)


def test_no_verdict_is_proven():
    agent = exact(forget=Window(500))
    agent.update_batch([0, 1] * 400, [1.0, 0.0] * 150 + [0.0, 1.0] * 250)
    verdict = agent.best_arm()
    assert (verdict.arm, verdict.stop, verdict.guarantee) == (1, True, "unproven")
    with pytest.raises(ValueError, match="No threshold is proven"):
        agent.best_arm(threshold="proven")
    with pytest.raises(ValueError, match="No threshold is proven"):
        pb.identify(agent, pb.envs.Gaussian([0, 1]), threshold="proven")


@pytest.mark.parametrize("policy", ["ucb", "t3c"])
def test_other_policies_see_the_weighted_rows(policy):
    agent = exact(forget=Window(400), policy=policy)
    agent.add_arm(2)
    agent.update_batch([0, 1, 2] * 300, [9.0, 0.0, 0.5] * 100 + [-9.0, 0.0, 0.5] * 200)
    assert 0 not in agent.select_batch(size=20)


@pytest.mark.parametrize("weight", [0, -1.0, np.nan, np.inf, "heavy", 1e300])
def test_a_bad_weight_changes_nothing(weight):
    agent = exact()
    with pytest.raises(ValueError, match="weight|at most"):
        agent.update(0, 1.0, weight=weight)
    with pytest.raises(ValueError, match="weight|at most"):
        agent.update_batch([0, 1], [1.0, 1.0], weights=[1, weight])
    assert agent.summary()["pulls"].sum() == 0 and agent.best_arm().guarantee == "proven"


@pytest.mark.parametrize(
    "call",
    [
        lambda: exact(forget="yes"),
        lambda: HalfLife(0),
        lambda: Window(2.5),
        lambda: exact().decay(0),
        lambda: exact().decay(1.5),
    ],
)
def test_bad_settings_are_refused(call):
    with pytest.raises(ValueError, match="must be"):
        call()


@pytest.mark.filterwarnings("ignore::ppl_bandits.SamplerWarning")
def test_a_pool_leaves_a_wall_soon_after_the_row_that_put_it_there():
    def bounded(reward):
        high = numpyro.sample("high", dist.LogNormal(0, 1))
        numpyro.sample("reward", dist.Uniform(0, high), obs=reward)

    agent = pb.Agent(bounded, 1, forget=Window(100), seed=0)
    agent.update_batch([0] * 100, [5, *np.linspace(0, 1, 99)])
    assert np.exp(pool_of(agent).z).min() > 4.99
    for _ in range(7):
        agent.update(0, 0.5)
    assert np.exp(np.median(pool_of(agent).z)) == pytest.approx(1, abs=0.05)
