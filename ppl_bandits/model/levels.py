"""Which axes of sites run over the levels of a category: those that grow with one more."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model import sites
from ppl_bandits.model.analysis import as_rows
from ppl_bandits.model.discrete import SummedOut
from ppl_bandits.model.programs import Programs


@lru_cache(256)
def level_axes(programs: Programs) -> dict[str, dict[int, str]]:
    """For each site, the column of each such axis. A model that takes no `levels` has none."""
    density, call = programs.density, programs.density.call
    model: Any = call.model if isinstance(call, SummedOut) else call

    if not (model.takes_levels and model.levels):
        return {}

    def values(model: Any, params: Tree, data: Tree) -> Tree:
        run = partial(SummedOut(model) if isinstance(call, SummedOut) else model, params, data)
        latents = sites.central_latents(run)
        _, trace = sites.log_terms(run, latents)
        return {
            k: x["value"] for k, x in trace.items() if k in latents or x["type"] == "deterministic"
        }

    def shapes(grown: str | None) -> Tree:
        levels = tuple((name, size + 1 if name == grown else size) for name, size in model.levels)
        given = programs.value.shapes[0], as_rows(density.row, 1)
        return jax.eval_shape(partial(values, replace(model, levels=levels)), *given)

    found: dict[str, dict[int, str]] = {}
    now = shapes(None)
    for column, size in model.levels:
        try:
            larger = shapes(column)
        except Exception:
            continue  # The model also has this number written into it.
        for name in now.keys() & larger.keys():
            for axis, sizes in enumerate(zip(now[name].shape, larger[name].shape, strict=False)):
                if sizes == (size, size + 1):
                    found.setdefault(name, {})[axis] = column
    return found
