"""Looks for the posterior from the data, where tempering from the prior is misled or too slow.

It is misled when one parameter, such as the noise, can explain away rows that are far from the
prior of another. The likelihood then slopes the same way at every chain, however gently, and goes
on rising far beyond them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.data.history import Selection
from ppl_bandits.langevin.centring import Centred
from ppl_bandits.langevin.compiled_model import Terms
from ppl_bandits.langevin.energy import GRADIENT, Chains, Energy
from ppl_bandits.smc.adaptation import Goal
from ppl_bandits.smc.descent import FURTHEST_OCTAVE, along_axes, descended, finite_energies
from ppl_bandits.smc.move import fitted
from ppl_bandits.smc.path import Path
from ppl_bandits.smc.pool import Recipe
from ppl_bandits.smc.source import Source
from ppl_bandits.smc.weights import resampled

_FEWEST_ROWS, _ROWS_A_PARAMETER = 2048, 64
# The share of the chains at which the likelihood must slope one way, and the most axes to follow.
_ON_A_SLOPE, _MOST_AXES, _STEPS_AN_AXIS = 0.95, 8, 32
# An optimum matters if it is so many sd away, and gains this much in the log likelihood.
_FAR, _LEAST_GAIN = 5.0, 0.25
# No observation gains more than this, which is what a noise 10^13 times as small would give.
_MOST_GAIN = 30.0
# The rows may grow so much before the next search, if this one found nothing or something.
_GROWTH, _GROWTH_AFTER_A_FIND = 8.0, 1.25
_MOST_PAIRS = 0.7
_WIDEST_START, _MOST_FITS, _DESCENTS_IN_A_HIERARCHY = 0.01, 8, 3


class _Landscape(NamedTuple):
    """One pool's chains and the energy of some of its rows, in the coordinates that suit them."""

    source: Source
    rows: Selection
    centred: Centred | None
    z: np.ndarray

    @property
    def scale(self) -> np.ndarray:
        """Each coordinate's spread, which a few stray chains do not sway."""
        lower, _, upper = _quantiles(self.z)
        return (upper - lower) / 2 + self._spacing(upper)

    def _spacing(self, point: np.ndarray) -> np.ndarray:
        """Many times that of the model's numbers there."""
        return 64 * np.finfo(self.source.model.dtype).eps * abs(point) + 1e-30

    @classmethod
    def of(cls, recipe: Recipe, source: Source, rows: Selection, z: np.ndarray) -> "_Landscape":
        plain = cls(source, rows, None, z.astype(float))
        if not recipe.model.has_hierarchy:
            return plain
        chains = Chains(plain.z[None], plain.energy()(plain.z[None]))
        if found := recipe.centred([source.posterior], plain.energy(), chains, _even(z)[None]):
            return cls(source, rows, found[0], found[1].z[0])
        return plain

    def terms(self, has_prior: bool = True) -> Terms:
        """The prior of a hierarchy's effects always stays, since it ties them to their mean."""
        (places, weights), gamma = self.rows, self.source.gamma
        powers = {"prior": gamma} if has_prior else {"effects": gamma}
        return Terms(self.source.posterior, places, gamma * weights, **powers)

    def energy(self, has_prior: bool = True) -> Energy:
        own = self.source.model.energy(self.source.history.buffers.data, [self.terms(has_prior)])
        return own if self.centred is None else self.centred._replace(energy=own)

    def energies_at(self, z: np.ndarray, has_prior: bool) -> np.ndarray:
        """At any number of points."""
        energy, chains = self.energy(has_prior), self.z.shape[1]
        places = np.arange(-(-z.shape[1] // chains) * chains).reshape(-1, chains) % z.shape[1]
        found = [finite_energies(energy(z[None, :, part])[0]) for part in places]
        return np.concatenate(found)[: z.shape[1]]

    def descended(
        self, rng: np.random.Generator, starts: np.ndarray, axes: np.ndarray, has_prior: bool
    ) -> np.ndarray:
        energy = self.energy(has_prior)
        return descended(rng, lambda z: energy(z[None])[0], starts, self.scale, axes)

    def chains_around(self, rng: np.random.Generator, recipe: Recipe, point: np.ndarray) -> Any:
        """Draws of about the normal law that fits there, in the model's own coordinates."""
        energy, centre, dim = self.energy(), point[:, None], len(point)
        sd = np.minimum(self.scale, _WIDEST_START) + self._spacing(point)
        offsets = sd[:, None] * rng.standard_normal(self.z.shape)
        (lowest,), fits = self.energies_at(centre, has_prior=True), 0
        for _ in range(_MOST_FITS):
            chains = Chains((centre + offsets)[None], energy((centre + offsets)[None]))
            excess = (finite_energies(chains.at[0]) - lowest) / (2 * dim + 4)
            if fits == 2 or np.median(excess) > 1:
                offsets /= np.sqrt(np.nan_to_num(excess).clip(1, 1e6))
                if fits == 2 and np.median(excess) <= 1:
                    break
            else:
                mass, fits = fitted(chains, _even(offsets)[None], recipe.kernel()).mass, fits + 1
                offsets = (mass.position(rng.standard_normal(self.z.shape)) - mass.centre)[0]
        return self.placed(centre + offsets)

    def placed(self, z: np.ndarray) -> np.ndarray:
        return z if self.centred is None else self.centred.placed(z[None])[0]


def _quantiles(x: np.ndarray) -> np.ndarray:
    """Over the chains: the median, and those that a normal has one sd to either side."""
    return np.sort(x, axis=1)[:, (x.shape[1] * np.array([0.16, 0.5, 0.84])).astype(int)].T


def _even(z: np.ndarray) -> np.ndarray:
    return np.full(z.shape[1], 1 / z.shape[1])


def is_scattered(recipe: Recipe, path: Path) -> bool:
    """Whether the rows fit worse half way between two chains than at them, for most pairs.

    That cannot be under a concave log likelihood, nor where the chains lie in one or two modes.
    """
    source, size = path.source, max(_FEWEST_ROWS, 2 * len(path.z))
    rows, power = source.batch(0, path.stop, size), 1 if path.rows else path.power
    terms = Selection(rows.places, power * rows.weights)
    here = _Landscape.of(recipe, source, terms, path.z)
    # Neighbours may be copies of one chain.
    others = np.roll(np.arange(path.z.shape[1]), path.z.shape[1] // 3)
    middles = here.placed((here.z + here.z[:, others]) / 2)
    ends, middles = (finite_energies(source.evaluate(z, terms)) for z in (path.z, middles))
    rise = np.nan_to_num(middles - (ends + ends[others]) / 2)
    return bool((rise > 0).mean() > _MOST_PAIRS)


def leap(rng: np.random.Generator, recipe: Recipe, path: Path) -> None:
    """Take a path to the optimum of all its rows, with no more stages."""
    source, rows = path.source, path.source.every_row(0, path.source.size)
    # Under a vague prior, small numbers are a better start than any chain, as they are for NUTS.
    starts = path.z, rng.uniform(-1, 1, path.z.shape)
    z = min(starts, key=lambda z: _Landscape(source, rows, None, z).energies_at(z, True).min())
    # A hierarchy's best coordinates are known only near the optimum.
    for _ in range(_DESCENTS_IN_A_HIERARCHY if recipe.model.has_hierarchy else 1):
        here = _Landscape.of(recipe, source, rows, z)
        point = here.descended(rng, here.z, np.arange(len(z)), has_prior=True)
        z = here.chains_around(rng, recipe, point)
    path.continue_from(z, source.size)


def search(rng: np.random.Generator, recipe: Recipe, paths: Sequence[Path]) -> None:
    """Give each path's chains their share of any distant mode, and say when to look again."""
    size = max(_FEWEST_ROWS, _ROWS_A_PARAMETER * recipe.model.density.dim)
    places = [_Landscape.of(recipe, x.source, x.source.batch(0, x.rows, size), x.z) for x in paths]
    for path, here, at in zip(paths, places, _without_priors(places), strict=True):
        axes = _sloping_axes(here, at[GRADIENT])
        if not len(axes) or (starts := _far_along(here, at, axes, path.rows)) is None:
            growth = _GROWTH
        elif starts.size:
            growth = _weigh_rival(rng, recipe, path, _rival(rng, recipe, here, starts, axes))
        else:
            growth = _GROWTH_AFTER_A_FIND
        path.next_search = max(math.ceil(growth * path.rows), path.rows + 1)


def _without_priors(places: list[_Landscape]) -> Sequence[np.ndarray]:
    """The evaluations at each one's chains, in one call if they share their coordinates."""
    if places[0].centred is not None:
        return [here.energy(has_prior=False)(here.z[None])[0] for here in places]
    model, data = places[0].source.model, places[0].source.history.buffers.data
    energy = model.energy(data, [here.terms(has_prior=False) for here in places])
    return list(energy(np.array([here.z for here in places])))


def _sloping_axes(here: _Landscape, gradients: np.ndarray) -> np.ndarray:
    """Those on which nearly all chains are pushed one way: the steadiest, and the steepest."""
    pushed = np.maximum((gradients > 0).sum(axis=1), (gradients < 0).sum(axis=1))
    axes = (pushed >= _ON_A_SLOPE * gradients.shape[1]).nonzero()[0]
    if len(axes):
        # Most such slopes flatten across the chains, and so show an optimum that is near.
        z, slopes = here.z[axes], gradients[axes]
        offsets = z - z.mean(axis=1, keepdims=True)
        flattening = (offsets * slopes).mean(axis=1) / offsets.std(axis=1)
        axes = axes[~(abs(slopes.mean(axis=1)) < _FAR * flattening)]
    if len(axes) <= _MOST_AXES:
        return axes
    lower, middle, upper = _quantiles(abs(gradients[axes]))
    rankings = np.argsort([(upper - lower) / middle, -middle * here.scale[axes]])
    return axes[np.unique(rankings[:, : _MOST_AXES // 2])]


def _far_along(here: _Landscape, at: np.ndarray, axes: np.ndarray, rows: int) -> np.ndarray | None:
    """Points far along these axes at which the likelihood is highest, or None if there are none.

    Those that the prior rules out, whatever the rows could gain, are left out.
    """
    energies = finite_energies(at)
    best = energies.argmin()
    point, downhill = here.z[:, best], -here.scale * np.sign(at[GRADIENT, best])
    octaves = np.linspace(0, FURTHEST_OCTAVE, _STEPS_AN_AXIS)
    trials = along_axes(point, downhill, axes.repeat(len(octaves)), np.tile(octaves, len(axes)))
    gains = energies[best] - here.energies_at(trials, has_prior=False).reshape(len(axes), -1)
    # The nearest that gains about the most, since a likelihood may level off.
    nearest = (gains >= 0.9 * gains.max(axis=1, keepdims=True)).argmax(axis=1)
    # A batch has an optimum of its own, which strays from that of all rows.
    thinning = here.source.cost(0, rows) / max(len(here.rows.places), 1)
    is_far = 2 ** octaves[nearest] > _FAR / 2 * max(thinning, 1) ** 0.5
    if not len(far := (is_far & (gains.max(axis=1) > _LEAST_GAIN)).nonzero()[0]):
        return None
    found = trials[:, far * len(octaves) + nearest[far]]
    own, *others = here.energies_at(np.column_stack([point, found]), has_prior=True)
    most = _MOST_GAIN * here.source.gamma * here.rows.weights.sum()
    return found[:, np.array(others) - own < most]


def _rival(
    rng: np.random.Generator, recipe: Recipe, here: _Landscape, starts: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Chains in the mode that is nearest to the likelihood's optimum."""
    chains = here.z.shape[1]
    for has_prior in (False, True):
        starts = starts[:, np.arange(chains) % starts.shape[1]]
        starts = here.descended(rng, starts, axes, has_prior)[:, None]
    z, energy = here.chains_around(rng, recipe, starts[:, 0]), here._replace(centred=None).energy()
    for _ in range(2):
        given = [here.source.posterior], energy, z[None], _even(z)[None]
        (z,), _ = recipe.moved(rng, *given, [Goal(is_last=False)])
    return z


def _weigh_rival(rng: np.random.Generator, recipe: Recipe, path: Path, rival: np.ndarray) -> float:
    """Give it its share of the chains, which the jumps of the next move make exact.

    Returns how much the rows may grow before it could deserve more.
    """
    source, chains = path.source, rival.shape[1]
    rows = source.every_row(0, path.rows)
    here = _Landscape(source, rows, None, rival)
    ours, theirs = (np.median(here.energies_at(z, has_prior=False)) for z in (path.z, rival))
    if not (advantage := ours - theirs) > 1:
        return _GROWTH_AFTER_A_FIND
    masses = np.array([_log_mass(recipe, source, rows, z) for z in (path.z, rival)])
    if (deficit := masses[0] - masses[1] - math.log(chains)) < 0:
        (chosen,) = resampled(rng, np.exp(masses - masses.max()).repeat(chains)[None], chains)
        path.continue_from(np.hstack([path.z, rival])[:, chosen], path.rows)
    return float(np.fmin(1 + deficit / advantage, _GROWTH_AFTER_A_FIND))


def _log_mass(recipe: Recipe, source: Source, rows: Selection, z: np.ndarray) -> float:
    """That of the mode in which these chains lie, by its entropy as a normal less their energy."""
    here = _Landscape.of(recipe, source, rows, z)
    chains = Chains(here.z[None], here.energy()(here.z[None]))
    entropy = fitted(chains, _even(z)[None], recipe.kernel()).mass.log_volume.item()
    found = entropy - np.median(finite_energies(chains.at[0]))
    return found if np.isfinite(found) else -np.inf
