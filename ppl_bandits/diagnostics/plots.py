"""The pictures of `diagnose` and `compare`."""

from typing import Any

import numpy as np
import pandas
import xarray
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ppl_bandits._utils._text import as_text, in_any_script
from ppl_bandits.diagnostics import verdict
from ppl_bandits.diagnostics.table import Columns
from ppl_bandits.simulation.regret_bands import plot_regret

_SAMPLER, _REFERENCE, _FAILED = "#1f6fb4", "#a9b0ba", "#c62828"
_MAX_BARS = 12


@in_any_script
def diagnosis(
    table: pandas.DataFrame, ours: Columns, theirs: Columns, reference: str, p: float
) -> Figure:
    figure = pyplot.figure(figsize=(11, 7), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1, 1.15]).flat
    ranked = table.sort_values(["ok", "ks"], ascending=[True, False])
    scalars = [key for key in ranked.index if key in ours]
    values = [key for key in scalars if key[1] == "value"][:2]
    shown = list(dict.fromkeys([*values, *scalars]))[:4]
    top.suptitle("The values and parameters that are furthest from the reference")
    for axes, key in zip(top.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        _histograms(axes, ours[key], theirs[key], reference)
        axes.set_title(as_text(*key), fontsize=10)
    top.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)

    distances, chances, trace = bottom.subplots(1, 3)
    worst = ranked[:_MAX_BARS]
    labels = [as_text(*key) + "*" * heavy for key, heavy in worst["heavy_tails"].items()]
    _distance_bars(distances, worst, labels, np.where(worst["ok"], _SAMPLER, _FAILED))
    distances.set_xlabel(f"Wasserstein-{p:g} distance, in sd")

    arms = table.xs("value", level="quantity").nlargest(_MAX_BARS, "chance")
    places = np.arange(len(arms))
    chances.barh(places - 0.2, arms["chance"], 0.4, color=_SAMPLER)
    chances.barh(places + 0.2, arms["chance"] - arms["chance_error"], 0.4, color=_REFERENCE)
    chances.set_yticks(places, map(as_text, arms.index))
    chances.invert_yaxis()
    chances.set_xlabel("Chance of being chosen")

    trace.plot(ours[shown[0]][0, :100], color=_SAMPLER, linewidth=0.9)
    trace.set(xlabel="Successive draws", ylabel=as_text(*shown[0]))
    return figure


def _histograms(axes: Axes, ours: np.ndarray, theirs: np.ndarray, reference: str) -> None:
    samples = [x[np.isfinite(x)].astype(float) for x in (theirs, ours)]
    ends = [np.quantile(x, [0.003, 0.997]) for x in samples if len(x)]
    edges = np.histogram_bin_edges(np.ravel(ends), 50)
    right, drawn = (np.histogram(x, edges)[0] / max(len(x), 1) for x in samples)
    axes.stairs(right, edges, label=reference, color=_REFERENCE, fill=True)
    axes.stairs(drawn, edges, label="the sampler", color=_SAMPLER, linewidth=1.5)
    axes.set_yticks([])
    axes.locator_params(axis="x", nbins=4)


def _distance_bars(axes: Axes, rows: pandas.DataFrame, labels: list[str], colours: Any) -> None:
    places = np.arange(len(rows))
    axes.barh(places, rows["wasserstein"].replace(np.inf, np.nan), 0.6, color=colours)
    axes.plot(rows["floor"], places, "k|", markersize=12, label="floor")
    axes.plot(verdict.wasserstein_limit(rows["floor"]), places, "kx", markersize=5, label="limit")
    axes.set_yticks(places, labels, fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


@in_any_script
def comparison(regret: xarray.DataArray, table: pandas.DataFrame) -> Figure:
    figure = pyplot.figure(figsize=(11, 4), layout="constrained")
    curves, distances, times = figure.subplots(1, 3, width_ratios=[1.7, 1, 1])
    table = table.loc[regret["sampler"].values]
    labels = list(map(as_text, table.index))
    colours = [f"C{i}" for i in range(len(table))]
    for own, label, colour in zip(regret, labels, colours, strict=True):
        plot_regret(curves, own, label, color=colour)
    curves.set_ylabel("Regret, with a 95% band")
    curves.legend()

    _distance_bars(distances, table, labels, colours)
    distances.set_xlabel("Worst value's W2, in sd")
    microseconds = 1e6 * table["seconds_per_decision"]
    times.bar_label(times.barh(range(len(table)), microseconds, 0.6, color=colours), fmt=" {:,.0f}")
    times.set(xlabel="A decision, µs", xlim=(0, 1.3 * microseconds.max()), yticks=[])
    times.set_ylim(distances.get_ylim())
    return figure
