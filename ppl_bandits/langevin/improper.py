"""Whether a posterior with flat priors is improper, judged by the energy beyond its pool."""

from typing import Any

import numpy as np

from ppl_bandits._utils._arrays import Array, namespace
from ppl_bandits.langevin.energy import ENERGY, GRADIENT, Evaluate
from ppl_bandits.model.target import Density

# So many sd away, a normal's energy has risen by 8 and an exponential tail's by 4.
_DISTANCE, _LEAST_RISE = 4.0, 0.5
_CHAINS_A_DIRECTION = 8
# Chains that have gone this far are about to overflow, and no energy there can be trusted.
_RUN_OFF = 1e12


def has_run_off(z: Array) -> Any:
    return (abs(z).max(axis=1) < _RUN_OFF).mean() < 0.95


def is_improper(evaluate: Evaluate, density: Density, z: Array) -> Any:
    """Whether most chains can go far in some direction of the flat sites at no cost.

    The directions are those sites' axes, the one in which the gradient varies least, as with
    collinear features, and the one away from 0, as with classes that a line separates.
    """
    xp, flat, at = namespace(z), density.places_of(density.flat_sites), evaluate(z)
    own = z[:, flat].astype(float)
    sd = own.std(axis=0) + 1e-3 * abs(own.mean(axis=0))
    slopes = xp.nan_to_num(at[:, GRADIENT][:, flat], posinf=0, neginf=0)
    least_steep = xp.linalg.svd(slopes, full_matrices=False)[2][-1]
    count = min(len(flat), (len(z) // _CHAINS_A_DIRECTION - 3) // 2)
    axes = sd * (xp.argsort(-sd)[:count, None] == xp.arange(len(flat)))
    steps = xp.vstack([axes, least_steep * (own @ least_steep).std()])
    steps = xp.vstack([steps, -steps, own.mean(axis=0) + sd * xp.sign(own.mean(axis=0))])

    which = np.arange(len(z)) % len(steps)
    spread = np.full(density.dim, len(flat))
    spread[flat] = np.arange(len(flat))
    moved = z + _DISTANCE * xp.pad(steps, ((0, 0), (0, 1)))[which][:, spread]
    is_free = evaluate(moved.astype(z.dtype))[:, ENERGY] - at[:, ENERGY] < _LEAST_RISE
    shares = (which == np.arange(len(steps))[:, None]) @ (1.0 * is_free) / np.bincount(which)
    return (shares > 0.75).any() | has_run_off(z)
