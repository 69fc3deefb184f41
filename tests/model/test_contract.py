"""What a model may be, and how one that cannot work is refused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from scipy import stats

import ppl_bandits as pb
from models import hierarchical_clicks, revenue
from ppl_bandits.agent.setup import configure
from ppl_bandits.data.arms import Arms
from ppl_bandits.data.rows import Store, rows_of
from ppl_bandits.model import contract
from ppl_bandits.samplers import potential
from tests.checks import assert_follows
from tests.compiling import quick_jit

RNG = np.random.default_rng(0)


def mean():
    return numpyro.sample("mean", dist.Normal(0, 1))


def observe(location, reward):
    numpyro.sample("reward", dist.Normal(location, 1), obs=reward)


def centred_context(context, reward):
    observe(mean() * (context - context.mean()), reward)


def standardised_reward(reward):
    numpyro.deterministic("value", location := mean())
    observe(location, reward / reward.std())


def rows_broadcast(context, reward):
    observe(mean() * context[:, None], reward)


def averaged_factor(reward):
    numpyro.deterministic("value", location := mean())
    numpyro.factor("fit", -jnp.mean((reward - location) ** 2))


def ordinal(reward):
    numpyro.sample("reward", dist.OrderedLogistic(mean(), jnp.array([-1.0, 1.0])), obs=reward)


def discrete(reward):
    observe(numpyro.sample("coin", dist.Bernoulli(0.5)), reward)


def per_row(reward):
    with numpyro.plate("rows", len(reward)):
        observe(numpyro.sample("effect", dist.Normal()), reward)


def no_value(reward):
    numpyro.sample("y", dist.Normal(mean(), 1), obs=reward)


def value_reads_reward(reward):
    observe(location := mean(), reward)
    numpyro.deterministic("value", location + reward)


def value_is_nan(reward):
    observe(location := mean(), reward)
    numpyro.deterministic("value", jnp.log(location - 1))


def value_for_every_arm(arm, n_arms, reward):
    means = numpyro.sample("means", dist.Normal().expand([n_arms]))
    observe(numpyro.deterministic("value", means)[arm], reward)


def prior_reads_data(context, reward):
    observe(numpyro.sample("mean", dist.Normal(context.mean(), 1)), reward)


def never_observed(reward):
    numpyro.deterministic("value", mean())


def subsampled(reward):
    with numpyro.plate("rows", 100, subsample_size=10):
        observe(mean(), reward)


def python_branch(reward):
    observe(mean() if reward[0] > 0 else -mean(), reward)


def frozen_noise(reward):
    numpyro.sample("reward", dist.Normal(mean(), numpyro.param("noise", 1.0)), obs=reward)


def frozen_prior(reward):
    observe(numpyro.sample("mean", dist.Normal(numpyro.param("level", lambda key: 0.0))), reward)


def frozen_value(reward):
    observe(location := mean(), reward)
    numpyro.deterministic("value", location * numpyro.param("price", 2.0))


def frozen_class(reward):
    location = mean()
    with numpyro.plate("rows", len(reward)):
        share = dist.Bernoulli(numpyro.param("share", 0.3))
        kind = numpyro.sample("kind", share, infer={"enumerate": "parallel"})
        observe(location * kind, reward)


def frozen_steps(reward):
    def step(level, _):
        return numpyro.sample("level", dist.Normal(level, numpyro.param("step", 1.0))), None

    observe(scan(step, 0.0, None, length=2)[0], reward)


def network(priors):
    """Its weights are a param until priors replace them, as in NumPyro's random modules."""

    def model(reward):
        weights = numpyro.param("net$params", {"bias": 0.0, "scale": 1.0})
        weights = weights | {name: numpyro.sample(name, dist.Normal()) for name in priors}
        observe(weights["bias"] * weights["scale"], reward)

    return model


