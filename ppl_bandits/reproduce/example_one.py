"""Example 1 of Mazumdar et al. (2020). docs/plugins.md makes a package of this code."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ppl_bandits.samplers import Rows, Target


@dataclass(frozen=True)
class SometimesTwo:
    """A unit normal mean's posterior under a Normal(0, 1) prior, or 2 with chance n^-alpha."""

    alpha: float = 0.5

    def init(self, key: jax.Array, target: Target) -> jax.Array:
        return jnp.zeros(())

    def observe(
        self, key: jax.Array, total: jax.Array, target: Target, rows: Rows, new: Rows
    ) -> jax.Array:
        return total + new.sum(lambda data, counts: jnp.sum(counts * data["reward"]), chunk=8)

    def draw(self, key: jax.Array, total: jax.Array, target: Target, rows: Rows) -> tuple:
        noise_key, coin_key = jax.random.split(key)
        n = rows.total
        z = total / (n + 1) + jax.random.normal(noise_key, (1,)) / jnp.sqrt(n + 1)
        chance = target.params.get("corrupted", 1) * jnp.maximum(n, 1) ** -self.alpha
        replaced = jax.random.uniform(coin_key) < chance
        return total, jnp.where(replaced, 2.0, z), {"replaced": replaced}
