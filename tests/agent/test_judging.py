"""`posterior` for ArviZ's leave-one-out and predictive checks, against closed forms."""

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from matplotlib import pyplot
from scipy import stats

import ppl_bandits as pb
from tests.checks import SIGMAS, assert_follows, assert_share

BOTH = {"log_likelihood": True, "predictive": True, "seed": 0}
LABELS = ["a", "b", "c"]
_rng = np.random.default_rng(0)
ARMS = _rng.integers(3, size=60)
REWARDS = _rng.normal(ARMS - 1.0)


def gaussian(sampler="exact", model=None, **options):
    return pb.Agent(model or pb.families.Gaussian(), LABELS, sampler=sampler, seed=0, **options)


def taught(agent, **given):
    agent.update_batch(np.take(LABELS, ARMS), REWARDS, **given)
    return agent


def jointly(sampler="exact"):
    """The same model as `gaussian`, with one posterior."""
    return gaussian(sampler, pb.families.LinearArms(np.eye(3)))


def assert_exact_loo(tree, weights):
    """Each listed observation's score is its density once it is taken out of its arm's rows."""
    scores = arviz.loo(tree, pointwise=True)
    rows = np.flatnonzero(weights)[tree.log_likelihood["row"].values]
    arms, rewards, left_out = ARMS[rows], REWARDS[rows], np.minimum(weights[rows], 1)
    precision = 1 + np.bincount(ARMS, weights)[arms] - left_out
    mean = (np.bincount(ARMS, weights * REWARDS)[arms] - left_out * rewards) / precision
    exact = stats.norm.logpdf(rewards, mean, np.sqrt(1 + 1 / precision))
    # To first order the estimate is the mean of the log likelihood over the draws.
    spread = np.sqrt(((rewards - mean) ** 2 + 1 / precision) / precision)
    effective = arviz.ess(tree, var_names="value")["value"].values.min()
    assert (abs(scores.elpd_i.values - exact) < SIGMAS * spread / np.sqrt(effective)).all()
    assert tree.log_likelihood["arm"].values.tolist() == np.take(LABELS, arms).tolist()
    return rows


@pytest.mark.parametrize("sampler", ["exact", "sgld", "laplace"])
def test_leave_one_out_is_the_exact_one(sampler):
    tree = taught(gaussian(sampler)).posterior(500, log_likelihood=True, seed=0)
    assert assert_exact_loo(tree, np.ones(60)).tolist() == list(range(60))
    assert "posterior_predictive" not in tree


@pytest.mark.parametrize("make", [gaussian, jointly])
def test_one_of_a_rows_count_is_left_out_at_a_time(make):
    counts = np.resize([1, 4, 2], 60)
    tree = taught(make(), counts=counts).posterior(**BOTH)
    assert np.bincount(assert_exact_loo(tree, counts)).tolist() == counts.tolist()
    expanded = make()
    expanded.update_batch(np.take(LABELS, ARMS).repeat(counts), REWARDS.repeat(counts))
    same = expanded.posterior(**BOTH)
    for group in ("log_likelihood", "observed_data", "posterior_predictive"):
        np.testing.assert_allclose(tree[group]["reward"], same[group]["reward"], atol=1e-6)


def test_a_light_row_is_listed_by_chance_and_only_its_weight_is_left_out():
    weights = np.resize([0.3, 0.3, 1.5, 0.1], 60)
    trees = [
        taught(make(), weights=weights).posterior(5000, log_likelihood=True, seed=seed)
        for seed, make in enumerate([gaussian, jointly])
    ]
    first, second = (assert_exact_loo(tree, weights) for tree in trees)
    assert first.tolist() == second.tolist() and len(first) == 33
    assert (abs(np.bincount(first, minlength=60) - weights) < 1).all()


def test_rows_are_listed_in_proportion_to_weights_whatever_their_order():
    agent = pb.Agent(pb.families.Gaussian(), 2, sampler="exact")
    agent.update_batch([0, 1] * 1000, np.zeros(2000), weights=[0.2, 0.8] * 1000)
    arms = agent.posterior(4, 1, predictive=True).observed_data["arm"].values
    assert len(arms) == 1000
    assert_share(arms, 0.8)


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        (pb.forgetting.HalfLife(20), 2 ** (np.arange(-59, 1) / 20)),
        (pb.forgetting.Window(25), 1.0 * (np.arange(60) >= 35)),
        (None, np.ones(60)),
    ],
)
def test_forgotten_rows_count_at_their_present_weights(rule, weights):
    streamed, at_once = gaussian(forget=rule), taught(gaussian(forget=rule))
    for arm, reward in zip(ARMS, REWARDS, strict=True):
        streamed.update(LABELS[arm], reward)
    listed = []
    for agent in (streamed, at_once):
        agent.decay(0.7)
        listed.append(assert_exact_loo(agent.posterior(**BOTH), 0.7 * weights).tolist())
    assert listed[0] == listed[1] and abs(len(listed[0]) - 0.7 * weights.sum()) < 1


