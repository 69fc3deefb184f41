"""An evaluation as users get it: figures, a verdict in words, a picture and a page."""

import textwrap
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas

from ppl_bandits._utils._digits import decimals_for
from ppl_bandits._utils._text import as_text, in_any_script
from ppl_bandits._utils._view import View, cells
from ppl_bandits.analysis.off_policy.checks import Doubt, about_the_width
from ppl_bandits.analysis.off_policy.estimators import Interval, Robust
from ppl_bandits.analysis.off_policy.logged import Logged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMES = {"ips": "IPS", "snips": "Self-normalised IPS", "dr": "Doubly robust (recommended)"}
_KEY = (
    "Each row estimates what the policy would have earned a decision, over the whole log. The "
    "first two intervals are the plain normal ones, which are too narrow on a log that a learning "
    "agent made, or whose users return. All assume that the logged chances are right."
)


class OverlapWarning(UserWarning):
    """A log cannot show, or can hardly show, what a policy would have earned."""


def warn_of(doubts: Iterable[str]) -> None:
    for doubt in doubts:
        warnings.warn(doubt, OverlapWarning, skip_file_prefixes=(str(Path(__file__).parents[2]),))


def status_of(gain: Interval) -> str:
    return "better" if gain.lower > 0 else "worse" if gain.upper < 0 else "unclear"


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What a policy would have earned on a log. Print it for the verdict and the figures.

    Attributes
    ----------
    estimate, lower, upper
        The recommended estimate of what the policy would have earned a decision, and its interval.
        The estimate is NaN if the log has none of the policy's choices.
    table
        The `estimate`, `lower` and `upper` of "ips", "snips" and "dr", which is the recommended
        one.
    effective_rows
        The number of the policy's own rows that the log is worth.
    rows, logged
        The number of rows that were used, and what they earned on average.
    gain
        The policy's mean less the log's, as an `estimate` with its `lower` and `upper` ends.
    level
        The coverage of the intervals.
    findings
        Reasons for doubt, why the interval is wide, and the reader's notes on the log, in words.
    obstacle
        The assumption that the log shows to be broken, if there is one. The status is then
        "unclear", whatever the figures are.
    positions
        For a log of slates, the `estimate`, `lower`, `upper`, `logged` and `rows` of each position.
        The other figures are then means over all its rows, and so over the positions.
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
    obstacle: str | None = None
    positions: pandas.DataFrame | None = None

    @property
    def status(self) -> str:
        """Whether the policy is "better" or "worse" than what was logged, or that is "unclear"."""
        return "unclear" if self.obstacle else status_of(self.gain)

    @property
    def verdict(self) -> str:
        """The same in a sentence, with the figures."""
        if self.obstacle:
            return (
                f"{self.obstacle}, so the log cannot show whether the policy beats what was logged."
            )
        places = decimals_for(self.lower, self.upper, self.estimate, self.logged)
        number = f"{{:z,.{places}f}}".format
        each = "a decision" if self.positions is None else "a position"
        claim = {
            "better": "The policy beats what was logged",
            "worse": "The policy does worse than what was logged",
            "unclear": "The log does not show whether the policy beats what was logged",
        }[self.status]
        return (
            f"{claim}: it would earn {number(self.estimate)} {each} "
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
        lines += ["", self._view.title, self._view.cells.to_string()]
        if self.positions is not None:
            logged = cells(template_for(self.positions), self.positions["logged"])
            lines += ["", as_cells(self.positions).assign(logged=logged).to_string(max_rows=20)]
        return "\n".join(lines)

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


def _by_position(robust: Robust, logged: Logged) -> pandas.DataFrame | None:
    if logged.slates is None:
        return None
    positions, parts = zip(*logged.by_position(np.arange(logged.size)), strict=True)
    return pandas.DataFrame(
        [(*x.interval(), x.means.reward, x.means.size) for x in robust.of_parts(parts)],
        pandas.Index(positions, name="position"),
        [*Interval._fields, "logged", "rows"],
    )


def evaluation_of(
    robust: Robust, logged: Logged, doubts: list[Doubt], notes: Iterable[str]
) -> Evaluation:
    rows = robust.plain_intervals() | {"dr": robust.interval()}
    return Evaluation(
        *rows["dr"],
        table=pandas.DataFrame(list(rows.values()), pandas.Index(rows, name="estimator")),
        effective_rows=robust.means.effective_rows,
        rows=robust.means.size,
        logged=robust.means.reward,
        gain=robust.interval_of_gain(),
        level=robust.level,
        findings=(*(doubt.finding for doubt in doubts), *about_the_width(robust), *notes),
        obstacle=next((doubt.obstacle for doubt in doubts if doubt.obstacle), None),
        positions=_by_position(robust, logged),
    )


def template_for(table: pandas.DataFrame) -> str:
    """One for the numbers of all its intervals, with the digits that any of them needs."""
    rows = table[["lower", "upper", "estimate"]].dropna().to_numpy().tolist()
    wide = [row for row in rows if row[1] > row[0]]
    return f"{{:z,.{max((decimals_for(*row) for row in wide or rows), default=3)}f}}"


def as_cells(table: pandas.DataFrame) -> pandas.DataFrame:
    number = template_for(table)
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
    axes.set(
        ylim=(len(table) - 0.5, -0.5), xlabel=f"Earned a decision, with a {100 * level:g}% interval"
    )
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper right", frameon=False)
    return figure
