"""An agent changes to float64 by itself where float32 is too coarse, and nowhere else."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent.access import experiment_of
from tests.checks import assert_follows

EPOCH = 1.8e9


def trend(context, reward):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    numpyro.sample("reward", dist.Normal(slope * (context - EPOCH) / 60, 1), obs=reward)


def offset(reward, level, noise):
    """Its parameter is near 0 whatever the level, so only its arithmetic can be coarse."""
    shift = numpyro.sample("shift", dist.Normal(0, 10))
    numpyro.sample("reward", dist.Normal(level + noise * shift, noise), obs=reward)


def a_minute(size, seed=0):
    rng = np.random.default_rng(seed)
    times = EPOCH + rng.uniform(0, 60, size)
    return times, 2 * (times - EPOCH) / 60 + rng.normal(size=size)


def law_of_slope(times, rewards):
    x = (times - EPOCH) / 60
    precision = x @ x + 0.01
    return stats.norm(x @ rewards / precision, precision**-0.5)


def slopes(agent, arm=0):
    return agent.draw(EPOCH + 60, size=2000, seed=0)[:, arm]


def is_float64(agent):
    return experiment_of(agent).setup.is_float64


@pytest.fixture(autouse=True)
def leaves_the_setting_of_jax_alone():
    yield
    assert jnp.ones(1).dtype == np.float32


@pytest.mark.parametrize("streamed", [False, True])
def test_unix_times_keep_their_digits(streamed):
    agent, (times, rewards) = pb.Agent(trend, 1, seed=0), a_minute(200)
    if streamed:
        for time, reward in zip(times, rewards, strict=True):
            agent.update(0, reward, time)
    else:
        agent.update_batch(iter([0] * 200), rewards, times)
    assert_follows(slopes(agent), law_of_slope(times, rewards))


def test_a_request_keeps_its_digits_before_any_row():
    assert_follows(slopes(pb.Agent(trend, 1, seed=0)), stats.norm(0, 10))


@pytest.mark.parametrize(
    ("level", "noise", "is_coarse"),
    [(100.1, 1.0, False), (5e4, 2e4, False), (1e6, 1.0, True), (3e7, 1.0, True), (1e7, 1e-3, True)],
)
def test_rewards_at_any_level(level, noise, is_coarse):
    agent = pb.Agent(offset, 1, arm_params={"level": [level], "noise": [noise]}, seed=0)
    shifts = np.random.default_rng(0).normal(2, 1, 1000)
    agent.update_batch([0] * 1000, level + noise * shifts)
    found = (agent.draw(size=2000)[:, 0].astype(float) - level) / noise
    assert_follows(found, stats.norm(shifts.sum() / 1000.01, 1000.01**-0.5))
    assert is_float64(agent) == is_coarse


def test_rows_that_were_learnt_in_float32_get_their_digits_back():
    constants = {"level": [3000.0], "noise": [0.1]}
    agent = pb.Agent(offset, 1, arm_params=constants, forget=pb.forgetting.Window(10**12), seed=0)
    # float32 rounds it by half a unit in its last place, which is 39 sd in the end.
    reward = 3000 + 2.0**-13 * 0.99
    agent.update(0, reward)
    assert not is_float64(agent)
    agent.decay(1e-5)
    agent.update_batch([0], [reward], counts=[10**9])
    assert experiment_of(agent).running.history.row(0)["reward"] == reward
    assert_follows(agent.draw(size=2000)[:, 0], stats.norm(reward, 0.1 / 10**4.5))


def test_a_billion_counted_observations():
    agent = pb.Agent(pb.families.Bernoulli(), 1, seed=0)
    agent.update_batch([0, 0], [1, 0], counts=[3 * 10**8, 7 * 10**8])
    assert_follows(agent.draw(size=2000)[:, 0], stats.beta(3e8 + 1, 7e8 + 1))


def test_a_count_that_was_whole_only_in_float32_stays_so():
    agent = pb.Agent(pb.families.Poisson(), 1, sampler="laplace", seed=0)
    agent.update(0, 0.1 * 3 * 10)
    agent.update_batch([0], [3], counts=[10**9])
    assert is_float64(agent)
    assert_follows(agent.draw(size=2000)[:, 0], stats.norm(3, (3 / 1e9) ** 0.5))


def test_rewards_beyond_the_range_of_float32():
    def spend(reward):
        middle = numpyro.deterministic("value", numpyro.sample("middle", dist.Normal(0, 100)))
        numpyro.sample("reward", dist.LogNormal(middle, 1), obs=reward)

    for reward in (1e-40, 1e-60, 1e40):
        agent = pb.Agent(spend, 1, seed=0)
        agent.update(0, 1.0)
        agent.update(0, reward)
        law = stats.norm(np.log(reward) / 2.0001, 2.0001**-0.5)
        assert_follows(agent.draw(size=2000)[:, 0], law)


def test_a_value_beyond_the_range_of_float32():
    def compounded(reward):
        rate = numpyro.sample("rate", dist.Normal(0, 100))
        numpyro.sample("reward", dist.Normal(rate, 1), obs=reward)
        numpyro.deterministic("value", jnp.exp(rate))

    agent = pb.Agent(compounded, 1, seed=0)
    assert_follows(np.log(agent.draw(size=2000)[:, 0]), stats.norm(0, 100))
    assert not is_float64(agent)
    assert agent.select_batch(size=100) == [0] * 100 and is_float64(agent)


def test_a_refused_row_leaves_the_precision_alone():
    agent = pb.Agent(offset, 1, arm_params={"level": [0.0], "noise": [1.0]}, seed=0)
    with pytest.raises(ValueError, match="not finite"):
        agent.update(0, 1e200)
    assert not is_float64(agent)


@pytest.mark.parametrize("sampler", ["laplace", "exact"])
def test_other_samplers_and_their_copies(sampler, tmp_path):
    family = pb.families.Gaussian(prior_mean=1e7, prior_sd=1.0, noise_sd=1e-3)
    agent = pb.Agent(family, 1, sampler=sampler, seed=0)
    rewards = 0.25 + np.random.default_rng(0).normal(0, 1e-3, 100)
    agent.update_batch([0] * 100, 1e7 + rewards)
    agent.save(tmp_path / "agent")
    copies = pb.Agent.load(tmp_path / "agent"), pickle.loads(pickle.dumps(agent))
    draws = agent.draw(size=1000, seed=0)[:, 0]
    assert_follows(draws - 1e7, stats.norm(rewards.mean(), 1e-4))
    for other in (*copies, copy.deepcopy(agent)):
        assert np.array_equal(other.draw(size=1000, seed=0)[:, 0], draws)


def test_a_saved_agent_keeps_its_digits_and_its_precision(tmp_path):
    agent = pb.Agent(offset, 1, arm_params={"level": [0.0], "noise": [1.0]}, seed=0)
    agent.update_batch([0, 0], [0.5, 0.1])
    agent.save(tmp_path / "agent")
    agent = pb.Agent.load(tmp_path / "agent", offset)
    assert not is_float64(agent)
    agent.add_arm(1, level=1e7, noise=1e-3)
    agent.update(1, 1e7)
    assert experiment_of(agent).running.history.row(1)["reward"] == 0.1
    agent.save(tmp_path / "agent")
    loaded = pickle.loads(pickle.dumps(pb.Agent.load(tmp_path / "agent", offset)))
    assert np.array_equal(loaded.draw(size=9), agent.draw(size=9))
    assert loaded.posterior(20, 1).posterior["shift"].dtype == np.float64


@pytest.mark.parametrize("is_stored", [False, True])
def test_late_rewards_and_storage(is_stored, tmp_path):
    options = {"timeout": 100, "default_reward": 0.0, "example": {"context": 0.0}, "seed": 0}
    options["storage"] = tmp_path / "agent.db" if is_stored else None
    agent, (times, rewards) = pb.Agent(trend, 1, **options), a_minute(40)
    # float32 holds this one exactly, so the agent changes while it is waiting.
    agent.decide(EPOCH, id="waiting", now=0)
    agent.update(0, 0.5, EPOCH)
    assert not is_float64(agent)
    ids = [agent.decide(time, now=0).id for time in times]
    for id, reward in zip(ids, rewards, strict=True):
        assert agent.report(id, reward, now=1)
    assert agent.expire(now=200) == 1
    for own in [agent] + [pb.Agent(trend, 1, **options) for _ in range(2 * is_stored)]:
        assert_follows(slopes(own), law_of_slope(times, rewards))


def test_threads_go_on_while_it_changes():
    agent, (times, rewards) = pb.Agent(trend, 2, example={"context": 0.0}, seed=0), a_minute(60)
    agent.update(1, 0.0, EPOCH)
    with ThreadPoolExecutor(3) as pool:
        learning = pool.submit(list, map(agent.update, [0] * 60, rewards, times))

        def meanwhile(call):
            while not learning.done():
                call(EPOCH)

        for future in [*(pool.submit(meanwhile, x) for x in (agent.select, agent.draw)), learning]:
            future.result()
    assert_follows(slopes(agent), law_of_slope(times, rewards))


def test_a_simulation_changes_its_own_copy():
    constants = {"level": [1e7] * 2, "noise": [1e-3] * 2}
    agent = pb.Agent(offset, 2, arm_params=constants, seed=0)
    env = pb.envs.FromModel(offset, 2, arm_params=constants, params={"shift": [0, 10]})
    pulls = pb.simulate(agent, env, horizon=50, runs=2).pulls
    assert pulls.sel(arm=1).min() > 40 and not is_float64(agent)


def test_a_model_that_fails_in_float64_says_so_and_goes_on():
    def fixed(context, reward):
        trend(jax.lax.add(context, np.float32(0)), reward)

    agent, (times, rewards) = pb.Agent(fixed, 1, seed=0), a_minute(20)
    with pytest.warns(pb.SamplerWarning, match="cannot change to float64.*lax.add"):
        agent.update_batch([0] * 20, rewards, times)
    assert agent.select(EPOCH) == 0 and not is_float64(agent)
    with pytest.raises(ValueError, match="context = 1e.39 is too large for float32"):
        agent.select(1e39)
