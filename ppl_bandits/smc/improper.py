"""Whether a posterior is improper: under flat priors, or by a likelihood that has no top."""

from collections.abc import Callable

import numpy as np

from ppl_bandits.langevin.energy import ENERGY, GRADIENT
from ppl_bandits.smc.source import Source

# So many sd away, a normal's energy has risen by 8 and an exponential tail's by 4.
_DISTANCE, _LEAST_RISE = 4.0, 0.5
_CHAINS_A_DIRECTION = 8
# Chains that have gone this far are about to overflow, and no energy there can be trusted.
_RUN_OFF = 1e12
# The log density of one observation under a noise of about 10^-7.
_SPIKE = 15.0


def has_run_off(z: np.ndarray) -> bool:
    return bool((abs(z).max(axis=0) < _RUN_OFF).mean() < 0.95)


def is_a_spike(source: Source, z: np.ndarray) -> bool:
    """For chains that diverge: whether a noise has shrunk away, as when all rows are equal."""
    energies = source.evaluate(z, source.every_row(0, source.size))[ENERGY]
    return bool((energies < -_SPIKE * source.mass).mean() > 0.5)


def is_improper(
    evaluate: Callable[[np.ndarray], np.ndarray], flat: np.ndarray, z: np.ndarray
) -> bool:
    """Whether most of a pool's chains can go far in some direction of `flat` at no cost.

    The directions are those coordinates' axes, the one in which the gradient varies least, as with
    collinear features, and the one away from 0, as with classes that a line separates.
    """
    at, own, chains = evaluate(z), z[flat].astype(float), z.shape[1]
    mean = own.mean(axis=1)
    sd = own.std(axis=1) + 1e-3 * abs(mean)
    slopes = np.nan_to_num(at[GRADIENT][flat], posinf=0, neginf=0)
    least_steep = np.linalg.svd(slopes.T, full_matrices=False)[2][-1]
    count = min(len(flat), (chains // _CHAINS_A_DIRECTION - 3) // 2)
    axes = sd * (np.argsort(-sd)[:count, None] == np.arange(len(flat)))
    steps = np.vstack([axes, least_steep * (least_steep @ own).std()])
    steps = np.vstack([steps, -steps, mean + sd * np.sign(mean)])

    direction, moved = np.arange(chains) % len(steps), z.astype(float)
    moved[flat] += _DISTANCE * steps[direction].T
    is_free = evaluate(moved)[ENERGY] - at[ENERGY] < _LEAST_RISE
    shares = np.bincount(direction, is_free) / np.bincount(direction)
    return bool((shares > 0.75).any()) or has_run_off(z)
