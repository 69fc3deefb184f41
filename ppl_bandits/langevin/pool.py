"""A posterior as a pool of weighted chains (resample-move: Gilks and Berzuini 2001, Chopin 2002).

New rows change the weights. When the weights have grown uneven, or the pool has served a few times
its size, it is resampled and moved. Rows that would spoil the weights are left to `tempering`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._arrays import (
    Array,
    greatest,
    least,
    namespace,
    negation,
    on_host,
    where,
)
from ppl_bandits.data.history import Age
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.estimator import Anchor
from ppl_bandits.langevin.move import Effort
from ppl_bandits.langevin.settings import is_large
from ppl_bandits.model.target import Density

# As shares of the pool: it moves when its effective size is under the first, and rows that would
# leave less than the second come in by stages.
MOVE_BELOW, TEMPER_BELOW = 0.25, 0.125
# A large model's weights would last a few rows. They stop at this share, and further rows wait for
# a move until they are one in so many of all. Its moves are dear, so it also serves longer.
_WAIT_BELOW, _ROWS_FOR_ONE_WAITING, _ROWS_FOR_A_DRAW, _LEAST_LARGE_LIFE = 0.5, 20, 8, 256
# A pool that stands still serves its tail in bursts, or not at all. A burst is cut short if its own
# rewards move the posterior, so a pool serves its size once for each 8 rows a parameter, up to 6.
_ROWS_FOR_A_LIFE, _SHORTEST_LIFE, _LONGEST_LIFE = 8, 0.75, 6.0
# The anchor is renewed when the rows have grown this much.
MOST_GROWTH = 1.5
# The rows that the anchor may have yet to sum.
_MOST_BEHIND = 4096


class Chains(NamedTuple):
    """What only a move changes. `anchor` is None if gradients always read all rows.

    Once a move has met several modes, `searched` is the most rows that were tempered in together.
    """

    z: Array
    effort: Effort
    anchor: Anchor | None
    moves: Any
    searched: Any = 0


class Fading(NamedTuple):
    """What a live pool has forgotten since its move, when it had `kept` all of its observations.

    `base` is each chain's log likelihood of all rows less its log weight, or NaN until that is
    needed. `age` is that of the weights in the anchor's sum.
    """

    base: np.ndarray
    kept: float
    age: Age


class Pool(NamedTuple):
    """The posterior of the first `rows` rows. It may serve `life` draws before its next move."""

    chains: Chains
    weights: Array
    cumulative: Array
    rows: Any
    life: Any
    fading: Fading | None = None

    @classmethod
    def unstarted(cls, z: Array, batch: int | None) -> "Pool":
        """`z` gives only the shape and type."""
        anchor = None if batch is None else Anchor.unset(z, batch)
        return cls(Chains(z, Effort.none(z), anchor, 0), *even(z), 0, 0)


def even(z: Array) -> tuple[Array, Array]:
    xp = namespace(z)
    weights = xp.full(len(z), 1 / len(z))
    return weights, xp.arange(1, len(z) + 1) / len(z)


def reweighted(weights: Array, log_likelihoods: Array) -> tuple[Array, Array, Any]:
    """The new weights, their running sum, and their effective size as a share of the pool.

    The sum ends at 1 exactly, so that every uniform number falls on a chain. All three are NaN if
    no weight is left.
    """
    if type(weights) is np.ndarray:
        # A live round runs this once, and these spellings have the least overhead.
        gains = log_likelihoods - log_likelihoods[log_likelihoods.argmax()]
        weights = weights * np.exp(gains)
        total = (cumulative := np.add.accumulate(weights))[-1]
        return (
            weights / total,
            cumulative / total,
            float(total**2 / weights.dot(weights)) / len(weights),
        )
    weights = weights * jnp.exp(log_likelihoods - log_likelihoods.max())
    total = (cumulative := weights.cumsum())[-1]
    return weights / total, cumulative / total, 1 / (jnp.sum((weights / total) ** 2) * len(weights))


def weighed(pool: Pool, log_likelihoods: Array, rows: Any, allowed: Any = True) -> Pool:
    """With the weights of new rows, which make `rows` in all, unless they need tempering."""
    chains, before, life = pool.chains, pool.rows, pool.life
    weights, cumulative, share = reweighted(pool.weights, log_likelihoods)
    lasts = (share >= MOVE_BELOW) & allowed
    if (anchor := chains.anchor) is not None:
        # Work on the anchor grows with the rows, so it is better done now than in a decision.
        due = least(MOST_GROWTH * anchor.since, anchor.rows + _MOST_BEHIND)
        lasts &= (before > due) | (rows <= due) | (due == 0)
    if lasts is not True or (share < _WAIT_BELOW and is_large(chains.z)):
        if is_large(chains.z):
            usable = (share >= _WAIT_BELOW) & allowed
        else:
            usable, life = (share >= TEMPER_BELOW) & allowed, where(lasts, life, 0)
        weights, rows = where(usable, weights, pool.weights), where(usable, rows, before)
        cumulative = where(usable, cumulative, pool.cumulative)
    return Pool(chains, weights, cumulative, rows, life, pool.fading)


def is_behind(pool: Pool, rows: Any) -> Any:
    """Whether more of `rows` are waiting than may."""
    waiting = rows - pool.rows
    if (on_host(waiting) and not waiting) or not is_large(pool.chains.z):
        return waiting > 0
    return waiting > pool.rows // _ROWS_FOR_ONE_WAITING


def needs_settling(pool: Pool, rows: Any) -> Any:
    return (pool.life <= 0) | is_behind(pool, rows)


def can_be_weighed(pool: Pool, density: Density) -> Any:
    """The chains of an improper posterior may be anywhere, so it is begun again."""
    if not density.flat_sites:
        return pool.chains.moves > 0
    is_proper = negation(problems.has(pool.chains.effort.problems, "improper"))
    return (pool.chains.moves > 0) & is_proper


def usual_life(z: Array, rows: Any) -> Any:
    """The draws that a pool may serve between two moves."""
    if is_large(z):
        return greatest(rows / _ROWS_FOR_A_DRAW, _LEAST_LARGE_LIFE)
    share = rows / (_ROWS_FOR_A_LIFE * z.shape[1])
    return len(z) * least(greatest(share, _SHORTEST_LIFE), _LONGEST_LIFE)
