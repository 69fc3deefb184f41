"""Energies and their derivatives in coordinates that whiten a Gaussian approximation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree, spacing
from ppl_bandits.samplers.potential import Energy, Potential

_PROBE_LEVELS = (-2.1, -1.4, -0.9, -0.4, 0.4, 0.9, 1.4, 2.1)


class Whitening(NamedTuple):
    """Whitened coordinates `u`, in which the posterior is close to a standard normal."""

    centre: jax.Array
    scale: jax.Array

    @classmethod
    def unit(cls, centre: jax.Array) -> "Whitening":
        return cls(centre, jnp.eye(len(centre), dtype=centre.dtype))

    def at(self, u: jax.Array) -> jax.Array:
        return self.centre + self.scale @ u

    def graininess(self) -> jax.Array:
        """The spacing of floating-point numbers at the centre, in standard deviations."""
        return jnp.max(spacing(self.centre) / jnp.linalg.norm(self.scale, axis=1))


def probe_points(dim: int) -> jax.Array:
    """Eight fixed whitened points that spread over the bulk of a standard normal."""
    levels = np.tile(np.array(_PROBE_LEVELS)[:, None], (1, dim))
    return jnp.asarray(np.random.default_rng(0).permuted(levels, axis=0))


def value_and_gradient(
    potential: Potential, whitening: Whitening, u: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return potential(lambda energy: jax.value_and_grad(lambda v: energy(whitening.at(v)))(u))


def quadratic_expansion(
    energy: Energy, whitening: Whitening
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The whitened value, gradient and Hessian at the whitening's centre.

    Differentiating in whitened coordinates keeps float32 accurate where the Hessian in `z` would
    be too ill-conditioned to store.
    """
    origin = jnp.zeros_like(whitening.centre)

    def along(direction: jax.Array) -> Tree:
        first_order = jax.value_and_grad(lambda u: energy(whitening.at(u)))
        primal, (_, curvature) = jax.jvp(first_order, (origin,), (direction,))
        return *primal, curvature

    return jax.vmap(along, out_axes=(None, None, 0))(jnp.eye(len(origin), dtype=origin.dtype))


def probe_gradients(energy: Energy, whitening: Whitening) -> jax.Array:
    return jax.vmap(jax.grad(lambda u: energy(whitening.at(u))))(
        probe_points(len(whitening.centre))
    )


def worst_coordinate(errors: jax.Array) -> jax.Array:
    """The largest root mean square, over the probes, of one coordinate of a gradient error."""
    worst = jnp.sqrt(jnp.mean(errors**2, axis=0)).max()
    return jnp.where(jnp.isnan(worst), jnp.inf, worst)


def non_normality(potential: Potential, whitening: Whitening) -> jax.Array:
    """How far the potential is from the whitening's Gaussian; about 1.2 times the skewness."""
    gradients = potential(lambda energy: probe_gradients(energy, whitening))
    return worst_coordinate(gradients - probe_points(len(whitening.centre)))
