"""The small functions of a model that a live agent calls, each traced when it is first needed."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model import contract, support
from ppl_bandits.model.columns import Columns
from ppl_bandits.model.program import Program
from ppl_bandits.model.target import Density, Target, row_log_likelihood
from ppl_bandits.model.tracing.flow import outputs_reading


class Programs:
    """Each takes one posterior's `params`, and then a draw `z` and a row, if it needs them."""

    def __init__(self, density: Density, shapes: Any, precision: Any) -> None:
        self.density, self._key = density, (shapes, precision)
        self._params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in shapes}
        self._z = jax.ShapeDtypeStruct((density.dim,), precision)
        self._requirements: dict[str, Program] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # It keeps its precision, whatever that of the thread that unpickles it.
        return _shared, (self.density, *self._key)

    def _program(
        self, function: Callable[..., Tree], *shapes: Tree, is_rough: bool = False
    ) -> Program:
        return Program(function, self._params, *shapes, is_rough=is_rough)

    def _target(self, params: Tree) -> Target:
        return Target(self.density, params, jnp.ones(()))

    @cached_property
    def centre(self) -> Program:
        return self._program(lambda params: self._target(params).prior_centre(), is_rough=True)

    @cached_property
    def log_prior(self) -> Program:
        return self._program(lambda p, z: self._target(p).log_prior(z), self._z, is_rough=True)

    def _of_request(self, function: Callable[..., jax.Array]) -> Program:
        """Its row has no reward, and no position: an arm is judged as though it stood first."""

        def completed(params: Tree, z: jax.Array, row: Tree) -> jax.Array:
            blank = self.density.placeholder()
            if "position" in blank:
                blank["position"] = jnp.zeros_like(blank["position"])
            return function(params, z, blank | row)

        return self._program(completed, self._z, as_request(self.density.row))

    @cached_property
    def value(self) -> Program:
        return self._of_request(partial(contract.value, self.density))

    def requirement(self, name: str) -> Program:
        """The margin by which it is met."""
        if name not in self._requirements:
            contract.check_requirement(self.density, name, self._params)
            margin = partial(contract.margin, self.density, name)
            self._requirements[name] = self._of_request(margin)
        return self._requirements[name]

    @cached_property
    def log_likelihood(self) -> Program:
        of_row = partial(row_log_likelihood, self.density)
        return self._program(of_row, self._z, self.density.row)

    @cached_property
    def of_requests(self) -> Columns:
        return Columns(self.value)

    @cached_property
    def of_rows(self) -> Columns:
        return Columns(self.log_likelihood)

    def reads(self, column: str, requirement: str | None) -> bool:
        """Whether anything depends on a column, such as "context['age']", or on a part of it."""
        found = self.of_rows.reads | self.of_requests.reads
        if requirement is not None:
            found |= Columns(self.requirement(requirement)).reads
        return any(name.startswith(column) for name in found)

    @cached_property
    def examine(self) -> Program:
        examine = partial(support.examine, self.density)
        return self._program(examine, self._z, self.density.row)

    @cached_property
    def sites(self) -> Program:
        """The latents, and the deterministic sites that read no data, by name."""
        density, latents = self.density, dict(self.density.latent_shapes)

        def record(row: Tree, params: Tree, z: jax.Array) -> dict[str, jax.Array]:
            return {
                name: jnp.asarray(site["value"])
                for name, site in density.trace(params, z, row)[1].items()
                if name in latents or (site["type"] == "deterministic" and name != "value")
            }

        def without_data(params: Tree, z: jax.Array) -> dict[str, jax.Array]:
            reads_data = outputs_reading(record, density.row, params, z)
            found = record(density.placeholder(), params, z)
            return {name: value for name, value in found.items() if not reads_data[name]}

        return self._program(without_data, self._z)


def as_request(row: Tree) -> Tree:
    """The parts of a row that are known before its arm is chosen, and that arm."""
    return {name: x for name, x in row.items() if name not in ("reward", "position")}


def programs_of(density: Density, params: Tree) -> Programs:
    """Agents on the same model share them."""
    canonical = jax.dtypes.canonicalize_dtype
    shapes = tuple((name, x.shape, canonical(x.dtype)) for name, x in sorted(params.items()))
    return _shared(density, shapes, canonical(float))


@lru_cache(256)
def _shared(density: Density, shapes: Any, precision: Any) -> Programs:
    return Programs(density, shapes, precision)
