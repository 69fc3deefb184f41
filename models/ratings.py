"""Which answer style gets most stars: ordinal ratings, with cut points that all arms share."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = ["brief", "detailed", "friendly", "formal"]


def model(arm, n_arms, reward):
    """`reward` is the number of stars less one: 0 to 4."""
    gaps = dist.Normal(jnp.array([-2.0, 0, 0, 0]), jnp.array([1, 0.5, 0.5, 0.5]))
    ordered = dist.TransformedDistribution(gaps, dist.transforms.OrderedTransform())
    cut_points = numpyro.sample("cut_points", ordered)
    with numpyro.plate("arms", n_arms):
        quality = numpyro.sample("quality", dist.Normal(0, 1))
    rating = dist.OrderedLogistic(quality[arm], cut_points)
    numpyro.sample("reward", rating, obs=reward)
    numpyro.deterministic("value", rating.probs @ jnp.arange(1, 6))


def scenario():
    truth = {"cut_points": [-2.2, -1.2, -0.2, 1.1], "quality": [0.0, 0.6, 0.3, -0.4]}
    return pb.envs.FromModel(model, arms, params=truth)
