"""Checks new rows against the model, and adds them to a bandit."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

from ppl_bandits._numerics import Tree
from ppl_bandits.agent import inputs, limits, programs
from ppl_bandits.agent.core import History
from ppl_bandits.agent.setup import Bandit
from ppl_bandits.model import support
from ppl_bandits.model.rows import capacity_for

_BLOCK = 2048


def _blocks(columns: Tree, size: int) -> Iterator[tuple[Tree, int]]:
    """Pieces of one fixed length, so that they compile once, and how much of each is real."""
    if size == 1:
        # Copied, since compiled code may still be reading when the caller reuses the array.
        yield jax.tree.map(np.copy, columns), 1
        return
    for start in range(0, size, _BLOCK):
        chosen = np.minimum(np.arange(start, start + _BLOCK), size - 1)
        yield jax.tree.map(lambda x, i=chosen: x[i], columns), min(_BLOCK, size - start)


def checked_rows(bandit: Bandit, arms: np.ndarray, given: dict[str, Tree]) -> Tree:
    """The rows as they are stored, or a `ValueError` that names the first bad one."""
    stored = bandit.core.density.row
    rows: Tree = inputs.check_contexts(given, stored)
    rows["reward"] = inputs.conform("reward", given["reward"], stored["reward"], missing_ok=True)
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


def with_room(history: History, row: Tree, size: int) -> History:
    if size <= history.store.capacity:
        return history
    capacity = min(capacity_for(size, row), limits.check_rows(size, row))
    return history._replace(store=programs.resize(history.store, capacity))


def recorded(
    bandit: Bandit, history: History, arms: np.ndarray, rows: Tree, counts: np.ndarray
) -> Iterator[History]:
    """The history after each block of rows is appended in place."""
    for (block_arms, block, block_counts), real in _blocks((arms, rows, counts), len(arms)):
        block_counts = block_counts * (np.arange(len(block_counts)) < real)
        history = programs.record(bandit.core, history, block_arms, block, block_counts)
        yield history


def observed(key: np.ndarray, bandit: Bandit, history: History) -> Bandit:
    """The bandit once its samplers have seen the rows by which `history` exceeds its own."""
    before = bandit.history.store.sizes, bandit.history.store.totals
    chains, policy_state = bandit.state
    chains = programs.observe(bandit.core, key, chains, bandit.targets, history.store, before)
    return bandit._replace(state=(chains, policy_state), history=history)
