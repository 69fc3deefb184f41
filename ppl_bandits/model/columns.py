"""How a model uses its columns of data: which it reads, tests for NaN, and uses as indices."""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.program import Program
from ppl_bandits.model.tracing.flow import REARRANGING, Flow, Node, Reads, origin
from ppl_bandits.model.tracing.lookups import SHIFTS, Lookups

_PARAMETERS = "the parameters"
_PICKING = REARRANGING | {"slice"}


def name_of(path: tuple[Tree, ...]) -> str:
    """That of a column in a row, such as "context['age']"."""
    return f"{path[0].key}{jax.tree_util.keystr(path[1:])}"


class Columns:
    """Those of a program whose arguments are a posterior's constants, a draw and a row."""

    def __init__(self, program: Program) -> None:
        self._shapes = params, _, row = program.shapes
        names = [name_of(path) for path, _ in jax.tree.leaves_with_path(row)]
        labels: list[str | None] = [None] * len(jax.tree.leaves(params))
        labels.append(_PARAMETERS)
        labels += [None if name == "arm" else name for name in names]
        flow = Flow.of(program.jaxpr, labels)
        self.reads = frozenset(x for node in flow.results for x in node.reads)
        nodes = flow.behind(flow.results)
        tested = [origin(node.inputs[0], _PICKING) for node in nodes if _tests_for_nan(node)]
        self.tested_for_nan = frozenset(x for node in tested if not node.inputs for x in node.reads)
        self._lookups = Lookups(flow, _is_of_the_request)
        self.lookups = self._lookups.all

    def matters(self, params: Tree, z: jax.Array, row: Tree) -> jax.Array:
        """Whether the result depends on a code that is out of range, and is not masked there."""
        return _differ(jax.vmap(partial(self._shifted, params, z, row))(SHIFTS))

    def _shifted(self, params: Tree, z: jax.Array, row: Tree, shift: Any) -> jax.Array:
        return self._lookups.shifted(jax.tree.leaves((params, z, row)), shift)

    @cached_property
    def _codes(self) -> Program:
        def codes(*given: Tree) -> list[jax.Array]:
            return self._lookups.codes(jax.tree.leaves(given))

        return Program(codes, *self._shapes)

    @cached_property
    def _results(self) -> Program:
        shift = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(int))
        return Program(self._shifted, *self._shapes, shift)

    def stray(self, lanes: tuple[int, ...], *given: Tree) -> tuple[tuple[int, ...], str] | None:
        """The first lane that has a bad code, and what is wrong with it."""
        pairs = list(zip(self.lookups, self._codes(lanes, *given), strict=True))
        if not any(lookup.strays(code).any() for lookup, code in pairs):
            return None
        shifts = SHIFTS.reshape((-1,) + (1,) * len(lanes))
        with np.errstate(all="ignore"):
            matters = _differ(self._results((len(shifts), *lanes), *given, shifts)[0])
        for lane in map(tuple, np.argwhere(matters).tolist()):
            for lookup, code in pairs:
                if len(bad := np.ravel(code[lane])[np.ravel(lookup.strays(code[lane]))]):
                    return lane, (
                        f"{' with '.join(sorted(lookup.source.reads))} gives the index {bad[0]}, "
                        f"but the model's levels there run from 0 to {lookup.size - 1}."
                    )
        return None


def _differ(results: Any) -> Any:
    """Along the first axis. A NaN does not count, since a mask may multiply an overflow by 0."""
    return (abs(results[1:] - results[0]) > 0).any(axis=0)


def _is_of_the_request(reads: Reads) -> bool:
    # An outcome that is out of range is the support's to report.
    return bool(reads) and not any(x == _PARAMETERS or x.startswith("reward") for x in reads)


def _tests_for_nan(node: Node) -> bool:
    is_unequal_to_itself = node.operation == "ne" and node.inputs[0] is node.inputs[1]
    return is_unequal_to_itself or node.operation == "is_finite"
