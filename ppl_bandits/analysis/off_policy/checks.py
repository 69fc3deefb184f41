"""What a log shows about the assumptions of an evaluation, and why its interval is wide."""

from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.analysis.off_policy.estimators import Robust, normal_quantile
from ppl_bandits.analysis.off_policy.scatter import SLATE, Excess

_FEWEST_EFFECTIVE_ROWS = 30
# The mean ratio is off if it is this many standard errors from 1, and by at least this much.
_ERRORS, _LEAST_SHORTFALL = 3.5, 0.01
# The same for any one of up to forty periods.
_ERRORS_OF_A_PERIOD = 4.0
_FAR_WIDER = 1.5


class Evidence(NamedTuple):
    robust: Robust
    is_learnt: bool
    is_mostly_missing: bool


class Doubt(NamedTuple):
    """An `obstacle` is a broken assumption in a few words, and rules out a verdict."""

    finding: str
    obstacle: str | None = None


LEARNT = (
    "The agent has learnt from rows of this log, so the result is too hopeful. Judge an agent on "
    "later rows than it has seen, or use pb.replay with a new one."
)
MOSTLY_MISSING = "Most rewards are missing, and the figures describe only the other decisions."
_WRONG_CHANCES = "The logged chances do not fit the rows"


def _mostly_missing(evidence: Evidence) -> Doubt | None:
    return Doubt(MOSTLY_MISSING, "Most rewards are missing") if evidence.is_mostly_missing else None


def _learnt(evidence: Evidence) -> Doubt | None:
    return Doubt(LEARNT, "The agent has learnt from these rows") if evidence.is_learnt else None


def _unseen_choices(evidence: Evidence) -> Doubt | None:
    robust = evidence.robust
    if not robust.means.ratio:
        return Doubt(
            "The log has none of the policy's choices, so it cannot say what they earn.",
            "The policy's choices were never made",
        )
    if robust.unseen(_ERRORS) <= _LEAST_SHORTFALL:
        return None
    return Doubt(
        f"The policy goes where the log never went, in about {1 - robust.means.ratio:.0%} of its "
        "choices, or else the logged chances are wrong. The interval allows those choices any "
        "reward within the log's range.",
        "Some of the policy's choices were never made",
    )


def _error_of_surplus(surplus: Any, variance: Any, size: int) -> Any:
    """The standard error of the ratios' surplus over 1, if the logged chances are right.

    An arm with a chance of 0.99 may be served 100 times running, so the ratios' own variance can
    be far too small. That of right chances is the mean of w (w - 1), which is this much more.
    """
    return np.sqrt(variance + np.maximum(surplus, 0) / size)


def _wrong_chances(evidence: Evidence) -> Doubt | None:
    robust = evidence.robust
    surplus = robust.means.ratio - 1
    error = _error_of_surplus(surplus, robust.ratio_error**2, robust.means.size)
    if surplus <= _ERRORS * error + _LEAST_SHORTFALL:
        return None
    return Doubt(
        f"The policy's chances over the logged ones average {robust.means.ratio:.2f}, and should "
        "average 1. The logged chances are probably wrong, or rows are missing.",
        _WRONG_CHANCES,
    )


def _chances_wrong_for_a_while(evidence: Evidence) -> Doubt | None:
    """As when a share was ramped up, and the log has its average. The ratios then average 1."""
    robust = evidence.robust
    ratios = robust.ratios
    if not ratios.variance or _wrong_chances(evidence):
        return None
    # Only a surplus counts: a rare arm's few rows are often missing from a period by chance.
    surplus, variances = ratios.sums[0], ratios.squares[0] * robust.ratio_error**2 / ratios.variance
    errors = _error_of_surplus(surplus, variances, robust.means.size)
    if (surplus <= _ERRORS_OF_A_PERIOD * errors + _LEAST_SHORTFALL / len(surplus)).all():
        return None
    return Doubt(
        "In part of the log, the policy's arms were served far more often than their logged "
        "chances allow. Those chances are probably wrong, or the rows are not in order of time.",
        _WRONG_CHANCES,
    )


def _few_rows(evidence: Evidence) -> Doubt | None:
    if not 0 < (rows := evidence.robust.means.effective_rows) < _FEWEST_EFFECTIVE_ROWS:
        return None
    return Doubt(
        f"The log seldom made the policy's choices, and is worth only about {rows:.0f} rows of "
        "them. Log with a floor to get more."
    )


_CHECKS = (
    _mostly_missing,
    _learnt,
    _unseen_choices,
    _wrong_chances,
    _chances_wrong_for_a_while,
    _few_rows,
)


def doubts_of(evidence: Evidence) -> list[Doubt]:
    return [doubt for check in _CHECKS if (doubt := check(evidence))]


def about_the_width(robust: Robust) -> list[str]:
    """Why the recommended interval is far wider than the plain one, or the verdict more wary."""
    if not robust.means.ratio:
        return []
    _, lower, upper = robust.interval()
    plain = min(x.upper - x.lower for x in robust.plain_intervals().values())
    if upper - lower > _FAR_WIDER * plain:
        return [
            f"The recommended interval is far wider than a plain one, as {_main_cause(robust)}."
        ]
    excess = robust.gain.excess(robust.level)
    wary, usual = (sum(robust.margins(robust.gain.variance, x)) for x in (excess.variance, 0))
    if wary > _FAR_WIDER * usual:
        return [f"The verdict needs a wider margin than usual, as {_scatter(excess)}."]
    return []


def _main_cause(robust: Robust) -> str:
    z, means, variance = normal_quantile(robust.level), robust.means, robust.value.variance

    def added_by(more: float) -> float:
        return 2 * z * ((variance + more) ** 0.5 - variance**0.5)

    unseen = robust.unseen(z) * (means.range[1] - means.range[0])
    few = sum(robust.margins(variance, 0)) - 2 * z * variance**0.5
    sampled = added_by(robust.predicted.variance)
    widths = {
        "the log has fewer rows of the policy's choices than their chances promise, and the "
        "missing ones may have earned anything": unseen,
        f"the log is worth only {means.effective_rows:,.0f} rows of the policy's own, which are "
        "too few to show how often rare rewards come. A plain interval is then too narrow": (
            few - unseen - sampled
        ),
        "the agent's chances are known only from a few thousand draws, which the plain intervals "
        "ignore": sampled,
        "earlier rows predict the rewards badly, as they do when rewards drift": (
            2 * z * (variance**0.5 - min(robust.plain) ** 0.5)
        ),
        _scatter(robust.excess): added_by(robust.excess.variance),
    }
    return max(widths, key=widths.__getitem__)


def _scatter(excess: Excess) -> str:
    if excess.grouping is None or excess.grouping.unit is None:
        return "the policy's gain varies over time by more than chance readily explains"
    if excess.grouping.unit == SLATE:
        return "the rows of one slate go together"
    return (
        f"rows with the same {excess.grouping.unit!r} go together, and there are only "
        f"{excess.grouping.n_groups:,} such groups"
    )
