"""The energy around one pool, for work that goes beyond its chains."""

from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.data.history import Selection
from ppl_bandits.langevin.centring import Centred
from ppl_bandits.langevin.compiled_model import Terms
from ppl_bandits.langevin.energy import Chains, Energy
from ppl_bandits.smc.descent import descended, finite_energies
from ppl_bandits.smc.move import fitted
from ppl_bandits.smc.pool import Recipe
from ppl_bandits.smc.source import Source

_WIDEST_START, _FITS, _MOST_TRIES = 0.01, 2, 8


class Landscape(NamedTuple):
    """One pool's chains and the energy of some of its rows, in the coordinates that suit them."""

    source: Source
    rows: Selection
    centred: Centred | None
    z: np.ndarray

    @property
    def scale(self) -> np.ndarray:
        """Each coordinate's spread, which a few stray chains do not sway."""
        lower, _, upper = quantiles(self.z)
        return (upper - lower) / 2 + self._spacing(upper)

    def _spacing(self, point: np.ndarray) -> np.ndarray:
        """Many times that of the model's numbers there."""
        return 64 * np.finfo(self.source.model.dtype).eps * abs(point) + 1e-30

    @classmethod
    def of(cls, recipe: Recipe, source: Source, rows: Selection, z: np.ndarray) -> "Landscape":
        plain = cls(source, rows, None, z.astype(float))
        if not recipe.model.has_hierarchy:
            return plain
        chains = Chains(plain.z[None], plain.energy()(plain.z[None]))
        if found := recipe.centred(
            [source.posterior], plain.energy(), chains, even_weights(z)[None]
        ):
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
        """Draws of about the normal law that fits there, in the model's own coordinates.

        Chains that lie too high are drawn in, and otherwise the law is fitted to them again.
        """
        energy, centre, dim = self.energy(), point[:, None], len(point)
        sd = np.minimum(self.scale, _WIDEST_START) + self._spacing(point)
        offsets = sd[:, None] * rng.standard_normal(self.z.shape)
        (lowest,), fits = self.energies_at(centre, has_prior=True), 0
        for _ in range(_MOST_TRIES):
            chains = Chains((centre + offsets)[None], energy((centre + offsets)[None]))
            excess = (finite_energies(chains.at[0]) - lowest) / (2 * dim + 4)
            offsets /= np.sqrt(np.nan_to_num(excess).clip(1, 1e6))
            if np.median(excess) > 1:
                continue
            if (fits := fits + 1) > _FITS:
                break
            mass = fitted(chains, even_weights(offsets)[None], recipe.kernel()).mass
            offsets = (mass.position(rng.standard_normal(self.z.shape)) - mass.centre)[0]
        # At the edge of what numbers can hold, even the least offset may overflow.
        is_finite = self.energies_at(centre + offsets, has_prior=True) < np.inf
        return self.placed(centre + np.where(is_finite, offsets, 0))

    def placed(self, z: np.ndarray) -> np.ndarray:
        """In the model's own coordinates."""
        return z if self.centred is None else self.centred.placed(z[None])[0]


def quantiles(x: np.ndarray) -> np.ndarray:
    """Over the chains: the median, and those that a normal has one sd to either side."""
    return np.sort(x, axis=1)[:, (x.shape[1] * np.array([0.16, 0.5, 0.84])).astype(int)].T


def even_weights(z: np.ndarray) -> np.ndarray:
    return np.full(z.shape[1], 1 / z.shape[1])
