"""A fixed number of weighted rows that stand for all rows.

Identical rows collapse into counts. When the batch is full, the two rows whose likelihoods are
most alike are merged: one survives, with probability proportional to its weight, and takes both
weights. Every sum over the batch therefore stays unbiased, and rows unlike the rest (a rare click,
an outlier, the only row of an arm) keep a place of their own. This stratifies the batch without
being told what the strata are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._numerics import Tree
from ppl_bandits.langevin.potential import Frame, probe_points
from ppl_bandits.model.rows import Rows
from ppl_bandits.model.target import Target

_MAX_WINDOW = 64
_MAX_PROFILE = 1e6


class Batch(NamedTuple):
    """`complete` says that no two different rows were ever merged, so sums over it are exact."""

    data: Tree
    weights: jax.Array
    complete: jax.Array

    @classmethod
    def empty(cls, row: Tree, size: int) -> "Batch":
        data = jax.tree.map(lambda leaf: jnp.ones((size, *leaf.shape), leaf.dtype), row)
        return cls(data, jnp.zeros(size, jnp.int32), jnp.array(True))

    def emptied(self) -> "Batch":
        return Batch(self.data, jnp.zeros_like(self.weights), jnp.array(True))


def profiles(target: Target, frame: Frame, data: Tree) -> jax.Array:
    """How each row's log likelihood varies over the frame: an array (probe, row)."""
    values = jax.vmap(lambda u: target.log_likelihood(frame.at(u), data))(probe_points(target.dim))
    values = jnp.clip(jnp.nan_to_num(values, nan=-jnp.inf), -(_MAX_PROFILE**2), _MAX_PROFILE**2)
    return jnp.clip(values - values.mean(axis=0), -_MAX_PROFILE, _MAX_PROFILE)


def absorb(
    key: jax.Array,
    batch: Batch,
    target: Target,
    frame: Frame,
    rows: Rows,
    only_if_complete: jax.Array | bool = False,
) -> Batch:
    """Add `rows` to the batch. With `only_if_complete`, give up once different rows have merged."""
    window = min(len(batch.weights), _MAX_WINDOW)

    def advance(carry: tuple[Batch, jax.Array]) -> tuple[Batch, jax.Array]:
        batch, cursor = carry
        data, counts = rows.take(cursor + jnp.arange(window, dtype=jnp.int32))
        coins = jax.random.uniform(jax.random.fold_in(key, cursor), (window + 1,))
        batch, taken = _absorb_window(coins, batch, target, frame, data, counts)
        return batch, cursor + taken

    def unfinished(carry: tuple[Batch, jax.Array]) -> jax.Array:
        return (carry[1] < rows.size) & (carry[0].complete | jnp.logical_not(only_if_complete))

    return jax.lax.while_loop(unfinished, advance, (batch, jnp.int32(0)))[0]


def _absorb_window(
    coins: jax.Array, batch: Batch, target: Target, frame: Frame, data: Tree, counts: jax.Array
) -> tuple[Batch, jax.Array]:
    """Take in rows up to and including the first that deserves a slot of its own."""
    size, window = len(batch.weights), len(counts)
    slots, arrivals = jnp.arange(size), jnp.arange(window)
    pool = jax.tree.map(lambda held, new: jnp.concatenate([held, new]), batch.data, data)
    profile = profiles(target, frame, pool)
    # Under the posterior, w rows' log likelihoods each vary by at most about 1/w. More than that
    # means the probes miss a curved posterior, and would let its busiest arm take every slot.
    credible = jnp.maximum(1, 1 / jnp.mean(profile**2, axis=0))
    pool_weights = jnp.minimum(jnp.concatenate([batch.weights, counts]), credible)

    # The variance that merging each pooled row with each slot would add.
    distance = sum((probe[:size, None] - probe) ** 2 for probe in profile)
    allowed = (batch.weights[:, None] > 0) & (slots[:, None] != jnp.arange(size + window))
    cost = jnp.where(allowed, pool_weights[:size, None] * pool_weights * distance, jnp.inf)
    least = cost.min(axis=0)
    # Two plain reductions vectorise, where argmin does not.
    partner = jnp.where(cost <= least, slots[:, None], size - 1).min(axis=0)
    nearest = partner[size:]

    has_room = batch.weights.min() == 0
    vacated = jnp.where(has_room, batch.weights.argmin(), least[:size].argmin())
    duplicate = (batch.weights[nearest] > 0) & _equal_rows(data, batch.data, nearest)
    novel = (counts > 0) & ~duplicate & (has_room | (least[size:] > least[vacated]))
    first_novel = jnp.where(novel, arrivals, window).min()

    # Rows before it join their nearest slots, each as one step of reservoir sampling.
    joining = jnp.where(arrivals < first_novel, counts, 0)
    earlier = (nearest[:, None] == nearest) & (arrivals[:, None] >= arrivals)
    weight_so_far = batch.weights[nearest] + jnp.sum(earlier * joining, axis=1)
    replaces = coins[1:] * weight_so_far < joining
    joins = nearest[:, None] == slots
    source = jnp.where(joins & replaces[:, None], size + arrivals[:, None], slots).max(axis=0)
    weights = batch.weights + jnp.sum(joins * joining[:, None], axis=0, dtype=jnp.int32)

    # The novel row takes the vacated slot, whose holder merges with its own partner.
    any_novel = first_novel < window
    is_vacated, is_host = any_novel & (slots == vacated), any_novel & (slots == partner[vacated])
    moved = weights[vacated]
    source = jnp.where(is_host & (coins[0] * (weights + moved) < moved), source[vacated], source)
    source = jnp.where(is_vacated, size + first_novel, source)
    weights = jnp.where(is_vacated, counts[first_novel], weights + is_host * moved)

    # Empty slots repeat a real row, since a made-up one could have a NaN gradient.
    source = jnp.where(weights > 0, source, source[weights.argmax()])
    lossy = jnp.any((joining > 0) & ~duplicate) | (any_novel & ~has_room)
    merged = Batch(jax.tree.map(lambda x: x[source], pool), weights, batch.complete & ~lossy)
    return merged, jnp.minimum(first_novel + 1, window).astype(jnp.int32)


def _equal_rows(data: Tree, held: Tree, slots: jax.Array) -> jax.Array:
    equal = jax.tree.map(lambda a, b: (a == b[slots]).reshape(len(a), -1).all(axis=1), data, held)
    return jnp.stack(jax.tree.leaves(equal)).all(axis=0)
