"""Models that NUTS takes: scopes, scans, masks made from NaN, codes and enumerated latents."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy import stats
from scipy.special import logsumexp

import ppl_bandits as pb
from ppl_bandits.model.columns import Columns
from ppl_bandits.model.program import Program
from tests.checks import assert_follows, law_on
from tests.compiling import quick_jit

NAN, ENUMERATE = float("nan"), {"enumerate": "parallel"}


def drawn(agent, site, size=3000):
    return agent.posterior(size, 1).posterior[site].values[0, :, 0]


def masks_nan(reward):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    with numpyro.handlers.mask(mask=~jnp.isnan(reward)):
        numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)


@pytest.mark.parametrize("singly", [False, True])
def test_a_mask_made_from_nan_hides_missing_outcomes(singly, tmp_path):
    agent = pb.Agent(masks_nan, 1, seed=0)
    for part in np.split(np.array([NAN, 5] * 4), 8 if singly else 1):
        agent.update(0, part[0]) if singly else agent.update_batch([0] * 8, part)
    agent.save(tmp_path / "agent")
    agent = pb.Agent.load(tmp_path / "agent", masks_nan)
    assert_follows(agent.draw(size=3000)[:, 0], stats.norm(20 / 4.01, 4.01**-0.5))


def test_a_context_may_be_nan_only_where_the_model_tests_for_it():
    def model(context, reward):
        w = numpyro.sample("w", dist.Normal(0, 1))
        age = jnp.where(jnp.isnan(context["age"]), 2.0, context["age"])
        numpyro.sample("reward", dist.Normal(w * age * (context["known"] > 0), 1), obs=reward)

    agent = pb.Agent(model, 1, seed=0)
    agent.update(agent.select({"age": NAN, "known": 1}), 3.0, {"age": NAN, "known": 1})
    assert_follows(drawn(agent, "w"), stats.norm(6 / 5, 5**-0.5))
    with pytest.raises(ValueError, match=r"context\['known'\] = nan is not finite"):
        agent.update(0, 3.0, {"age": 1, "known": NAN})


def test_latents_under_a_scope_are_learnt():
    def model(reward):
        with numpyro.handlers.scope(prefix="visits"):
            rate = numpyro.sample("rate", dist.Gamma(2, 1))
        numpyro.sample("reward", dist.Poisson(rate), obs=reward)

    agent = pb.Agent(model, 1, seed=0)
    assert agent._now.bandit.model.density.prior_can_be_drawn
    agent.update_batch([0] * 3, [4, 0, 2])
    assert_follows(drawn(agent, "visits.rate"), stats.gamma(8, scale=1 / 4))


def test_a_latent_inside_a_scan_is_learnt():
    def model(context, reward):
        def step(level, _):
            level = numpyro.sample("level", dist.LogNormal(jnp.log(level), 1))
            return level, level

        levels = scan(step, 1.0, None, length=4)[1]
        numpyro.sample("reward", dist.Normal(jnp.log(levels)[context], 1), obs=reward)

    agent = pb.Agent(model, 1, seed=0)
    agent.update(0, 5.0, 3)
    # A random walk with variances 1 to 4, whose end is seen with unit noise.
    levels = np.log(drawn(agent, "level"))
    assert_follows(levels[:, 3], stats.norm(4, 0.8**0.5))
    assert_follows(levels[:, 0], stats.norm(1, 0.8**0.5))


class Unit(dist.Distribution):
    def __init__(self, loc):
        self.loc = loc
        super().__init__(jnp.shape(loc))

    def log_prob(self, value):
        return -((value - self.loc) ** 2) / 2


def test_a_distribution_with_no_support_suits_only_an_outcome():
    def model(reward):
        mean = numpyro.deterministic("value", numpyro.sample("mean", dist.Normal(0, 1)))
        numpyro.sample("reward", Unit(mean), obs=reward)

    agent = pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * 3, [1.0, 2.0, 5.0])
    assert_follows(agent.draw(size=3000)[:, 0], stats.norm(2, 0.5))
    with pytest.raises(pb.ModelError, match="'mean' has no support"):
        pb.Agent(lambda reward: numpyro.sample("mean", Unit(0.0)), 1)


def looking_up(how):
    def model(context, reward):
        effect = numpyro.sample("effect", dist.Normal(0, 1).expand([5]))
        numpyro.sample("reward", dist.Normal(how(effect, context), 1), obs=reward)

    return model


@pytest.mark.parametrize(
    "how",
    [
        lambda effect, code: effect[code],
        lambda effect, code: jnp.take(effect, code.astype(int)),
        lambda effect, code: jnp.outer(effect, effect)[0 * code, code],
    ],
    ids=["brackets", "take", "two axes"],
)
def test_a_code_out_of_range_is_refused(how):
    agent = pb.Agent(looking_up(how), 2, seed=0)
    agent.update(0, 1.0, 4)
    for code in (-1, 99):
        message = f"context gives the index {code}, but .* 0 to 4"
        with pytest.raises(ValueError, match=f"Row 2: {message}"):
            agent.update_batch([0, 1, 1], [0.0] * 3, [0, 3, code])
        with pytest.raises(ValueError, match=f"Row 1: {message}"):
            agent.select_batch([0, code])
        for call in (agent.select, agent.summary, lambda code: agent.update(0, 1.0, code)):
            with pytest.raises(ValueError, match=message):
                call(code)
    assert "1 observations" in repr(agent)


@pytest.mark.parametrize(
    "how",
    [
        lambda effect, code: jnp.where(code >= 0, effect[code], 0),
        lambda effect, code: effect.at[code + 9].get(mode="clip"),
        lambda effect, code: effect[-jnp.abs(code)],
    ],
    ids=["masked", "clipped", "from the end"],
)
def test_a_code_out_of_range_is_refused_that_the_model_provides_for(how):
    agent = pb.Agent(looking_up(how), 1, seed=0)
    agent.update(agent.select(-1), 1.0, -1)
    assert "1 observations" in repr(agent)


def by_scan(effect, codes):
    return jax.lax.scan(lambda _, code: (None, effect[code]), None, codes)[1]


def by_while(effect, codes):
    def step(state):
        i, signs = state
        return i + 1, signs.at[i].set(jnp.array([1.0, -1, 2, 3, 1])[codes[i]])

    start = 0, jnp.zeros(len(codes))
    return effect[0] * jax.lax.while_loop(lambda x: x[0] < len(codes), step, start)[1]


def by_cond(effect, codes, lowest=-9):
    def one(code):
        return jax.lax.cond(code >= lowest, lambda: effect[code], lambda: 0.0)

    return jax.lax.map(one, codes)


def by_switch(effect, code):
    return jax.lax.switch(code, [lambda i=i: effect[i] for i in range(5)])


def by_custom_jvp(effect, codes):
    pick = jax.custom_jvp(lambda effect, codes: effect[codes])
    pick.defjvp(lambda given, tangents: (given[0][given[1]], tangents[0][given[1]]))
    return pick(effect, codes)


ROUTES = {
    "vmap": lambda effect, codes: jax.vmap(lambda code: effect[code])(codes),
    "vmap of rows": lambda x, codes: jax.vmap(lambda code: jnp.outer(x, x)[code].sum())(codes),
    "checkpoint": jax.checkpoint(lambda effect, codes: effect[codes]),
    "scan": by_scan,
    "while": by_while,
    "cond": by_cond,
    "switch": lambda effect, codes: jax.lax.map(lambda code: by_switch(effect, code), codes),
    "vmap of switch": jax.vmap(by_switch, (None, 0)),
    "custom_jvp": by_custom_jvp,
    "dynamic_slice": lambda x, codes: jax.lax.dynamic_slice(jnp.append(x, 1), codes[:1], [2]).sum(),
    "take_along_axis": lambda effect, codes: jnp.take_along_axis(effect, codes, 0),
    "unsigned": lambda effect, codes: effect[codes.astype(jnp.uint8)],
    "equal ends": lambda effect, codes: effect[0] * jnp.array([1.0, 2, 3, 2, 1])[codes],
    "table of codes": lambda effect, codes: effect[jnp.array([0, 1, 1, 2, 0])[codes]],
    "table of flags": lambda x, codes: x[0] * jnp.take(jnp.arange(5) % 2 == 0, codes),
    "threshold": lambda x, codes: x[0] * (jnp.array([1.0, 20, 30, 20, 1])[codes] > 10),
}


def stray_among(how):
    """What the checks of an agent's requests find, without the agent."""

    def value(params, z, row):
        return how(z, row["context"][None]).sum()

    effect = np.float32([0.3, -1, 2, 0.5, 0.3])
    columns = Columns(Program(value, {}, effect, {"context": np.int32(0)}))
    return lambda *codes: columns.stray((len(codes),), {}, effect, {"context": np.int32(codes)})


