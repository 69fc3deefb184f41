"""Which of several similar lessons raises test scores most: continuous rewards, partly pooled."""

import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = 6


def model(arm, n_arms, reward):
    typical = numpyro.sample("typical", dist.Normal(0, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(0.5))
    noise = numpyro.sample("noise", dist.LogNormal(0, 0.5))
    with numpyro.plate("arms", n_arms):
        offset = numpyro.sample("offset", dist.Normal(0, 1))
    gain = numpyro.deterministic("gain", typical + spread * offset)
    numpyro.sample("reward", dist.Normal(gain[arm], noise), obs=reward)


def scenario():
    return pb.envs.Gaussian([0.1, 0.3, 0.35, 0.5, 0.6, 0.9])
