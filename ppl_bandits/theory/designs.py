"""Weights on linear arms that make the largest variance among some directions least."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from ppl_bandits._utils import _options
from ppl_bandits._utils._labels import aligned
from ppl_bandits.errors import InputError

type Array = np.ndarray

MAX_ARMS = 1000
_TOLERANCE = 1e-6
_NEW_DIRECTIONS = 200


@dataclass(frozen=True)
class Design:
    """Proportions of pulls, with a certificate of how near the optimum they are.

    Attributes
    ----------
    value
        The largest variance under these weights, times the number of pulls.
    weights
        The proportions.
    lower_bound
        By duality, no weights achieve a lower value than this.
    """

    value: float
    weights: Array
    lower_bound: float


def design(features: ArrayLike, kind: Literal["g", "xy"] = "g", noise_sd: ArrayLike = 1) -> Design:
    """Find proportions of pulls for linear arms that need no knowledge of the rewards.

    These are the static allocations of Soare et al. (2014). An interior-point method solves for up
    to 1,000 arms, until the value is within one part in a million of its lower bound. The features
    need not span their space, and the best weights need not be unique.

    Parameters
    ----------
    features
        A row for each arm.
    kind
        "g" minimises the largest variance of an arm's estimated mean, and "xy" that of the
        difference between two arms. The value is that variance, times the number of pulls.
    noise_sd
        A number, or one for each arm.

    Returns
    -------
    Design
        The `weights` and their `value`.
    """
    features, noise = check_features(features, noise_sd)
    if kind not in ("g", "xy"):
        raise InputError(f'kind must be "g" or "xy", not {kind!r}.')
    arms = in_span(features)
    first, second = np.triu_indices(len(arms), 1)
    return solve(arms / noise[:, None], arms if kind == "g" else arms[first] - arms[second])


def check_features(features: ArrayLike, noise_sd: ArrayLike) -> tuple[Array, Array]:
    """The features, and a noise for each arm."""
    _, (features, noise_sd) = aligned(features=features, noise_sd=noise_sd)
    matrix, noise = _options.finite("features", features), _options.positive("noise_sd", noise_sd)
    if matrix.ndim != 2 or not matrix.size or noise.shape not in ((), matrix.shape[:1]):
        raise InputError(
            "features must be a matrix with one row an arm, and noise_sd a number or one for each "
            f"arm, but their shapes are {matrix.shape} and {noise.shape}."
        )
    if len(matrix) > MAX_ARMS:
        raise InputError(f"A design is solved for at most {MAX_ARMS:,} arms, not {len(matrix):,}.")
    return matrix, np.broadcast_to(noise, len(matrix))


def in_span(features: Array) -> Array:
    """The same arms in well-scaled coordinates of their span, which changes no design."""
    scales = np.abs(features).max(axis=0)
    return linalg.orth(features / np.where(scales > 0, scales, 1))


def variances(arms: Array, weights: Array, directions: Array) -> Array:
    """y' (sum of w x x')^-1 y for each direction y: infinite if the weighted arms miss it."""
    _, sizes, axes = np.linalg.svd(arms * np.sqrt(weights)[:, None], full_matrices=False)
    kept = sizes > 1e-12 * sizes[0]
    along = directions @ axes.T
    missed = np.linalg.norm(along[:, ~kept], axis=1) > 1e-9 * np.linalg.norm(along, axis=1)
    return np.where(missed, np.inf, np.sum((along[:, kept] / sizes[kept]) ** 2, axis=1))


def solve(arms: Array, directions: Array) -> Design:
    """Minimise the largest variance. The arms must span their space."""
    weights = np.full(len(arms), 1 / len(arms))
    if not directions.any():
        return Design(0.0, weights, 0.0)
    # There can be half a million directions, of which few bind, so the worst are added as needed.
    working = np.zeros(len(directions), bool)
    spread = variances(arms, weights, directions)
    while True:
        working[np.argsort(np.where(working, 0, -spread))[:_NEW_DIRECTIONS]] = True
        weights, bound = _follow_central_path(arms, directions[working])
        spread = variances(arms, weights, directions)
        if spread.max() <= max(spread[working].max(), bound * (1 + _TOLERANCE)):
            return Design(float(spread.max()), weights, min(bound, float(spread.max())))


def _whitened(arms: Array, weights: Array, directions: Array) -> tuple[Array, Array]:
    factor = np.linalg.qr(arms * np.sqrt(weights)[:, None], mode="r")
    inverse = np.linalg.inv(factor)
    return arms @ inverse, directions @ inverse


def _follow_central_path(arms: Array, directions: Array) -> tuple[Array, float]:
    """A primal-dual interior-point method on: minimise sum(w), with every variance at most 1.

    Variances scale as 1 / w, so the least sum is the design's value. Returns weights that add up to
    1, and the best lower bound that the multipliers gave.
    """
    weights = np.full(len(arms), 1 / len(arms))
    scale = 2 * variances(arms, weights, directions).max()
    directions = directions / np.sqrt(scale)
    prices, slack = np.full(len(directions), 1 / len(directions)), np.full(len(directions), 0.5)
    floors, best, least, bound = np.ones(len(arms)), weights, np.inf, 0.0

    for _ in range(300):
        x, y = _whitened(arms, weights, directions)
        spread, cross = np.sum(y**2, axis=1), y @ x.T
        gains = cross**2
        if (value := spread.max() * weights.sum()) < least:
            best, least = weights / weights.sum(), value
        bound = max(bound, (prices @ spread) ** 2 / (prices @ gains).max() / prices.sum())
        if least <= bound * (1 + _TOLERANCE / 2):
            break

        target = 0.2 * (prices @ slack + floors @ weights) / (len(slack) + len(weights))
        excess = spread + slack - 1
        curvature = 2 * ((cross.T * prices) @ cross) * (x @ x.T)
        curvature += (gains.T * (prices / slack)) @ gains + np.diag(floors / weights)
        pull = ((target + prices * excess) / slack) @ gains + target / weights - 1
        move = weights * np.linalg.solve(curvature * np.outer(weights, weights), pull * weights)
        slack_move = gains @ move - excess
        now = weights, slack, prices, floors
        moves = (
            move,
            slack_move,
            (target - prices * slack_move) / slack - prices,
            (target - floors * move) / weights - floors,
        )
        # Variances bend sharply as a weight nears 0, so one step may only halve it.
        shrinking = max(np.max(-step / at) for at, step in zip(now, moves, strict=True))
        length = 1 / max(1, shrinking / 0.95, 2 * np.max(-move / weights))
        weights, slack, prices, floors = (
            at + length * step for at, step in zip(now, moves, strict=True)
        )
    return best, float(bound * scale)
