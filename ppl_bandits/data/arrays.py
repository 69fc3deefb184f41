"""From what users pass as data to checked arrays with a leading axis of rows."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._precision import ask_for_float64
from ppl_bandits.errors import InputError
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.model.contract import BanditModel
from ppl_bandits.model.evaluator import Evaluator

# Weights are float64, which counts exactly up to this.
_MOST_OBSERVATIONS = 2**53


def as_arrays(name: str, value: Any) -> Tree:
    """A numeric array, or a dict of them."""
    if isinstance(value, Mapping):
        if not value:
            raise InputError(f"{name} has no columns.")
        return {key: as_arrays(f"{name}[{key!r}]", entry) for key, entry in value.items()}
    try:
        array = np.asarray(value)
        if np.ma.is_masked(value) and array.dtype.kind in "biuf":
            array = np.where(np.ma.getmask(value), np.nan, array)
        if array.dtype == object and hasattr(value, "isna"):
            array = np.where(value.isna(), np.nan, array)
        if array.dtype == object and not any(isinstance(x, str) for x in array.flat):
            array = array.astype(float)
    except OverflowError:
        raise InputError(f"{name} has a number that is too large for any float.") from None
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must be numbers, in rows of equal length: {value!r:.200}"
        ) from None
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be numeric, not {value!r:.200}. Name any columns of text in categories=."
        )
    return array


def gather(model: BanditModel, **given: Any) -> dict[str, Tree]:
    """The contexts, or other data, that the model takes."""
    for name, value in given.items():
        if value is not None and name not in model.data_arguments:
            raise InputError(f"The model has no argument named {name!r}, so it cannot use one.")
        required = name == "reward" or name not in model.optional
        if value is None and name in model.data_arguments and required:
            raise InputError(f"The model takes {name!r}, but none was given.")
    return {name: as_arrays(name, value) for name, value in given.items() if value is not None}


def read_example(model: BanditModel, example: Mapping[str, Any]) -> dict[str, Tree]:
    if unknown := set(example) - {"reward", *CONTEXTS}:
        raise InputError(
            f"example has the keys {sorted(unknown)}, but takes only reward, context and "
            "arm_context, as in example={'reward': {'bought': 1, 'amount': 9.5}}."
        )
    # Copied, since the caller may go on to change the arrays.
    return jax.tree.map(np.copy, one_row(gather(model, **example)))


def in_precision(tree: Tree, precision: Any) -> Tree:
    return jax.tree.map(lambda x: x.astype(precision) if x.dtype.kind == "f" else x, tree)


def as_constants(params: dict[str, np.ndarray], precision: Any) -> dict[str, np.ndarray]:
    """A model's constants in the types that it computes in. Integers are JAX's own."""
    found = {}
    for name, x in params.items():
        is_real = x.dtype.kind == "f"
        dtype = precision if is_real else jax.dtypes.canonicalize_dtype(x.dtype)
        found[name] = kept = _narrowed(x, np.dtype(dtype))
        if (lost := np.isinf(kept) if is_real else kept != x).any():
            ask_for_float64()
            raise InputError(
                f"arm_params[{name!r}] holds {x[lost][0]}, which is too large for {kept.dtype}."
            )
    return found


@np.errstate(all="ignore")
def _narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In another type. What is too large becomes infinite, and what is too small becomes 0."""
    converted = array.astype(dtype, copy=False)
    if not dtype.kind == array.dtype.kind == "f":
        return converted
    # XLA takes a subnormal number for 0, and NumPy does not.
    least = np.finfo(dtype).tiny
    if (is_tiny := (converted < least) & (converted > -least) & (array != 0)).any():
        ask_for_float64()
        return np.where(is_tiny, 0, converted)
    return converted


def with_digits(rounded: Tree, given: Tree) -> Tree:
    """Rows from `conform`, with any digits of the `given` ones that it has rounded off."""
    if type(rounded) is dict:
        return {name: with_digits(x, given[name]) for name, x in rounded.items()}
    if rounded.dtype != np.float32 or np.can_cast(given.dtype, np.float32):
        return rounded
    if (is_missing := np.isnan(given)).any():
        given = np.where(is_missing, rounded, given)
    return given.astype(float, copy=False)


def one_row(data: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[None], data)


def first_rows(given: dict[str, Tree], candidates: int) -> dict[str, Tree]:
    """One request's data as a single row, with the first candidate's `arm_context`."""
    check_length("arm_context", given.get("arm_context"), candidates, "candidate")
    picks = {"reward": None, "context": None, "arm_context": slice(1)}
    return {name: jax.tree.map(itemgetter(picks[name]), value) for name, value in given.items()}


