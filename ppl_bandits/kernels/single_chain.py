"""One compiled chain of the kernel, with the mass matrix, step size and batch of a `Tuning`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils._numerics import RunningSum
from ppl_bandits.kernels.tiles import Tiles
from ppl_bandits.kernels.tuning import Tuning
from ppl_bandits.langevin import centring, energy, modes, trajectory
from ppl_bandits.langevin.energy import Chains, Parts
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.langevin.trajectory import Leapfrog, Transition
from ppl_bandits.model.target import Target


class Chain(NamedTuple):
    """Its methods take and give a batch of one pool that has one chain, in centred coordinates."""

    tuning: Tuning
    target: Target
    tiles: Tiles
    settings: Settings

    def _energy(self, z: jax.Array) -> jax.Array:
        density, count = self.target.density, self.tiles.number
        latents = energy.by_site(density, z[0])

        def of_tile(number: Any) -> Parts:
            return energy.of_rows(self.target, latents, *self.tiles.read(number))

        def add(number: jax.Array, total: RunningSum) -> RunningSum:
            return total.add(of_tile(number))

        of_prior = energy.of_prior(self.target, latents, 1.0)
        if isinstance(count, int) and count == 1:
            of_rows = of_tile(0)
        else:
            of_rows = jax.lax.fori_loop(0 * count, count, add, RunningSum.like(of_prior)).value
        total = of_prior.plus(of_rows).joined(density)
        control = self.tuning.control
        return (total if control is None else total + control(z[0]))[None]

    def draw(
        self, key: jax.Array, z: jax.Array, is_new: jax.Array, is_placed: jax.Array
    ) -> tuple[jax.Array, jax.Array, Transition]:
        """The position and its energy after the tuning's transitions, and then their sum.

        A chain that `is_new` to the data starts from one of the pool's, unless it `is_placed` at a
        `z` in the posterior's bulk.
        """
        tuning, target, centres = self.tuning, self.target, self.tuning.centring
        evaluate = jax.jit(centring.traced_energy(target, centres, self._energy))
        resolution, nothing = float(jnp.finfo(z.dtype).eps), jnp.zeros((1, 1))
        leapfrog = Leapfrog(tuning.steps, tuning.step_size, nothing, resolution)

        def transition(key: jax.Array, chains: Chains) -> Transition:
            def run(kernel: Any, mass: Any) -> Transition:
                done = kernel(key, evaluate, mass, chains, leapfrog, self.settings)
                return done._replace(gradients=jnp.int32(done.gradients))

            in_one_mode = partial(run, trajectory.transition, tuning.mass)
            with_jumps = partial(run, modes.transition, tuning.modes)
            if tuning.modes is None:
                return in_one_mode()
            if not isinstance(tuning.modes.count, jax.core.Tracer):
                return with_jumps()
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
        own, pool = Chains(w, evaluate(w)), tuning.chains
        stays = ~is_new | (is_placed & (own.energy <= pool.energy.max()))
        chosen = jax.random.key_data(key)[0] % pool.z.shape[2]
        spare = Chains(*(jax.lax.dynamic_slice_in_dim(x, chosen, 1, axis=2) for x in pool))
        start = Transition(own.where(stays, spare), nothing, nothing.astype(bool), jnp.int32(1))
        done = jax.lax.fori_loop(jnp.int32(0), tuning.trajectories, step, start)
        z, log_jacobian = centring.with_log_jacobian(target, centres, done.chains.z[0, :, 0])
        return z, done.chains.energy[0, 0] + log_jacobian, done
