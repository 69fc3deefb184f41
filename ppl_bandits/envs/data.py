"""Environments that resample a data set."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits._utils._labels import Labelled, aligned
from ppl_bandits._utils._options import finite
from ppl_bandits.envs.base import traceable
from ppl_bandits.envs.parametric import FixedMeans
from ppl_bandits.envs.protocol import Round
from ppl_bandits.errors import InputError


@traceable
class Classification:
    """Each round shows the features of a random example, and the arm for its label pays 1.

    The arms are the distinct labels in sorted order, which `classes` lists. An agent whose arms
    are those labels may have them in any order.

    Parameters
    ----------
    features
        A row for each example.
    labels
        Each example's class.
    """

    def __init__(self, features: ArrayLike, labels: ArrayLike) -> None:
        self.features = finite("features", features)
        labels = np.asarray(labels)
        if labels.ndim != 1 or not labels.size or labels.shape != self.features.shape[:1]:
            raise InputError(
                "features and labels need one entry for each example, "
                f"but their shapes are {self.features.shape} and {labels.shape}."
            )
        if labels.dtype.kind == "f":
            finite("labels", labels)
        classes, self._answers = np.unique(labels, return_inverse=True)
        self.classes = self._names = tuple(classes.tolist())

    def init(self, key: jax.Array) -> None:
        """Nothing varies between runs. See `pb.Environment`."""
        return None

    def round(self, key: jax.Array, world: None, t: jax.Array) -> Round:
        """A random example. See `pb.Environment`."""
        example = jax.random.randint(key, (), 0, len(self.features))
        means = jax.nn.one_hot(jnp.asarray(self._answers)[example], len(self.classes))
        return Round(means, context=jnp.asarray(self.features)[example])

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        """1 for the example's class, and otherwise 0. See `pb.Environment`."""
        return now.means[arm]


@traceable
class Empirical(FixedMeans):
    """Each arm replays its recorded rewards, with replacement.

    Parameters
    ----------
    rewards
        A list of rewards for each arm. The lists may differ in length.
    counts
        How often each of those rewards was seen, if not once.
    """

    def __init__(
        self, rewards: Sequence[ArrayLike], counts: Sequence[ArrayLike] | None = None
    ) -> None:
        labels, (rewards, counts) = aligned(rewards=rewards, counts=counts)
        values = [finite("rewards", arm) for arm in rewards]
        if not values or any(arm.ndim != 1 or not arm.size for arm in values):
            raise InputError("rewards must hold a list of at least one reward for each arm.")
        weights = [np.ones_like(arm) for arm in values]
        if counts is not None:
            weights = [finite("counts", arm) for arm in counts]
        if [arm.shape for arm in weights] != [arm.shape for arm in values]:
            raise InputError("counts must have one entry for each entry of rewards.")
        if any(np.any(arm < 0) or np.any(arm % 1) or not arm.any() for arm in weights):
            raise InputError(
                "counts must be whole numbers of at least 0, and not all 0 for an arm."
            )
        totals = np.array([arm.sum() for arm in weights])
        if totals.sum() >= 2**31:
            raise InputError(f"counts must add up to less than {2**31:,}.")
        means = [np.average(v, weights=w) for v, w in zip(values, weights, strict=True)]
        super().__init__(Labelled(labels, means))
        self._rewards = np.concatenate(values)
        self._ends = np.cumsum(np.concatenate(weights)).astype(np.int32)
        self._bounds = np.append(0, np.cumsum(totals)).astype(np.int32)

    def reward(self, key: jax.Array, world: None, now: Round, arm: jax.Array) -> jax.Array:
        """One of the arm's recorded rewards. See `pb.Environment`."""
        bounds = jnp.asarray(self._bounds)
        observation = jax.random.randint(key, (), bounds[arm], bounds[arm + 1], jnp.int32)
        return jnp.asarray(self._rewards)[jnp.searchsorted(self._ends, observation, side="right")]
