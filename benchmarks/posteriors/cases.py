"""Hard posteriors on made-up data, and real ones from a folder."""

import inspect
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit, softmax

from models import embeddings, ids


class Case(NamedTuple):
    """`exact` gives draws by site from a sampler that needs no gradients, if there is one.

    If some sites are `judged`, the others are not. An agent needs rows that are independent.
    """

    model: Callable[..., None]
    n_arms: int
    arms: np.ndarray
    rewards: np.ndarray
    contexts: Any
    exact: Callable[[], dict[str, np.ndarray]] | None = None
    judged: tuple[str, ...] = ()
    has_independent_rows: bool = True

    @property
    def arguments(self) -> dict[str, Any]:
        """For the model under NumPyro's own `MCMC`."""
        given = {"arm": self.arms, "reward": self.rewards, "context": self.contexts}
        declared = inspect.signature(self.model).parameters
        given = jax.device_put(given) | {"n_arms": self.n_arms}
        return {name: value for name, value in given.items() if name in declared}


def _regression(noise: Callable[..., Any]) -> Case:
    def model(context: Any, reward: Any) -> None:
        w = numpyro.sample("w", dist.Normal(0, 5).expand([5]).to_event(1))
        scale = numpyro.sample("scale", dist.HalfNormal(2))
        numpyro.sample("reward", noise(context @ w, scale), obs=reward)

    rng, size = np.random.default_rng(0), 100_000
    x = np.column_stack([np.ones(size), rng.normal(size=(size, 4))])
    y = x @ [1, -2, 0.5, 0, 0.1] + rng.standard_t(5, size)
    return Case(model, 1, np.zeros(size, int), y, x)


def _zipf(rng: np.random.Generator, levels: int, size: int, power: float = 1) -> np.ndarray:
    chances = np.arange(1, levels + 1) ** -float(power)
    return rng.choice(levels, size, p=chances / chances.sum())


def rare_clicks() -> Case:
    """80 items in 8 categories, 3 positions and 6 audiences, each with a learnt scale."""

    def model(arm: Any, n_arms: int, context: Any, reward: Any) -> None:
        def effects(name: str, levels: int) -> Any:
            scale = numpyro.sample(f"{name}_scale", dist.HalfNormal(1))
            return scale * numpyro.sample(name, dist.Normal().expand([levels]).to_event(1))

        logit = numpyro.sample("base", dist.Normal(-5, 2))
        logit += effects("item", n_arms)[arm] + effects("category", 8)[arm % 8]
        logit += effects("position", 3)[context["position"]]
        logit += effects("audience", 6)[context["audience"]]
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)

    rng, size = np.random.default_rng(0), 30_000
    arms, position, audience = (_zipf(rng, levels, size) for levels in (80, 3, 6))
    logit = rng.normal(0, 0.5, 80)[arms] + rng.normal(0, 0.3, 8)[arms % 8] - 0.2 * position
    odds = np.exp(logit + rng.normal(0, 0.1, 6)[audience])
    clicks = 1.0 * (rng.random(size) < 0.004 * odds / odds.mean())
    return Case(model, 80, arms, clicks, {"position": position, "audience": audience})


def _groups(centred: bool) -> Case:
    """300 groups with an intercept and a slope each. The busiest has 60% of 10,000 rows."""

    def model(arm: Any, n_arms: int, context: Any, reward: Any) -> None:
        def effects(name: str) -> Any:
            mean = numpyro.sample(f"{name}_mean", dist.Normal(0, 5))
            scale = numpyro.sample(f"{name}_scale", dist.HalfNormal(1))
            with numpyro.plate(f"{name}s", n_arms):
                if centred:
                    return numpyro.sample(name, dist.Normal(mean, scale))
                raw = numpyro.sample(f"{name}_raw", dist.Normal())
                return numpyro.deterministic(name, mean + scale * raw)

        expected = effects("intercept")[arm] + effects("slope")[arm] * context
        noise = numpyro.sample("noise", dist.HalfNormal(2))
        numpyro.sample("reward", dist.Normal(expected, noise), obs=reward)

    rng, size = np.random.default_rng(0), 10_000
    arms = np.where(rng.random(size) < 0.5, 0, _zipf(rng, 300, size))
    x, noise = rng.normal(size=(2, size))
    y = rng.normal(2, 0.7, 300)[arms] + rng.normal(0.5, 0.05, 300)[arms] * x + noise
    return Case(model, 300, arms, y, x, partial(_groups_by_quadrature, arms, x, y))


