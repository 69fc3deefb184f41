"""The energy (the negative log density) and its gradient at every chain.

An *evaluation* has a column for each chain: its energy, the size of the numbers that went into
that, which bounds its rounding, and then its gradient. Evaluations of parts of the energy add up.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp

from ppl_bandits._utils._arrays import Array, namespace
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model import sites
from ppl_bandits.model.hierarchy import hierarchy_of
from ppl_bandits.model.target import Density, Target, log_likelihood_at, prior_terms
from ppl_bandits.model.tracing.mapping import over_last_axis, pruned

ENERGY, MAGNITUDE, GRADIENT = 0, 1, slice(2, None)

type Evaluate = Callable[[Array], Array]


class Energy(Protocol):
    """The energies of a batch of pools, each of which has a posterior of its own."""

    def __call__(self, z: Array, /) -> Array:
        """The evaluations at positions with the axes (pool, parameter, chain)."""

    def only(self, pools: list[int]) -> Self:
        """The energies of some of the batch."""


class Chains(NamedTuple):
    """Positions with the axes (pool, parameter, chain), and the evaluation there."""

    z: Array
    at: Array

    @property
    def energy(self) -> Array:
        return self.at[:, ENERGY]

    @property
    def gradient(self) -> Array:
        return self.at[:, GRADIENT]

    def where(self, chosen: Array, others: "Chains") -> "Chains":
        xp, chosen = namespace(chosen), chosen[:, None]
        return Chains(xp.where(chosen, self.z, others.z), xp.where(chosen, self.at, others.at))

    def only(self, pools: Any) -> "Chains":
        return Chains(self.z[pools], self.at[pools])


# The rest is for compiled code, and for one pool.


class Parts(NamedTuple):
    """An evaluation in pieces, which XLA adds up several times as fast as it would the whole."""

    energy: jax.Array
    magnitude: jax.Array
    gradient: sites.Latents

    def plus(self, other: "Parts") -> "Parts":
        return jax.tree.map(jnp.add, self, other)

    def joined(self, density: Density) -> jax.Array:
        gradient = jax.vmap(density.flatten, (_chain_axes(density),), 1)(self.gradient)
        return jnp.vstack([self.energy, self.magnitude, gradient])


def _chain_axes(density: Density) -> dict[str, int]:
    """A product of matrices is fastest with the chains first, and all else with them last."""
    return {
        name: 0 if len(shape) > 1 and not density.is_sparse else -1
        for name, shape in density.latent_shapes
    }


def _over_chains(density: Density, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Maps a function of one chain's latents and of something that all chains share."""
    axes = _chain_axes(density)
    return (
        jax.vmap(pruned(function), (axes, None)) if 0 in axes.values() else over_last_axis(function)
    )


def by_site(density: Density, z: jax.Array) -> sites.Latents:
    """Positions (parameter, chain) as latents, each with an axis for the chains."""
    return jax.vmap(density.unflatten, 1, _chain_axes(density))(z)


def _parts(energies: Callable[..., jax.Array], latents: sites.Latents, data_size: Any) -> Parts:
    energy, pullback = jax.vjp(energies, latents)
    return Parts(energy, jnp.abs(energy) + data_size, *pullback(jnp.ones_like(energy)))


def of_rows(target: Target, latents: sites.Latents, data: Tree, weights: jax.Array) -> Parts:
    """Rows with a weight of 0 must still be real ones, since their gradient could be NaN."""
    of_row = _over_chains(target.density, partial(log_likelihood_at, target.density, target.params))

    def energies(latents: sites.Latents) -> jax.Array:
        terms = jax.vmap(of_row, (None, 0))(latents, data)
        return -weights @ jnp.where(weights[:, None] != 0, terms, 0)

    # A small density can be the difference of terms as large as the data, as a Poisson's is.
    columns = [abs(x).reshape(len(x), -1) for x in jax.tree.leaves(data) if x.dtype.kind == "f"]
    sizes = sum((jnp.where(x > 0, x, 0).sum(1) for x in columns), 0 * weights)
    return _parts(energies, latents, jnp.abs(weights) @ sizes)


def tile_length(density: Density) -> int:
    """Short tiles of rows stay in the cache, but each costs a gradient of all parameters."""
    if density.is_sparse:
        return 1 << (density.dim // 2).bit_length()
    if density.has_codes and density.dim > 16:
        return 128
    return 16 if density.dim <= 32 else 64 if density.dim <= 128 else 128


def of_prior(
    target: Target, latents: sites.Latents, prior: Any, base: Any = 0, effects: Any = 0
) -> Parts:
    """That of the prior, the starting law and a hierarchy's effects, each raised to its power."""
    density, hierarchy = target.density, hierarchy_of(target)
    of_effects = density.terms_of(hierarchy.effects if hierarchy else ())

    def energy(latents: sites.Latents, params: Tree) -> jax.Array:
        total = jnp.zeros((), jnp.result_type(*latents.values()))
        for name, term in prior_terms(density, params, latents).items():
            power = prior + base if name in density.drawn_terms else prior
            total -= (power + effects if name in of_effects else power) * term
        for name in sorted(density.flat_sites):
            total -= base * sites.stand_in_log_density(latents[name])
        return total

    return _parts(lambda x: _over_chains(density, energy)(x, target.params), latents, 0)


def starting_draws(target: Target, key: jax.Array, chains: int, kept: Any = None) -> jax.Array:
    """Draws (chain, parameter) from the starting law: the prior, as far as that can be drawn from.

    Where `kept` has numbers for the chains, only its NaN entries are drawn, given those.
    """
    density = target.density

    def one(key: jax.Array, kept: Any) -> jax.Array:
        given = {} if kept is None else density.unflatten(kept)
        run = density.without_data(target.params)
        return density.flatten(sites.starting_latents(run, key, density.flat_sites, given))

    return jax.vmap(one)(jax.random.split(key, chains), kept)
