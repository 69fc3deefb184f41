"""Translates a small jaxpr into NumPy, which compiles nothing and costs little to call.

The jaxpr is written for one draw and one row. Its translation takes arrays with any further leading
axes, called lanes, and broadcasts them. Floats keep the precision that they arrive in.
Integers have the jaxpr's types, so that they overflow as XLA's do.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np
from jax.tree import leaves_with_path
from scipy import special

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.tracing import rounding
from ppl_bandits.model.tracing.flow import Flow, Node

_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ELEMENTWISE = {
    **{name: f"({{}} {sign} {{}})" for name, sign in _OPERATORS.items()},
    **{name: f"np.{name}({{}})" for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh")},
    **{name: f"np.{name}({{}})" for name in ("sin", "cos", "sign", "floor", "ceil", "square")},
    **{name: f"special.{name}({{}})" for name in ("erf", "erfc", "digamma")},
    "neg": "(-{})",
    "not": "(~{})",
    "abs": "abs({})",
    "is_finite": "np.isfinite({})",
    "max": "np.maximum({}, {})",
    "min": "np.minimum({}, {})",
    "rsqrt": "(1 / np.sqrt({}))",
    "one_minus_square": "((1 - {0}) * (1 + {0}))",
    "logistic": "special.expit({})",
    "lgamma": "special.gammaln({})",
    "betaln": "special.betaln({}, {})",
}
# On integers, these differ between NumPy and JAX.
_ON_FLOATS = {"div": "({} / {})", "pow": "np.power({}, {})", "rem": "np.fmod({}, {})"}
_ON_INTEGERS = {"rem": "(np.fmod({0}, {1}) + ({1} == 0) * {0})"}
# XLA computes narrower floats with more digits wherever it sees fit.
_TYPES = {np.dtype(x) for x in ("bool", "float32", "float64", *np.typecodes["AllInteger"])}
# On single numbers, Python's own operations take a tenth of the time of NumPy's functions.
_ON_NUMBERS = {
    "is_finite": "(abs({}) < np.inf)",
    "max": "({0} if {0} > {1} or {0} != {0} else {1})",
    "min": "({0} if {0} < {1} or {0} != {0} else {1})",
}
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "maximum",
    "reduce_and": "logical_and",
    "reduce_or": "logical_or",
}
_IF = "({2} if {0} else {1})"
_WHERE = "np.where({0}, {2}, {1})"
# Most choices guard against what never happens, so the other branch is computed only if it does.
_LAZY_WHERE = "({2} if 0 not in {0}.tobytes() else np.where({0}, {2}, {1}))"
_LONGEST_INLINED = 300
_NAME = re.compile(r"\bv\d+\b")


class _Unsupported(Exception):
    pass


class _Value(NamedTuple):
    """A variable that has lanes, then only those `axes` of `shape` along which it varies.

    So an axis of length 1 and a broadcast cost nothing, and one number is a NumPy scalar.
    """

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]


def _long(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def _with_axes(value: _Value, axes: tuple[int, ...]) -> str:
    """Code for the value with an axis, perhaps of length 1, for each of `axes`."""
    return f"{value.name}[..., {', '.join(':' if a in value.axes else 'None' for a in axes)}]"


def _recast(x: Any, rank: int, shape: tuple[int, ...]) -> Any:
    return x.reshape(x.shape[: x.ndim - rank] + shape)


def _stretch(x: Any, shape: tuple[int, ...]) -> Any:
    return np.broadcast_to(x, x.shape[: x.ndim - len(shape)] + shape)


def _join(parts: list[Any], rank: int, axis: int) -> Any:
    lanes = np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x in parts))
    whole = [np.broadcast_to(x, lanes + x.shape[x.ndim - rank :]) for x in parts]
    return np.concatenate(whole, axis - rank)


def _inner(left: Any, right: Any) -> Any:
    # With one plain vector, or one for each matrix of lanes, BLAS does the work.
    if left.ndim == 1:
        left, right = right, left
    if left.ndim > 2 and left.shape[-2] == 1:
        left, right = right, left
    if left.ndim > 2 and right.ndim > 2 and right.shape[-2] == 1:
        return (left @ right.mT)[..., 0]
    if left.ndim == 2 < right.ndim and right.shape[-2] == 1:
        return right[..., 0, :] @ left.T
    if right.ndim > 1:
        return np.einsum("...i,...i->...", left, right)
    return left.dot(right) if left.ndim < 3 else left @ right


def _take(table: Any, codes: Any) -> Any:
    """Rows of tables (lanes, n, width) at codes (lanes, k), clamped as JAX clamps them."""
    if codes.ndim == 1:
        return table.take(codes, -2, mode="clip")
    if codes.ndim == 2 and table.ndim > 2 and table.shape[-3] == 1:
        # Tables by draw and codes by arm, where a plain lookup is several times as quick.
        return table[..., 0, :, :].take(codes, -2, mode="clip")
    codes = np.clip(codes, 0, table.shape[-2] - 1)[..., None]
    rank = max(table.ndim, codes.ndim)
    table, codes = (x[(None,) * (rank - x.ndim)] for x in (table, codes))
    return np.take_along_axis(table, codes, -2)


def _place(codes: Any, sizes: tuple[int, ...]) -> Any:
    return np.ravel_multi_index([codes[..., i] for i in range(len(sizes))], sizes, "clip")


class _Writer:
    def __init__(self) -> None:
        helpers = _recast, _stretch, _join, _inner, _take, _place
        self.known: dict[str, Any] = {"np": np, "special": special}
        self.known |= {helper.__name__: helper for helper in helpers}
        self.lines: dict[str, str] = {}
        self.with_lanes: set[str] = set()
        self.count = 0

    def variable(self, shape: Sequence[int]) -> _Value:
        self.count += 1
        return _Value(f"v{self.count}", tuple(shape), _long(shape))

    def argument(self, path: Any, like: Any, has_lanes: bool) -> _Value:
        keys, shape = "".join(f"[{self.named(entry.key)}]" for entry in path[1:]), like.shape
        kept = ", ".join("0" if size == 1 else ":" for size in shape)
        value = self.variable(shape)
        code = f"a{path[0].idx}{keys}"
        if like.dtype.kind in "iu":
            code = f"np.{like.dtype.name}({code})"
        self.lines[value.name] = f"{code}[..., {kept}][()]" if 1 in shape else code
        if has_lanes:
            self.with_lanes.add(value.name)
        return value

    def named(self, thing: Any) -> str:
        self.count += 1
        self.known[f"k{self.count}"] = thing
        return f"k{self.count}"

    def constant(self, array: Any, dtype: Any) -> _Value:
        array = np.array(array, dtype)
        if dtype.kind == "f":
            array *= abs(array) >= np.finfo(dtype).tiny
        value = self.variable(array.shape)
        self.known[value.name] = array.squeeze()[()]
        return value

    def assign(self, code: str, shape: Sequence[int], axes: Any = None) -> _Value:
        value = self.variable(shape)
        if all(name in self.known for name in _names(code)):
            self.known[value.name] = eval(code, self.known)
        else:
            self.lines[value.name] = code
        if self.with_lanes.intersection(_names(code)):
            self.with_lanes.add(value.name)
        return value if axes is None else value._replace(axes=axes)

    def is_number(self, value: _Value) -> bool:
        return not value.axes and value.name not in self.with_lanes

    def operand(self, value: _Value, axes: tuple[int, ...]) -> str:
        """Code for the value in an operation on arrays that vary along `axes`."""
        if value.name in self.known and not value.axes:
            # NumPy would make an array of it in every call.
            return self.named(np.asarray(self.known[value.name]))
        if value.axes == axes or self.is_number(value):
            return value.name
        return _with_axes(value, axes)

    def spread(self, value: _Value, axes: tuple[int, ...] | None = None) -> str:
        """Code for the value with `axes` at their full length: by default, all the long ones."""
        axes = _long(value.shape) if axes is None else axes
        if value.axes == axes:
            return value.name
        code, is_broadcast = _with_axes(value, axes), value.axes != _long(value.shape)
        return f"_stretch({code}, {tuple(value.shape[a] for a in axes)})" if is_broadcast else code

    def whole(self, value: _Value) -> str:
        return self.spread(value, tuple(range(len(value.shape))))

    def recast(self, code: str, rank: int, shape: tuple[int, ...]) -> _Value:
        return self.assign(f"_recast({code}, {rank}, {tuple(n for n in shape if n != 1)})", shape)

    def run(self, flow: Flow, arguments: Sequence[_Value], flushed: set[Node]) -> list[_Value]:
        """Write the lines that the results need, and no others."""
        values: dict[Node, _Value] = {}

        def write(node: Node, value: _Value) -> None:
            values[node] = self.flush(value, node.aval.dtype) if node in flushed else value

        def read(node: Node) -> _Value:
            if node not in values:
                values[node] = self.constant(node.constant, node.aval.dtype)
            return values[node]

        for node, value in zip(flow.arguments, arguments, strict=True):
            write(node, value)
        for node in flow.behind(flow.results):
            if len(node.equation.outvars) != 1:
                raise _Unsupported
            write(node, self.apply(node, [read(x) for x in node.inputs]))
        return [read(node) for node in flow.results]

    def flush(self, value: _Value, dtype: Any) -> _Value:
        """The value with 0 in place of subnormal numbers."""
        x, tiny = value.name, self.named(np.finfo(dtype).tiny)
        if self.is_number(value):
            return self.assign(f"({x} if abs({x}) >= {tiny} else 0 * {x})", value.shape, ())
        return self.assign(f"({x} * (abs({x}) >= {tiny}))", value.shape, value.axes)

    def apply(self, node: Node, given: list[_Value]) -> _Value:
        name, options = node.operation, node.options
        shape, dtype = node.aval.shape, node.aval.dtype
        if name == "iota":
            return self.constant(np.indices(shape)[options["dimension"]], dtype)
        if not given or options.get("out_dtype") is not None:
            raise _Unsupported
        x, rank, kind = given[0], len(given[0].shape), node.inputs[0].aval.dtype
        if name in _ON_NUMBERS and all(map(self.is_number, given)):
            return self.elementwise(_ON_NUMBERS[name], given, shape)
        if name in ("pow", "dot_general") and any(y.aval.dtype != dtype for y in node.inputs):
            raise _Unsupported
        by_type = _ON_FLOATS if dtype.kind == "f" else _ON_INTEGERS
        if template := _ELEMENTWISE.get(name) or by_type.get(name):
            return self.elementwise(template, given, shape)
        match name:
            case "copy" | "stop_gradient":
                return x
            case "convert_element_type" if kind == dtype:
                return x
            # From a float to an integer, NumPy wraps where XLA saturates.
            case "convert_element_type" if dtype.kind not in "iu" or kind.kind != "f":
                return self.elementwise(f"np.{dtype.name}({{}})", given, shape)
            case "integer_pow":
                return self.elementwise(f"({{}} ** {options['y']})", given, shape)
            case "select_n" if len(given) == 3 and kind.kind == "b":
                return self.choice(given, shape)
            case "broadcast_in_dim":
                return self.moved(x, options["broadcast_dimensions"], shape)
            case "transpose":
                return self.moved(x, np.argsort(options["permutation"]), shape)
            case "reshape" | "squeeze" if options.get("dimensions") is None or name == "squeeze":
                before, after = _long(x.shape), _long(shape)
                if [x.shape[a] for a in before] != [shape[a] for a in after]:
                    return self.recast(self.spread(x), len(before), shape)
                return _Value(x.name, shape, tuple(after[before.index(a)] for a in x.axes))
            case "slice":
                steps = options["strides"] or (1,) * rank
                ends = zip(options["start_indices"], options["limit_indices"], steps, strict=True)
                cuts = [f"{a}" if n == 1 else f"{a}:{b}:{c}" for n, (a, b, c) in zip(shape, ends)]  # noqa: B905
                return self.assign(f"{self.whole(x)}[..., {', '.join(cuts)}][()]", shape)
            case "concatenate":
                return self.joined(given, options["dimension"], shape)
            case "stack":
                axes = tuple(a for a in range(rank + 1) if a != options["axis"])
                each = tuple(n if a in axes else 1 for a, n in enumerate(shape))
                return self.joined(
                    [self.moved(y, axes, each) for y in given], options["axis"], shape
                )
            case "cumsum" if dtype.kind == "f" and not options["reverse"]:
                return self.recast(
                    f"np.cumsum({self.whole(x)}, {options['axis'] - rank})", rank, shape
                )
            case "dot_general":
                return self.product(x, given[1], options["dimension_numbers"], shape)
            case "gather":
                return self.gather(*given, options=options, shape=shape)
        if name not in _REDUCTIONS:
            raise _Unsupported
        axes = _long(x.shape)
        over = tuple(i - len(axes) for i, axis in enumerate(axes) if axis in options["axes"])
        if not over and not axes:
            return x._replace(shape=shape)
        # NumPy would sum integers in a wider type.
        rest = f"{over}, np.{dtype.name}" if dtype.kind in "iu" else over
        return self.assign(f"np.{_REDUCTIONS[name]}.reduce({self.spread(x)}, {rest})", shape)

    def joined(self, parts: list[_Value], axis: int, shape: Any) -> _Value:
        code = f"_join([{', '.join(map(self.whole, parts))}], {len(shape)}, {axis})"
        return self.recast(code, len(shape), shape)

    def moved(self, value: _Value, places: Any, shape: Any) -> _Value:
        """The value with each of its axes at its entry of `places`."""
        axes = tuple(int(places[axis]) for axis in value.axes)
        if axes == (in_order := tuple(sorted(axes))):
            return _Value(value.name, shape, axes)
        ends = [in_order.index(axis) - len(axes) for axis in axes]
        return self.assign(f"np.moveaxis({value.name}, {sorted(ends)}, {ends})", shape, in_order)

    def elementwise(self, template: str, given: list[_Value], shape: Any) -> _Value:
        axes = tuple(sorted({axis for value in given for axis in value.axes}))
        if all(map(self.is_number, given)):
            return self.assign(template.format(*(value.name for value in given)), shape, axes)
        return self.assign(template.format(*(self.operand(v, axes) for v in given)), shape, axes)

    def choice(self, given: list[_Value], shape: Any) -> _Value:
        if any(value.axes for value in given):
            return self.elementwise(_WHERE, given, shape)
        return self.elementwise(_IF if self.is_number(given[0]) else _LAZY_WHERE, given, shape)

    def product(self, left: _Value, right: _Value, axes: Any, shape: Any) -> _Value:
        summed, paired = axes
        first = list(ascii_letters[: len(left.shape)])
        second = list(ascii_letters[len(first) : len(first) + len(right.shape)])
        for own, other in zip((*summed[0], *paired[0]), (*summed[1], *paired[1]), strict=True):
            second[other] = first[own]
        kept = [first[axis] for axis in paired[0]]
        kept += [x for x in first + second if (x in first) != (x in second)]
        a, b, result = (
            "".join(letters[axis] for axis in _long(sizes))
            for letters, sizes in ((first, left.shape), (second, right.shape), (kept, shape))
        )
        operands = f"{self.spread(left)}, {self.spread(right)}"
        if a == b and len(a) == 1 and not result:
            return self.assign(f"_inner({operands})", shape)
        if not a and b == result:
            return self.assign(
                f"({self.spread(left)}[..., {'None, ' * len(b)}] * {self.spread(right)})", shape
            )
        return self.assign(f"np.einsum('...{a},...{b}->...{result}', {operands})", shape)

    def gather(self, table: _Value, codes: _Value, *, options: Any, shape: Any) -> _Value:
        """Only `table[codes]`, or `table[codes, others]` and so on for further leading axes.

        With one code, axes of length 1 may come first, as the axis of one row does.
        """
        depth, count = codes.shape[-1], math.prod(codes.shape[:-1])
        numbers, whole = options["dimension_numbers"], table.shape
        first = int(numbers.start_index_map[0]) if count == 1 and depth else 0
        sizes, rest = whole[first : first + depth], whole[first + depth :]
        indexed = tuple(range(first, first + depth))
        trailing = tuple(range(len(shape) - len(rest), len(shape)))
        is_plain = not first and tuple(numbers) == (trailing, indexed, indexed, (), ())
        is_single = count == math.prod(whole[:first]) == 1 and numbers.start_index_map == indexed
        clamps = options["mode"].name in ("CLIP", "PROMISE_IN_BOUNDS")
        takes_rows = tuple(options["slice_sizes"]) == (1,) * (first + depth) + rest
        if not ((is_plain or is_single) and clamps and takes_rows):
            raise _Unsupported

        def flat(value: _Value, *lengths: int) -> str:
            return f"_recast({self.spread(value)}, {len(_long(value.shape))}, {lengths})"

        places = (
            flat(codes, count) if depth == 1 else f"_place({flat(codes, count, depth)}, {sizes})"
        )
        rows = flat(table, math.prod(sizes), math.prod(rest))
        return self.recast(f"_take({rows}, {places})", 2, shape)


def _names(code: str) -> list[str]:
    return _NAME.findall(code)


def translate(
    jaxpr: Any, shapes: tuple[Tree, ...], varying: Collection[int], draw: int | None
) -> Callable[..., tuple[Any, ...]] | None:
    """A function that returns the jaxpr's flat results, or None if it could not agree with XLA.

    It takes arguments like `shapes`, which are arrays or nested dicts of them. Only those at the
    positions `varying` may have lanes, and a result has only the lanes of those that it depends on.
    The one at the position `draw` is taken to come from a continuous distribution. With None for
    that, the translation may take the other side of a jump than XLA would.
    No text of the user's enters the code, which is made of this module's templates and of numbers.
    """
    writer, paths = _Writer(), [path for path, _ in leaves_with_path(shapes)]
    flow = Flow.of(jaxpr, [path[0].idx for path in paths])
    nodes = [*flow.results, *(x for node in flow.behind(flow.results) for x in node.inputs)]
    if not all(x.aval.dtype in _TYPES for x in nodes):
        return None
    draws = [x for x in flow.arguments if draw in x.reads]
    flushed = set() if draw is None else rounding.flushed(flow, draws)
    if flushed is None:
        return None
    arguments = [
        writer.argument(path, x.aval, path[0].idx in varying)
        for path, x in zip(paths, flow.arguments, strict=True)
    ]
    try:
        with np.errstate(all="ignore"):
            values = writer.run(flow, arguments, flushed)
    except _Unsupported:
        return None
    results = "".join(f"{writer.whole(value)}, " for value in values)

    uses, needed = Counter(_names(results)), {}
    for name, code in reversed(writer.lines.items()):
        if name in uses:
            uses.update(_names(code))
            needed[name] = code

    body: list[str] = []
    inlined: dict[str, str] = {}
    for name, code in [*reversed(needed.items()), ("results", f"({results})")]:
        code = _NAME.sub(lambda match: inlined.get(match[0], match[0]), code)
        if uses[name] == 1 and len(code) < _LONGEST_INLINED:
            inlined[name] = code
        else:
            body.append(f"{name} = {code}")
    heading = f"def translated({', '.join(f'a{i}' for i in range(len(shapes)))}):"
    exec("\n    ".join([heading, *body, "return results"]), writer.known)
    return writer.known["translated"]
