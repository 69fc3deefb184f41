"""A model bound to its arms and to the shapes of its data, as compiled code uses it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model import contract
from ppl_bandits.model.target import Density, Target

CONTEXTS = ("context", "arm_context")
_THE_ONLY_POSTERIOR = np.zeros(1, int)


@dataclass(frozen=True)
class BoundModel:
    """It has one posterior for each arm, or if it is `joint`, one for all.

    `targets` and draws `z` are stacked over posteriors. A `request` is a dict with the `context`
    and each arm's `arm_context`, where the model has them. `indices` are the numbers by which a
    joint model knows the arms, if it also has removed ones.
    """

    density: Density
    n_arms: int
    joint: bool
    indices: tuple[int, ...] | None = None

    @property
    def n_posteriors(self) -> int:
        return 1 if self.joint else self.n_arms

    def posterior_of(self, arm: Any) -> Any:
        return 0 * arm if self.joint else arm

    def posteriors_of(self, arms: np.ndarray) -> np.ndarray:
        """The distinct posteriors of some arms."""
        return _THE_ONLY_POSTERIOR if self.joint else arms

    def target_of(self, targets: Target, posterior: Any) -> Target:
        return jax.tree.map(itemgetter(0 if self.joint else posterior), targets)

    def over_posteriors(self, function: Callable[..., Tree], *stacked: Tree) -> Tree:
        if not self.joint:
            return jax.vmap(function)(*stacked)
        # Without vmap, the sampler's loops stay simple loops.
        result = function(*jax.tree.map(itemgetter(0), stacked))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

    def request(self, now: Any) -> Tree:
        """The contexts that the model takes, from an environment's round."""
        return {name: getattr(now, name) for name in CONTEXTS if name in self.density.row}

    def row(self, request: Tree, arm: jax.Array, reward: Tree) -> Tree:
        """The row that would record `reward` from `arm`, in the types that are stored."""
        index = arm if self.indices is None else jnp.array(self.indices)[arm]
        row = request | {"arm": index, "position": 0, "reward": reward}
        if "arm_context" in request:
            row["arm_context"] = jax.tree.map(itemgetter(arm), request["arm_context"])
        row = {name: row[name] for name in self.density.row}
        return jax.tree.map(lambda x, leaf: jnp.asarray(x, leaf.dtype), row, self.density.row)

    def values(self, targets: Target, z: jax.Array, request: Tree) -> jax.Array:
        return self.over_arms(partial(contract.value, self.density), targets, z, request)

    def over_arms(
        self, function: Callable[..., jax.Array], targets: Target, z: jax.Array, request: Tree
    ) -> jax.Array:
        """`function(params, z, row)` for each arm."""
        params, request = jax.tree.map(jnp.asarray, (targets.params, request))

        def of_arm(arm: jax.Array) -> jax.Array:
            own = itemgetter(0 if self.joint else arm)
            row = self.row(request, arm, self.density.placeholder()["reward"])
            return function(jax.tree.map(own, params), own(z), row)

        return jax.vmap(of_arm)(jnp.arange(self.n_arms))
