"""Changes the weights of a stack's pools by new rows, and finds the pools that need a move."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.data.history import History, Selection
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.compiled_model import CompiledModel, Terms
from ppl_bandits.langevin.energy import ENERGY
from ppl_bandits.smc.regimes import Regime
from ppl_bandits.smc.stack import Stack
from ppl_bandits.smc.weights import effective_share, reweigh_one, reweighted

# More new rows than this would seldom leave a pool any weight, so they go straight to tempering.
_MOST_WEIGHED = 1024
# Row by row is quicker than the energy's tiles for so many rows a pool, and so many numbers in all.
_FEW_ROWS, _FEW_NUMBERS = 4, 2**22
# A large joint model moves at once if so many waiting rows have doubled those of one arm.
_FEW_OF_AN_ARM = 32
# An improper posterior is begun again from the start, which is dear, once its rows have grown so.
_GROWTH_IF_IMPROPER = 1.25
# Of a program's arguments (params, z, row), the positions that vary over one pool's chains.
_ONLY_Z = (1,)


class Weighed(NamedTuple):
    """A stack, and those of its pools that have to be moved before they serve again."""

    stack: Stack
    due: np.ndarray


def log_likelihoods(
    model: CompiledModel, stack: Stack, history: History, rows: Selection, owners: np.ndarray
) -> np.ndarray:
    """The sum of its rows' weighted terms, for each distinct owner and each of its pool's chains.

    `owners` are the rows' posteriors, in rising order.
    """
    is_first = np.ones(len(owners), bool)
    is_first[1:] = owners[1:] != owners[:-1]
    pools, starts, data = owners[is_first], is_first.nonzero()[0], history.buffers.data
    powers = rows.weights * model.gammas(owners)
    are_few = len(owners) <= _FEW_ROWS * len(pools)
    if are_few and len(owners) * model.chains * model.density.dim <= _FEW_NUMBERS:
        given = stack.positions(owners), each(itemgetter(rows.places), data)
        terms = model.of_each_row(owners, *given)
        if not (powers == 1).all():
            terms = terms * powers[:, None]
        return terms if len(pools) == len(owners) else np.add.reduceat(terms, starts, dtype=float)
    parts = pools.tolist(), np.split(rows.places, starts[1:]), np.split(powers, starts[1:])
    energy = model.energy(data, list(map(Terms, *parts)))
    return -energy(stack.positions(pools).mT)[:, ENERGY]


def with_rows(
    model: CompiledModel, regime: Regime, stack: Stack, history: History, before: History
) -> Weighed:
    changed = history.changed_since(before)
    sizes, rows, limits = (
        history.sizes[changed],
        stack.rows[changed],
        stack.moved.row_limits[changed],
    )
    is_tried = (rows == before.sizes[changed]) & (sizes - rows <= _MOST_WEIGHED) & (limits >= 0)
    is_due = np.zeros(len(changed), bool)
    if len(tried := changed[is_tried]):
        places = np.arange(before.size, history.size)
        owners = history.posterior_of(history.buffers.arms[before.size : history.size])
        order = owners.argsort(kind="stable")
        if len(tried) < len(changed):
            order = order[np.isin(owners[order], tried)]
        new = Selection(places[order], history.weights_at(places[order]))
        gains = log_likelihoods(model, stack, history, new, owners[order])
        weights = reweighted(stack.weights_of(tried), gains)
        share = effective_share(weights)
        taken = share >= regime.refuse_below
        weights = weights if taken.all() else weights[taken]
        stack = stack.with_weights(tried[taken], weights, sizes[is_tried][taken])
        is_due[is_tried] = taken & ((share < regime.move_below) | (sizes > limits)[is_tried])
    for place in (stack.rows[changed] < sizes).nonzero()[0].tolist():
        is_due[place] = _cannot_wait(regime, stack, history, before, changed.item(place))
    return Weighed(stack, changed[is_due])


def with_row(
    model: CompiledModel,
    regime: Regime,
    stack: Stack,
    history: History,
    before: History,
    pool: int,
    row: Tree,
    weight: float,
) -> tuple[Stack, bool]:
    """As `with_rows` for one, and whether its pool is due. These spellings cost the least."""
    moved, table, size = stack.moved, stack.weights, history.sizes.item(pool)
    limit = moved.row_limits.item(pool)
    if stack.rows.item(pool) == size - 1 and limit >= 0:
        z = moved.chains.columns[0][moved.chains.places.item(pool)]
        given = model.params_of(pool), z, row
        (gains,) = model.programs.log_likelihood.unguarded((len(z),), *given, varying=_ONLY_Z)
        if (power := weight * model.gamma(pool)) != 1:
            gains = power * gains.astype(float)
        old = table.columns[0][table.places.item(pool)]
        table, slot = table.with_blank(pool)
        weights, sums, shares = table.columns
        share = shares[slot] = reweigh_one(old, gains, weights[slot], sums[slot])
        if share >= regime.refuse_below:
            rows = stack.rows.copy()
            rows[pool] = size
            stack = Stack(moved, table, rows, stack.draws_left, stack.discounts)
            return stack, share < regime.move_below or size > limit
    return stack, _cannot_wait(regime, stack, history, before, pool)


def _cannot_wait(
    regime: Regime, stack: Stack, history: History, before: History, pool: int
) -> bool:
    """Whether a pool's waiting rows are too many, or could tell much: by counts, or of one arm."""
    rows, size = stack.rows.item(pool), history.sizes.item(pool)
    if (faults := stack.moved.faults) is not None and problems.has(faults.item(pool), "improper"):
        return size > _GROWTH_IF_IMPROPER * rows
    if size - rows > regime.most_waiting(rows) or size > stack.moved.row_limits.item(pool):
        return True
    if history.mass(pool) - before.mass(pool) > 1.1 * (size - before.sizes.item(pool)):
        return True
    if not history.joint or size - rows < _FEW_OF_AN_ARM:
        return False
    arms = history.buffers.arms[history.places(pool, rows, size)]
    new = np.bincount(arms[arms >= 0], minlength=len(history.pulls))
    return bool(((new >= _FEW_OF_AN_ARM) & (2 * new > history.observed)).any())
