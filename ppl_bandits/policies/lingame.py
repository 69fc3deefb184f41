"""LinGame and LinGame-C (Degenne et al. 2020): a learner of weights against a nature that deceives.

They are in the paper's practical setting: gains are capped at ln n, and nature is unconstrained.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits.policies.exploring import View
from ppl_bandits.policies.linear import LinearRule, track
from ppl_bandits.stopping.beliefs import Normal

type Array = jax.Array

_FIRST_GAP = 0.01


class AdaHedge(NamedTuple):
    """Exponential weights whose rate tunes itself (de Rooij et al. 2014). `allowed` is a mask."""

    gains: Array
    gap: Array

    def _rate(self, allowed: Array) -> Array:
        return jnp.log(jnp.maximum(allowed.sum(), 2)) / self.gap

    def log_weights(self, allowed: Array) -> Array:
        scores = jnp.where(allowed, self._rate(allowed) * self.gains, -jnp.inf)
        return jax.nn.log_softmax(scores, axis=None)

    def after(self, gains: Array, allowed: Array) -> "AdaHedge":
        rate, logs = self._rate(allowed), self.log_weights(allowed)
        # Only differences matter, and this keeps the totals small enough for float32.
        gains = jnp.where(allowed, gains - jnp.sum(jnp.exp(logs) * gains, where=allowed), 0)
        mixability = jax.nn.logsumexp(logs + rate * gains) / rate
        return AdaHedge(self.gains + gains, self.gap + jnp.maximum(mixability, 0))


def _deception(view: View, best: Array, weights: Array, epsilon: float) -> Array:
    """How far each arm's mean moves in the nearest world, under `weights`, where `best` loses."""
    sizes = weights / view.model.noise_sd**2
    scale = jnp.sum(view.model.features**2 / view.model.noise_sd[:, None] ** 2, axis=1).max()
    planned = Normal(view.belief.means, view.model.whitened(sizes, 1e-6 * scale))
    rival = jnp.argmin(jnp.where(view.rivals(best), planned.costs(best, epsilon), jnp.inf))
    direction = planned.root[best] - planned.root[rival]
    margin = planned.means[best] - planned.means[rival] + epsilon
    return jnp.nan_to_num(jnp.abs(planned.root @ direction) * margin / (direction @ direction))


def _optimistic_gains(view: View, moves: Array) -> Array:
    cap = jnp.log(jnp.maximum(view.evidence.pulls.sum(), 1))
    reach = (moves + jnp.sqrt(2 * cap * view.belief.variances)) / view.model.noise_sd
    return jnp.minimum(reach**2 / 2, cap)


@dataclass(frozen=True, kw_only=True)
class _Game(LinearRule):
    _most_arms: ClassVar[Mapping[str, int]] = {"linear": 2000}


@dataclass(frozen=True, kw_only=True)
class LinGame(_Game):
    """Learn the best proportions of pulls for linear arms in a game (Degenne et al. 2020).

    There is one learner over the arms for each possible answer, and that of the empirical best
    plays.

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    """

    def _start(self, n_arms: int, model: Any) -> tuple[AdaHedge, Array]:
        learners = AdaHedge(jnp.zeros((n_arms, n_arms)), jnp.full(n_arms, _FIRST_GAP, float))
        return learners, jnp.zeros(n_arms)

    def _step(self, key: Array, state: Any, view: View) -> tuple[Any, Array]:
        (learners, owed), eligible = state, view.evidence.eligible
        uniforms = jax.random.uniform(key, (2,))
        best = view.best(uniforms[0], view.belief.means)
        learner = AdaHedge(learners.gains[best], learners.gap[best])
        weights = jnp.exp(learner.log_weights(eligible))
        gains = _optimistic_gains(view, _deception(view, best, weights, self._slack))
        learnt = learner.after(gains, eligible)
        learners = jax.tree.map(lambda every, one: every.at[best].set(one), learners, learnt)
        owed, arm = track(uniforms[1], view, owed, weights)
        return (learners, owed), arm


@dataclass(frozen=True, kw_only=True)
class LinGameC(_Game):
    """`LinGame` with one learner over all pairs of an answer and an arm (Degenne et al. 2020).

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    """

    def _start(self, n_arms: int, model: Any) -> tuple[AdaHedge, Array]:
        pairs = jnp.zeros((n_arms, n_arms))
        return AdaHedge(pairs, jnp.full((), _FIRST_GAP, float)), pairs

    def _step(self, key: Array, state: Any, view: View) -> tuple[Any, Array]:
        (learner, owed), eligible = state, view.evidence.eligible
        uniforms = jax.random.uniform(key, (3,))
        best, allowed = view.best(uniforms[0], view.belief.means), jnp.outer(eligible, eligible)
        logs = learner.log_weights(allowed)
        # Any other answer is already wrong, so nature need not move.
        moves = _deception(view, best, jax.nn.softmax(logs[best]), self._slack)
        gains = _optimistic_gains(view, jnp.zeros_like(owed).at[best].set(moves))
        owed += jnp.exp(logs)
        answer = view.best(uniforms[1], owed.max(axis=1, where=eligible, initial=-jnp.inf))
        arm = view.best(uniforms[2], owed[answer])
        return (learner.after(gains, allowed), owed.at[answer, arm].add(-1)), arm