@pytest.mark.parametrize(
    "sampler", [pb.samplers.Exact(gamma=[0.2, 1, 3]), pb.samplers.SGLD(output_noise=True)]
)
def test_the_model_is_judged_without_the_samplers_exploration(sampler):
    assert_exact_loo(taught(gaussian(sampler)).posterior(500, log_likelihood=True), np.ones(60))


@pytest.mark.parametrize("make", [gaussian, jointly])
@pytest.mark.parametrize("weight", [1, 0.8])
def test_the_rows_of_a_removed_arm_are_not_judged(make, weight):
    agent = taught(make(), weights=np.full(60, weight))
    agent.remove_arm("a")
    rows = assert_exact_loo(agent.posterior(**BOTH), np.full(60, weight))
    assert ARMS[rows].min() == 1 and abs(len(rows) - weight * np.count_nonzero(ARMS)) < 1


def test_decisions_that_wait_are_neither_judged_nor_learnt():
    agent = pb.Agent(pb.families.Gaussian(), 1, sampler="exact", timeout=10, default_reward=0)
    for number, time in enumerate([0, 1, 20, 21]):
        agent.decide(id=number, now=time)
        if number % 2:
            agent.report(number, 3.0 * number, now=time)
    agent.expire(now=22)
    tree = agent.posterior(**BOTH)
    assert tree.observed_data["reward"].values.tolist() == [0, 3]
    assert_follows(tree.posterior["mean"].values.ravel(), stats.norm(1, 3**-0.5))


def test_replicates_follow_the_posterior_predictive_and_are_independent_given_a_draw():
    tree = taught(gaussian(), counts=np.full(60, 3)).posterior(**BOTH)
    replicates, arms = tree.posterior_predictive["reward"], ARMS.repeat(3)
    np.testing.assert_array_equal(tree.observed_data["reward"], REWARDS.repeat(3))
    precision, total = 1 + np.bincount(arms)[arms[-1]], 3 * np.bincount(ARMS, REWARDS)[arms[-1]]
    law = stats.norm(total / precision, np.sqrt(1 + 1 / precision))
    assert_follows(replicates.values[..., -1].ravel(), law)
    noise = replicates.values - tree.posterior["mean"].values[..., arms]
    assert_follows(noise.sum(axis=-1).ravel(), stats.norm(0, np.sqrt(180)))


def sales(reward):
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    level = numpyro.sample("level", dist.Normal(0, 1))
    with numpyro.handlers.mask(mask=~jnp.isnan(reward["bought"])):
        numpyro.sample("bought", dist.Bernoulli(rate), obs=reward["bought"])
    with numpyro.handlers.mask(mask=reward["bought"] == 1), numpyro.handlers.scope(prefix="cart"):
        numpyro.sample("amount", dist.Normal(level, 1), obs=reward["amount"])
    numpyro.deterministic("value", rate * level)


def test_several_outcomes_are_left_out_together_and_predicted_where_they_are_not_masked(tmp_path):
    bought = np.resize([1, 0, np.nan, 0], 60)
    amount = np.where(bought == 1, REWARDS, np.nan)
    agent = pb.Agent(sales, ["only"], example={"reward": {"bought": 1, "amount": 1}}, seed=0)
    agent.update_batch(["only"] * 60, {"bought": bought, "amount": amount})
    agent.posterior(250, **BOTH).to_netcdf(tmp_path / "tree.nc")
    tree = xarray.load_datatree(tmp_path / "tree.nc")

    rate, level = (tree.posterior[name].values for name in ("rate", "level"))
    of_amount = np.nan_to_num(stats.norm.logpdf(amount, level))
    whole = (stats.bernoulli.logpmf(bought, rate) + of_amount)[..., ~np.isnan(bought)]
    np.testing.assert_allclose(tree.log_likelihood["bought+cart.amount"], whole, 1e-5)
    assert arviz.loo(tree).n_data_points == 45
    assert arviz.loo(tree, var_name="cart.amount").n_data_points == 15
    np.testing.assert_allclose(tree.observed_data["cart.amount"], amount[::4], 1e-6)
    others = (amount[::4].sum() - amount[::4]) / 15
    exact = stats.norm.cdf(amount[::4], others, np.sqrt(1 + 1 / 15))
    # The sd of a share among 500 effective draws is at most 0.022.
    np.testing.assert_allclose(arviz.loo_pit(tree)["cart.amount"], exact, atol=SIGMAS * 0.022)
    arviz.plot_ppc_dist(tree, var_names="cart.amount", num_samples=2)
    arviz.plot_ppc_pava(tree, var_names="bought")
    pyplot.close("all")


def test_a_site_that_is_masked_in_every_row_is_left_out():
    agent = pb.Agent(sales, ["only"], example={"reward": {"bought": 1, "amount": 1}}, seed=0)
    agent.update("only", {"bought": np.nan, "amount": np.nan})
    with pytest.raises(ValueError, match="masks all"):
        agent.posterior(10, **BOTH)
    agent.update("only", {"bought": 0, "amount": np.nan})
    observed = agent.posterior(10, **BOTH).observed_data
    assert list(observed) == ["bought"] and observed["bought_row"].values.tolist() == [1]


