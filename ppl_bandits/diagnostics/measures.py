"""How far one sample is from another, and how well its chains mix. Quantities are columns."""

from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from scipy import stats

type Measures = dict[str, Any]

_FLOOR_REPEATS = 6
_SLICES = 24
_TAILS = np.array([0.01, 0.05])
# Past this excess kurtosis, a few extreme draws decide a Wasserstein distance.
_HEAVY_KURTOSIS = 3.0
# SciPy's `kstwobign.mean()` finds this by integration, which takes longer than all the measures.
_KOLMOGOROV_MEAN = np.sqrt(np.pi / 2) * np.log(2)


def mixing(draws: np.ndarray) -> Measures:
    """ArviZ's rank-based measures, for draws of shape (chain, draw, column)."""
    ranks = stats.rankdata(_pooled(draws), axis=0).reshape(draws.shape)
    with np.errstate(all="ignore"):
        return {
            "r_hat": array_stats.rhat(draws.astype(float), chain_axis=0, draw_axis=1),
            "ess": effective_size(draws),
            "autocorrelation": array_stats.autocorr(ranks, axis=1)[:, 1].mean(axis=0),
        }


def effective_size(draws: np.ndarray) -> np.ndarray:
    """How many independent draws each column is worth, and at most their number."""
    size = len(_pooled(draws))
    with np.errstate(all="ignore"):
        ess = array_stats.ess(draws.astype(float), chain_axis=0, draw_axis=1)
    return np.clip(np.nan_to_num(ess, nan=size), 2, size)


def wasserstein(draws: np.ndarray, reference: np.ndarray, p: float) -> np.ndarray:
    """The Wasserstein-p distance for each column, which is that between the quantile functions."""
    ours, theirs = (np.sort(x.astype(float), axis=0) for x in (draws, reference))
    n, m = len(ours), len(theirs)
    # Both are step functions. Counted in units of 1 / nm, their steps start at whole numbers.
    starts = np.union1d(np.arange(n) * m, np.arange(m) * n)
    widths = np.diff(starts, append=n * m) / (n * m)
    with np.errstate(all="ignore"):
        gaps = abs(ours[starts // m] - theirs[starts // n])
        return (widths @ gaps**p) ** (1 / p)


def is_heavy_tailed(reference: np.ndarray) -> np.ndarray:
    return np.mean(standardised(reference, reference) ** 4, axis=0) - 3 > _HEAVY_KURTOSIS


def standardised(draws: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """`draws` in standard deviations of the reference, from its mean."""
    sd = reference.std(axis=0, dtype=float)
    return (draws - reference.mean(axis=0, dtype=float)) / np.where(sd > 0, sd, 1)


def distances(
    rng: np.random.Generator,
    draws: np.ndarray,
    reference: np.ndarray,
    effective: np.ndarray,
    p: float,
    repeats: int = _FLOOR_REPEATS,
) -> Measures:
    """Distances between samples of shape (chain, draw, column), in the reference's sd.

    A floor is the mean distance of as many perfect draws from a reference worth `effective` ones.
    """
    ours, theirs = (standardised(_pooled(x), _pooled(reference)) for x in (draws, reference))

    def floor(column: np.ndarray, size: float) -> float:
        one, other = (rng.choice(column, (n, repeats)) for n in (len(ours), int(size)))
        return wasserstein(one, other, p).mean()

    with np.errstate(all="ignore"):
        sd_ratio = ours.std(axis=0) / theirs.std(axis=0)
    return {
        "wasserstein": wasserstein(ours, theirs, p),
        "floor": np.array(list(map(floor, theirs.T, effective))),
        "ks": stats.ks_2samp(ours, theirs, method="asymp").statistic,
        "ks_floor": _KOLMOGOROV_MEAN * np.sqrt(1 / len(ours) + 1 / effective),
        "heavy_tails": is_heavy_tailed(theirs),
        "bias": ours.mean(axis=0),
        "sd_ratio": sd_ratio,
    }


def tails(
    draws: np.ndarray, reference: np.ndarray, ours: np.ndarray, theirs: np.ndarray
) -> Measures:
    """How many times as often the draws fall in a tail of the reference as its own do.

    Of the outer 1% and 5% on each side, it is the tail that departs most surely. `ours` and
    `theirs` are the samples' effective sizes. `tail_error` is the standard error of the log ratio.
    """
    draws, reference, shares = _pooled(draws), _pooled(reference), np.tile(_TAILS, 2)[:, None]
    limits = np.quantile(reference, [*_TAILS, *(1 - _TAILS)], axis=0)

    def beyond(x: np.ndarray) -> np.ndarray:
        below, above = np.split(limits, 2)
        counts = [(x < end).sum(0) for end in below] + [(x > end).sum(0) for end in above]
        return (np.array(counts) + 0.5) / len(x)

    ratios = beyond(draws) / beyond(reference)
    # A chain lingers in its tails, so they are worth less than its bulk.
    errors = np.sqrt(2 * (1 / ours + 1 / theirs) / shares)
    worst = (abs(np.log(ratios)) / errors).argmax(axis=0), np.arange(draws.shape[1])
    return {"tail_ratio": ratios[worst], "tail_error": errors[worst]}


def sliced_distances(
    rng: np.random.Generator, draws: np.ndarray, reference: np.ndarray, effective: float, p: float
) -> Measures:
    """One distance for all columns together, which also sees a wrong correlation.

    Both samples are projected on random directions of the space in which the reference is white.
    """
    draws, reference = (standardised(x, _pooled(reference)) for x in (draws, reference))
    variances, axes = np.linalg.eigh(np.cov(_pooled(reference), rowvar=False))
    directions = axes / np.sqrt(np.maximum(variances, 1e-12))
    directions = directions @ rng.normal(size=(len(variances), _SLICES))
    each = distances(
        rng, draws @ directions, reference @ directions, np.full(_SLICES, effective), p, repeats=1
    )
    return (
        {name: np.mean(each[name] ** p) ** (1 / p) for name in ("wasserstein", "floor")}
        | {name: each[name].mean() for name in ("ks", "ks_floor")}
        | {"heavy_tails": each["heavy_tails"].any()}
    )


def first_draw_offset(draws: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The mean normal score of the chains' first draws: how far behind the data the chain is."""
    theirs = _pooled(reference)
    below = np.mean([(theirs < x).mean(0) + (theirs == x).mean(0) / 2 for x in draws[:, 0]], axis=0)
    return stats.norm.ppf(np.clip(below, 1 / len(theirs), 1 - 1 / len(theirs)))


def _pooled(draws: np.ndarray) -> np.ndarray:
    return draws.reshape(-1, draws.shape[-1])
