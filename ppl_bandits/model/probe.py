"""The numerical check that a model's rows are independent given its parameters."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.errors import ModelError
from ppl_bandits.model import discrete, sites
from ppl_bandits.model.analysis import PROBE_ROWS, as_rows, shapes_of
from ppl_bandits.model.program import Program
from ppl_bandits.model.target import Density

_TRIALS = 48
_RELATIVE_TOLERANCE = 1e-4


@lru_cache(64)
def _terms(density: Density, params: Any, rows: int) -> Program:
    """Each site's log density on some rows, at an offset from the middle of the prior."""

    def terms(params: Tree, offset: jax.Array, data: Tree) -> dict[str, jax.Array]:
        run = partial(density.call, params, data)
        z = density.flatten(sites.central_latents(run)) + offset
        return sites.log_terms(run, density.unflatten(z))[0]

    offset = jax.ShapeDtypeStruct((density.dim,), jax.dtypes.canonicalize_dtype(float))
    return Program(terms, dict(params), offset, as_rows(density.row, rows), is_rough=True)


def _together_and_apart(density: Density, params: Tree, offsets: np.ndarray, trials: Tree) -> Tree:
    shapes = tuple(shapes_of(params).items())
    together, apart = (_terms(density, shapes, rows) for rows in (PROBE_ROWS, 1))
    singly = jax.tree.map(lambda x: x[:, :, None], trials)
    return (
        jax.tree.unflatten(together.structure, together((_TRIALS,), params, offsets, trials)),
        jax.tree.unflatten(
            apart.structure, apart((_TRIALS, PROBE_ROWS), params, offsets[:, None], singly)
        ),
    )


def probe(density: Density, params: Tree, seen: Tree, index_ranges: Mapping[str, int]) -> Density:
    """Refuse a model whose density on several rows is not the prior plus one term a row.

    `seen` holds at least one real or example row, and `index_ranges` bounds the arguments that are
    indices. The result also counts as likelihood any term
    that reads no data but repeats for each row, such as a factor of `-rate * len(reward)`.
    """
    rng = np.random.default_rng(0)
    possible = defaultdict(
        lambda: {"once", "per row"}, {name: {"per row"} for name in density.likelihood_sites}
    )
    trials, offsets = [], np.zeros((_TRIALS, density.dim), jax.dtypes.canonicalize_dtype(float))
    for trial, data in enumerate(_trial_rows(seen, rng)):
        for name in index_ranges.keys() & data.keys():
            data[name] = rng.integers(index_ranges[name], size=PROBE_ROWS).astype(data[name].dtype)
        offsets[trial] = rng.normal(size=density.dim) * (0.5, 0.01)[trial % 2]
        trials.append(jax.tree.map(lambda x, leaf: x.astype(leaf.dtype), data, density.row))
    stacked = jax.tree.map(lambda *columns: np.stack(columns), *trials)
    found = _together_and_apart(density, params, offsets, stacked)
    for trial, data in enumerate(trials):
        together, apart = jax.tree.map(itemgetter(trial), found)
        # A small density can be the difference of terms as large as the data, as a Poisson's is.
        data_size = max(np.abs(x, dtype=float).max(initial=0) for x in jax.tree.leaves(data))
        for name, whole in together.items():
            if not np.isfinite(whole):
                continue  # These made-up rows are outside the site's support.
            parts = apart.get(name, np.full(PROBE_ROWS, np.nan))
            size = np.abs(parts[np.isfinite(parts)]).sum(dtype=float)
            tolerance = _RELATIVE_TOLERANCE * (1 + size + data_size)
            for role, expected in (("once", parts[0]), ("per row", parts.sum())):
                if not abs(whole - expected) <= tolerance:
                    possible[name].discard(role)
            if not possible[name] and name == discrete.FACTOR:
                raise ModelError(
                    "The rows are not independent once the discrete latents are summed out. Each "
                    "must have one entry a row, inside a plate over the rows, or else lie in the "
                    "prior alone. Make one that rows share continuous."
                )
            if not possible[name]:
                raise ModelError(
                    f"The rows are not independent at the site {name!r}: {PROBE_ROWS} rows have "
                    f"log density {whole:.6g} together but {parts.sum():.6g} one by one. The usual "
                    "causes are a statistic over rows, such as x - x.mean(), and shapes that "
                    "broadcast rows against each other. Compute such constants outside the "
                    "model, and keep prior terms in sites of their own."
                )
    per_row = frozenset(name for name, roles in possible.items() if "once" not in roles)
    return replace(density, likelihood_sites=per_row)


def _resample(seen: Tree, rng: np.random.Generator) -> Tree:
    chosen = rng.integers(len(jax.tree.leaves(seen)[0]), size=PROBE_ROWS)
    return jax.tree.map(lambda column: np.asarray(column[chosen]), seen)


def _trial_rows(seen: Tree, rng: np.random.Generator) -> Iterator[Tree]:
    """Rows that differ from each other, in enough styles that some suit any support."""

    def vary(column: np.ndarray) -> np.ndarray:
        styles = [column, rng.integers(0, 2, column.shape), rng.integers(1, 4, column.shape)]
        if np.issubdtype(column.dtype, np.floating):
            fractions = rng.uniform(0.05, 0.95, column.shape)
            styles += [fractions, column * fractions, fractions * 10.0 ** rng.integers(-3, 6)]
        return styles[rng.integers(len(styles))].astype(column.dtype)

    for trial in range(_TRIALS):
        rows = _resample(seen, rng)
        yield rows if trial < 4 else jax.tree.map(vary, rows)
