"""Which home page leads to most page views: Poisson counts that depend on the visitor."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = ["feed", "grid", "search"]


def model(context, reward):
    w = numpyro.sample("w", dist.Normal(0, 0.5).expand([context.shape[-1]]).to_event(1))
    numpyro.sample("reward", dist.Poisson(jnp.exp(context @ w)), obs=reward)


def scenario():
    """An intercept, and the visitor's age and past activity as standard scores."""

    def visitor(key):
        return jax.random.normal(key, (3,)).at[0].set(1)

    truth = {"w": [[0.8, 0.3, 0.1], [0.7, -0.2, 0.3], [0.5, 0.0, -0.3]]}
    return pb.envs.FromModel(model, arms, params=truth, context=visitor)
