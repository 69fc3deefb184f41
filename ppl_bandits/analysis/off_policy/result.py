"""An evaluation as users get it: figures, a verdict in words, a picture and a page."""

import textwrap
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas

from ppl_bandits._utils._text import as_text, in_any_script
from ppl_bandits._utils._view import View, cells, digits_for
from ppl_bandits.analysis.off_policy.estimators import Interval, Robust

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST_EFFECTIVE_ROWS = 30
# The mean ratio is off if it is this many standard errors from 1, and by at least this much.
_ERRORS, _LEAST_SHORTFALL = 3.5, 0.01
_NAMES = {"ips": "IPS", "snips": "Self-normalised IPS", "dr": "Doubly robust (recommended)"}
_KEY = (
    "Each row estimates the policy's mean reward. The first two intervals are the plain normal "
    "ones, which are too narrow on a log that a learning agent made. All assume that the logged "
    "chances are right, and that the arms' rewards were steady."
)


class OverlapWarning(UserWarning):
    """A log cannot show, or can hardly show, what a policy would have earned."""


def doubts_of(robust: Robust) -> list[str]:
    if not robust.effective_rows:
        return ["The log has none of the policy's choices, so it cannot say what they earn."]
    doubts = []
    if robust.unseen(_ERRORS) > _LEAST_SHORTFALL:
        doubts.append(
            f"The policy goes where the log never went, in about {1 - robust.mean_ratio:.0%} "
            "of its "
            "choices. The interval allows those any reward within the log's range."
        )
    if robust.mean_ratio - 1 > _ERRORS * robust.ratio_error + _LEAST_SHORTFALL:
        doubts.append(
            f"The policy's chances over the logged ones average {robust.mean_ratio:.2f}, and "
            "should "
            "average 1. The logged chances are probably wrong, or rows are missing."
        )
    if robust.effective_rows < _FEWEST_EFFECTIVE_ROWS:
        doubts.append(
            f"The log seldom made the policy's choices, and is worth only about "
            f"{robust.effective_rows:.0f} rows of them. Log with a floor to get more."
        )
    return doubts


def gain_of(robust: Robust, rewards: np.ndarray, level: float) -> Interval:
    """The policy's mean reward less the log's. The two share rows, and so share some noise."""
    mean = float(rewards.mean())
    if not robust.effective_rows:
        return Interval(np.nan, robust.range[0] - mean, robust.range[1] - mean)
    below, above = robust.margins(level, (rewards - mean) / len(rewards))
    return Interval(gain := robust.estimate - mean, gain - below, gain + above)


def status_of(gain: Interval) -> str:
    return "better" if gain.lower > 0 else "worse" if gain.upper < 0 else "unclear"


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What a policy would have earned on a log. Print it for the verdict and the figures.

    Attributes
    ----------
    estimate, lower, upper
        The recommended estimate of the policy's mean reward, and its interval. The estimate is NaN
        if the log has none of the policy's choices.
    table
        The `estimate`, `lower` and `upper` of "ips", "snips" and "dr", which is the recommended
        one.
    effective_rows
        The number of the policy's own rows that the log is worth.
    rows, logged
        The number of rows that were used, and their mean reward.
    gain
        The policy's mean reward less the log's, as an `estimate` with its `lower` and `upper` ends.
    level
        The coverage of the intervals.
    findings
        Reasons for doubt, in words.
    is_mostly_missing
        Whether most decisions expired with no reward. The figures then describe only the rest.
    """

    estimate: float
    lower: float
    upper: float
    table: pandas.DataFrame
    effective_rows: float
    rows: int
    logged: float
    gain: Interval
    level: float
    findings: tuple[str, ...]
    is_mostly_missing: bool = False

    @property
    def status(self) -> str:
        """Whether the policy is "better" or "worse" than what was logged, or that is "unclear"."""
        return "unclear" if self.is_mostly_missing else status_of(self.gain)

    @property
    def verdict(self) -> str:
        """The same in a sentence, with the figures."""
        if self.is_mostly_missing:
            return "Most rewards are missing, so the log cannot show what the policy would earn."
        if np.isnan(self.estimate):
            return "The log cannot show whether the policy beats what was logged."
        number = digits_for(pandas.Series([self.upper - self.lower])).format
        claim = {
            "better": "The policy beats what was logged",
            "worse": "The policy does worse than what was logged",
            "unclear": "The log does not show whether the policy beats what was logged",
        }[self.status]
        return (
            f"{claim}: it would earn {number(self.estimate)} a decision "
            f"({100 * self.level:g}% interval "
            f"{number(self.lower)} to {number(self.upper)}), and the log earned "
            f"{number(self.logged)}."
        )

    @property
    def _view(self) -> View:
        title = f"{self.rows:,} logged rows, worth {self.effective_rows:,.0f} of the policy's own"
        return View(title, as_cells(self.table.rename(_NAMES)), _KEY, self.plot)

    def __repr__(self) -> str:
        words = [f"{self.status.upper()}: {self.verdict}", *(f"- {x}" for x in self.findings)]
        lines = [textwrap.fill(line, 100) for line in words]
        return "\n".join([*lines, "", self._view.title, self._view.cells.to_string()])

    def plot(self) -> "Figure":
        """Draw the three estimates beside what was logged.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return plot(self.table.rename(_NAMES), self.logged, self.level)

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write a page with the verdict, the plot and the table, which needs no other file.

        Parameters
        ----------
        path
            Where to write it.
        """
        self._view.to_html(Path(path), self.status, self.verdict, self.findings)


def as_cells(table: pandas.DataFrame) -> pandas.DataFrame:
    number = digits_for(table["upper"] - table["lower"])
    interval = cells(f"{number} to {number}", table["lower"], table["upper"])
    return pandas.DataFrame({"estimate": cells(number, table["estimate"]), "interval": interval})


@in_any_script
def plot(table: pandas.DataFrame, logged: float, level: float) -> "Figure":
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 1.3 + 0.45 * len(table)), layout="constrained")
    places = np.arange(len(table))
    axes.hlines(places, table["lower"], table["upper"], color="#1f6fb4", linewidth=2)
    axes.plot(table["estimate"], places, "o", color="#1f6fb4")
    axes.axvline(logged, color="0.3", linestyle="--", label="What was logged")
    axes.set_yticks(places, map(as_text, table.index))
    axes.set(ylim=(len(table) - 0.5, -0.5), xlabel=f"Mean reward, with a {100 * level:g}% interval")
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper right", frameon=False)
    return figure
