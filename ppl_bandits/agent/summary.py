"""What draws of the arms' values say to someone who has to decide: a table and a picture."""

from typing import TYPE_CHECKING

import numpy as np
import pandas

from ppl_bandits._utils._text import as_text, in_any_script
from ppl_bandits.agent import guardrails
from ppl_bandits.data.arms import Label
from ppl_bandits.samplers.chances import chances_of_best

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED = 30
_COLOUR = "#1f6fb4"


def table(
    labels: list[Label],
    pulls: np.ndarray,
    values: np.ndarray,
    level: float,
    margins: np.ndarray | None = None,
) -> pandas.DataFrame:
    """Under a requirement, an arm is best only in draws in which its margin is above 0."""
    lower, upper = np.quantile(values, [(1 - level) / 2, (1 + level) / 2], axis=0)
    columns = {
        "pulls": pulls.astype(int),
        "mean": values.mean(axis=0, dtype=float),
        "lower": lower.astype(float),
        "upper": upper.astype(float),
        "p_best": chances_of_best(values),
        "expected_loss": guardrails.shortfalls(values, margins).mean(axis=0, dtype=float),
    }
    if margins is not None:
        qualified = margins > 0
        scores, some = np.where(qualified, values, -np.inf), qualified.any(axis=1)
        columns["p_best"] = chances_of_best(scores, some + 1e-300) * some.mean()
        columns["p_qualifies"] = qualified.mean(axis=0)
    return pandas.DataFrame(columns, pandas.Index(labels, name="arm"))


def leader(summary: pandas.DataFrame) -> int:
    """The place of the arm with the highest mean, or under a requirement the least loss."""
    is_guarded = "p_qualifies" in summary
    return int(summary["expected_loss"].argmin() if is_guarded else summary["mean"].argmax())


@in_any_script
def plot(summary: pandas.DataFrame, level: float) -> "Figure":
    """The arms' intervals and chances, best first, and their `traffic` if the table has it."""
    from matplotlib import pyplot
    from matplotlib.ticker import PercentFormatter

    shown = summary.sort_values("expected_loss", kind="stable")[:_MAX_PLOTTED]
    titles = {
        "p_qualifies": "Chance of qualifying",
        "p_best": "Chance of being best",
        "traffic": "Next share of traffic",
    }
    bars = [name for name in titles if name in shown]
    figure = pyplot.figure(
        figsize=(6 + 2 * len(bars), 1.3 + 0.4 * len(shown)), layout="constrained"
    )
    intervals, *others = figure.subplots(
        1, 1 + len(bars), sharey=True, width_ratios=[2.2] + [1] * len(bars)
    )
    places = np.arange(len(shown))
    intervals.hlines(places, shown["lower"], shown["upper"], color=_COLOUR, linewidth=2)
    intervals.plot(shown["mean"], places, "o", color=_COLOUR)
    intervals.set_yticks(places, map(as_text, shown.index))
    intervals.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"Value, with a {100 * level:g}% interval")
    intervals.locator_params(axis="x", nbins=6)
    intervals.grid(axis="x", alpha=0.3)
    if len(shown) < len(summary):
        intervals.set_title(f"The {len(shown)} highest of {len(summary):,} arms", fontsize=10)
    for axes, name in zip(others, bars, strict=True):
        axes.bar_label(axes.barh(places, shown[name], 0.6, color=_COLOUR), fmt=" {:.1%}")
        axes.set(xlim=(0, 1.35), xticks=[0, 0.5, 1], xlabel=titles[name])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
