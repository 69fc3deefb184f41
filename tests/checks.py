"""Statistical assertions whose tolerances come from Monte Carlo error."""

import numpy as np
from scipy import stats

from benchmarks.truth import lag_one

# Two-sided tails of about 1 in 100,000, so that hundreds of checks pass together.
SIGMAS = 4.4


def assert_follows(draws, law, correlation=0.1):
    """A Kolmogorov-Smirnov test, and the moments, for draws that may correlate a little."""
    effective = len(draws) * (1 - correlation) / (1 + correlation)
    distance = stats.kstest(draws, law.cdf).statistic
    assert distance < stats.kstwobign.isf(1e-5) / np.sqrt(effective)
    assert abs(draws.mean(dtype=float) - law.mean()) < SIGMAS * law.std() / np.sqrt(effective)
    # The variance of a sample variance is (kurtosis - 1) / n.
    spread = np.sqrt((law.stats(moments="k") + 2) / effective)
    assert abs(draws.var(dtype=float) / law.var() - 1) < SIGMAS * spread
    assert abs(lag_one(draws)) < max(correlation, SIGMAS / np.sqrt(len(draws)))


def assert_same_law(draws, reference, correlation=0.1):
    """A two-sample Kolmogorov-Smirnov test on each column."""
    shrink = (1 - correlation) / (1 + correlation)
    effective = shrink / (1 / len(draws) + 1 / len(reference))
    distances = stats.ks_2samp(draws, reference, axis=0).statistic
    assert np.max(distances) < stats.kstwobign.isf(1e-5) / np.sqrt(effective)


def assert_share(happened, chance):
    """Independent events come about as often as their chance."""
    assert abs(np.mean(happened) - chance) <= SIGMAS * np.sqrt(
        chance * (1 - chance) / len(happened)
    )


def law_on(grid, log_density):
    """A SciPy distribution from a log density, up to a constant, on an even grid."""
    half = (grid[1] - grid[0]) / 2
    edges = np.append(grid - half, grid[-1] + half)
    return stats.rv_histogram((np.exp(log_density - log_density.max()), edges), density=True)
