"""Entries are matched to arms by label, and no number changes on its way in."""

import multiprocessing
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import MCMC
from scipy import stats

import ppl_bandits as pb
from ppl_bandits._utils._labels import by_label
from tests.checks import assert_follows

F = pb.families
FORMS = {
    "dict": dict,
    "series": pandas.Series,
    "categorical": lambda x: pandas.Series(list(x.values()), pandas.CategoricalIndex(list(x))),
    "xarray": lambda x: xarray.DataArray(list(x.values()), {"arm": list(x)}),
}


def priced(reward, price):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)
    numpyro.deterministic("value", price + 0 * mean)


def offered(arm_context, reward):
    priced(reward, arm_context["price"])


@given(order=st.permutations([101, 205, 7, 0]), form=st.sampled_from(list(FORMS)))
def test_any_order_of_labels_gives_the_arms_order(order, form):
    entries = FORMS[form]({label: label / 2 for label in order})
    assert np.array(by_label("x", entries, [7, 205, 0, 101])).tolist() == [3.5, 102.5, 0, 50.5]


@pytest.mark.parametrize("form", FORMS)
def test_constants_are_matched_by_label(form, tmp_path):
    prices = FORMS[form]({"b": 100.0, "a": 1.0})
    assert pb.Agent(priced, ["a", "b"], arm_params={"price": prices}).draw().tolist() == [[1, 100]]
    family = F.Gaussian(prior_mean=prices, prior_sd=1e-6)
    agent = pb.Agent(family, ["a", "b"], sampler="exact")
    agent.save(tmp_path / "agent")
    assert pb.Agent.load(tmp_path / "agent", family).draw()[0] == pytest.approx([1, 100], abs=1e-3)
    wide = pb.Agent(F.Gaussian(), ["a", "b"], sampler=pb.samplers.Exact(gamma=prices), seed=0)
    assert_follows(wide.draw(size=2000)[:, 1], stats.norm(0, 0.1))
    with pytest.raises(ValueError, match="no entry for 'c' and has one for 'b'"):
        pb.Agent(family, ["a", "c"])


def test_features_environments_and_theory_are_matched_by_label():
    features = pandas.DataFrame({"x": [100.0, 1.0]}, ["b", "a"])
    agent = pb.Agent(F.LinearArms(features, noise_sd={"a": 1, "b": 9}), ["a", "b"], sampler="exact")
    agent.update_batch(["a"], [2.0], counts=[10**6])
    assert agent.draw()[0] == pytest.approx([2, 200], rel=0.01)

    world = pb.envs.Gaussian(pandas.Series({"b": 5.0, "a": 0.0}), {"a": 0.1, "b": 0.2})
    agent = pb.Agent(F.Gaussian(), ["a", "b"], sampler="exact", seed=0)
    assert pb.simulate(agent, world, horizon=100).pulls.sel(arm="b") > 90
    with pytest.raises(ValueError, match="no entry for 'c'"):
        pb.simulate(pb.Agent(F.Gaussian(), ["a", "c"], sampler="exact"), world, horizon=1)
    best = pb.theory.characteristic_time({"a": 1, "b": 0}, noise_sd={"b": 3, "a": 1})
    assert best.weights == pytest.approx([0.25, 0.75], abs=1e-3)


def test_arm_context_is_matched_by_label():
    def frame(*index):
        return pandas.DataFrame({"price": [100.0, 1.0]}, list(index))

    agent = pb.Agent(offered, [101, 205], seed=0)
    categorical = frame(205, 101).set_axis(pandas.CategoricalIndex([205, 101]))
    by_column = {"price": frame(205, 101)["price"]}
    for table in (frame(205, 101), categorical, by_column):
        assert agent.draw(arm_context=table).tolist() == [[1, 100]]
    assert agent.select_batch(arm_context=[frame(205, 101), frame(101, 205)]) == [205, 101]
    assert agent.select(arm_context=frame(205, 101), among=[101]) == 101
    assert agent.select(arm_context=frame(0, 1)) == 101
    for bad in (frame(205, 110), frame("205", "101"), {205: {"price": 1}, 110: {"price": 2}}):
        with pytest.raises(ValueError, match="no entry for 101 and has one for .*(110|101)"):
            agent.select(arm_context=bad)
    with pytest.raises(ValueError, match="two entries for 205"):
        agent.select(arm_context=frame(205, 205))
    # What sampling a catalogue leaves in the index names no arm.
    for arms in (2, ["left", "right"]):
        assert pb.Agent(offered, arms).draw(arm_context=frame(17, 1)).tolist() == [[100, 1]]


@pytest.mark.parametrize("price", [3_000_000_000, 1e40])
def test_a_constant_that_does_not_fit_32_bits_is_kept(price):
    assert pb.Agent(priced, 1, arm_params={"price": [price]}).draw().item() == price


