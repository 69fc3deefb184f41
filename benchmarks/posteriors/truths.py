"""Each case's true means and standard deviations, with their own Monte Carlo errors."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy.stats import kurtosis

from benchmarks.posteriors.cases import Case

CACHE = Path(__file__).parents[2] / "results" / "posteriors"
# The fewest independent draws behind a folder's reference.
_FOLDER_DRAWS = 4000


class Moments(NamedTuple):
    """Of each entry of a site. Both errors are standard errors, as shares of the sd."""

    mean: np.ndarray
    sd: np.ndarray
    mean_error: np.ndarray
    sd_error: np.ndarray


def effective_size(draws: np.ndarray) -> np.ndarray:
    """For draws (draw, entry) in their order, and at most their number."""
    blocks = np.array_split(draws, -(-draws.shape[1] // 512), axis=1)
    found = np.concatenate([effective_sample_size(x[None].astype(float)) for x in blocks])
    return np.where(found > 0, np.minimum(found, len(draws)), len(draws))


def worst_effective_size(draws: np.ndarray) -> float:
    """That of a site's slowest entry, as a share of what its draws show when they are shuffled.

    The least of thousands of noisy estimates is far below the truth, even for independent draws.
    """
    draws = draws.reshape(len(draws), -1)
    shuffled = np.random.default_rng(0).permutation(draws)
    share = effective_size(draws).min() / effective_size(shuffled).min()
    return len(draws) * min(share, 1)


def moments(draws: np.ndarray) -> Moments:
    draws = draws.reshape(len(draws), -1)
    mean, sd = draws.mean(axis=0, dtype=float), draws.std(axis=0, dtype=float)
    squares = ((draws - mean.astype("f")) / sd.astype("f")) ** 2
    sd_error = squares.std(axis=0) / 2 / effective_size(squares) ** 0.5
    return Moments(mean, sd, effective_size(draws) ** -0.5, sd_error)


def _by_nuts(case: Case) -> dict[str, np.ndarray]:
    is_huge = len(case.arms) > 100_000
    kernel = NUTS(case.model, target_accept_prob=0.8 if is_huge else 0.95)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=2000 if is_huge else 8000, progress_bar=False)
    mcmc.run(jax.random.key(1), **case.arguments)
    print(f"The reference has {mcmc.get_extra_fields()['diverging'].sum()} divergences.")
    return jax.device_get(mcmc.get_samples())


def _of_reference(mean: np.ndarray, sd: np.ndarray, draws: np.ndarray) -> Moments:
    """An sd's error grows with the weight of the tails, which only some `draws` can show."""
    spread_of_squares = np.sqrt(kurtosis(draws.reshape(len(draws), -1), fisher=False) - 1)
    error = np.full(len(mean), _FOLDER_DRAWS**-0.5)
    return Moments(mean, sd, error, error * spread_of_squares / 2)


def truth(folder: Path, name: str, case: Case, draws: dict[str, np.ndarray]) -> dict[str, Moments]:
    """The truth against which to judge some `draws`."""
    if (path := folder / f"{name}.ref.json").exists():
        sites = {
            k: np.reshape([x["mean"], x["sd"]], (2, -1))
            for k, x in json.loads(path.read_text()).items()
        }
        return {k: _of_reference(*x, draws[k]) for k, x in sites.items()}
    if not (path := CACHE / f"{name}.npz").exists():
        right = case.exact() if case.exact else _by_nuts(case)
        right = {site: right[site] for site in case.judged or right}
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(path, **{site: np.array(moments(x)) for site, x in right.items()})  # type: ignore[arg-type]
    return {site: Moments(*x) for site, x in np.load(path).items()}
