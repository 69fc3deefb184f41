"""Where a joint model's arms lie in it, and whether with more arms it is the same model of those.

If so, arms that have no rows change nothing for the others. A pool can then be kept when an arm is
added, and the model can be given spare arms so that its compiled code serves the next ones too.
"""

from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model import contract, sites
from ppl_bandits.model.analysis import as_rows
from ppl_bandits.model.discrete import SummedOut
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.program import Program
from ppl_bandits.model.programs import Programs

_POINTS = 16


def _entries(run: sites.Run, latents: sites.Latents) -> dict[tuple[str, str], jax.Array]:
    """Each site's value, and its log density entry by entry."""
    found = {("free", name): x for name, x in latents.items()}
    for name, site in sites.log_terms(run, latents)[1].items():
        if name in latents or site["type"] == "deterministic":
            found["value", name] = site["value"]
        if site["type"] == "sample" and not name.endswith("_log_det"):
            law = site["fn"]
            while isinstance(law, (dist.Independent, dist.ExpandedDistribution)):
                law = law.base_dist
            scale = 1 if site["scale"] is None else site["scale"]
            found["density", name] = scale * law.log_prob(site["value"])
    return found


class Layout:
    """The axes of a joint model's entries that run over arms: those that grow with one more.

    It `is_regular` if nothing else changes its shape.
    """

    def __init__(self, programs: Programs) -> None:
        self._programs, density = programs, programs.density
        params, call = programs.value.shapes[0], density.call
        model: Any = call.model if isinstance(call, SummedOut) else call
        size = model.n_arms or max((x.shape[0] for x in params.values()), default=0)
        larger = replace(model, n_arms=model.n_arms and size + 1)
        more = {k: x.update(shape=(size + 1, *x.shape[1:])) for k, x in params.items()}

        def shapes(model: Any, params: Tree, data: Tree) -> Tree:
            run = partial(SummedOut(model) if isinstance(call, SummedOut) else model, params, data)
            return _entries(run, sites.central_latents(run))

        self.axes: dict[tuple[str, str], int] = {}
        now = jax.eval_shape(partial(shapes, model), params, as_rows(density.row, 1))
        try:
            grown = jax.eval_shape(partial(shapes, larger), more, as_rows(density.row, 1))
        except (TypeError, ValueError, KeyError):
            grown = {}  # The model has its number of arms written into it.
        self.is_regular = grown.keys() == now.keys()
        for key in now.keys() & grown.keys():
            sizes = list(zip(now[key].shape, grown[key].shape, strict=False))
            if (size, size + 1) in sizes:
                self.axes[key] = sizes.index((size, size + 1))
            changed_axes = sum(before != after for before, after in sizes)
            if changed_axes != (1 if key in self.axes else 0):
                self.is_regular = False

    @cached_property
    def owners(self) -> np.ndarray:
        """The arm that each entry of `z` belongs to, or -1."""
        parts = [
            np.indices(shape)[axis]
            if (axis := self.axes.get(("free", name))) is not None
            else np.full(shape, -1)
            for name, shape in self._programs.density.latent_shapes
        ]
        return np.concatenate([part.ravel() for part in parts])

    @cached_property
    def _program(self) -> Program:
        density = self._programs.density

        def entries(params: Tree, z: jax.Array, row: Tree) -> Tree:
            found = _entries(density.on_row(params, row), density.unflatten(z))
            return found | {("worth", ""): contract.value(density, params, z, row)}

        return Program(entries, *self._programs.log_likelihood.shapes, is_rough=True)

    def entries(self, arms: int, params: Tree, z: np.ndarray, row: Tree) -> dict[Any, np.ndarray]:
        """Those that are shared or belong to the first `arms` arms, at each of the points `z`."""
        found = jax.tree.unflatten(
            self._program.structure, self._program((len(z),), params, z, row)
        )
        return found | {k: found[k].take(range(arms), axis + 1) for k, axis in self.axes.items()}


layout_of = lru_cache(64)(Layout)


def carried(z: np.ndarray, old: Evaluator, new: Evaluator, arms: int) -> np.ndarray:
    """Chains of the `old` model in the `new` one, with NaN for all but the first `arms` arms."""
    before, after = (layout_of(x.programs).owners < arms for x in (old, new))
    result = np.full((len(z), len(after)), np.nan, z.dtype)
    result[:, after] = z[:, before]
    return result


def agree(old: Evaluator, new: Evaluator, arms: int, row: Tree) -> bool:
    """Whether at some points two models agree on the first `arms` arms, whatever the others are."""
    layouts, density = [layout_of(x.programs) for x in (old, new)], new.model.density
    kept = [layout.owners < arms for layout in layouts]
    if not all(x.is_regular for x in layouts) or kept[0].sum() != kept[1].sum():
        return False
    # Spare arms with a flat prior would be improper for good.
    if density.flat_sites and not kept[1][density.places_of(density.flat_sites)].all():
        return False
    rng = np.random.default_rng(0)
    z, others = (rng.normal(x.centres, 0.5, (_POINTS, len(x.centres[0]))) for x in (old, new))
    others[:, kept[1]] = z[:, kept[0]]
    if "arm" in row:
        row = row | {"arm": rng.integers(arms, size=_POINTS).astype(row["arm"].dtype)}
    before, after = (
        layout.entries(arms, x.params_of(0), points.astype(x.centres.dtype), row)
        for layout, x, points in zip(layouts, (old, new), (z, others), strict=True)
    )
    return before.keys() == after.keys() and all(
        np.allclose(before[key], after[key], 1e-4, 1e-5, equal_nan=True) for key in before
    )
