"""Top-two sampling: pull a leader with chance beta, and otherwise its challenger."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr

from ppl_bandits.errors import InputError
from ppl_bandits.policies.challengers import family_challenger, normal_challenger
from ppl_bandits.policies.exploring import Rule, View
from ppl_bandits.stopping.beliefs import Normal

type Array = jax.Array


@dataclass(frozen=True, kw_only=True)
class _TopTwo(Rule):
    """`beta` is the leader's chance, or "adaptive": its part in the doubt between the two arms."""

    beta: float | Literal["adaptive"] = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        fixed = isinstance(self.beta, Real) and 0 < float(self.beta) < 1
        if not fixed and self.beta != "adaptive":
            raise InputError(f'beta must be between 0 and 1, or "adaptive", not {self.beta!r}.')

    def _leader(self, tie_breaker: Array, view: View) -> Array:
        return view.best(
            tie_breaker, view.evidence.draws[0] if self._draws_leader else view.belief.means
        )

    def _challenger(self, key: Array, tie_breaker: Array, view: View, leader: Array) -> Array:
        raise NotImplementedError

    def _step(self, key: Array, state: None, view: View) -> tuple[None, Array]:
        uniforms = jax.random.uniform(key, (3,))
        leader = self._leader(uniforms[0], view)
        challenger = self._challenger(jax.random.fold_in(key, 3), uniforms[1], view, leader)
        beta: float | Array
        if isinstance(self.beta, str):
            beta = view.belief.leader_share(leader, challenger, self._slack)
        else:
            beta = self.beta
        leads = (uniforms[2] < beta) | ~view.rivals(leader).any()
        return state, jnp.where(leads, leader, challenger)


def cheapest_rival(tie_breaker: Array, view: View, leader: Array, epsilon: float) -> Array:
    """The challenger of T3C: the arm with the least transportation cost from the leader."""
    return view.best(tie_breaker, -view.belief.costs(leader, epsilon), view.rivals(leader))


@dataclass(frozen=True, kw_only=True)
class TTTS(_TopTwo):
    """Top-two Thompson sampling (Russo 2016). On linear arms it is L-T3S.

    The leader is the best arm of a posterior draw, and the challenger that of a draw in which the
    leader loses.

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    beta
        The chance of pulling the leader, or "adaptive" for its part in the doubt between the two
        arms (You et al. 2023).
    """

    _most_arms: ClassVar[Mapping[str, int]] = {"bernoulli": 1024, "poisson": 1024}
    _draws_leader: ClassVar[bool] = True

    def _challenger(self, key: Array, tie_breaker: Array, view: View, leader: Array) -> Array:
        rivals = view.rivals(leader)
        if view.model is not None:
            return family_challenger(key, view.model, view.evidence, leader, rivals, self._slack)
        assert isinstance(view.belief, Normal)
        modelled = normal_challenger(key, view.belief, leader, rivals, self._slack)
        # A real draw that the leader loses follows the law exactly, so the first such comes first.
        draws = view.evidence.draws[1:]
        values = jnp.where(rivals, draws, -jnp.inf)
        lost = values.max(axis=1) > draws[:, leader] + self._slack
        return jnp.where(lost.any(), values[lost.argmax()].argmax(), modelled)


@dataclass(frozen=True, kw_only=True)
class T3C(_TopTwo):
    """Top-two transportation cost (Shang et al. 2020). On linear arms it is L-T3C.

    The leader is the best arm of a posterior draw, and the challenger the arm that there is least
    evidence against.

    Parameters
    ----------
    epsilon
        Gather evidence that no arm beats the leader by more than this. It should match the
        `epsilon` of the stopping rule, and if it is None `identify` fills that in.
    draws
        On a model with no closed form, the new posterior draws for each choice: by default 2, or 16
        if the model has a context.
    beta
        The chance of pulling the leader, or "adaptive" for its part in the doubt between the two
        arms (You et al. 2023).

    Examples
    --------
    >>> policy = pb.policies.T3C(beta="adaptive")
    >>> agent = pb.Agent(pb.families.Gaussian(), 3, sampler="exact", policy=policy)
    """

    _draws_leader: ClassVar[bool] = True

    def _challenger(self, key: Array, tie_breaker: Array, view: View, leader: Array) -> Array:
        return cheapest_rival(tie_breaker, view, leader, self._slack)


@dataclass(frozen=True, kw_only=True)
class EBTCI(_TopTwo):
    """The empirical best leads, and ln(pulls) is added to each cost (Jourdan et al. 2022).

    That term keeps an arm with unlucky first rewards from being starved.

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    beta
        The chance of pulling the leader, or "adaptive" for its part in the doubt between the two
        arms (You et al. 2023).
    """

    def _challenger(self, key: Array, tie_breaker: Array, view: View, leader: Array) -> Array:
        penalised = view.belief.costs(leader, self._slack) + jnp.log(1.0 * view.evidence.pulls)
        return view.best(tie_breaker, -penalised, view.rivals(leader))


@dataclass(frozen=True, kw_only=True)
class TTEI(_TopTwo):
    """Top-two expected improvement (Qin et al. 2017). It treats every posterior as normal.

    Parameters
    ----------
    epsilon, draws
        As for `T3C`.
    beta
        The chance of pulling the leader, or "adaptive" for its part in the doubt between the two
        arms (You et al. 2023).
    """

    def _leader(self, tie_breaker: Array, view: View) -> Array:
        means, eligible = view.belief.means, view.evidence.eligible
        gaps = means - means.max(where=eligible, initial=-jnp.inf)
        return view.best(tie_breaker, log_improvement(gaps, view.belief.variances))

    def _challenger(self, key: Array, tie_breaker: Array, view: View, leader: Array) -> Array:
        gaps = view.belief.means - view.belief.means[leader] - self._slack
        gains = log_improvement(gaps, view.belief.gap_variances(leader))
        return view.best(tie_breaker, gains, view.rivals(leader))


def log_improvement(means: Array, variances: Array) -> Array:
    """ln E[max(X, 0)] for normal X, which stays finite far into the tail."""
    z = means / jnp.sqrt(variances)
    log_density = -(z**2 + math.log(2 * math.pi)) / 2
    tail = log_density - jnp.log(z**2 + 3 - 6 / (z**2 + 7))
    near = jnp.log(z * ndtr(z) + jnp.exp(log_density))
    return jnp.log(variances) / 2 + jnp.where(z < -5, tail, near)
