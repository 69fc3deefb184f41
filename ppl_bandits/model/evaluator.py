"""A bound model on the host: the arms' values under draws, and the checks of rows."""

from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.model import support
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.program import Program
from ppl_bandits.model.programs import programs_of
from ppl_bandits.model.target import Target, params_of

# Lanes times parameters in one call, which bounds NumPy's temporary arrays.
_BLOCK_NUMBERS = 2**17
_BLOCK_OPERATIONS = 2**23
_REMEMBERED_ROWS = 4096
_GROUPS = 32
# The rows of a sparse model are examined in calls of two lengths, the shorter for live decisions.
FEW_ROWS, _EXAMINED_TOGETHER = 16, 1024


class Evaluator:
    """`targets` holds host arrays, and `params_as_given` has their constants with every digit.

    `row` has the types in which the model gets a row, and `full_row` those that lose no digit.
    """

    def __init__(self, model: BoundModel, targets: Target, params_as_given: Tree) -> None:
        self.model, self.targets, density = model, targets, model.density
        self._params_as_given = params_as_given
        self.programs = programs_of(density, each(itemgetter(0), targets.params))
        self.params_of = partial(params_of, targets)
        self.row = _with_floats(density.row, targets.gamma.dtype)
        self.full_row = _with_floats(density.row, np.float64)
        arms = np.arange(model.n_arms) if model.indices is None else np.array(model.indices)
        self._arms = {"arm": arms.astype(self.row["arm"].dtype)} if "arm" in self.row else {}
        self._rows_repeat = (
            set(self.row) <= {"arm", "reward"} and getattr(self.row["reward"], "shape", None) == ()
        )
        self._valid: set[tuple[Any, ...]] = set()

    def rounded(self, rows: Tree, like: Tree = None) -> Tree:
        """One row or several, or some parts of them, in the types in which the model gets them."""
        found, like = dict(rows), like or self.row
        for name, x in rows.items():
            if type(x) is dict:
                found[name] = self.rounded(x, like[name])
            elif x.dtype is not (dtype := like[name].dtype):
                found[name] = x.astype(dtype, copy=False) if x.ndim else dtype.type(x)
        return found

    @cached_property
    def in_float64(self) -> "Evaluator":
        """To compare with. It is to be made and used only while JAX computes in float64."""
        density = self.model.density
        density = replace(density, row_leaves=_with_floats(density.row_leaves, np.float64))
        params = self._params_as_given
        targets = Target(density, params, self.targets.gamma.astype(float))  # type: ignore[arg-type]
        return Evaluator(replace(self.model, density=density), targets, params)

    @cached_property
    def centres(self) -> np.ndarray:
        """The middle of each posterior's prior."""
        (found,) = self.programs.centre((self.model.n_posteriors,), self.targets.params)
        return found.astype(self.targets.gamma.dtype, copy=False)

    @cached_property
    def alike(self) -> np.ndarray:
        """For each posterior, the first that has its prior and may share a store of draws with it.

        Those with one prior are dealt into several such groups, so that many arms are not confined
        to one store's few hundred values.
        """
        columns = [self.targets.gamma, *self.targets.params.values()]
        table = np.hstack([x.reshape(len(x), -1).astype(float) for x in columns])
        # As bytes, which sort far sooner than rows of numbers do.
        rows = np.ascontiguousarray(table + 0.0).view(f"V{table[0].nbytes}").ravel()
        kinds = np.unique(rows, return_inverse=True)[1]
        order = np.argsort(kinds, kind="stable")
        starts = np.searchsorted(kinds[order], kinds[order])
        found = np.empty_like(order)
        found[order] = order[starts + (np.arange(len(order)) - starts) % _GROUPS]
        return found

    def values(
        self, z: np.ndarray, request: Tree, more: tuple[int, ...] = (), arms: Any = None
    ) -> np.ndarray:
        """The values (..., arm) of draws (..., posterior, parameter), for some `arms` or all.

        `z` has only those arms' posteriors, but an `arm_context` has an entry for every arm. A part
        of `request` is for all draws, or has leading axes that broadcast with (..., arm). It may
        also have `more` axes before those.
        """
        with np.errstate(all="ignore"):
            return self.unguarded_values(z, request, more, arms)

    def unguarded_values(
        self, z: np.ndarray, request: Tree, more: tuple[int, ...] = (), arms: Any = None
    ) -> np.ndarray:
        """The same, for a caller that keeps NumPy from warning."""
        return self._over_arms(self.programs.value, z, request, more, arms)

    @np.errstate(all="ignore")
    def margins(
        self, site: str, z: np.ndarray, request: Tree, more: tuple[int, ...] = (), arms: Any = None
    ) -> np.ndarray:
        """As `values`, for the margin by which the requirement in a site holds, if above 0."""
        return self._over_arms(self.programs.requirement(site), z, request, more, arms)

    def _over_arms(
        self, program: Program, z: np.ndarray, request: Tree, more: tuple[int, ...], arms: Any
    ) -> np.ndarray:
        params, count = self.targets.params, self.model.n_arms
        if self._arms:
            request = request | self._arms
        if arms is not None:
            params, count = params if self.model.joint else self.params_of(arms), len(arms)
            request = {name: self._of_arms(name, x, arms) for name, x in request.items()}
        return program.unguarded((*more, *z.shape[:-2], count), params, z, request)[0]

    def _of_arms(self, name: str, part: Tree, arms: np.ndarray) -> Tree:
        if name == "context":
            return part
        return jax.tree.map(lambda x, one: x.take(arms, -1 - one.ndim), part, self.row[name])

    def index_of(self, arms: Any) -> Any:
        """The numbers by which a joint model knows some arms."""
        return self._arms["arm"][arms]

    def values_of_many(self, z: np.ndarray, request: Tree, arms: Any = None) -> np.ndarray:
        """As `values` for one request, in blocks."""
        flat = z.reshape(-1, *z.shape[-2:])
        block = self.draws_at_once(self.model.n_arms if arms is None else len(arms))
        starts = range(0, len(flat), block)
        parts = [self.values(flat[i : i + block], request, (), arms) for i in starts]
        return np.concatenate(parts).reshape(*z.shape[:-2], -1)

    def block(self, lanes: int = 1) -> int:
        """How many times `lanes` lanes to evaluate at once."""
        return max(1, _BLOCK_NUMBERS // (lanes * self.model.density.dim))

    def draws_at_once(self, arms: int) -> int:
        """The same for the values of so many arms, which in a joint model share their draw."""
        density = self.model.density
        if not (self.model.joint and self.programs.value.is_translated):
            return self.block(arms)
        return max(self.block(arms), _BLOCK_OPERATIONS // (arms * density.row_work + density.dim))

    def sites(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """The named sites of draws (..., posterior, parameter)."""
        program = self.programs.sites
        return jax.tree.unflatten(program.structure, program(z.shape[:-1], self.targets.params, z))

    @cached_property
    def _offsets(self) -> np.ndarray:
        return support.offsets(self.model.density.dim).astype(self.centres.dtype)

    @cached_property
    def _first_points(self) -> list[np.ndarray]:
        if self.targets.params:
            return list(self.centres + self._offsets[0])
        return [self.centres[0] + self._offsets[0]] * len(self.centres)

    def passes(self, arm: int, row: Tree) -> bool:
        """A quick test that most valid rows pass. The caller keeps NumPy from warning."""
        # Clicks and counts come again and again.
        key = self._rows_repeat and (arm, row["reward"])
        if key in self._valid:
            return True
        if self.model.density.is_sparse:
            return False
        posterior, columns = self.model.posterior_of(arm), self.programs.of_rows
        given = self.params_of(posterior), self._first_points[posterior], self.rounded(row)
        if not all(self.programs.examine.unguarded((), *given, varying=())[1:]):
            return False
        if columns.lookups and columns.stray((), *given):
            return False
        if key and len(self._valid) < _REMEMBERED_ROWS:
            self._valid.add(key)
        return True

    @np.errstate(all="ignore")
    def all_pass(self, arms: np.ndarray, rows: Tree) -> bool:
        """The same for a few rows, but for their indices."""
        if self.model.density.is_sparse or len(arms) > self.block():
            return False
        owners = self.model.posterior_of(arms)
        given = self.params_of(owners), self.centres[owners] + self._offsets[0], rows
        return all(test.all() for test in self.programs.examine.unguarded(arms.shape, *given)[1:])

    def faults(self, arms: np.ndarray, rows: Tree) -> tuple[np.ndarray, np.ndarray]:
        """For each row, `VALID` or its fault, and its log likelihood at a fixed point."""
        faults, log_likelihoods = np.full(len(arms), support.VALID, np.int8), np.zeros(len(arms))
        owners, block = self.model.posterior_of(arms), self.block()

        def examine(offsets: np.ndarray, chosen: Any) -> Any:
            posteriors = owners[chosen]
            given = self.params_of(posteriors), self.centres[posteriors] + offsets[:, None]
            lanes = len(offsets), len(posteriors)
            return self.programs.examine(lanes, *given, each(itemgetter(chosen), rows))

        def together(chosen: np.ndarray) -> Any:
            length = FEW_ROWS if len(chosen) <= FEW_ROWS else _EXAMINED_TOGETHER
            own, padded = owners[chosen[0]], np.resize(chosen, length)
            given = self.params_of(own), self._first_points[own], each(itemgetter(padded), rows)
            found = support.examine_together(self.model.density, *given)
            return [np.asarray(x)[None, : len(chosen)] for x in found]

        if self.model.density.is_sparse:
            groups = (np.flatnonzero(owners == own) for own in np.unique(owners))
            parts = ((x, together(x)) for group in groups for x in _cut(group, _EXAMINED_TOGETHER))
        else:
            parts = ((x, examine(self._offsets[:1], x)) for x in _cut(np.arange(len(arms)), block))
        for chosen, (values, *tests) in parts:
            log_likelihoods[chosen] = values[0]
            for doubted in _cut(chosen[support.fault_of(tests) != support.VALID], block):
                faults[doubted] = support.fault_of(examine(self._offsets, doubted)[1:])
        return faults, log_likelihoods

    def stray_row(self, arms: np.ndarray, rows: Tree) -> tuple[int, str] | None:
        """The first row that gives an index out of range, and what is wrong with it."""
        if not (columns := self.programs.of_rows).lookups:
            return None
        for chosen in _cut(np.arange(len(arms)), 2**16):
            # Any arm's parameters show whether an index matters.
            given = self.params_of(self.model.posterior_of(arms[chosen])), self._first_points[0]
            if found := columns.stray(chosen.shape, *given, each(itemgetter(chosen), rows)):
                return int(chosen[found[0]]), found[1]
        return None

    def stray_request(self, request: Tree, *decisions: int) -> tuple[int, str] | None:
        """The same for requests, whose leading axes broadcast with (*decisions, arm)."""
        if not (columns := self.programs.of_requests).lookups:
            return None
        given = self.targets.params, self._first_points[0], request | self._arms
        found = columns.stray((*decisions, self.model.n_arms), *given)
        return found and (found[0][0] if decisions else 0, found[1])

    def keeps_nan(self, column: str) -> bool:
        """Whether the model itself tests a column, such as "context['age']", for NaN."""
        return column in self.programs.of_rows.tested_for_nan


def _with_floats(row: Tree, dtype: Any) -> Tree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, dtype if x.dtype.kind == "f" else x.dtype), row
    )


def _cut(places: np.ndarray, length: int) -> list[np.ndarray]:
    return [places[start : start + length] for start in range(0, len(places), length)]
