"""Makes pools follow rows whose weights fall, by the same reweighting as for new rows.

Forgetting widens a posterior, and weights cannot put chains where there are none. So a pool is
moved once it has lost most of what it knew, and begun again if it loses half at once.
"""

from typing import NamedTuple

import numpy as np

from ppl_bandits.data.ageing import Fade
from ppl_bandits.data.history import History
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.compiled_model import CompiledModel
from ppl_bandits.langevin.energy import ENERGY
from ppl_bandits.samplers.pools import weighing
from ppl_bandits.smc.control_variate import Tempered, energy_of
from ppl_bandits.smc.path import Path
from ppl_bandits.smc.pool import Recipe
from ppl_bandits.smc.source import Source
from ppl_bandits.smc.stack import Discounts, Stack
from ppl_bandits.smc.weights import TEMPER_BELOW, effective_share, reweighted

LEAST_KEPT_AT_ONCE = 0.5
# Forgetting a change drags a posterior steadily one way, into a tail where chains are so few that
# the weights can look even though they are not. So it moves a pool sooner than new rows do.
_MOVE_BELOW = 0.5
# Chains diverge at a wall. When the row that put it there leaves, no weight shows that it has gone.
_LEAST_KEPT_AT_A_WALL = 0.95


class Discounted(NamedTuple):
    """A stack, the pools that need a move, and those that have to begin again."""

    stack: Stack
    due: np.ndarray
    lost: np.ndarray


def discounted(
    model: CompiledModel,
    recipe: Recipe,
    stack: Stack,
    history: History,
    before: History,
    fade: Fade,
) -> Discounted:
    pools, old = fade.posteriors(history), stack.discounts
    if not len(pools):
        return Discounted(stack, pools, pools)
    old = old or Discounts.none(len(stack.rows), model.chains)
    masses = before.posterior_masses[pools]
    kept_now = history.posterior_masses[pools] / (masses + (masses == 0))
    kept = old.kept.copy()
    kept[pools] *= kept_now
    stack = stack._replace(discounts=Discounts(kept, old.offsets))
    is_lost = (kept_now < LEAST_KEPT_AT_ONCE) | (stack.moved.row_limits[pools] < 0)
    is_due = kept[pools] < recipe.regime.least_kept
    if (faults := stack.moved.faults) is not None:
        is_due |= problems.has(faults[pools], "diverging") & (kept[pools] < _LEAST_KEPT_AT_A_WALL)
    if recipe.regime.follows_discounts:
        gains: np.ndarray | float = 0.0
        if len(fade.owners):
            gains = _of_changed_rows(model, stack, history, fade, pools)
        if fade.factor != 1:
            stack, of_all_rows = _of_all_rows(recipe, stack, before, pools)
            gains = gains + (fade.factor - 1) * of_all_rows
        weights = reweighted(stack.weights_of(pools), gains)  # type: ignore[arg-type]
        share = effective_share(weights)
        is_lost |= ~(share >= TEMPER_BELOW)
        is_due |= share < _MOVE_BELOW
        following = pools[~is_lost]
        stack = stack.with_weights(following, weights[~is_lost], stack.rows[following])
    return Discounted(stack, pools[is_due & ~is_lost], pools[is_lost])


def _of_changed_rows(
    model: CompiledModel, stack: Stack, history: History, fade: Fade, pools: np.ndarray
) -> np.ndarray:
    found = weighing.log_likelihoods(model, stack, history, fade.rows, fade.owners)
    if len(found) == len(pools):
        return found
    gains = np.zeros((len(pools), model.chains))
    gains[pools.searchsorted(np.unique(fade.owners))] = found
    return gains


def _of_all_rows(
    recipe: Recipe, stack: Stack, history: History, pools: np.ndarray
) -> tuple[Stack, np.ndarray]:
    """The log likelihood of all their rows at each chain of some pools, up to a constant.

    The weights hold all that has changed since a move, so the rows are read only once after each.
    """
    assert stack.discounts is not None
    log_weights = np.log(stack.weights_of(pools).clip(1e-300))
    (offsets,) = stack.discounts.offsets.take(pools)
    if len(unread := np.isnan(offsets[:, 0]).nonzero()[0]):
        energies = []
        for pool in pools[unread].tolist():
            source = Source(recipe.model, history, pool)
            estimate = Path(stack.pool(pool), source, recipe).own_estimate()
            energies.append(Tempered(source, [(estimate, source.gamma)]))
        found = -energy_of(energies)(stack.positions(pools[unread]).mT)[:, ENERGY]
        offsets[unread] = found - log_weights[unread]
        table = stack.discounts.offsets.put(pools[unread], (offsets[unread],))
        stack = stack._replace(discounts=stack.discounts._replace(offsets=table))
    return stack, offsets + log_weights