REFUSALS = [
    (frozen_noise, "'noise' is a numpyro.param.*give it a prior"),
    (frozen_prior, "'level' is a numpyro.param"),
    (frozen_steps, "'step' is a numpyro.param"),
    (frozen_value, "'price' is a numpyro.param"),
    (frozen_class, "'share' is a numpyro.param"),
    (network(["bias"]), "'net.params' is a numpyro.param"),
    (centred_context, "not independent at the site 'reward'.*outside the model"),
    (standardised_reward, "not independent"),
    (rows_broadcast, "not independent"),
    (averaged_factor, "not independent at the site 'fit'"),
    (ordinal, 'no mean.*deterministic\\("value"'),
    (discrete, "'coin' is discrete"),
    (per_row, "'effect' has an entry for each row"),
    (no_value, 'neither a "value" nor a "reward" site'),
    (value_reads_reward, "value depends on 'reward'"),
    (value_is_nan, 'is nan in the middle of the prior. Check the site "value"'),
    (value_for_every_arm, "index it with \\[arm\\]"),
    (prior_reads_data, "prior of 'mean' depends on the data"),
    (never_observed, "obs=reward"),
    (subsampled, "Remove subsample_size"),
    (python_branch, "traceable by JAX"),
    (lambda reward: observe(0, reward), "no latent site"),
    (lambda reward, price: None, "argument 'price'.*arm_params"),
    (lambda y=None: None, "argument named 'reward'"),
    (lambda reward: revenue.model(reward, 1.0), "example="),
    ("gaussian", "NumPyro function or a family"),
]


@pytest.mark.parametrize(("model", "cause"), REFUSALS)
def test_refusals_name_the_cause_before_any_reward(model, cause):
    context = 0.0 if model in (centred_context, rows_broadcast, prior_reads_data) else None
    with pytest.raises(pb.ModelError, match=f"(?s){cause}"):
        pb.Agent(model, 3).select(context)


@pytest.mark.parametrize("kernel", [pb.SGLD, pb.ULA])
def test_the_kernels_refuse_a_param(kernel):
    mcmc = MCMC(kernel(frozen_noise), num_warmup=1, num_samples=1, progress_bar=False)
    with pytest.raises(pb.ModelError, match="'noise' is a numpyro.param"):
        mcmc.run(jax.random.key(0), np.zeros(1000))


def density_of(model, **seen):
    return configure(model, Arms(1), None, "sgld", "thompson").describe(seen).model.density


@pytest.mark.parametrize(
    ("model", "dim"),
    [
        (network(["bias", "scale"]), 2),
        (numpyro.handlers.lift(frozen_noise, {"noise": dist.HalfNormal()}), 2),
        (numpyro.handlers.substitute(frozen_noise, {"noise": 2.0}), 1),
    ],
    ids=["sampled", "lifted", "substituted"],
)
def test_a_param_that_has_been_replaced_is_accepted(model, dim):
    assert density_of(model).dim == dim


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x: jax.lax.cond(True, f, f, x),
        lambda f: lambda x: jax.lax.scan(lambda both, _: (f(both[1]), None), (1.0, x), length=1)[0],
        lambda f: lambda x: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: f(s[1]), (1.0, x)),
    ],
    ids=["jit", "checkpoint", "cond", "scan", "while"],
)
def test_one_helper_may_return_both_a_priors_scale_and_a_feature(wrap):
    def model(context, reward, helper=lambda x: (jnp.asarray(2.0), x / 10)):
        scale, feature = wrap(helper)(context)
        observe(numpyro.sample("w", dist.Normal(0, scale)) * feature, reward)

    def bound(model):
        seen = {"context": np.ones(1), "reward": np.ones(1)}
        return contract.bind(contract.read_signature(model, 1, ()), {}, seen)

    assert bound(model).likelihood_sites == {"reward"}
    with pytest.raises(pb.ModelError, match="prior of 'w' depends on the data"):
        bound(partial(model, helper=lambda x: (2 + x[0] ** 2, x)))


def test_a_model_with_no_context_is_refused_at_once():
    with pytest.raises(pb.ModelError):
        pb.Agent(ordinal, 2)


