"""One chain of the kernel, with the mass matrix, step size and batch that a pool has found."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._arrays import Array, Random, fold_in, namespace, while_loop
from ppl_bandits._utils._numerics import Tree, zeros_like
from ppl_bandits.data.history import History
from ppl_bandits.data.rows import Rows, rows_of, stretch
from ppl_bandits.langevin import centring, estimator, modes, pool, tempering
from ppl_bandits.langevin.centring import Centring
from ppl_bandits.langevin.energy import ENERGY, Chains, Evaluate, Source, Span, TracedSource
from ppl_bandits.langevin.estimator import Estimate
from ppl_bandits.langevin.host_source import HostSource
from ppl_bandits.langevin.modes import Modes
from ppl_bandits.langevin.move import fitted
from ppl_bandits.langevin.preconditioner import Preconditioner
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.langevin.trajectory import Transition
from ppl_bandits.model.programs import programs_of
from ppl_bandits.model.target import Target

_CHUNK = 256


class Tuning(NamedTuple):
    """`z` is the pool's chains, and `highest` the highest energy among them."""

    z: Array
    highest: Any
    centring: Centring
    mass: Preconditioner | Modes
    estimate: Estimate
    step: Any
    trajectories: Any
    problems: Any


def _tuning(random: Random, source: Source, settings: Settings, first_batch: int | None) -> Tuning:
    xp, target = namespace(source.size), source.target
    unstarted = pool.Pool.unstarted(
        xp.zeros((settings.chains(target.dim), target.dim), target.gamma.dtype), first_batch
    )
    # The plain steps of a chain that is itself under study should not spoil its start.
    adjusted = Settings(max_gradients=settings.max_gradients, pool_size=settings.pool_size)
    settled = tempering.settle(random, unstarted, source, adjusted, first_batch, thorough=True)
    if xp is np:
        settled = tempering.with_modes_sought(random, settled, source, adjusted, first_batch)
    z, effort = settled.chains.z, settled.chains.effort
    estimate = tempering.estimate_of(settled, source, first_batch)
    chains = Chains(z.astype(float), estimator.energy_of(source, [(estimate, 1.0)], 1.0)(z))
    highest, trajectories = chains.at[:, ENERGY].max(), 1
    centres: Centring = {}
    if not settings.takes_plain_steps:
        centres, chains = centring.fitted(target, chains, settled.weights)
        trajectories = xp.maximum(effort.trajectories, 1)
    mass, _ = fitted(chains, settled.weights, float(xp.finfo(z.dtype).eps), settings)
    return Tuning(z, highest, centres, mass, estimate, effort.step, trajectories, effort.problems)


@partial(jax.jit, static_argnums=(0, 1))
def tuned(settings: Settings, first_batch: int | None, target: Target, rows: Rows) -> Tuning:
    """It depends on the data, and on no chain's key."""
    return _tuning(jax.random.key(0), TracedSource(target, rows), settings, first_batch)


@np.errstate(all="ignore")
def tuned_on_host(
    target: Target, data: Tree, settings: Settings, first_batch: int | None
) -> tuple[Tuning, Rows]:
    """The same, with the only rows that its estimate reads."""
    data, row = jax.tree.map(np.asarray, data), target.density.row
    size = len(jax.tree.leaves(data)[0])
    data = jax.tree.map(lambda x, leaf: x.astype(leaf.dtype, copy=False), data, row)
    history = History.empty(row, 1, True).appended(np.zeros(size, int), data, np.ones(size, int))
    source = HostSource(programs_of(target.density, {}), target, history, 0)
    found = _tuning(np.random.default_rng(0), source, settings, first_batch)
    places, weights = found.estimate.rows
    estimate = found.estimate._replace(rows=Span(0, len(places), len(places)))
    chosen, weights = jax.device_put((history.take(places)[0], weights))
    return found._replace(estimate=estimate), stretch(chosen, weights, 0, len(places), size)


def untuned(target: Target, settings: Settings, first_batch: int | None) -> Tuning:
    """Zeros in the shapes that `tuned` gives."""
    z, resolution = jnp.zeros((settings.chains(target.dim), target.dim)), 0.0
    chains = Chains(z, jnp.zeros((len(z), 2 + target.dim)))
    mass = zeros_like(jax.eval_shape(lambda: fitted(chains, z[:, 0], resolution, settings)[0]))
    count, zero = jnp.int32(0), z[0, 0]
    source = TracedSource(target, rows_of(jnp.zeros(1)))
    estimate = estimator.exact(source, 0, 0, first_batch is not None)
    centres = {} if settings.takes_plain_steps else centring.unfitted(target)
    return Tuning(z, zero, centres, mass, estimate, zero, count, count)


def _energy(tuning: Tuning, target: Target, rows: Rows) -> Evaluate:
    return estimator.energy_of(TracedSource(target, rows, _CHUNK), [(tuning.estimate, 1.0)], 1.0)


def started(
    key: jax.Array, tuning: Tuning, target: Target, rows: Rows, placed: jax.Array, z: jax.Array
) -> jax.Array:
    """`z` if it was `placed` in the posterior's bulk, and otherwise one of the pool's chains."""
    is_typical = _energy(tuning, target, rows)(z[None])[0, ENERGY] <= tuning.highest
    return jnp.where(placed & is_typical, z, jax.random.choice(key, tuning.z))


def draw(
    key: jax.Array, tuning: Tuning, target: Target, rows: Rows, z: jax.Array, settings: Settings
) -> Transition:
    """As many transitions as took the pool to independent draws."""
    centres, resolution = tuning.centring, float(jnp.finfo(z.dtype).eps)
    evaluate = centring.energy_in(target, centres, _energy(tuning, target, rows))

    def step(carry: tuple[Any, Transition]) -> tuple[Any, Transition]:
        count, (chains, accept_prob, diverged, gradients) = carry
        given = evaluate, tuning.mass, chains, tuning.step, settings, resolution
        done = modes.transition(fold_in(key, count), *given)
        accept_prob += done.accept_prob / tuning.trajectories
        totals = accept_prob, diverged | done.diverged, gradients + done.gradients
        return count + 1, Transition(done.chains, *totals)

    w = centring.standardised(target, centres, z)[None]
    start = Transition(Chains(w, evaluate(w)), jnp.zeros(1), jnp.zeros(1, bool), 1)
    done = while_loop(jnp, lambda carry: carry[0] < tuning.trajectories, step, (0, start))[1]
    return done._replace(chains=centring.restored(target, centres, done.chains))
