"""The evidence that arms meet a requirement, or fail it, from draws of their margins."""

from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array
from ppl_bandits.stopping.discounts import Discounts, student_costs

# A margin that is far smaller says only whether the requirement holds, and is no evidence.
LEAST_MARGIN = 1e-20


class Required(NamedTuple):
    """`costs` is the evidence that the `leader` meets it, and that each other arm fails it."""

    leader: Array
    costs: Array


def finite(margins: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(margins), margins, np.float64(0))


def required(margins: np.ndarray, leader: int, discounts: Discounts) -> Required:
    """`margins` has the axes (draw, arm)."""
    is_leader = np.arange(margins.shape[1]) == leader
    return Required(leader, evidence(np.where(is_leader, margins, -margins), discounts))


@np.errstate(all="ignore")
def evidence(claimed: np.ndarray, discounts: Discounts) -> np.ndarray:
    """In nats, that each arm's number is above 0, from its draws."""
    means, sds = finite(claimed).mean(axis=0), finite(claimed).std(axis=0) + LEAST_MARGIN
    widening = np.maximum(discounts.scatter / sds**2, 1) + discounts.strain
    distances = means.clip(0) / (sds * np.sqrt(widening))
    # The law of a rare event's rate has a long tail towards its limit, which a normal law would
    # miss. A gamma law with the same skewness has that tail, and is normal where there is no skew.
    skews = (((means - finite(claimed)) / sds) ** 3).mean(axis=0).clip(1e-3) / 2
    costs = (skews * distances - np.log1p(skews * distances)) / skews**2
    # Draws that do not vary show a stuck sampler sooner than a known margin.
    costs = np.where(sds > 2 * LEAST_MARGIN, student_costs(costs, discounts.freedom), 0)
    return np.where((claimed == np.inf).all(axis=0), np.inf, costs)
