"""One compiled chain of the kernel, with the mass matrix, step size and batch of a `Tuning`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import RunningSum, Tree
from ppl_bandits.kernels.tuning import TILE, Tuning
from ppl_bandits.langevin import centring, energy, modes, trajectory
from ppl_bandits.langevin.energy import ENERGY, Chains, Evaluate
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.langevin.trajectory import Leapfrog, Transition
from ppl_bandits.model.target import Target


def _energy(tuning: Tuning, target: Target, data: Tree) -> Evaluate:
    """For a batch of one pool that has one chain."""
    rows, size = tuning.rows, len(jax.tree.leaves(data)[0])
    tile = min(max(energy.tile_length(target.density), TILE), size)
    count = jnp.where(rows.reads_all, size, rows.count)

    def tile_of_rows(number: jax.Array) -> tuple[Tree, jax.Array]:
        numbers = number * tile + jnp.arange(tile)
        own = jnp.minimum(numbers, count - 1)
        places = jnp.where(rows.reads_all, own, jnp.take(rows.places, own, mode="clip"))
        weights = jnp.where(rows.reads_all, 1, jnp.take(rows.weights, own, mode="clip"))
        return jax.tree.map(lambda x: jnp.asarray(x)[places], data), weights * (numbers < count)

    def evaluate(z: jax.Array) -> jax.Array:
        def add(number: jax.Array, total: RunningSum) -> RunningSum:
            return total.add(energy.of_rows(target, z[0], *tile_of_rows(number)))

        of_prior = energy.of_prior(target, z[0], 1.0)
        tiles = (count + tile - 1) // tile
        total = of_prior + jax.lax.fori_loop(0 * tiles, tiles, add, RunningSum.like(of_prior)).value
        return (total if tuning.control is None else total + tuning.control(z[0]))[None]

    return evaluate


def started(
    key: jax.Array, tuning: Tuning, target: Target, data: Tree, placed: jax.Array, z: jax.Array
) -> jax.Array:
    """`z` if it was `placed` in the posterior's bulk, and otherwise one of the pool's chains."""
    is_typical = _energy(tuning, target, data)(z[None, :, None])[0, ENERGY, 0] <= tuning.highest
    return jnp.where(placed & is_typical, z, jax.random.choice(key, tuning.z, axis=1))


def draw(
    key: jax.Array, tuning: Tuning, target: Target, data: Tree, z: jax.Array, settings: Settings
) -> tuple[jax.Array, jax.Array, Transition]:
    """The position and its energy after as many transitions as took the pool to independent draws.

    The last result adds those transitions up.
    """
    centres, resolution = tuning.centring, float(jnp.finfo(z.dtype).eps)
    evaluate = jax.jit(centring.traced_energy(target, centres, _energy(tuning, target, data)))
    leapfrog = Leapfrog(tuning.steps, tuning.step_size, jnp.zeros((1, 1)), resolution)

    def transition(key: jax.Array, chains: Chains) -> Transition:
        def run(kernel: Any, mass: Any) -> Transition:
            done = kernel(key, evaluate, mass, chains, leapfrog, settings)
            return done._replace(gradients=jnp.int32(done.gradients))

        in_one_mode = partial(run, trajectory.transition, tuning.mass)
        if tuning.modes is None:
            return in_one_mode()
        with_jumps = partial(run, modes.transition, tuning.modes)
        return jax.lax.cond(tuning.modes.count > 1, with_jumps, in_one_mode)

    def step(number: jax.Array, so_far: Transition) -> Transition:
        done = transition(jax.random.fold_in(key, number), so_far.chains)
        return Transition(
            done.chains,
            so_far.accept_prob + done.accept_prob / tuning.trajectories,
            so_far.diverged | done.diverged,
            so_far.gradients + done.gradients,
        )

    w = centring.standardised(target, centres, z)[None, :, None]
    nothing = jnp.zeros((1, 1))
    start = Transition(Chains(w, evaluate(w)), nothing, nothing.astype(bool), jnp.int32(1))
    done = jax.lax.fori_loop(jnp.int32(0), tuning.trajectories, step, start)
    z, log_jacobian = centring.with_log_jacobian(target, centres, done.chains.z[0, :, 0])
    return z, done.chains.energy[0, 0] + log_jacobian, done
