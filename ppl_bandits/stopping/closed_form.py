"""The families whose evidence follows from each arm's pulls and mean reward alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from ppl_bandits import families
from ppl_bandits.families.base import Family
from ppl_bandits.model.target import Density
from ppl_bandits.stopping.beliefs import Belief, Counted, Normal

type Array = jax.Array

_NAMES: dict[Any, str] = {
    families.Gaussian: "gaussian",
    families.Bernoulli: "bernoulli",
    families.Poisson: "poisson",
    families.LinearArms: "linear",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ClosedForm:
    """A family's name and its constants for each arm. Equal ones share compiled code."""

    family: str = field(metadata={"static": True})
    constants: dict[str, Any]

    @classmethod
    def of(cls, density: Density, arm_params: Mapping[str, Any]) -> "ClosedForm | None":
        family = _NAMES.get(Family.of(getattr(density.call, "function", None)))
        if family is None:
            return None
        return cls(family, {name: np.array(x, float) for name, x in arm_params.items()})

    def _identity(self) -> tuple[Any, ...]:
        arrays = sorted(self.constants.items())
        return self.family, *((name, x.shape, x.tobytes()) for name, x in arrays)

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClosedForm) and self._identity() == other._identity()

    def constant(self, name: str) -> Array:
        return jnp.asarray(self.constants[name], float)

    @property
    def n_arms(self) -> int:
        return len(next(iter(self.constants.values())))

    @property
    def features(self) -> Array:
        return self.constant("features")

    @property
    def noise_sd(self) -> Array:
        return self.constant("noise_sd")

    def belief(self, pulls: Array, mean_rewards: Array, widens: bool = False) -> Belief:
        """From the rewards alone for independent arms, and by ridge regression for linear ones.

        If it `widens`, the prior's sd is at least the length of weights that the rewards call for.
        """
        pulls = 1.0 * pulls
        if self.family == "gaussian":
            return Normal(mean_rewards, self.noise_sd / jnp.sqrt(pulls))
        if self.family != "linear":
            return Counted(self.family, mean_rewards, pulls)
        sizes = pulls / self.noise_sd**2
        prior_sd = self.constant("prior_sd")[0]
        if widens:
            lengths = jnp.linalg.norm(self.features, axis=1)
            needed = jnp.where(lengths > 0, abs(mean_rewards) / lengths, 0).max()
            prior_sd = jnp.maximum(prior_sd, needed)
        root = self.whitened(sizes, prior_sd**-2)
        return Normal(root @ ((sizes * mean_rewards) @ root), root)

    def whitened(self, sizes: Array, ridge: Array) -> Array:
        """The features in coordinates where ridge I + sum of size x x' is the identity."""
        features = self.features
        gram = (features.T * sizes) @ features + ridge * jnp.eye(features.shape[1])
        return solve_triangular(jnp.linalg.cholesky(gram), features.T, lower=True).T
