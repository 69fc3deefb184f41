"""One suite for every sampler: the built-in ones, an adapted kernel and a user's own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import BarkerMH
from scipy import stats

import ppl_bandits as pb
from ppl_bandits._utils._compile import Static
from ppl_bandits.agent.access import snapshot
from ppl_bandits.agent.setup import configure
from ppl_bandits.data.arms import Arms
from ppl_bandits.data.rows import Store
from ppl_bandits.samplers.mapped import Mapped
from tests.checks import assert_follows
from tests.pools import stack_of


@dataclasses.dataclass
class Grid:
    """A plug-in that uses only the documented interface. It is deliberately unhashable."""

    gamma: object = 1.0

    def points(self):
        return jnp.linspace(-80, 80, 32_001)[:, None]

    def init(self, key, target):
        return jax.vmap(target.log_prior)(self.points())

    def observe(self, key, state, target, rows, new):
        def added(data, counts):
            return jax.vmap(lambda z: target.log_likelihood(z, data) @ counts)(self.points())

        return state + new.sum(added, chunk=8)

    def draw(self, key, state, target, rows):
        cumulative = jnp.cumsum(jax.nn.softmax(target.gamma * state))
        return state, self.points()[jnp.searchsorted(cumulative, jax.random.uniform(key))], {}


GRID = Grid()


def grid(gamma=1.0):
    GRID.gamma = gamma
    return GRID


S = pb.samplers
SAMPLERS = {
    "sgld": S.SGLD,
    "ula": S.ULA,
    "plain": lambda **options: S.SGLD(plain=True, **options),
    "sgld-paper": lambda gamma=1.0: S.PaperSGLD(output_noise=False, gamma=gamma),
    "ula-paper": lambda gamma=1.0: S.PaperULA(output_noise=False, gamma=gamma),
    "exact": S.Exact,
    "laplace": S.Laplace,
    "nuts": S.NUTS,
    "barker": lambda **options: S.Kernel(BarkerMH, **options),
    "plug-in": grid,
}
POOLED = ("sgld", "ula", "plain")
SIZE = 2000
REWARDS = np.random.default_rng(0).normal(size=600)


@pytest.fixture(params=SAMPLERS)
def name(request):
    return request.param


def make(name, seed=0, **options):
    model = pb.families.Gaussian(prior_mean=[0, 5], prior_sd=[10, 2])
    return pb.Agent(model, ["a", "b"], sampler=SAMPLERS[name](**options), seed=seed)


def posterior(rewards, gamma=1.0):
    weight = len(rewards) + 0.01
    return stats.norm(rewards.sum() / weight, 1 / np.sqrt(gamma * weight))


def test_with_no_rows_draws_follow_the_prior(name):
    draws = make(name).draw(size=SIZE)
    assert_follows(draws[:, 0], stats.norm(0, 10))
    assert_follows(draws[:, 1], stats.norm(5, 2))


def test_draws_follow_the_posterior_and_other_arms_keep_their_prior(name):
    agent = make(name)
    agent.update_batch(["a"] * 20, REWARDS[:20])
    for reward in REWARDS[20:30]:
        agent.update("a", reward)
        agent.select()
    draws = agent.draw(size=SIZE)
    assert_follows(draws[:, 0], posterior(REWARDS[:30]))
    assert_follows(draws[:, 1], stats.norm(5, 2))


@pytest.mark.parametrize("singly", [False, True])
def test_nothing_cached_is_stale_after_a_shift(name, singly):
    agent, rewards = make(name), np.append(REWARDS[:50], 8 + REWARDS[50:550])
    agent.update_batch(["a"] * 50, rewards[:50])
    agent.select()
    for piece in np.split(rewards[50:], 500 if singly else 1):
        agent.update_batch(["a"] * len(piece), piece)
    draws, law = agent.draw(size=50)[:, 0], posterior(rewards)
    # The paper's chains close the gap by a factor of 24 (ULA) or 570 (SGLD) with each draw.
    settled = draws[2:] if "paper" in name else draws
    assert np.abs(settled - law.mean()).max() < (12 if name == "sgld-paper" else 4.4) * law.std()


def test_gamma_scales_each_arm(name):
    agent = make(name, gamma={"a": 0.25, "b": 4.0})
    agent.update_batch(["a"] * 25 + ["b"] * 25, np.tile(REWARDS[:25], 2))
    agent.select()
    # A quarter of the power makes the paper's chains four times as slow.
    thinning = 4 if "paper" in name else 1
    draws = agent.draw(size=SIZE * thinning)[::thinning]
    assert_follows(draws[:, 0], posterior(REWARDS[:25], 0.25))
    mean = (REWARDS[:25].sum() + 5 / 4) / 25.25
    # Euler steps of size h inflate the variance by 1 / (1 - h gamma precision / 2).
    inflation = 1 / (1 - 4 * 25.25 / (32 * 25) / 2) if "paper" in name else 1
    assert_follows(draws[:, 1], stats.norm(mean, np.sqrt(inflation / (4 * 25.25))))


def test_a_count_stands_for_that_many_rows(name):
    agent = make(name)
    agent.update_batch(["a", "a", "a"], [1.0, 100.0, 3.0], counts=[30, 0, 10])
    for _ in range(3):
        agent.select()
    assert_follows(agent.draw(size=SIZE)[:, 0], posterior(np.repeat([1.0, 3.0], [30, 10])))


def test_seeds_repeat_and_looking_changes_nothing(name):
    def decisions(seed, look):
        agent, chosen = make(name, seed), []
        for reward in REWARDS[:25]:
            if look:
                agent.draw()
            chosen.append(agent.select())
            agent.update(chosen[-1], reward)
        return chosen, agent.draw(seed=0).tolist()

    assert decisions(1, look=False) == decisions(1, look=True) != decisions(2, look=False)


def state_types(agent):
    """Without their first axis, which runs over pools that need not be as many as the arms."""
    arrays = snapshot(agent)[1].posteriors.save()
    return {name: (x.shape[1:], x.dtype) for name, x in arrays.items() if x.size}


@pytest.mark.parametrize(("name", "x64"), [*((x, False) for x in SAMPLERS), ("sgld", True)])
def test_learning_keeps_the_types_of_the_state_and_the_draws(name, x64):
    with jax.enable_x64(x64):
        agent = make(name)
        before = state_types(agent)
        # Such a surprise makes a pool temper and move.
        agent.update("a", 100.0)
        agent.select()
        after, draws = state_types(agent), agent.draw(size=2)
    assert after == before and len(before) > 0
    assert draws.dtype == (np.float64 if x64 or name == "exact" else np.float32)
    if name in POOLED:
        assert stack_of(agent).moved.moves.tolist() == [2, 1]
        assert after["pools.z"] == ((1, 256), draws.dtype)
        assert after["pools.weights"] == ((256,), np.float64)


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name not in POOLED])
def test_its_compiled_form_runs_under_float64(name):
    with jax.enable_x64(True):
        setup = configure(pb.families.Gaussian(), Arms(2), None, SAMPLERS[name](), "thompson")
        evaluator = setup.describe({})
        mapped, targets = Mapped(evaluator.model, Static(setup.sampler)), evaluator.targets

        def one_round(key, targets):
            states, arm = mapped.init(key, targets), jnp.int32(1)
            store = Store.empty(evaluator.row, 2, 4).append(arm, {"reward": jnp.zeros(())}, arm)
            observed = mapped.observe(key, states, targets, store, arm, (arm, arm))
            return states, *mapped.draw(key, observed, targets, store)

        start, end, z, *_ = jax.eval_shape(one_round, jax.random.key(0), targets)
    assert start == end
    assert z.dtype == np.float64
