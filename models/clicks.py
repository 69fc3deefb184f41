"""Which banner gets clicked, given features of the visitor: a logistic regression for each arm."""

import jax
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = ["red", "green", "blue"]


def model(context, reward):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([context.shape[-1]]).to_event(1))
    numpyro.sample("reward", dist.Bernoulli(logits=context @ w), obs=reward)


def scenario():
    """Three features and an intercept. Each run draws its own true weights from the prior."""

    def visitor(key):
        return jax.random.normal(key, (4,)).at[0].set(1)

    return pb.envs.FromModel(model, arms, context=visitor)
