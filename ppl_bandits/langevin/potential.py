"""Energies (negative log densities) and their derivatives in whitened coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._numerics import Tree, spacing
from ppl_bandits.model.rows import Rows
from ppl_bandits.model.target import Target

type Energy = Callable[[jax.Array], jax.Array]

# A potential is a sum of energies. It is given a linear operation, such as a gradient, and
# returns the sum of its results. That lets a sum over any number of rows be differentiated.
type Potential = Callable[[Callable[[Energy], Tree]], Tree]

_PROBE_LEVELS = (-2.1, -1.4, -0.9, -0.4, 0.4, 0.9, 1.4, 2.1)
PROBE_RMS = float(np.sqrt(np.mean(np.square(_PROBE_LEVELS))))


class Frame(NamedTuple):
    """Whitened coordinates `u`, in which the posterior is close to a standard normal."""

    centre: jax.Array
    scale: jax.Array

    @classmethod
    def unit(cls, centre: jax.Array) -> "Frame":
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


def prior_energy(target: Target) -> Energy:
    return lambda z: -target.gamma * target.log_prior(z)


def data_energy(target: Target, data: Tree, weights: jax.Array, axis: int = 0) -> Energy:
    """The rows lie along `axis` of each array."""
    present = weights > 0

    def energy(z: jax.Array) -> jax.Array:
        # With no real row the data are placeholders, whose gradient may be NaN.
        z = jnp.where(present.any(), z, jax.lax.stop_gradient(z))
        terms = jnp.where(present, target._along(axis, z, data), 0)
        return -target.gamma * jnp.sum(weights * terms)

    return energy


def single(energy: Energy) -> Potential:
    return lambda operation: operation(energy)


def likelihood_of(target: Target, rows: Rows, chunk: int = 256) -> Potential:
    return lambda operation: rows.sum(
        lambda data, counts: operation(data_energy(target, data, counts)), chunk
    )


def posterior_of(target: Target, rows: Rows, chunk: int = 256) -> Potential:
    """The exact potential, which costs a pass over all rows."""
    return lambda operation: jax.tree.map(
        jnp.add, operation(prior_energy(target)), likelihood_of(target, rows, chunk)(operation)
    )


def _total_and_gradient(z: jax.Array, target: Target, rows: Rows | None) -> Tree:
    posterior = single(prior_energy(target)) if rows is None else posterior_of(target, rows)
    return posterior(lambda energy: jax.value_and_grad(energy)(z))


@jax.custom_vjp
def total_energy(z: jax.Array, target: Target, rows: Rows | None) -> jax.Array:
    """The exact energy for NumPyro's kernels, which could not differentiate a loop over rows."""
    return _total_and_gradient(z, target, rows)[0]


total_energy.defvjp(_total_and_gradient, lambda gradient, scale: (scale * gradient, None, None))


def value_and_gradient(
    potential: Potential, frame: Frame, u: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return potential(lambda energy: jax.value_and_grad(lambda v: energy(frame.at(v)))(u))


def quadratic_expansion(energy: Energy, frame: Frame) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The whitened value, gradient and Hessian at the frame's centre.

    Differentiating in whitened coordinates keeps float32 accurate where the Hessian in `z` would
    be too ill-conditioned to store.
    """
    origin = jnp.zeros_like(frame.centre)

    def along(direction: jax.Array) -> Tree:
        first_order = jax.value_and_grad(lambda u: energy(frame.at(u)))
        primal, (_, curvature) = jax.jvp(first_order, (origin,), (direction,))
        return *primal, curvature

    return jax.vmap(along, out_axes=(None, None, 0))(jnp.eye(len(origin), dtype=origin.dtype))


def probe_gradients(energy: Energy, frame: Frame) -> jax.Array:
    return jax.vmap(jax.grad(lambda u: energy(frame.at(u))))(probe_points(len(frame.centre)))


def worst_coordinate(errors: jax.Array) -> jax.Array:
    """The largest root mean square, over the probes, of one coordinate of a gradient error."""
    worst = jnp.sqrt(jnp.mean(errors**2, axis=0)).max()
    return jnp.where(jnp.isnan(worst), jnp.inf, worst)


def roughness(potential: Potential, frame: Frame) -> jax.Array:
    """How far the potential is from the frame's Gaussian; about 1.2 times the skewness."""
    gradients = potential(lambda energy: probe_gradients(energy, frame))
    return worst_coordinate(gradients - probe_points(len(frame.centre)))