@pytest.mark.parametrize(
    ("arm_params", "cause"),
    [
        ({"sd": [1, -1]}, "not finite for 1"),
        ({"sd": [1, 1, 1]}, "each of the 2 arms"),
        ({"sd": [1, np.nan]}, "finite"),
        ({"sd": [1, 1], "spread": [1, 1]}, "key 'spread'"),
    ],
)
def test_bad_arm_params(arm_params, cause):
    def model(reward, sd):
        observe(numpyro.sample("mean", dist.Normal(0, sd)), reward)

    with pytest.raises(ValueError, match=cause):
        pb.Agent(model, 2, arm_params=arm_params)


def summed_factor(reward):
    rate = numpyro.deterministic("value", numpyro.sample("rate", dist.Gamma(2, 1)))
    numpyro.factor("events", jnp.sum(reward) * jnp.log(rate))
    numpyro.factor("exposure", -len(reward) * rate)
    numpyro.factor("more prior", jnp.log(rate))


def test_summed_factors_give_the_right_posterior():
    y = RNG.poisson(4, 200)
    agent = pb.Agent(summed_factor, 1, seed=0)
    agent.update_batch([0] * 200, y)
    assert_follows(agent.draw(size=4000)[:, 0], stats.gamma(3 + y.sum(), scale=1 / 201))


def log_normal(reward):
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    numpyro.sample("reward", dist.LogNormal(mean(), spread), obs=reward)


def proportions(reward):
    shapes = numpyro.sample("shapes", dist.Gamma(2, 1).expand([2]))
    numpyro.sample("reward", dist.Beta(*shapes), obs=reward)


