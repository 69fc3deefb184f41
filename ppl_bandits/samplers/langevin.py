"""The default sampler, and its twin that reads all rows."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import firm_types, on_demand
from ppl_bandits.data.history import History
from ppl_bandits.data.rows import Rows
from ppl_bandits.langevin import pool, tempering
from ppl_bandits.langevin.energy import TracedSource
from ppl_bandits.langevin.pool import Pool
from ppl_bandits.langevin.settings import Settings, first_batch_size
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.pool_draws import Recipe, chain_target, output_noise
from ppl_bandits.samplers.pools import Pools
from ppl_bandits.samplers.protocol import Gamma, Info


@dataclass(frozen=True, kw_only=True)
class ULA(Settings):
    """A weighted pool of Langevin chains for each posterior, whose gradients read all rows.

    Parameters
    ----------
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    output_noise
        Leave the pool on the posterior, and add to each draw normal noise with the posterior's
        covariance divided by `gamma`, as the paper does.
    pool_size
        The number of chains for each posterior, at least 32. The default is 256, and fewer past
        128 parameters.
    max_gradients
        The most gradients that a chain may use in one move.
    plain, steps, step_size, precondition
        Take unadjusted Langevin steps instead, as described in docs/method.md.
    """

    gamma: Gamma = field(default=1.0, compare=False)
    output_noise: bool = False

    def _carried(self, pools: Pools, evaluator: Evaluator, history: History, arms: int) -> Pools:
        """For a joint model that agrees with the pool's own on the first `arms` arms."""
        recipe = self._recipe(evaluator.model.density.dim)
        return pools.carried(recipe, evaluator, history, arms)

    def _first_batch(self, dim: int) -> int | None:
        return None

    def _recipe(self, dim: int) -> Recipe:
        return Recipe(self, self._first_batch(dim), self.output_noise)

    def _on_host(self, evaluator: Evaluator, history: History, entropy: int) -> Pools:
        return Pools.begin(self._recipe(evaluator.model.density.dim), evaluator, history, entropy)

    def _state_bytes(self, dim: int) -> int:
        """A pool's positions, weights and their running sum. Only large data add an anchor."""
        return self.chains(dim) * (dim * jnp.result_type(float).itemsize + 16)

    def _exhausted(self, state: Pool) -> Pool:
        """A state whose next draw comes from a moved pool."""
        return state._replace(life=0 * state.life)

    def init(self, key: jax.Array, target: Target) -> Pool:
        """A pool that its first draw will start. See `pb.Sampler`."""
        z = jnp.zeros((self.chains(target.dim), target.dim))
        return firm_types(Pool.unstarted(z, self._recipe(target.dim).first_batch))

    def observe(self, key: jax.Array, state: Pool, target: Target, rows: Rows, new: Rows) -> Pool:
        """The pool weighed by one new row. Any more wait for its next draw. See `pb.Sampler`."""
        target, (data, counts) = (
            chain_target(target, self.output_noise),
            new.take(jnp.zeros(1, int)),
        )
        terms = jax.vmap(target.log_likelihood, (0, None))(state.chains.z, data)[:, 0]
        allowed = (state.rows == rows.size - 1) & pool.can_be_weighed(state, target.density)
        weighed = pool.weighed(state, target.gamma * counts[0] * terms, rows.size, allowed)
        return weighed._replace(rows=weighed.rows.astype(state.rows.dtype))

    def draw(
        self, key: jax.Array, state: Pool, target: Target, rows: Rows
    ) -> tuple[Pool, jax.Array, Info]:
        """One chain, picked by weight, after any move that is due. See `pb.Sampler`."""
        recipe = self._recipe(target.dim)
        given = jax.random.key_data(key), chain_target(target, self.output_noise), rows
        settled = partial(_settled, recipe, jax.random.key_impl(key))
        state = on_demand(pool.needs_settling(state, rows.size), settled, state, *given)
        chain = jnp.sum(state.cumulative[:-1] <= jax.random.uniform(key))
        z = state.chains.z[chain]
        if self.output_noise:
            z += output_noise(jax.random.fold_in(key, 1), state, 1)[0] / jnp.sqrt(target.gamma)
        effort = state.chains.effort._replace(diverged=state.chains.effort.diverged[chain])
        return state._replace(life=state.life - 1), z, recipe.info(effort)


def _settled(
    recipe: Recipe, generator: Any, state: Pool, words: jax.Array, target: Target, rows: Rows
) -> Pool:
    key = jax.random.fold_in(jax.random.wrap_key_data(words, impl=generator), 2)
    source = TracedSource(target, rows)
    settled = tempering.settle(key, state, source, recipe.settings, recipe.first_batch)
    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), state, settled)


@dataclass(frozen=True, kw_only=True)
class SGLD(ULA):
    """The default sampler: a weighted pool of Langevin chains, with stochastic gradients.

    It keeps the warm start of Mazumdar et al. (2020), in a resample-move pool (Gilks and Berzuini
    2001). On large data its gradients read a batch of rows and a control variate. Each batch is
    audited against all rows, and grows until it passes.

    Parameters
    ----------
    batch_size
        The first size to try: by default 16 rows for each parameter, from 32 to 512.
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    output_noise
        Leave the pool on the posterior, and add normal noise to each draw with the posterior's
        covariance divided by `gamma`, as the paper does.
    pool_size
        The number of chains for each posterior, at least 32. The default is 256, and fewer past 128
        parameters.
    max_gradients
        The most gradients that a chain may use in one move.
    plain
        Take unadjusted Langevin steps instead of Metropolis-tested trajectories.
    steps, step_size
        The number and size of plain steps in a move.
    precondition
        Whether plain steps are whitened. If not, `step_size` is in the model's own units.

    Examples
    --------
    >>> sampler = pb.samplers.SGLD(pool_size=1024)
    >>> agent = pb.Agent(pb.families.Gaussian(), 2, sampler=sampler)
    """

    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            _options.whole_number("batch_size", self.batch_size, 2)

    def _first_batch(self, dim: int) -> int | None:
        return first_batch_size(self.batch_size, self.chains(dim), dim)
