"""A world whose rewards come late."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits._utils import _options
from ppl_bandits._utils._labels import Labelled, by_label, split
from ppl_bandits.envs.protocol import Environment, Round
from ppl_bandits.errors import InputError, InputTypeError


class Delayed:
    """An environment whose rewards arrive some rounds after their decisions.

    `simulate` and `identify` then play the agent by `decide`, `report` and `expire`, with a round
    as one second. A reward that equals the agent's `default_reward` is never reported, and one that
    comes after its `timeout` is lost. Regret is still measured by the environment's own means.

    Parameters
    ----------
    env
        Any other environment.
    mean_delay
        In rounds: a number of at least 1, or one for each arm. Delays are geometric, and a reward
        with a delay of 1 comes just before the next decision.

    Examples
    --------
    >>> env = pb.envs.Delayed(pb.envs.Bernoulli([0.2, 0.8]), mean_delay=20)
    >>> agent = pb.Agent(pb.families.Bernoulli(), 2, sampler="exact", timeout=100, default_reward=0)
    >>> pb.simulate(agent, env, horizon=300).pulls.sum("run").idxmax().item()
    1
    """

    def __init__(self, env: Environment, mean_delay: ArrayLike) -> None:
        if isinstance(env, Delayed) or not isinstance(env, Environment):
            raise InputTypeError(f"Expected an environment that has no delays, not {env!r:.200}.")
        labels, entries = split(mean_delay)
        self.env, self.mean_delay = env, _options.finite("mean_delay", entries)
        # With no labels of their own, the delays go with the environment's arms.
        self._delay_labels = labels or getattr(env, "_labels", None)
        if self.mean_delay.ndim > 1 or (self.mean_delay < 1).any():
            raise InputError(
                "mean_delay must be a number of rounds, at least 1, or one for each arm, "
                f"not {mean_delay!r:.200}."
            )

    def _for_arms(self, arms: Sequence[Any]) -> np.ndarray:
        if not self.mean_delay.ndim:
            return np.full(len(arms), self.mean_delay)
        if len(self.mean_delay) != len(arms):
            raise InputError(
                f"The agent has {len(arms)} arms, but there are {len(self.mean_delay)} delays."
            )
        are_slots = tuple(arms) == tuple(range(len(arms))) and set(self._delay_labels or ()) != set(
            arms
        )
        labels = None if are_slots else self._delay_labels
        return by_label("mean_delay", Labelled(labels, self.mean_delay), arms)

    def init(self, key: jax.Array) -> Any:
        """That of `env`. See `pb.Environment`."""
        return self.env.init(key)

    def round(self, key: jax.Array, world: Any, t: jax.Array) -> Round:
        """That of `env`. See `pb.Environment`."""
        return self.env.round(key, world, t)

    def reward(self, key: jax.Array, world: Any, now: Round, arm: jax.Array) -> Any:
        """That of `env`. See `pb.Environment`."""
        return self.env.reward(key, world, now, arm)


def without_delays(env: Environment) -> Environment:
    return env.env if isinstance(env, Delayed) else env


def delays_of(env: Environment, arms: Sequence[Any]) -> np.ndarray | None:
    """The mean delays of these arms, if the environment has any."""
    return env._for_arms(arms) if isinstance(env, Delayed) else None
