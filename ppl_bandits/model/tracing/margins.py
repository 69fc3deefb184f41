"""From a function that says whether a condition holds, to one that says by how much."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.tracing.flow import REARRANGING, Node, ValueOf, flow_from

# The margin of a condition that varies with the draw, but is no comparison of real numbers.
UNGRADED = 1e-30

_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_LOGIC: dict[str, Callable[..., jax.Array]] = {
    "and": jnp.minimum,
    "or": jnp.maximum,
    "not": jnp.negative,
    "convert_element_type": jnp.asarray,
}
_REDUCTIONS = {"reduce_and": jnp.min, "reduce_or": jnp.max}
_PICKING = REARRANGING | {"gather", "slice", "dynamic_slice", "concatenate", "stack", "transpose"}


def margin(holds: Callable[..., jax.Array], z: jax.Array, *others: Tree) -> jax.Array:
    """A number that is above 0 just where `holds(z, *others)` is true.

    That of a comparison is the gap between its sides, as a share of the side that is a fixed limit.
    Conditions that must all hold have the least of their margins, and alternatives the greatest.
    One that no draw can change has an infinite margin.
    """
    flow, _ = flow_from(holds, z, *others)
    margins: dict[Node, jax.Array] = {}

    def margin_of(node: Node, value: Any) -> jax.Array:
        size = jnp.asarray(UNGRADED if node.reads else jnp.inf, z.dtype)
        return margins[node] if node in margins else jnp.where(value, size, -size)

    def results(node: Node, value_of: ValueOf) -> Sequence[Any]:
        if node.reads and node.aval.dtype == bool:
            found = _graded(node, value_of, lambda x: margin_of(x, value_of(x)))
            margins.update({} if found is None else {node: found.astype(z.dtype)})
        return node.results(value_of)

    (is_met,) = flow.computed(flow.results, jax.tree.leaves((z, *others)), results)
    found = margin_of(flow.results[0], is_met)
    # The condition itself has the last word, at a tie and at NaN.
    return jnp.where(
        is_met, jnp.where(found > 0, found, UNGRADED), jnp.where(found <= 0, found, -jnp.inf)
    )


def _graded(node: Node, value_of: ValueOf, margin_of: ValueOf) -> jax.Array | None:
    """The margin of a boolean node, if its operation allows one."""
    operation, inputs = node.operation, node.inputs
    if operation in _SIGNS and jnp.issubdtype(inputs[0].aval.dtype, jnp.floating):
        gap = _SIGNS[operation] * (value_of(inputs[0]) - value_of(inputs[1]))
        limit = next((jnp.abs(value_of(x)) for x in inputs if not x.reads), 1.0)
        return gap / jnp.where((limit > 0) & (limit < jnp.inf), limit, 1)
    if operation == "select_n":
        return jax.lax.select_n(value_of(inputs[0]), *map(margin_of, inputs[1:]))
    if inputs[0].aval.dtype != bool:
        return None
    operands = [margin_of(x) if x.aval.dtype == bool else value_of(x) for x in inputs]
    if operation in _LOGIC:
        return _LOGIC[operation](*operands)
    if operation in _REDUCTIONS:
        return _REDUCTIONS[operation](operands[0], node.equation.params["axes"])
    return node.applied_to(operands)[0] if operation in _PICKING else None