@pytest.mark.parametrize("route", ROUTES)
def test_a_code_out_of_range_is_found_by_every_route(route):
    stray = stray_among(ROUTES[route])
    assert stray(0, 1, 2, 3, 4) is None
    for code in (-1, 5, 99):
        message = f"context gives the index {code}, but the model's levels there run from 0 to 4."
        assert stray(4, code, 0) == ((1,), message)


@pytest.mark.parametrize(
    "how",
    [
        lambda effect, codes: by_cond(effect, codes, lowest=0),
        lambda effect, codes: (codes >= 0) * by_scan(effect, codes),
        lambda effect, codes: ROUTES["vmap"](effect, codes.clip(0, 4)),
        lambda effect, codes: jnp.take(effect, codes - 9, fill_value=0),
        lambda effect, codes: jax.nn.one_hot(codes, 5) @ effect,
    ],
    ids=["branch not taken", "multiplied by 0", "clipped", "filled", "one_hot"],
)
def test_a_code_out_of_range_that_picks_nothing_is_allowed(how):
    assert stray_among(how)(2, -1) is None


def test_an_agent_refuses_a_code_out_of_range_inside_a_loop():
    agent = pb.Agent(looking_up(by_scan), 1, seed=0)
    with pytest.raises(ValueError, match="Row 1: context gives the index 99"):
        agent.update_batch([0, 0], [1.0, 1.0], [4, 99])


