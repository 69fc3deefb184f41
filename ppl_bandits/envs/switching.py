"""A world that changes."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.envs.delayed import Delayed
from ppl_bandits.envs.margins import true_margins
from ppl_bandits.envs.ordering import in_order
from ppl_bandits.envs.protocol import Environment, Round
from ppl_bandits.errors import InputError, InputTypeError


class Switching:
    """Each of some environments in turn. The last one stays.

    Parameters
    ----------
    environments
        They must have the same arms, and contexts and rewards of the same shapes. Each counts its
        own rounds from 0. Many that differ a little make a slow drift.
    every
        The rounds that each lasts.

    Examples
    --------
    >>> before, after = pb.envs.Bernoulli([0.8, 0.2]), pb.envs.Bernoulli([0.1, 0.2])
    >>> env = pb.envs.Switching([before, after], every=500)
    """

    def __init__(self, environments: Iterable[Environment], every: int) -> None:
        self.every = _options.whole_number("every", every)
        given = list(environments) if isinstance(environments, Iterable) else []
        if not given or not all(isinstance(env, Environment) for env in given):
            raise InputTypeError(f"Expected a list of environments, not {environments!r:.200}.")
        if any(isinstance(env, Delayed) for env in given):
            raise InputTypeError("Delays go around the whole, as in Delayed(Switching(...), 100).")
        for kind in ("_labels", "_names"):
            if labels := next((x for env in given if (x := getattr(env, kind, None))), None):
                setattr(self, kind, labels)
                given = [in_order(env, labels) for env in given]
                break
        self.environments = given
        first, *others = map(_shapes, given)
        for place, shapes in enumerate(others, 1):
            if shapes != first:
                raise InputError(
                    f"Environment {place} has the shapes {shapes}, but the first has {first}."
                )

    def init(self, key: jax.Array) -> list[Any]:
        """A world for each environment. See `pb.Environment`."""
        keys = jax.random.split(key, len(self.environments))
        return [env.init(own) for env, own in zip(self.environments, keys, strict=True)]

    def round(self, key: jax.Array, world: list[Any], t: jax.Array) -> Round:
        """That of the environment whose turn it is. See `pb.Environment`."""
        turn = jnp.minimum(t // self.every, len(self.environments) - 1)
        pairs = zip(self.environments, world, strict=True)
        rounds = [env.round(key, own, t - turn * self.every) for env, own in pairs]
        return Round._make((*_chosen(turn, [now[:3] for now in rounds]), (turn, rounds)))

    def reward(self, key: jax.Array, world: list[Any], now: Round, arm: jax.Array) -> Any:
        """That of the environment whose turn it is. See `pb.Environment`."""
        turn, rounds = now.hidden
        parts = zip(self.environments, world, rounds, strict=True)
        return _chosen(turn, [env.reward(key, own, its, arm) for env, own, its in parts])

    def margins(self, site: str, world: list[Any], now: Round) -> jax.Array | None:
        """Those of the environment whose turn it is, if all have them. See `pb.Environment`."""
        turn, rounds = now.hidden
        parts = zip(self.environments, world, rounds, strict=True)
        found = [true_margins(env, site, own, its) for env, own, its in parts]
        return None if any(x is None for x in found) else _chosen(turn, found)


def _chosen(turn: jax.Array, options: list[Tree]) -> Tree:
    return jax.tree.map(itemgetter(turn), jax.tree.map(lambda *x: jnp.stack(x), *options))


def _shapes(env: Environment) -> dict[str, Tree]:
    def first(key: jax.Array) -> dict[str, Tree]:
        now = env.round(key, world := env.init(key), jnp.int32(0))
        shown = {"means": now.means, "context": now.context, "arm_context": now.arm_context}
        return shown | {"reward": env.reward(key, world, now, jnp.int32(0))}

    return jax.tree.map(lambda x: str(x.shape), jax.eval_shape(first, jax.random.key(0)))