def test_masked_entries_are_missing():
    def model(reward):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        numpyro.sample("reward", dist.Normal(mean, 1).mask(~jnp.isnan(reward)), obs=reward)

    rewards, agent = np.ma.masked_equal([2, -999, 2], -999), pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * 3, rewards)
    agent.update(0, rewards[1])
    assert_follows(agent.draw(size=2000)[:, 0], stats.norm(4 / 2.01, 2.01**-0.5))
    with pytest.raises(ValueError, match="Row 1.*missing"):
        pb.Agent(F.Gaussian(), 1, sampler="exact").update_batch([0] * 3, rewards)
    with pytest.raises(ValueError, match="finite"):
        F.Gaussian(prior_mean=rewards)


def value_law(x, y, prior_sd, context):
    """In rational arithmetic, by Gauss-Jordan elimination."""
    exact = np.vectorize(Fraction, otypes=[object])
    x, y, context = exact(x), exact(y), exact(context)
    system = np.column_stack(
        [x.T @ x + np.diag([Fraction(1, prior_sd**2)] * len(context)), context]
    )
    for i in range(len(context)):
        system[i] /= system[i, i]
        others = np.arange(len(context)) != i
        system[others] -= np.outer(system[others, i], system[i])
    return stats.norm(float(system[:, -1] @ (x.T @ y)), float(system[:, -1] @ context) ** 0.5)


@pytest.mark.parametrize("singly", [False, True])
@pytest.mark.parametrize("case", [30, 31])
def test_features_that_are_nearly_collinear(case, singly):
    rng, size = np.random.default_rng(0), 3000
    if case == 30:
        x = np.column_stack([np.ones(size), np.eye(3)[np.arange(size) % 3]])
    else:
        began = 1.8e9 + np.sort(rng.integers(10**6, size=size))
        x = np.column_stack([np.ones(size), began, began + rng.integers(60, size=size)])
    y, agent = rng.normal(0.5, 1, size), pb.Agent(F.LinearGaussian(100), 1, sampler="exact", seed=0)
    for part in np.split(np.arange(size), size if singly else 1):
        agent.update(0, y[part[0]], x[part[0]]) if singly else agent.update_batch(0 * part, y, x)
    assert_follows(agent.draw(x[-1], size=20_000)[:, 0], value_law(x, y, 100, x[-1]), 0)


@pytest.mark.parametrize("order", [1, -1])
def test_an_outlier_counts_alike_before_and_after_many_zeros(order):
    agent = pb.Agent(F.NormalInverseGamma(), 1, sampler="exact", seed=0)
    for reward, count in [(999, 1), (0, 5_000_000)][::order]:
        agent.update_batch([0], [reward], counts=[count])
    assert agent.draw(size=100_000).std() == pytest.approx(0.0002, rel=0.012)


def test_billions_of_trials_are_counted_exactly(run, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("arm,clicks,views\na,30000000,3000000000\nb,30100000,3000000000\n")
    options = "--arm", "arm", "--reward", "clicks", "--trials", "views", "--model", "bernoulli"
    status, printed, _ = run("analyze", path, *options)
    assert not status and "3,000,000,000" in printed


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_to_spawn():
    agent, forking = pb.Agent(F.Gaussian(), 2), multiprocessing.get_context("fork")
    heard, told = forking.Pipe()

    def work():
        for call in (agent.select, agent.summary, lambda: pb.Agent(F.Poisson(), 2)):
            with pytest.raises(RuntimeError) as error:
                call()
            told.send(str(error.value))

    worker = forking.Process(target=work, daemon=True)
    worker.start()
    for _ in range(3):
        assert heard.poll(60) and "spawn" in heard.recv()
    worker.join()
    assert agent.select() in (0, 1)


def test_a_copy_carries_on_with_the_policys_state():
    agent = pb.Agent(F.Gaussian(), list("abcd"), sampler="exact", policy="round-robin", seed=0)
    agent.remove_arm("b")
    agent.select()
    pulls = pb.simulate(agent, pb.envs.Gaussian([0, 0, 0]), horizon=1).pulls
    assert pulls.sel(arm=agent.select()) == 1 and not pulls.sel(arm="a")


def test_a_look_with_the_agents_seed_is_independent_of_its_decisions():
    agent = pb.Agent(F.Gaussian(), 2, sampler="exact", seed=7)
    looked = agent.draw(size=2000, seed=7).argmax(axis=1)
    assert abs(np.mean(looked == agent.select_batch(size=2000)) - 0.5) < 0.05


def test_the_kernel_notices_a_change_in_the_middle_of_a_long_column():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal(mean, 1), obs=y.to_numpy())

    y = pandas.Series(np.zeros(400))
    mcmc = MCMC(pb.ULA(model), num_warmup=1, num_samples=500, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(jax.random.key(1), y.mask((y.index >= 100) & (y.index < 300), 4.0))
    assert_follows(np.asarray(mcmc.get_samples()["mean"]), stats.norm(2, 0.05))
