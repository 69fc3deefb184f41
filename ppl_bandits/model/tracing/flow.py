"""A jaxpr as a graph of values, each of which knows the arguments that flow into it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from ppl_bandits._utils._numerics import Tree

type Reads = frozenset[Any]
type ValueOf = Callable[["Node"], Any]

# The operations that call a jaxpr, each with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# These move or copy entries, and compute nothing.
REARRANGING = frozenset(
    {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"}
)


def _operation(equation: Any) -> str:
    """JAX's `betaln` is a call of hundreds of operations, and is taken as one."""
    name = equation.primitive.name
    if name == "jit" and equation.params["name"] == "_betaln":
        source = Path(equation.params["jaxpr"].jaxpr.debug_info.func_filename)
        return "betaln" if source.is_relative_to(Path(jax.__file__).parent) else name
    return name


@dataclass(eq=False, slots=True)
class Node:
    """An argument, a `constant`, or the result number `place` of an equation on `inputs`.

    `bodies` are the jaxprs of a call, a choice or a loop. A `while` has its test, then its step.
    """

    aval: Any
    reads: Reads = frozenset()
    equation: Any = None
    inputs: tuple["Node", ...] = ()
    place: int = 0
    constant: Any = None
    bodies: tuple["Flow", ...] = ()

    @property
    def operation(self) -> str:
        return "" if self.equation is None else _operation(self.equation)

    @property
    def options(self) -> dict[str, Any]:
        """Its operation's. A call that is taken as one operation has none."""
        is_taken_as_one = self.operation != self.equation.primitive.name
        return {} if is_taken_as_one else self.equation.params

    @property
    def step(self) -> Any:
        """What the results of one operation share. An equation may be inlined several times."""
        return id(self.equation), self.inputs

    def results(self, value_of: ValueOf, **options: Any) -> Sequence[Any]:
        """All those of its operation, perhaps with other `options`."""
        return self.applied_to(list(map(value_of, self.inputs)), **options)

    def applied_to(self, operands: Sequence[Any], **options: Any) -> Sequence[Any]:
        primitive = self.equation.primitive
        settings = primitive.get_bind_params(self.equation.params | options)
        found = primitive.bind(*operands, **settings)
        return found if primitive.multiple_results else [found]


class Flow(NamedTuple):
    """`nodes` are the equations' results in the order of computing."""

    arguments: list[Node]
    nodes: list[Node]
    results: list[Node]

    @classmethod
    def of(
        cls, jaxpr: Any, labels: Sequence[Any] | None = None, inlined: Collection[str] = CALLS
    ) -> "Flow":
        """The graph of a closed jaxpr.

        Parameters
        ----------
        labels
            For each argument, what the nodes that it flows into say that they read; or None.
        inlined
            Those of `CALLS` whose operations take the place of the call.
        """
        labels = [None] * len(jaxpr.in_avals) if labels is None else labels
        return _flow(jaxpr, [frozenset(() if x is None else [x]) for x in labels], inlined)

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
        results: Callable[[Node, ValueOf], Sequence[Any]] = Node.results,
    ) -> list[Any]:
        """The values of some nodes, if `results` carries out each operation on the way."""
        values, done = dict(zip(self.arguments, arguments, strict=True)), {}

        def value_of(node: Node) -> Any:
            return values.get(node, node.constant)

        for node in self.behind(wanted):
            if node.step not in done:
                done[node.step] = results(node, value_of)
            values[node] = done[node.step][node.place]
        return [value_of(node) for node in wanted]


def _flow(jaxpr: Any, reads: Sequence[Reads], inlined: Collection[str]) -> Flow:
    arguments = [Node(aval, own) for aval, own in zip(jaxpr.in_avals, reads, strict=True)]
    nodes: list[Node] = []
    return Flow(arguments, nodes, _walk(jaxpr, arguments, inlined, nodes))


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
        operation, inputs = _operation(equation), tuple(map(read, equation.invars))
        if operation in inlined:
            results = _walk(equation.params[CALLS[operation]], inputs, inlined, nodes)
            known.update(zip(equation.outvars, results, strict=True))
            continue
        bodies, reads = _looked_into(equation, [x.reads for x in inputs], inlined)
        for place, variable in enumerate(equation.outvars):
            node = Node(variable.aval, reads[place], equation, inputs, place, bodies=bodies)
            known[variable] = node
            nodes.append(node)
    return [read(x) for x in jaxpr.outvars]


def _looked_into(
    equation: Any, given: list[Reads], inlined: Collection[str]
) -> tuple[tuple[Flow, ...], list[Reads]]:
    """An equation's bodies, and what each of its results reads."""
    operation, options = _operation(equation), equation.params
    if operation in CALLS:
        body = _flow(options[CALLS[operation]], given, inlined)
        return (body,), [x.reads for x in body.results]
    if operation == "cond":
        bodies = tuple(_flow(branch, given[1:], inlined) for branch in options["branches"])
        by_result = zip(*(body.results for body in bodies), strict=True)
        return bodies, [given[0].union(*(x.reads for x in same)) for same in by_result]
    if operation in ("scan", "while"):
        return _loop(equation, given, inlined)
    return (), [frozenset().union(*given)] * len(equation.outvars)


def _loop(
    equation: Any, given: list[Reads], inlined: Collection[str]
) -> tuple[tuple[Flow, ...], list[Reads]]:
    """Goes round until what is carried reads nothing new."""
    options, loop = equation.params, Loop.of(equation, given)
    carried = loop.carried
    while True:
        if equation.primitive.name == "scan":
            step = _flow(options["jaxpr"], [*loop.constants, *carried, *loop.scanned], inlined)
            bodies, ending = (step,), frozenset[Any]()
        else:
            test = _flow(options["cond_jaxpr"], [*loop.tested, *carried], inlined)
            step = _flow(options["body_jaxpr"], [*loop.constants, *carried], inlined)
            bodies, ending = (test, step), test.results[0].reads  # type: ignore[assignment]
        after = [x | y.reads | ending for x, y in zip(carried, step.results, strict=False)]
        if after == carried:
            return bodies, after + [x.reads for x in step.results[len(after) :]]
        carried = after


class Loop(NamedTuple):
    """The inputs of a `scan` or a `while` by role. `tested` are the constants of the test."""

    tested: list[Any]
    constants: list[Any]
    carried: list[Any]
    scanned: list[Any]

    @classmethod
    def of(cls, equation: Any, inputs: list[Any]) -> "Loop":
        options = equation.params
        if equation.primitive.name == "scan":
            return cls([], *map(list, options["ft_in"].update(inputs).unpack()))
        first, second = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
        return cls(inputs[:first], inputs[first:second], inputs[second:], [])


def flow_from(function: Callable[..., Tree], argument: Tree, *others: Tree) -> tuple[Flow, Tree]:
    """The graph of `function(argument, *others)` with `argument` labelled, and its shapes."""
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(argument, *others)
    labels = ["argument"] * len(jax.tree.leaves(argument)) + [None] * len(jax.tree.leaves(others))
    return Flow.of(jaxpr, labels), outputs


def outputs_reading(function: Callable[..., Tree], argument: Tree, *others: Tree) -> Tree:
    """For each output of `function(argument, *others)`, whether `argument` flows into it."""
    flow, outputs = flow_from(function, argument, *others)
    return jax.tree.unflatten(jax.tree.structure(outputs), [bool(x.reads) for x in flow.results])


def origin(node: Node, through: frozenset[str] = REARRANGING) -> Node:
    """What a node was before some operations on its first input."""
    while node.operation in through:
        node = node.inputs[0]
    return node
