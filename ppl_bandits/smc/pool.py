"""A posterior as a pool of weighted chains (resample-move: Gilks and Berzuini 2001, Chopin 2002).

New rows change the weights. When the weights have grown uneven, or the pool has served a few times
its size, it is resampled and moved. Rows that would spoil the weights come in by tempering.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.langevin.settings import Settings
from ppl_bandits.smc import mixing
from ppl_bandits.smc.control_variate import Reference
from ppl_bandits.smc.move import Kernel, MoveStats
from ppl_bandits.smc.regimes import Regime, regime_for
from ppl_bandits.smc.source import Model


class Pool(NamedTuple):
    """The posterior of the first `rows` rows, as positions (parameter, chain) and their weights.

    Attributes
    ----------
    reference
        The control variate's points, once gradients read a batch of the rows.
    searched
        Once a move has met several modes, the most rows that were tempered in together.
    """

    z: np.ndarray
    weights: np.ndarray
    rows: int
    stats: MoveStats
    reference: Reference | None = None
    searched: int = 0


class Recipe(NamedTuple):
    """How one model's pools are run. `first_batch` is None if gradients always read all rows."""

    model: Model
    settings: Settings
    first_batch: int | None
    regime: Regime

    @classmethod
    def of(cls, model: Model, settings: Settings, first_batch: int | None) -> "Recipe":
        return cls(model, settings, first_batch, regime_for(model.density.dim, model.chains))

    def kernel(self, is_strict: bool = False) -> Kernel:
        model = self.model
        chance = mixing.by_chance(model.density.latent_shapes, model.chains, is_strict)
        return Kernel(self.settings, float(np.finfo(model.dtype).eps), chance, self.regime.slack)

    def unstarted(self) -> Pool:
        """A pool that has yet to be drawn from the starting law."""
        chains = self.model.chains
        z = np.zeros((self.model.density.dim, chains), self.model.dtype)
        return Pool(z, np.full(chains, 1 / chains), 0, MoveStats(np.zeros(chains, bool)))
