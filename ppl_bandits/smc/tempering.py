"""Brings pools to the posteriors of all their rows, by stages of weighing and moving.

The pools of a batch take their stages together, and each drops out when it has arrived. Most need
one stage, which is only a move.
"""

import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits.data.history import History
from ppl_bandits.langevin.energy import ENERGY
from ppl_bandits.smc import fixed_effort, leap, scattering, search
from ppl_bandits.smc.adaptation import EXTRA, EXTRA_IF_FEW_CHAINS
from ppl_bandits.smc.control_variate import energy_of
from ppl_bandits.smc.path import Path
from ppl_bandits.smc.pool import Pool, Recipe
from ppl_bandits.smc.source import Source
from ppl_bandits.smc.weights import bearable_powers, reweighted

# Fewer chains than this end a move early by chance, so a thorough one is stricter.
_FEW_CHAINS = 64


@np.errstate(all="ignore")
def temper(
    rng: np.random.Generator,
    recipe: Recipe,
    history: History,
    pools: dict[int, Pool],
    *,
    thorough: bool = False,
    patience: float = 1.0,
) -> dict[int, Pool]:
    """These posteriors' pools, freshly moved, once they have learnt all their rows.

    After a `thorough` move, the chains are as good as independent of where they were. `patience` is
    as in `Path`.
    """
    sources, moved = {p: Source(recipe.model, history, p) for p in pools}, dict[int, Pool]()
    for posterior, pool in pools.items():
        if fixed_effort.is_called_for(recipe, sources[posterior], pool, thorough):
            moved[posterior] = fixed_effort.stepped(rng, recipe, sources[posterior], pool, thorough)
    posteriors = [posterior for posterior in pools if posterior not in moved]
    for first in _progress.each_of(range(0, len(posteriors), recipe.model.lanes)):
        batch = posteriors[first : first + recipe.model.lanes]
        paths = [Path(pools[p], sources[p], recipe, patience) for p in batch]
        while unfinished := _ready_for_a_stage(rng, recipe, paths):
            if weighed := _weigh(unfinished):
                _move(rng, recipe, weighed, thorough)
            _progress.report(sum(path.share_learnt for path in paths) / len(paths))
        moved |= {x.source.posterior: _result(rng, recipe, x, thorough) for x in paths}
    return {posterior: moved[posterior] for posterior in pools}


def _is_given_up(recipe: Recipe, path: Path) -> bool:
    """Whether its chains have turned out to be scattered, with too many rows for more moves."""
    is_under_way = not (path.is_finished or path.needs_start)
    return is_under_way and path.is_scattered and fixed_effort.is_too_dear(recipe, path.source)


def _result(rng: np.random.Generator, recipe: Recipe, path: Path, thorough: bool) -> Pool:
    if not _is_given_up(recipe, path):
        return path.result(rng)
    pool = Pool(path.z.astype(recipe.model.dtype), path.weights, path.rows, path.stats)
    return fixed_effort.stepped(rng, recipe, path.source, pool, thorough)


def _ready_for_a_stage(rng: np.random.Generator, recipe: Recipe, paths: list[Path]) -> list[Path]:
    """The paths that are unfinished, once each has chains and a block of rows."""
    if unstarted := [path for path in paths if path.needs_start]:
        if any(path.source.size for path in unstarted):
            recipe.model.compile(unstarted[0].source.history.buffers.data)
        drawn = recipe.model.start(rng, [path.source.posterior for path in unstarted])
        for path, z in zip(unstarted, drawn, strict=True):
            path.start(z)
    paths = [path for path in paths if not _is_given_up(recipe, path)]
    for path in paths:
        if path.needs_leap:
            leap.leap(rng, recipe, path)
    if due := [path for path in paths if path.needs_search]:
        search.search(rng, recipe, due)
    unfinished = [path for path in paths if not path.is_finished]
    for path in unfinished:
        if path.needs_block:
            path.begin_block()
    return unfinished


def _weigh(paths: list[Path]) -> list[Path]:
    """Take in as much of each block as the weights can bear. Returns the paths not lost."""
    moving, informed = [], []
    for path in paths:
        if path.has_news:
            informed.append(path)
        else:
            path.power = 1.0
            moving.append(path)
    if not informed:
        return moving
    weights = np.array([path.weights for path in informed])
    news = energy_of([path.news() for path in informed])
    gains = -news(np.array([path.z for path in informed]))[:, ENERGY]
    gains = np.where(np.isfinite(gains) & (weights > 0), gains, -np.inf)
    bearable = bearable_powers(weights, gains, np.array([1 - path.power for path in informed]))
    powers = [path.raise_power(x) for path, x in zip(informed, bearable.tolist(), strict=True)]
    for path, own in zip(
        informed, reweighted(weights, np.array(powers)[:, None] * gains), strict=True
    ):
        if own.sum() > 0:
            path.weights = own
            moving.append(path)
        else:
            path.lose()
    return moving


def _move(rng: np.random.Generator, recipe: Recipe, paths: list[Path], thorough: bool) -> None:
    z, weights = np.array([x.z for x in paths], float), np.array([x.weights for x in paths])
    energy = energy_of([path.energy() for path in paths])
    is_strict = thorough and z.shape[2] < _FEW_CHAINS
    extra = EXTRA_IF_FEW_CHAINS if is_strict else EXTRA
    goals = [path.goal(extra if thorough else 0) for path in paths]
    posteriors = [path.source.posterior for path in paths]
    z, stats = recipe.moved(rng, posteriors, energy, z, weights, goals, is_strict)
    even = np.full(z.shape[2], 1 / z.shape[2])
    for path, goal, own, own_stats in zip(paths, goals, z, stats, strict=True):
        path.end_stage(own, even, own_stats, goal)
        if path.doubts_scattering:
            path.note_scattering(scattering.is_scattered(recipe, path))