def ratings(reward):
    chances = numpyro.sample("chances", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("reward", dist.Categorical(chances), obs=reward)
    numpyro.deterministic("value", chances @ jnp.arange(3))


@numpyro.handlers.reparam(config={"mean": LocScaleReparam(0)})
def reparameterised(reward):
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    observe(numpyro.sample("mean", dist.Normal(0, spread)), reward)


def dependent_support(reward):
    high = numpyro.sample("high", dist.LogNormal())
    observe(numpyro.sample("mean", dist.Uniform(0, high)), reward)


def segments(context, reward):
    effects = numpyro.sample("effects", dist.Normal().expand([4]))
    observe(effects[context["segment"]] + mean() * context["age"], reward)


PURCHASES = {"bought": np.array([1, 0, 1]), "amount": np.array([3.0, 0.0, 8.0])}
DENSITIES = [
    (log_normal, {"reward": np.array([0.5, 2.0, 7.0])}, {}),
    (proportions, {"reward": np.array([0.2, 0.5, 0.9])}, {}),
    (ratings, {"reward": np.array([0, 2, 2])}, {}),
    (reparameterised, {"reward": np.array([1.0, 2, 3])}, {}),
    (dependent_support, {"reward": np.array([1.0, 2, 3])}, {}),
    (summed_factor, {"reward": np.array([1.0, 2, 3])}, {}),
    (revenue.model, {"reward": PURCHASES}, {"list_price": 5.0}),
    (hierarchical_clicks.model, {"reward": np.array([0, 1, 0]), "arm": np.zeros(3, int)}, {}),
    (
        segments,
        {"reward": np.ones(3), "context": {"segment": np.array([0, 3, 1]), "age": np.arange(3)}},
        {},
    ),
]


@pytest.mark.parametrize(("model", "data", "params"), DENSITIES)
def test_three_rows_in_a_buffer_of_64_have_numpyros_own_gradient(model, data, params):
    setup = configure(model, Arms(1), {k: [v] for k, v in params.items()}, "sgld", "thompson")
    targets = setup.describe(data).targets
    target, density = jax.tree.map(lambda x: x[0], targets), targets.density
    data = jax.tree.map(lambda x, leaf: x.astype(leaf.dtype), data, density.row)
    arguments = data | params | ({"n_arms": 1} if "arm" in data else {})

    @quick_jit
    def both(z):
        store = Store.empty(density.row, 1, 64)
        for i in range(3):
            store = store.append(0, jax.tree.map(lambda x, i=i: x[i], data), 1)
        ours = potential.posterior_of(target, store.view(0), 64)
        theirs = lambda z: potential_energy(model, (), arguments, density.unflatten(z))  # noqa: E731
        return ours(lambda energy: jax.value_and_grad(energy)(z)), jax.value_and_grad(theirs)(z)

    for ours, theirs in zip(*both(RNG.normal(size=density.dim)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_with_no_rows_an_invalid_placeholder_has_no_effect():
    def model(reward):
        numpyro.deterministic("value", location := mean())
        numpyro.factor("fit", location * jnp.log(reward - 1))

    targets = configure(model, Arms(1), None, "sgld", "thompson").describe({}).targets
    target = jax.tree.map(lambda x: x[0], targets)
    data, _ = rows_of({"reward": np.ones(4)}).take(jnp.arange(4))
    gradient = jax.jit(lambda w: jax.grad(potential.data_energy(target, data, w))(jnp.ones(1)))
    assert not np.isfinite(gradient(jnp.ones(4))).all()
    np.testing.assert_array_equal(gradient(jnp.zeros(4)), 0)


def test_several_outcomes_with_a_masked_amount():
    agent = pb.Agent(revenue.model, revenue.arms, arm_params=revenue.arm_params, seed=0)
    bought = RNG.random(300) < 0.2
    amount = np.where(bought, RNG.lognormal(3, 0.4, 300), RNG.choice([0, np.nan], 300))
    agent.update_batch(["cheap"] * 300, {"bought": bought, "amount": amount})
    agent.update_batch(["cheap"], [{"bought": 0, "amount": None}])
    for bad, cause in [
        ({"bought": 1, "amount": 0}, "outside the support of the model's site 'amount'"),
        ({"bought": 1, "amount": np.nan}, "missing"),
        ({"bought": np.nan, "amount": 3}, "missing"),
        ({"bought": 0, "amount": np.inf}, "not finite"),
        ({"bought": 0}, "keys \\['amount', 'bought'\\]"),
        (1.0, "must be a dict"),
    ]:
        with pytest.raises(ValueError, match=cause):
            agent.update("cheap", bad)

    drawn = agent.posterior(4000, 1).posterior.sel(chain=0)
    rate = stats.beta(1 + bought.sum(), 9 + 301 - bought.sum())
    assert_follows(drawn["rate"].sel(arm="cheap").values, rate)
    assert_follows(drawn["location"].sel(arm="premium").values, stats.norm(np.log(40), 0.5))
    expected = drawn["rate"] * np.exp(drawn["location"] + drawn["spread"] ** 2 / 2)
    np.testing.assert_allclose(drawn["value"], expected, rtol=1e-4)


def test_a_joint_model_of_contexts_arm_contexts_and_whole_arm_params():
    def model(context, arm_context, arm, reward, bonus, unused=7):
        w = numpyro.sample("w", dist.Normal().expand([2]))
        observe(context * (arm_context @ w) + bonus[arm], reward)

    bonus = np.array([0.0, 1.0, 2.0])
    by_label = dict(zip("cba", bonus[::-1], strict=True))
    agent = pb.Agent(model, list("abc"), sampler="laplace", arm_params={"bonus": by_label}, seed=0)
    arms, context, features = (
        RNG.integers(3, size=40),
        RNG.normal(size=40),
        RNG.normal(size=(40, 2)),
    )
    x = context[:, None] * features
    y = x @ [1, -1] + bonus[arms] + RNG.normal(size=40)
    agent.update_batch(np.array(list("abc"))[arms], y, context, arm_context=features)

    covariance = np.linalg.inv(x.T @ x + np.eye(2))
    w = covariance @ x.T @ (y - bonus[arms])
    offers = np.array([[1.0, 0], [0, 1], [1, 1]])
    draws = agent.draw(2.0, arm_context=offers, size=4000) - bonus
    for offer, values in zip(2 * offers, draws.T, strict=True):
        assert_follows(values, stats.norm(offer @ w, np.sqrt(offer @ covariance @ offer)))
    np.testing.assert_allclose(draws[:, 2], draws[:, 0] + draws[:, 1], atol=1e-5)

    assert agent.select(1.0, arm_context=[[0, 0], [50, 0]], among=["c", "a"]) == "a"
    assert agent.select(1.0, arm_context=[[50, 0], [0, 0]], among=["c", "a"]) == "c"
    with pytest.raises(ValueError, match="one entry for each candidate \\(3\\)"):
        agent.select(1.0, arm_context=offers[:2])


def test_a_reward_may_be_a_vector_whose_shape_the_first_update_shows():
    def model(reward):
        means = numpyro.sample("means", dist.Normal().expand([2]))
        numpyro.sample("reward", dist.Normal(means, 1).to_event(1), obs=reward)
        numpyro.deterministic("value", means[0] - means[1])

    agent = pb.Agent(model, 1, sampler="laplace", seed=0)
    agent.update(0, [3.0, 1.0])
    assert_follows(agent.draw(size=2000)[:, 0], stats.norm(1, 1))


def test_an_index_stays_an_integer_and_other_numbers_become_floats():
    agent = pb.Agent(segments, 1, sampler="laplace", seed=0)
    agent.update(0, 1, {"segment": 2, "age": 30})
    agent.update(0, 0.5, {"segment": 1.0, "age": 30.5})
    with pytest.raises(ValueError, match="context\\['segment'\\] = 1.5 is not a whole number"):
        agent.update(0, 0.5, {"segment": 1.5, "age": 30})


def test_a_value_that_overflows_is_an_error_and_never_an_argmax():
    def model(reward):
        observe(location := mean(), reward)
        numpyro.deterministic("value", jnp.exp(1000 * location))

    agent = pb.Agent(model, 40, sampler="laplace", seed=0)
    with pytest.raises(pb.SamplerError, match="value of a draw is not finite"):
        agent.select()


def spending(context, reward):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([2]))
    location = context["people"] @ w + 0 * context["time"]
    numpyro.sample("reward", dist.LogNormal(location, 1), obs=reward)
    numpyro.deterministic("value", jnp.exp(location + 0.5))


def test_a_large_feature_is_named_until_the_posterior_makes_up_for_it():
    agent, request = pb.Agent(spending, 1, seed=0), {"people": [3.0, 55_000.0], "time": 1e6}
    message = r"overflows on context\['people'\]\[1\] = 55000\. Rescale"
    batch = {name: [x] * 50 for name, x in request.items()}
    for call in (partial(agent.draw, request, size=50), partial(agent.select_batch, batch)):
        with pytest.raises(pb.SamplerError, match=message):
            call()

    x = RNG.uniform([0, 20_000], [3, 90_000], (50, 2))
    y = x @ [0.2, 3e-5] + RNG.normal(size=50)
    agent.update_batch([0] * 50, np.exp(y), {"people": x, "time": np.ones(50)})
    covariance, row = np.linalg.inv(x.T @ x + np.eye(2)), np.array(request["people"])
    law = stats.norm(row @ covariance @ x.T @ y + 0.5, np.sqrt(row @ covariance @ row))
    assert_follows(np.log(agent.draw(request, size=2000)[:, 0]), law)


def test_a_row_that_a_large_feature_makes_overflow_names_it():
    def model(context, reward):
        w = numpyro.sample("w", dist.Normal(9, 1).expand([2]))
        numpyro.sample("reward", dist.Poisson(jnp.exp(context @ w)), obs=reward)

    with pytest.raises(ValueError, match=r"Row 1: .* overflows on context\[0\] = 55000\."):
        pb.Agent(model, 1).update_batch([0, 0], [1, 1], [[0.0, 0.0], [55_000.0, 2.0]])


def test_too_many_parameters_for_laplace_are_refused_quickly():
    agent = pb.Agent(pb.families.LinearGaussian(), 2, sampler="laplace")
    with pytest.raises(pb.ModelError, match="1,001 parameters.*allows 1,000"):
        agent.select(np.ones(1001))
