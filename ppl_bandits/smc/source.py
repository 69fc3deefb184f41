"""Where pools get their energies: a model, and the rows of each posterior."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data import distinct
from ppl_bandits.data.history import History, Selection
from ppl_bandits.langevin.centring import Centred
from ppl_bandits.langevin.compiled_model import Terms
from ppl_bandits.langevin.energy import ENERGY, Chains, Energy

# Multiples of the golden ratio, modulo 1, spread evenly and fall into step with no short cycle.
_GOLDEN = 2654435769
# The points at which every row's influence is measured, and the rows for each block of that pass.
_FEW_POINTS, _BLOCK = 8, 4096
_OVERSAMPLED = 16

NO_ROWS = Selection(np.zeros(0, int), np.zeros(0))


class Model(Protocol):
    """All that a pool knows of a model. Positions have the axes (pool, parameter, chain).

    `density` gives the latents' shapes, and says whether the prior can be drawn from. `lanes` is
    the number of pools that are best moved together.
    """

    density: Any
    chains: int
    lanes: int
    dtype: Any

    @property
    def has_hierarchy(self) -> bool:
        """Whether `centred` gives other coordinates."""

    def with_chains(self, chains: int) -> "Model":
        """The same model for pools of another size."""

    def gamma(self, posterior: int) -> float:
        """The power to which the posterior is raised."""

    def compile(self, data: Tree) -> None:
        """Prepare for starts and moves on such rows, which is quicker together than one by one."""

    def start(self, rng: np.random.Generator, posteriors: Sequence[int]) -> np.ndarray:
        """Independent draws from the starting law: the prior, as far as that can be drawn from."""

    def energy(self, data: Tree, terms: Sequence[Terms]) -> Energy:
        """That of a batch of pools, whose rows lie in `data`."""

    def log_likelihoods(self, posterior: int, z: np.ndarray, rows: Tree) -> np.ndarray:
        """Those (chain, row) at one pool's positions."""

    def centred(
        self, posteriors: Sequence[int], energy: Energy, chains: Chains, weights: np.ndarray
    ) -> tuple[Centred, Chains] | None:
        """For a hierarchy, the energy and the chains in coordinates with no funnel."""


def _golden(size: int) -> np.ndarray:
    """Evenly spread fractions of 2^32."""
    return (np.arange(size, dtype=np.uint32) * np.uint32(_GOLDEN)).astype(np.int64)


class Source:
    """One posterior's rows, and ways to make a few of them stand for all."""

    def __init__(self, model: Model, history: History, posterior: int) -> None:
        self.model, self.history, self.posterior = model, history, posterior
        self.size, self.gamma = history.sizes.item(posterior), model.gamma(posterior)
        self._merged: dict[tuple[int, int], Selection | None] = {}

    @property
    def mass(self) -> float:
        """The number of observations, by their weights."""
        return self.history.mass(self.posterior)

    def evaluate(self, z: np.ndarray, rows: Selection, prior: float = 0.0) -> np.ndarray:
        """The evaluation of some rows, and of the prior to a power, at one pool's positions."""
        terms = Terms(self.posterior, *rows, prior)
        return self.model.energy(self.history.buffers.data, [terms])(z[None])[0]

    def _distinct(self, start: int, stop: int) -> Selection | None:
        if (start, stop) not in self._merged:
            self._merged[start, stop] = distinct.merged(self.history, self.posterior, start, stop)
        return self._merged[start, stop]

    def cost(self, start: int, stop: int) -> int:
        """The number of rows that an exact sum over these has to read."""
        merged = self._distinct(start, stop)
        return stop - start if merged is None else len(merged.places)

    def every_row(self, start: int, stop: int) -> Selection:
        """Those from `start` to `stop`, with identical ones as one."""
        if start == stop:
            return NO_ROWS
        if merged := self._distinct(start, stop):
            return merged
        rows = distinct.every_row(self.history, self.posterior, start, stop)
        return distinct.counting(rows) if self.history.is_weighted else rows

    def batch(self, start: int, stop: int, size: int) -> Selection:
        """`size` rows that stand for those from `start` to `stop`, or all if that is no more."""
        if self.cost(start, stop) <= size:
            return self.every_row(start, stop)
        if not self.history.is_weighted:
            return self._spread(start, stop, size)
        # Old rows may weigh next to nothing, so a larger sample is thinned by weight.
        if stop - start <= _OVERSAMPLED * size:
            places, weights = distinct.every_row(self.history, self.posterior, start, stop)
        else:
            places, weights = self._spread(start, stop, _OVERSAMPLED * size)
        cumulative = weights.cumsum()
        step = cumulative[-1] / size
        chosen = cumulative.searchsorted((np.arange(size) + _golden(size) / 2**32) * step)
        picks, repeats = np.unique(chosen.clip(max=len(places) - 1), return_counts=True)
        return Selection(places[picks], repeats * step)

    def sampled(self, rng: np.random.Generator, size: int) -> Selection:
        """So many random rows that stand for all, at a cost that does not grow with those."""
        tries = _OVERSAMPLED * size if self.history.is_weighted or self.mass > self.size else size
        places = self.history.places_at(self.posterior, rng.integers(self.size, size=tries))
        if tries > size and (weights := self.history.weights_at(places)).any():
            places = rng.choice(places, size, p=weights / weights.sum())
        return Selection(places[:size], np.full(size, self.mass / size))

    def _spread(self, start: int, stop: int, size: int) -> Selection:
        positions = start + (_golden(size) * (stop - start) >> 32)
        places = self.history.places_at(self.posterior, positions)
        return Selection(places, self.history.weights_at(places) * ((stop - start) / size))

    def matched(
        self, start: int, stop: int, size: int, points: np.ndarray, exact: np.ndarray
    ) -> Selection | None:
        """About `size` rows, weighted by least squares to give the `exact` evaluation at `points`.

        They are drawn by how much they vary over the points. Rare kinds of row vary most, so each
        kind gets a few. Where the likelihood has sufficient statistics, as in a hierarchy of normal
        means, those few then stand for all exactly.
        """
        everything, size = self.every_row(start, stop), max(size, points.shape[1] // 2)
        if not len(everything.places):
            return None
        blocks = np.array_split(everything.places, -(-len(everything.places) // _BLOCK))
        spreads = [self._log_likelihoods(points[:, :_FEW_POINTS], x).var(axis=0) for x in blocks]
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
        terms = -weights * self._log_likelihoods(points, places)
        terms -= terms.mean(axis=0)
        if not np.isfinite(terms).all():
            return None
        missing = exact[ENERGY] - exact[ENERGY].mean() - terms.sum(axis=1)
        rounding = 10 * np.finfo(self.model.dtype).eps
        return Selection(places, weights * (1 + np.linalg.lstsq(terms, missing, rounding)[0]))

    def _log_likelihoods(self, z: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.model.log_likelihoods(self.posterior, z, self.history.take(places)[0])
