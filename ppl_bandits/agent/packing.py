"""A tree of arrays as one array of 32-bit words.

Each array that enters or leaves compiled code costs microseconds, and a sampler has dozens.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._numerics import Tree, is_key


class _Leaf(NamedTuple):
    """A random key is described by its data, and `generator` is its kind."""

    shape: tuple[int, ...]
    dtype: np.dtype
    generator: Any

    @classmethod
    def of(cls, leaf: jax.Array) -> "_Leaf":
        data = _data(leaf)
        return cls(data.shape, data.dtype, jax.random.key_impl(leaf) if is_key(leaf) else None)

    @property
    def carrier(self) -> np.dtype:
        """A type of whole words that loses nothing."""
        if self.dtype.itemsize >= 4:
            return self.dtype
        return np.dtype(np.float32 if jnp.issubdtype(self.dtype, jnp.floating) else np.int32)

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
    def of(cls, tree: Tree) -> "Layout":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(_Leaf.of, leaves)))

    def pack(self, tree: Tree, xp: Any = jnp) -> Any:
        parts = [
            xp.asarray(_data(array)).astype(leaf.carrier).ravel().view(np.uint32)
            for array, leaf in zip(jax.tree.leaves(tree), self.leaves, strict=True)
        ]
        return xp.concatenate([xp.zeros(0, np.uint32), *parts])

    def unpack(self, words: Any, xp: Any = jnp) -> Tree:
        words, ends = xp.asarray(words), accumulate(leaf.words for leaf in self.leaves)
        arrays = [
            words[end - leaf.words : end].view(leaf.carrier).astype(leaf.dtype).reshape(leaf.shape)
            for leaf, end in zip(self.leaves, ends, strict=True)
        ]
        arrays = [
            x if leaf.generator is None else jax.random.wrap_key_data(x, impl=leaf.generator)
            for x, leaf in zip(
                jax.device_put(arrays) if xp is np else arrays, self.leaves, strict=True
            )
        ]
        return jax.tree.unflatten(self.structure, arrays)
