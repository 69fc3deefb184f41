"""Algorithm 2 of Mazumdar, Pacchiano, Ma, Bartlett and Jordan (2020), as published."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import spacing
from ppl_bandits.data.rows import Rows, between, minibatch
from ppl_bandits.errors import InputError
from ppl_bandits.langevin.problems import MAX_GRAININESS
from ppl_bandits.langevin.trajectory import langevin_step
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import potential
from ppl_bandits.samplers.capabilities import Capabilities
from ppl_bandits.samplers.protocol import Gamma, Info, chain_target

type _Estimator = Callable[[jax.Array, jax.Array], jax.Array]

_HELD_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class PaperULA:
    """Algorithm 2 of Mazumdar et al. (2020) on all rows.

    It takes unadjusted Langevin steps whose size falls as 1/n, and adds noise to each draw.

    Parameters
    ----------
    m, L, nu
        The strong concavity and smoothness of one row's log likelihood, and the strong
        log-concavity of the rewards. Give all three for the theorems' constants, or none for the
        experiment's.
    gamma
        By default 1 in the experiment, and the theorems' value otherwise.
    output_noise
        Add Normal(0, I / (n L gamma)) noise to each draw. If False, `gamma` tempers the chain.
    """

    m: float | None = None
    L: float | None = None
    nu: float | None = None
    gamma: Gamma | None = field(default=None, compare=False)
    output_noise: bool = True
    _gamma_given: bool = field(init=False, repr=False)
    _step_multiple: ClassVar[int] = 1

    _capabilities: ClassVar = Capabilities(rereads_rows=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_gamma_given", self.gamma is not None)
        constants = {"m": self.m, "L": self.L, "nu": self.nu}
        if any(value is not None for value in constants.values()):
            for name, value in constants.items():
                if value is None:
                    raise InputError(
                        f"The theorems' constants need m, L and nu; {name} is missing."
                    )
                _options.positive(name, value)
            if self._m > self._smoothness:
                raise InputError(f"m cannot exceed L, but m={self.m} and L={self.L}.")

    @property
    def _m(self) -> float:
        return self.m or 1.0

    @property
    def _smoothness(self) -> float:
        return self.L or 1.0

    def _schedule(self, n: jax.Array) -> tuple[jax.Array, jax.Array | int]:
        """The size and number of steps."""
        if self.m is None:
            return 1 / (32 * n), 100 * self._step_multiple
        bound = (self._smoothness * (1 + 1 / n)) ** 2
        steps = jnp.ceil(640 * self._step_multiple * bound / self.m**2).astype(jnp.int32)
        return self.m / (32 * n * bound), steps

    def _noise_gamma(self, target: Target) -> jax.Array | float:
        if self.nu is None or self._gamma_given:
            return target.gamma
        m, smoothness, nu = self._m, self._smoothness, self.nu
        return nu * m**2 / (32 * (16 * smoothness * nu * m + 4 * target.dim * smoothness**3))

    def _estimator(self, target: Target, rows: Rows) -> _Estimator:
        # Fetching rows costs far more than their gradient, so the first are fetched once a draw.
        first = potential.data_energy(target, *rows.take(jnp.arange(_HELD_ROWS)))
        later = between(rows, jnp.minimum(_HELD_ROWS, rows.size), rows.size)
        rest = potential.posterior_of(target, later)
        return lambda key, z: jax.grad(first)(z) + rest(lambda energy: jax.grad(energy)(z))

    def init(self, key: jax.Array, target: Target) -> jax.Array:
        """The chain's start. See `pb.Sampler`."""
        return target.sample_prior(key)

    def observe(
        self, key: jax.Array, state: jax.Array, target: Target, rows: Rows, new: Rows
    ) -> jax.Array:
        """The chain as it was. See `pb.Sampler`."""
        return state

    def draw(
        self, key: jax.Array, state: jax.Array, target: Target, rows: Rows
    ) -> tuple[jax.Array, jax.Array, Info]:
        """The chain after its steps, with any output noise. See `pb.Sampler`."""
        chain_key, output_key = jax.random.split(key)
        n = jnp.maximum(rows.total, 1).astype(state.dtype)
        step_size, steps = self._schedule(n)
        estimate = self._estimator(chain_target(target, self.output_noise), rows)

        def step(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            z, first_move, _ = carry
            batch_key, noise_key = jax.random.split(jax.random.fold_in(chain_key, i))
            gradient = estimate(batch_key, z)
            moved = langevin_step(z, gradient, step_size, jax.random.normal(noise_key, z.shape))
            move = jnp.abs(moved - z).max()
            return moved, jnp.where(i == 0, move, first_move), move

        z, first_move, last_move = jax.lax.fori_loop(0, steps, step, (state, 0 * n, 0 * n))
        output = z
        if self.output_noise:
            precision = n * self._smoothness * self._noise_gamma(target)
            output += jax.random.normal(output_key, z.shape) / jnp.sqrt(precision)

        # An unstable chain can stay finite for rounds on end while its steps grow.
        noise_size = jnp.sqrt(2 * step_size) + 1e-3 * jnp.abs(state).max()
        has_data = rows.size > 0
        diverging = has_data & ~(last_move < 1000 * (first_move + noise_size))
        unresolved = spacing(z).max() > MAX_GRAININESS / jnp.sqrt(n * self._smoothness)
        output = jnp.where(has_data, output, target.sample_prior(output_key))
        return (
            jnp.where(has_data, z, output),
            jnp.where(diverging, jnp.nan, output),
            {"diverging": diverging, "unresolved": unresolved & ~diverging},
        )


@dataclass(frozen=True, kw_only=True)
class PaperSGLD(PaperULA):
    """Algorithm 2 of Mazumdar et al. (2020) on minibatches, with no control variate.

    Its draws stop concentrating after about a thousand rows. Use it to study the paper.

    Parameters
    ----------
    m, L, nu, gamma, output_noise
        As for `PaperULA`.
    """

    _step_multiple: ClassVar[int] = 2

    def _estimator(self, target: Target, rows: Rows) -> _Estimator:
        kappa = self._smoothness / min(self._m, self.nu or 1.0)

        def estimate(key: jax.Array, z: jax.Array) -> jax.Array:
            drawn = potential.data_energy(target, *minibatch(key, rows, math.ceil(32 * kappa**2)))
            return jax.grad(lambda z: potential.prior_energy(target)(z) + drawn(z))(z)

        return estimate
