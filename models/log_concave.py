"""Which machine setting makes the best parts, judged by a weighted sum of three measurements.

Each is read by one of two gauges, which are off by 0.7 in opposite directions. That noise has no
conjugate prior, yet it is strongly log-concave and smooth, so the theorems of Mazumdar et al.
(2020) cover this model: m = nu = 1 - 0.7^2, and L = 1.
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = ["slow", "medium", "fast"]
example = {"reward": [0.0, 0.0, 0.0]}


def model(reward):
    quality = numpyro.sample("quality", dist.Logistic(0, 1).expand([3]).to_event(1))
    gauges = dist.Normal(quality[:, None] + jnp.array([-0.7, 0.7]), 1)
    reading = dist.MixtureSameFamily(dist.Categorical(jnp.full((3, 2), 0.5)), gauges)
    numpyro.sample("reward", reading.to_event(1), obs=reward)
    numpyro.deterministic("value", quality @ jnp.array([0.5, 0.3, 0.2]))


def scenario():
    truth = {"quality": [[1.0, 0.2, -0.5], [0.8, 0.9, 0.4], [-0.2, 1.0, 1.2]]}
    return pb.envs.FromModel(model, arms, params=truth, example=example)
