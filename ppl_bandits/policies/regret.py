"""Policies for earning reward."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits.errors import ModelError
from ppl_bandits.policies.protocol import Evidence


class _Stateless:
    def init(self, n_arms: int) -> None:
        """It has no state. See `pb.Policy`."""
        return None


@dataclass(frozen=True)
class Thompson(_Stateless):
    """Choose the arm with the highest value in one posterior draw (Thompson 1933)."""

    n_draws: ClassVar[int] = 1

    def choose(self, key: jax.Array, state: None, evidence: Evidence) -> tuple[None, jax.Array]:
        """The arm with the highest drawn value. See `pb.Policy`."""
        return state, evidence.best(key, evidence.draws[0])

    def _scores(self, draws: np.ndarray) -> np.ndarray:
        """For a live agent: the arm with the highest of these is chosen, with ties at random."""
        return draws[:, 0]


@dataclass(frozen=True)
class Uniform(_Stateless):
    """Choose every arm with equal chance."""

    n_draws: ClassVar[int] = 0

    def choose(self, key: jax.Array, state: None, evidence: Evidence) -> tuple[None, jax.Array]:
        """Any eligible arm. See `pb.Policy`."""
        return state, evidence.best(key, jnp.zeros(len(evidence.pulls)))

    def _scores(self, draws: np.ndarray) -> np.ndarray:
        return np.zeros((len(draws), draws.shape[2]))


@dataclass(frozen=True, kw_only=True)
class UCB(_Stateless):
    """Choose the highest mean reward plus sqrt(4 noise_sd^2 ln(2 horizon) / pulls).

    This is the upper confidence bound of Auer et al. (2002), with the constants of Mazumdar et al.
    (2020). It ignores the model and any context.

    Parameters
    ----------
    noise_sd
        The standard deviation of a reward.
    horizon
        The planned number of rounds. By default it is the number of observations so far.
    """

    noise_sd: float = 1.0
    horizon: int | None = None
    n_draws: ClassVar[int] = 0

    def __post_init__(self) -> None:
        _options.positive("noise_sd", self.noise_sd)
        if self.horizon is not None:
            _options.whole_number("horizon", self.horizon)

    def choose(self, key: jax.Array, state: None, evidence: Evidence) -> tuple[None, jax.Array]:
        """The arm with the highest bound. See `pb.Policy`."""
        if evidence.mean_rewards is None:
            raise ModelError('UCB needs each reward to be one number. Use policy="thompson".')
        horizon = self.horizon or evidence.pulls.sum() + 1
        bonus = 2 * self.noise_sd * jnp.sqrt(jnp.log(2.0 * horizon) / evidence.pulls)
        return state, evidence.best(key, evidence.mean_rewards + bonus)
