"""Environments whose arms have fixed, given means."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits._options import finite, positive
from ppl_bandits.envs.base import traceable
from ppl_bandits.envs.protocol import Round


class FixedMeans:
    def __init__(self, means: ArrayLike) -> None:
        self.means = finite("means", means)
        if self.means.ndim != 1 or not self.means.size:
            raise ValueError(f"means must be a list with one number for each arm, not {means!r}.")

    def init(self, key: jax.Array) -> None:
        return None

    def round(self, key: jax.Array, world: None, t: jax.Array) -> Round:
        return Round(jnp.asarray(self.means))


@traceable
class Gaussian(FixedMeans):
    """Normal rewards. `noise_sd` is a number or one for each arm."""

    def __init__(self, means: ArrayLike, noise_sd: ArrayLike = 1) -> None:
        super().__init__(means)
        self.noise_sd = positive("noise_sd", noise_sd)
        if self.noise_sd.shape not in ((), self.means.shape):
            raise ValueError(f"noise_sd must be a number or one for each arm, not {noise_sd!r}.")

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        noise_sd = jnp.broadcast_to(self.noise_sd, self.means.shape)
        return now.means[arm] + noise_sd[arm] * jax.random.normal(key)


@traceable
class Linear(Gaussian):
    """Normal rewards with means `features @ theta`. Each arm's row is also its `arm_context`."""

    def __init__(self, features: ArrayLike, theta: ArrayLike, noise_sd: ArrayLike = 1) -> None:
        self.features, self.theta = finite("features", features), finite("theta", theta)
        if self.features.ndim != 2 or self.features.shape[1:] != self.theta.shape:
            raise ValueError(
                "features must have a row for each arm and a column for each entry of theta, "
                f"but their shapes are {self.features.shape} and {self.theta.shape}."
            )
        super().__init__(self.features @ self.theta, noise_sd)

    def round(self, key: jax.Array, world: None, t: jax.Array) -> Round:
        return Round(jnp.asarray(self.means), arm_context=jnp.asarray(self.features))


@traceable
class Bernoulli(FixedMeans):
    """Rewards of 0 or 1."""

    def __init__(self, means: ArrayLike) -> None:
        super().__init__(means)
        if np.any((self.means < 0) | (self.means > 1)):
            raise ValueError(f"Bernoulli means must be between 0 and 1, not {means!r}.")

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        return jax.random.bernoulli(key, now.means[arm])


@traceable
class Poisson(FixedMeans):
    """Counts."""

    def __init__(self, means: ArrayLike) -> None:
        super().__init__(means)
        if np.any(self.means < 0):
            raise ValueError(f"Poisson means must not be negative, not {means!r}.")

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        return jax.random.poisson(key, now.means[arm])
