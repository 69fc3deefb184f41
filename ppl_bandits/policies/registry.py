"""From what a user passes as `policy=` to a policy."""

from collections.abc import Mapping
from typing import Any

from ppl_bandits import policies
from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.model.target import Density
from ppl_bandits.policies.protocol import Policy

BY_NAME: dict[str, type] = {
    "thompson": policies.Thompson,
    "ids": policies.InformationDirected,
    "ucb": policies.UCB,
    "uniform": policies.Uniform,
    "round-robin": policies.RoundRobin,
    "ttts": policies.TTTS,
    "t3c": policies.T3C,
    "eb-tci": policies.EBTCI,
    "ttei": policies.TTEI,
    "track-and-stop": policies.TrackAndStop,
    "lucb": policies.LUCB,
    "sequential-halving": policies.SequentialHalving,
    "successive-rejects": policies.SuccessiveRejects,
    "l-t3s": policies.TTTS,
    "l-t3c": policies.T3C,
    "l-t3c-greedy": policies.GreedyT3C,
    "lingape": policies.LinGapE,
    "lingame": policies.LinGame,
    "lingame-c": policies.LinGameC,
    "g-allocation": policies.GAllocation,
    "xy-allocation": policies.XYAllocation,
}


def resolve(policy: Any) -> Policy:
    if isinstance(policy, str):
        if policy not in BY_NAME:
            raise InputError(f"No policy is named {policy!r}. There are {', '.join(BY_NAME)}.")
        policy = BY_NAME[policy]
    if isinstance(policy, type):
        policy = policy()
    if not isinstance(policy, Policy):
        raise InputTypeError(
            f"policy must be a name, or an object with n_draws, init and choose, not {policy!r}."
        )
    return policy


def suited(policy: Policy, density: Density, arm_params: Mapping[str, Any]) -> Policy:
    """The policy as it runs on this model. Built-in rules may depend on a family's constants."""
    suit = getattr(policy, "_suited_to", None)
    return policy if suit is None else suit(density, arm_params)
