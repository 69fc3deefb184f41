"""Results keep the fields that the released docs show, and strings keep what they name.

Comparisons and studies are slow to compile, so their own tests check their fields.
"""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas
import pytest

import ppl_bandits as pb
from tests.released.checks import assert_has

SUMMARY = "pulls mean lower upper p_best expected_loss"
WORLD = pb.envs.Gaussian([0.0, 1.0])


def make(**options):
    return pb.Agent(pb.families.Gaussian(), 2, **{"sampler": "exact"} | options, seed=0)


@pytest.mark.parametrize(
    "name", ["sgld", "ula", "exact", "nuts", "laplace", "sgld-paper", "ula-paper"]
)
def test_a_sampler_keeps_its_name(name):
    assert make(sampler=name).arms == [0, 1]


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (pb.families.Gaussian(), "thompson ucb uniform round-robin"),
        (pb.families.Gaussian(), "ttts t3c eb-tci ttei track-and-stop lucb"),
        (pb.families.Gaussian(), "sequential-halving successive-rejects"),
        (pb.families.LinearArms(np.eye(2)), "l-t3s l-t3c l-t3c-greedy lingape lingame lingame-c"),
        (pb.families.LinearArms(np.eye(2)), "g-allocation xy-allocation"),
    ],
)
def test_policies_keep_their_names(model, names):
    for name in names.split():
        assert pb.Agent(model, 2, sampler="exact", policy=name).arms == [0, 1]


def test_an_agents_tables():
    agent = make(forget="auto")
    agent.report(agent.decide().id, 1.0)
    assert_has(agent.summary(), SUMMARY)
    assert_has(agent.log(), "id time arm probability reward status")
    assert_has(agent.changes(), "arm observation noticed")


def test_the_default_samplers_statistics():
    found = make(sampler="sgld").posterior(draws=2, chains=1).sample_stats
    assert_has(found, "diverging slow_mixing inexact_batch unresolved")
    assert_has(found, "n_steps acceptance_rate diverged")


def test_the_kernels_state():
    state = pb.SGLD(pb.families.Gaussian()).init(jax.random.key(0), 0, None, (np.ones(3),), {})
    assert_has(dir(state), "i z potential_energy accept_prob num_steps diverging")


def test_simulations():
    found = pb.simulate(make(forget="auto"), WORLD, horizon=3)
    assert {name: found[name].dims for name in ("regret", "pulls", "changes")} == {
        "regret": ("run", "round"),
        "pulls": ("run", "arm"),
        "changes": ("run",),
    }
    found = pb.identify(make(policy="uniform"), WORLD, delta=0.1, runs=1)
    assert_has(found, "stopping_time pulls stopped answer correct simple_regret")
    assert_has(found.attrs, "guarantee")


def test_evaluations():
    log = pandas.DataFrame({"arm": [0, 1] * 100, "reward": np.arange(200) % 3, "probability": 0.5})
    found = pb.evaluate(0, log)
    assert_has(found.table.index, "ips snips dr")
    assert_has(found.table, "estimate lower upper")
    assert_has(dir(found.gain), "estimate lower upper")
    assert_has(pb.replay(make(), log, runs=1), "mean_reward used")


def test_a_diagnosis():
    report = pb.diagnose(make(), seed=0)
    assert_has(report.table, "wasserstein floor ks ks_floor heavy_tails bias sd_ratio tail_ratio")
    assert_has(report.table, "tail_error r_hat ess autocorrelation first_draw chance chance_error")
    assert_has(report.table, "divergences problem ok")
    assert_has(report.tree, "posterior sample_stats reference")


@pytest.mark.parametrize("method", ["d-ttts", "h-ttts", "hyperband", "isha", "random", "gpo"])
def test_a_search(method):
    space = {"x": dist.Uniform(0, 1)}
    found = pb.tuning.maximize(lambda config: config["x"], space, budget=30, method=method, seed=0)
    assert_has(found.history, "config_id score status error x")
    assert_has(found.configs, "evaluations failures mean standard_error status")
