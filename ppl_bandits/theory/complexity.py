"""Characteristic times, and from them the samples that an experiment needs."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits._utils import _options
from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._labels import aligned
from ppl_bandits.errors import InputError
from ppl_bandits.stopping import thresholds
from ppl_bandits.stopping.costs import FAMILIES, divergences
from ppl_bandits.theory import designs
from ppl_bandits.theory.allocation import optimal_weights

type Array = np.ndarray


@dataclass(frozen=True)
class Complexity:
    """How hard it is to find the best arm.

    Attributes
    ----------
    time
        The pulls that yield one nat of evidence against every rival.
    weights
        The proportions of pulls that achieve it.
    """

    time: float
    weights: Array
    _model: str | thresholds.LinearConstants = field(repr=False)

    def lower_bound(self, delta: float = 0.05) -> float:
        """Bound the pulls that any method needs.

        With `beta` or `weights` it bounds only the methods that pull in those proportions. With
        `epsilon` it bounds those that must name the very best arm.

        Parameters
        ----------
        delta
            The accepted chance of naming a wrong arm.

        Returns
        -------
        float
            The mean number of pulls below which no method can keep its errors to `delta`.
        """
        delta = thresholds.check_delta(delta)
        return self.time * (1 - 2 * delta) * math.log((1 - delta) / delta) if delta < 0.5 else 0.0

    def samples(
        self, delta: float = 0.05, *, threshold: str = "auto", norm_bound: float | None = None
    ) -> float:
        """Estimate the pulls that `best_arm` will need.

        Parameters
        ----------
        delta, threshold, norm_bound
            As for `Agent.best_arm`.

        Returns
        -------
        float
            The n at which n / time reaches the threshold.
        """
        n = len(self.weights)
        needed = thresholds.choose(threshold, delta, n, self._model, norm_bound)
        estimate = float(n)
        # Thresholds grow as ln n at most, so this converges quickly.
        for _ in range(50):
            estimate = max(n, self.time * float(needed.at(estimate)))
        return estimate


def characteristic_time(
    means: ArrayLike,
    family: str = "gaussian",
    *,
    beta: float | None = None,
    weights: ArrayLike | None = None,
    noise_sd: ArrayLike | None = None,
    epsilon: float = 0.0,
) -> Complexity:
    """Find how hard independent arms are to tell apart (Garivier and Kaufmann 2016).

    The characteristic time T* is infinite if the best arms are tied.

    Parameters
    ----------
    means
        The true means that you suppose.
    family
        "gaussian", "bernoulli" or "poisson".
    beta
        Give the best arm this share, for T*_beta.
    weights
        Give every arm its share, for the time of that allocation. They are scaled to add up to 1.
    noise_sd
        For Gaussian arms: a number, by default 1, or one for each arm.
    epsilon
        It is enough to show that no arm beats the best by more than this.

    Returns
    -------
    Complexity
        The `time`, the `weights`, and from those the number of pulls for a given delta.

    Examples
    --------
    >>> hardness = pb.theory.characteristic_time([0.0, 1.0])
    >>> round(hardness.time, 2), hardness.weights.round(2).tolist()
    (8.0, [0.5, 0.5])
    """
    _, (means, noise_sd, weights) = aligned(means=means, noise_sd=noise_sd, weights=weights)
    means, precisions = _check_arms(means, family, noise_sd)
    epsilon = thresholds.check_epsilon(epsilon, family)
    if beta is not None and (not isinstance(beta, Real) or not 0 < float(beta) < 1):
        raise InputError(f"beta must be between 0 and 1, not {beta!r}.")
    if beta is not None and weights is not None:
        raise InputError("Give beta or weights, not both.")
    shares = None if weights is None else _check_weights(weights, len(means))
    if not epsilon and np.count_nonzero(tied := means == means.max()) > 1:
        return Complexity(math.inf, tied / tied.sum() if shares is None else shares, family)
    with jax.enable_x64(True):
        time, shares = _solve(family, epsilon, means, precisions, beta, shares)
        return Complexity(float(time), np.array(shares), family)


@compiled(static_argnums=(0, 1), runs_once=True)
def _solve(
    family: str, epsilon: float, means: Any, precisions: Any, beta: float | None, weights: Any
) -> tuple[jax.Array, jax.Array]:
    best = means.argmax()
    rivals = np.arange(len(means)) != best
    if weights is None:
        weights = optimal_weights(family, means, precisions, best, rivals, epsilon, beta)
    sizes = weights * precisions
    fall, rise = divergences(family, (means[best], means), (sizes[best], sizes), epsilon)
    costs = jax.numpy.nan_to_num(sizes[best] * fall + sizes * rise)
    return 1 / costs.min(where=rivals, initial=np.inf), weights


def linear_characteristic_time(
    features: ArrayLike,
    theta: ArrayLike,
    noise_sd: ArrayLike = 1,
    *,
    weights: ArrayLike | None = None,
    epsilon: float = 0.0,
    prior_sd: float = 1,
) -> Complexity:
    """Find how hard linear arms are to tell apart (Soare et al. 2014).

    Parameters
    ----------
    features, theta
        A row for each arm, and the true weights. The means are their product.
    noise_sd, weights, epsilon
        As for `characteristic_time`.
    prior_sd
        As in `LinearArms`. It matters only to the proven threshold in `samples`.

    Returns
    -------
    Complexity
        The `time`, the `weights`, and from those the number of pulls for a given delta.
    """
    _, (features, noise_sd, weights) = aligned(
        features=features, noise_sd=noise_sd, weights=weights
    )
    features, noise = designs.check_features(features, noise_sd)
    theta, epsilon = _options.finite("theta", theta), thresholds.check_epsilon(epsilon)
    if theta.shape != features.shape[1:] or len(features) < 2:
        raise InputError(
            "features needs two or more rows, and a column for each entry of theta, but their "
            f"shapes are {features.shape} and {theta.shape}."
        )
    prior_sd = float(_options.positive("prior_sd", prior_sd))
    model = thresholds.LinearConstants.of(features, noise, prior_sd)
    shares = None if weights is None else _check_weights(weights, len(features))
    best = np.argmax(features @ theta)
    margins = (features[best] - features) @ theta + epsilon
    if np.count_nonzero(tied := margins <= 0) > 1:
        return Complexity(math.inf, tied / tied.sum() if shares is None else shares, model)
    arms, rivals = designs.in_span(features), np.arange(len(features)) != best
    directions = (arms[best] - arms[rivals]) / margins[rivals, None]
    if shares is None:
        solved = designs.solve(arms / noise[:, None], directions)
        return Complexity(2 * solved.value, solved.weights, model)
    worst = designs.variances(arms / noise[:, None], shares, directions).max()
    return Complexity(2 * float(worst), shares, model)


def _check_arms(means: ArrayLike, family: str, noise_sd: ArrayLike | None) -> tuple[Array, Array]:
    values = _options.finite("means", means)
    if family not in FAMILIES:
        raise InputError(f"family must be one of {', '.join(FAMILIES)}, not {family!r}.")
    if values.ndim != 1 or len(values) < 2:
        raise InputError(f"means must be a list of two or more numbers, not {means!r}.")
    if family != "gaussian":
        if values.min() < 0 or (family == "bernoulli" and values.max() > 1):
            raise InputError(f"{means!r} are not all possible {family} means.")
        if noise_sd is not None:
            raise InputError(f"noise_sd is for Gaussian arms. A {family} mean sets its own noise.")
    noise = _options.positive("noise_sd", 1 if noise_sd is None else noise_sd)
    if noise.shape not in ((), values.shape):
        raise InputError(f"noise_sd must be a number or one for each arm, not {noise_sd!r}.")
    return values, np.broadcast_to(noise**-2, values.shape)


def _check_weights(weights: ArrayLike, n_arms: int) -> Array:
    shares = _options.finite("weights", weights)
    if shares.shape != (n_arms,) or shares.min() < 0 or not shares.any():
        raise InputError(
            f"weights needs a number of at least 0 for each of the {n_arms} arms, and not all 0, "
            f"not {weights!r}."
        )
    return shares / shares.sum()
