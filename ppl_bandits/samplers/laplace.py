"""The Gaussian at the posterior's mode."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits.data.rows import Rows
from ppl_bandits.errors import ModelError
from ppl_bandits.langevin.problems import MAX_GRAININESS
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import potential
from ppl_bandits.samplers.capabilities import Capabilities
from ppl_bandits.samplers.newton import MAX_PARAMETERS, fit_laplace
from ppl_bandits.samplers.potential import Potential
from ppl_bandits.samplers.protocol import Gamma, Info
from ppl_bandits.samplers.whitening import Whitening, non_normality

# About the skewness past which draws are a fifth of an sd from the posterior.
_MAX_SKEW = 1.0


class _State(NamedTuple):
    """Saved agents know these arrays by these names."""

    frame: Whitening
    roughness: jax.Array


def _fit(target: Target, energy: Potential, start: Whitening) -> _State:
    whitening, found = fit_laplace(target, energy, start, tolerance=0.01)
    return _State(whitening, jnp.where(found, non_normality(energy, whitening), jnp.inf))


@dataclass(frozen=True, kw_only=True)
class Laplace:
    """Independent draws from the Laplace approximation, refitted to all rows at each update.

    Parameters
    ----------
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    """

    gamma: Gamma = field(default=1.0, compare=False)

    _capabilities: ClassVar = Capabilities(rereads_rows=True)

    def init(self, key: jax.Array, target: Target) -> _State:
        """The Gaussian at the prior's mode. See `pb.Sampler`."""
        if target.dim > MAX_PARAMETERS:
            raise ModelError(
                f"The model has {target.dim:,} parameters, and Laplace's dense covariance allows "
                f'{MAX_PARAMETERS:,}. Use sampler="sgld", which has no such limit.'
            )
        prior = potential.single(potential.prior_energy(target))
        return _fit(target, prior, Whitening.unit(target.prior_centre()))

    def observe(
        self, key: jax.Array, state: _State, target: Target, rows: Rows, new: Rows
    ) -> _State:
        """The Gaussian at the new mode. See `pb.Sampler`."""
        return _fit(target, potential.posterior_of(target, rows), state.frame)

    def draw(
        self, key: jax.Array, state: _State, target: Target, rows: Rows
    ) -> tuple[_State, jax.Array, Info]:
        """An independent draw. See `pb.Sampler`."""
        info = {
            "not_gaussian": state.roughness > _MAX_SKEW,
            "unresolved": state.frame.graininess() > MAX_GRAININESS,
        }
        return state, state.frame.at(jax.random.normal(key, (target.dim,))), info
