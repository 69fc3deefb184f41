"""Runs on other processes and devices give what they give here."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.simulation import worlds
from ppl_bandits.simulation.simulate import fit_together, play
from ppl_bandits.simulation.spread import chunks_of

COINS = pb.envs.Bernoulli([0.3, 0.5, 0.6])


def agent(**options):
    return pb.Agent(pb.families.Bernoulli(), 3, sampler="exact", seed=0, **options)


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        client.run(quick_compiling)
        yield client


def quick_compiling():
    import jax

    jax.config.update("jax_disable_most_optimizations", True)


@given(st.integers(1, 10_000), st.integers(1, 200))
def test_chunks_hold_each_run_once(runs, most):
    chunks = chunks_of(runs, most)
    assert [run for chunk in chunks for run in chunk] == list(range(runs))
    assert max(map(len, chunks)) == len(chunks[0]) <= most


def test_a_run_does_not_depend_on_its_chunk():
    many = pb.simulate(agent(), COINS, horizon=200, runs=301)
    assert many.isel(run=slice(70)).equals(pb.simulate(agent(), COINS, horizon=200, runs=70))
    assert len(np.unique(many.regret, axis=0)) == 301


def test_dask_simulates_a_model_that_no_worker_can_import(client):
    def model(reward):
        logit = numpyro.sample("logit", dist.Normal())
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)

    local, sizes = pb.Agent(model, 3), {"horizon": 30, "runs": 301}
    there = pb.simulate(local, COINS, **sizes, executor=client.get_executor())
    assert there.equals(pb.simulate(local, COINS, **sizes))

    played = play(
        *fit_together(local, COINS),
        COINS,
        **sizes,
        seed=0,
        progress=False,
        executor=client.get_executor(),
    )
    (ending,) = played.endings
    assert ending.bandit.evaluator is played.bandit.evaluator
    assert ending.bandit.history.pulls.tolist() == there.pulls[0].values.tolist()


def test_dask_identifies_and_compares(client):
    executor, explorer = client.get_executor(), agent(policy="eb-tci")
    coins = pb.envs.Bernoulli([0.3, 0.4, 0.7])
    here = pb.identify(explorer, coins, runs=2100)
    assert pb.identify(explorer, coins, runs=2100, executor=executor).identical(here)
    assert len(np.unique(here.pulls, axis=0)) > 1500

    options = {"samplers": ["exact"], "horizon": 200, "runs": 301}
    there = pb.compare(agent(), COINS, **options, executor=executor)
    assert there.status == "pass"
    assert there.tree["runs"].equals(pb.compare(agent(), COINS, **options).tree["runs"])


def test_a_workers_error_reaches_the_caller(client):
    with pytest.raises(ValueError, match="outside the support"):
        pb.simulate(agent(), pb.envs.Gaussian([0, 0, 0]), horizon=5, executor=client.get_executor())


def test_dask_evaluates_a_repeated_configuration_afresh(client):
    def objective(config):
        return np.random.default_rng().normal()

    options = {"workers": 4, "executor": client.get_executor(), "method": "random"}
    result = pb.tuning.maximize(objective, {"only": [1, 2]}, budget=24, **options)
    assert result.history["score"].nunique() == 24


def test_killing_a_worker_loses_nothing(client):
    def busy_worker():
        return next((name for name, tasks in client.processing().items() if tasks), None)

    sizes, processes = {"horizon": 200, "runs": 1010}, client.run(os.getpid)
    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(pb.simulate, agent(), COINS, **sizes, executor=client.get_executor())
        while (victim := busy_worker()) is None:
            assert not playing.done()
            time.sleep(0.01)
        os.kill(processes[victim], signal.SIGKILL)
        assert not playing.done()
        there = playing.result(120)
    assert there.equals(pb.simulate(agent(), COINS, **sizes))


def test_what_cannot_be_sent_is_named(client):
    env = type("Locked", (pb.envs.Bernoulli,), {})([0.3, 0.5, 0.6])
    env.lock = threading.Lock()
    with pytest.raises(TypeError, match="must be sent to the workers: cannot pickle"):
        pb.simulate(agent(), env, horizon=5, executor=client.get_executor())
    with pytest.raises(TypeError, match=r"pass client.get_executor\(\)"):
        pb.simulate(agent(), COINS, horizon=5, executor=client)


ON_DEVICES = """
import jax, ppl_bandits as pb
from ppl_bandits.simulation.compiled import lanes, loop

used = set()
for module, place in ((loop, 2), (lanes, 1)):
    def spy(*arguments, advance=module.advance, name=module.__name__, place=place):
        used.add((name, *jax.tree.leaves(arguments[place])[-1].devices()))
        return advance(*arguments)
    module.advance = spy

coins = pb.envs.Bernoulli([0.1, 0.3, 0.9])
agent = pb.Agent(pb.families.Bernoulli(), 3, sampler="exact", policy="eb-tci")
def play():
    return pb.simulate(agent, coins, horizon=50, runs=301), pb.identify(agent, coins, runs=2100)
with jax.default_device(jax.devices()[0]):
    on_one = play()
assert len(used) == 2, used
assert all(a.equals(b) for a, b in zip(on_one, play())) and len(used) == 4, used
"""


def test_every_local_device_plays():
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    subprocess.run([sys.executable, "-c", ON_DEVICES], check=True, env=os.environ | settings)


def test_threads_may_trace_models_at_once():
    def make(shift):
        def model(reward):
            mean = numpyro.sample(f"mean{shift}", dist.Normal(shift, 0.01))
            time.sleep(0.005)
            numpyro.sample("reward", dist.Normal(mean), obs=reward)

        return pb.envs.FromModel(model, 2)

    def means(shift):
        return worlds.trial_round(worlds.as_argument(make(shift)))[0].means

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(means, range(3)))
    assert np.allclose(found, np.arange(3)[:, None], atol=0.1)
