"""Families for arms with no context."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from ppl_bandits._utils._arrays import Array, Random, fold_in, namespace, normal
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.families.base import Family, Posterior
from ppl_bandits.families.gamma import log_gamma
from ppl_bandits.families.value_laws import ValueLaws

# Under a smaller shape, draws are often rounded to the edge of their range, where they tie.
_SMALLEST_SHAPE = 0.5


def _totals(counts: Array | None, *terms: Array) -> tuple[Array, ...]:
    """The number of observations, and the sum of each term over them."""
    if counts is None:
        return 1.0, *terms
    return (1.0 * counts).sum(), *((1.0 * counts) @ term for term in terms)


def _count_and_sum(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
    """The number of observations and the sum of their rewards. See `Family.statistics`."""
    return _totals(counts, data["reward"])


class Gaussian(Family):
    """Normal rewards of known noise, with a normal prior on their `mean`.

    Parameters
    ----------
    prior_mean, prior_sd
        The prior's. Each is a number, or has one entry for each arm.
    noise_sd
        The standard deviation of a reward, likewise.
    """

    def __init__(
        self, prior_mean: ArrayLike = 0, prior_sd: ArrayLike = 1, noise_sd: ArrayLike = 1
    ) -> None:
        super().__init__(
            prior_mean=prior_mean,
            prior_sd=prior_sd,
            noise_sd=noise_sd,
        )

    @staticmethod
    def model(reward: Array, prior_mean: Array, prior_sd: Array, noise_sd: Array) -> None:
        """The NumPyro function of one arm. See `Gaussian` for its constants."""
        mean = numpyro.sample("mean", dist.Normal(prior_mean, prior_sd))
        numpyro.sample("reward", dist.Normal(mean, noise_sd), obs=reward)

    statistics = staticmethod(_count_and_sum)

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        count, total = sums
        prior_count = (params["noise_sd"] / params["prior_sd"]) ** 2
        mean = (prior_count * params["prior_mean"] + total) / (prior_count + count)
        return mean[None], (params["noise_sd"] / (gamma * (prior_count + count)) ** 0.5)[None]

    @staticmethod
    def posterior(hyper: Tree) -> Posterior:
        mean, sd = hyper
        return Posterior(
            lambda random, size=(): mean + sd * normal(random, size + mean.shape), lambda: hyper
        )

    @staticmethod
    def value_laws(hyper: Tree, request: Tree) -> ValueLaws | None:
        return ValueLaws.normal(hyper[0][:, 0], hyper[1][:, 0])


class Bernoulli(Family):
    """Rewards of 0 or 1, with a Beta prior on their `rate`.

    Parameters
    ----------
    alpha, beta
        The prior's counts of ones and zeros. Each is a number, or has one entry for each arm.

    Examples
    --------
    >>> rare_clicks = pb.families.Bernoulli(alpha=1, beta=49)
    >>> agent = pb.Agent(rare_clicks, ["a", "b"], sampler="exact")
    """

    def __init__(self, alpha: ArrayLike = 1, beta: ArrayLike = 1) -> None:
        super().__init__(alpha=alpha, beta=beta)

    @staticmethod
    def model(reward: Array, alpha: Array, beta: Array) -> None:
        """The NumPyro function of one arm. See `Bernoulli` for its constants."""
        rate = numpyro.sample("rate", dist.Beta(alpha, beta))
        numpyro.sample("reward", dist.Bernoulli(probs=rate), obs=reward)

    @staticmethod
    def statistics(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
        return _totals(counts, data["reward"], 1 - data["reward"])[1:]

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        alpha, beta = gamma * (params["alpha"] + sums[0]), gamma * (params["beta"] + sums[1])
        return namespace(alpha).array([alpha, beta])

    @staticmethod
    def posterior(hyper: Tree) -> Posterior:
        def logit(logs: Array) -> Array:
            return logs[..., :1] - logs[..., 1:]

        return Posterior(
            lambda random, size=(): logit(log_gamma(random, hyper, size)),
            lambda: (logit(namespace(hyper).log(hyper)), (1 / hyper).sum(-1, keepdims=True) ** 0.5),
        )

    @staticmethod
    def value_laws(hyper: Tree, request: Tree) -> ValueLaws | None:
        if min(hyper.ravel().tolist()) < _SMALLEST_SHAPE:
            return None
        return ValueLaws.beta(hyper)


class Poisson(Family):
    """Counts, with a Gamma prior on their `mean`.

    Parameters
    ----------
    shape, rate
        The prior's. Each is a number, or has one entry for each arm.
    """

    def __init__(self, shape: ArrayLike = 1, rate: ArrayLike = 1) -> None:
        super().__init__(shape=shape, rate=rate)

    @staticmethod
    def model(reward: Array, shape: Array, rate: Array) -> None:
        """The NumPyro function of one arm. See `Poisson` for its constants."""
        mean = numpyro.sample("mean", dist.Gamma(shape, rate))
        numpyro.sample("reward", dist.Poisson(mean), obs=reward)

    statistics = staticmethod(_count_and_sum)

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        count, total = sums
        return gamma * (params["shape"] + total)[None], gamma * (params["rate"] + count)

    @staticmethod
    def posterior(hyper: Tree) -> Posterior:
        shape, rate, xp = hyper[0], hyper[1][..., None], namespace(hyper[0])
        return Posterior(
            lambda random, size=(): log_gamma(random, shape, size) - xp.log(rate),
            lambda: (xp.log(shape / rate), shape**-0.5),
        )

    @staticmethod
    def value_laws(hyper: Tree, request: Tree) -> ValueLaws | None:
        if hyper[0].min() < _SMALLEST_SHAPE:
            return None
        return ValueLaws.gamma(hyper[0][:, 0], hyper[1])


class NormalInverseGamma(Family):
    """Normal rewards of unknown `variance` and `mean`.

    Parameters
    ----------
    prior_mean, prior_count
        Given the variance, the mean has a normal prior around the first that is worth as many
        observations as the second.
    shape, scale
        Those of the variance's inverse gamma prior. All four are numbers, or have one entry for
        each arm.
    """

    reads_first = True

    def __init__(
        self,
        prior_mean: ArrayLike = 0,
        prior_count: ArrayLike = 1,
        shape: ArrayLike = 2,
        scale: ArrayLike = 1,
    ) -> None:
        super().__init__(
            prior_mean=prior_mean,
            prior_count=prior_count,
            shape=shape,
            scale=scale,
        )

    @staticmethod
    def model(
        reward: Array, prior_mean: Array, prior_count: Array, shape: Array, scale: Array
    ) -> None:
        """The NumPyro function of one arm. See `NormalInverseGamma` for its constants."""
        variance = numpyro.sample("variance", dist.InverseGamma(shape, scale))
        mean = numpyro.sample("mean", dist.Normal(prior_mean, jnp.sqrt(variance / prior_count)))
        numpyro.sample("reward", dist.Normal(mean, jnp.sqrt(variance)), obs=reward)

    @staticmethod
    def statistics(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
        # Measured from the first reward, so that a large mean does not swamp the variance.
        offset = data["reward"] - first["reward"]
        return _totals(counts, offset, offset**2)

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        count, total, squares = sums
        offset = total / namespace(total).where(count > 0, count, 1)
        gap = (count > 0) * (first["reward"] + offset - params["prior_mean"])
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
        xp = namespace(mean)

        def sample(random: Random, size: tuple[int, ...] = ()) -> Array:
            log_variance = xp.log(scale) - log_gamma(fold_in(random, 0), shape, size)
            sd = xp.exp(log_variance / 2) / weight**0.5
            z = xp.stack([mean + sd * normal(fold_in(random, 1), sd.shape), log_variance], -1)
            # A small gamma can leave no proper distribution to draw from.
            return xp.where(shape[..., None] > 0, z, xp.nan)

        def extent() -> tuple[Array, Array]:
            variances = xp.stack([scale / weight / shape, 1 / shape], -1)
            return xp.stack([mean, xp.log(scale / shape)], -1), variances**0.5

        return Posterior(sample, extent)

    @staticmethod
    def value_laws(hyper: Tree, request: Tree) -> ValueLaws | None:
        mean, weight, shape, scale = hyper
        if shape.min() < _SMALLEST_SHAPE:
            return None
        return ValueLaws.student(2 * shape, mean, (scale / shape / weight) ** 0.5)
