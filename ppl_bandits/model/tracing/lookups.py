"""Finds where a jaxpr picks an entry or a branch by a code, and whether a stray code matters.

JAX wraps a negative code and clamps a large one, so a bad code would pick another level.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits.model.tracing.flow import REARRANGING, Flow, Loop, Node, Reads, ValueOf, origin

_MOVING = REARRANGING | {"transpose", "slice"}
# A small shift keeps an entry in its domain, and the large ones take it past any threshold.
SHIFTS = np.array([0, 1, 65_537, -65_537])
# A loop that has been given shifted entries might otherwise never end.
_MOST_TURNS = 10_000


class Lookup(NamedTuple):
    """The operation `node` picks by the codes in `source`, which must run from 0 to `size - 1`.

    A gather has them in a `column` of the last axis. `lowest` is negative where they count from
    the end on purpose.
    """

    node: Node
    source: Node
    column: int | None
    size: int
    lowest: int

    def code(self, value_of: ValueOf) -> jax.Array:
        code = _as_given(self.source, _mending(self.node), value_of)
        if self.column is None:
            return code
        return code.reshape(code.shape[:-1]) if code.shape[-1] == 1 else code[..., self.column]

    def strays(self, code: Any) -> Any:
        return (code < self.lowest) | (code >= self.size)


class Lookups:
    """Those of a flow, also inside its loops and branches, whose codes read what `counts`."""

    def __init__(self, flow: Flow, counts: Callable[[Reads], bool]) -> None:
        steps = _steps([flow])
        self.all = [x for node in steps for x in _lookups(node) if counts(x.source.reads)]
        self._flow, self._by_step = flow, defaultdict(list)
        for lookup in self.all:
            self._by_step[lookup.node.step].append(lookup)

    def codes(self, given: Sequence[Any]) -> list[jax.Array]:
        """Each lookup's. One in a loop or a branch gives a stray code that it met, or else 0."""
        flow = self._flow
        wanted = [x for x in flow.behind(flow.results) if self._by_step[x.step] or self._within(x)]
        codes = self._run(flow, wanted, given, None)[1]
        return [codes[lookup] for lookup in self.all]

    def shifted(self, given: Sequence[Any], shift: jax.Array) -> jax.Array:
        """The first result, if what stray codes pick is shifted. A masked one has no effect."""
        return self._run(self._flow, self._flow.results[:1], given, shift)[0][0]

    def _within(self, node: Node) -> list[Lookup]:
        return [lookup for inner in _steps(node.bodies) for lookup in self._by_step[inner.step]]

    def _run(
        self, flow: Flow, wanted: Sequence[Node], given: Sequence[Any], shift: jax.Array | None
    ) -> tuple[list[Any], dict[Lookup, jax.Array]]:
        """Some values, if what stray codes pick is shifted, and the codes on the way to them."""
        codes = {}

        def results(node: Node, value_of: ValueOf) -> Sequence[Any]:
            found: Sequence[Any]
            own, within = self._by_step[node.step], self._within(node)
            if within or any(x.operation == "while" for x in [node, *_steps(node.bodies)]):
                found, strays = self._entered(node, list(map(value_of, node.inputs)), shift)
                codes.update({lookup: strays[self.all.index(lookup)] for lookup in within})
            elif own and node.operation == "gather":
                # No shift would show in the NaN that `jnp.take` fills in.
                found = node.results(value_of, mode=jax.lax.GatherScatterMode.CLIP)
            else:
                found = node.results(value_of)
            for lookup in own:
                codes[lookup] = lookup.code(value_of)
                if shift is not None:
                    found = [self._shifted(x, lookup, codes[lookup], shift) for x in found]
            return found

        return flow.computed(wanted, given, results), codes

    def _shifted(self, picked: Any, lookup: Lookup, code: jax.Array, shift: jax.Array) -> jax.Array:
        picked, is_stray = jnp.asarray(picked), lookup.strays(code)
        if lookup.node.operation == "gather":
            axes = lookup.node.options["dimension_numbers"].offset_dims
            is_stray = jnp.expand_dims(is_stray, axes)
        if jnp.issubdtype(picked.dtype, jnp.inexact):
            # Uneven, so that they cancel in no difference and no softmax.
            steps = np.random.default_rng(self.all.index(lookup)).uniform(1, 2, picked.shape) / 64
            other = picked + (1 + abs(picked)) * shift * np.asarray(steps, picked.dtype)
        elif jnp.issubdtype(picked.dtype, jnp.integer):
            other = picked + shift.astype(picked.dtype)
        else:
            other = picked ^ (shift != 0) if picked.dtype == bool else picked
        return jnp.where(is_stray, other, picked)

    def _entered(
        self, node: Node, inputs: list[Any], shift: jax.Array | None
    ) -> tuple[list[Any], jax.Array]:
        """The results of a choice or a loop, and for every lookup a stray code that it met or 0."""
        none = jnp.zeros(len(self.all), int)

        def through(body: Flow, given: list[Any], strays: jax.Array) -> tuple[list[Any], jax.Array]:
            found, codes = self._run(body, body.results, given, shift)
            for lookup, code in codes.items():
                place, is_stray = self.all.index(lookup), lookup.strays(code).ravel()
                met = jnp.where(is_stray.any(), code.ravel()[is_stray.argmax()], strays[place])
                strays = strays.at[place].set(met)
            return found, strays

        if node.operation == "cond":
            branches = [partial(through, body) for body in node.bodies]
            return jax.lax.switch(inputs[0], branches, inputs[1:], none)
        loop, options, step = Loop.of(node.equation, inputs), node.options, node.bodies[-1]

        def turn(state: Any, scanned: list[Any]) -> tuple[Any, list[Any]]:
            carried, strays, turns = state
            found, strays = through(step, [*loop.constants, *carried, *scanned], strays)
            return (found[: len(carried)], strays, turns + 1), found[len(carried) :]

        start = loop.carried, none, 0
        if node.operation == "scan":
            state, stacked = jax.lax.scan(
                turn, start, loop.scanned, options["length"], options["reverse"]
            )
            return [*state[0], *stacked], state[1]

        def test(state: Any) -> tuple[list[Any], jax.Array]:
            return through(node.bodies[0], [*loop.tested, *state[0]], state[1])

        def goes_on(state: Any) -> jax.Array:
            return jnp.any(test(state)[0][0]) & (state[2] < _MOST_TURNS)

        state = jax.lax.while_loop(goes_on, lambda state: turn(state, [])[0], start)
        return state[0], test(state)[1]


