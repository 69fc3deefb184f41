"""The fixed-confidence rules that top-two sampling is measured against."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ppl_bandits.policies.exploring import Rule, View
from ppl_bandits.policies.protocol import Evidence
from ppl_bandits.stopping.costs import FAMILIES
from ppl_bandits.stopping.thresholds import DEFAULT_DELTA, check_delta
from ppl_bandits.theory.allocation import optimal_weights

type Array = jax.Array


@dataclass(frozen=True)
class RoundRobin:
    """Uniform sampling without chance: the arms take turns."""

    n_draws: ClassVar[int] = 0

    def init(self, n_arms: int) -> Array:
        """How long each arm has waited. See `pb.Policy`."""
        return jnp.zeros(n_arms, jnp.int32)

    def choose(self, key: Array, waits: Array, evidence: Evidence) -> tuple[Array, Array]:
        """The eligible arm that has waited longest. See `pb.Policy`."""
        arm = jnp.argmax(jnp.where(evidence.eligible, waits, -1))
        return jnp.minimum(waits + 1, 2**30).at[arm].set(0), arm


@dataclass(frozen=True, kw_only=True)
class TrackAndStop(Rule):
    """Track the optimal weights for the mean rewards so far (Garivier and Kaufmann 2016).

    This is D-tracking: an arm with fewer than sqrt(n) - K/2 pulls goes first.

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    """

    _families: ClassVar[tuple[str, ...]] = FAMILIES

    def _step(self, key: Array, state: None, view: View) -> tuple[None, Array]:
        eligible, means, family = view.evidence.eligible, view.belief.means, view.model.family
        pulls = jnp.where(eligible, view.evidence.pulls, 0)
        best = jnp.argmax(jnp.where(eligible, means, -jnp.inf))
        precisions = view.model.noise_sd**-2 if family == "gaussian" else jnp.ones_like(means)
        weights = optimal_weights(
            family, means, precisions, best, view.rivals(best), self._slack, coarsely=True
        )
        starved = eligible & (pulls < jnp.sqrt(pulls.sum()) - eligible.sum() / 2)
        tied = eligible & (means >= means[best] + self._slack)
        urgent = jnp.where(starved.any(), starved, tied & (tied.sum() > 1))
        scores = jnp.where(urgent.any(), 0, pulls.sum() * weights) - pulls
        return state, view.best(jax.random.uniform(key), scores, urgent)


@dataclass(frozen=True, kw_only=True)
class LUCB(Rule):
    """Pull the empirical best, then the other arm with the highest upper confidence bound.

    The method and its radius are those of Kalyanakrishnan et al. (2012).

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    delta
        The chance of error in the radius. If it is None, `identify` fills it in, and otherwise it
        is 0.05.
    """

    delta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delta is not None:
            check_delta(self.delta)

    def _start(self, n_arms: int, model: Any) -> Array:
        return jnp.zeros(n_arms, bool)

    def _step(self, key: Array, promised: Array, view: View) -> tuple[Array, Array]:
        uniforms = jax.random.uniform(key, (2,))
        pulls, eligible = view.evidence.pulls, view.evidence.eligible
        bounded = view.model is not None and view.model.family == "bernoulli"
        variances = 0.25 / pulls if bounded else view.belief.variances
        # A round is two pulls.
        rounds = jnp.maximum((pulls.sum(where=eligible) - eligible.sum()) / 2 + 1, 1)
        level = jnp.log(1.25 * eligible.sum()) - jnp.log(self.delta or DEFAULT_DELTA)
        bounds = view.belief.means + jnp.sqrt(2 * (level + 4 * jnp.log(rounds)) * variances)
        best = view.best(uniforms[0], view.belief.means)
        rival = view.best(uniforms[1], bounds, view.rivals(best))
        due = (promised & eligible).any()
        return (jnp.arange(len(pulls)) == rival) & ~due, jnp.where(due, promised.argmax(), best)