def check_length(name: str, value: Tree, length: int, per: str) -> None:
    for path, column in jax.tree.leaves_with_path(value):
        if column.shape[:1] != (length,):
            raise InputError(
                f"{name}{jax.tree_util.keystr(path)} needs one entry for each {per} ({length}), "
                f"but has shape {column.shape}."
            )


def check_contexts(given: Tree, evaluator: Evaluator) -> dict[str, Tree]:
    """The rows of `context` and `arm_context`, in the types that are stored."""
    stored = evaluator.row
    for name in CONTEXTS:
        if (name in given) != (name in stored):
            then = "with" if name in stored else "without"
            raise InputError(f"This agent began {then} {name!r}, and must go on {then} it.")
    return {k: conform(k, given[k], stored[k], evaluator.keeps_nan) for k in CONTEXTS if k in given}


def conform(
    name: str,
    rows: Tree,
    stored: Tree,
    keeps_nan: Callable[[str], bool] = lambda column: False,
    missing_ok: bool = False,
) -> Tree:
    """`rows` in the types that are stored, or an error if they do not fit those.

    A NaN stays in a column that `keeps_nan`. In another it becomes 1, if that is `missing_ok`.
    """
    if isinstance(stored, dict) or isinstance(rows, dict):
        if not (isinstance(stored, dict) and isinstance(rows, dict) and set(rows) == set(stored)):
            raise InputError(f"{name} must be {_form(stored)}, as it was first, not {_form(rows)}.")
        options = keeps_nan, missing_ok
        return {k: conform(f"{name}[{k!r}]", rows[k], stored[k], *options) for k in stored}
    if rows.shape[1:] != stored.shape:
        raise InputError(
            f"Each {name} must have shape {stored.shape}, as it had first, not {rows.shape[1:]}."
        )
    present, bad = rows, ~np.isfinite(rows)
    if bad.any():
        if stored.dtype.kind == "f" and keeps_nan(name):
            bad = np.isinf(rows)
        elif missing_ok:
            present, bad = np.where(np.isnan(rows), 1, rows), np.isinf(rows)
        _refuse(name, rows, bad, "is not finite.")
    converted = _narrowed(present, stored.dtype)
    if converted.dtype.kind == "f":
        if (is_huge := np.isinf(converted)).any():
            ask_for_float64()
            _refuse(name, rows, is_huge, f"is too large for {converted.dtype}.")
    else:
        kind = "true or false" if converted.dtype.kind == "b" else "a whole number"
        _refuse(name, rows, converted != present, f"is not {kind}, which the model needs.")
    return converted


class RowError(InputError):
    """Bad data in one row, kept apart so that a file's reader can say where the row stands."""

    def __init__(self, reason: str, row: int = 0, rows: int = 1) -> None:
        super().__init__(f"Row {row}: {reason}" if rows > 1 else reason)
        self.reason, self.row = reason, row


def refuse_stray(found: tuple[int, str] | None, rows: int) -> None:
    """`found` is what an `Evaluator` says of indices that are out of range."""
    if found:
        raise RowError(found[1], found[0], rows)


def show(data: Tree, row: int) -> str:
    return f"{jax.tree.map(lambda column: column[row].tolist(), data)!r:.200}"


def _refuse(name: str, rows: np.ndarray, bad: np.ndarray, reason: str) -> None:
    if bad.any():
        row, *within = np.argwhere(bad)[0].tolist()
        entry = f"{name}{within or ''} = {rows[row, *within]}"
        raise RowError(f"{entry} {reason}", row, len(rows))


def _form(value: Tree) -> str:
    return f"a dict with the keys {sorted(value)}" if isinstance(value, dict) else "an array"


def as_counts(counts: Any, length: int, name: str = "count") -> np.ndarray:
    if counts is None:
        return np.ones(length, np.int64)
    array = as_arrays("counts", counts)
    check_length("counts", array, length, "row")
    array = conform(name, array, jax.ShapeDtypeStruct((), np.int64))
    if array.sum(dtype=float) > _MOST_OBSERVATIONS:
        raise InputError(f"An agent holds at most {_MOST_OBSERVATIONS:,} observations.")
    _refuse(name, array, array < 0, "is negative.")
    return array


def as_positions(positions: Tree, stored: Tree) -> np.ndarray:
    array = conform("position", positions, stored)
    _refuse("position", array, array < 0, "is negative. Positions count from 0.")
    return array


def as_weights(weights: Any, length: int) -> np.ndarray:
    array = as_arrays("weights", weights)
    check_length("weights", array, length, "row")
    array = conform("weight", array, jax.ShapeDtypeStruct((), np.float64))
    _refuse("weight", array, array <= 0, "is not above 0.")
    return array


def as_weight(weight: Any) -> float:
    if type(weight) is float and 0 < weight < np.inf:
        return weight
    return as_weights([weight], 1).item()
