"""Conjugate models as plain NumPyro functions, with posteriors and distances from SciPy alone.

The tests use these too. Nothing here comes from `ppl_bandits`, so it is an independent truth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

Array = jax.Array


def normal(reward: Array, scale: Array) -> None:
    mean = numpyro.sample("mean", dist.Normal(0, 10 * scale))
    numpyro.sample("reward", dist.Normal(mean, scale), obs=reward)


def unknown_noise(reward: Array, scale: Array) -> None:
    variance = numpyro.sample("variance", dist.InverseGamma(3, 2 * scale**2))
    mean = numpyro.sample("mean", dist.Normal(0, (10 * variance) ** 0.5))
    numpyro.sample("reward", dist.Normal(mean, variance**0.5), obs=reward)


def clicks(reward: Array, scale: Array) -> None:
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)


def counts(reward: Array, scale: Array) -> None:
    mean = numpyro.sample("mean", dist.Gamma(2, 1 / scale))
    numpyro.sample("reward", dist.Poisson(mean), obs=reward)


def waits(reward: Array, scale: Array) -> None:
    rate = numpyro.sample("rate", dist.Gamma(3, 2 * scale))
    numpyro.sample("reward", dist.Exponential(rate), obs=reward)
    numpyro.deterministic("value", rate)


def logistic(context: Array, reward: Array) -> None:
    w = numpyro.sample("w", dist.Normal(0, 1).expand([context.shape[-1]]).to_event(1))
    numpyro.sample("reward", dist.Bernoulli(logits=context @ w), obs=reward)


def binomial_hierarchy(trials: Array, successes: Array) -> None:
    """`hierarchical_clicks.model` on each arm's totals, which is far cheaper for NUTS."""
    typical = numpyro.sample("typical", dist.Normal(-3, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(0.5))
    offset = numpyro.sample("offset", dist.Normal(0, 1).expand([8]))
    logit = numpyro.deterministic("logit", typical + spread * offset)
    numpyro.factor("clicks", (successes * logit - trials * jax.nn.softplus(logit)).sum())


def _collapsed_hierarchy(n: Array, means: Array, scatter: Array) -> None:
    """`hierarchical_scores.model` on sufficient statistics, with the gains integrated out."""
    typical = numpyro.sample("typical", dist.Normal(0, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(0.5))
    noise = numpyro.sample("noise", dist.LogNormal(0, 0.5))
    mean_law = dist.Normal(typical, (spread**2 + noise**2 / n.clip(1)) ** 0.5)
    numpyro.sample("means", mean_law.mask(n > 0), obs=means)
    numpyro.factor("within", -(n - 1).clip(0).sum() * jax.numpy.log(noise) - scatter / noise**2 / 2)


def normal_hierarchy_gains(seed: int, arms: np.ndarray, y: np.ndarray, size: int) -> np.ndarray:
    """That model's six gains: NUTS on the other three parameters, and then a closed form."""
    n, sums = np.bincount(arms, minlength=6), np.bincount(arms, y, minlength=6)
    means = sums / n.clip(1)
    sample = nuts(_collapsed_hierarchy, size, thinning=4, target_accept_prob=0.9)
    drawn = sample(seed, n=n, means=means, scatter=np.sum((y - means[arms]) ** 2))
    typical, spread, noise = (drawn[k][:, None] for k in ("typical", "spread", "noise"))
    precision = 1 / spread**2 + n / noise**2
    centre = (typical / spread**2 + sums / noise**2) / precision
    return np.random.default_rng(seed).normal(centre, precision**-0.5)


def _normal_posterior(y: np.ndarray, scale: float) -> Any:
    weight = len(y) + 0.01
    return stats.norm(y.sum() / weight, scale / np.sqrt(weight))


def _unknown_noise_posterior(y: np.ndarray, scale: float) -> Any:
    weight, shape = len(y) + 0.1, 3 + len(y) / 2
    rate = 2 * scale**2 + (y @ y - y.sum() ** 2 / weight) / 2
    return stats.t(2 * shape, y.sum() / weight, np.sqrt(rate / shape / weight))


class Conjugate(NamedTuple):
    """A model, the scales to try it on, its data, and the exact law of its value."""

    model: Callable[..., None]
    scales: tuple[float, ...]
    rewards: Callable[[np.random.Generator, float, int], np.ndarray]
    posterior: Callable[[np.ndarray, float], Any]


def _normal_rewards(rng: np.random.Generator, scale: float, size: int) -> np.ndarray:
    return rng.normal(3 * scale, scale, size)


CONJUGATE = {
    "normal": Conjugate(normal, (0.001, 1, 10_000), _normal_rewards, _normal_posterior),
    "unknown noise": Conjugate(
        unknown_noise, (0.001, 1, 10_000), _normal_rewards, _unknown_noise_posterior
    ),
    "clicks": Conjugate(
        clicks,
        (0.01, 0.3, 0.99),
        lambda rng, rate, size: 1.0 * (rng.random(size) < rate),
        lambda y, _: stats.beta(1 + y.sum(), 1 + len(y) - y.sum()),
    ),
    "counts": Conjugate(
        counts,
        (0.01, 3, 10_000),
        lambda rng, mean, size: 1.0 * rng.poisson(mean, size),
        lambda y, scale: stats.gamma(2 + y.sum(), scale=1 / (1 / scale + len(y))),
    ),
    "waits": Conjugate(
        waits,
        (0.001, 1, 10_000),
        lambda rng, mean, size: rng.exponential(mean, size),
        lambda y, scale: stats.gamma(3 + len(y), scale=1 / (2 * scale + y.sum())),
    ),
}


def w2_to_law(draws: np.ndarray, law: Any) -> float:
    """The Wasserstein-2 distance from draws to a SciPy distribution, in its sd."""
    quantiles = law.ppf((np.arange(len(draws)) + 0.5) / len(draws))
    return float(np.sqrt(np.mean((np.sort(draws) - quantiles) ** 2)) / law.std())


def w2_to_sample(draws: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The same for each column, against a sample."""
    quantiles = np.quantile(reference, (np.arange(len(draws)) + 0.5) / len(draws), axis=0)
    return np.sqrt(np.mean((np.sort(draws, axis=0) - quantiles) ** 2, axis=0)) / reference.std(0)


def sliced_w2(draws: np.ndarray, reference: np.ndarray) -> float:
    """The root mean square of `w2_to_sample` over 200 fixed random directions."""
    directions = np.random.default_rng(0).normal(size=(draws.shape[1], 200))
    return float(np.sqrt(np.mean(w2_to_sample(draws @ directions, reference @ directions) ** 2)))


def lag_one(draws: np.ndarray) -> np.ndarray:
    centred = draws - draws.mean(axis=0, dtype=float)
    return np.sum(centred[1:] * centred[:-1], axis=0) / np.sum(centred**2, axis=0)


def nuts(
    model: Callable[..., None], size: int, thinning: int = 1, **options: Any
) -> Callable[..., dict[str, np.ndarray]]:
    """A function from a seed and the model's data to draws from NumPyro's own NUTS."""

    @jax.jit
    def run(seed: int, data: dict[str, Any]) -> dict[str, Array]:
        mcmc = MCMC(
            NUTS(model, **options),
            num_warmup=1000,
            num_samples=size * thinning,
            thinning=thinning,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(seed), **data)
        return mcmc.get_samples()

    return lambda seed, **data: jax.device_get(run(seed, data))


def pooled_chances(clicks: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Each arm's chance of being best under `pooled_bernoulli`, for rates of a few percent.

    It is by quadrature over the two shared parameters, and each arm's log odds.
    """
    odds, weights, chances = np.linspace(-10, 3, 650), [], []
    kinds, kind_of, alike = np.unique([clicks, shown], False, True, True, axis=1)
    fits = stats.binom.pmf(*kinds[..., None], special.expit(odds))
    for typical in np.arange(-4.5, -2, 0.05):
        for spread in np.arange(0.025, 1.8, 0.05):
            masses = fits * special.softmax(-(((odds - typical) / spread) ** 2) / 2) + 1e-300
            totals = masses.sum(axis=1, keepdims=True)
            weights.append(alike @ np.log(totals[:, 0]) - typical**2 / 18 - spread**2 / 2)
            below = (masses.cumsum(axis=1) - masses / 2) / totals
            best = masses / totals / below @ np.exp(alike @ np.log(below))
            chances.append(best / (alike @ best))
    return (special.softmax(weights) @ chances)[kind_of.ravel()]
