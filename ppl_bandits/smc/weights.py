"""Importance weights, with the axes (pool, chain)."""

import numpy as np

# As shares of a pool: it is moved when its effective size is under the first, and rows that would
# leave less than the second come in by tempering.
MOVE_BELOW, TEMPER_BELOW = 0.25, 0.125
# The increment of a power is sought among its multiples of 2^-96 to 1, to a tenth of an exponent.
_LOWEST_EXPONENT, _BISECTIONS = -96.0, 9
_FEW_SEARCHES = 256


def reweighted(weights: np.ndarray, log_likelihoods: np.ndarray) -> np.ndarray:
    """They sum to 1, or are NaN if no weight is left."""
    gains = log_likelihoods - log_likelihoods.max(axis=-1, keepdims=True)
    # A weight needs few digits, and this is several times as quick as in float64.
    product = np.exp(gains.astype(np.float32, copy=False)).astype(float)
    product *= weights
    product *= 1 / product.sum(axis=-1, keepdims=True)
    return product


def reweigh_one(
    old: np.ndarray, log_likelihoods: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> float:
    """Fill one pool's new `weights` and their running `sums`. Returns their effective share."""
    best = log_likelihoods.argmax()
    weights[:] = np.exp(log_likelihoods - log_likelihoods[best, ...])
    weights *= old
    weights /= np.add.reduce(weights)
    np.add.accumulate(weights, out=sums)
    return 1 / (weights.dot(weights) * len(weights))


def effective_share(weights: np.ndarray) -> np.ndarray:
    """The effective sample size, as a share of the chains."""
    return 1 / (np.vecdot(weights, weights) * weights.shape[-1])


def picked(weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """The chains on which each pool's uniform numbers fall."""
    cumulative, pools = weights.cumsum(axis=1), np.arange(len(weights))[:, None]
    # Each pool has a stretch of length 1 on one line, so that one search serves them all.
    line = (pools + cumulative / cumulative[:, -1:]).ravel()
    chains = line.searchsorted(pools + uniforms, "right") - pools * weights.shape[1]
    return np.minimum(chains, weights.shape[1] - 1)


def chains_at(sums: np.ndarray, places: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """As `picked`, from the running sums of weights that lie at some `places` of a table.

    The last axis of `uniforms` runs over those places.
    """
    if uniforms.size <= _FEW_SEARCHES:
        return (sums.take(places, 0) > uniforms[..., None]).argmax(-1)
    # All the bisections take each step together, so that they do not wait for memory in turn.
    length = sums.shape[1]
    line, starts = sums.ravel(), places * length
    found = np.broadcast_to(starts, uniforms.shape).copy()
    while half := length // 2:
        found += half * (line[half - 1 :].take(found) <= uniforms)
        length -= half
    return found - starts


def resampled(rng: np.random.Generator, weights: np.ndarray, size: int) -> np.ndarray:
    """The chains that systematic resampling picks for a new pool of this size."""
    return picked(weights, (rng.random((len(weights), 1)) + np.arange(size)) / size)


def bearable_powers(weights: np.ndarray, gains: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    """The `remaining` power of the log likelihoods `gains`, or if the weights cannot bear all of
    it, the part that halves their effective size.
    """
    share = effective_share(reweighted(weights, remaining[:, None] * gains))
    if not len(steep := (~(share >= TEMPER_BELOW)).nonzero()[0]):
        return remaining
    weights, gains = weights[steep], remaining[steep, None] * gains[steep]
    # Chains that the rows rule out are lost at any power.
    wanted = effective_share(reweighted(weights, np.where(gains > -np.inf, 0.0, gains))) / 2
    exponents, width = np.full(len(steep), _LOWEST_EXPONENT), -_LOWEST_EXPONENT / 2
    for _ in range(_BISECTIONS):
        share = effective_share(reweighted(weights, 2 ** (exponents + width)[:, None] * gains))
        exponents[share >= wanted] += width
        width /= 2
    powers = remaining.copy()
    powers[steep] *= 2**exponents
    return powers
