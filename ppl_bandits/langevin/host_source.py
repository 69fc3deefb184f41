"""The energy of rows on the host. Its compiled part has one shape, however many rows there are."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._arrays import Array, Random
from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._streams import as_key, key_from
from ppl_bandits.data import distinct
from ppl_bandits.data.history import History, Selection
from ppl_bandits.langevin import energy
from ppl_bandits.langevin.energy import ENERGY, GOLDEN, Evaluate
from ppl_bandits.model.programs import Programs
from ppl_bandits.model.target import Density, Target

WINDOW = 1024
# The probes at which every row's influence is measured, and the rows for each block of that pass.
_FEW_PROBES, _BLOCK = 8, 4096
_OVERSAMPLED = 16


def _golden(size: int) -> np.ndarray:
    """Evenly spread fractions of 2^32."""
    return (np.arange(size, dtype=np.uint32) * np.uint32(GOLDEN)).astype(np.int64)


def _window(density: Density) -> int:
    """One call takes this many rows, and loops over as many of their chunks as are filled."""
    return max(WINDOW, 4 * energy.chunk_length(density, 0))


@compiled
def _of_window(programs: Programs, params: Tree, z: jax.Array, data: Tree, given: jax.Array) -> Any:
    """`given` is the rows' weights, their number, and the powers of prior and starting law."""
    target = Target(programs.density, params, jnp.ones(()))
    weights, (filled, prior, base) = given[:-3], given[-3:]
    length = energy.chunk_length(target.density, 0)

    def add(i: jax.Array, total: jax.Array) -> jax.Array:
        chunk = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, i * length, length), (data, weights)
        )
        return total + energy.of_rows(target, z, *chunk)

    first = jnp.where((prior != 0) | (base != 0), energy.of_prior(target, z, prior, base), 0)
    return jax.lax.fori_loop(0, jnp.ceil(filled / length).astype(int), add, first)


@compiled(runs_once=True)
def _starting_draws(programs: Programs, params: Tree, key: jax.Array, kept: jax.Array) -> jax.Array:
    target = Target(programs.density, params, jnp.ones(()))
    return energy.starting_draws(target, as_key(key), len(kept), kept)


class HostSource:
    """A `Source` that adds up its windows in float64."""

    def __init__(
        self, programs: Programs, target: Target, history: History, posterior: int
    ) -> None:
        self.target, self.size = target, history.sizes.item(posterior)
        self._programs, self._history, self._posterior = programs, history, posterior
        self._merged = cache(lambda start, stop: distinct.merged(history, posterior, start, stop))
        self._dtype = target.gamma.dtype

    def start(self, random: Random, chains: int) -> Array:
        return self.completed(random, np.full((chains, self.target.dim), np.nan, self._dtype))

    def completed(self, random: Random, kept: np.ndarray) -> np.ndarray:
        """These chains, with their NaN entries drawn from the prior given the others."""
        key = key_from(random)  # type: ignore[arg-type]
        return np.array(_starting_draws(self._programs, self.target.params, key, kept))

    def cost(self, start: int, stop: int) -> int:
        merged = self._merged(start, stop)
        return stop - start if merged is None else len(merged.places)

    def select(self, start: int, stop: int, batch: int) -> Selection:
        history, is_weighted = self._history, self._history.is_weighted
        if self.cost(start, stop) <= batch:
            if merged := self._merged(start, stop):
                return merged
            rows = distinct.every_row(history, self._posterior, start, stop)
            return distinct.counting(rows) if is_weighted else rows
        if not is_weighted:
            return self._spread(start, stop, batch)
        # Old rows may weigh next to nothing, so a larger sample is thinned by weight.
        if stop - start <= _OVERSAMPLED * batch:
            places, weights = distinct.every_row(history, self._posterior, start, stop)
        else:
            places, weights = self._spread(start, stop, _OVERSAMPLED * batch)
        step = (cumulative := weights.cumsum())[-1] / batch
        chosen = cumulative.searchsorted((np.arange(batch) + _golden(batch) / 2**32) * step)
        picks, repeats = np.unique(chosen.clip(max=len(places) - 1), return_counts=True)
        return Selection(places[picks], repeats * step)

    def _spread(self, start: int, stop: int, size: int) -> Selection:
        positions = start + (_golden(size) * (stop - start) >> 32)
        places = self._history.places_at(self._posterior, positions)
        return Selection(places, self._history.weights_at(places) * ((stop - start) / size))

    def matched(
        self, start: int, stop: int, size: int, probes: Array, exact: Array
    ) -> Selection | None:
        """Rows drawn by how much they vary over the probes, and weighted by least squares.

        Rare kinds of row vary most, so each kind gets a few. Where the likelihood has sufficient
        statistics, as in a hierarchy of normal means, those few then stand for all exactly.
        """
        everything, size = self.select(start, stop, stop - start), max(size, len(probes) // 2)
        if not len(everything.places):
            return None
        blocks = np.array_split(everything.places, -(-len(everything.places) // _BLOCK))
        spreads = [self._log_likelihoods(probes[:_FEW_PROBES], x).var(axis=0) for x in blocks]
        influence = everything.weights * np.concatenate(spreads)
        if not 0 < (total := influence.sum()) < np.inf:
            return None
        chances = 0.9 * influence / total + 0.1 * everything.weights / everything.weights.sum()
        # In order of influence, so that like rows are neighbours and the sample is stratified.
        order = np.argsort(influence, kind="stable")
        picks = chances[order].cumsum().searchsorted((np.arange(size) + 0.5) / size)
        picks, repeats = np.unique(order[picks], return_counts=True)
        places = everything.places[picks]
        weights = everything.weights[picks] * repeats / (size * chances[picks])
        terms = -weights * self._log_likelihoods(probes, places)
        terms -= terms.mean(axis=0)
        if not np.isfinite(terms).all():
            return None
        missing = exact[:, ENERGY] - exact[:, ENERGY].mean() - terms.sum(axis=1)
        rounding = 10 * np.finfo(self._dtype).eps
        return Selection(places, weights * (1 + np.linalg.lstsq(terms, missing, rounding)[0]))

    def _log_likelihoods(self, z: np.ndarray, places: np.ndarray) -> np.ndarray:
        given = self.target.params, z.astype(self._dtype)[:, None], self._history.take(places)[0]
        return self._programs.log_likelihood((len(z), len(places)), *given)[0].astype(float)

    def energy(
        self, parts: Sequence[tuple[Any, Any]], prior: Any = None, base: Any = 0
    ) -> Evaluate:
        places = np.concatenate([rows.places for rows, _ in parts])
        weights = np.concatenate([power * rows.weights for rows, power in parts])
        length = _window(self.target.density)

        def window(start: int) -> tuple[Tree, np.ndarray]:
            own, given = places[start : start + length], np.zeros(length + 3, self._dtype)
            given[: len(own)], given[length] = weights[start : start + length], len(own)
            if not start:
                given[length + 1 :] = prior or 0, base
            padded = np.full(length, own[0] if len(own) else 0)
            padded[: len(own)] = own
            return each(lambda column: column.take(padded, 0), self._history.buffers.data), given

        first = window(0)

        def evaluate(z: np.ndarray) -> np.ndarray:
            fixed = self._programs, self.target.params, z.astype(self._dtype, order="C", copy=False)
            total = np.asarray(_of_window(*fixed, *first)).astype(float)
            for start in range(length, len(places), length):
                total += np.asarray(_of_window(*fixed, *window(start)))
            return total

        return evaluate
