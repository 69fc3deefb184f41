"""Families for arms with no context."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from ppl_bandits._numerics import Tree
from ppl_bandits._options import finite, positive
from ppl_bandits.families.base import Family, Posterior
from ppl_bandits.families.gamma import log_gamma

type Array = jax.Array


def _count_and_sum(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
    return jnp.sum(1.0 * counts), jnp.sum(counts * data["reward"])


class Gaussian(Family):
    """Normal rewards of known `noise_sd`, with a normal prior on their `mean`."""

    def __init__(
        self, prior_mean: ArrayLike = 0, prior_sd: ArrayLike = 1, noise_sd: ArrayLike = 1
    ) -> None:
        super().__init__(
            prior_mean=finite("prior_mean", prior_mean),
            prior_sd=positive("prior_sd", prior_sd),
            noise_sd=positive("noise_sd", noise_sd),
        )

    @staticmethod
    def model(reward: Array, prior_mean: Array, prior_sd: Array, noise_sd: Array) -> None:
        mean = numpyro.sample("mean", dist.Normal(prior_mean, prior_sd))
        numpyro.sample("reward", dist.Normal(mean, noise_sd), obs=reward)

    statistics = staticmethod(_count_and_sum)

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        count, total = sums
        prior_count = (params["noise_sd"] / params["prior_sd"]) ** 2
        mean = (prior_count * params["prior_mean"] + total) / (prior_count + count)
        return mean[None], (params["noise_sd"] / jnp.sqrt(gamma * (prior_count + count)))[None]

    @staticmethod
    def posterior(hyper: Tree) -> Posterior:
        mean, sd = hyper
        return Posterior(lambda key: mean + sd * jax.random.normal(key, (1,)), mean, sd)


class Bernoulli(Family):
    """Rewards of 0 or 1, with a Beta(`alpha`, `beta`) prior on their `rate`."""

    def __init__(self, alpha: ArrayLike = 1, beta: ArrayLike = 1) -> None:
        super().__init__(alpha=positive("alpha", alpha), beta=positive("beta", beta))

    @staticmethod
    def model(reward: Array, alpha: Array, beta: Array) -> None:
        rate = numpyro.sample("rate", dist.Beta(alpha, beta))
        numpyro.sample("reward", dist.Bernoulli(probs=rate), obs=reward)

    @staticmethod
    def statistics(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
        return jnp.stack([data["reward"], 1 - data["reward"]]) @ (1.0 * counts)

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        return gamma * (jnp.stack([params["alpha"], params["beta"]]) + sums)

    @staticmethod
    def posterior(hyper: Tree) -> Posterior:
        def logit(logs: Array) -> Array:
            return logs[:1] - logs[1:]

        return Posterior(
            lambda key: logit(log_gamma(key, hyper)),
            logit(jnp.log(hyper)),
            jnp.sqrt(jnp.sum(1 / hyper, keepdims=True)),
        )


class Poisson(Family):
    """Counts, with a Gamma(`shape`, `rate`) prior on their `mean`."""

    def __init__(self, shape: ArrayLike = 1, rate: ArrayLike = 1) -> None:
        super().__init__(shape=positive("shape", shape), rate=positive("rate", rate))

    @staticmethod
    def model(reward: Array, shape: Array, rate: Array) -> None:
        mean = numpyro.sample("mean", dist.Gamma(shape, rate))
        numpyro.sample("reward", dist.Poisson(mean), obs=reward)

    statistics = staticmethod(_count_and_sum)

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        count, total = sums
        return gamma * (params["shape"] + total)[None], gamma * (params["rate"] + count)

    @staticmethod
    def posterior(hyper: Tree) -> Posterior:
        shape, rate = hyper
        return Posterior(
            lambda key: log_gamma(key, shape) - jnp.log(rate),
            jnp.log(shape / rate),
            jax.lax.rsqrt(shape),
        )


class NormalInverseGamma(Family):
    """Normal rewards of unknown `variance` and `mean`.

    The variance has an InverseGamma(`shape`, `scale`) prior. Given it, the mean has a normal prior
    around `prior_mean` that is worth `prior_count` observations.
    """

    def __init__(
        self,
        prior_mean: ArrayLike = 0,
        prior_count: ArrayLike = 1,
        shape: ArrayLike = 2,
        scale: ArrayLike = 1,
    ) -> None:
        super().__init__(
            prior_mean=finite("prior_mean", prior_mean),
            prior_count=positive("prior_count", prior_count),
            shape=positive("shape", shape),
            scale=positive("scale", scale),
        )

    @staticmethod
    def model(
        reward: Array, prior_mean: Array, prior_count: Array, shape: Array, scale: Array
    ) -> None:
        variance = numpyro.sample("variance", dist.InverseGamma(shape, scale))
        mean = numpyro.sample("mean", dist.Normal(prior_mean, jnp.sqrt(variance / prior_count)))
        numpyro.sample("reward", dist.Normal(mean, jnp.sqrt(variance)), obs=reward)

    @staticmethod
    def statistics(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
        # Measured from the first reward, so that a large mean does not swamp the variance.
        offset = data["reward"] - first["reward"]
        return jnp.stack([jnp.ones_like(offset), offset, offset**2]) @ (1.0 * counts)

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        count, total, squares = sums
        offset = total / jnp.maximum(count, 1)
        gap = jnp.where(count > 0, first["reward"] + offset - params["prior_mean"], 0)
        weight = params["prior_count"] + count
        spread = squares - total * offset + params["prior_count"] * count / weight * gap**2
        return (
            params["prior_mean"] + count / weight * gap,
            gamma * weight,
            gamma * (params["shape"] + (count + 1) / 2) - 0.5,
            gamma * (params["scale"] + spread / 2),
        )

    @staticmethod
    def posterior(hyper: Tree) -> Posterior:
        mean, weight, shape, scale = hyper

        def sample(key: Array) -> Array:
            variance_key, mean_key = jax.random.split(key)
            log_variance = jnp.log(scale) - log_gamma(variance_key, shape)
            sd = jnp.exp(log_variance / 2) / jnp.sqrt(weight)
            z = jnp.stack([mean + sd * jax.random.normal(mean_key), log_variance])
            # A small gamma can leave no proper distribution to draw from.
            return jnp.where(shape > 0, z, jnp.nan)

        centre = jnp.stack([mean, jnp.log(scale / shape)])
        return Posterior(sample, centre, jnp.sqrt(jnp.stack([scale / weight, 1.0]) / shape))
