"""A pool whose chains sit in several modes: a mass matrix for each, and jumps between them.

Each mode owns the points that its Gaussian explains best. A trajectory stays in its mode. A jump
keeps a chain's whitened position and changes its mode, and its Metropolis test sets their shares.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array, Random, fold_in, namespace, uniform
from ppl_bandits.langevin import preconditioner, trajectory
from ppl_bandits.langevin.energy import ENERGY, GRADIENT, Chains, Evaluate
from ppl_bandits.langevin.preconditioner import Preconditioner
from ppl_bandits.langevin.trajectory import Transition

_MOST_MODES = 8
# Chains in several modes are spread wider than their gradients imply, by at least this factor.
_LEAST_SPREAD, _DIRECTIONS = 1.5, 3
# A valley is this much lower than a high peak. Beside a peak of few chains it must be far lower.
_VALLEY, _FEW_CHAINS = 0.2, 12


class Modes(NamedTuple):
    """Acts as the preconditioner of each chain's own mode, which is its entry of `labels`."""

    masses: tuple[Preconditioner, ...]
    log_volumes: Array
    spread: Array
    usual_spread: float = 1.0
    labels: Array = None

    def _own(self, method: Callable[[Preconditioner, Array], Array], x: Array) -> Array:
        xp = namespace(x)
        return xp.stack([method(mass, x) for mass in self.masses])[self.labels, xp.arange(len(x))]

    def position(self, u: Array) -> Array:
        return self._own(Preconditioner.position, u)

    def whitened(self, z: Array) -> Array:
        return self._own(Preconditioner.whitened, z)

    def gradient(self, gradient: Array) -> Array:
        return self._own(Preconditioner.gradient, gradient)

    def owners(self, z: Array) -> Array:
        distances = namespace(z).stack([(x.whitened(z) ** 2).sum(axis=1) for x in self.masses], 1)
        return (distances / 2 + self.log_volumes).argmin(axis=1)


def found(
    mass: Preconditioner, chains: Chains, resolution: float, fewest: float
) -> Preconditioner | Modes:
    """On the host: the modes that hold at least about `fewest` chains, or else `mass` as it is."""
    if mass.basis is not None or not mass.spread > _LEAST_SPREAD:
        return mass
    sound = np.isfinite(chains.at.sum(axis=1) + chains.z.sum(axis=1))
    z, gradients = chains.z[sound], chains.at[sound, GRADIENT]
    labels, waiting = np.zeros(len(z), int), [0]
    masses = [mass]
    while waiting and len(masses) < _MOST_MODES:
        own = np.flatnonzero(labels == (label := waiting.pop(0)))
        if (apart := _split(masses[label], z[own], gradients[own], fewest)) is not None:
            labels[own[apart]] = len(masses)
            waiting += [label, len(masses)]
            masses.append(mass)
            for changed in waiting[-2:]:
                masses[changed] = _fitted(z, gradients, labels, changed, resolution)
    log_volumes = np.array([np.linalg.slogdet(x.root)[1] for x in masses])
    if len(masses) == 1 or not np.isfinite(log_volumes).all():
        return mass
    spread = np.average([x.spread for x in masses], weights=np.bincount(labels))
    return Modes(tuple(masses), log_volumes, spread)


def _split(mass: Preconditioner, z: Array, gradients: Array, fewest: float) -> Array | None:
    """The chains beyond a valley of their density along one of their widest directions."""
    if len(z) < 2 or not mass.spread > _LEAST_SPREAD:
        return None
    u, slopes = mass.whitened(z).T[:_DIRECTIONS], mass.gradient(gradients).T[:_DIRECTIONS]
    # Gradients tell of the width within a mode, wherever the modes are.
    for scores in u * slopes.std(axis=1, keepdims=True):
        ordered = np.sort(scores)
        between = (ordered[1:] + ordered[:-1]) / 2
        peaks, valleys = (np.exp(-((x[:, None] - ordered) ** 2)).sum(1) for x in (ordered, between))
        left, right = np.maximum.accumulate(peaks), np.maximum.accumulate(peaks[::-1])[::-1]
        lower = np.minimum(left[:-1], right[1:])
        depth = np.where(lower >= fewest, valleys / lower * np.exp(_FEW_CHAINS / lower), np.inf)
        if depth.min() < _VALLEY:
            return scores > between[depth.argmin()]
    return None


def _fitted(z: Array, gradients: Array, labels: Array, label: int, resolution: float) -> Any:
    own = labels == label
    if own.sum() < 2 * z.shape[1] + 4:
        # Too few to fix a shape, so all modes' chains are moved here to lend theirs.
        shares = (labels == np.arange(labels.max() + 1)[:, None]) / np.bincount(labels)[:, None]
        z, gradients = (x + (shares @ x)[label] - (shares @ x)[labels] for x in (z, gradients))
        weights = own + 1 / len(z)
        return preconditioner.fit(z, gradients, weights / weights.sum(), resolution)
    return preconditioner.fit(z[own], gradients[own], np.full(own.sum(), 1 / own.sum()), resolution)


def transition(
    random: Random, evaluate: Evaluate, mass: Preconditioner | Modes, start: Chains, *options: Any
) -> Transition:
    """As `trajectory.transition`, and with several modes, followed by a jump."""
    if not isinstance(mass, Modes):
        return trajectory.transition(random, evaluate, mass, start, *options)
    xp, here = namespace(start.z), mass._replace(labels=mass.owners(start.z))
    done = trajectory.transition(fold_in(random, 0), evaluate, here, start, *options)  # type: ignore[arg-type]
    now = done.chains.where(mass.owners(done.chains.z) == here.labels, start)

    coin, uniforms = uniform(fold_in(random, 1), (2, len(now.z)))
    there = mass._replace(labels=(uniforms * len(mass.masses)).astype(int))
    z = there.position(here.whitened(now.z))
    jumped, volumes = Chains(z, evaluate(z)), xp.asarray(mass.log_volumes)
    gain = now.at[:, ENERGY] - jumped.at[:, ENERGY] + volumes[there.labels] - volumes[here.labels]
    accepted = (
        (xp.log(coin) < gain) & (mass.owners(z) == there.labels) & xp.isfinite(jumped.at.sum(1))
    )
    return done._replace(chains=jumped.where(accepted, now), gradients=done.gradients + 1)
