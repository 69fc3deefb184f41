"""Maps a small function over chains, in a form that JAX transforms and XLA runs quickly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.tracing.flow import Flow, Node, ValueOf


def _flow(function: Callable[..., jax.Array], *arguments: Tree) -> Flow:
    """With no nested `jit`, each of which JAX would trace again for every transformation."""
    return Flow.of(jax.make_jaxpr(function)(*arguments), inlined=("jit",))


def pruned(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The same function, with only the operations that its result needs."""

    def run(*arguments: Tree) -> jax.Array:
        flow = _flow(function, *arguments)
        return flow.computed(flow.results, jax.tree.leaves(arguments))[0]

    return run


def over_last_axis(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`jax.vmap` over the last axis of the first argument, which stays last in every operation.

    Left to itself, `vmap` moves that axis to the front. A short axis such as a mixture's is then
    the innermost, and XLA's loops run several times as slowly.
    """

    def run(first: Tree, *others: Tree) -> jax.Array:
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), first)
        flow, leaves = _flow(function, one, *others), jax.tree.leaves(first)
        mapped, size = set(flow.arguments[: len(leaves)]), leaves[0].shape[-1]
        for node in flow.nodes:
            if mapped.intersection(node.inputs):
                mapped.add(node)
        given, results = jax.tree.leaves((first, *others)), partial(_results, mapped, size)
        (found,) = flow.computed(flow.results, given, results)
        return found if flow.results[0] in mapped else _repeated(found, size)

    return run


def _repeated(value: Any, size: int) -> jax.Array:
    return jnp.broadcast_to(jnp.expand_dims(value, -1), (*jnp.shape(value), size))


def _results(mapped: set[Node], size: int, node: Node, value_of: ValueOf) -> Sequence[Any]:
    """Those of a node's operation, where the nodes that are `mapped` have a last axis of `size`."""
    if node not in mapped:
        return node.results(value_of)
    if node.operation in ("gather", "dynamic_slice") and mapped.isdisjoint(node.inputs[1:]):
        return _looked_up(size, node, value_of)
    operands, axes = [], []
    is_on_entries = node.aval.ndim > 0 and node.operation not in ("gather", "dot_general")
    for x in node.inputs:
        # Such an operation leaves the axis in its place only if all its arrays have it.
        needs_axis = is_on_entries and x not in mapped and x.aval.shape == node.aval.shape
        operands.append(_repeated(value_of(x), size) if needs_axis else value_of(x))
        axes.append(-1 if needs_axis or x in mapped else None)
    return jax.vmap(node.applied_to, (axes,), -1)(operands)


def _looked_up(size: int, node: Node, value_of: ValueOf) -> Sequence[Any]:
    """Entries of a mapped table at indices that are not, so that each is one run of memory."""
    operands, options = list(map(value_of, node.inputs)), node.options
    slice_sizes = (*options["slice_sizes"], size)
    if node.operation == "dynamic_slice":
        return node.applied_to([*operands, jnp.zeros_like(operands[-1])], slice_sizes=slice_sizes)
    axes = options["dimension_numbers"]
    axes = axes._replace(offset_dims=(*axes.offset_dims, node.aval.ndim))
    return node.applied_to(operands, slice_sizes=slice_sizes, dimension_numbers=axes)
