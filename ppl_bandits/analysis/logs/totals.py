"""Finds totals that would count twice: a row that sums the others, and running totals."""

import re

import numpy as np

from ppl_bandits.analysis.logs.tables import Table

_WORD = r"(?:grand |sub-?)?totals?|sum|summe|gesamt|ergebnis"
# Sums of smaller numbers, or of fewer outcomes, agree by chance too often.
_LEAST_TRIALS, _LEAST_ROWS = 30, 10
_LEAST_RISES = 2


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


def last_of_running(
    series: np.ndarray, order: np.ndarray, rewards: np.ndarray, trials: np.ndarray
) -> np.ndarray | None:
    """Which rows end a series, if each series only ever rises along `order`. Otherwise None."""
    rows = np.lexsort((order, series))
    is_step = np.diff(series[rows]) == 0
    more_trials, more_rewards = np.diff(trials[rows])[is_step], np.diff(rewards[rows])[is_step]
    rises = np.count_nonzero(more_trials > 0)
    if rises < max(_LEAST_RISES * np.count_nonzero(np.bincount(series) > 1), is_step.sum() / 2, 1):
        return None
    if more_trials.min() < 0:
        return None
    # A running sum of amounts may fall, but one of counts cannot.
    if rewards.min() >= 0 and not (rewards % 1).any():
        # Traffic that creeps up is told apart by its rates, which vary as independent rows' do.
        rate, earlier = rewards.sum() / trials.sum(), trials[rows][:-1][is_step]
        variances = (rate * (2 * earlier + more_trials)).clip(1e-300)
        is_restless = np.mean((more_rewards - rate * more_trials) ** 2 / variances) > 0.25
        creeps = more_trials.sum() < trials[rows][np.append(True, ~is_step)].sum() / 2
        if more_rewards.min() < 0 or (creeps and is_restless):
            return None
    is_last = np.zeros(len(rows), bool)
    is_last[rows[np.append(~is_step, True)]] = True
    return is_last
