"""A news catalogue: what each reader likes, each story's own appeal, and the effect of position.

Serve with `agent.decide(reader, k=5)`, and add stories with `agent.add_arms(labels, topics=...)`.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

TOPICS = 6
arms = 300
arm_params = {"topics": np.random.default_rng(0).dirichlet(np.full(TOPICS, 0.3), arms)}


def model(context, arm, n_arms, topics, position, reward):
    """`context` is the reader's taste for each topic, and `topics` has each story's mix of them."""
    base = numpyro.sample("base", dist.Normal(-2.5, 1))
    with numpyro.plate("subjects", topics.shape[-1]):
        popularity = numpyro.sample("popularity", dist.Normal(0, 0.5))
        match = numpyro.sample("match", dist.Normal(0, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("stories", n_arms):
        appeal = numpyro.sample("appeal", dist.Normal(0, spread))
    drop = numpyro.sample("drop", dist.HalfNormal(0.5))

    liking = topics[arm] @ popularity + (topics[arm] * context) @ match
    logit = base + liking + appeal[arm] - drop * position
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def scenario():
    """Each run draws its own truth from the prior."""
    return pb.envs.FromModel(
        model, arms, arm_params=arm_params, context=lambda key: jax.random.normal(key, (TOPICS,))
    )
