"""A bound model on the host: the arms' values under draws, and the checks of rows."""

from functools import cached_property
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._numerics import Tree, each
from ppl_bandits.model import support
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.programs import programs_of
from ppl_bandits.model.target import Target

# Lanes times parameters in one call, which bounds NumPy's temporary arrays.
_BLOCK_NUMBERS = 2**17
_REMEMBERED_ROWS = 4096


class Evaluator:
    """`targets` holds host arrays, and `row` has the types in which rows are stored."""

    def __init__(self, model: BoundModel, targets: Target, trusted: bool) -> None:
        self.model, self.targets, density = model, targets, model.density
        self.programs = programs_of(density, each(itemgetter(0), targets.params), trusted)
        self.row = jax.tree.map(self._stored, density.row)
        arms = np.arange(model.n_arms) if model.indices is None else np.array(model.indices)
        self._arms = {"arm": arms.astype(self.row["arm"].dtype)} if "arm" in self.row else {}
        self._rows_repeat = (
            set(self.row) <= {"arm", "reward"} and getattr(self.row["reward"], "shape", None) == ()
        )
        self._lanes = (model.n_arms,)
        self._valid: set[tuple[Any, ...]] = set()

    def _stored(self, leaf: Any) -> Any:
        dtype = self.targets.gamma.dtype if leaf.dtype.kind == "f" else leaf.dtype
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    def params_of(self, posteriors: Any) -> Tree:
        if not (params := self.targets.params):
            return params
        chosen = 0 if self.model.joint else posteriors
        return {name: x[chosen] for name, x in params.items()}

    @cached_property
    def centres(self) -> np.ndarray:
        """The middle of each posterior's prior."""
        (found,) = self.programs.centre((self.model.n_posteriors,), self.targets.params)
        return found.astype(self.targets.gamma.dtype)

    def values(self, z: np.ndarray, request: Tree, more: tuple[int, ...] = ()) -> np.ndarray:
        """The values (..., arm) of draws (..., posterior, parameter).

        A part of `request` is for all draws, or has leading axes that broadcast with (..., arm).
        It may also have `more` axes before those.
        """
        lanes = (*more, *z.shape[:-2], self.model.n_arms)
        return self.programs.value(lanes, self.targets.params, z, request | self._arms)[0]

    def values_of_one(self, z: np.ndarray, request: Tree) -> np.ndarray:
        """As `values` for one draw. The caller keeps NumPy from warning."""
        given = self.targets.params, z, request | self._arms if self._arms else request
        return self.programs.value.unguarded(self._lanes, *given)[0]

    def values_of_many(self, z: np.ndarray, request: Tree) -> np.ndarray:
        """As `values` for one request, in blocks."""
        flat, block = z.reshape(-1, *z.shape[-2:]), self.block(self.model.n_arms)
        parts = [self.values(flat[i : i + block], request) for i in range(0, len(flat), block)]
        return np.concatenate(parts).reshape(*z.shape[:-2], -1)

    def block(self, lanes: int = 1) -> int:
        """How many times `lanes` lanes to evaluate at once."""
        return max(1, _BLOCK_NUMBERS // (lanes * self.model.density.dim))

    def sites(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """The named sites of draws (..., posterior, parameter)."""
        program = self.programs.sites
        return jax.tree.unflatten(program.structure, program(z.shape[:-1], self.targets.params, z))

    @cached_property
    def _points(self) -> np.ndarray:
        offsets = support.offsets(self.model.density.dim).astype(self.centres.dtype)
        return self.centres + offsets[:, None]

    @cached_property
    def _first_points(self) -> list[np.ndarray]:
        return list(self._points[0])

    def passes(self, arm: int, row: Tree) -> bool:
        """A quick test that most valid rows pass. The caller keeps NumPy from warning."""
        # Clicks and counts come again and again.
        key = self._rows_repeat and (arm, row["reward"])
        if key in self._valid:
            return True
        posterior = self.model.posterior_of(arm)
        given = self.params_of(posterior), self._first_points[posterior], row
        if not all(self.programs.examine.unguarded((), *given)[1:]):
            return False
        if key and len(self._valid) < _REMEMBERED_ROWS:
            self._valid.add(key)
        return True

    def faults(self, arms: np.ndarray, rows: Tree) -> tuple[np.ndarray, np.ndarray]:
        """For each row, `VALID` or its fault, and its log likelihood at a fixed point."""
        faults, log_likelihoods = np.full(len(arms), support.VALID, np.int8), []

        def examine(points: np.ndarray, chosen: Any) -> Any:
            posteriors = self.model.posterior_of(arms[chosen])
            given = self.params_of(posteriors), points[:, posteriors]
            lanes = len(points), len(posteriors)
            return self.programs.examine(lanes, *given, each(itemgetter(chosen), rows))

        block = self.block()
        for start in range(0, len(arms), block):
            values, *tests = examine(self._points[:1], slice(start, start + block))
            log_likelihoods.append(values[0])
            if len(doubted := start + np.flatnonzero(support.fault_of(tests) != support.VALID)):
                faults[doubted] = support.fault_of(examine(self._points, doubted)[1:])
        return faults, np.concatenate(log_likelihoods)
