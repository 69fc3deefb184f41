"""The laws of arms' own effects, on energies in NumPy."""

import numpy as np
import pytest
from scipy import special, stats

from ppl_bandits.smc import effects

CHAINS = 32


def energy_with(gradient):
    return lambda z: np.concatenate([0 * z[:, :2], gradient(z[0])[None]], axis=1)


def clicks(mean, sd, clicked, shown):
    return lambda u: (u - mean) / sd**2 + shown * special.expit(u) - clicked


SLOPES = {
    "no clicks": clicks(-3, 1.5, 0, 10),
    "no clicks under a vague prior": clicks(0, 3, 0, 100),
    "many clicks": clicks(-3, 1, 300, 9000),
    "a uniform rate": lambda u: 2 * special.expit(u) - 1,
    "a count": lambda u: u + 5 * np.exp(u) - 1,
    "an outlier": lambda u: 5 * (u + 3) / (1 + (u + 3) ** 2) + 20 * special.expit(u) - 5,
}


@pytest.mark.parametrize("name", SLOPES)
def test_a_law_has_the_tail_that_quadrature_gives(name):
    grid, rng = np.linspace(-25, 15, 80_001), np.random.default_rng(0)
    energy = SLOPES[name](grid).cumsum() * (grid[1] - grid[0])
    below = np.exp(energy.min() - energy).cumsum()
    below /= below[-1]
    z = np.interp(rng.random((3, CHAINS)), below, grid).astype(np.float32)
    laws = effects.laws_at(energy_with(SLOPES[name]), z, np.arange(3))
    for tail, factor in {0.9: 1.03, 0.5: 1.05, 0.1: 1.1, 0.001: 1.35}.items():
        found = 1 - np.interp(effects.quantiles(laws, np.array(stats.norm.isf(tail))), grid, below)
        assert 1 / factor < found.mean() / tail < factor


def test_only_effects_that_are_independent_are_drawn_afresh():
    # Arm 0's intercept and slope are correlated, and so are the intercepts of arms 2 and 3.
    precision, rng = np.eye(8), np.random.default_rng(0)
    precision[[0, 4, 2, 3], [4, 0, 3, 2]] = 0.5
    z = rng.multivariate_normal(np.zeros(8), np.linalg.inv(precision), CHAINS).T
    found = effects.found(rng, energy_with(precision.dot), z, np.arange(8).reshape(2, 4))
    assert (found.places.tolist(), found.arms.tolist()) == ([0, 1, 5, 6, 7], [0, 1, 1, 2, 3])
    np.testing.assert_allclose(found.laws[0, :, 0], -0.5 * z[4], atol=1e-3)
    np.testing.assert_allclose(found.laws[1], 1, atol=1e-3)


@np.errstate(all="ignore")
def test_an_effect_with_no_law_keeps_its_chains_values():
    z = np.random.default_rng(0).normal(size=(2, CHAINS))
    laws = effects.laws_at(energy_with(lambda z: z * [[1], [0]]), z, np.arange(2))
    np.testing.assert_array_equal(effects.quantiles(laws, np.array(2.0))[:, 1], z[1])
