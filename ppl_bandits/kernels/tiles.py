"""The rows that one compiled chain reads, cut into tiles of one length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree, padded
from ppl_bandits.langevin.energy import tile_length
from ppl_bandits.model.target import Density

# A tile is summed in the model's precision. If the number of rows is unknown, it must be short.
_IF_KNOWN, _IF_TRACED = 4096, 256
# One chain has room for the rows of so many of a pool's tiles, and needs no loop if that is all.
_TILES_IN_ONE = 16


class Batch(NamedTuple):
    """The first `count` of these rows stand for the data, unless the chain `reads_all`."""

    places: Any
    weights: Any
    count: Any
    reads_all: Any


class Tiles(NamedTuple):
    """`read(number)` gives a tile's rows and their weights, which are 0 where it is padded."""

    number: Any
    read: Callable[[Any], tuple[Tree, jax.Array]]


def known(density: Density, rows: Batch, data: Tree) -> Tiles:
    """Gathered now, so that compiled code holds no other rows."""
    number = -(-len(rows.places) // max(_TILES_IN_ONE * tile_length(density), _IF_KNOWN))
    size = number * -(-len(rows.places) // number)
    places = padded(rows.places, size, "edge").reshape(number, -1)
    weights = padded(rows.weights, size).reshape(number, -1)
    tiles = jax.tree.map(lambda x: np.asarray(x)[places], data), weights
    return Tiles(number, lambda tile: jax.tree.map(lambda x: jnp.asarray(x)[tile], tiles))


def traced(density: Density, rows: Batch, data: Tree) -> Tiles:
    """Gathered at each gradient."""
    size = len(jax.tree.leaves(data)[0])
    length = min(max(tile_length(density), _IF_TRACED), size)
    count = jnp.where(rows.reads_all, size, rows.count)

    def read(tile: jax.Array) -> tuple[Tree, jax.Array]:
        numbers = tile * length + jnp.arange(length)
        own = jnp.minimum(numbers, count - 1)
        places = jnp.where(rows.reads_all, own, jnp.take(rows.places, own, mode="clip"))
        weights = jnp.where(rows.reads_all, 1, jnp.take(rows.weights, own, mode="clip"))
        return jax.tree.map(lambda x: jnp.asarray(x)[places], data), weights * (numbers < count)

    return Tiles((count + length - 1) // length, read)
