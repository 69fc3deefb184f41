"""Decides from a jaxpr whether NumPy and XLA could take different sides of a jump.

They round apart: XLA turns `x / 100` into `x * 0.01`, fuses products into sums, and has its own
`exp`. A continuous function passes that on as rounding, but a comparison or a floor can make any
difference of it. Data do land on thresholds, so a jump may read them only while they are exact.
A number that varies with the draw has no chance of lying on a threshold, and may be rounded.

Data can switch a draw off, as a feature of 0 does to its weight, and a draw can cancel itself, as
in `w * a - w * b`. So each array is given the set of all the kinds of number that it may hold.
"""

from collections import defaultdict
from collections.abc import Collection
from enum import Enum, auto
from functools import cache, reduce
from itertools import combinations, product
from operator import or_
from typing import NamedTuple

import numpy as np

from ppl_bandits.model.tracing.flow import REARRANGING, Flow, Node, origin


class Kind(Enum):
    DRAWN = auto()
    ZERO = auto()
    EXACT = auto()
    # One sum or product of exact numbers, which all round alike until it is fused with another.
    ONCE = auto()
    ROUNDED = auto()


type Kinds = frozenset[Kind]


class _Array(NamedTuple):
    """`draws` has a bit for each entry of the draw that it reads.

    It `is_separate` if each of its own entries reads one that the others do not.
    """

    kinds: Kinds
    draws: int = 0
    is_separate: bool = False


_DATA = frozenset({Kind.ZERO, Kind.EXACT})
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_STEPS = {"sign", "floor", "ceil", "rem"}
_SUMS = {"add", "add_any", "sub"}
_MOVING = REARRANGING | {"slice", "transpose", "gather", "concatenate", "stack"}
_TOTALS = {"reduce_sum", "cumsum", "dot_general"}
_PICKING = _MOVING | {"select_n", "max", "min", "reduce_max", "neg", "abs"}
_ZERO_AT_ZERO = {"sqrt", "square", "sin", "tanh", "erf", "expm1", "log1p", "convert_element_type"}
# These become infinite or NaN at 0, each with the input that does it.
_POLES = {"sqrt": 0, "rsqrt": 0, "log": 0, "pow": 0, "div": 1}


def flushed(flow: Flow, draws: Collection[Node]) -> set[Node] | None:
    """The nodes whose subnormal numbers NumPy must take for 0, as XLA does, to agree at all jumps.

    It is None if they could still disagree. All the flow's arguments have labels, and `draws` are
    those that are continuous draws.
    """
    arrays = {x: _Array(_DATA) for x in flow.arguments}
    arrays |= {x: _Array(frozenset({Kind.DRAWN}), _bits(range(x.aval.size)), True) for x in draws}
    # A result that only says whether a number is finite does not depend on its size.
    nodes = flow.behind(x for x in flow.results if x.operation != "is_finite")
    jumps, cancelled = _jumps(nodes, flow.results), set[Node]()
    for node in nodes:
        given = [arrays.get(x) or _of_constant(x) for x in node.inputs]
        if (node in jumps and _may_part(given)) or _pole(node) in cancelled:
            return None
        arrays[node] = _result(node, given, draws)
        if _may_cancel(node, given, cancelled):
            cancelled.add(node)
    operands = [x for jump in jumps for x in jump.inputs]
    read = {x for node in flow.behind(operands) for x in node.inputs}.union(operands)
    data = read.intersection(flow.arguments).difference(draws)
    return {x for x in data.union(map(origin, operands)) if _is_real_variable(x)}


def _is_real(node: Node) -> bool:
    return bool(node.aval.dtype.kind == "f")


def _is_real_variable(node: Node) -> bool:
    return _is_real(node) and node.constant is None


def _of_constant(node: Node) -> _Array:
    is_zero = np.asarray(node.constant) == 0
    if is_zero.all():
        return _Array(frozenset({Kind.ZERO}))
    return _Array(_DATA if is_zero.any() else frozenset({Kind.EXACT}))


def _jumps(nodes: list[Node], results: list[Node]) -> set[Node]:
    """Those that reach a result, other than where their own input is not finite."""
    reaching: defaultdict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        given = [reaching[x] for x in node.inputs]
        if node.operation == "select_n" and origin(node.inputs[0]).operation == "is_finite":
            tested = origin(node.inputs[0]).inputs[0]
            given[1] = {jump for jump in given[1] if tested not in jump.inputs}
        reaching[node] = set().union(*given, [node] if _is_jump(node) else [])
    return set().union(*(reaching[x] for x in results))


def _is_jump(node: Node) -> bool:
    if not any(_is_real(x) and _is_real_variable(origin(x)) for x in node.inputs):
        return False
    if node.operation in _COMPARISONS:
        constants = [origin(x).constant for x in node.inputs]
        has_infinity = any(x is not None and np.isinf(x).all() for x in constants)
        # Tests for NaN and for infinity are blind to rounding.
        return node.inputs[0] is not node.inputs[1] and not has_infinity
    is_cast = node.operation == "convert_element_type" and not _is_real(node)
    return is_cast or node.operation in _STEPS


def _may_part(given: list[_Array]) -> bool:
    pairs = product(*(x.kinds for x in given))
    return _share_a_draw(given) or any(Kind.ROUNDED in x and Kind.DRAWN not in x for x in pairs)


def _share_a_draw(given: list[_Array]) -> bool:
    return any(a.draws & b.draws for a, b in combinations(given, 2))


