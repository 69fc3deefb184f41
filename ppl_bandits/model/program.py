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
        A function that returns a tree of arrays, and the shapes of its arguments. Those are a
        posterior's constants, and then a draw and a row, as far as it needs them.
    is_rough
        Whether it serves only to check a model or to find a point to start from. It then need not
        take XLA's side of a threshold that a number meets to within rounding.
    """

    def __init__(
        self, function: Callable[..., Tree], *shapes: Tree, is_rough: bool = False
    ) -> None:
        self.jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
        self.shapes = shapes
        self._results, self.structure = jax.tree.flatten(results)
        self._arguments, self._given = jax.tree.flatten(shapes)
        self._draw = None if is_rough else 1
        self._translated = translate(self.jaxpr, shapes, range(len(shapes)), self._draw)
        self._specialised: dict[tuple[int, ...], Any] = {}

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
        if self._translated is None:
            return self._compiled(lanes, tree_leaves(arguments))
        if varying is None:
            found = self._translated(*arguments)
        else:
            if varying not in self._specialised:
                self._specialised[varying] = translate(self.jaxpr, self.shapes, varying, self._draw)
            found = self._specialised[varying](*arguments)
        if not lanes or (len(found) == 1 and found[0].shape == lanes + self._results[0].shape):
            return found
        return [
            x if x.shape == (shape := lanes + like.shape) else np.broadcast_to(x, shape)
            for x, like in zip(found, self._results, strict=True)
        ]

    __call__ = np.errstate(all="ignore")(unguarded)

    @cached_property
    def _block(self) -> int:
        return max(1, min(_MOST_LANES, _BLOCK_BYTES // max(bytes_of(self._arguments), 1)))

    @cached_property
    def _on_block(self) -> Callable[..., Any]:
        def on_block(*leaves: jax.Array) -> Any:
            one = jaxpr_as_fun(self.jaxpr)
            return jax.vmap(one, axis_size=self._block)(*leaves)

        return jitted.__wrapped__(on_block, runs_once=self._draw is None)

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
