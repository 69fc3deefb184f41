"""A jaxpr as a graph of values, each of which knows the arguments that flow into it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from ppl_bandits._utils._numerics import Tree

# The operations that call a jaxpr, each with the parameter that holds it.
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# These move or copy entries, and compute nothing.
REARRANGING = frozenset(
    {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"}
)


@dataclass(eq=False, slots=True)
class Node:
    """An argument, a `constant`, or the result number `place` of an equation on `inputs`."""

    aval: Any
    reads: frozenset[Any] = frozenset()
    equation: Any = None
    inputs: tuple["Node", ...] = ()
    place: int = 0
    constant: Any = None

    @property
    def operation(self) -> str:
        return "" if self.equation is None else self.equation.primitive.name


class Flow(NamedTuple):
    """`nodes` are the equations' results in the order of computing."""

    arguments: list[Node]
    nodes: list[Node]
    results: list[Node]

    @classmethod
    def of(
        cls, jaxpr: Any, labels: Sequence[Any] | None = None, inlined: Collection[str] = ("jit",)
    ) -> "Flow":
        """The graph of a closed jaxpr.

        Parameters
        ----------
        labels
            For each argument, what the nodes that it flows into say that they read; or None.
        inlined
            Those of `CALLS` to look into. Every result of any other reads all its inputs.
        """
        labels = [None] * len(jaxpr.in_avals) if labels is None else labels
        arguments = [
            Node(aval, frozenset() if label is None else frozenset({label}))
            for aval, label in zip(jaxpr.in_avals, labels, strict=True)
        ]
        nodes: list[Node] = []
        results = _walk(jaxpr, arguments, inlined, nodes)
        return cls(arguments, nodes, results)

    def behind(self, wanted: Iterable[Node]) -> list[Node]:
        """The nodes that are needed to compute these."""
        needed = set(wanted)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes if node in needed]

    def computed(
        self,
        wanted: Sequence[Node],
        arguments: Sequence[Any],
        changed: Callable[[Node, Any], Any] = lambda node, value: value,
    ) -> list[Any]:
        """The values of some nodes, if every value on the way passes through `changed`."""
        values = dict(zip(self.arguments, arguments, strict=True))
        for node in self.behind(wanted):
            primitive, inputs = node.equation.primitive, node.inputs
            given = (values.get(x, x.constant) for x in inputs)
            found = primitive.bind(*given, **primitive.get_bind_params(node.equation.params))
            values[node] = changed(node, found[node.place] if primitive.multiple_results else found)
        return [values.get(node, node.constant) for node in wanted]


def _walk(
    closed: Any, arguments: Sequence[Node], inlined: Collection[str], nodes: list[Node]
) -> list[Node]:
    """Add the results of each equation to `nodes`, and return those of the jaxpr."""
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, array in zip(jaxpr.constvars, closed.consts, strict=True):
        known[variable] = Node(variable.aval, constant=array)

    def read(x: Any) -> Node:
        return Node(x.aval, constant=x.val) if isinstance(x, Literal) else known[x]  # type: ignore[attr-defined]

    for equation in jaxpr.eqns:
        operation, inputs = equation.primitive.name, tuple(map(read, equation.invars))
        if operation in inlined:
            results = _walk(equation.params[CALLS[operation]], inputs, inlined, nodes)
            known.update(zip(equation.outvars, results, strict=True))
            continue
        reads: frozenset[Any] = frozenset()
        for node in inputs:
            reads |= node.reads
        for place, variable in enumerate(equation.outvars):
            known[variable] = Node(variable.aval, reads, equation, inputs, place)
            nodes.append(known[variable])
    return [read(x) for x in jaxpr.outvars]


def outputs_reading(function: Callable[..., Tree], argument: Tree, *others: Tree) -> Tree:
    """For each output of `function(argument, *others)`, whether `argument` flows into it."""
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(argument, *others)
    labels = ["argument"] * len(jax.tree.leaves(argument)) + [None] * len(jax.tree.leaves(others))
    results = Flow.of(jaxpr, labels, inlined=()).results
    return jax.tree.unflatten(jax.tree.structure(outputs), [bool(x.reads) for x in results])


def origin(node: Node, through: frozenset[str] = REARRANGING) -> Node:
    """What a node was before some operations on its first input."""
    while node.operation in through:
        node = node.inputs[0]
    return node
