"""The geometry of the status page's pictures, in percentages of their boxes."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas

from ppl_bandits._utils._digits import decimals_for
from ppl_bandits.data.arms import Label
from ppl_bandits.service import words
from ppl_bandits.service.activity import Traffic

# Okabe and Ito's, which colour-blind readers can tell apart.
_PALETTE = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
_OTHERS = "#a9b1bd"
_DELAY_EDGES = 1, 10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400


class ArmRow(NamedTuple):
    """`places` are those of the interval's lower end, the mean and the upper end."""

    label: Label
    colour: str
    share: float
    pulls: int = 0
    value: str = ""
    interval: str = ""
    places: tuple[float, ...] = ()
    p_best: float = 0.0
    chance: str = ""
    p_qualifies: float | None = None


class Bars(NamedTuple):
    """Each of the `columns` has its total, and a height for each of the `series`."""

    series: list[tuple[str, str]]
    columns: list[tuple[float, list[float]]]
    top: float
    step: int


class Delays(NamedTuple):
    size: int
    median: float
    most: float
    shares: list[tuple[str, float]]


def colours(traffic: Traffic | None) -> dict[Label, str]:
    """For the busiest arms. They go by label, so that an arm keeps its colour as its rank moves."""
    counts = traffic.counts if traffic else {}
    busiest = sorted(counts, key=lambda arm: -counts[arm].sum())[: len(_PALETTE)]
    return dict(zip(sorted(busiest, key=str), _PALETTE, strict=False))


def arm_rows(table: pandas.DataFrame, colours: dict[Label, str]) -> list[ArmRow]:
    rows = [ArmRow(arm, colours.get(arm, _OTHERS), x) for arm, x in table["share"].items()]
    if "mean" not in table or not rows:
        return rows
    numbers = table[["lower", "mean", "upper"]]
    least, width = numbers.min(axis=None), np.ptp(numbers.to_numpy()) or 1
    # The same for all, so that they can be compared at a glance.
    narrowest = (table["upper"] - table["lower"]).to_numpy().argmin()
    digits = f"z,.{decimals_for(*table[['lower', 'upper']].iloc[narrowest])}f"
    for place, own in enumerate(table.to_dict("records")):
        lower, mean, upper = (own[name] for name in numbers)
        rows[place] = rows[place]._replace(
            pulls=own["pulls"],
            value=f"{mean:{digits}}",
            interval=f"{lower:{digits}} to {upper:{digits}}",
            places=tuple(round(100 * (x - least) / width, 1) for x in (lower, mean, upper)),
            p_best=own["p_best"],
            chance=words.chance(own["p_best"]),
            p_qualifies=own.get("p_qualifies"),
        )
    return rows


def traffic(found: Traffic, colours: dict[Label, str]) -> Bars:
    series = [(str(arm), colour) for arm, colour in colours.items()]
    layers = [found.counts[arm] for arm in colours]
    if others := [counts for arm, counts in found.counts.items() if arm not in colours]:
        series.append(("all others", _OTHERS))
        layers.append(np.sum(others, axis=0))
    counts = np.transpose(layers)
    top = _round_above(counts.sum(axis=1).max())
    columns = [(own.sum(), (100 * own / top).round(1).tolist()) for own in counts]
    return Bars(series, columns, top, found.step)


def _round_above(number: float) -> float:
    unit = 10 ** math.floor(math.log10(number))
    return unit * math.ceil(number / unit)


def delays(seconds: np.ndarray) -> Delays | None:
    if not len(seconds):
        return None
    edges = list(map(words.duration, _DELAY_EDGES))
    names = [f"Under {edges[0]}", *map(" to ".join, pairwise(edges)), f"Over {edges[-1]}"]
    shares = np.bincount(np.searchsorted(_DELAY_EDGES, seconds)) / len(seconds)
    listed = list(zip(names, shares.tolist(), strict=False))[shares.nonzero()[0][0] :]
    median, most = np.quantile(seconds, [0.5, 0.9]).tolist()
    return Delays(len(seconds), median, most, listed)
