"""The default sampler, and its twin that reads all rows."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp

from ppl_bandits import _options
from ppl_bandits.langevin import engine
from ppl_bandits.model.rows import Rows
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.protocol import Gamma, Info


def chain_target(target: Target, output_noise: bool) -> Target:
    """With output noise, gamma sets that noise and the chain follows the posterior itself."""
    return replace(target, gamma=jnp.ones_like(target.gamma)) if output_noise else target


@dataclass(frozen=True, kw_only=True)
class ULA(engine.Settings):
    """Warm-started, preconditioned Langevin trajectories whose gradients read all rows.

    Parameters
    ----------
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    output_noise
        Leave the chain on the posterior, and add to each draw normal noise with the posterior's
        covariance divided by `gamma`, as the paper does.
    max_gradients
        The cap on one draw's effort.
    plain, steps, step_size, precondition
        Take unadjusted Langevin steps instead, as described in docs/method.md.
    """

    gamma: Gamma = field(default=1.0, compare=False)
    output_noise: bool = False

    def _batch_size(self, dim: int) -> int | None:
        return None

    def init(self, key: jax.Array, target: Target) -> engine.State:
        target = chain_target(target, self.output_noise)
        return engine.init(key, target, self._batch_size(target.dim))

    def observe(
        self, key: jax.Array, state: engine.State, target: Target, rows: Rows, new: Rows
    ) -> engine.State:
        return engine.observe(key, state, chain_target(target, self.output_noise), rows, new, self)

    def draw(
        self, key: jax.Array, state: engine.State, target: Target, rows: Rows
    ) -> tuple[engine.State, jax.Array, Info]:
        if self.output_noise:
            key, noise_key = jax.random.split(key)
        state, z, done = engine.draw(
            key, state, chain_target(target, self.output_noise), rows, self
        )
        if self.output_noise:
            noise = state.chain.frame.scale @ jax.random.normal(noise_key, z.shape)
            z += noise / jnp.sqrt(target.gamma)
        info = {
            "acceptance_rate": done.accept_prob,
            "n_steps": done.gradients,
            "diverged": done.diverging,
        }
        return state, z, info | engine.problems(state, done, self)


@dataclass(frozen=True, kw_only=True)
class SGLD(ULA):
    """The default: `ULA` on a batch and a control variate, so its cost does not grow with the data.

    Parameters
    ----------
    batch_size
        By default 16 rows for each parameter, and at most 512.
    """

    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            _options.whole_number("batch_size", self.batch_size, 2)

    def _batch_size(self, dim: int) -> int:
        return engine.choose_batch_size(self.batch_size, dim)

    def _defer(
        self, state: engine.State, target: Target, rows: Rows
    ) -> tuple[engine.State, jax.Array] | None:
        """The first part of `observe`, which is usually all of it."""
        return engine.defer(state, chain_target(target, self.output_noise), rows, self)
