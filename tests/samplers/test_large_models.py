"""Models with more parameters than a pool has chains, and agents with many idle arms."""

import tracemalloc

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from benchmarks import embedded, truth
from ppl_bandits.langevin import mass_matrix
from ppl_bandits.smc import regimes, search
from tests.checks import SIGMAS, assert_follows, assert_share, law_on
from tests.pools import pool_of

LEVELS = 1500


def effects(context, reward):
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    effect = numpyro.sample("effect", dist.Normal(0, spread).expand([LEVELS]))
    numpyro.sample("reward", dist.Normal(effect[context], 1), obs=reward)


def rows(size):
    rng = np.random.default_rng(0)
    chances = np.arange(1, LEVELS + 1) ** -0.8
    codes = rng.choice(LEVELS, size, p=chances / chances.sum())
    return codes, rng.normal(0, 0.6, LEVELS)[codes] + rng.normal(size=size)


@pytest.mark.parametrize("streamed", [False, True])
def test_effects_for_many_ids_against_quadrature(streamed):
    (codes, y), agent = rows(4000), pb.Agent(effects, 1, seed=0)
    for part in np.split(np.arange(4000), [1000, *range(1040, 4000, 40)] if streamed else 1):
        agent.update_batch([0] * len(part), y[part], codes[part])
    drawn = agent.posterior(1000, 1).posterior

    counts, sums = (np.bincount(codes, x, LEVELS)[:, None] for x in (None, y))
    grid = np.linspace(0.4, 0.8, 400)
    variances = 1 / (counts + grid**-2)
    fit = (np.log(variances / grid**2) + sums**2 * variances).sum(axis=0) / 2 - grid**2 / 2
    assert_follows(drawn["spread"].values.ravel(), law_on(grid, fit), 0.15)
    weights = np.exp(fit - fit.max()) / np.exp(fit - fit.max()).sum()
    mean = (sums * variances) @ weights
    sd = ((variances + (sums * variances) ** 2) @ weights - mean**2) ** 0.5
    scores = (drawn["effect"].values[0, :, 0] - mean) / sd
    assert abs(scores.mean(axis=0)).max() < (SIGMAS + 1) / 750**0.5
    assert abs(scores.var() - 1) < 0.01
    assert sum(x.nbytes for x in jax.tree.leaves(pool_of(agent)) if np.ndim(x)) < 200 * LEVELS


def test_few_rows_wait_but_a_look_and_a_saved_agent_have_them(tmp_path):
    (codes, y), agent = rows(4000), pb.Agent(effects, 1, seed=0)
    agent.update_batch([0] * 4000, y, codes)
    unseen = int(np.bincount(codes, None, LEVELS).argmin())
    agent.update_batch([0] * 100, [3.0] * 100, [unseen] * 100)
    assert pool_of(agent).rows == 4000
    assert agent.draw(unseen, size=64).min() > 2.3

    agent.save(tmp_path / "agent")
    twins = agent, pb.Agent.load(tmp_path / "agent", effects)
    for twin in twins:
        twin.update_batch([0] * 101, y[:101], codes[:101])
        assert pool_of(twin).rows == 4201
    np.testing.assert_array_equal(*(pool_of(twin).z for twin in twins))
    # A row that stands for many does not wait.
    agent.update_batch([0], [0.0], [unseen], counts=[10_000])
    assert pool_of(agent).rows == 4202


def test_a_wide_regression_with_correlated_features():
    def model(context, reward):
        w = numpyro.sample("w", dist.Normal(0, 1).expand([context.shape[-1]]))
        numpyro.sample("reward", dist.Normal(context @ w, 1), obs=reward)

    rng, agent = np.random.default_rng(0), pb.Agent(model, 1, seed=0)
    x = (rng.normal(size=(400, 3)) @ rng.normal(size=(3, 200)) + rng.normal(size=(400, 200))) / 10
    y = x @ rng.normal(size=200) + rng.normal(size=400)
    agent.update_batch([0] * 400, y, x)
    covariance = np.linalg.inv(x.T @ x + np.eye(200))
    for context in (x[0], np.eye(200)[0]):
        law = stats.norm(context @ covariance @ x.T @ y, (context @ covariance @ context) ** 0.5)
        assert_follows(agent.draw(context, size=1500)[:, 0], law, 0.15)


