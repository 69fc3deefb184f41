"""A bandit's settings, and their joining with the shapes of its data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._compile import Static
from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits._utils._numerics import Tree, padded
from ppl_bandits._utils._precision import ask_for_float64, is_float64
from ppl_bandits.bandit import Bandit, Chooser
from ppl_bandits.data import arrays, limits
from ppl_bandits.data.arms import Arms
from ppl_bandits.data.categories import MAX_INDICATORS, Categories, sizes
from ppl_bandits.data.history import History
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.families.base import Family
from ppl_bandits.forgetting import rules
from ppl_bandits.forgetting.rules import Rule
from ppl_bandits.model import contract, overflow
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.target import Density, Target
from ppl_bandits.policies import choosing
from ppl_bandits.policies import registry as policy_registry
from ppl_bandits.policies.protocol import Policy
from ppl_bandits.samplers import registry as sampler_registry
from ppl_bandits.samplers.capabilities import Capabilities, capabilities
from ppl_bandits.samplers.protocol import Sampler
from ppl_bandits.storage.events import Terms


@dataclass(frozen=True)
class Setup:
    """`params` and `gamma` are stacked over posteriors.

    `defaults` are a family's constants for arms that are added. `indices` are as in `BoundModel`.
    A joint model with `room` is told of so many arms, of which those past the last are spare.
    `params` have every digit, whether or not the bandit `is_float64`.
    """

    model: contract.BanditModel
    arms: Arms
    params: dict[str, np.ndarray]
    gamma: np.ndarray
    sampler: Sampler
    policy: Policy
    floor: float
    defaults: dict[str, float]
    indices: tuple[int, ...] | None = None
    room: int = 0
    forget: Rule | None = None
    require: str | None = None
    terms: Terms = Terms()  # noqa: RUF009
    is_float64: bool = field(default_factory=is_float64)

    def __post_init__(self) -> None:
        if self.floor * (present := len(self.arms.present)) > 1 + 1e-9:
            raise InputError(
                f"{present} arms cannot each have a floor of {self.floor:g} of the traffic. "
                f"It can be at most 1/{present}."
            )

    @property
    def arm_params(self) -> dict[str, np.ndarray]:
        """The constants with an entry for each arm, as a user gives them."""
        return jax.tree.map(itemgetter(0), self.params) if self.model.joint else self.params

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.sampler)

    @property
    def family(self) -> type[Family] | None:
        return Family.of(self.model.function)

    @property
    def has_fixed_size(self) -> bool:
        """Whether the model takes `arm`, and so must have the number of arms written into it."""
        return "arm" in self.model.data_arguments and not self.is_shaped_by_arms

    @property
    def is_shaped_by_arms(self) -> bool:
        """Whether the model is told the number of arms, or is given all their constants."""
        return bool(self.model.n_arms or (self.model.joint and self.params))

    @property
    def padded_params(self) -> dict[str, np.ndarray]:
        """`params`, with the last arm's repeated for any spare ones."""
        if not self.room:
            return self.params
        return {name: padded(x[0], self.room, "edge")[None] for name, x in self.params.items()}

    def with_room(self, room: int) -> "Setup":
        """With 0, the model is told of exactly its arms."""
        n_arms = self.model.n_arms and (room or len(self.arms))
        indices = tuple(range(len(self.arms))) if room else None
        return replace(self, model=replace(self.model, n_arms=n_arms), indices=indices, room=room)

    def with_sampler(self, sampler: Any) -> "Setup":
        sampler = sampler_registry.resolve(sampler)
        return replace(self, sampler=sampler, gamma=_gamma(sampler, self.arms, self.model.joint))

    def evaluator(self, density: Density) -> Evaluator:
        precision = sampler_registry.precision(self.sampler)
        params, gamma = self.padded_params, self.gamma.astype(precision)
        targets = Target(density, arrays.as_constants(params, precision), gamma)  # type: ignore[arg-type]
        model = BoundModel(density, len(self.arms), self.model.joint, self.indices)
        return Evaluator(model, targets, params)

    def chooser(self, density: Density) -> Chooser:
        """The policy before its first choice."""
        own = slice(None) if self.indices is None else list(self.indices)
        constants = jax.tree.map(itemgetter(own), self.arm_params)
        policy = policy_registry.suited(self.policy, density, constants)
        scores = _options.ability(policy, "_scores", "choose", "init")
        state = choosing.first_state(policy, len(self.arms))
        chances = _options.ability(policy, "_chances", "choose", "init")
        return Chooser(Static(policy), policy.n_draws, scores, state, chances)

    def begin(self, entropy: int, evaluator: Evaluator, history: History | None = None) -> Bandit:
        """A bandit that has learnt the rows of `history`, which it shares; or else none."""
        model = evaluator.model
        if history is None:
            history = History.empty(evaluator.row, model.n_arms, model.joint, bool(self.forget))
        self.check_state(evaluator, history.sizes)
        chooser = self.chooser(model.density)
        posteriors = sampler_registry.begin(self.sampler, evaluator, history, entropy)
        limits.check_observations(history.observed.sum(), self.capabilities.most_observations)
        return Bandit(evaluator, history, posteriors, chooser)

    def check_state(self, evaluator: Evaluator, sizes: np.ndarray) -> None:
        """Refuse posteriors with so many rows each if they would not fit in memory."""
        needed = sampler_registry.state_bytes(self.sampler, evaluator, sizes)
        limits.check_state(evaluator.model, needed)

    def restart(self, entropy: int, bandit: Bandit) -> Bandit:
        """These settings' sampler, started afresh on the rows of `bandit`."""
        fresh = self.begin(entropy, self.evaluator(bandit.model.density), bandit.history)
        return fresh._replace(chooser=bandit.chooser)

    def describe(self, seen: dict[str, Tree], known: Density | None = None) -> Evaluator:
        """Check the model on the rows `seen`, which need include no reward.

        `known` is the model's density on earlier rows, which saves tracing it again.
        """
        size = len(jax.tree.leaves(seen)[0]) if seen else 1
        assumed = {"reward": np.ones(size), "arm": np.arange(size) % len(self.arms)}
        assumed["position"] = np.zeros(size, int)
        seen = {k: v for k, v in (assumed | seen).items() if k in self.model.data_arguments}
        usual = jax.dtypes.canonicalize_dtype(float)
        params = jax.tree.map(itemgetter(0), arrays.as_constants(self.padded_params, usual))
        density = contract.bind(self.model, params, seen, known, self.family is not None)
        if self.family is None:
            density = contract.check_rows(density, params, seen, len(self.arms))
        return self.checked_evaluator(density, seen)

    def checked_evaluator(self, density: Density, seen: dict[str, Tree]) -> Evaluator:
        """It has a proper density and finite values in the middle of every arm's prior."""
        evaluator = self.evaluator(density)
        self._check_centre(evaluator, seen)
        if self.require is not None:
            evaluator.programs.requirement(self.require)
        return evaluator

    def refuse_needless_array(self, seen: dict[str, Tree]) -> None:
        """A first reward that is an array, where a number would do, is far more often a slip."""
        if shape := getattr(seen.get("reward"), "shape", ())[1:]:
            try:
                self.describe(seen | {"reward": np.ones(len(seen["reward"]))})
            except ModelError:
                return
            raise InputError(
                f"Each reward must be one number, but has shape {shape}. If the model is meant to "
                "take arrays, say so with example={'reward': ...}."
            )

    def _check_centre(self, evaluator: Evaluator, seen: dict[str, Tree]) -> None:
        size, params = evaluator.model.n_posteriors, evaluator.targets.params
        z = evaluator.centres + evaluator.centres.dtype.type(0.01)
        if family := self.family:
            # A family's prior can take longer to compile than all the rest of a first decision.
            constants = [x for name, x in params.items() if name not in family.signed]
            proper = np.all([(x > 0).reshape(size, -1).all(axis=1) for x in constants], axis=0)
        else:
            proper = np.isfinite(evaluator.programs.log_prior((size,), params, z)[0])
        if (bad := np.resize(~proper, len(self.arms))).any():
            ask_for_float64()
            raise ModelError(
                f"The prior's density is not finite for {self.arms.named(bad)}. "
                "Check its constants and arm_params: a scale must be above 0."
            )
        request = jax.tree.map(itemgetter(0), arrays.check_contexts(seen, evaluator))
        values = evaluator.values(z, request)
        if not (bad := ~np.isfinite(values)).any():
            return
        arrays.refuse_stray(evaluator.stray_request(request), 1)
        ask_for_float64()
        # A narrow prior, or some rows, can make up for a large feature. If not, a draw names it.
        if not overflow.in_values(evaluator, z, request, None):
            advice = contract.advice_on_value(evaluator.model.density, evaluator.params_of(0))
            raise ModelError(
                f"The value of {self.arms.named(bad)} is {values[bad][0]} in the middle of the "
                f"prior. {advice}"
            )


