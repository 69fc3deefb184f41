"""The short cuts of a live round agree with the long way."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ppl_bandits.agent.live import Packed
from ppl_bandits.agent.packing import Parcels
from scipy import special, stats

import ppl_bandits as pb
from ppl_bandits.agent import plain_data
from ppl_bandits.families.gamma import log_gamma
from ppl_bandits.langevin import algebra

KINDS = [np.float32, np.float16, np.int32, np.int8, np.uint32, bool]


@given(st.lists(st.tuples(st.sampled_from(KINDS), st.sampled_from([(), (0,), (3, 2), (600,)]))))
def test_packing_loses_no_bit(leaves):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-99, 99, (2, *shape)).astype(kind) for kind, shape in leaves]
    odd = np.float32([[np.nan, -0.0, 1e-45], [np.inf, 1, 2]])
    state = {"arrays": arrays, "odd": odd, "key": jax.random.split(jax.random.key(1)), "no": None}
    parcels = Parcels.of(state)
    back = parcels.unpack(parcels.pack(state, 2), np)
    assert (back.pop("key") == state.pop("key")).all()
    for old, new in zip(*map(jax.tree.leaves, (state, back)), strict=True):
        assert (old.dtype, old.shape) == (new.dtype, new.shape)
        assert old.tobytes() == np.asarray(new).tobytes()


def test_plain_input_is_read_as_any_other(monkeypatch):
    def play():
        agent, served = pb.Agent(pb.families.LinearGaussian(), 3, sampler="exact", seed=0), []
        agent.update(0, 1.0, {"a": 1.0, "b": 2.0})
        forms = [
            lambda a, b: {"b": b, "a": a},
            lambda a, b: [a, b],
            lambda a, b: np.array([a, b], np.float16),
            lambda a, b: pandas.Series({"b": b, "a": a}),
            lambda a, b: [a > 0, int(b)],
        ]
        for i, (a, b, reward) in enumerate(np.random.default_rng(0).normal(size=(60, 3)).tolist()):
            served.append(agent.select(context := forms[i % 5](a, b)))
            agent.update(served[-1], reward, context)
        return served, agent.draw([1, 1], seed=0).tolist()

    quick = play()
    monkeypatch.setattr(plain_data, "read", lambda *args, **kwargs: None)
    assert play() == quick


def test_a_prepared_decision_is_the_one_that_select_would_make(monkeypatch):
    def play():
        agent, served = (
            pb.Agent(pb.families.Bernoulli(), 4, sampler="exact", seed=0, floor=0.05),
            [],
        )
        for i in range(300):
            served += [agent.select(among=[0, 2] if i % 7 == 0 else None) for _ in range(1 + i % 2)]
            agent.update(served[-1], i % 3 == 0)
        return served, agent._now.held.ahead

    served, ahead = play()
    assert len(ahead[0]) > 0
    monkeypatch.setattr(Packed, "ahead", property(lambda _: None, lambda *_: None))
    assert play() == (served, None)


@pytest.mark.parametrize("waiting", [0, 15])
def test_rows_that_wait_count_in_full(waiting):
    """Fifteen rows move the mean by over half an sd, which draws that left them out would miss."""
    rng, model = np.random.default_rng(0), pb.families.LinearGaussian()
    agents = [pb.Agent(model, 1, sampler=sampler, seed=0) for sampler in ("sgld", "exact")]
    x, direction = rng.normal(size=(1000, 8)), np.ones(8) / 8**0.5
    y = x.sum(axis=1) + rng.normal(size=1000)
    for agent in agents:
        agent.update_batch([0] * 1000, y, x)
        for _ in range(waiting):
            agent.update(0, direction.sum() + 3, direction)
    assert agents[0]._now.bandit.state[0].summary.anchor.rows_summed == 1000
    ours, exact = (agent.draw(direction, size=4000, seed=0)[:, 0] for agent in agents)
    assert stats.ks_2samp(ours, exact).pvalue > 0.001


def test_log_gamma_has_the_gamma_law():
    shapes, size = np.float32([0.001, 0.3, 1, 1.5, 7, 300, 1e6]), 100_000
    logs = jax.jit(log_gamma)(jax.random.key(0), jnp.broadcast_to(shapes, (size, len(shapes))))
    for shape, drawn in zip(shapes.astype(float), np.asarray(logs, float).T, strict=True):
        assert stats.kstest(drawn, stats.loggamma(shape).cdf).pvalue > 0.001
        assert abs(drawn.mean() - special.digamma(shape)) < 4 * drawn.std() / size**0.5
    assert np.isnan(jax.jit(log_gamma)(jax.random.key(0), jnp.nan))


def test_the_small_cholesky_factor_is_numpys():
    rng = np.random.default_rng(0)
    half, vector = rng.normal(size=(6, 9)), rng.normal(size=6)
    root, solved = jax.jit(algebra.whitened)(half @ half.T, vector)
    assert np.allclose(root, np.linalg.cholesky(half @ half.T), atol=1e-5)
    assert np.allclose(root @ solved, vector, atol=1e-5)