def _bits(span: range) -> int:
    return (1 << span.stop) - (1 << span.start)


def _span(node: Node, draws: Collection[Node]) -> range | None:
    """The entries of the draw among which a plain slice of it lies."""
    if node in draws:
        return range(node.aval.size)
    if node.operation != "slice" or node.aval.ndim > 1 or node.options["strides"]:
        return None
    whole, options = _span(node.inputs[0], draws), node.options
    return whole and whole[options["start_indices"][0] : options["limit_indices"][0]]


def _result(node: Node, given: list[_Array], draws: Collection[Node]) -> _Array:
    name, kinds = node.operation, _kinds(node, [x.kinds for x in given])
    if Kind.DRAWN not in kinds:
        return _Array(kinds)
    if span := _span(node, draws):
        return _Array(kinds, _bits(span), True)
    may_cancel = _share_a_draw(given)
    sizes = [x.aval.size for x, own in zip(node.inputs, given, strict=True) if own.is_separate]
    is_separate = not may_cancel and max(sizes, default=0) >= node.aval.size
    if name in _TOTALS and not sizes:
        may_cancel = True
    if may_cancel and name not in _PICKING:
        kinds |= {Kind.ROUNDED}
    # A gather may repeat an entry, and a matrix of data may repeat a row.
    is_separate &= name not in (
        "gather",
        "dot_general",
        "cumsum",
        "concatenate",
        "stack",
        "select_n",
    )
    return _Array(kinds, reduce(or_, (x.draws for x in given)), is_separate)


def _kinds(node: Node, given: list[Kinds]) -> Kinds:
    name = node.operation
    if name == "rem":
        return _DATA | (given[0] | given[1]) & {Kind.DRAWN}
    if not _is_real(node) or name in _STEPS:
        return _DATA
    if name == "convert_element_type" and not _is_real(node.inputs[0]):
        return given[0]
    is_narrowed = name == "convert_element_type" and node.aval.dtype < node.inputs[0].aval.dtype
    if name in _PICKING and not is_narrowed:
        picked = (x for x, source in zip(given, node.inputs, strict=True) if _is_real(source))
        return frozenset().union(*picked)
    if name in _SUMS:
        return _sums(*given)
    if name == "mul":
        return _products(*given)
    if name == "div":
        return _smooth(_products(*given), keeps_zero=True)
    if name in _TOTALS:
        terms = _products(*given) if name == "dot_general" else given[0]
        return terms | _sums(terms, _sums(terms, terms))
    if name == "pow":
        return _smooth(_products(_smooth(given[0], keeps_zero=False), given[1]), keeps_zero=False)
    is_power = name == "integer_pow" and node.options["y"] > 0
    return _smooth(frozenset().union(*given), keeps_zero=is_power or name in _ZERO_AT_ZERO)


def _smooth(kinds: Kinds, keeps_zero: bool) -> Kinds:
    kept = {Kind.DRAWN, Kind.ZERO} if keeps_zero else {Kind.DRAWN}
    return frozenset(x if x in kept else Kind.ROUNDED for x in kinds)


@cache
def _sums(left: Kinds, right: Kinds) -> Kinds:
    def of(a: Kind, b: Kind) -> set[Kind]:
        if Kind.DRAWN in (a, b):
            return {Kind.DRAWN}
        if Kind.ZERO in (a, b):
            return {b if a is Kind.ZERO else a}
        return {Kind.ONCE, Kind.ZERO} if a is b is Kind.EXACT else {Kind.ROUNDED}

    return frozenset().union(*(of(a, b) for a, b in product(left, right)))


@cache
def _products(left: Kinds, right: Kinds) -> Kinds:
    def of(a: Kind, b: Kind) -> set[Kind]:
        if Kind.ZERO in (a, b):
            return {Kind.ZERO}
        if Kind.DRAWN in (a, b):
            # What is rounded may be 0 for one of them, and have either sign for the other.
            return {a, b} & {Kind.DRAWN, Kind.ROUNDED}
        return {Kind.ONCE} if a is b is Kind.EXACT else {Kind.ROUNDED}

    return frozenset().union(*(of(a, b) for a, b in product(left, right)))


def _pole(node: Node) -> Node | None:
    if node.operation == "integer_pow" and node.options["y"] < 0:
        return node.inputs[0]
    return node.inputs[_POLES[node.operation]] if node.operation in _POLES else None


def _may_cancel(node: Node, given: list[_Array], cancelled: set[Node]) -> bool:
    """Whether it comes of data alone, and through a sum that may leave nothing but rounding."""
    if not node.reads or not _is_real(node) or any(x.draws for x in given):
        return False
    if node.operation != "exp" and cancelled.intersection(node.inputs):
        return True
    is_sum = node.operation in _SUMS | _TOTALS
    is_inexact = node.operation not in _SUMS or any(x.kinds - _DATA for x in given)
    return is_sum and is_inexact and not _is_never_negative(node)


def _is_never_negative(node: Node) -> bool:
    name, inputs = node.operation, node.inputs
    if node.constant is not None:
        return bool(np.all(np.asarray(node.constant) >= 0))
    if name in ("mul", "dot_general") and inputs[0] is inputs[1]:
        return True
    if name in _MOVING or name in ("add", "mul", "div", "reduce_sum"):
        return all(map(_is_never_negative, inputs))
    is_even = name == "integer_pow" and node.options["y"] % 2 == 0
    return is_even or name in ("square", "abs", "exp", "sqrt", "logistic")
