"""A JAX function of one draw and one row, called on host arrays of any number of either."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.tree_util import tree_leaves

from ppl_bandits._utils._compile import jitted
from ppl_bandits._utils._numerics import Tree, bytes_of
from ppl_bandits.model.tracing.numpy_code import translate

_MOST_LANES = 256
_BLOCK_BYTES = 2**20


class Program:
    """Runs in NumPy where it can be translated, and otherwise compiled, in blocks of one size.

    Parameters
    ----------
    function, shapes
        A function that returns a tree of arrays, and the shapes of its arguments.
    verified
        Whether the first results of a translation are compared with JAX's, at the price of one
        small compilation. If they differ, JAX is used from then on.
    """

    def __init__(self, function: Callable[..., Tree], *shapes: Tree, verified: bool) -> None:
        self.jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
        self.shapes = shapes
        self._results, self.structure = jax.tree.flatten(results)
        self._arguments, self._given = jax.tree.flatten(shapes)
        self._translated = translate(self.jaxpr, shapes, range(len(shapes)))
        self._specialised: dict[tuple[int, ...], Any] = {}
        self._in_doubt = verified and self._translated is not None

    @property
    def is_translated(self) -> bool:
        return self._translated is not None

    def unguarded(
        self, lanes: tuple[int, ...], *arguments: Tree, varying: tuple[int, ...] | None = None
    ) -> Sequence[Any]:
        """The leaves of the result, with the leading axes `lanes`, to which arguments broadcast.

        If only some arguments have lanes, naming their positions as `varying` saves time.
        Calling the program does the same, and also keeps NumPy from warning of overflows.
        """
        if self._in_doubt:
            self._verify(lanes, tree_leaves(arguments))
        if self._translated is None:
            return self._compiled(lanes, tree_leaves(arguments))
        if varying is None:
            found = self._translated(*arguments)
        else:
            if varying not in self._specialised:
                self._specialised[varying] = translate(self.jaxpr, self.shapes, varying)
            found = self._specialised[varying](*arguments)
        if not lanes or (len(found) == 1 and found[0].shape == lanes + self._results[0].shape):
            return found
        return [
            x if x.shape == (shape := lanes + like.shape) else np.broadcast_to(x, shape)
            for x, like in zip(found, self._results, strict=True)
        ]

    __call__ = np.errstate(all="ignore")(unguarded)

    def _verify(self, lanes: tuple[int, ...], leaves: list[Any]) -> None:
        assert self._translated is not None
        size = min(math.prod(lanes), self._block)
        first = self._flattened(lanes, leaves, np.arange(size))
        found = self._translated(*jax.tree.unflatten(self._given, first))
        for ours, theirs in zip(found, self._compiled((size,), first), strict=True):
            # Terms that cancel leave rounding in proportion to the largest of them.
            scale = np.abs(1.0 * theirs[np.isfinite(theirs)]).max(initial=0)
            if not np.allclose(ours, theirs, 1e-3, 1e-4 * scale, equal_nan=True):
                self._translated = None
        self._in_doubt = False

    @cached_property
    def _block(self) -> int:
        return max(1, min(_MOST_LANES, _BLOCK_BYTES // max(bytes_of(self._arguments), 1)))

    @cached_property
    def _on_block(self) -> Callable[..., Any]:
        def on_block(*leaves: jax.Array) -> Any:
            one = jaxpr_as_fun(self.jaxpr)
            return jax.vmap(one, axis_size=self._block)(*leaves)

        return jitted.__wrapped__(on_block, runs_once=self.is_translated)

    def _flattened(self, lanes: tuple[int, ...], leaves: list[Any], chosen: Any) -> list[Any]:
        places = np.unravel_index(chosen, lanes or (1,))
        return [
            np.broadcast_to(x, (lanes or (1,)) + like.shape)[places].astype(like.dtype, copy=False)
            for x, like in zip(leaves, self._arguments, strict=True)
        ]

    def _compiled(self, lanes: tuple[int, ...], leaves: list[Any]) -> list[Any]:
        size = math.prod(lanes)
        results = [np.empty((size, *like.shape), like.dtype) for like in self._results]
        for start in range(0, size, self._block):
            chosen = np.minimum(np.arange(start, start + self._block), size - 1)
            block = self._on_block(*self._flattened(lanes, leaves, chosen))
            for result, part in zip(results, block, strict=True):
                result[start : start + self._block] = np.asarray(part)[: size - start]
        return [x.reshape(lanes + x.shape[1:]) for x in results]
