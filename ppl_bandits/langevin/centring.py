"""Coordinates in which a hierarchy has no funnel, chosen for each effect from the pool.

If the rows weigh on an effect like a normal observation, then given its prior's location and scale
it is normal too. A chain moves that normal's standard score. This is the non-centred form while the
scale is small and the centred one while it is large, with the change where this effect's own rows
put it. It only renames points, so a poor fit costs time and never accuracy.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.langevin.energy import ENERGY, GRADIENT, MAGNITUDE, Chains, Energy, Evaluate
from ppl_bandits.langevin.lanes import for_each_pool, lanes_for
from ppl_bandits.model.hierarchy import Hierarchy, Prior, hierarchy_of
from ppl_bandits.model.target import Target

# The fewest floating-point numbers that one sd of an effect may span.
_RESOLVED = 8


class Observed(NamedTuple):
    """The rows' energy in an effect e is about `precision * e**2 / 2 - pull * e`."""

    precision: Any
    pull: Any


# By site. It is empty for a model with no hierarchy, whose coordinates stay as they are.
type Centring = dict[str, Observed]


def _conditional(prior: Prior, observed: Observed, gamma: Any) -> tuple[jax.Array, jax.Array]:
    """The mean and sd of a site, given its prior and the rows."""
    mean, sd = prior.factor * prior.loc, prior.factor * prior.scale
    precision = gamma + observed.precision * sd**2
    shift = (observed.pull - observed.precision * mean) * sd / precision
    return prior.loc + prior.scale * shift, prior.scale * jax.lax.rsqrt(precision)


