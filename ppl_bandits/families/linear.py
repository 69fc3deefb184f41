"""Families whose mean reward is linear in features, with normal noise of known size."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.linalg
from numpy.typing import ArrayLike

from ppl_bandits._utils._arrays import (
    Array,
    Random,
    namespace,
    normal,
)
from ppl_bandits._utils._labels import Labelled, aligned
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._options import finite, positive
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.families.base import Family, Posterior
from ppl_bandits.families.value_laws import ValueLaws


def _regression(features: Array, reward: Array, prior_sd: Array, noise_sd: Array) -> None:
    prior = dist.Normal(0, prior_sd).expand([features.shape[-1]]).to_event(1)
    weights = numpyro.sample("weights", prior)
    numpyro.sample("reward", dist.Normal(features @ weights, noise_sd), obs=reward)


def _basis(first: Array) -> Array:
    """A change of features that clears all but the largest entry of the `first` row.

    Features far from 0, such as Unix times, are nearly collinear, and their products would lose
    what tells them apart.
    """
    xp = namespace(first)
    is_largest = xp.arange(len(first)) == abs(first).argmax()
    largest = first @ is_largest
    multiples = xp.where(is_largest, 0, first) / (largest + (largest == 0))
    return xp.eye(len(first)) - is_largest[:, None] * multiples


def _moments(features: Array, reward: Array, counts: Array, noise_sd: Array, first: Array) -> Tree:
    if counts is None:
        features, reward, counts = features[None], reward[None], 1.0
    features = features @ _basis(first)
    weighted = features.T * (counts / noise_sd**2)
    return weighted @ features, weighted @ reward


def _inverse_root(matrix: Array) -> Array:
    """The inverse of the lower Cholesky factor, or NaN if there is none."""
    if namespace(matrix) is jnp:
        lower = jnp.linalg.cholesky(matrix)
        return jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(matrix)), lower=True)
    try:
        return scipy.linalg.lapack.dtrtri(np.linalg.cholesky(matrix), lower=True)[0]
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def _solve(sums: Tree, prior_sd: Array, gamma: Array, first: Array) -> Tree:
    (gram, correlation), basis = sums, _basis(first)
    root = _inverse_root(gram + basis.T @ basis / prior_sd**2).T
    return basis @ (root @ (root.T @ correlation)), basis @ root / gamma**0.5


def _normal(hyper: Tree) -> Posterior:
    """A normal law. See `Family.posterior`."""
    mean, root = hyper

    def sample(random: Random, size: tuple[int, ...] = ()) -> Array:
        return mean + (root @ normal(random, size + mean.shape)[..., None])[..., 0]

    return Posterior(sample, lambda: (mean, (root * root).sum(axis=-1) ** 0.5))


class LinearGaussian(Family):
    """Each arm has its own `weights` on the context, and normal noise of known size.

    This is the model of linear Thompson sampling (Agrawal and Goyal 2013). It has no intercept, so
    add a constant feature for one. A category becomes a feature for each level.

    Parameters
    ----------
    prior_sd
        That of each weight's normal prior around 0.
    noise_sd
        The standard deviation of a reward. Both are numbers, or have one entry for each arm.
    """

    reads_first = True

    def __init__(self, prior_sd: ArrayLike = 1, noise_sd: ArrayLike = 1) -> None:
        super().__init__(prior_sd=prior_sd, noise_sd=noise_sd)

    @staticmethod
    def model(context: Array, reward: Array, prior_sd: Array, noise_sd: Array) -> None:
        """The NumPyro function. See `LinearGaussian` for its constants."""
        if isinstance(context, dict) or jnp.ndim(context) != 2:
            raise ModelError("LinearGaussian needs a vector of features as each row's context.")
        _regression(context, reward, prior_sd, noise_sd)

    @staticmethod
    def statistics(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
        return _moments(
            data["context"], data["reward"], counts, params["noise_sd"], first["context"]
        )

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        return _solve(sums, params["prior_sd"], gamma, first["context"])

    posterior = staticmethod(_normal)

    @staticmethod
    def value_laws(hyper: Tree, request: Tree) -> ValueLaws | None:
        (mean, root), context = hyper, request["context"]
        return ValueLaws.normal(mean @ context, np.linalg.norm(context @ root, axis=-1))


class LinearArms(Family):
    """All arms share `weights`, and each has fixed features and normal noise of known size.

    Parameters
    ----------
    features
        A row for each arm.
    prior_sd
        That of each weight's normal prior around 0.
    noise_sd
        The standard deviation of a reward: a number, or one for each arm.
    """

    common = ("prior_sd",)

    def __init__(self, features: ArrayLike, prior_sd: float = 1, noise_sd: ArrayLike = 1) -> None:
        labels, (features, noise_sd) = aligned(features=features, noise_sd=noise_sd)
        matrix, noise = finite("features", features), positive("noise_sd", noise_sd)
        if matrix.ndim != 2 or noise.shape not in ((), matrix.shape[:1]) or np.ndim(prior_sd):
            raise InputError(
                "features must be a matrix with one row an arm, prior_sd a number, "
                "and noise_sd a number or one for each arm."
            )
        super().__init__(
            features=Labelled(labels, matrix),
            prior_sd=np.broadcast_to(positive("prior_sd", prior_sd), len(matrix)),
            noise_sd=Labelled(labels, np.broadcast_to(noise, len(matrix))),
        )

    def arm_params(self, n_arms: int) -> dict[str, np.ndarray]:
        """Its constants as they are. See `Family.arm_params`."""
        return self.constants

    @staticmethod
    def model(arm: Array, reward: Array, features: Array, prior_sd: Array, noise_sd: Array) -> None:
        """The NumPyro function. See `LinearArms` for its constants."""
        _regression(jnp.asarray(features)[arm], reward, prior_sd[0], jnp.asarray(noise_sd)[arm])

    @staticmethod
    def statistics(params: Tree, data: Tree, counts: Array, first: Tree) -> Tree:
        arm, features = data["arm"], params["features"]
        return _moments(features[arm], data["reward"], counts, params["noise_sd"][arm], features[0])

    @staticmethod
    def update(params: Tree, sums: Tree, first: Tree, gamma: Array) -> Tree:
        return _solve(sums, params["prior_sd"][0], gamma, params["features"][0])

    posterior = staticmethod(_normal)
