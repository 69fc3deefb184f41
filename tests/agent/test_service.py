"""What a live service relies on: no pauses, no half-made updates, and the posterior's tails."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from benchmarks import truth
from ppl_bandits.agent.saved import saving
from ppl_bandits.langevin.compiled_model import CompiledModel
from ppl_bandits.smc import pool, tempering
from tests.agent.test_agent import future
from tests.checks import SIGMAS

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40_000, 3))
Y = RNG.logistic(size=len(X)) < X @ [1.0, -1.0, 0.5]
ARMS = np.arange(len(X)) % 3


def agent_with(rows):
    agent = pb.Agent(truth.logistic, 3, seed=0)
    agent.update_batch(ARMS[:rows], Y[:rows], X[:rows])
    return agent


def test_after_warm_up_nothing_compiles(compilations):
    def unseen(context, reward):
        truth.logistic(context, reward)

    agent = pb.Agent(unseen, 3, seed=0)
    agent.warm_up(X[0])
    assert compilations
    compilations.clear()
    for row in range(30):
        agent.update(agent.select(X[row], return_probability=True)[0], Y[row], X[row])
    agent.update_batch(ARMS, Y, X)
    agent.add_arm(3)
    agent.update(3, 1, X[0])
    agent.select_batch(X[:3000]), agent.rank(X[0]), agent.summary(X[0])
    assert not compilations


def test_warm_up_changes_no_decision_and_says_what_it_needs():
    warmed, plain = agent_with(20), agent_with(20)
    warmed.warm_up()
    assert future(warmed, X[0]) == future(plain, X[0])
    with pytest.raises(ValueError, match="context"):
        pb.Agent(truth.logistic, 3).warm_up()


@pytest.mark.parametrize("family", ["Gaussian", "Bernoulli", "Poisson", "NormalInverseGamma"])
def test_a_live_exact_agent_compiles_nothing_and_computes_in_float64(family, compilations):
    agent = pb.Agent(getattr(pb.families, family)(), 7, sampler="exact", seed=0)
    agent.update(agent.select(return_probability=True)[0], 1)
    agent.update_batch([0, 0], [0, 1], counts=[2**40, 2**40])
    assert agent.summary().loc[0, "mean"] == pytest.approx(0.5, abs=1e-6)
    assert agent.summary()["pulls"].sum() == 2**41 + 1
    assert agent.draw().dtype == np.float64 and not compilations


@pytest.mark.parametrize("rows", [1, 3000])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_an_update_that_fails_while_learning_changes_nothing(rows, failure, monkeypatch):
    agent, untouched, move = agent_with(90), agent_with(90), pool.move

    def failing(*arguments):
        move(*arguments)
        raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(pool, "move", failing)
        if rows == 1:
            agent.update(0, 0, [30, -30, 15])
        agent.update_batch(ARMS[:rows], ~Y[:rows], X[:rows])
    for each in (agent, untouched):
        each.update_batch(ARMS[-200:], Y[-200:], X[-200:])
    assert future(agent, X[0]) == future(untouched, X[0])


@pytest.mark.parametrize("task", ["update", "summary", "save"])
def test_select_does_not_wait_for_another_thread(task, monkeypatch, tmp_path):
    agent, entered, released = agent_with(30), threading.Event(), threading.Event()
    module, name = (saving, "save") if task == "save" else (tempering, "temper")
    original = getattr(module, name)

    def held(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            assert released.wait(60)
        return original(*arguments, **options)

    monkeypatch.setattr(module, name, held)
    calls = {
        "update": lambda: agent.update_batch(ARMS[:3000], Y[:3000], X[:3000]),
        "summary": lambda: agent.summary(X[0]),
        "save": lambda: agent.save(tmp_path / "agent"),
    }
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(calls[task])
        assert entered.wait(60)
        # Enough for every pool to be moved meanwhile.
        served = [agent.select(x) for x in X[:2500]]
        assert not other.done() and set(served) == {0, 1, 2}
        released.set()
        other.result()
    assert agent.summary(X[0])["pulls"].sum() == (3030 if task == "update" else 30)
    if task == "update":
        w = agent.posterior(100, 1).posterior["w"].mean(("chain", "draw"))
        np.testing.assert_allclose(w, [[1, -1, 0.5]] * 3, atol=SIGMAS * 0.09)


def test_the_moves_in_decisions_read_few_rows_after_a_load(monkeypatch):
    agent, read, energy = agent_with(33_000), [], CompiledModel.energy

    def counted(model, data, terms):
        read.extend(len(own.places) for own in terms)
        return energy(model, data, terms)

    monkeypatch.setattr(CompiledModel, "energy", counted)
    agent.select_batch(X[:10_000])
    assert len(read) > 10 and max(read) < 500


def test_with_no_updates_a_rare_arm_is_served_at_its_chance():
    agent = pb.Agent(pb.families.Gaussian(), 2, seed=0)
    agent.update_batch([0, 1], [stats.norm.isf(0.001) * 0.02**0.5 / 0.99, 0], counts=[99, 99])
    # Decisions from one pool are alike, so the error comes from long blocks.
    shares = [np.mean(agent.select_batch(size=10_000)) for _ in range(40)]
    assert abs(np.mean(shares) - 0.001) < SIGMAS * stats.sem(shares) < 0.0005


@pytest.mark.parametrize("options", [{}, {"floor": 0.1}, {"sampler": "exact"}])
def test_one_decision_and_one_row_are_a_batch_of_one(options):
    single, batched = (pb.Agent(pb.families.Bernoulli(), 4, seed=0, **options) for _ in "ab")
    for i, reward in enumerate(Y[:200]):
        among = [3, 1] if i % 3 else None
        arm, chance = single.select(among=among, return_probability=True)
        (same,), chances = batched.select_batch(size=1, among=among, return_probability=True)
        assert (arm, chance) == (same, pytest.approx(chances[0], rel=1e-2))
        single.update(arm, reward)
        batched.update_batch([arm], [reward])
    assert single.summary(seed=0).values == pytest.approx(batched.summary(seed=0).values, abs=0.05)


def test_memory_follows_the_rows_and_not_the_arms():
    def model(context, reward):
        w = numpyro.sample("w", dist.Normal().expand([3]))
        numpyro.sample("reward", dist.Normal(context @ w), obs=reward)

    agent = pb.Agent(model, 500, seed=0)
    agent.warm_up(X[0])
    tracemalloc.start()
    agent.update_batch(0 * ARMS, Y, X)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    # A row takes 40 bytes, and the store is at most eight times too large.
    assert kept < 8 * 40 * len(X) + 2**20
