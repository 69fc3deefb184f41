"""A posterior as a pool of weighted chains (resample-move: Gilks and Berzuini 2001, Chopin 2002).

New rows change the weights. When the weights have grown uneven, or the pool has served a few times
its size, it is resampled and moved. Rows that would spoil the weights come in by tempering.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits.langevin import problems
from ppl_bandits.langevin.centring import Centred
from ppl_bandits.langevin.energy import Chains, Energy
from ppl_bandits.langevin.settings import Settings
from ppl_bandits.smc import mixing
from ppl_bandits.smc.adaptation import Goal
from ppl_bandits.smc.control_variate import Reference
from ppl_bandits.smc.effects import Effects
from ppl_bandits.smc.move import Kernel, MoveStats, move
from ppl_bandits.smc.regimes import Regime, points_for, regime_for
from ppl_bandits.smc.source import Model

_FIRST_SEARCH = 8
# A pool that gets a fixed effort is moved after so many rows.
ROWS_BETWEEN_STEPS = 8


class Stepping(NamedTuple):
    """What the chains of `fixed_effort` carry between moves. Arrays are (parameter, chain).

    Attributes
    ----------
    noise, last
        The running variance of a batch's gradient, and the latest gradient.
    least_mass
        That of a coordinate which no row reads.
    probe
        The stiffest whitened direction, as long as its curvature.
    temperature, rows
        Those of the latest move.
    """

    momentum: np.ndarray
    noise: np.ndarray
    last: np.ndarray
    least_mass: np.ndarray
    probe: np.ndarray
    temperature: float
    rows: int


class Pool(NamedTuple):
    """The posterior of the first `rows` rows, as positions (parameter, chain) and their weights.

    Attributes
    ----------
    reference
        The control variate's points, once gradients read a batch of the rows.
    modes_weighed
        Once a move has met several modes, the most rows that were tempered in together.
    next_search
        The number of rows at which it is to look for a distant mode.
    stepping
        Its state if it gets a fixed effort for each row.
    effects
        In a large joint model, the laws from which decisions draw the arms' own effects.
    """

    z: np.ndarray
    weights: np.ndarray
    rows: int
    stats: MoveStats
    reference: Reference | None = None
    modes_weighed: int = 0
    next_search: int = _FIRST_SEARCH
    stepping: Stepping | None = None
    effects: Effects | None = None


class Recipe(NamedTuple):
    """How one model's pools are run.

    `first_batch` is None if a move's gradients always read all rows. `allows_fixed_effort` says
    whether a scattered pool may take stochastic-gradient steps in place of moves.
    """

    model: Model
    settings: Settings
    first_batch: int | None
    regime: Regime
    allows_fixed_effort: bool = False

    @classmethod
    def of(cls, model: Model, settings: Settings, first_batch: int | None) -> "Recipe":
        return cls(model, settings, first_batch, regime_for(model.density.dim, model.chains))

    def kernel(self, is_strict: bool = False) -> Kernel:
        model = self.model
        chance = mixing.by_chance(model.density.latent_shapes, model.chains, is_strict)
        resolution, points = (
            float(np.finfo(model.dtype).eps),
            points_for(model.density, model.chains),
        )
        return Kernel(self.settings, resolution, chance, self.regime.slack, points)

    def centred(
        self, posteriors: Sequence[int], energy: Energy, chains: Chains, weights: np.ndarray
    ) -> tuple[Centred, Chains] | None:
        """Any coordinates that suit a hierarchy better than its own. Plain steps keep to those."""
        if self.settings.takes_plain_steps:
            return None
        return self.model.centred(posteriors, energy, chains, weights)

    def moved(
        self,
        rng: np.random.Generator,
        posteriors: Sequence[int],
        energy: Energy,
        z: np.ndarray,
        weights: np.ndarray,
        goals: list[Goal],
        is_strict: bool = False,
    ) -> tuple[np.ndarray, list[MoveStats]]:
        """As `move`, in the best coordinates. Positions come and go in the model's own."""
        chains = Chains(z := z.astype(float, copy=False), energy(z))
        if centred := self.centred(posteriors, energy, chains, weights):
            energy, chains = centred
        z, stats = move(rng, energy, chains, weights, goals, self.kernel(is_strict))
        return centred[0].placed(z) if centred else z.astype(self.model.dtype), stats

    def unstarted(self) -> Pool:
        """A pool that has yet to be drawn from the starting law."""
        chains = self.model.chains
        z = np.zeros((self.model.density.dim, chains), self.model.dtype)
        stats = MoveStats(np.zeros(chains, bool), problems=problems.UNSTARTED)
        return Pool(z, np.full(chains, 1 / chains), 0, stats)
