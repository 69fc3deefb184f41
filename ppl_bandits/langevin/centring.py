"""Coordinates in which a hierarchy has no funnel, chosen for each effect from the pool.

If the rows weigh on an effect like a normal observation, then given its prior's location and scale
it is normal too. A chain moves that normal's standard score. This is the non-centred form while the
scale is small and the centred one while it is large, with the change where this effect's own rows
put it. It only renames points, so a poor fit costs time and never accuracy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._arrays import Array, namespace, on_host
from ppl_bandits._utils._compile import jitted
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.langevin.energy import ENERGY, GRADIENT, Chains, Evaluate
from ppl_bandits.model.hierarchy import Hierarchy, Prior, hierarchy_of
from ppl_bandits.model.target import Target

# The fewest floating-point numbers that one sd of an effect may span.
_RESOLVED = 8


class Observed(NamedTuple):
    """The rows' energy in an effect e is about `precision * e**2 / 2 - pull * e`."""

    precision: jax.Array
    pull: jax.Array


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
    return jax.vmap(partial(_place, hierarchy, target, centring))(w)[0]


def _pulled(hierarchy: Hierarchy, target: Target, centring: Centring, w: Any, gradient: Any) -> Any:
    """The log Jacobian at `w`, and the energy's gradient there, given that in the model's terms."""
    (_, log_det), pullback = jax.vjp(jax.vmap(partial(_place, hierarchy, target, centring)), w)
    return log_det, pullback((gradient, -jnp.ones_like(log_det)))[0]


def _fitted(hierarchy: Hierarchy, target: Target, z: Any, gradient: Any, weights: Any) -> Tree:
    density, gamma, centring = target.density, target.gamma, {}
    latents, gradients = (jax.vmap(density.unflatten)(x) for x in (z, gradient))
    scores = {}
    for name in hierarchy.effects:
        prior = jax.vmap(partial(hierarchy.prior, name, target.params))(latents)
        centring[name] = _observed(prior, latents[name], gradients[name], weights, gamma)
        mean, sd = jax.vmap(_conditional, (0, None, None))(prior, centring[name], gamma)
        scores[name] = (latents[name] - mean) / sd
    return centring, jax.vmap(density.flatten)(latents | scores)


def _called(function: Callable[..., Tree], target: Target, *given: Tree) -> Tree:
    hierarchy = hierarchy_of(target)
    if not on_host(given[-1]):
        return function(hierarchy, target, *given)
    given = jax.tree.map(lambda x: x.astype(target.gamma.dtype, copy=False), given)
    found = jitted(function, function is _fitted, static_argnums=0)(hierarchy, target, *given)
    return jax.tree.map(np.asarray, found)


def fitted(target: Target, chains: Chains, weights: Array) -> tuple[Centring, Chains]:
    """The coordinates that suit these chains, and the chains in them."""
    if hierarchy_of(target) is None:
        return {}, chains
    centring, w = _called(_fitted, target, chains.z, chains.at[:, GRADIENT], weights)
    return centring, Chains(w.astype(chains.z.dtype), _converted(target, centring, w, chains.at))


def unfitted(target: Target) -> Centring:
    """Zeros in the right shapes."""
    hierarchy, shapes = hierarchy_of(target), dict(target.density.latent_shapes)
    effects = hierarchy.effects if hierarchy else {}
    return {name: Observed(*jnp.zeros((2, *shapes[name]))) for name in effects}


def standardised(target: Target, centring: Centring, z: jax.Array) -> jax.Array:
    """The inverse of `placed`, for one chain in compiled code."""
    hierarchy, latents = hierarchy_of(target), target.density.unflatten(z)
    scores = {}
    for name, observed in centring.items():
        assert hierarchy is not None
        mean, sd = _conditional(
            hierarchy.prior(name, target.params, latents), observed, target.gamma
        )
        scores[name] = (latents[name] - mean) / sd
    return target.density.flatten(latents | scores)


def placed(target: Target, centring: Centring, w: Array) -> Array:
    """Chains in the model's own coordinates."""
    return _called(_placed, target, centring, w) if centring else w


def with_log_jacobian(target: Target, centring: Centring, w: jax.Array) -> Tree:
    """In compiled code: one chain in the model's own coordinates, and the change's log Jacobian."""
    hierarchy = hierarchy_of(target)
    return _place(hierarchy, target, centring, w) if hierarchy and centring else (w, 0.0)


def restored(target: Target, centring: Centring, chains: Chains) -> Chains:
    """In compiled code: positions and energies in the model's own terms. Gradients are not."""
    if not centring:
        return chains
    z, log_det = jax.vmap(partial(with_log_jacobian, target, centring))(chains.z)
    return Chains(z, chains.at.at[:, ENERGY].add(log_det))


def _converted(target: Target, centring: Centring, w: Array, at: Array) -> Array:
    log_det, gradient = _called(_pulled, target, centring, w, at[:, GRADIENT])
    energy, magnitude = at[:, :2].T
    return namespace(at).column_stack([energy - log_det, magnitude + abs(log_det), gradient])


def energy_in(target: Target, centring: Centring, evaluate: Evaluate) -> Evaluate:
    """The same energy in these coordinates."""
    if not centring:
        return evaluate
    return lambda w: _converted(target, centring, w, evaluate(placed(target, centring, w)))