def _observed(prior: Prior, z: Any, gradient: Any, weights: Any, gamma: Any) -> Observed:
    """From the chains, which are the first axis. It is exact for a normal wherever they lie."""
    factor = prior.factor.reshape(
        len(z), *(1,) * (z.ndim - prior.factor.ndim), *prior.factor.shape[1:]
    )
    effect, sd = factor * z, factor * prior.scale
    slope = (gradient - gamma * (z - prior.loc) / prior.scale**2) / factor
    sound = jnp.isfinite(effect**2 + slope**2 + sd**2)
    effect, slope, sd = (jnp.where(sound, x, 0) for x in (effect, slope, sd))
    weights = sound * weights.reshape(-1, *(1,) * (z.ndim - 1))

    def moments(x: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean, and the mean distance from it, which one steep chain sways less than an sd."""
        mean = (weights * x).sum(axis=0) / weights.sum(axis=0)
        return mean, (weights * abs(x - mean)).sum(axis=0) / weights.sum(axis=0)

    # In a funnel's neck the prior's gradient swamps that of the rows.
    weights *= sd**2 / (sd**2 + moments(effect, weights)[1] ** 2)
    (centre, width), (mean_slope, steepness) = moments(effect, weights), moments(slope, weights)
    finest = 4 * _RESOLVED * jnp.finfo(z.dtype).eps * (abs(centre) + width)
    precision = jnp.minimum(steepness / width, finest**-2)
    pull = precision * centre - mean_slope
    return Observed(*(jnp.where(jnp.isfinite(pull), x, 0) for x in (precision, pull)))


def _place(hierarchy: Hierarchy, target: Target, centring: Centring, w: jax.Array) -> Tree:
    """One chain in the model's own coordinates, and the log Jacobian of that change."""
    latents, log_det = target.density.unflatten(w), jnp.zeros(())
    for name in hierarchy.effects:
        prior = hierarchy.prior(name, target.params, latents)
        mean, sd = _conditional(prior, centring[name], target.gamma)
        # Deep in a neck, effects would round to their mean, where the prior is highest.
        is_resolved = sd > _RESOLVED * jnp.finfo(w.dtype).eps * abs(mean)
        log_det += jnp.where(is_resolved, jnp.log(sd), -jnp.inf).sum()
        latents[name] = mean + sd * latents[name]
    return target.density.flatten(latents), log_det


def _placed(hierarchy: Hierarchy, target: Target, centring: Centring, w: jax.Array) -> jax.Array:
    return jax.vmap(partial(_place, hierarchy, target, centring), 1, (1, 0))(w)[0]


def _pulled(hierarchy: Hierarchy, target: Target, centring: Centring, w: Any, at: Any) -> jax.Array:
    """One pool's evaluation at `w`, given that in the model's own coordinates."""
    place = jax.vmap(partial(_place, hierarchy, target, centring), 1, (1, 0))
    (_, log_det), pullback = jax.vjp(place, w)
    (gradient,) = pullback((at[GRADIENT], -jnp.ones_like(log_det)))
    return jnp.vstack([-log_det, abs(log_det), gradient])


def fit(hierarchy: Hierarchy, target: Target, z: Any, gradient: Any, weights: Any) -> Tree:
    """In compiled code: the centring that suits positions (parameter, chain), and their scores."""
    density, gamma, centring, scores = target.density, target.gamma, {}, {}
    latents, gradients = (jax.vmap(density.unflatten, 1)(x) for x in (z, gradient))
    for name in hierarchy.effects:
        prior = jax.vmap(partial(hierarchy.prior, name, target.params))(latents)
        centring[name] = _observed(prior, latents[name], gradients[name], weights, gamma)
        mean, sd = jax.vmap(_conditional, (0, None, None))(prior, centring[name], gamma)
        scores[name] = (latents[name] - mean) / sd
    return centring, jax.vmap(density.flatten, out_axes=1)(latents | scores)


class Centred(NamedTuple):
    """On the host: the `Energy` of a batch of pools, each in the coordinates that suit it."""

    hierarchy: Hierarchy
    targets: Target
    centring: Centring
    energy: Energy

    def _for_each_pool(self, function: Callable[..., Tree], *given: np.ndarray) -> np.ndarray:
        stacked, lanes = (self.targets, self.centring, *given), lanes_for(*given[0].shape[1:])
        return for_each_pool(function, self.hierarchy, stacked, lanes)

    def placed(self, w: np.ndarray) -> np.ndarray:
        """Positions in the model's own coordinates."""
        return self._for_each_pool(_placed, w)

    def converted(self, w: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The evaluation at `w`, given that in the model's own coordinates."""
        found = self._for_each_pool(_pulled, w, at).astype(float)
        # Here, since a sum over many rows has more digits than the model's precision.
        found[:, [ENERGY, MAGNITUDE]] += at[:, [ENERGY, MAGNITUDE]]
        return found

    def __call__(self, w: np.ndarray) -> np.ndarray:
        return self.converted(w, self.energy(self.placed(w)))

    def only(self, pools: list[int]) -> "Centred":
        targets, centring = jax.tree.map(itemgetter(pools), (self.targets, self.centring))
        return Centred(self.hierarchy, targets, centring, self.energy.only(pools))


def centred(
    hierarchy: Hierarchy, targets: Target, energy: Energy, chains: Chains, weights: np.ndarray
) -> tuple[Centred, Chains]:
    """The energy in the coordinates that suit these pools, and their chains in those."""
    given, lanes = (targets, chains.z, chains.gradient, weights), lanes_for(*chains.z.shape[1:])
    centring, w = for_each_pool(fit, hierarchy, given, lanes, runs_once=True)
    found = Centred(hierarchy, targets, centring, energy)
    return found, Chains(w.astype(float), found.converted(w, chains.at))


# The rest is for one chain in compiled code.


def unfitted(target: Target) -> Centring:
    """Zeros in the right shapes."""
    hierarchy, shapes = hierarchy_of(target), dict(target.density.latent_shapes)
    effects = hierarchy.effects if hierarchy else {}
    return {name: Observed(*np.zeros((2, *shapes[name]))) for name in effects}


def standardised(target: Target, centring: Centring, z: jax.Array) -> jax.Array:
    """The inverse of `with_log_jacobian`."""
    hierarchy, latents = hierarchy_of(target), target.density.unflatten(z)
    scores = {}
    for name, observed in centring.items():
        assert hierarchy is not None
        prior = hierarchy.prior(name, target.params, latents)
        mean, sd = _conditional(prior, observed, target.gamma)
        scores[name] = (latents[name] - mean) / sd
    return target.density.flatten(latents | scores)


def with_log_jacobian(target: Target, centring: Centring, w: jax.Array) -> Tree:
    """The chain in the model's own coordinates, and the change's log Jacobian."""
    hierarchy = hierarchy_of(target)
    return _place(hierarchy, target, centring, w) if hierarchy and centring else (w, 0.0)


def traced_energy(target: Target, centring: Centring, evaluate: Evaluate) -> Evaluate:
    """The same energy in these coordinates."""
    if (hierarchy := hierarchy_of(target)) is None or not centring:
        return evaluate

    def in_coordinates(w: jax.Array) -> jax.Array:
        at = evaluate(_placed(hierarchy, target, centring, w[0])[None])[0]
        return (at.at[GRADIENT].set(0) + _pulled(hierarchy, target, centring, w[0], at))[None]

    return in_coordinates
