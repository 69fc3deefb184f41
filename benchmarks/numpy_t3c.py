"""T3C with the Chernoff rule as a plain NumPy loop: the peer for `identify`, and a check on it."""

import math

import numpy as np


def gaussian(means: np.ndarray, delta: float, rng: np.random.Generator) -> int:
    """The stopping time of one run on unit-variance arms, under the heuristic threshold."""
    arms = len(means)
    pulls, sums, n = np.ones(arms), rng.normal(means), arms

    def costs(leader: int) -> np.ndarray:
        gaps = np.maximum(averages[leader] - averages, 0)
        found = gaps**2 / (2 * (variances[leader] + variances))
        found[leader] = np.inf
        return found

    while True:
        averages, variances = sums / pulls, 1 / pulls
        if costs(averages.argmax()).min() > math.log((1 + math.log(n)) / delta):
            return n
        arm = (averages + np.sqrt(variances) * rng.standard_normal(arms)).argmax()
        if rng.random() > 0.5:
            found = costs(arm)
            (tied,) = (found == found.min()).nonzero()
            arm = tied[int(rng.random() * len(tied))]
        pulls[arm] += 1
        sums[arm] += means[arm] + rng.standard_normal()
        n += 1