def _groups_by_quadrature(arms: np.ndarray, x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """Given its three scales the posterior is normal, so they are drawn from a grid."""
    rng, design = np.random.default_rng(0), np.column_stack([np.ones(len(x)), x])
    gram, pull = np.zeros((300, 2, 2)), np.zeros((300, 2))
    np.add.at(gram, arms, design[:, :, None] * design[:, None])
    np.add.at(pull, arms, design * y[:, None])

    def given(scales: np.ndarray) -> tuple[float, Any, Any, Any, Any]:
        """The log posterior, and the normal laws of the means and of the groups' offsets."""
        h, b = gram / scales[2] ** 2, pull / scales[2] ** 2
        within = np.linalg.inv(h + np.diag(scales[:2] ** -2.0))
        offsets = np.matvec(within, b)
        between = np.linalg.inv((h - h @ within @ h).sum(axis=0) + np.eye(2) / 25)
        left = (b - np.matvec(h, offsets)).sum(axis=0)
        fit = (b * offsets).sum() + left @ between @ left - y @ y / scales[2] ** 2
        fit += np.linalg.slogdet(within)[1].sum() + np.linalg.slogdet(between)[1]
        fit -= 2 * np.log(scales) @ [300, 300, len(y)] + scales**2 @ [1, 1, 1 / 4]
        return fit / 2, between @ left, between, within, (h, b)

    axes = np.linspace(0.55, 0.92, 20), np.arange(0.001, 0.13, 0.002), np.linspace(0.98, 1.05, 15)
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    draws = []
    for scales in rng.choice(grid, 20_000, p=softmax([given(point)[0] for point in grid])):
        _, centre, between, within, (h, b) = given(scales)
        means = rng.multivariate_normal(centre, between)
        noise = np.matvec(np.linalg.cholesky(within), rng.normal(size=b.shape))
        draws.append((*(means + np.matvec(within, b - h @ means) + noise).T, *means, *scales))
    names = [f"{x}{part}" for part in ("", "_mean", "_scale") for x in ("intercept", "slope")]
    return dict(zip([*names, "noise"], map(np.array, zip(*draws, strict=True)), strict=True))


def horseshoe(size: int = 200, width: int = 50) -> Case:
    """Five of the features matter. NUTS diverges here, so the truth is from a Gibbs sampler."""

    def model(context: Any, reward: Any) -> None:
        overall = numpyro.sample("overall", dist.HalfCauchy(1))
        with numpyro.plate("features", width):
            local = numpyro.sample("local", dist.HalfCauchy(1))
            w = numpyro.deterministic("w", overall * local * numpyro.sample("raw", dist.Normal()))
        variance = numpyro.sample("variance", dist.InverseGamma(2, 2))
        numpyro.deterministic("log_overall", jnp.log(overall))
        numpyro.sample("reward", dist.Normal(context @ w, variance**0.5), obs=reward)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, width))
    y = x[:, :5] @ [3, -2, 1, 0.5, 0.25] + rng.normal(size=size)
    return Case(model, 1, np.zeros(size, int), y, x, partial(_horseshoe_by_gibbs, x, y))


def _horseshoe_by_gibbs(x: np.ndarray, y: np.ndarray, sweeps: int = 100_000) -> dict[str, Any]:
    """A half-Cauchy's square is an inverse gamma whose scale is one too (Makalic and Schmidt)."""
    rng, (size, width), draws = np.random.default_rng(0), x.shape, []
    local, overall, variance, gram = np.ones(width), 1.0, 1.0, x.T @ x

    def inverse_gamma(shape: float, scale: Any) -> Any:
        return scale / rng.gamma(shape, size=np.shape(scale))

    for _ in range(sweeps + 1000):
        precision = gram / variance + np.diag(1 / (overall * local))
        noise = np.linalg.cholesky(precision) @ rng.normal(size=width)
        w = np.linalg.solve(precision, x.T @ y / variance + noise)
        variance = inverse_gamma(2 + size / 2, 2 + np.sum((y - x @ w) ** 2) / 2)
        local = inverse_gamma(1, 1 / inverse_gamma(1, 1 + 1 / local) + w**2 / (2 * overall))
        rate = 1 / inverse_gamma(1, 1 + 1 / overall) + np.sum(w**2 / local) / 2
        overall = inverse_gamma((width + 1) / 2, rate)
        draws.append((w, variance, np.log(overall) / 2))
    columns = map(np.array, zip(*draws[1000:], strict=True))
    return dict(zip(("w", "variance", "log_overall"), columns, strict=True))


def many_ids(customers: int = 5000, products: int = 5000, size: int = 200_000) -> Case:
    rng = np.random.default_rng(0)
    arms = rng.integers(3, size=size)
    who, what = _zipf(rng, customers, size, 0.5), _zipf(rng, products, size)
    logit = rng.normal(0, 0.7, (customers, 3))[who, arms] + rng.normal(0, 0.4, products)[what]
    clicks = 1.0 * (rng.random(size) < expit(logit - 1 + 0.1 * arms))
    model = partial(ids.model, customers=customers, products=products)
    return Case(model, 3, arms, clicks, {"customer": who, "product": what})


