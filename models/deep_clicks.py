"""Which of seven responses suits a case, by a neural network of about 1,000 weights in Equinox.

Its chains could never afford to forget their start, so the sampler soon gives them a fixed effort
for each round. Its draws are then rough: good for deciding, and no basis for an interval.
"""

import equinox as eqx
import jax
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.module import random_eqx_module

import ppl_bandits as pb

arms = 7
UNITS = 64


def prior(name, shape):
    """A layer's weights shrink with its inputs, so that its outputs have the same scale."""
    return dist.Normal(0, 3 / shape[-1] ** 0.5 if name.endswith("weight") else 1)


def model(context, arm, n_arms, reward):
    # The features' scales are not known in advance, so each is learnt.
    gains = numpyro.sample("gains", dist.LogNormal().expand(context.shape[-1:]).to_event(1))
    layers = eqx.nn.MLP(context.shape[-1], n_arms, UNITS, depth=1, key=jax.random.key(0))
    network = random_eqx_module("network", layers, prior)
    logits = (jax.vmap(network)(gains * context) * jax.nn.one_hot(arm, n_arms)).sum(axis=-1)
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


def scenario():
    """Each run draws its own true network from the prior."""
    return pb.envs.FromModel(model, arms, context=lambda key: jax.random.normal(key, (9,)))