def _steps(flows: Sequence[Flow]) -> Iterator[Node]:
    """One node for each operation that their results need, at any depth."""
    for flow in flows:
        for node in {x.step: x for x in flow.behind(flow.results)}.values():
            yield node
            yield from _steps(node.bodies)


def _lookups(node: Node) -> list[Lookup]:
    """Those of one operation, unless it was told what to do with a stray code."""
    if node.operation in ("cond", "select_n") and origin(node.inputs[0]).operation == "clamp":
        # A `lax.switch`, which is a `select_n` under `vmap`.
        size = len(node.bodies or node.inputs[1:])
        return [Lookup(node, node.inputs[0], None, size, 0)]
    indices: list[tuple[Node, int | None]]
    if node.operation == "dynamic_slice":
        indices = [(index, None) for index in node.inputs[1:]]
        axes = range(len(indices))
    elif node.operation == "gather" and not _provides_for_strays(node):
        axes = node.options["dimension_numbers"].start_index_map
        whole = origin(node.inputs[1], frozenset({"convert_element_type"}))
        if whole.operation == "concatenate" and whole.aval.shape[-1] == len(whole.inputs) > 1:
            indices = [(index, 0) for index in whole.inputs]
        else:
            indices = [(whole, column) for column in range(len(axes))]
    else:
        return []
    table, lengths, found = node.inputs[0].aval.shape, node.options["slice_sizes"], []
    for (index, column), axis in zip(indices, axes, strict=True):
        lowest = -table[axis] if _counts_from_the_end(index) else 0
        found.append(Lookup(node, index, column, table[axis] - lengths[axis] + 1, lowest))
    return found


def _provides_for_strays(gather: Node) -> bool:
    options, dtype = gather.options, gather.aval.dtype
    if options["mode"].name == "CLIP":
        # So is the gather that `vmap` makes of a `dynamic_slice`, but it collapses no axis.
        return bool(options["dimension_numbers"].collapsed_slice_dims)
    if (fill := options["fill_value"]) is None:
        return False
    # JAX's own fillers are NaN, True, and the integer that is furthest from 0.
    if jnp.issubdtype(dtype, jnp.integer):
        return bool(fill != (jnp.iinfo(dtype).min or jnp.iinfo(dtype).max))
    return not fill if dtype == np.bool else not np.isnan(fill)


def _mending(node: Node) -> Callable[[Node], bool]:
    """A test for the operation by which JAX brings this one's codes into range."""
    return _wraps if node.operation in ("gather", "dynamic_slice") else _clamps


def _wraps(node: Node) -> bool:
    if node.operation != "select_n" or node.inputs[0].operation != "lt":
        return False
    _, code, wrapped = node.inputs
    return wrapped.operation == "add" and origin(wrapped.inputs[0]) is origin(code)


def _clamps(node: Node) -> bool:
    return node.operation == "clamp"


def _as_given(node: Node, mends: Callable[[Node], bool] | None, value_of: ValueOf) -> jax.Array:
    """Codes as they were before JAX mended them, and before any cast to a narrower type."""
    if mends and mends(node):
        return jnp.broadcast_to(_as_given(node.inputs[1], None, value_of), node.aval.shape)
    if node.operation == "convert_element_type":
        return _as_given(node.inputs[0], mends, value_of)
    if node.operation in _MOVING or node.operation == "concatenate":
        return node.results(lambda x: _as_given(x, mends, value_of))[0]
    return jnp.asarray(value_of(node)).astype(int)


def _counts_from_the_end(index: Node) -> bool:
    """As `table[-lag]` does."""
    if not _wraps(wrapped := origin(index, _MOVING)):
        return False
    code = origin(wrapped.inputs[1], _MOVING)
    return code.operation == "neg" or (code.operation == "sub" and not code.inputs[0].reads)
