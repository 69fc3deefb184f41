"""Checks new rows against the model."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import rounding
from ppl_bandits.data import arrays
from ppl_bandits.model import overflow, support
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.model.evaluator import Evaluator


def is_plainly_valid(evaluator: Evaluator, arm: int, row: Tree) -> bool:
    """Completes a row with its arm and position. If it fails, `checked_rows` is to judge."""
    if (stored := evaluator.row.get("position")) is not None and (
        row.setdefault("position", stored.dtype.type(0)) < 0
    ):
        return False
    if "arm" in evaluator.row:
        row["arm"] = evaluator.index_of(arm)
    return evaluator.passes(arm, row)


def checked_rows(evaluator: Evaluator, arms: np.ndarray, given: dict[str, Tree]) -> Tree:
    """The rows with all their digits, or a `ValueError` that names the first bad one."""
    stored = evaluator.row
    rows: Tree = arrays.check_contexts(given, evaluator)
    rows["reward"] = arrays.conform(
        "reward", given["reward"], stored["reward"], evaluator.keeps_nan, True
    )
    whole = arrays.with_digits(rows, given)
    if "arm" in stored:
        rows["arm"] = whole["arm"] = evaluator.index_of(arms)
    if "position" in stored:
        positions = given.get("position", np.zeros(len(arms), int))
        rows["position"] = whole["position"] = arrays.as_positions(positions, stored["position"])

    def refuse(bad: np.ndarray, reason: Callable[[int], str]) -> None:
        if bad.any():
            row = int(bad.argmax())
            shown = arrays.show(given["reward"], row)
            raise arrays.RowError(f"The reward {shown} {reason(row)}.", row, len(arms))

    arrays.refuse_stray(evaluator.stray_row(arms, rows), len(arms))
    missing = each(np.isnan, given["reward"])
    has_gaps = any(column.any() for column in jax.tree.leaves(missing))
    if not has_gaps and evaluator.all_pass(arms, rows):
        return whole
    faults, log_likelihoods = evaluator.faults(arms, rows)
    if has_gaps:
        # Unless the model looks for NaN, a missing outcome is stored as 1. That is sound only if
        # other fillers change nothing.
        for filler in (0, 1000):
            filled = jax.tree.map(partial(_fill, filler), missing, rows["reward"])
            other = evaluator.faults(arms, rows | {"reward": filled})[1]
            same = (other == log_likelihoods) | (np.isnan(other) & np.isnan(log_likelihoods))
            refuse(~same, lambda _: "is missing (NaN) where the model does not mask it")
    density = evaluator.model.density
    faults = with_overflows(evaluator, rows, faults, log_likelihoods)
    if (bad := faults != support.VALID).any():
        rounding.check_refused(evaluator, arms[bad], each(itemgetter(bad), whole))
    first = int(bad.argmax())
    if faults[first] == support.not_finite(density) and (
        cause := _large_features(evaluator, arms[first], each(itemgetter(first), rows))
    ):
        raise arrays.RowError(f"The log likelihood is not finite. {cause}", first, len(arms))
    refuse(bad, lambda row: support.describe_fault(density, int(faults[row])))
    return whole


@np.errstate(all="ignore")
def still_valid(evaluator: Evaluator, arms: np.ndarray, rows: Tree) -> Tree:
    """Rows that were checked in float32, for an evaluator in float64.

    One that passed only because it was rounded, such as a count of 0.1 * 30, stays rounded.
    """
    rows = evaluator.rounded(rows)
    if not (bad := evaluator.faults(arms.clip(0), rows)[0] != support.VALID).any():
        return rows
    rows = each(np.copy, rows)
    for column in jax.tree.leaves(rows):
        if column.dtype.kind == "f":
            column[bad] = column[bad].astype(np.float32)
    return rows


def _large_features(evaluator: Evaluator, arm: int, row: Tree) -> str:
    def is_finite(request: Tree) -> bool:
        faults, log_likelihoods = evaluator.faults(np.array([arm]), arrays.one_row(row | request))
        return bool(faults[0] == support.VALID and np.isfinite(log_likelihoods[0]))

    return overflow.too_large({k: x for k, x in row.items() if k in CONTEXTS}, is_finite)


@np.errstate(all="ignore")
def with_overflows(
    evaluator: Evaluator, rows: Tree, faults: np.ndarray, log_likelihoods: np.ndarray
) -> np.ndarray:
    """A huge feature passes where its weight is exactly 0, and would ruin every later sum."""
    if np.isfinite(log_likelihoods).all():
        return faults
    squares = [np.square(x).reshape(len(x), -1) for x in jax.tree.leaves(rows)]
    is_huge = np.any([np.isinf(x).any(axis=1) for x in squares], axis=0)
    overflows = is_huge & ~np.isfinite(log_likelihoods) & (faults == support.VALID)
    return np.where(overflows, support.not_finite(evaluator.model.density), faults)


def _fill(filler: int, gaps: np.ndarray, column: np.ndarray) -> np.ndarray:
    return np.where(gaps & (column == column), filler, column).astype(column.dtype)
