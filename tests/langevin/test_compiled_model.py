"""The compiled energy of any pools and rows is the plain sum, from one compilation."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.langevin.compiled_model import Terms

PRIOR_SDS = np.array([1.0, 2.0, 0.5])
RNG = np.random.default_rng(0)
DATA = {
    "context": RNG.normal(size=(500, 2)).astype("f"),
    "reward": RNG.normal(size=500).astype("f"),
}
# Around the lengths of a tile, a lane, a call, and the calls whose rows are kept.
SIZES = st.sampled_from([0, 1, 15, 16, 17, 1024, 1025, 5000, 40_000])


def regression(context, reward, prior_sd):
    w = numpyro.sample("w", dist.Normal(0, prior_sd).expand([2]))
    numpyro.sample("reward", dist.Normal(context @ w), obs=reward)


@pytest.fixture(scope="module")
def model():
    options = {"arm_params": {"prior_sd": PRIOR_SDS}, "example": {"context": [1.0, 1.0]}}
    agent = pb.Agent(regression, 3, sampler=pb.samplers.SGLD(pool_size=32), **options)
    agent.warm_up()
    return agent._now.bandit.posteriors.design.model


def by_definition(z, terms):
    x, y, sd = (
        DATA["context"][terms.places],
        DATA["reward"][terms.places],
        PRIOR_SDS[terms.posterior % 3],
    )
    residuals, power, constant = y[:, None] - x @ z, terms.prior + terms.base, np.log(2 * np.pi) / 2
    energy = terms.weights @ (residuals**2 / 2 + constant)
    energy += power * ((z / sd) ** 2 / 2 + np.log(sd) + constant).sum(axis=0)
    return np.vstack([energy, power * z / sd**2 - (x.T * terms.weights) @ residuals])


@given(st.lists(SIZES, min_size=1, max_size=4), st.sampled_from([0, 70]))
def test_ragged_rows_of_many_pools(model, sizes, more):
    rng, sizes = np.random.default_rng(0), sizes + [3] * more
    terms = [
        Terms(rng.integers(9), rng.integers(500, size=n), rng.random(n), *rng.random(2))
        for n in sizes
    ]
    z, energy = rng.normal(size=(len(sizes), 2, 32)), model.energy(DATA, terms)
    some = rng.permutation(len(sizes))[:2].tolist()
    for pools, found in [(range(len(sizes)), energy(z)), (some, energy.only(some)(z[some]))]:
        for pool, at in zip(pools, found, strict=True):
            expected = by_definition(z[pool], terms[pool])
            np.testing.assert_allclose(at[[0, 2, 3]], expected, atol=1e-5 * abs(expected).max())


def test_no_number_of_pools_or_rows_compiles_it_again(model, compilations):
    for pools, rows in [(1, 0), (1, 9000), (200, 5)]:
        terms = [Terms(0, np.zeros(rows, int), np.ones(rows), 1.0)] * pools
        model.energy(DATA, terms)(model.start(RNG, [0] * pools))
    assert not compilations