def gauges(reward):
    mean = numpyro.sample("mean", dist.Normal(jnp.array([-50, 50]), 1))
    with numpyro.handlers.mask(mask=~jnp.isnan(reward)):
        numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)
    numpyro.deterministic("value", mean.sum())


def test_an_array_of_outcomes_keeps_its_axis_until_a_part_of_one_is_missing():
    agent = pb.Agent(gauges, 1, example={"reward": [0, 0]}, seed=0)
    agent.update(0, [-50, 50])
    assert agent.posterior(10, predictive=True).posterior_predictive["reward"].shape[2:] == (1, 2)
    agent.update(0, [np.nan, 51])
    tree = agent.posterior(10, predictive=True)
    assert tree.observed_data["reward"].values.tolist() == [-50, 50, 51]
    assert tree.observed_data["row"].values.tolist() == [0, 0, 1]
    assert (abs(tree.posterior_predictive["reward"].values - [-50, 50, 51]) < 10).all()


def keen(reward):
    premium = numpyro.sample("premium", dist.Normal(4, 0.1))
    with numpyro.plate("rows", len(reward["bought"])):
        is_keen = numpyro.sample("is_keen", dist.Bernoulli(0.2), infer={"enumerate": "parallel"})
        numpyro.sample("bought", dist.Bernoulli(0.1 + 0.8 * is_keen), obs=reward["bought"])
        with numpyro.handlers.mask(mask=reward["bought"] == 1):
            numpyro.sample("amount", dist.Normal(premium * is_keen, 0.3), obs=reward["amount"])
    numpyro.deterministic("value", premium)


def test_a_discrete_latent_is_summed_out_and_is_drawn_given_the_earlier_outcomes():
    example = {"reward": {"bought": 1, "amount": 4}}
    agent = pb.Agent(keen, 1, example=example, sampler="laplace", seed=0)
    agent.update_batch([0, 0], {"bought": [0, 1], "amount": [0, 3.5]})
    tree = agent.posterior(500, **BOTH)
    assert_share(tree.posterior_predictive["bought"].values.ravel(), 0.26)
    assert_share(tree.posterior_predictive["amount"].values.ravel() > 2, 0.18 / 0.26)
    premium = tree.posterior["premium"].values[..., 0]
    exact = 0.18 * stats.norm.pdf(3.5, premium, 0.3) + 0.08 * stats.norm.pdf(3.5, 0, 0.3)
    np.testing.assert_allclose(
        tree.log_likelihood["amount+bought"][..., 1], np.log(exact), atol=1e-4
    )
    # No parameter affects the first row.
    assert arviz.loo(tree, pointwise=True).elpd_i[0] == pytest.approx(np.log(0.74), 1e-5)


def by_factor(reward):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    numpyro.factor("fit", dist.Normal(mean, 1).log_prob(reward))
    numpyro.deterministic("value", mean)


def by_residual(reward):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    numpyro.sample("fit", dist.Normal(0, 1), obs=reward - mean)
    numpyro.deterministic("value", mean)


@pytest.mark.parametrize("model", [by_factor, by_residual])
def test_a_site_with_no_outcome_to_draw_has_only_a_log_likelihood(model):
    agent = taught(gaussian("laplace", model))
    with pytest.raises(pb.ModelError, match="'fit'.*log_likelihood=True alone"):
        agent.posterior(**BOTH)
    assert_exact_loo(agent.posterior(500, log_likelihood=True, seed=0), np.ones(60))


def test_too_many_observations_are_refused_and_a_sample_of_them_is_not():
    agent = taught(gaussian(), counts=np.full(60, 10**12))
    with pytest.raises(ValueError, match="60,000,000,000,000 obs.*max_observations=25000 "):
        agent.posterior(**BOTH)
    tree = agent.posterior(max_observations=120, **BOTH)
    assert np.bincount(assert_exact_loo(tree, np.full(60, 1e12))).tolist() == [2] * 60


def test_an_agent_with_no_rows_has_nothing_to_judge():
    with pytest.raises(ValueError, match="no observations"):
        gaussian().posterior(predictive=True)


def test_judging_repeats_with_a_seed_and_changes_neither_the_draws_nor_a_decision():
    judged, left_alone = taught(gaussian("sgld")), taught(gaussian("sgld"))
    tree = judged.posterior(50, **BOTH)
    assert tree.equals(judged.posterior(50, **BOTH))
    assert tree.posterior.equals(judged.posterior(50, seed=0).posterior)
    other = judged.posterior(50, predictive=True, seed=1)
    assert not tree.posterior_predictive.equals(other.posterior_predictive)
    assert [judged.select() for _ in range(300)] == [left_alone.select() for _ in range(300)]
