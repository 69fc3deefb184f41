"""Where a joint model's arms lie in it, and whether with more arms it is the same model of those.

If so, arms that have no rows change nothing for the others. A pool can then be kept when an arm is
added, and the model can be given spare arms so that its compiled code serves the next ones too.
If it also treats its arms alike, they can be renumbered, which frees the places of forgotten ones.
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
from ppl_bandits.model.programs import Programs, as_request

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

    The model is told of `size` arms. It `is_regular` if nothing else changes its shape.
    """

    def __init__(self, programs: Programs) -> None:
        self._programs, density = programs, programs.density
        params, call = programs.value.shapes[0], density.call
        model: Any = call.model if isinstance(call, SummedOut) else call
        size = model.n_arms or max((x.shape[0] for x in params.values()), default=0)
        self.size = size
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

    def places(self, arms: np.ndarray) -> np.ndarray:
        """Those in `z` that are shared or belong to some arms, which are taken in this order."""
        density, parts = self._programs.density, []
        for name, site in density.unflatten(np.arange(density.dim)).items():  # type: ignore[arg-type]
            axis = self.axes.get(("free", name))
            parts.append(np.ravel(site if axis is None else site.take(arms, axis)))
        return np.concatenate(parts)

    def places_of(self, arm: int) -> np.ndarray:
        """Those that belong to one arm alone."""
        return np.setdiff1d(self.places(np.array([arm])), self.places(np.zeros(0, int)))

    @cached_property
    def _program(self) -> Program:
        density = self._programs.density

        def entries(params: Tree, z: jax.Array, row: Tree) -> Tree:
            found = _entries(density.on_row(params, row), density.unflatten(z))
            return found | {("worth", ""): contract.value(density, params, z, row)}

        return Program(entries, *self._programs.log_likelihood.shapes, is_rough=True)

    def entries(self, arms: np.ndarray, params: Tree, z: np.ndarray, row: Tree) -> Tree:
        """Those that are shared or belong to some arms, at each of the points `z`.

        Each point has a row of another of those arms. At the first, all their values count too.
        """
        request = as_request(row)
        if "arm" in row:
            spread = np.linspace(0, len(arms) - 1, len(z)).astype(int)
            request["arm"] = arms.astype(row["arm"].dtype)
            row = row | {"arm": request["arm"][spread]}
        found = jax.tree.unflatten(
            self._program.structure, self._program((len(z),), params, z, row)
        )
        found |= {k: found[k].take(arms, axis + 1) for k, axis in self.axes.items()}
        found["values", ""] = self._programs.value(arms.shape, params, z[0], request)[0]
        return found


layout_of = lru_cache(64)(Layout)


def carried(z: np.ndarray, old: Evaluator, new: Evaluator, kept: np.ndarray) -> np.ndarray:
    """Chains of the `old` model in the `new` one, whose first arms are those `kept`.

    The entries of its other arms are NaN.
    """
    places = layout_of(new.programs).places(np.arange(len(kept)))
    result = np.full((len(z), new.model.density.dim), np.nan, z.dtype)
    result[:, places] = z[:, layout_of(old.programs).places(kept)]
    return result


def agree(old: Evaluator, new: Evaluator, kept: np.ndarray, row: Tree) -> bool:
    """Whether the arms `kept` of one model are as the first of another, whatever the others are."""
    return _agree(old, new, kept, new.params_of(0), row)


def treats_arms_alike(evaluator: Evaluator, row: Tree) -> bool:
    """Whether an arm's index means nothing to the model, beyond picking its own entries."""
    layout, params = layout_of(evaluator.programs), evaluator.params_of(0)
    shuffled = np.random.default_rng(0).permutation(layout.size)
    # One cycle, so that every arm gets another index.
    order = np.roll(shuffled, 1)[shuffled.argsort()]
    return layout.size > 0 and _agree(
        evaluator, evaluator, order, {name: x[order] for name, x in params.items()}, row
    )


def _agree(old: Evaluator, new: Evaluator, kept: np.ndarray, params: Tree, row: Tree) -> bool:
    """At some points. `params` are the constants of the `new` model."""
    ours, theirs, density = layout_of(old.programs), layout_of(new.programs), new.model.density
    first = np.arange(len(kept))
    sources, places = ours.places(kept), theirs.places(first)
    if not (ours.is_regular and theirs.is_regular and len(sources) == len(places)):
        return False
    # Spare arms with a flat prior would be improper for good.
    if density.flat_sites and not np.isin(density.places_of(density.flat_sites), places).all():
        return False
    rng = np.random.default_rng(0)
    z, others = (
        rng.normal(x.centres, 0.5, (_POINTS, len(x.centres[0]))).astype(x.centres.dtype)
        for x in (old, new)
    )
    others[:, places] = z[:, sources]
    before = ours.entries(kept, old.params_of(0), z, row)
    after = theirs.entries(first, params, others, row)
    return before.keys() == after.keys() and all(
        np.allclose(before[key], after[key], 1e-4, 1e-5, equal_nan=True) for key in before
    )
