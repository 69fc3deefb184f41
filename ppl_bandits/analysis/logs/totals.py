"""Finds a row of totals in a log, which would otherwise pass for an arm."""

import re

import numpy as np

from ppl_bandits.analysis.logs.tables import Table

_WORD = r"(?:grand |sub-?)?totals?|sum|summe|gesamt|ergebnis"
# Sums of smaller numbers, or of fewer outcomes, agree by chance too often.
_LEAST_TRIALS, _LEAST_ROWS = 30, 10


def _by_name(labels: list[str], arms: np.ndarray) -> list[int]:
    """The arms that are named like a total, or like another arm's subtotal."""
    once, known = np.bincount(arms) == 1, set(labels)
    subtotals = [re.fullmatch(rf"(?i)(.+) (?:{_WORD})|(?:{_WORD}) (.+)", x) for x in labels]
    return [
        arm
        for arm, (label, found) in enumerate(zip(labels, subtotals, strict=True))
        if once[arm]
        and (re.fullmatch(rf"(?i)(?:{_WORD}):?", label) or (found and {*found.groups()} & known))
    ]


@np.errstate(all="ignore")
def _by_sum(arms: np.ndarray, rewards: np.ndarray, trials: np.ndarray | None) -> list[int]:
    """The arms whose first row is the sum of all those above it, or of some just below the top."""
    columns = np.nan_to_num([rewards] if trials is None else [rewards, trials])
    sums, firsts = columns.cumsum(axis=1), np.unique(arms, return_index=True)[1]
    if trials is None:
        is_telling = len(arms) > _LEAST_ROWS and np.count_nonzero(columns) > 3
        firsts = firsts[(firsts == len(arms) - 1) & is_telling]
    else:
        firsts = firsts[trials[firsts] >= _LEAST_TRIALS]
    firsts = firsts[columns[0, firsts] != 0]
    is_sum = np.isclose(sums[:, firsts], 2 * columns[:, firsts], 1e-9, 0).all(axis=0) & (firsts > 1)
    if 0 in firsts:
        is_sum[0] = np.isclose(sums[:, 2:], 2 * columns[:, :1], 1e-9, 0).all(axis=0).any()
    return arms[firsts[is_sum]].tolist()


def refuse_totals(
    table: Table,
    labels: list[str],
    arms: np.ndarray,
    rewards: np.ndarray,
    trials: np.ndarray | None,
) -> None:
    suspects = _by_name(labels, arms) + _by_sum(arms, rewards, trials)
    if suspects:
        arm = min(suspects)
        raise table.error(
            f"{table.place(int(np.argmax(arms == arm)))} ({labels[arm]!r}) looks like a row of "
            "totals. Delete it or, if it is an arm, rename it and move it between two others."
        )
