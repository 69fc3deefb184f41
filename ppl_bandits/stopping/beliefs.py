"""What is believed of the arms' values, in the terms that best-arm rules use."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits.stopping.costs import divergences, unit_variance
from ppl_bandits.stopping.discounts import student_costs

type Array = jax.Array


class Normal(NamedTuple):
    """Values `means + root @ noise`. For independent arms `root` is the vector of their sds."""

    means: Array
    root: Array

    @property
    def independent(self) -> bool:
        return self.root.ndim == 1

    @property
    def variances(self) -> Array:
        return self.root**2 if self.independent else jnp.sum(self.root**2, axis=1)

    def gap_variances(self, leader: Array) -> Array:
        if self.independent:
            return self.root[leader] ** 2 + self.root**2
        return jnp.sum((self.root[leader] - self.root) ** 2, axis=1)

    def costs(self, leader: Array, epsilon: float) -> Array:
        """The evidence, in nats, that each arm does not beat the leader by more than `epsilon`."""
        margins = self.means[leader] - self.means + epsilon
        return jnp.where(margins > 0, (margins / jnp.sqrt(self.gap_variances(leader))) ** 2 / 2, 0)

    def leader_share(self, leader: Array, challenger: Array, epsilon: float) -> Array:
        """The leader's part in the doubt between two arms."""
        first, second = self.root[leader], self.root[challenger]
        if self.independent:
            return first**2 / (first**2 + second**2)
        # With correlation the ratio can leave [0, 1], yet neither arm may be starved.
        share = first @ (first - second) / jnp.sum((first - second) ** 2)
        return jnp.clip(jnp.nan_to_num(share, nan=0.5), 0.05, 0.95)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Counted:
    """Average rewards of independent Bernoulli or Poisson arms."""

    family: str = field(metadata={"static": True})
    means: Array
    pulls: Array

    @property
    def variances(self) -> Array:
        """Half an event is added, so that an arm with none is not taken as certain."""
        smoothed = (self.means * self.pulls + 0.5) / (self.pulls + 1)
        return unit_variance(self.family, smoothed) / self.pulls

    def gap_variances(self, leader: Array) -> Array:
        return self.variances[leader] + self.variances

    def _parts(self, leader: Array, rival: Array | slice, epsilon: float) -> tuple[Array, Array]:
        sizes = self.pulls[leader], self.pulls[rival]
        moves = divergences(self.family, (self.means[leader], self.means[rival]), sizes, epsilon)
        seen = (sizes[0] > 0) & (sizes[1] > 0)
        return jnp.where(seen, sizes[0] * moves[0], 0), jnp.where(seen, sizes[1] * moves[1], 0)

    def costs(self, leader: Array, epsilon: float) -> Array:
        return jnp.maximum(jnp.add(*self._parts(leader, slice(None), epsilon)), 0)

    def leader_share(self, leader: Array, challenger: Array, epsilon: float) -> Array:
        # The two arms are moved together whichever of them is ahead.
        ahead = self.means[leader] + epsilon >= self.means[challenger]
        pair = jnp.where(ahead, leader, challenger), jnp.where(ahead, challenger, leader)
        upper, lower = self._parts(*pair, epsilon)
        return jnp.where(upper + lower > 0, jnp.where(ahead, upper, lower) / (upper + lower), 0.5)


type Belief = Normal | Counted


def from_draws(draws: Array, weights: Array) -> Normal:
    """The normal law with the moments of `draws`. Both arrays have shape (draws, arms)."""
    total = weights.sum(axis=0)
    shares = weights / jnp.where(total > 0, total, 1)
    means = jnp.sum(shares * draws, axis=0)
    unbiased = shares / jnp.maximum(1 - jnp.sum(shares**2, axis=0), 1e-6)
    return Normal(means, (jnp.sqrt(unbiased) * (draws - means)).T)


def widened(belief: Normal, pulls: Array, eligible: Array) -> Normal:
    """With independent arms as uncertain as the verdict takes them to be, given their few pulls.

    Otherwise a rule would neglect a poor arm that the verdict cannot yet rule out.
    """
    leader = jnp.argmax(jnp.where(eligible, belief.means, -jnp.inf))
    costs = belief.costs(leader, 0)
    extra = (costs / student_costs(costs, pulls - 1.0) - 1) * belief.gap_variances(leader)
    factors = jnp.nan_to_num(1 + jnp.maximum(extra, 0) / belief.variances, nan=1, posinf=1)
    return Normal(belief.means, belief.root * jnp.sqrt(factors)[:, None])


class Recent(NamedTuple):
    """The latest draws, each with the arms' pulls at its time, or -1 where it is void.

    A posterior moves little from one round to the next, so these show its spread at no cost.
    """

    draws: Array
    pulls: Array

    @classmethod
    def empty(cls, size: int, n_arms: int) -> "Recent":
        return cls(jnp.zeros((size, n_arms)), jnp.full((size, n_arms), -1, jnp.int32))

    def add(self, draws: Array, pulls: Array, eligible: Array) -> "Recent":
        new = Recent(jnp.where(eligible, draws, 0), jnp.where(eligible, pulls, -1)[None])
        return Recent(
            jnp.concatenate([self.draws[len(draws) :], new.draws]),
            jnp.concatenate([self.pulls[len(draws) :], new.pulls.repeat(len(draws), axis=0)]),
        )

    def belief(self, pulls: Array) -> Normal:
        """A draw counts for less the more its arm has been pulled since."""
        return from_draws(self.draws, jnp.minimum((self.pulls + 1) / (pulls + 1), 1) ** 4)
