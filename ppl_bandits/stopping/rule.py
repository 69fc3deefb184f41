"""When the best arm may be named. `Agent.best_arm` and `identify` both judge by this."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from ppl_bandits.errors import InputError
from ppl_bandits.stopping import thresholds
from ppl_bandits.stopping.beliefs import Belief
from ppl_bandits.stopping.closed_form import ClosedForm
from ppl_bandits.stopping.discounts import Discounts
from ppl_bandits.stopping.requirement import Required

type Array = jax.Array

RULES = ("chernoff", "bayesian")
# Without a closed form the evidence is estimated from this many draws, to about 6%.
DRAWS = 512


class Judgement(NamedTuple):
    arm: Array
    statistic: Array
    threshold: Array

    @property
    def stop(self) -> Array:
        return self.statistic > self.threshold


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stopping:
    """A stopping rule on one model, which is None if it has no closed form."""

    model: ClosedForm | None
    threshold: thresholds.Threshold
    epsilon: float = field(metadata={"static": True})
    bayesian: bool = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        model: ClosedForm | None,
        present: np.ndarray,
        labels: Any,
        *,
        delta: float,
        epsilon: float,
        threshold: str,
        rule: str,
        norm_bound: float | None,
    ) -> "Stopping":
        """Check a user's options. `present` lists the arms that compete."""
        if not isinstance(rule, str) or rule not in RULES:
            raise InputError(f"rule must be one of {', '.join(RULES)}, not {rule!r}.")
        family = None if model is None else model.family
        epsilon = thresholds.check_epsilon(epsilon, family)
        proof: str | thresholds.LinearConstants | None = family
        if model is not None and family == "linear":
            proof = thresholds.LinearConstants.of(**model.constants)
            if not epsilon:
                _refuse_twins(model.constants["features"], present, labels)
        needed = thresholds.choose(threshold, delta, len(present), proof, norm_bound)
        return cls(model, needed, epsilon, rule == "bayesian")

    def judge(
        self,
        belief: Belief,
        competing: Array,
        n: Array,
        discounts: Discounts | None = None,
        required: Required | None = None,
    ) -> Judgement:
        """The leader among a mask of arms, the evidence for it, and what n pulls require.

        Under a requirement, the leader must meet it, and each rival must be worse or fail it.
        """
        arm = jnp.argmax(standings(belief, competing)) if required is None else required.leader
        rivals = competing & (jnp.arange(len(competing)) != arm)
        costs = belief.costs(arm, self.epsilon)
        if discounts is not None:
            costs = discounts.applied(costs, arm, belief.gap_variances(arm))
        costs = jnp.where(rivals, costs, jnp.inf)
        if self.model is None:
            # Draws that do not vary show a stuck sampler sooner than a known gap.
            costs = jnp.where(rivals & ~(belief.gap_variances(arm) > 0), 0, costs)
        if required is not None:
            costs = jnp.maximum(costs, required.costs).at[arm].set(required.costs[arm])
        needed = self.threshold.at(n)
        if not self.bayesian:
            return Judgement(arm, costs.min(), needed)
        # -ln of the summed chances that a rival wins, which bound the chance that any does.
        log_chances = jnp.where(jnp.isinf(costs), -jnp.inf, log_ndtr(-jnp.sqrt(2 * costs)))
        needed = (jnp.sqrt(needed) + math.sqrt(0.5)) ** 2 + math.log(2 * math.pi) / 2
        return Judgement(arm, jnp.maximum(-jax.nn.logsumexp(log_chances), 0), needed)

    def belief(self, pulls: Array, mean_rewards: Array) -> Belief:
        """That of a closed form. Only the proven threshold allows for a linear prior's bias."""
        assert self.model is not None
        return self.model.belief(pulls, mean_rewards, self.threshold.kind == "approximate")


def standings(belief: Belief, competing: Array) -> Array:
    """The arms' means, with those of which nothing is known behind the rest."""
    last = jnp.finfo(belief.means.dtype).min
    return jnp.where(
        competing, jnp.where(jnp.isinf(belief.variances), last, belief.means), -jnp.inf
    )


def _refuse_twins(features: np.ndarray, present: np.ndarray, labels: Any) -> None:
    seen: dict[bytes, int] = {}
    for arm in present:
        if (twin := seen.setdefault((features[arm] + 0.0).tobytes(), arm)) != arm:
            raise InputError(
                f"Arms {labels[twin]!r} and {labels[arm]!r} have the same features, so no data can "
                "tell them apart. Remove one, or give an epsilon above 0."
            )
