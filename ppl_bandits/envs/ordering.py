"""An environment that has labels, with its arms in an agent's order."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import Static
from ppl_bandits._utils._labels import Labelled, by_label
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.envs.delayed import without_delays
from ppl_bandits.envs.margins import true_margins
from ppl_bandits.envs.protocol import Environment, Round


@dataclass(frozen=True)
class Reordered:
    """Its arm i is the arm `order[i]` of the environment in `static`."""

    static: Static
    order: tuple[int, ...]

    def init(self, key: jax.Array) -> Tree:
        return self.static.value.init(key)

    def round(self, key: jax.Array, world: Tree, t: jax.Array) -> Round:
        return _picked(self.static.value.round(key, world, t), np.array(self.order))

    def reward(self, key: jax.Array, world: Tree, now: Round, arm: jax.Array) -> Tree:
        own = _picked(now, np.argsort(self.order))
        return self.static.value.reward(key, world, own, jnp.array(self.order)[arm])

    def margins(self, site: str, world: Tree, now: Round) -> jax.Array | None:
        found = true_margins(self.static.value, site, world, _picked(now, np.argsort(self.order)))
        return None if found is None else found[np.array(self.order)]


def _picked(now: Round, order: np.ndarray) -> Round:
    means, arm_context = jax.tree.map(itemgetter(order), (now.means, now.arm_context))
    return now._replace(means=means, arm_context=arm_context)


def in_order(env: Environment, arms: Sequence[Any]) -> Environment:
    """Labels that came with an environment's numbers must be the arms.

    Those that it has anyway, such as a data set's classes, count only if they are the arms. Any
    delays are left out, since a simulation plays those itself.
    """
    env = without_delays(env)
    labels, names = getattr(env, "_labels", None), getattr(env, "_names", ())
    if labels is None and set(names) != set(arms):
        return env
    own = labels or names
    # Slots 0, 1, 2 and so on name nothing, so they take the entries as they stand.
    if tuple(arms) == tuple(range(len(own))) and set(own) != set(arms):
        return env
    order = tuple(by_label("The environment", Labelled(own, list(range(len(own)))), arms))
    return env if order == tuple(range(len(order))) else Reordered(Static(env), order)
