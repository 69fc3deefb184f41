"""How a model uses its columns of data: which it reads, tests for NaN, and uses as indices.

JAX wraps a negative index and clamps a large one, so a bad code would pick another level's effect.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.program import Program
from ppl_bandits.model.tracing.flow import REARRANGING, Flow, Node, origin

_PARAMETERS = "the parameters"
_PICKING = REARRANGING | {"slice"}


class Lookup(NamedTuple):
    """`wrapped` is `code` once JAX has added `size` to what is negative."""

    code: Node
    wrapped: Node
    size: int

    def strays(self, code: Any) -> Any:
        # As in `table[-lag]`, which counts from the end on purpose.
        source = origin(self.code)
        negated = source.operation == "neg" or (
            source.operation == "sub" and not source.inputs[0].reads
        )
        lowest = -self.size if negated else 0
        return (code < lowest) | (code >= self.size)


class Columns:
    """Those of a program whose arguments are a posterior's constants, a draw and a row."""

    def __init__(self, program: Program) -> None:
        self._shapes = params, _, row = program.shapes
        names = [
            f"{path[0].key}{jax.tree_util.keystr(path[1:])}"
            for path, _ in jax.tree.leaves_with_path(row)
        ]
        labels: list[str | None] = [None] * len(jax.tree.leaves(params))
        labels.append(_PARAMETERS)
        labels += [None if name == "arm" else name for name in names]
        self._flow = flow = Flow.of(program.jaxpr, labels)
        self.reads = frozenset(x for node in flow.results for x in node.reads)
        nodes = flow.behind(flow.results)
        tested = [origin(node.inputs[0], _PICKING) for node in nodes if _tests_for_nan(node)]
        self.tested_for_nan = frozenset(x for node in tested if not node.inputs for x in node.reads)
        found = [lookup for node in nodes for lookup in _lookups(node)]
        # An outcome that is out of range is the support's to report.
        self.lookups = [
            lookup
            for lookup in {x.wrapped: x for x in found}.values()
            if (reads := lookup.code.reads)
            and not any(x == _PARAMETERS or x.startswith("reward") for x in reads)
        ]

    def _codes(self, *given: Tree) -> list[jax.Array]:
        return self._flow.computed([x.code for x in self.lookups], jax.tree.leaves(given))

    def matters(self, *given: Tree) -> jax.Array:
        """Whether the result depends on a code that is out of range, and is not masked there."""
        codes = dict(zip((x.wrapped for x in self.lookups), self._codes(*given), strict=True))
        by_node = {x.wrapped: x for x in self.lookups}

        def result(end: int) -> jax.Array:
            def changed(node: Node, value: Any) -> Any:
                if (lookup := by_node.get(node)) is None:
                    return value
                return jnp.where(lookup.strays(codes[node]), end % lookup.size, value)

            return self._flow.computed(self._flow.results, jax.tree.leaves(given), changed)[0]

        return abs(result(0) - result(-1)) > 0

    @cached_property
    def _programs(self) -> list[Program]:
        return [Program(f, *self._shapes, verified=False) for f in (self._codes, self.matters)]

    def stray(self, lanes: tuple[int, ...], *given: Tree) -> tuple[tuple[int, ...], str] | None:
        """The first lane that has a bad code, and what is wrong with it."""
        pairs = list(zip(self.lookups, self._programs[0](lanes, *given), strict=True))
        if not any(lookup.strays(code).any() for lookup, code in pairs):
            return None
        for lane in map(tuple, np.argwhere(self._programs[1](lanes, *given)[0]).tolist()):
            for lookup, code in pairs:
                if len(bad := np.ravel(code[lane])[np.ravel(lookup.strays(code[lane]))]):
                    return lane, (
                        f"{' with '.join(sorted(lookup.code.reads))} gives the index {bad[0]}, but "
                        f"the model's levels there run from 0 to {lookup.size - 1}."
                    )
        return None


def _tests_for_nan(node: Node) -> bool:
    is_unequal_to_itself = node.operation == "ne" and node.inputs[0] is node.inputs[1]
    return is_unequal_to_itself or node.operation == "is_finite"


def _lookups(node: Node) -> list[Lookup]:
    """Those of an indexing operation, unless it was told what to do with a stray index."""
    if node.operation == "gather":
        options = node.equation.params
        fill = options["fill_value"]
        if options["mode"].name == "CLIP" or (
            fill is not None and np.isfinite(fill) and fill > -(2**31)
        ):
            return []
    elif node.operation != "dynamic_slice":
        return []
    found, waiting = [], [origin(x) for x in node.inputs[1:]]
    while waiting:
        index = waiting.pop()
        if index.operation == "concatenate":
            waiting += map(origin, index.inputs)
        elif index.operation == "select_n" and index.inputs[0].operation == "lt":
            _, code, shifted = index.inputs
            size = origin(shifted.inputs[1]).constant if shifted.operation == "add" else None
            if size is not None and np.size(size) == 1:
                found.append(Lookup(code, index, int(np.ravel(size)[0])))
    return found
