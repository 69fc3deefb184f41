"""Whether a pool's chains lie in very many modes, as those of a neural network do."""

import numpy as np

from ppl_bandits.data.history import Selection
from ppl_bandits.smc.descent import finite_energies
from ppl_bandits.smc.landscape import Landscape
from ppl_bandits.smc.path import Path
from ppl_bandits.smc.pool import Recipe

_ROWS_READ = 2048
# The share of pairs whose middle must be worse, and by how much in the log likelihood.
_MOST_PAIRS, _LEAST_RISE = 0.7, 2.0


def is_scattered(recipe: Recipe, path: Path) -> bool:
    """Whether the rows fit worse half way between two chains than at them, for most pairs.

    That cannot be under a concave log likelihood, nor where the chains lie in one or two modes.
    """
    source, size = path.source, max(_ROWS_READ, 2 * len(path.z))
    rows, power = source.batch(0, path.stop, size), 1 if path.rows else path.power
    terms = Selection(rows.places, power * rows.weights)
    here = Landscape.of(recipe, source, terms, path.z)
    # Neighbours may be copies of one chain.
    others = np.roll(np.arange(path.z.shape[1]), path.z.shape[1] // 3)
    middles = here.placed((here.z + here.z[:, others]) / 2)
    ends, middles = (finite_energies(source.evaluate(z, terms)) for z in (path.z, middles))
    rise = np.nan_to_num(middles - (ends + ends[others]) / 2)
    return bool((rise > _LEAST_RISE).mean() > _MOST_PAIRS)
