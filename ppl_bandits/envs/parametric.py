"""Environments whose arms have fixed, given means."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits._utils._labels import Labelled, aligned, split
from ppl_bandits._utils._options import finite, positive
from ppl_bandits.envs.base import traceable
from ppl_bandits.envs.protocol import Round
from ppl_bandits.errors import InputError


class FixedMeans:
    def __init__(self, means: Any) -> None:
        labels, means = split(means)
        if labels is not None:
            self._labels = labels
        self.means = finite("means", means)
        if self.means.ndim != 1 or not self.means.size:
            raise InputError(f"means must be a list with one number for each arm, not {means!r}.")

    def init(self, key: jax.Array) -> None:
        """Nothing varies between runs. See `pb.Environment`."""
        return None

    def round(self, key: jax.Array, world: None, t: jax.Array) -> Round:
        """The fixed means. See `pb.Environment`."""
        return Round(jnp.asarray(self.means))


@traceable
class Gaussian(FixedMeans):
    """Arms whose rewards are normal.

    Parameters
    ----------
    means
        One for each arm, as a list or by label.
    noise_sd
        The standard deviation: a number, or one for each arm.
    """

    def __init__(self, means: ArrayLike, noise_sd: ArrayLike = 1) -> None:
        labels, (means, noise_sd) = aligned(means=means, noise_sd=noise_sd)
        super().__init__(Labelled(labels, means))
        self.noise_sd = positive("noise_sd", noise_sd)
        if self.noise_sd.shape not in ((), self.means.shape):
            raise InputError(f"noise_sd must be a number or one for each arm, not {noise_sd!r}.")

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        """A draw around the arm's mean. See `pb.Environment`."""
        noise_sd = jnp.broadcast_to(self.noise_sd, self.means.shape)
        return now.means[arm] + noise_sd[arm] * jax.random.normal(key)


@traceable
class Linear(Gaussian):
    """Arms whose rewards are normal, with the means `features @ theta`.

    Parameters
    ----------
    features
        A row for each arm, which is also its `arm_context`.
    theta
        The true weights.
    noise_sd
        The standard deviation: a number, or one for each arm.
    """

    def __init__(self, features: ArrayLike, theta: ArrayLike, noise_sd: ArrayLike = 1) -> None:
        labels, (features, noise_sd) = aligned(features=features, noise_sd=noise_sd)
        self.features, self.theta = finite("features", features), finite("theta", theta)
        if self.features.ndim != 2 or self.features.shape[1:] != self.theta.shape:
            raise InputError(
                "features must have a row for each arm and a column for each entry of theta, "
                f"but their shapes are {self.features.shape} and {self.theta.shape}."
            )
        means: Any = Labelled(labels, self.features @ self.theta)
        super().__init__(means, noise_sd)

    def round(self, key: jax.Array, world: None, t: jax.Array) -> Round:
        """The fixed means, with the features as `arm_context`. See `pb.Environment`."""
        return Round(jnp.asarray(self.means), arm_context=jnp.asarray(self.features))


@traceable
class Bernoulli(FixedMeans):
    """Arms whose rewards are 0 or 1.

    Parameters
    ----------
    means
        The chances of a 1. One for each arm, as a list or by label.
    """

    def __init__(self, means: ArrayLike) -> None:
        super().__init__(means)
        if np.any((self.means < 0) | (self.means > 1)):
            raise InputError(f"Bernoulli means must be between 0 and 1, not {means!r}.")

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        """A draw around the arm's mean. See `pb.Environment`."""
        return jax.random.bernoulli(key, now.means[arm])


@traceable
class Poisson(FixedMeans):
    """Arms whose rewards are Poisson counts.

    Parameters
    ----------
    means
        One for each arm, as a list or by label.
    """

    def __init__(self, means: ArrayLike) -> None:
        super().__init__(means)
        if np.any(self.means < 0):
            raise InputError(f"Poisson means must not be negative, not {means!r}.")

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        """A draw around the arm's mean. See `pb.Environment`."""
        return jax.random.poisson(key, now.means[arm])
