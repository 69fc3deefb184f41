"""Checks new rows against the model, and adds them to a bandit."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from ppl_bandits._numerics import Tree
from ppl_bandits.agent import inputs, limits, programs
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.live import Packed
from ppl_bandits.model import support
from ppl_bandits.model.rows import capacity_for

_BLOCK = 2048


def one(now: Experiment, arm: int, row: Tree) -> Experiment | None:
    """Learn a row that is in the stored types. None if the model refuses it."""
    limits.check_observations(now.total + 1)
    bandit, acting = with_room(now.packed, now.size + 1), now.acting.copy()
    if "arm" in (stored := bandit.core.density.row):
        row = row | {"arm": np.asarray(arm, stored["arm"].dtype)}
    if (after := bandit.taken(acting, arm, row, now.setup.arms.is_present)) is None:
        return None
    return now._replace(held=after, acting=acting, size=now.size + 1, total=now.total + 1)


def many(
    now: Experiment, arms: np.ndarray, given: dict[str, Tree], counts: np.ndarray
) -> Experiment:
    total = now.total + int(counts.sum(dtype=np.int64))
    limits.check_observations(total)
    bandit, acting = now.packed, now.acting.copy()
    rows = checked_rows(bandit, arms, given)
    if not counts.all():
        arms, rows, counts = jax.tree.map(itemgetter(counts > 0), (arms, rows, counts))
    size = now.size + len(arms)
    bandit = recorded(with_room(bandit, size), arms, rows, counts).learnt(acting.take())
    return now._replace(held=bandit, acting=acting, size=size, total=total)


def _blocks(columns: Tree, size: int) -> Iterator[tuple[Tree, int]]:
    """Pieces of one fixed length, so that they compile once, and how much of each is real."""
    if size == 1:
        yield columns, 1
        return
    for start in range(0, size, _BLOCK):
        chosen = np.minimum(np.arange(start, start + _BLOCK), size - 1)
        yield jax.tree.map(lambda x, i=chosen: x[i], columns), min(_BLOCK, size - start)


def whole_row(now: Experiment, given: dict[str, Tree]) -> Tree | None:
    """A single row as it is stored, or None if an outcome is missing."""
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(given["reward"])):
        return None
    return jax.tree.map(lambda x: x[0, ...], _stored_rows(now.stored, given))


def _stored_rows(stored: Tree, given: dict[str, Tree]) -> Tree:
    rows: Tree = inputs.check_contexts(given, stored)
    rows["reward"] = inputs.conform("reward", given["reward"], stored["reward"], missing_ok=True)
    return rows


def checked_rows(bandit: Packed, arms: np.ndarray, given: dict[str, Tree]) -> Tree:
    """The rows as they are stored, or a `ValueError` that names the first bad one."""
    stored = bandit.core.density.row
    rows = _stored_rows(stored, given)
    if "arm" in stored:
        rows["arm"] = arms.astype(stored["arm"].dtype)

    def check(rows: Tree) -> np.ndarray:
        results = [
            np.asarray(programs.check(bandit.core, bandit.targets, *block))[:, :real]
            for block, real in _blocks((arms, rows), len(arms))
        ]
        return np.concatenate(results, axis=1)

    def refuse(bad: np.ndarray, reason: Callable[[int], str]) -> None:
        if bad.any():
            row = int(bad.argmax())
            shown = inputs.show(given["reward"], row)
            raise inputs.RowError(f"The reward {shown} {reason(row)}.", row, len(arms))

    faults, log_likelihoods = check(rows)
    missing = jax.tree.map(np.isnan, given["reward"])
    if any(column.any() for column in jax.tree.leaves(missing)):
        # A missing outcome is stored as 1, which is sound only if other fillers change nothing.
        for filler in (0, 1000):
            filled = jax.tree.map(partial(_fill, filler), missing, rows["reward"])
            other = check(rows | {"reward": filled})[1]
            same = (other == log_likelihoods) | (np.isnan(other) & np.isnan(log_likelihoods))
            refuse(~same, lambda _: "is missing (NaN) where the model does not mask it")
    refuse(
        faults != support.VALID,
        lambda row: support.describe_fault(bandit.targets, int(faults[row])),
    )
    return rows


def _fill(filler: int, gaps: np.ndarray, column: np.ndarray) -> np.ndarray:
    return np.where(gaps, filler, column).astype(column.dtype)


def with_room(packed: Packed, size: int) -> Packed:
    if size <= packed.capacity:
        return packed
    bandit, row = packed.bandit, packed.core.density.row
    capacity = min(capacity_for(size, row), limits.check_rows(size, row))
    store = programs.resize(bandit.history.store, capacity)
    return Packed.of(bandit._replace(history=bandit.history._replace(store=store)))


def recorded(bandit: Packed, arms: np.ndarray, rows: Tree, counts: np.ndarray) -> Packed:
    for (block_arms, block, block_counts), real in _blocks((arms, rows, counts), len(arms)):
        is_real = np.arange(len(block_counts)) < real
        bandit = bandit.recorded(block_arms, block, block_counts * is_real)
    return bandit
