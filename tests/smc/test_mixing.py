"""What a pool of few chains is taken to remember."""

import numpy as np
import pytest

from ppl_bandits.langevin.energy import Chains
from ppl_bandits.smc.mixing import Memory, by_chance

CHAINS, EFFECTS = 32, 20_000
SHAPES = ("scale", ()), ("effects", (EFFECTS,))


def independent(rng, widened=None):
    z = rng.normal(size=(1, 1 + EFFECTS, CHAINS))
    if widened is not None:
        z[0, widened] *= 10
    return Chains(z, rng.normal(size=(1, 1, CHAINS)))


def test_independent_draws_of_thousands_of_effects_do_not_seem_to_drift():
    rng, chance = np.random.default_rng(0), by_chance(SHAPES, CHAINS, False)
    found = [
        Memory(independent(rng), chance).correlations([0], independent(rng))[0] for _ in range(20)
    ]
    assert np.max(found) < 1


@pytest.mark.parametrize("widened", [0, 7])
def test_one_parameter_that_widens_among_them_is_a_drift(widened):
    rng = np.random.default_rng(0)
    memory = Memory(independent(rng), by_chance(SHAPES, CHAINS, False))
    assert memory.correlations([0], independent(rng, widened))[0] == 1
