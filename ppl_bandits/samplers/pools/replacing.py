"""Carries pools over to a history in which their latest rows have been replaced by others.

The two posteriors are meant to be close. The weights take the difference of their likelihoods.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.data.history import History
from ppl_bandits.langevin.compiled_model import Terms
from ppl_bandits.langevin.energy import ENERGY
from ppl_bandits.smc import control_variate
from ppl_bandits.smc.control_variate import Reference
from ppl_bandits.smc.pool import Pool, Recipe
from ppl_bandits.smc.source import Source
from ppl_bandits.smc.stack import Stack
from ppl_bandits.smc.weights import TEMPER_BELOW, bearable_powers, effective_share, reweighted

# Weights cannot put chains where there are none, so a posterior that has widened more begins again.
_LEAST_KEPT = 0.5


class Carried(NamedTuple):
    """A stack, and its pools that need a move, need a thorough one, or have to begin again."""

    stack: Stack
    due: np.ndarray
    behind: np.ndarray
    lost: np.ndarray


def carried(
    recipe: Recipe,
    stack: Stack,
    history: History,
    before: History,
    pools: np.ndarray,
    shared: np.ndarray,
) -> Carried:
    """The two histories have the same first `shared` rows of each of these pools."""
    rows, weights = stack.rows[pools], stack.weights_of(pools)
    starts, sizes = np.minimum(shared, rows), history.sizes[pools]
    gains = _log_likelihoods(recipe, stack, history, pools, starts, sizes)
    gains -= _log_likelihoods(recipe, stack, before, pools, starts, rows)
    is_finite = np.isfinite(gains).all(axis=1) & (stack.moved.row_limits[pools] >= 0)
    gains[~is_finite] = 0
    powers = bearable_powers(weights, gains, np.ones(len(pools)))
    after = reweighted(weights, powers[:, None] * gains)
    is_weighed = is_finite & (powers == 1) & (effective_share(after) >= TEMPER_BELOW)

    # Where rows have only been added, tempering can bring them in. Otherwise a thorough move makes
    # up a gap of a standard deviation in each parameter, though not a change in the modes' shares.
    is_tempered = ~is_weighed & (starts == rows)
    old = [stack.pool(pool) for pool in pools.tolist()]
    is_near = is_finite & (gains.var(axis=1) <= recipe.model.density.dim)
    is_near &= np.array([not pool.modes_weighed for pool in old])
    has_widened = history.posterior_masses[pools] + 1 < _LEAST_KEPT * before.posterior_masses[pools]
    is_lost = ~(is_weighed | is_tempered | is_near) | has_widened | (sizes == 0)

    new = list(old)
    for place in (~is_tempered & ~is_lost).nonzero()[0].tolist():
        source = Source(recipe.model, before, pools.item(place))
        reference = _cut_back(old[place], source, starts.item(place), history)
        own = {"weights": after[place], "rows": sizes.item(place), "reference": reference}
        new[place] = old[place]._replace(**own)
    # New reference points take a pass over all rows, which no decision should wait for.
    needs_points = np.array(
        [bool(x.reference and not y.reference) for x, y in zip(old, new, strict=True)]
    )
    is_uneven = effective_share(after) < recipe.regime.move_below
    is_due = ~is_lost & (is_tempered | (is_weighed & (is_uneven | needs_points)))
    is_behind = ~(is_weighed | is_tempered | is_lost)
    if not recipe.regime.weighs_modes:
        # A large model's weights seldom bear a change, and its routine move is made for that.
        is_due, is_behind = is_due | is_behind, np.zeros_like(is_behind)
    stack = stack.with_moved(pools, new, np.arange(len(pools)), stack.draws_left[pools])
    return Carried(stack, pools[is_due], pools[is_behind], pools[is_lost])


def _log_likelihoods(
    recipe: Recipe,
    stack: Stack,
    history: History,
    pools: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
) -> np.ndarray:
    """Those (pool, chain) of a stretch of each pool's rows."""
    model, terms = recipe.model, []
    for pool, start, stop in zip(pools.tolist(), starts.tolist(), stops.tolist(), strict=True):
        places, weights = Source(model, history, pool).every_row(start, stop)
        terms.append(Terms(pool, places, model.gamma(pool) * weights))
    return -model.energy(history.buffers.data, terms)(stack.positions(pools).mT)[:, ENERGY]


def _cut_back(pool: Pool, source: Source, rows: int, history: History) -> Reference | None:
    """The pool's reference with a sum over no more than the rows that stay, if most do."""
    if pool.reference is None or 2 * rows < pool.reference.rows:
        return None
    reference = control_variate.aged(pool.reference, source)._replace(age=history.age)
    if reference.rows <= rows:
        return reference
    gone = source.evaluate(reference.points, source.every_row(rows, reference.rows))
    return reference._replace(exact=reference.exact - gone, rows=rows)
