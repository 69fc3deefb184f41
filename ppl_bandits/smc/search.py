"""Looks for the posterior from the data, where tempering from the prior is misled.

That happens when one parameter, such as the noise, can explain away rows that are far from the
prior of another. The likelihood then slopes the same way at every chain, however gently, and goes
on rising far beyond them.
"""

import math
from collections.abc import Sequence

import numpy as np

from ppl_bandits.data.history import Selection
from ppl_bandits.langevin.energy import GRADIENT, Chains
from ppl_bandits.smc.adaptation import Goal
from ppl_bandits.smc.descent import FURTHEST_OCTAVE, along_axes, finite_energies
from ppl_bandits.smc.landscape import Landscape, even_weights, quantiles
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
# Within so many sd in every coordinate, it is that of the pool's own mode.
_AMONG_THE_CHAINS = 2.0
# No observation gains more than this, which is what a noise 10^13 times as small would give.
_MOST_GAIN = 30.0
# The rows may grow so much before the next search, if this one found nothing or something.
_GROWTH, _GROWTH_AFTER_A_FIND = 8.0, 1.25


def search(rng: np.random.Generator, recipe: Recipe, paths: Sequence[Path]) -> None:
    """Give each path's chains their share of any distant mode, and say when to look again."""
    size = max(_FEWEST_ROWS, _ROWS_A_PARAMETER * recipe.model.density.dim)
    places = [Landscape.of(recipe, x.source, x.source.batch(0, x.rows, size), x.z) for x in paths]
    for path, here, at in zip(paths, places, _without_priors(places), strict=True):
        axes = _sloping_axes(here, at[GRADIENT])
        if not len(axes) or (starts := _far_along(here, at, axes, path.rows)) is None:
            growth = _GROWTH
        elif starts.size and _is_apart(here, optimum := _optimum(rng, here, starts, axes)):
            growth = _weigh_rival(rng, recipe, path, _rival(rng, recipe, here, optimum))
        else:
            growth = _GROWTH_AFTER_A_FIND
        path.next_search = max(math.ceil(growth * path.rows), path.rows + 1)


def _without_priors(places: list[Landscape]) -> Sequence[np.ndarray]:
    """The evaluations at each one's chains, in one call if they share their coordinates."""
    if places[0].centred is not None:
        return [here.energy(has_prior=False)(here.z[None])[0] for here in places]
    model, data = places[0].source.model, places[0].source.history.buffers.data
    energy = model.energy(data, [here.terms(has_prior=False) for here in places])
    return list(energy(np.array([here.z for here in places])))


def _sloping_axes(here: Landscape, gradients: np.ndarray) -> np.ndarray:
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
    lower, middle, upper = quantiles(abs(gradients[axes]))
    rankings = np.argsort([(upper - lower) / middle, -middle * here.scale[axes]])
    return axes[np.unique(rankings[:, : _MOST_AXES // 2])]


def _far_along(here: Landscape, at: np.ndarray, axes: np.ndarray, rows: int) -> np.ndarray | None:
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


def _optimum(
    rng: np.random.Generator, here: Landscape, starts: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """That of the posterior which is nearest to the likelihood's."""
    chains = here.z.shape[1]
    for has_prior in (False, True):
        starts = starts[:, np.arange(chains) % starts.shape[1]]
        starts = here.descended(rng, starts, axes, has_prior)[:, None]
    return starts[:, 0]


def _is_apart(here: Landscape, optimum: np.ndarray) -> bool:
    """It is not if the prior has led back among the chains, as it does while the rows are few."""
    return not (abs(optimum - quantiles(here.z)[1]) < _AMONG_THE_CHAINS * here.scale).all()


def _rival(
    rng: np.random.Generator, recipe: Recipe, here: Landscape, optimum: np.ndarray
) -> np.ndarray:
    """Chains in the mode around an `optimum`."""
    z, energy = here.chains_around(rng, recipe, optimum), here._replace(centred=None).energy()
    for _ in range(2):
        given = [here.source.posterior], energy, z[None], even_weights(z)[None]
        (z,), _ = recipe.moved(rng, *given, [Goal(is_last=False)])
    return z


def _weigh_rival(rng: np.random.Generator, recipe: Recipe, path: Path, rival: np.ndarray) -> float:
    """Give it its share of the chains, which the jumps of the next move make exact.

    Returns how much the rows may grow before it could deserve more.
    """
    source, chains = path.source, rival.shape[1]
    rows = source.every_row(0, path.rows)
    here = Landscape(source, rows, None, rival)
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
    here = Landscape.of(recipe, source, rows, z)
    chains = Chains(here.z[None], here.energy()(here.z[None]))
    entropy = fitted(chains, even_weights(z)[None], recipe.kernel()).mass.log_volume.item()
    found = entropy - np.median(finite_energies(chains.at[0]))
    return found if np.isfinite(found) else -np.inf
