"""A bandit's settings, and their joining with the shapes of its data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits import _options
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import inputs, limits, programs
from ppl_bandits.agent.arms import Arms
from ppl_bandits.agent.core import Bandit, Core, Static
from ppl_bandits.errors import ModelError
from ppl_bandits.families.base import Family
from ppl_bandits.model import contract
from ppl_bandits.model.rows import capacity_for
from ppl_bandits.model.target import Density, Target
from ppl_bandits.policies import registry as policy_registry
from ppl_bandits.policies.protocol import Policy
from ppl_bandits.samplers import registry as sampler_registry
from ppl_bandits.samplers.protocol import Sampler


@dataclass(frozen=True)
class Setup:
    """`params` and `gamma` are stacked over posteriors.

    `defaults` are a family's constants for arms that are added. `indices` are as in `Core`.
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

    def __post_init__(self) -> None:
        if self.floor * (present := len(self.arms.present)) > 1 + 1e-9:
            raise ValueError(
                f"{present} arms cannot each have a floor of {self.floor:g} of the traffic. "
                f"It can be at most 1/{present}."
            )

    @property
    def arm_params(self) -> dict[str, np.ndarray]:
        """The constants with an entry for each arm, as a user gives them."""
        return jax.tree.map(itemgetter(0), self.params) if self.model.joint else self.params

    @property
    def family(self) -> type[Family] | None:
        return Family.of(self.model.function)

    def core(self, density: Density) -> Core:
        own = slice(None) if self.indices is None else list(self.indices)
        constants = jax.tree.map(itemgetter(own), self.arm_params)
        policy = Static(policy_registry.suited(self.policy, density, constants))
        joint, sampler = self.model.joint, Static(self.sampler)
        return Core(density, len(self.arms), joint, sampler, policy, self.floor, self.indices)

    def targets(self, density: Density) -> Target:
        return Target(density, *jax.device_put((self.params, self.gamma)))

    def begin(self, key: np.ndarray, core: Core, targets: Target) -> Bandit:
        """Start from the prior."""
        limits.check_state(core, targets)
        capacity = capacity_for(0, core.density.row)
        return Bandit(core, targets, *programs.begin(core, capacity, key, targets))

    def with_sampler(self, sampler: Any) -> "Setup":
        sampler = sampler_registry.resolve(sampler)
        return replace(self, sampler=sampler, gamma=_gamma(sampler, self.arms, self.model.joint))

    def restart(self, key: np.ndarray, bandit: Bandit) -> Bandit:
        """These settings' sampler, started afresh on the rows of `bandit`, which it shares."""
        core = replace(bandit.core, static_sampler=Static(self.sampler))
        fresh = self.begin(key, core, replace(bandit.targets, gamma=jax.device_put(self.gamma)))
        fresh = fresh._replace(state=(fresh.state[0], bandit.state[1]))
        if not bandit.history.store.rows_used:
            return fresh._replace(history=bandit.history)
        return programs.observed(~key, fresh, bandit.history)

    def describe(self, seen: dict[str, Tree]) -> tuple[Core, Target]:
        """Check the model on the rows `seen`, which need include no reward."""
        size = len(jax.tree.leaves(seen)[0]) if seen else 1
        assumed = {"reward": np.ones(size), "arm": np.arange(size) % len(self.arms)}
        seen = {k: v for k, v in (assumed | seen).items() if k in self.model.data_arguments}
        first_params = jax.tree.map(itemgetter(0), self.params)
        density = contract.bind(self.model, first_params, seen, len(self.arms))
        core, targets = self.core(density), self.targets(density)
        self._check_centre(core, targets, seen)
        return core, targets

    def refuse_needless_array(self, seen: dict[str, Tree]) -> None:
        """A first reward that is an array, where a number would do, is far more often a slip."""
        if shape := getattr(seen.get("reward"), "shape", ())[1:]:
            try:
                self.describe(seen | {"reward": np.ones(len(seen["reward"]))})
            except ModelError:
                return
            raise ValueError(
                f"Each reward must be one number, but has shape {shape}. If the model is meant to "
                "take arrays, say so with example={'reward': ...}."
            )

    def _check_centre(self, core: Core, targets: Target, seen: dict[str, Tree]) -> None:
        def first(name: str, repeats: Any) -> Tree:
            rows = inputs.conform(name, seen[name], core.density.row[name])
            return jax.tree.map(itemgetter(repeats), rows)

        picks = {"context": 0, "arm_context": np.zeros(core.n_arms, int)}
        request = {name: first(name, pick) for name, pick in picks.items() if name in seen}
        log_priors, values = jax.device_get(programs.examine(core, targets, request))
        if (bad := np.resize(~np.isfinite(log_priors), core.n_arms)).any():
            raise ModelError(
                f"The prior's density is not finite for {self.arms.named(bad)}. "
                "Check its constants and arm_params: a scale must be above 0."
            )
        if (bad := ~np.isfinite(values)).any():
            raise ModelError(
                f"The value of {self.arms.named(bad)} is {values[bad][0]} in the middle of the "
                "prior. Ordinal, categorical and some heavy-tailed rewards have no mean. "
                + contract.VALUE_ADVICE
            )


def configure(
    model: Callable[..., Any],
    arms: Arms,
    arm_params: Mapping[str, Any] | None,
    sampler: Any,
    policy: Any,
    floor: float = 0.0,
) -> Setup:
    if not isinstance(floor, Real) or not 0 <= float(floor) <= 1:
        raise ValueError(f"floor must be a share of the traffic from 0 to 1, not {floor!r}.")
    given, defaults = dict(arm_params or {}), {}
    if isinstance(model, Family):
        defaults = {name: value for name, value in model.defaults.items() if name not in given}
        given = model.arm_params(len(arms)) | given
        model = model.model
    bandit_model = contract.read_signature(model, len(arms), given)
    params = {name: arms.one_each(f"arm_params[{name!r}]", value) for name, value in given.items()}
    if bandit_model.joint:
        params = inputs.one_row(params)
    sampler = sampler_registry.resolve(sampler)
    gamma = _gamma(sampler, arms, bandit_model.joint)
    policy = policy_registry.resolve(policy)
    return Setup(bandit_model, arms, params, gamma, sampler, policy, float(floor), defaults)


def has_gamma_by_arm(sampler: Sampler) -> bool:
    gamma = getattr(sampler, "gamma", None)
    return isinstance(gamma, Mapping) or np.ndim(gamma) > 0  # type: ignore[arg-type]


def _gamma(sampler: Sampler, arms: Arms, joint: bool) -> np.ndarray:
    gamma: Any = getattr(sampler, "gamma", None)
    if not has_gamma_by_arm(sampler):
        gamma = np.full(1 if joint else len(arms), 1.0 if gamma is None else gamma)
    elif joint:
        raise ValueError("A joint model has one posterior, so gamma must be one number.")
    else:
        gamma = arms.one_each("gamma", gamma).reshape(len(arms))
    return _options.positive("gamma", gamma.tolist()).astype(jax.dtypes.canonicalize_dtype(float))
