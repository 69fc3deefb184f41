"""Rules for linear arms, which may pull a plainly bad arm for what it says about the good ones."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import when
from ppl_bandits.policies.exploring import Rule, View
from ppl_bandits.policies.top_two import cheapest_rival
from ppl_bandits.stopping import thresholds
from ppl_bandits.stopping.closed_form import ClosedForm
from ppl_bandits.theory import designs

type Array = jax.Array


@dataclass(frozen=True, kw_only=True)
class LinearRule(Rule):
    _families: ClassVar[tuple[str, ...]] = ("linear",)


def _most_informative(tie_breaker: Array, view: View, first: Array, second: Array) -> Array:
    """The arm whose next reward takes most from the variance of the gap between two arms."""
    root = view.belief.root  # type: ignore[union-attr]
    covariances = root @ (root[first] - root[second])
    gains = covariances**2 / (view.model.noise_sd**2 + view.belief.variances)
    return view.best(tie_breaker, gains)


@dataclass(frozen=True, kw_only=True)
class GreedyT3C(LinearRule):
    """L-T3C-Greedy (Shang 2021): pull the arm that says most about T3C's leader and challenger.

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    """

    _draws_leader: ClassVar[bool] = True

    def _step(self, key: Array, state: None, view: View) -> tuple[None, Array]:
        uniforms = jax.random.uniform(key, (3,))
        leader = view.best(uniforms[0], view.evidence.draws[0])
        challenger = cheapest_rival(uniforms[1], view, leader, self._slack)
        return state, _most_informative(uniforms[2], view, leader, challenger)


@dataclass(frozen=True, kw_only=True)
class LinGapE(LinearRule):
    """Pull the arm that says most about the gap with the highest upper bound (Xu et al. 2018).

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    delta, threshold, norm_bound
        These set that bound, and should match the stopping rule's. `identify` fills in those that
        are None, and otherwise they are the defaults of `best_arm`.
    """

    delta: float | None = None
    threshold: str | None = None
    norm_bound: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delta is not None:
            thresholds.check_delta(self.delta)
        thresholds.check_choice(
            "auto" if self.threshold is None else self.threshold, self.norm_bound
        )

    def _step(self, key: Array, state: None, view: View) -> tuple[None, Array]:
        uniforms = jax.random.uniform(key, (3,))
        pulls, means = view.evidence.pulls, view.belief.means
        needed = thresholds.choose(
            self.threshold or "auto",
            self.delta or thresholds.DEFAULT_DELTA,
            len(pulls),
            thresholds.LinearConstants.of(**view.model.constants),
            self.norm_bound,
        ).at(pulls.sum())
        best = view.best(uniforms[0], view.belief.means)
        bounds = means - means[best] + jnp.sqrt(2 * needed * view.belief.gap_variances(best))
        rival = view.best(uniforms[1], bounds, view.rivals(best))
        return state, _most_informative(uniforms[2], view, best, rival)


def track(tie_breaker: Array, view: View, owed: Array, weights: Array) -> tuple[Array, Array]:
    """Add `weights` to the pulls that the arms are owed, and choose the arm that is owed most."""
    owed += weights
    arm = view.best(tie_breaker, owed)
    return owed.at[arm].add(-1), arm


class _Tracking(NamedTuple):
    among: Array
    weights: Array
    owed: Array


@dataclass(frozen=True, kw_only=True)
class _StaticDesign(LinearRule):
    _kind: ClassVar[Literal["g", "xy"]]
    _starts_with_each_arm: ClassVar[bool] = False

    def _weights(self, model: ClosedForm, among: Any, dtype: Any) -> np.ndarray:
        among, weights = np.asarray(among), np.zeros(len(among), dtype)
        features, noise_sd = (model.constants[name][among] for name in ("features", "noise_sd"))
        weights[among] = designs.design(features, self._kind, noise_sd).weights
        return weights

    def _start(self, n_arms: int, model: Any) -> _Tracking:
        everyone, owed = np.ones(n_arms, bool), jnp.zeros(n_arms)
        weights = self._weights(model, everyone, owed.dtype)
        return _Tracking(jnp.asarray(everyone), jnp.asarray(weights), owed)

    def _step(self, key: Array, state: _Tracking, view: View) -> tuple[_Tracking, Array]:
        eligible = view.evidence.eligible

        def solve_again(state: _Tracking) -> _Tracking:
            weights = jax.pure_callback(
                lambda among: self._weights(view.model, among, state.owed.dtype),
                jax.ShapeDtypeStruct(state.owed.shape, state.owed.dtype),
                eligible,
                vmap_method="sequential",
            )
            return _Tracking(eligible, weights, state.owed)

        state = when(jnp.any(state.among != eligible), solve_again, state)
        owed, arm = track(jax.random.uniform(key), view, state.owed, state.weights)
        return state._replace(owed=owed), arm


@dataclass(frozen=True, kw_only=True)
class GAllocation(_StaticDesign):
    """Ignore rewards, and track the design that estimates every arm best (Soare et al. 2014).

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    """

    _kind: ClassVar[Literal["g", "xy"]] = "g"


@dataclass(frozen=True, kw_only=True)
class XYAllocation(_StaticDesign):
    """Ignore rewards, and track the design that estimates every gap best (Soare et al. 2014).

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    """

    _kind: ClassVar[Literal["g", "xy"]] = "xy"
