"""Rows as compiled code reads them: the store, and one posterior's view of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.random import threefry_2x32

from ppl_bandits._utils._numerics import RunningSum, Tree, bytes_of

MAX_ROWS = 2**30

# Each posterior lists its rows in pages of 16, 32, 64, ... entries of one shared index, so the
# index has at most two entries a row however unevenly the arms are pulled.
FIRST_PAGE = 16
PAGES = 27

_SMALLEST_STORE = 2**16
_SMALL_STORE = 2**23


def bytes_per_row(row: Tree) -> int:
    """Its data, its weight, count and arm, and two entries of the index."""
    return bytes_of(row) + 24


def capacity_for(size: int, row: Tree) -> int:
    """Room for `size` rows. A plug-in compiles for each capacity, so a small store grows fast."""
    row_bytes = bytes_per_row(row)
    capacity = 64
    while capacity < size or capacity * row_bytes < _SMALLEST_STORE:
        capacity *= 8 if 8 * capacity * row_bytes <= _SMALL_STORE else 2
    return capacity


def _page_of(position: jax.Array) -> tuple[jax.Array, jax.Array]:
    page = 31 - jax.lax.clz((position // FIRST_PAGE + 1).astype(jnp.int32))
    return page, position - FIRST_PAGE * ((1 << page) - 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """The observations behind one posterior, oldest first.

    Attributes
    ----------
    size
        The number of stored rows.
    total
        The number of observations, which is larger where a row stands for several. Where rows have
        weights, it is their sum, rounded up.
    """

    _data: Tree
    _counts: jax.Array
    _paging: tuple[jax.Array, jax.Array] | None
    _start: jax.Array
    size: jax.Array
    total: jax.Array

    def take(self, positions: jax.Array) -> tuple[Tree, jax.Array]:
        """Read some rows.

        Parameters
        ----------
        positions
            Their places, oldest first. Past the end is the first row, with a count of 0.

        Returns
        -------
        tuple
            The rows' data and their counts. A count is the power of the row's likelihood, and is an
            integer unless the agent has weights or forgets.
        """
        present = positions < self.size
        slots = (self._start + jnp.where(present, positions, 0)).astype(jnp.int32)
        if self._paging is not None:
            index, pages = self._paging
            page, offset = _page_of(slots)
            slots = _gather(index, _gather(pages, page) + offset)
        data = jax.tree.map(lambda column: _gather(column, slots), self._data)
        return data, jnp.where(present, _gather(self._counts, slots), 0)

    def sum(self, term: Callable[[Tree, jax.Array], Tree], chunk: int = 256) -> Tree:
        """Add up a function of the rows.

        Parameters
        ----------
        term
            It takes `(data, counts)` as `take` gives them. The loop's length is not static, so take
            gradients inside it, and not around this call.
        chunk
            The rows that it gets at a time.

        Returns
        -------
        Tree
            The sum of its results.
        """
        traced = jax.jit(lambda i: term(*self.take(i * chunk + jnp.arange(chunk, dtype=i.dtype))))
        zero = jnp.int32(0)
        return jax.lax.fori_loop(
            zero,
            (self.size + chunk - 1) // chunk,
            lambda i, so_far: so_far.add(traced(i)),
            RunningSum.like(traced.eval_shape(zero)),
        ).value


def _gather(column: jax.Array, slots: jax.Array) -> jax.Array:
    return column.at[slots].get(mode="clip", wrap_negative_indices=False)


def rows_of(data: Tree) -> Rows:
    """A view of arrays that hold one observation a row."""
    data = jax.tree.map(jnp.asarray, data)
    size = jnp.int32(len(jax.tree.leaves(data)[0]))
    return Rows(data, jnp.ones(1, jnp.int32), None, jnp.int32(0), size, size)


def stretch(data: Tree, counts: jax.Array, start: int, size: int, total: int) -> Rows:
    """A view of `size` neighbouring rows of some arrays, which hold `total` observations."""
    return Rows(data, counts, None, *map(jnp.int32, (start, size, total)))


def minibatch(key: jax.Array, rows: Rows, size: int) -> tuple[Tree, jax.Array]:
    """`size` rows drawn uniformly, or all if that is no more, weighted to stand for the whole."""
    # A quarter of randint's calls to the generator, at a bias of at most rows / 2^32.
    bits = threefry_2x32(jax.random.key_data(key)[-2:], jnp.arange(size, dtype=jnp.uint32))
    drawn = jax.lax.mulhi(bits, rows.size.astype(jnp.uint32)).astype(jnp.int32)
    data, counts = rows.take(jnp.where(rows.size > size, drawn, jnp.arange(size)))
    return data, counts * jnp.maximum(rows.size / size, 1.0)


def between(rows: Rows, start: jax.Array, stop: jax.Array) -> Rows:
    """Part of `rows`. Its `total` is still that of the whole."""
    return replace(rows, _start=rows._start + start, size=stop - start)


class Store(NamedTuple):
    """Every row in order of arrival, and in `slots` the pages that list each posterior's rows."""

    data: Tree
    counts: jax.Array
    slots: jax.Array
    pages: jax.Array
    sizes: jax.Array
    totals: jax.Array
    rows_used: jax.Array
    slots_used: jax.Array

    @classmethod
    def empty(cls, row: Tree, posteriors: int, capacity: int) -> "Store":
        return cls(
            data=jax.tree.map(lambda x: jnp.ones((capacity, *x.shape), x.dtype), row),
            counts=jnp.zeros(capacity, jnp.int32),
            slots=jnp.zeros(2 * capacity + FIRST_PAGE * posteriors, jnp.int32),
            pages=jnp.zeros((posteriors, PAGES), jnp.int32),
            sizes=jnp.zeros(posteriors, jnp.int32),
            totals=jnp.zeros(posteriors, jnp.int32),
            rows_used=jnp.int32(0),
            slots_used=jnp.int32(0),
        )

    @property
    def capacity(self) -> int:
        return len(self.counts)

    def resized(self, capacity: int) -> "Store":
        """The same rows with room for `capacity`, which must be enough to hold them."""

        def resize(column: jax.Array, extra: int) -> jax.Array:
            padding = [(0, extra, 0)] + [(0, 0, 0)] * (column.ndim - 1)
            return jax.lax.pad(column, jnp.zeros((), column.dtype), padding)

        extra = capacity - self.capacity
        return self._replace(
            data=jax.tree.map(lambda column: resize(column, extra), self.data),
            counts=resize(self.counts, extra),
            slots=resize(self.slots, 2 * extra),
        )

    def append(self, posterior: jax.Array, row: Tree, count: jax.Array) -> "Store":
        page, offset = _page_of(self.sizes[posterior])
        opens_page = offset == 0
        page_start = jnp.where(opens_page, self.slots_used, self.pages[posterior, page])
        slot = self.rows_used
        return Store(
            data=jax.tree.map(lambda column, x: column.at[slot].set(x), self.data, row),
            counts=self.counts.at[slot].set(count),
            slots=self.slots.at[page_start + offset].set(slot),
            pages=self.pages.at[posterior, page].set(page_start),
            sizes=self.sizes.at[posterior].add(1),
            totals=self.totals.at[posterior].add(count),
            rows_used=slot + 1,
            slots_used=self.slots_used + jnp.where(opens_page, FIRST_PAGE << page, 0),
        )

    def view(self, posterior: jax.Array) -> Rows:
        paging = (self.slots, self.pages[posterior])
        size, total = self.sizes[posterior], self.totals[posterior]
        return Rows(self.data, self.counts, paging, jnp.int32(0), size, total)

    def newest(self, posterior: jax.Array, size: jax.Array, total: jax.Array) -> Rows:
        """A posterior's last `size` rows, which hold `total` observations."""
        rows = self.view(posterior)
        return replace(rows, _start=rows.size - size, size=size, total=total)
