"""Which of 91 prices earns most: one demand curve for all, so each sale teaches every price."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = list(range(500, 5001, 50))  # In cents, since a label is text or a whole number.
arm_params = {"price": [cents / 100 for cents in arms]}
COST = 4.0


def model(arm, reward, price):
    # What a visitor would pay is log-logistic, with this median.
    median = numpyro.sample("median", dist.LogNormal(jnp.log(15), 0.7))
    steepness = numpyro.sample("steepness", dist.LogNormal(jnp.log(3), 0.4))
    logits = steepness * jnp.log(median / price[arm])
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)
    numpyro.deterministic("value", (price[arm] - COST) * jax.nn.sigmoid(logits))


def scenario():
    truth = {"median": 22.0, "steepness": 4.0}
    return pb.envs.FromModel(model, arms, params=truth, arm_params=arm_params)
