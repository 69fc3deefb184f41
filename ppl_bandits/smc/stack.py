"""All the pools of an agent, or of a simulation's runs, as rows of the same arrays.

A stack is a snapshot. A change makes a new one, which shares all that it has left alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.langevin import problems
from ppl_bandits.smc.control_variate import Reference
from ppl_bandits.smc.effects import Effects
from ppl_bandits.smc.move import MoveStats
from ppl_bandits.smc.pool import ROWS_BETWEEN_STEPS, Pool, Stepping
from ppl_bandits.smc.slots import Entries, Table
from ppl_bandits.smc.weights import chains_at, effective_share

_NO_LIMIT = np.iinfo(np.int64).max


class Notes(NamedTuple):
    """The fields of a `Pool` that are not kept as rows of arrays."""

    stats: MoveStats
    reference: Reference | None
    modes_weighed: int
    next_search: int
    stepping: Stepping | None
    effects: Effects | None


class Moved(NamedTuple):
    """What only a move changes.

    Attributes
    ----------
    chains
        Its columns are each pool's positions (chain, parameter), and its `Notes`.
    moves
        How often each pool has been moved, which gives each move its own random numbers.
    row_limits
        The rows past which a pool is moved for the sake of its control variate or of a search, or
        -1 if it cannot be weighed at all.
    faults
        Each pool's bits of `problems`, or None if no pool has any.
    """

    chains: Table
    moves: np.ndarray
    row_limits: np.ndarray
    faults: np.ndarray | None


class Discounts(NamedTuple):
    """What pools have forgotten since their moves.

    `kept` is the share of its observations that each still has. The one column of `offsets` is each
    chain's log likelihood of all rows less its log weight, or NaN until that is needed.
    """

    kept: np.ndarray
    offsets: Table

    @classmethod
    def none(cls, pools: int, chains: int) -> "Discounts":
        return cls(np.ones(pools), Table.of((np.full((1, chains), np.nan),), np.zeros(pools, int)))


class Stack(NamedTuple):
    """Each pool has learnt its posterior's first `rows` rows, and may serve `draws_left` draws.

    The columns of `weights` are each pool's weights, which sum to 1, their running sums, and their
    effective share. `discounts` is None until something is forgotten.
    """

    moved: Moved
    weights: Table
    rows: np.ndarray
    draws_left: np.ndarray
    discounts: Discounts | None = None

    @classmethod
    def of(cls, pools: Sequence[Pool], which: np.ndarray) -> "Stack":
        """The pools that `which` lists, none of which has been moved or has draws left."""
        chains, weights, rows, limits, faults = _columns(pools)
        moved = Moved(Table.of(chains, which), 0 * which, limits[which], _if_any(faults[which]))
        return cls(moved, Table.of(weights, which), rows[which], np.zeros(len(which)))

    def positions(self, pools: Any) -> np.ndarray:
        """With the axes (pool, chain, parameter), or the last two for one pool."""
        chains = self.moved.chains
        return chains.columns[0][chains.places[pools]]

    def weights_of(self, pools: Any) -> np.ndarray:
        return self.weights.columns[0][self.weights.places[pools]]

    def shares(self) -> np.ndarray:
        """Every pool's effective size, as a share of its chains."""
        return self.weights.columns[2][self.weights.places]

    def pool(self, pool: int) -> Pool:
        chains = self.moved.chains
        notes = chains.columns[1][chains.places[pool]]
        return Pool(self.positions(pool).T, self.weights_of(pool), self.rows.item(pool), *notes)

    def draws(
        self, pools: Any, uniforms: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """The chains on which uniform numbers fall. Their last axis runs over these pools.

        With `rng`, any effects that a pool has are drawn afresh.
        """
        chains, weights = self.moved.chains, self.weights
        chosen = chains_at(weights.columns[1], weights.places[pools], uniforms)
        z = chains.columns[0][chains.places[pools], chosen]
        if rng is not None:
            for column, notes in enumerate(chains.columns[1][chains.places[pools]]):
                if notes.effects is not None:
                    notes.effects.redraw(rng, z[:, column], chosen[:, column])
        return z

    def served(self, pools: Any, draws: float) -> "Stack":
        """With so many fewer draws left in some pools, or in all if that is a slice."""
        if type(pools) is slice:
            left = self.draws_left - draws
        else:
            left = _replaced(self.draws_left, pools, self.draws_left[pools] - draws)
        return Stack(self.moved, self.weights, self.rows, left, self.discounts)

    def left_due(self, pools: np.ndarray) -> "Stack":
        """With no draws left in some pools, so that they are moved when that is next allowed."""
        return self._replace(draws_left=_replaced(self.draws_left, pools, 0))

    def with_effects(self, place: int, pool: Pool) -> "Stack":
        """With the effects of a `pool` that is otherwise the one in this place."""
        chains = self.moved.chains.put([place], _columns([pool])[0])
        return self._replace(moved=self.moved._replace(chains=chains))

    def with_moved(
        self, pools: np.ndarray, moved: Sequence[Pool], which: np.ndarray, draws: np.ndarray
    ) -> "Stack":
        """With the `moved` pools that `which` lists in these places, and their `draws` left."""
        chains, weights, rows, limits, faults = _columns(moved)
        old, discounts = self.moved, self.discounts
        if old.faults is not None or faults.any():
            known = np.zeros(len(self.rows), np.int32) if old.faults is None else old.faults
            faults = _replaced(known, pools, faults[which])
        if discounts is not None:
            unknown = (np.full((1, weights[0].shape[1]), np.nan),)
            discounts = Discounts(
                _replaced(discounts.kept, pools, 1), discounts.offsets.put(pools, unknown, 0)
            )
        return Stack(
            Moved(
                old.chains.put(pools, chains, which),
                _replaced(old.moves, pools, old.moves[pools] + 1),
                _replaced(old.row_limits, pools, limits[which]),
                _if_any(faults),
            ),
            self.weights.put(pools, weights, which),
            _replaced(self.rows, pools, rows[which]),
            _replaced(self.draws_left, pools, draws[which]),
            discounts,
        )

    def with_weights(self, pools: np.ndarray, weights: np.ndarray, rows: Any) -> "Stack":
        if not len(pools):
            return self
        table = self.weights.put(pools, _weight_entries(weights))
        return self._replace(weights=table, rows=_replaced(self.rows, pools, rows))

    def picked(self, pools: np.ndarray) -> "Stack":
        """A stack of these pools, which may repeat."""
        chains, moves, limits, faults = self.moved
        faults = None if faults is None else _if_any(faults[pools])
        discounts = self.discounts and Discounts(
            self.discounts.kept[pools], self.discounts.offsets.picked(pools)
        )
        moved = Moved(chains.picked(pools), moves[pools], limits[pools], faults)
        own = self.weights.picked(pools), self.rows[pools], self.draws_left[pools]
        return Stack(moved, *own, discounts)

    def without_references(self) -> "Stack":
        """For rows that have been renumbered. The next moves pick new points, and search."""
        (z, notes), places = self.moved.chains.distinct()
        notes = _objects([own._replace(reference=None, next_search=0) for own in notes])
        is_stepping = np.array([own.stepping is not None for own in notes])[places]
        limits = np.where(is_stepping, 0, np.where(self.moved.row_limits < 0, -1, _NO_LIMIT))
        chains = Table.of((z, notes), places)
        return self._replace(moved=self.moved._replace(chains=chains, row_limits=limits))


def _columns(pools: Sequence[Pool]) -> tuple[Any, Any, np.ndarray, np.ndarray, np.ndarray]:
    """The entries of both tables, and the pools' rows, row limits and faults."""
    notes = _objects([Notes._make(getattr(x, name) for name in Notes._fields) for x in pools])
    return (
        (np.array([x.z.T for x in pools]), notes),
        _weight_entries(np.array([x.weights for x in pools])),
        np.array([x.rows for x in pools], np.int64),
        np.array([_row_limit(x) for x in pools], np.int64),
        np.array([x.stats.problems for x in pools], np.int32),
    )


def _weight_entries(weights: np.ndarray) -> Entries:
    return weights, weights.cumsum(axis=1), effective_share(weights)


def _row_limit(pool: Pool) -> int:
    if pool.stats.problems & problems.CHAINS_ASTRAY:
        return -1
    if pool.stepping is not None:
        return min(pool.stepping.rows, pool.rows) + ROWS_BETWEEN_STEPS - 1
    # Work on the reference points grows with the rows, so an update does it and not a decision.
    if pool.reference is not None and pool.rows <= pool.reference.lasts_until:
        return min(pool.reference.lasts_until, pool.next_search - 1)
    return pool.next_search - 1


def _objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _if_any(faults: np.ndarray) -> np.ndarray | None:
    return faults if faults.any() else None


def _replaced(column: np.ndarray, places: Any, entries: Any) -> np.ndarray:
    column = column.copy()
    column[places] = entries
    return column
