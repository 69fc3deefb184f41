"""The way to a posterior for a pool whose stages of tempering have cost too much."""

import numpy as np

from ppl_bandits.smc.landscape import Landscape
from ppl_bandits.smc.path import Path
from ppl_bandits.smc.pool import Recipe

_DESCENTS_IN_A_HIERARCHY = 3


def leap(rng: np.random.Generator, recipe: Recipe, path: Path) -> None:
    """Take a path to the optimum of all its rows, with no more stages."""
    source, rows = path.source, path.source.every_row(0, path.source.size)
    # Under a vague prior, small numbers are a better start than any chain, as they are for NUTS.
    starts = path.z, rng.uniform(-1, 1, path.z.shape)
    z = min(starts, key=lambda z: Landscape(source, rows, None, z).energies_at(z, True).min())
    # A hierarchy's best coordinates are known only near the optimum.
    for _ in range(_DESCENTS_IN_A_HIERARCHY if recipe.model.has_hierarchy else 1):
        here = Landscape.of(recipe, source, rows, z)
        point = here.descended(rng, here.z, np.arange(len(z)), has_prior=True)
        z = here.chains_around(rng, recipe, point)
    path.leap_to(z)
