"""Which reminder gets an invoice paid soonest: Weibull waits, cut off after 14 days."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

arms = ["email", "text", "letter"]
CUTOFF = 14.0


def model(reward):
    """`reward` is the days until payment, or `CUTOFF` for an invoice that was still open then."""
    scale = numpyro.sample("scale", dist.LogNormal(jnp.log(10), 0.7))
    shape = numpyro.sample("shape", dist.LogNormal(0, 0.4))
    with numpyro.handlers.mask(mask=reward < CUTOFF):
        numpyro.sample("paid", dist.Weibull(scale, shape), obs=reward)
    log_survival = -((CUTOFF / scale) ** shape)
    numpyro.factor("still_open", jnp.where(reward < CUTOFF, 0, log_survival))
    # The chance of payment within a week.
    numpyro.deterministic("value", -jnp.expm1(-((7 / scale) ** shape)))


class Invoices:
    """`FromModel` cannot draw an outcome that a factor describes, so this world is written out."""

    def init(self, key):
        return jnp.array([11.0, 8.0, 13.0]), jnp.array([0.9, 1.1, 1.6])

    def round(self, key, world, t):
        return pb.envs.Round(dist.Weibull(*world).cdf(7.0))

    def reward(self, key, world, now, arm):
        scale, shape = world
        wait = scale[arm] * jax.random.exponential(key) ** (1 / shape[arm])
        return jnp.clip(wait, 1e-3, CUTOFF)


def scenario():
    return Invoices()