def test_probes_show_more_stiff_directions_than_few_chains_and_so_allow_longer_steps(monkeypatch):
    rng, width = np.random.default_rng(0), 300
    x = rng.choice(rng.normal(size=(20, width)), 600) + 0.3 * rng.normal(size=(600, width))
    x /= np.linalg.norm(x, axis=1, keepdims=True)

    def model(context, reward):
        w = numpyro.sample("w", dist.Normal().expand([width]))
        numpyro.sample("reward", dist.Normal(context @ w, 1), obs=reward)

    agent, y = pb.Agent(model, 1, seed=0), rng.normal(size=600)
    agent.update_batch([0] * 600, y, x)
    drawn, precision = agent.posterior(640, 1), x.T @ x + np.eye(width)
    offsets = drawn.posterior["w"].values[0, :, 0] - np.linalg.solve(precision, x.T @ y)
    scores = offsets @ np.linalg.cholesky(precision)
    assert abs(scores.mean(axis=0)).max() < (SIGMAS + 1) / 640**0.5
    assert abs(scores.var() - 1) < 0.02
    monkeypatch.setattr(regimes, "_POINTS_IF_DENSE", 32)
    unprobed = pb.Agent(model, 1, seed=0)
    unprobed.update_batch([0] * 600, y, x)
    assert pool_of(unprobed).stats.step_size < pool_of(agent).stats.step_size


@pytest.mark.parametrize(("loaded", "rows"), [(1000, 1000), (300, 500)])
def test_the_chains_that_serve_a_dense_model_have_the_posteriors_width(loaded, rows):
    found, chains = embedded.served_variances(0, 12, loaded, rows), 12 * 32
    assert abs(found["Intercept"] - 1) < SIGMAS * (2 / chains) ** 0.5
    assert abs(found["Topics"] - 1) < SIGMAS * (2 / chains / embedded.TOPICS) ** 0.5


def test_arms_with_no_rows_take_little_memory_and_keep_their_chance(tmp_path):
    context = np.ones(100) / 10
    pb.Agent(truth.logistic, 1).select(context)
    tracemalloc.start()
    agent = pb.Agent(truth.logistic, 3000, seed=0)
    agent.update(agent.select(context), 1, context)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    # A pool of its own would take 100 kB an arm.
    assert kept < 3000 * 3000
    agent.save(tmp_path / "agent")
    assert (tmp_path / "agent").stat().st_size < 3000 * 4000
    twin = pb.Agent.load(tmp_path / "agent", truth.logistic)
    assert twin.select_batch([context] * 300) == agent.select_batch([context] * 300)


def test_idle_arms_together_reach_as_far_as_independent_ones():
    agent = pb.Agent(
        pb.families.Gaussian(prior_mean=[3.0] + [0] * 300, prior_sd=[1e-3] + [1] * 300), 301, seed=0
    )
    # One decision from each of many pools, since those from one pool go together.
    served = [agent.select_batch(size=200)[0] == 0 for _ in range(300)]
    assert_share(served, stats.norm.cdf(3) ** 300)


def test_warm_up_compiles_all_that_a_hierarchy_of_codes_needs(compilations):
    def model(context, reward):
        effects(context, reward)

    (codes, y), agent = rows(300), pb.Agent(model, 1, seed=0)
    agent.warm_up(3)
    del compilations[:]
    agent.update(agent.select(codes[0]), y[0], codes[0])
    agent.update_batch([0] * 300, y, codes)
    agent.summary(codes[0], draws=64)
    assert not compilations


def test_a_stream_of_wide_rows_builds_no_rivals_of_its_own_mode_and_seldom_probes(monkeypatch):
    rng, width, size = np.random.default_rng(0), 300, 120
    x = rng.normal(0, 0.15, (size, width))
    y, fitted, fit = x.sum(axis=1) + rng.normal(size=size), [], mass_matrix.fit
    monkeypatch.setattr(mass_matrix, "fit", lambda z, *a: fitted.append(z.shape[2]) or fit(z, *a))
    monkeypatch.setattr(search, "_rival", lambda *_: pytest.fail("The posterior has one mode."))
    agent = pb.Agent(pb.families.LinearGaussian(), 1, seed=0)
    for row, reward in zip(x, y, strict=True):
        agent.update(0, reward, row)
    assert 0 < fitted.count(128) < fitted.count(32) / 2
    covariance = np.linalg.inv(x.T @ x + np.eye(width))
    law = stats.norm(x[0] @ covariance @ x.T @ y, (x[0] @ covariance @ x[0]) ** 0.5)
    assert_follows(agent.draw(x[0], size=640)[:, 0], law, 0.15)
