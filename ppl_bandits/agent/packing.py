"""A tree of arrays as one array of 32-bit words.

Each array that enters or leaves compiled code costs microseconds, and a sampler has dozens.
"""

import math
from itertools import accumulate
from operator import is_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._numerics import Tree, is_key

_LARGE = 512


class _Leaf(NamedTuple):
    """`carrier` is a type of whole words that loses nothing.

    A random key is described by its data, and `generator` is its kind.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    carrier: np.dtype
    generator: Any

    @classmethod
    def of(cls, leaf: jax.Array, stacked: int) -> "_Leaf":
        data, generator = _data(leaf), jax.random.key_impl(leaf) if is_key(leaf) else None
        wider = np.float32 if jnp.issubdtype(data.dtype, jnp.floating) else np.int32
        carrier = data.dtype if data.dtype.itemsize >= 4 else np.dtype(wider)
        return cls(data.shape[stacked:], data.dtype, carrier, generator)

    @property
    def words(self) -> int:
        return math.prod(self.shape) * self.carrier.itemsize // 4


def _data(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


class Layout(NamedTuple):
    """Where each array lies. With `xp=numpy` the work is done on the host, and compiles nothing."""

    structure: Any
    leaves: tuple[_Leaf, ...]

    @classmethod
    def of(cls, tree: Tree, stacked: int = 0) -> "Layout":
        """The layout of one tree, in arrays whose first `stacked` axes run over several."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(_Leaf.of(leaf, stacked) for leaf in leaves))

    def pack(self, tree: Tree, xp: Any = jnp, stacked: tuple[int, ...] = ()) -> Any:
        """`stacked` is the shape of any leading axes, which the words will have too."""
        parts = [
            xp.ascontiguousarray(x) if xp is np else x for x in map(_data, jax.tree.leaves(tree))
        ]
        parts = [
            x.astype(leaf.carrier).reshape(*stacked, math.prod(leaf.shape)).view(np.uint32)
            for x, leaf in zip(parts, self.leaves, strict=True)
        ]
        return xp.concatenate([xp.zeros((*stacked, 0), np.uint32), *parts], axis=-1)

    def pack_numbers(self, tree: Tree) -> np.ndarray:
        """As `pack` on the host, but several times faster, for a tree with no random keys."""
        pairs = zip(self.structure.flatten_up_to(tree), self.leaves, strict=True)
        parts = [np.asarray(x, leaf.carrier).tobytes() for x, leaf in pairs]
        return np.frombuffer(b"".join(parts), np.uint32)

    def unpack(self, words: Any, xp: Any = jnp) -> Tree:
        words, ends = xp.asarray(words), accumulate(leaf.words for leaf in self.leaves)
        arrays = [
            words[..., end - leaf.words : end]
            .view(leaf.carrier)
            .astype(leaf.dtype)
            .reshape(words.shape[:-1] + leaf.shape)
            for leaf, end in zip(self.leaves, ends, strict=True)
        ]
        arrays = [
            x if leaf.generator is None else jax.random.wrap_key_data(x, impl=leaf.generator)
            for x, leaf in zip(
                jax.device_put(arrays) if xp is np else arrays, self.leaves, strict=True
            )
        ]
        return jax.tree.unflatten(self.structure, arrays)


class Parcels(NamedTuple):
    """A sampler's state in a few arrays, so that a draw need not rewrite what it leaves alone.

    Each field of a large state is one parcel of words, but its large arrays stay as they are,
    with no layout. `places` are the numbers of each parcel's leaves.
    """

    structure: Any
    places: tuple[tuple[int, ...], ...]
    layouts: tuple[Layout | None, ...]

    @classmethod
    def of(cls, states: Tree) -> "Parcels":
        """For one of `states`, which are stacked."""
        named, structure = jax.tree.flatten_with_path(states)
        sizes = [leaf.words for leaf in Layout.of(states, 1).leaves]
        groups: dict[Any, list[int]] = {}
        for i, (path, _) in enumerate(named):
            field = path[:1] if sum(sizes) >= _LARGE else ()
            groups.setdefault(i if sizes[i] >= _LARGE else field, []).append(i)
        layouts = (
            None if isinstance(key, int) else Layout.of([named[i][1] for i in places], 1)
            for key, places in groups.items()
        )
        return cls(structure, tuple(map(tuple, groups.values())), tuple(layouts))

    def _grouped(self, state: Tree) -> list[list[Any]]:
        leaves = jax.tree.leaves(state)
        return [[leaves[i] for i in places] for places in self.places]

    def pack(self, states: Tree, count: int) -> list[Any]:
        pairs = zip(self.layouts, self._grouped(states), strict=True)
        return [layout.pack(x, np, (count,)) if layout else x[0] for layout, x in pairs]

    def unpack(self, parcels: list[Any], xp: Any = jnp) -> Tree:
        leaves: dict[int, Any] = {}
        for places, layout, parcel in zip(self.places, self.layouts, parcels, strict=True):
            leaves |= zip(places, layout.unpack(parcel, xp) if layout else [parcel], strict=True)
        return self.structure.unflatten(leaves[i] for i in range(len(leaves)))

    def repack(self, parcels: list[jax.Array], before: Tree, after: Tree) -> list[jax.Array]:
        """`after` packed, with those of `parcels` that it took unchanged from `before`."""
        if Layout.of(after) != Layout.of(before):
            raise TypeError(
                "A sampler's state must keep the shapes and types that init gave it, but became "
                f"{jax.tree.map(jax.typeof, after)!s:.500}."
            )
        leaves = self._grouped(before), self._grouped(after)
        return [
            parcel if all(map(is_, old, new)) else layout.pack(new) if layout else new[0]
            for layout, parcel, old, new in zip(self.layouts, parcels, *leaves, strict=True)
        ]
