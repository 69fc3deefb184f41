"""A posterior as samplers see it: functions of one flat, unconstrained vector."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.errors import ModelError
from ppl_bandits.model import sites
from ppl_bandits.model.digest import Digest

type Call = Callable[[Tree, Tree], Any]


@dataclass(frozen=True)
class Density:
    """What is static about a model. Equal densities share compiled code.

    `call(params, data)` runs the model on constants `params` and on `data`, whose arrays have a
    leading axis of rows. `term_sites` are all that add to the log density, and `flat_sites` the
    latents whose priors cannot be drawn from. `row_work` is about the number of operations for one
    row. A `digest` tells apart the densities of one function whose outside variables have changed.
    """

    call: Call
    row_structure: Any
    row_leaves: tuple[jax.ShapeDtypeStruct, ...]
    latent_shapes: tuple[tuple[str, tuple[int, ...]], ...]
    likelihood_sites: frozenset[str]
    term_sites: frozenset[str]
    flat_sites: frozenset[str]
    row_work: int
    digest: Digest | None = None

    def terms_of(self, latents: Collection[str]) -> frozenset[str]:
        """Those of some latents, with their Jacobians."""
        # A scope puts its prefix before a Jacobian's name too.
        jacobians = tuple(f"_{name}_log_det" for name in latents)
        return frozenset(x for x in self.term_sites if x in latents or x.endswith(jacobians))

    @cached_property
    def drawn_terms(self) -> frozenset[str]:
        """The terms of the latents that can be drawn from."""
        return self.terms_of(dict(self.latent_shapes).keys() - self.flat_sites)

    @cached_property
    def prior_can_be_drawn(self) -> bool:
        return self.term_sites - self.likelihood_sites == self.drawn_terms

    @cached_property
    def dim(self) -> int:
        return sum(math.prod(shape) for _, shape in self.latent_shapes)

    @cached_property
    def has_codes(self) -> bool:
        """Whether a row holds integers, which it does only if the model needs them as indices."""
        return any(leaf.dtype.kind == "i" for leaf in self.row_leaves)

    @cached_property
    def is_sparse(self) -> bool:
        """Whether it has far more parameters than one row reads, as with effects for ids."""
        return self.dim > 128 + self.row_work

    @cached_property
    def row(self) -> Tree:
        """The shapes and types of one row."""
        return jax.tree.unflatten(self.row_structure, self.row_leaves)

    def placeholder(self) -> Tree:
        return jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), self.row)

    def blank(self) -> Tree:
        """`placeholder` on the host."""
        return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), self.row)

    def unflatten(self, z: jax.Array) -> sites.Latents:
        latents, start = {}, 0
        for name, shape in self.latent_shapes:
            latents[name] = z[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return latents

    def places_of(self, names: Collection[str]) -> np.ndarray:
        """Where the entries of these latents lie in `z`."""
        places = self.unflatten(np.arange(self.dim))  # type: ignore[arg-type]
        return np.concatenate([x.ravel() for name, x in places.items() if name in names])

    def flatten(self, latents: sites.Latents) -> jax.Array:
        return jnp.concatenate([jnp.ravel(latents[name]) for name, _ in self.latent_shapes])

    def has_changed(self) -> bool:
        return self.digest is not None and not self.digest.is_current()

    def refuse_if_changed(self) -> None:
        """Parts of a model are traced when first needed, and they must all be of the same model."""
        if self.has_changed():
            raise ModelError(
                "The model no longer computes what it did when this agent or environment was made, "
                "as happens when a variable that it reads from outside itself is changed. Restore "
                "that variable, or make a new one. To give several agents different constants, "
                "pass them with functools.partial or arm_params."
            )

    def on_row(self, params: Tree, row: Tree) -> sites.Run:
        self.refuse_if_changed()
        return lambda: self.call(params, jax.tree.map(lambda leaf: leaf[None], row))

    def without_data(self, params: Tree) -> sites.Run:
        return self.on_row(params, self.placeholder())

    def trace(
        self, params: Tree, z: jax.Array, row: Tree
    ) -> tuple[dict[str, jax.Array], dict[str, sites.Site]]:
        return sites.log_terms(self.on_row(params, row), self.unflatten(z))


# Jitted so that the model's Python runs once, however often a sampler differentiates it.
@partial(jax.jit, static_argnums=0)
def log_likelihood_at(
    density: Density, params: Tree, latents: sites.Latents, row: Tree
) -> jax.Array:
    terms, _ = sites.log_terms(density.on_row(params, row), latents)
    kept = [term for name, term in terms.items() if name in density.likelihood_sites]
    first, *rest = kept or [jnp.zeros(())]
    return jnp.asarray(sum(rest, first), jnp.result_type(*latents.values()))


def row_log_likelihood(density: Density, params: Tree, z: jax.Array, row: Tree) -> jax.Array:
    return log_likelihood_at(density, params, density.unflatten(z), row)


@partial(jax.jit, static_argnums=0)
def prior_terms(density: Density, params: Tree, latents: sites.Latents) -> dict[str, jax.Array]:
    """The terms that read no data, by name."""
    terms, _ = sites.log_terms(density.without_data(params), latents)
    kept, dtype = density.term_sites - density.likelihood_sites, jnp.result_type(*latents.values())
    return {name: jnp.asarray(term, dtype) for name, term in terms.items() if name in kept}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """One posterior: an arm's, or all arms' in a joint model.

    Attributes
    ----------
    params
        The posterior's entries of `arm_params`.
    gamma
        The sampler's `gamma` option for this posterior, or 1. The log densities do not include it.
    """

    _density: Density = field(metadata={"static": True})
    params: Tree
    gamma: jax.Array

    @property
    def density(self) -> Density:
        """The model's static description, which is the library's own and may change."""
        return self._density

    @property
    def dim(self) -> int:
        """The length of `z`."""
        return self.density.dim

    def log_prior(self, z: jax.Array) -> jax.Array:
        """Evaluate the log prior density.

        Parameters
        ----------
        z
            A flat vector of the unconstrained parameters.

        Returns
        -------
        jax.Array
            That of `z`, which includes the Jacobian of `constrain`.
        """
        terms = prior_terms(self.density, self.params, self.density.unflatten(z))
        return sum(terms.values(), z[:0].sum())

    def log_likelihood(self, z: jax.Array, data: Tree) -> jax.Array:
        """Evaluate the log likelihood of some rows.

        Parameters
        ----------
        z
            A flat vector of the unconstrained parameters.
        data
            Rows from `Rows.take` or `Rows.sum`.

        Returns
        -------
        jax.Array
            One for each row.
        """
        return jax.vmap(partial(row_log_likelihood, self.density, self.params, z))(data)

    def constrain(self, z: jax.Array) -> sites.Latents:
        """Turn a draw into the model's latent sites.

        Parameters
        ----------
        z
            A flat vector of the unconstrained parameters.

        Returns
        -------
        dict
            The sites by name, each in its own support.
        """
        _, trace = self.density.trace(self.params, z, self.density.placeholder())
        return {name: trace[name]["value"] for name, _ in self.density.latent_shapes}

    def prior_centre(self) -> jax.Array:
        """A `z` in the middle of the prior."""
        return _prior_centre(self)

    def sample_prior(self, key: jax.Array) -> jax.Array:
        """Draw from the latent sites' distributions. Factors in the prior play no part.

        Parameters
        ----------
        key
            A JAX random key.

        Returns
        -------
        jax.Array
            A flat vector of the unconstrained parameters.
        """
        return self.density.flatten(
            sites.sampled_latents(self.density.without_data(self.params), key)
        )


def params_of(targets: Target, posteriors: Any) -> Tree:
    """The constants of some of a stack of targets. Further runs' posteriors repeat the first's."""
    if not (params := targets.params):
        return params
    chosen = 0 if (count := len(targets.gamma)) == 1 else posteriors % count
    return {name: x[chosen] for name, x in params.items()}


@jax.jit
def _prior_centre(target: Target) -> jax.Array:
    return target.density.flatten(sites.central_latents(target.density.without_data(target.params)))
