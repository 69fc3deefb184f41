"""Independent draws from a family's closed-form posterior."""

from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import RunningSum
from ppl_bandits.data.history import MAX_OBSERVATIONS
from ppl_bandits.data.rows import Rows
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.capabilities import Capabilities
from ppl_bandits.samplers.closed_forms import ClosedForms, State, family_of, is_unresolved
from ppl_bandits.samplers.protocol import Gamma, Info


@dataclass(frozen=True, kw_only=True)
class Exact:
    """The exact posterior of a family. A live agent computes it in NumPy, in float64.

    Parameters
    ----------
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    """

    gamma: Gamma = field(default=1.0, compare=False)

    _capabilities: ClassVar = Capabilities(
        begin=ClosedForms.begin,
        precision=np.float64,
        most_observations=MAX_OBSERVATIONS,
        forgets_rows=True,
    )

    def init(self, key: jax.Array, target: Target) -> State:
        """The prior's hyper-parameters. See `pb.Sampler`."""
        family, row = family_of(target.density), target.density.placeholder()
        one_row = jax.tree.map(itemgetter(None), row)
        sums = RunningSum.like(family.statistics(target.params, one_row, jnp.zeros(1), row))
        return State(sums, family.update(target.params, sums.value, row, target.gamma))

    def observe(self, key: jax.Array, state: State, target: Target, rows: Rows, new: Rows) -> State:
        """With the sufficient statistics of `new` added. See `pb.Sampler`."""
        family = family_of(target.density)
        first = jax.tree.map(itemgetter(0), rows.take(jnp.zeros(1, jnp.int32))[0])
        sums = state.sums.add(new.sum(partial(family.statistics, target.params, first=first), 16))
        return State(sums, family.update(target.params, sums.value, first, target.gamma))

    def draw(
        self, key: jax.Array, state: State, target: Target, rows: Rows
    ) -> tuple[State, jax.Array, Info]:
        """An independent draw. See `pb.Sampler`."""
        posterior = family_of(target.density).posterior(state.hyper)
        return state, posterior.sample(key), {"unresolved": is_unresolved(posterior)}
