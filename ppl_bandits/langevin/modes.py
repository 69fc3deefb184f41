"""A pool whose chains sit in several modes: a mass matrix for each, and jumps between them.

Each mode owns the points that its Gaussian explains best. A trajectory stays in its mode. A jump
keeps a chain's whitened position and changes its mode, and its Metropolis test sets their shares.
All of this is for a batch of one pool.
"""

from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array, Random, fold_in, namespace, uniform
from ppl_bandits.langevin import mass_matrix, trajectory
from ppl_bandits.langevin.energy import Chains, Evaluate
from ppl_bandits.langevin.mass_matrix import MassMatrix
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.langevin.trajectory import Leapfrog, Transition

MOST_MODES = 8
# Chains in several modes are spread wider than their gradients imply, by at least this factor.
LEAST_SPREAD = 1.5
_DIRECTIONS = 3
# A twentieth of a standard normal's gradients are under the first.
_NORMALS_GENTLEST, _FAR_WIDER = 0.063, 10
# A valley is this much lower than a high peak. Beside a peak of few chains it must be far lower.
_VALLEY, _FEW_CHAINS = 0.2, 12


class Modes(NamedTuple):
    """`masses` has an entry for each of `count` modes. Any past those have an infinite volume."""

    masses: MassMatrix
    log_volumes: Array
    count: Any
    spread: Any

    def owners(self, z: Array) -> Array:
        distances = (self.masses.whitened(z) ** 2).sum(axis=1)
        return (distances / 2 + self.log_volumes[:, None]).argmin(axis=0)[None]


class _Assigned(NamedTuple):
    """Acts as the mass matrix of each chain's own mode."""

    masses: MassMatrix
    labels: Array

    def _own(self, by_mode: Array) -> Array:
        return namespace(by_mode).take_along_axis(by_mode, self.labels[None], axis=0)

    def position(self, u: Array) -> Array:
        return self._own(self.masses.position(u))

    def whitened(self, z: Array) -> Array:
        return self._own(self.masses.whitened(z))

    def gradient(self, gradient: Array) -> Array:
        return self._own(self.masses.gradient(gradient))


def found(mass: MassMatrix, chains: Chains, resolution: float, fewest: float) -> Modes | None:
    """The modes that hold at least about `fewest` chains, if there are several."""
    sound = np.isfinite(chains.at[0].sum(axis=0) + chains.z[0].sum(axis=0))
    z, gradients = chains.z[0][:, sound], chains.gradient[0][:, sound]
    labels, masses, waiting = np.zeros(z.shape[1], int), [mass], [0]
    while waiting and len(masses) < MOST_MODES:
        label = waiting.pop(0)
        own = np.flatnonzero(labels == label)
        apart = _split(masses[label], z[:, own], gradients[:, own], fewest)
        if apart is not None:
            labels[own[apart]] = len(masses)
            waiting += [label, len(masses)]
            masses[label] = _fitted(z, gradients, labels, label, resolution)
            masses.append(_fitted(z, gradients, labels, len(masses), resolution))
    if len(masses) == 1:
        return None
    columns = zip(*masses, strict=True)
    stacked = MassMatrix(*(None if x[0] is None else np.concatenate(x) for x in columns))
    log_volumes = stacked.log_volume
    if not np.isfinite(log_volumes).all():
        return None
    spread = np.average(stacked.spread, weights=np.bincount(labels))
    return Modes(stacked, log_volumes, len(masses), spread)


def _split(mass: MassMatrix, z: Array, gradients: Array, fewest: float) -> Array | None:
    """The chains beyond a valley of their density along one of their widest directions."""
    if z.shape[1] < 2 or not mass.spread.item() > LEAST_SPREAD:
        return None
    u, slopes = mass.whitened(z)[0, :_DIRECTIONS], mass.gradient(gradients)[0, :_DIRECTIONS]
    # Gradients tell of the width within a mode, wherever the modes are.
    usual = slopes.std(axis=1, keepdims=True)
    # A narrow mode's would hide a far wider one, which the gentlest of them show.
    gentle = np.quantile(abs(slopes), 0.05, axis=1, keepdims=True) / _NORMALS_GENTLEST
    for scores in (*(u * usual), *(u * gentle)[(gentle < usual / _FAR_WIDER).ravel()]):
        ordered = np.sort(scores)
        between = (ordered[1:] + ordered[:-1]) / 2
        peaks, valleys = (np.exp(-((x[:, None] - ordered) ** 2)).sum(1) for x in (ordered, between))
        left, right = np.maximum.accumulate(peaks), np.maximum.accumulate(peaks[::-1])[::-1]
        lower = np.minimum(left[:-1], right[1:])
        depth = np.where(lower >= fewest, valleys / lower * np.exp(_FEW_CHAINS / lower), np.inf)
        if depth.min() < _VALLEY:
            return scores > between[depth.argmin()]
    return None


def _fitted(z: Array, gradients: Array, labels: Array, label: int, resolution: float) -> MassMatrix:
    own = labels == label
    if own.sum() < 2 * len(z) + 4:
        # Too few to fix a shape, so all modes' chains are moved here to lend theirs.
        shares = (labels[:, None] == np.arange(labels.max() + 1)) / np.bincount(labels)
        z, gradients = (
            x + (x @ shares)[:, [label]] - (x @ shares)[:, labels] for x in (z, gradients)
        )
        weights = own + 1 / len(labels)
    else:
        z, gradients, weights = z[:, own], gradients[:, own], np.ones(own.sum())
    return mass_matrix.fit(z[None], gradients[None], weights[None] / weights.sum(), resolution)


def transition(
    random: Random,
    evaluate: Evaluate,
    modes: Modes,
    start: Chains,
    leapfrog: Leapfrog,
    settings: Settings,
) -> Transition:
    """A trajectory within each chain's mode, and then a jump."""
    xp, here = namespace(start.z), _Assigned(modes.masses, modes.owners(start.z))
    done = trajectory.transition(fold_in(random, 0), evaluate, here, start, leapfrog, settings)
    now = done.chains.where(modes.owners(done.chains.z) == here.labels, start)

    coin, uniforms = uniform(fold_in(random, 1), (2, *here.labels.shape))
    there = _Assigned(modes.masses, (uniforms * modes.count).astype(int))
    z = there.position(here.whitened(now.z))
    jumped, volumes = Chains(z, evaluate(z)), modes.log_volumes
    gain = now.energy - jumped.energy + volumes[there.labels] - volumes[here.labels]
    has_arrived = (modes.owners(z) == there.labels) & xp.isfinite(jumped.at.sum(axis=1))
    end = jumped.where(has_arrived & (xp.log(coin) < gain), now)
    return done._replace(chains=end, gradients=done.gradients + 1)
