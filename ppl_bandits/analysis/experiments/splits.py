"""The split of the traffic among the arms: where it changes, and whether it is as planned."""

import re
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from ppl_bandits.analysis.experiments.groups import crossed, one_of_each, sum_around
from ppl_bandits.data.spelling import spelt_as
from ppl_bandits.errors import InputError

# The level of the tests of a split. It is low because they are made again and again.
LEVEL = 0.001
# Every instant of a period is tried as a change, so the level for one is lower still.
_LEVEL_OF_A_CUT = 1e-4
_MOST_ROUNDS_OF_CUTS = 16


def is_steady(groups: np.ndarray, arms: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the arms' shares are alike in all groups of rows, by Pearson's test."""
    groups, arms = crossed(groups), crossed(arms)
    if not (freedom := int(groups.max()) * int(arms.max())):
        return True
    in_cell = sum_around(crossed(groups, arms), counts)
    lifts = in_cell / sum_around(groups, counts) * counts.sum() / sum_around(arms, counts)
    return bool(stats.chi2.sf(counts @ (lifts - 1), freedom) >= LEVEL)


def cut(
    periods: np.ndarray, instants: np.ndarray, arms: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The periods, cut wherever the split changes within one, by binary segmentation.

    The rewards play no part in it, so a needless cut biases nothing.
    """
    order = np.lexsort((instants, periods))
    instants, arms, counts = instants[order], arms[order], counts[order]
    is_first = np.append(True, np.diff(periods[order]) != 0)
    starts = np.flatnonzero(is_first).tolist()
    stretches = list(zip(starts, [*starts[1:], len(order)], strict=True))
    for _ in range(_MOST_ROUNDS_OF_CUTS):
        halves = []
        for start, stop in stretches:
            own = slice(start, stop)
            if change := _likeliest_change(instants[own], arms[own], counts[own]):
                is_first[start + change] = True
                halves += [(start, start + change), (start + change, stop)]
        stretches = halves
    found = np.empty(len(order), np.int64)
    found[order] = is_first.cumsum() - 1
    return found


def _likeliest_change(instants: np.ndarray, arms: np.ndarray, counts: np.ndarray) -> int | None:
    """The number of rows before it, if the likelihood ratio shows that there is one."""
    if instants[0] == instants[-1] or (arms == arms[0]).all():
        return None
    before = _log_likelihoods(arms, counts)
    after = _log_likelihoods(arms[::-1], counts[::-1])[::-1]
    gains = np.where(np.diff(instants) > 0, before[:-1] + after[1:] - before[-1], 0)
    needed = special.chdtri(np.count_nonzero(np.bincount(arms)) - 1, _LEVEL_OF_A_CUT) / 2
    return int(gains.argmax()) + 1 if gains.max() > needed else None


def _log_likelihoods(arms: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """That of the rows up to each one, under the steady split that suits them best."""
    by_arm, totals, of_arm = (
        np.argsort(arms, kind="stable"),
        np.bincount(arms, counts),
        0.0 * counts,
    )
    of_arm[by_arm] = counts[by_arm].cumsum() - (totals.cumsum() - totals)[arms[by_arm]]
    steps = special.entr((of_arm - counts).clip(0)) - special.entr(of_arm.clip(0))
    return steps.cumsum() + special.entr(counts.cumsum())


def planned_shares(given: list[str], labels: list[Any]) -> np.ndarray:
    """From `--split`: "equal", or pairs such as A=90,B=10, in one option or several."""
    if [text.strip().lower() for text in given] == ["equal"]:
        return np.full(len(labels), 1 / len(labels))
    pair = r"\s*(.+?)\s*=\s*(\d*\.?\d+)%?\s*(?:,|$)"
    shares: dict[str, float] = {}
    spelt = spelt_as(map(str, labels))
    for text in given:
        if re.sub(pair, "", text):
            raise InputError(f"--split must be equal, or shares such as A=90,B=10, not {text!r}.")
        shares |= {spelt(label): float(share) for label, share in re.findall(pair, text)}
    if set(shares) != set(map(str, labels)) or min(shares.values()) <= 0:
        raise InputError(
            f"--split needs a share above 0 for each of {labels!r:.200}, but has {shares!r:.200}."
        )
    return np.array([shares[str(label)] for label in labels]) / sum(shares.values())


class SplitTest(NamedTuple):
    """Each arm's traffic, and what the plan would give it, in the periods that are compared.

    `left_out` is the share of the traffic that lies in the other periods.
    """

    observed: np.ndarray
    expected: np.ndarray
    left_out: float

    @property
    def residuals(self) -> np.ndarray:
        return (self.observed - self.expected) / np.sqrt(self.expected).clip(1e-300)

    @property
    def p_value(self) -> float:
        freedom = np.count_nonzero(self.expected) - 1
        return float(stats.chi2.sf(np.sum(self.residuals**2), freedom)) if freedom else 1.0


def tested(
    planned: np.ndarray, periods: np.ndarray, arms: np.ndarray, counts: np.ndarray
) -> SplitTest:
    """An arm that is plainly absent from a period is not compared there, and is not expected."""
    periods = crossed(periods)
    cells, observed = crossed(periods, arms), np.zeros((periods.max() + 1, len(planned)))
    observed[one_of_each(cells, periods), one_of_each(cells, arms)] = np.bincount(cells, counts)
    sizes = observed.sum(axis=1, keepdims=True)
    is_absent = (observed == 0) & observed.any(axis=0) & ((1 - planned) ** sizes < LEVEL)
    is_compared = np.count_nonzero(~is_absent, axis=1) > 1
    if not is_compared.any():
        return SplitTest(observed.sum(axis=0), planned * sizes.sum(), 0.0)
    shares = np.where(is_absent, 0, planned)[is_compared]
    expected = sizes[is_compared] * shares / shares.sum(axis=1, keepdims=True)
    left_out = sizes[~is_compared].sum() / sizes.sum()
    return SplitTest(observed[is_compared].sum(axis=0), expected.sum(axis=0), float(left_out))
