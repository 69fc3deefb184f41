"""Independent draws from a family's closed-form posterior."""

from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._numerics import RunningSum, Tree, spacing
from ppl_bandits.errors import ModelError
from ppl_bandits.families.base import Family
from ppl_bandits.langevin.engine import MAX_GRAININESS
from ppl_bandits.model.rows import Rows
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.protocol import Gamma, Info


class _State(NamedTuple):
    sums: RunningSum
    hyper: Tree


def find_family(target: Target) -> type[Family] | None:
    return Family.of(getattr(target._density.call, "function", None))


def _family_of(target: Target) -> type[Family]:
    if family := find_family(target):
        return family
    raise ModelError(
        'sampler="exact" needs a model from pb.families, since a NumPyro function does not know '
        'its own posterior. Use a family, or the default sampler, or sampler="nuts".'
    )


@dataclass(frozen=True, kw_only=True)
class Exact:
    """The exact posterior of a family, raised to the power `gamma`."""

    gamma: Gamma = field(default=1.0, compare=False)

    def init(self, key: jax.Array, target: Target) -> _State:
        family, row = _family_of(target), target._density.placeholder()
        one_row = jax.tree.map(itemgetter(None), row)
        sums = RunningSum.like(family.statistics(target.params, one_row, jnp.zeros(1), row))
        return _State(sums, family.update(target.params, sums.value, row, target.gamma))

    def observe(
        self, key: jax.Array, state: _State, target: Target, rows: Rows, new: Rows
    ) -> _State:
        family = _family_of(target)
        first = jax.tree.map(itemgetter(0), rows.take(jnp.zeros(1, jnp.int32))[0])
        sums = state.sums.add(new.sum(partial(family.statistics, target.params, first=first), 16))
        return _State(sums, family.update(target.params, sums.value, first, target.gamma))

    def draw(
        self, key: jax.Array, state: _State, target: Target, rows: Rows
    ) -> tuple[_State, jax.Array, Info]:
        posterior = _family_of(target).posterior(state.hyper)
        unresolved = jnp.any(spacing(posterior.centre) > MAX_GRAININESS * posterior.sd)
        return state, posterior.sample(key), {"unresolved": unresolved}