def test_a_simulation_stops_at_a_code_out_of_range():
    model = looking_up(lambda effect, code: effect[code])
    world = pb.envs.FromModel(model, 2, context=np.array([0] * 20 + [7]))
    with pytest.raises(ValueError, match="out of range"):
        pb.simulate(pb.Agent(model, 2, policy="uniform", sampler="laplace"), world, horizon=300)


def two_classes(reward):
    gap = numpyro.sample("gap", dist.Normal(2, 1))
    with numpyro.plate("rows", len(reward)):
        kind = numpyro.sample("kind", dist.Bernoulli(0.3), infer=ENUMERATE)
        numpyro.sample("reward", dist.Normal(gap * kind, 1), obs=reward)


def test_an_enumerated_class_for_each_row_is_summed_out():
    rng, grid = np.random.default_rng(0), np.linspace(0, 6, 2000)
    y = 3 * (rng.random(60) < 0.3) + rng.normal(size=60)
    each = [np.log(p) + stats.norm.logpdf(y[:, None], k * grid) for k, p in enumerate([0.7, 0.3])]
    law = law_on(grid, logsumexp(each, axis=0).sum(axis=0) + stats.norm.logpdf(grid, 2))

    agent = pb.Agent(two_classes, 1, seed=0)
    agent.update_batch([0] * 60, y)
    posterior = agent.posterior(3000, 1).posterior
    assert_follows(posterior["gap"].values.ravel(), law)
    np.testing.assert_allclose(posterior["value"], 0.3 * posterior["gap"], rtol=1e-4)

    mcmc = MCMC(pb.SGLD(two_classes), num_warmup=5, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    assert_follows(np.asarray(mcmc.get_samples()["gap"]), law)


def test_an_environment_draws_enumerated_latents():
    world = pb.envs.FromModel(two_classes, 1, params={"gap": [20.0]})
    truth, keys = world.init(jax.random.key(0)), jax.random.split(jax.random.key(1), 4000)
    now = world.round(keys[0], truth, 0)
    rewards = jax.jit(jax.vmap(lambda key: world.reward(key, truth, now, 0)))(keys)
    assert np.mean(rewards > 10) == pytest.approx(0.3, abs=0.03)


def class_seen_in(how):
    def model(context, reward):
        gap = numpyro.sample("gap", dist.Normal(10, 1))
        with numpyro.plate("rows", len(reward)):
            kind = numpyro.sample("kind", dist.Bernoulli(0.3), infer=ENUMERATE)
            how(dist.Normal(kind, 0.5), context)
            numpyro.factor("doubt", -kind * reward**2)
            numpyro.sample("reward", dist.Normal(gap * kind, 1), obs=reward)

    return model


@pytest.mark.parametrize(
    "how",
    [
        lambda law, context: numpyro.sample("seen", law, obs=context),
        lambda law, context: numpyro.factor("seen", law.log_prob(context)),
    ],
    ids=["observed", "factor"],
)
def test_the_value_follows_what_the_context_tells_of_an_enumerated_class(how):
    contexts = np.array([-3.0, 0.2, 0.9, 4.0])
    odds = 0.3 * stats.norm.pdf(contexts, 1, 0.5) / (0.7 * stats.norm.pdf(contexts, 0, 0.5))
    chances = odds / (1 + odds)
    world = pb.envs.FromModel(class_seen_in(how), 1, params={"gap": [20.0]}, context=contexts)
    truth = world.init(jax.random.key(0))

    def played(key):
        first, second = jax.random.split(key)
        now = world.round(first, truth, 0)
        return now.context, now.means[0], world.reward(second, truth, now, 0)

    seen, means, rewards = quick_jit(jax.vmap(played))(jax.random.split(jax.random.key(1), 8000))
    for context, chance in zip(contexts, chances, strict=True):
        own = np.isclose(seen, context)
        np.testing.assert_allclose(means[own], 20 * chance, 1e-4, 1e-4)
        assert np.mean(rewards[own] > 10) == pytest.approx(chance, abs=4 * 0.5 / own.sum() ** 0.5)


def test_an_enumerated_latent_in_the_prior():
    def spike_and_slab(reward):
        is_slab = numpyro.sample("is_slab", dist.Bernoulli(0.5), infer=ENUMERATE)
        mean = numpyro.sample("mean", dist.Normal(0, jnp.where(is_slab, 2.0, 0.5)))
        numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)

    agent, grid = pb.Agent(spike_and_slab, 1, seed=0), np.linspace(-4, 7, 2000)
    agent.update(0, 2.0)
    prior = np.log(stats.norm.pdf(grid, 0, 2) + stats.norm.pdf(grid, 0, 0.5))
    assert_follows(drawn(agent, "mean"), law_on(grid, prior + stats.norm.logpdf(grid, 2)))


def test_an_enumerated_latent_that_rows_share_is_refused():
    def model(reward):
        mean = numpyro.sample("mean", dist.Normal())
        shift = numpyro.sample("shift", dist.Bernoulli(0.5), infer=ENUMERATE)
        with numpyro.plate("rows", len(reward)):
            numpyro.sample("reward", dist.Normal(mean + shift, 1), obs=reward)

    with pytest.raises(pb.ModelError, match="once the discrete latents are summed out"):
        pb.Agent(model, 1)
