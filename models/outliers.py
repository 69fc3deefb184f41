"""Which bidding rule earns most a day, when a few days are wild: Student-t rewards."""

import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = ["cautious", "steady", "bold"]


def model(reward):
    typical = numpyro.sample("typical", dist.Normal(0, 2))
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.75))
    numpyro.sample("reward", dist.StudentT(3, typical, scale), obs=reward)


def scenario():
    truth = {"typical": [0.4, 0.9, 0.6], "scale": [0.5, 1.0, 2.0]}
    return pb.envs.FromModel(model, arms, params=truth)
