"""Statistical tests that take too long for CI. `make test-long` runs them."""

import os
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_bandits as pb
from models import hierarchical_clicks_centred
from tests.storage import databases, kills


def test_laplace_warns_in_a_centred_funnel():
    agent = pb.Agent(hierarchical_clicks_centred.model, 8, sampler="laplace", seed=0)
    for clicks in range(30):
        agent.update_batch([0, 0, 1], [0, 1, 0], counts=[30, clicks % 3, 1])
        with pytest.warns(pb.SamplerWarning, match="too far from a Gaussian"):
            agent.draw()


def test_parallel_chains():
    script = """
from tests.kernels.test_mcmc import *
assert jax.local_device_count() == 2
run = mcmc(pb.SGLD(regression), num_chains=2, chain_method="parallel")
run.run(jax.random.PRNGKey(0), jax.numpy.asarray(X), np.ones(2), y=Y)
assert_right(run.get_samples()["beta"], X, Y)
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    )


def test_exact_draws_pass_in_95_of_100_seeds():
    # A skewed posterior beside a prior, on the fewest draws allowed.
    agent = pb.Agent(pb.families.Bernoulli(), 2, sampler="exact")
    agent.update_batch([0, 0], [0, 1], counts=[99, 1])
    assert sum(pb.diagnose(agent, draws=1000, seed=seed).ok for seed in range(100)) >= 95


def test_tuning_with_a_numpyro_model_of_heavy_tailed_scores():
    def scores(reward):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
        numpyro.sample("reward", dist.StudentT(3, centre), obs=reward)

    rng, method = np.random.default_rng(0), pb.tuning.DTTTS(model=scores, cap=6)
    found = pb.tuning.maximize(
        lambda config: config["x"] + rng.standard_t(3),
        {"x": range(6)},
        budget=120,
        method=method,
        seed=0,
    )
    assert found.best_config == {"x": 5} and found.configs["evaluations"].iloc[0] > 40


@pytest.mark.parametrize("kind", databases.KINDS)
def test_hundreds_of_kills_lose_nothing_and_double_nothing(kind, tmp_path):
    with databases.empty(kind, tmp_path) as storage:
        print(kills.audit(storage, kills.kill_writers(storage, tmp_path, kills=200)))
