"""A sampler's draws beside a reference: one row of measurements for each arm and quantity."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import numpy as np
import pandas
import xarray

from ppl_bandits._utils import _progress
from ppl_bandits.agent.posterior import Draw
from ppl_bandits.diagnostics import measures
from ppl_bandits.diagnostics.reference import Reference
from ppl_bandits.samplers.chances import chances_of_best

SHARED = "(shared)"
TOGETHER = "(all parameters)"
# Quantities measured at a time, which bounds the memory that sorting them takes.
_BLOCK = 64
# Whitening all parameters together takes their covariance, and many more draws than parameters.
_MOST_TOGETHER = 1000

type Columns = dict[tuple[Any, str], np.ndarray]

COLUMNS = [
    *("wasserstein", "floor", "ks", "ks_floor", "heavy_tails", "bias", "sd_ratio", "first_draw"),
    *("r_hat", "ess", "autocorrelation", "chance", "chance_error", "divergences"),
    *("tail_ratio", "tail_error"),
]


def columns_of(tree: xarray.DataTree, labels: tuple[Any, ...]) -> Columns:
    """Each scalar's draws, as an array (chain, draw), by arm and name. Values come first."""

    def scalars(name: str, site: xarray.DataArray) -> Iterator[tuple[tuple[Any, str], np.ndarray]]:
        by_arm = "arm" in site.dims
        array = site.transpose("arm", ...).values if by_arm else site.values[None]
        for label, own in zip(labels if by_arm else [SHARED], array, strict=True):
            for index in np.ndindex(own.shape[2:]):
                yield (label, f"{name}{list(index) or ''}"), own[:, :, *index]

    posterior = tree.children["posterior"].dataset
    names = sorted(map(str, posterior.data_vars), key=lambda name: name != "value")
    return dict(pair for name in names for pair in scalars(name, posterior[name]))


def _stacked(columns: Columns, keys: Iterable[Any]) -> np.ndarray:
    return np.stack([columns[key] for key in keys], axis=-1, dtype=float)


def measure(
    rng: np.random.Generator,
    drawn: Draw,
    ours: Columns,
    theirs: Columns,
    reference: Reference,
    p: float,
) -> pandas.DataFrame:
    keys = [key for key in ours if key in theirs]
    rows: dict[Any, dict[str, Any]] = {}
    for block in _progress.each_of(list(batched(keys, _BLOCK))):
        draws, truth = _stacked(ours, block), _stacked(theirs, block)
        found = measures.distances(rng, draws, truth, worth := reference.worth(truth), p)
        found |= measures.mixing(draws) | {"first_draw": measures.first_draw_offset(draws, truth)}
        found |= measures.tails(draws, truth, found["ess"], worth)
        rows |= {key: {name: x[i] for name, x in found.items()} for i, key in enumerate(block)}

    values = [key for key in keys if key[1] == "value"]
    labels = [label for label, _ in values]
    chances, right = (chances_of_best(_stacked(x, values)) for x in (ours, theirs))
    diverged = drawn.info.get("diverged", drawn.info.get("diverging", np.zeros(drawn.z.shape[:3])))
    divergences = np.broadcast_to(np.sum(diverged, axis=(0, 1)), len(labels))
    for i, label in enumerate(labels):
        rows[label, "value"] |= {
            "chance": chances[i],
            "chance_error": chances[i] - right[i],
            "divergences": divergences[i],
        }

    if reference.z is not None and 1 < drawn.z.shape[-1] <= _MOST_TOGETHER:
        for i, label in enumerate(labels if drawn.z.shape[2] == len(labels) else [SHARED]):
            own, right_z = drawn.z[:, :, i], reference.z[:, :, i]
            worth = reference.worth(right_z).min()
            rows[label, TOGETHER] = measures.sliced_distances(rng, own, right_z, worth, p)

    index = pandas.MultiIndex.from_tuples(list(rows), names=["arm", "quantity"])
    table = pandas.DataFrame(list(rows.values()), index, COLUMNS)
    # What the model fixes has nothing to mix, and matters only if it is a value or is wrong.
    fixed = [key for key in keys if theirs[key].min() == theirs[key].max()]
    table.loc[fixed, ["sd_ratio", "r_hat", "ess", "autocorrelation"]] = np.nan
    return table.drop([key for key in fixed if key[1] != "value" and rows[key]["ks"] == 0])
