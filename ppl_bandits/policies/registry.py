"""From what a user passes as `policy=` to a policy."""

from collections.abc import Mapping
from typing import Any

from ppl_bandits.model.target import Density
from ppl_bandits.policies.protocol import Policy
from ppl_bandits.policies.regret import UCB, Thompson, Uniform

BY_NAME = {"thompson": Thompson, "ucb": UCB, "uniform": Uniform}


def resolve(policy: Any) -> Policy:
    if isinstance(policy, str):
        if policy not in BY_NAME:
            raise ValueError(f"No policy is named {policy!r}. There are {', '.join(BY_NAME)}.")
        policy = BY_NAME[policy]
    if isinstance(policy, type):
        policy = policy()
    if not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be a name, or an object with n_draws, init and choose, not {policy!r}."
        )
    return policy


def suited(policy: Policy, density: Density, arm_params: Mapping[str, Any]) -> Policy:
    """The policy as it runs on this model. Built-in rules may depend on a family's constants."""
    suit = getattr(policy, "_suited_to", None)
    return policy if suit is None else suit(density, arm_params)