def wide() -> Case:
    """One arm of the gallery's model of embeddings."""
    rng, size, width = np.random.default_rng(0), 2000, embeddings.WIDTH
    topics = rng.normal(size=(embeddings.TOPICS, width))
    x = rng.choice(topics, size) + 0.7 * rng.normal(size=(size, width))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    solved = 1.0 * (rng.random(size) < expit(x @ rng.normal(0, 2, width)))
    return Case(embeddings.model, 1, np.zeros(size, int), solved, x)


def five_clicks(size: int = 100_000) -> Case:
    """A vague prior, and so few clicks that the first thousands of rows have none."""

    def model(context: Any, reward: Any) -> None:
        w = numpyro.sample("w", dist.Normal(0, 100).expand([2]).to_event(1))
        numpyro.sample("reward", dist.Bernoulli(logits=w[0] + w[1] * context), obs=reward)

    rng, clicks = np.random.default_rng(0), np.zeros(size)
    x = rng.normal(size=size)
    clicks[rng.choice(size, 5, replace=False)] = 1
    return Case(model, 1, np.zeros(size, int), clicks, x, partial(_clicks_by_quadrature, x, clicks))


def _clicks_by_quadrature(x: np.ndarray, clicks: np.ndarray) -> dict[str, np.ndarray]:
    levels, slopes = np.linspace(-17, -7.5, 191), np.linspace(-3, 3, 121)
    grid = np.stack(np.meshgrid(levels, slopes), axis=-1).reshape(-1, 2)
    counts, edges = np.histogram(x, 400)
    logits = grid[:, :1] + grid[:, 1:] * (edges[1:] + edges[:-1]) / 2
    fit = grid @ [clicks.sum(), clicks @ x] - np.logaddexp(0, logits) @ counts
    chances = softmax(fit - (grid**2).sum(axis=1) / 2e4)
    return {"w": np.random.default_rng(0).choice(grid, 40_000, p=chances)}


def no_events(size: int = 100_000) -> Case:
    """Nearly all of this posterior lies under the smallest float32."""

    def model(reward: Any) -> None:
        rate = numpyro.sample("rate", dist.Gamma(0.001, 0.001))
        numpyro.deterministic("is_over_1e-7", 1.0 * (rate > 1e-7))
        numpyro.sample("reward", dist.Poisson(rate), obs=reward)

    def exact() -> dict[str, np.ndarray]:
        rates = np.random.default_rng(0).gamma(0.001, 1 / (size + 0.001), 400_000)
        return {"is_over_1e-7": 1.0 * (rates > 1e-7)}

    return Case(model, 1, np.zeros(size, int), np.zeros(size), None, exact)


def low_rank(users: int = 60, items: int = 20, rank: int = 3, size: int = 900) -> Case:
    """Its factors can be rotated with no change in any prediction, so some of those are judged."""

    def model(context: Any, reward: Any) -> None:
        taste = numpyro.sample("taste", dist.Normal().expand([users, rank]).to_event(2))
        traits = numpyro.sample("traits", dist.Normal().expand([items, rank]).to_event(2))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        numpyro.deterministic("predicted", taste[:10] @ traits[:10].T)
        expected = (taste[context["user"]] * traits[context["item"]]).sum(axis=-1)
        numpyro.sample("reward", dist.Normal(expected, noise), obs=reward)

    rng = np.random.default_rng(0)
    user, item = rng.integers(users, size=size), rng.integers(items, size=size)
    true = rng.normal(size=(users, rank)) @ rng.normal(size=(rank, items))
    ratings, contexts = rng.normal(true[user, item], 0.3), {"user": user, "item": item}
    return Case(model, 1, np.zeros(size, int), ratings, contexts, judged=("predicted", "noise"))


MADE_UP: dict[str, Callable[[], Case]] = {
    "laplace": partial(_regression, dist.Laplace),
    "quantile": partial(_regression, partial(dist.AsymmetricLaplaceQuantile, quantile=0.9)),
    "rare_clicks": rare_clicks,
    "groups_c": partial(_groups, True),
    "groups_nc": partial(_groups, False),
    "horseshoe": horseshoe,
    "embeddings": wide,
    "many_ids": many_ids,
    "five_clicks": five_clicks,
    "no_events": no_events,
    "low_rank": low_rank,
}


def load(folder: Path, name: str) -> Case:
    if name in MADE_UP:
        return MADE_UP[name]()
    source = runpy.run_path(str(folder / f"{name}.py"))
    arms, rewards, contexts = source["load"]()
    case = Case(source["model"], source["N_ARMS"], np.array(arms), rewards, contexts)
    return case._replace(has_independent_rows=source.get("ROWS_INDEPENDENT", True))
