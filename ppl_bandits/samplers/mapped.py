"""A `Sampler`'s functions, which are written for one posterior, over all of a bandit's."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils._compile import Static
from ppl_bandits._utils._numerics import Tree, firm_types
from ppl_bandits.data.rows import Store
from ppl_bandits.errors import InputError
from ppl_bandits.langevin import problems
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.protocol import Sampler


@dataclass(frozen=True)
class Mapped:
    """`targets` and `states` are stacked over posteriors."""

    model: BoundModel
    static_sampler: Static

    @property
    def sampler(self) -> Sampler:
        return self.static_sampler.value

    def init(self, key: jax.Array, targets: Target) -> Tree:
        keys = jax.random.split(key, self.model.n_posteriors)
        return firm_types(self.model.over_posteriors(self.sampler.init, keys, targets))

    def draw(
        self, key: jax.Array, states: Tree, targets: Target, store: Store, among: Any = None
    ) -> tuple[Tree, jax.Array, dict[str, jax.Array], jax.Array]:
        """The next states, and each posterior's draw, what the sampler says of it, and its faults.

        Only those `among` are drawn from, if that is given.
        """

        def one(key: jax.Array, state: Tree, target: Target, posterior: jax.Array) -> Tree:
            state, z, info = self.sampler.draw(key, state, target, store.view(posterior))
            if jnp.shape(z) != (target.dim,):
                raise InputError(
                    f"The sampler drew shape {jnp.shape(z)}, but z has shape ({target.dim},)."
                )
            fatal = jnp.where(jnp.isfinite(z).all(), 0, problems.DRAW_NOT_FINITE)
            return state, z, info, (problems.pack(info) | fatal).astype(jnp.int32)

        size = self.model.n_posteriors
        given = jax.random.split(key, size), states, targets, jnp.arange(size)
        if among is None:
            after, z, info, faults = self.model.over_posteriors(one, *given)
        else:
            own, z, info, faults = jax.vmap(one)(*jax.tree.map(itemgetter(among), given))
            after = jax.tree.map(lambda column, x: column.at[among].set(x), states, own)
        return firm_types(after), z, info, faults

    def observe(
        self,
        key: jax.Array,
        states: Tree,
        targets: Target,
        store: Store,
        posterior: jax.Array,
        added: tuple[jax.Array, jax.Array],
    ) -> Tree:
        """Tell one posterior's sampler of the rows and observations just `added` to the store."""
        index = 0 if self.model.joint else posterior
        before = jax.tree.map(itemgetter(index), states)
        rows, new = store.view(posterior), store.newest(posterior, *added)
        after = self.sampler.observe(
            key, before, self.model.target_of(targets, posterior), rows, new
        )

        def put(column: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            # What the sampler has left alone, as it does a pool's chains, is not copied.
            return column if new is old else column.at[index].set(new)

        return jax.tree.map(put, states, before, after)
