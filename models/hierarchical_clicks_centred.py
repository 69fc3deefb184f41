"""The model of hierarchical_clicks.py, with each headline's logit drawn directly."""

import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = 8


def model(arm, n_arms, reward):
    typical = numpyro.sample("typical", dist.Normal(-3, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(0.5))
    with numpyro.plate("arms", n_arms):
        logit = numpyro.sample("logit", dist.Normal(typical, spread))
    numpyro.sample("reward", dist.Bernoulli(logits=logit[arm]), obs=reward)


def scenario():
    return pb.envs.Bernoulli([0.03, 0.035, 0.04, 0.045, 0.05, 0.055, 0.06, 0.08])
