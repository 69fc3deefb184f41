"""The compiled loop, the environments and the policies."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from benchmarks import truth
from models import revenue
from ppl_bandits._utils._compile import jitted
from ppl_bandits.reproduce.langevin import experiment
from ppl_bandits.simulation.compiled import loop
from tests.checks import SIGMAS, assert_follows

E = pb.envs
COINS = E.Bernoulli([0.2, 0.5, 0.8])


def agent(**options):
    return pb.Agent(pb.families.Bernoulli(), list("abc"), sampler="exact", seed=0, **options)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("exact", [61.0, 60.1, 87.6]),
        ("sgld", [61.0, 60.1, 87.6]),
        ("ucb", [97.1, 97.2, 96.9]),
    ],
)
def test_figure_1_agrees_with_an_independent_numpy_loop(method, expected):
    final = experiment([method], runs=100, horizon=1000, seed=0).regret.isel(algorithm=0, round=-1)
    # The expected values are means of 2,000 runs.
    error = final.std("run") * np.sqrt(1 / 100 + 1 / 2000)
    assert (abs(final.mean("run") - expected) < SIGMAS * error).all()


def test_regret_is_the_pulls_times_the_gaps_and_long_runs_are_thinned():
    result = pb.simulate(agent(policy="uniform"), COINS, horizon=2500, runs=8)
    assert result["round"].values.tolist() == [*range(3, 2500, 3), 2500]
    assert result.pulls.arm.values.tolist() == list("abc")
    np.testing.assert_allclose(result.regret[:, -1], result.pulls.values @ [0.6, 0.3, 0], rtol=1e-6)
    assert stats.chisquare(result.pulls.sum("run")).pvalue > 1e-5


def test_runs_start_from_a_copy_of_the_agent_and_depend_only_on_their_seed(capsys):
    trained = agent()
    trained.update_batch(list("abc"), [1, 0, 0], counts=[1000] * 3)
    before = trained.draw(seed=0)
    assert (pb.simulate(trained, COINS, horizon=20, runs=2).pulls.sel(arm="a") == 20).all()
    np.testing.assert_array_equal(trained.draw(seed=0), before)

    few, more, other = (
        pb.simulate(agent(), COINS, horizon=20, runs=runs, seed=seed, progress=True).regret.values
        for runs, seed in [(2, 0), (3, 0), (2, 1)]
    )
    np.testing.assert_array_equal(few, more[:2])
    assert (few != other).any() and (few[0] != few[1]).any()
    assert "100%" in capsys.readouterr().err


@dataclass(frozen=True)
class RoundRobin:
    """A plug-in policy with a state of its own."""

    period: int
    n_draws = 0

    def init(self, n_arms):
        return 0

    def choose(self, key, state, evidence):
        return state + 1, state % self.period


def test_a_users_policy_runs_live_and_simulated():
    live = agent(policy=RoundRobin(3))
    assert [live.select() for _ in range(4)] == list("abca")
    assert pb.simulate(live, COINS, horizon=4).pulls.values.tolist() == [[1, 2, 1]]
    with pytest.raises(pb.SamplerError, match="policy chose an index"):
        live.select(among=["c"])


def test_ucb_tries_each_arm_and_then_follows_its_formula():
    live = agent(policy=pb.policies.UCB(noise_sd=0.5, horizon=100))
    pulls, wins = np.zeros(3), np.zeros(3)
    for reward in np.random.default_rng(0).integers(2, size=60):
        with np.errstate(all="ignore"):
            index = np.where(pulls, wins / pulls + np.sqrt(np.log(200) / pulls), np.inf)
        arm = "abc".index(label := live.select())
        assert index[arm] == pytest.approx(index.max())
        live.update(label, reward)
        pulls[arm], wins[arm] = pulls[arm] + 1, wins[arm] + reward


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        (E.Gaussian([0, 0, 0]), {}, "a reward that is outside the support of the model's site"),
        (E.Bernoulli([0.5, 0.5]), {}, "3 arms, but the environment's means have shape \\(2,\\)"),
        ([0.2, 0.5, 0.8], {}, "methods init, round and reward"),
        (COINS, {"horizon": 0}, "horizon must be"),
        (COINS, {"horizon": 10**8, "runs": 10**4}, "At this horizon 1,000 runs fit"),
        (COINS, {"horizon": 10**9}, "One run could hold .* the limit is 8 GiB. Lower horizon"),
        (COINS, {"horizon": 1000, "runs": 10**7}, "results would take .* runs fit in one call"),
        (COINS, {"executor": 2}, "executor must be a concurrent.futures.Executor"),
    ],
)
def test_refusals(env, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        pb.simulate(agent(), env, **{"horizon": 5} | options)


def test_a_missing_context_is_named():
    with pytest.raises(ValueError, match="takes 'context', but the environment has none"):
        pb.simulate(pb.Agent(pb.families.LinearGaussian(), 3), COINS, horizon=5)


def test_a_simulated_chain_that_diverges_stops_the_simulation():
    unstable = pb.Agent(pb.families.Gaussian(noise_sd=0.001), 2, sampler="ula-paper")
    with pytest.raises(pb.SamplerError, match="in run 0 by round .*diverged"):
        pb.simulate(unstable, E.Gaussian([0, 1]), horizon=50)


def pulls_of(env, arm, size=20_000):
    def pull(key):
        keys = jax.random.split(key, 3)
        world = env.init(keys[0])
        now = env.round(keys[1], world, 0)
        return now, env.reward(keys[2], world, now, jnp.int32(arm))

    return jax.device_get(jax.jit(jax.vmap(pull))(jax.random.split(jax.random.key(0), size)))


@pytest.mark.parametrize(
    ("env", "mean", "variance"),
    [
        (E.Gaussian([0, 2], [1, 3]), 2, 9),
        (E.Bernoulli([0.9, 0.2]), 0.2, 0.16),
        (E.Poisson([1, 6]), 6, 6),
        (E.Linear([[1, 0], [2, 1]], [1, 3], 0.5), 5, 0.25),
        (E.Empirical([[7], [0, 5, 10]], counts=[[2], [3, 0, 1]]), 2.5, 18.75),
        (E.Classification(np.eye(4), list("xyzy")), 0.5, 0.25),
        (E.FromModel(pb.families.Poisson(), 2, params={"mean": [1, 4]}), 4, 4),
        (E.FromModel(pb.families.Gaussian([0, 3], 2), 2), 3, 5),
        (E.FromModel(pb.families.LinearArms([[1], [2]]), 2, params={"weights": [3]}), 6, 1),
        (E.FromModel(pb.families.LinearGaussian(), 2, context=[[1.0], [3.0]]), 0, 6),
    ],
)
def test_rewards_have_the_stated_means_and_variances(env, mean, variance):
    now, rewards = pulls_of(env, 1)
    for sample, expected in [
        (rewards - now.means[:, 1], 0),
        (1.0 * rewards, mean),
        ((rewards - mean) ** 2, variance),
    ]:
        assert abs(sample.mean() - expected) <= SIGMAS * sample.std() / np.sqrt(len(sample))


def test_from_model_draws_several_outcomes():
    now, rewards = pulls_of(revenue.scenario(), 1)
    assert now.means[0, 1] == pytest.approx(0.13 * np.exp(3.08), rel=1e-5)
    assert stats.binomtest(int(rewards["bought"].sum()), 20_000, 0.13).pvalue > 1e-5
    assert_follows(rewards["amount"], stats.lognorm(0.4, scale=np.exp(3)))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: E.Bernoulli([0.5, 1.5]), "between 0 and 1"),
        (lambda: E.Poisson([-1]), "not be negative"),
        (lambda: E.Gaussian([0, np.nan]), "finite"),
        (lambda: E.Linear(np.eye(2), [1, 2, 3]), "a column for each entry of theta"),
        (lambda: E.Classification(np.eye(3), [0, 1]), "one entry for each example"),
        (lambda: E.Empirical([[1], []]), "at least one reward"),
        (lambda: E.FromModel(pb.families.Poisson(), 2, params={"mean": 1}), "these shapes"),
        (lambda: E.FromModel(pb.families.Poisson(), 2, params={"mean": [1, -1]}), "supports"),
    ],
)
def test_bad_environments(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_contextual_bandits_learn():
    def shared(arm_context, reward):
        w = numpyro.sample("w", dist.Normal().expand([2]))
        numpyro.sample("reward", dist.Normal(arm_context @ w, 0.3), obs=reward)

    for learner, env in [
        (
            pb.Agent(pb.families.LinearGaussian(noise_sd=0.3), 3, sampler="exact"),
            E.Classification(np.eye(3), list("zxy")),
        ),
        (pb.Agent(shared, 3, sampler="laplace"), E.Linear([[1, 0], [0, 1], [0, 0]], [0, 1], 0.3)),
    ]:
        # Uniform play loses 2/3 a round on both.
        assert pb.simulate(learner, env, horizon=300, runs=4).regret[:, -1].max() < 0.1 * 200


def test_a_compiled_round_copies_no_store(monkeypatch):
    def inspect(*arguments):
        program = jitted(advance.__wrapped__, static_argnums=0, donate_argnums=2)
        scratch = program.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        raise InterruptedError(scratch / arguments[2].history.store.counts.nbytes)

    advance = loop.advance
    monkeypatch.setattr(loop, "advance", inspect)
    world = pb.envs.FromModel(truth.logistic, 2, context=lambda key: jax.random.normal(key, (2,)))
    with pytest.raises(InterruptedError) as stop:
        pb.simulate(
            pb.Agent(truth.logistic, 2, sampler="sgld-paper"), world, horizon=100_000, runs=64
        )
    assert stop.value.args[0] < 0.5
