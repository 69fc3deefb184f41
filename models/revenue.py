"""Which price earns most: a chance of purchase times a log-normal amount, two outcomes a row."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = ["cheap", "standard", "premium"]
arm_params = {"list_price": [10.0, 20.0, 40.0]}
example = {"reward": {"bought": 1, "amount": 9.5}}


def model(reward, list_price):
    rate = numpyro.sample("rate", dist.Beta(1, 9))
    location = numpyro.sample("location", dist.Normal(jnp.log(list_price), 0.5))
    spread = numpyro.sample("spread", dist.Gamma(4, 10))
    numpyro.sample("bought", dist.Bernoulli(rate), obs=reward["bought"])
    with numpyro.handlers.mask(mask=reward["bought"] == 1):
        numpyro.sample("amount", dist.LogNormal(location, spread), obs=reward["amount"])
    numpyro.deterministic("value", rate * jnp.exp(location + spread**2 / 2))


def scenario():
    truth = {"rate": [0.2, 0.13, 0.04], "location": [2.4, 3.0, 3.6], "spread": [0.3, 0.4, 0.4]}
    return pb.envs.FromModel(model, arms, params=truth, arm_params=arm_params, example=example)