def configure(
    model: Callable[..., Any],
    arms: Arms,
    arm_params: Mapping[str, Any] | None,
    sampler: Any,
    policy: Any,
    floor: float = 0.0,
    *,
    forget: Any = None,
    categories: Categories | None = None,
    require: Any = None,
    terms: Terms = Terms(),  # noqa: B008
) -> Setup:
    refuse_if_forked()
    if not isinstance(require, str | None):
        raise InputError(f"require must name a deterministic site of the model, not {require!r}.")
    if not isinstance(floor, Real) or not 0 <= float(floor) <= 1:
        raise InputError(f"floor must be a share of the traffic from 0 to 1, not {floor!r}.")
    given, defaults = dict(arm_params or {}), {}
    if isinstance(model, Family):
        defaults = {name: value for name, value in model.defaults.items() if name not in given}
        given = model._for_arms(arms.labels) | given
        model = model.model
    levels = sizes(categories or {})
    if Family.of(model) and (features := sum(size for _, size in levels)) > MAX_INDICATORS:
        raise InputError(
            f"A family takes at most {MAX_INDICATORS:,} levels in all, not {features:,}. "
            "Write a model that looks up each level's effect by its code."
        )
    bandit_model = contract.read_signature(model, len(arms), given, levels)
    if levels and not {"context", "arm_context"} & set(bandit_model.data_arguments):
        raise InputError("categories are columns of a context, and the model takes none.")
    params = {name: arms.one_each(f"arm_params[{name!r}]", value) for name, value in given.items()}
    if bandit_model.joint:
        params = arrays.one_row(params)
    sampler = sampler_registry.resolve(sampler)
    gamma = _gamma(sampler, arms, bandit_model.joint)
    policy = policy_registry.resolve(policy)
    settings = bandit_model, arms, params, gamma, sampler, policy, float(floor), defaults
    return Setup(*settings, forget=rules.resolve(forget), require=require, terms=terms)


def has_gamma_by_arm(sampler: Sampler) -> bool:
    gamma = getattr(sampler, "gamma", None)
    return isinstance(gamma, Mapping) or np.ndim(gamma) > 0  # type: ignore[arg-type]


def _gamma(sampler: Sampler, arms: Arms, joint: bool) -> np.ndarray:
    gamma: Any = getattr(sampler, "gamma", None)
    if not has_gamma_by_arm(sampler):
        gamma = np.full(1 if joint else len(arms), 1.0 if gamma is None else gamma)
    elif joint:
        raise InputError("A joint model has one posterior, so gamma must be one number.")
    else:
        gamma = arms.one_each("gamma", gamma).reshape(len(arms))
    return _options.positive("gamma", gamma.tolist())
