"""What the rules for finding the best arm share: a belief that suits the model, and a start."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import when
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.model.target import Density
from ppl_bandits.policies.protocol import Evidence
from ppl_bandits.stopping.beliefs import Belief, Normal, Recent, from_draws, widened
from ppl_bandits.stopping.closed_form import ClosedForm
from ppl_bandits.stopping.thresholds import check_epsilon

type Array = jax.Array

_REMEMBERED = 64
_DRAWS_WITH_MEMORY = 2
_DRAWS_WITHOUT = 16


class View(NamedTuple):
    """What a rule chooses from. `model` is None where the belief comes from draws."""

    evidence: Evidence
    belief: Belief
    model: Any

    def best(self, tie_breaker: Array, scores: Array, among: Array | None = None) -> Array:
        """The highest score in a mask, or if that is None or empty, among the eligible arms.

        Ties go by `tie_breaker`, one uniform number. Random numbers are most of the cost of a
        round.
        """
        eligible = self.evidence.eligible
        among = eligible if among is None else jnp.where(among.any(), among, eligible)
        scores = jnp.where(among & ~jnp.isnan(scores), scores, -jnp.inf)
        tied = jnp.cumsum(among & (scores == scores.max()))
        return jnp.argmax(tied > jnp.minimum(tie_breaker * tied[-1], tied[-1] - 1))

    def rivals(self, leader: Array) -> Array:
        return self.evidence.eligible & (jnp.arange(len(self.evidence.eligible)) != leader)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A rule's options. `Suited` is the policy that runs it on a model.

    Parameters
    ----------
    epsilon
        Gather evidence that no arm beats the leader by more than this. It should match the
        `epsilon` of the stopping rule, and if it is None `identify` fills that in.
    draws
        On a model with no closed form, the new posterior draws for each choice. By default 2,
        pooled with recent ones; or 16 if the model has a context, which makes old draws useless.
    """

    epsilon: float | None = None
    draws: int | None = None

    _families: ClassVar[tuple[str, ...] | None] = None
    _most_arms: ClassVar[Mapping[str, int]] = {}
    _draws_leader: ClassVar[bool] = False
    _starts_with_each_arm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            check_epsilon(self.epsilon)
        if self.draws is not None:
            _options.whole_number("draws", self.draws, 2)

    @property
    def _slack(self) -> float:
        return float(self.epsilon or 0)

    def _start(self, n_arms: int, model: Any) -> Any:
        return None

    def _step(self, key: Array, state: Any, view: View) -> tuple[Any, Array]:
        raise NotImplementedError

    def _finalists(self, key: Array, state: Any, view: View) -> Array:
        """The arms that the rule has not ruled out."""
        return view.evidence.eligible

    def _check_arms(self, n_arms: int) -> None:
        """Refuse a number of arms that the options do not allow."""

    def _suited_to(self, density: Density, arm_params: Mapping[str, Any]) -> "Suited":
        contextual = "context" in density.row or "arm_context" in density.row
        joint = "arm" in density.row or "arm_context" in density.row
        return Suited(self, ClosedForm.of(density, arm_params), not contextual, joint)

    # Called directly, as by a policy that wraps it, a rule knows of no model and goes by draws.
    @property
    def n_draws(self) -> int:
        """The posterior draws for each choice. See `pb.Policy`."""
        return self.draws or _DRAWS_WITHOUT

    def init(self, n_arms: int) -> Any:
        """The first state. See `pb.Policy`."""
        return Suited(self, None, remembers=False).init(n_arms)

    def choose(self, key: Array, state: Any, evidence: Evidence) -> tuple[Any, Array]:
        """Choose an arm, once an agent has fitted the rule to its model. See `pb.Policy`."""
        return Suited(self, None, remembers=False).choose(key, state, evidence)


_FAMILY_NAMES = {"linear": "LinearArms"}


@dataclass(frozen=True)
class Suited:
    """A rule on one model. Its state is the recent draws, if it keeps any, and the rule's own."""

    rule: Rule
    model: ClosedForm | None
    remembers: bool
    joint: bool = False

    def __post_init__(self) -> None:
        family, allowed = self.model.family if self.model else None, self.rule._families
        if allowed is not None and family not in allowed:
            names = " or ".join(_FAMILY_NAMES.get(name, name.capitalize()) for name in allowed)
            raise ModelError(
                f"{type(self.rule).__name__} needs the model to be pb.families.{names}. "
                'The policies "t3c", "ttts" and "eb-tci" work on any model.'
            )
        check_epsilon(self.rule._slack, family)
        if self.model and self.model.n_arms > self.rule._most_arms.get(self.model.family, math.inf):
            raise InputError(
                f"On this family {type(self.rule).__name__} takes at most "
                f"{self.rule._most_arms[self.model.family]:,} arms, not {self.model.n_arms:,}, "
                'since its cost grows as their square. "t3c" and "lingape" have no such limit.'
            )

    @property
    def n_draws(self) -> int:
        if self.model is not None:
            return int(self.rule._draws_leader)
        return self.rule.draws or (_DRAWS_WITH_MEMORY if self.remembers else _DRAWS_WITHOUT)

    def given(self, n_arms: int, **options: Any) -> "Suited":
        """With `options` for those of the rule's that are None."""
        unset = {k: v for k, v in options.items() if getattr(self.rule, k, 0) is None}
        rule = replace(self.rule, **unset)
        rule._check_arms(n_arms)
        return replace(self, rule=rule)

    def finalists(self, key: Array, state: Any, evidence: Evidence, belief: Belief) -> Array:
        return self.rule._finalists(key, state[1], View(evidence, belief, self.model))

    def init(self, n_arms: int) -> tuple[Recent | None, Any]:
        recent = None
        if self.model is None and self.remembers:
            recent = Recent.empty(max(_REMEMBERED, self.n_draws), n_arms)
        return recent, self.rule._start(n_arms, self.model)

    def choose(self, key: Array, state: Any, evidence: Evidence) -> tuple[Any, Array]:
        recent, own = state
        belief: Belief
        if self.model is not None:
            belief = self.model.belief(evidence.pulls, jnp.asarray(evidence.mean_rewards))
        elif recent is None:
            draws = jnp.where(evidence.eligible, evidence.draws, 0)
            belief = from_draws(draws, jnp.ones_like(draws))
        else:
            recent = recent.add(evidence.draws, evidence.pulls, evidence.eligible)
            belief = recent.belief(evidence.pulls)
        if self.model is None and not self.joint:
            assert isinstance(belief, Normal)
            belief = widened(belief, evidence.pulls, evidence.eligible)
        view = View(evidence, belief, self.model)
        stepped, arm = self.rule._step(key, own, view)
        if self.model is None or not self.rule._starts_with_each_arm:
            return (recent, stepped), arm

        def start(_: Any) -> tuple[Any, Array]:
            return own, view.best(jax.random.uniform(key), jnp.zeros(len(untried)), untried)

        untried = evidence.eligible & (evidence.pulls == 0)
        stepped, arm = when(untried.any(), start, (stepped, arm))
        return (recent, stepped), arm
