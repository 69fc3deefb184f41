"""Which arm wins for whom: the summary for each segment of some contexts, and its picture."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas

from ppl_bandits._utils._text import as_text, in_any_script
from ppl_bandits.agent import population, reading, summary
from ppl_bandits.agent.drawing import Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data import frames
from ppl_bandits.data.exact import unrounded
from ppl_bandits.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SEGMENTS = 1000
_MOST_SEGMENTS_SHOWN, _MOST_ARMS_SHOWN = 24, 10


def keys_of(contexts: Any, by: Any) -> pandas.DataFrame:
    """What each context is grouped by: some of its columns, or a label that is given for it."""
    columns = frames.of_rows("contexts", contexts)
    names = [by] if isinstance(by, str) else by
    is_named = isinstance(columns, Mapping) and isinstance(names, list | tuple) and len(names) > 0
    if isinstance(by, str) or (is_named and all(np.isscalar(x) and x in columns for x in names)):
        if not is_named or names[0] not in columns:
            raise InputError(f"contexts has no column {by!r} to group by.")
        return pandas.DataFrame({name: _as_objects(columns[name]) for name in names})
    if np.ndim(by) != 1:
        raise InputError(
            f"by must name columns of the contexts, or have a label for each, not {by!r:.200}."
        )
    return pandas.DataFrame({getattr(by, "name", None) or "segment": _as_objects(by)})


def _as_objects(column: Any) -> np.ndarray:
    return np.asarray(unrounded(column), object)


def audience(
    contexts: Any, arm_context: Any, size: int, now: Experiment
) -> tuple[Experiment, Requests]:
    """The contexts as requests."""
    if not size:
        raise InputError("There are no contexts to group.")
    return reading.requests(now, contexts, arm_context, size, now.setup.arms.present)


def grouped(keys: pandas.DataFrame) -> tuple[pandas.DataFrame, list[np.ndarray]]:
    """The distinct keys in order, and the places of each. Missing keys form a segment too."""
    numbers = keys.groupby(list(keys), dropna=False).ngroup().to_numpy()
    if (count := numbers.max() + 1) > MAX_SEGMENTS:
        raise InputError(
            f"There would be {count:,} segments, and the limit is {MAX_SEGMENTS:,}. "
            "Put a continuous column into bins first, as pandas.qcut does."
        )
    order = np.argsort(numbers, kind="stable")
    places = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    return keys.iloc[[own[0] for own in places]], places


def joined(names: pandas.DataFrame, tables: list[pandas.DataFrame]) -> pandas.DataFrame:
    """One table by segment and arm."""
    found = pandas.concat(tables)
    index = names.iloc[np.arange(len(names)).repeat([len(x) for x in tables])].infer_objects()
    index = index.rename(columns={"arm": "context.arm"}).assign(arm=found.index)
    return found.set_axis(pandas.MultiIndex.from_frame(index))


def table(
    now: Experiment,
    rng: np.random.Generator,
    requests: Requests,
    keys: pandas.DataFrame,
    draws: int,
    level: float,
) -> pandas.DataFrame:
    (names, places), present = grouped(keys), now.setup.arms.present
    groups = list(map(population.Group(requests.varying, np.ones(len(keys))).only, places))
    found = population.averaged_draws(now, rng, groups, draws, requests.shared)
    labels, pulls = now.setup.arms.at(present), now.running.history.pulls[present]
    margins = [None] * len(groups) if found.margins is None else found.margins
    pairs = zip(found.values, margins, strict=True)
    tables = [summary.table(labels, pulls, values, level, own) for values, own in pairs]
    return joined(names, tables)


@in_any_script
def plot(segments: pandas.DataFrame, level: float) -> "Figure":
    """For each segment, the arms' intervals, and how the chance of being best is shared."""
    from matplotlib import pyplot
    from matplotlib.ticker import PercentFormatter

    # pandas 2 and 3 disagree on the keys for a list of one level.
    depth = segments.index.nlevels - 1
    levels = list(range(depth)) if depth > 1 else 0
    by_segment = segments.groupby(level=levels, dropna=False, sort=False)
    shown = [part for _, part in by_segment][:_MOST_SEGMENTS_SHOWN]
    likeliest = segments["p_best"].groupby(level="arm", sort=False).max()
    arms = likeliest.index[likeliest.rank(method="first", ascending=False) <= _MOST_ARMS_SHOWN]
    height = 1.4 + len(shown) * (0.25 + 0.12 * len(arms))
    figure = pyplot.figure(figsize=(10, height), layout="constrained")
    intervals, chances = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    places, so_far, handles = np.arange(len(shown)), np.zeros(len(shown)), []
    for i, arm in enumerate(arms):
        own = pandas.concat([part.xs(arm, level="arm", drop_level=False) for part in shown])
        heights = places + 0.7 * ((i + 0.5) / len(arms) - 0.5)
        intervals.hlines(heights, own["lower"], own["upper"], color=f"C{i}", linewidth=2)
        handles += intervals.plot(own["mean"], heights, "o", color=f"C{i}", markersize=4)
        chances.barh(places, own["p_best"], 0.6, left=so_far, color=f"C{i}")
        so_far = so_far + own["p_best"].to_numpy()
    intervals.set_yticks(places, [as_text(*part.index[0][:-1]) for part in shown])
    intervals.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"Value, with a {100 * level:g}% interval")
    intervals.set_ylabel(as_text(*segments.index.names[:-1]))
    intervals.grid(axis="x", alpha=0.3)
    chances.set(xlim=(0, 1), xlabel="Chance of being best")
    chances.xaxis.set_major_formatter(PercentFormatter(1))
    if len(shown) < by_segment.ngroups or len(arms) < len(likeliest):
        counts = f"{len(shown)} of {by_segment.ngroups:,} segments"
        intervals.set_title(f"{counts}, and {len(arms)} of {len(likeliest):,} arms", fontsize=10)
    figure.legend(handles, map(as_text, arms), loc="outside right upper", frameon=False)
    return figure
