"""Which of a request's candidates to show. Arms are slots, filled with new items each time."""

import jax
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = 5


def model(context, arm_context, reward):
    """`context` is the user's taste for three topics, and `arm_context` the item's mix."""
    base = numpyro.sample("base", dist.Normal(-2, 1))
    with numpyro.plate("topics", arm_context.shape[-1]):
        appeal = numpyro.sample("appeal", dist.Normal(0, 1))
        match = numpyro.sample("match", dist.Normal(0, 1))
    logit = base + arm_context @ appeal + (context * arm_context) @ match
    numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


def scenario():
    return pb.envs.FromModel(
        model,
        arms,
        params={"base": -1.5, "appeal": [0.6, -0.4, 0.0], "match": [1.2, 0.8, 1.5]},
        context=lambda key: jax.random.normal(key, (3,)),
        arm_context=lambda key: jax.nn.softmax(1.5 * jax.random.normal(key, (arms, 3))),
    )
