"""The energy (the negative log density) and its gradient at every chain, in compiled code.

An *evaluation* has a row for each chain: its energy, the size of the numbers that went into that,
which bounds its rounding, and then its gradient. Evaluations of parts of the energy add up.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ppl_bandits._utils._arrays import Array, Random, namespace
from ppl_bandits._utils._numerics import RunningSum, Tree
from ppl_bandits.data.rows import Rows
from ppl_bandits.model import sites
from ppl_bandits.model.target import Density, Target, log_density

ENERGY, MAGNITUDE, GRADIENT = 0, 1, slice(2, None)
# Multiples of the golden ratio, modulo 1, spread evenly and fall into step with no short cycle.
GOLDEN = 2654435769

type Evaluate = Callable[[Array], Array]


class Chains(NamedTuple):
    """Positions, and the evaluation of the energy there."""

    z: Array
    at: Array

    def where(self, chosen: Array, others: "Chains") -> "Chains":
        xp, chosen = namespace(chosen), chosen[:, None]
        return Chains(xp.where(chosen, self.z, others.z), xp.where(chosen, self.at, others.at))


class Source(Protocol):
    """One posterior's model and rows, which lie on the host or inside a compiled loop."""

    target: Target
    size: Any

    def start(self, random: Random, chains: int) -> Array:
        """Independent draws from the starting law: the prior, as far as that can be drawn from."""

    def cost(self, start: Any, stop: Any) -> Any:
        """The number of rows that an exact sum over these has to read."""

    def select(self, start: Any, stop: Any, batch: Any) -> Any:
        """`batch` rows that stand for those from `start` to `stop`, or all if that is no more."""

    def matched(self, start: Any, stop: Any, size: int, probes: Array, exact: Array) -> Any:
        """About `size` rows, weighted to give the `exact` evaluation at `probes`; or None."""

    def energy(
        self, parts: Sequence[tuple[Any, Any]], prior: Any = None, base: Any = 0
    ) -> Evaluate:
        """That of some selections, the prior and the starting law, each times its power."""


def _evaluation(energies: Callable[[jax.Array], jax.Array], z: jax.Array, data_size: Any) -> Array:
    energy, pullback = jax.vjp(energies, z)
    (gradient,) = pullback(jnp.ones_like(energy))
    return jnp.column_stack([energy, jnp.abs(energy) + data_size, gradient])


def of_rows(target: Target, z: jax.Array, data: Tree, weights: jax.Array) -> jax.Array:
    """Rows with a weight of 0 must still be real ones, since their gradient could be NaN."""

    def energies(z: jax.Array) -> jax.Array:
        if not target.density.has_codes:
            terms = jax.vmap(target.log_likelihood, (0, None))(z, data)
            return -jnp.where(weights != 0, terms, 0) @ weights
        # With the chains last, looking up an effect by its code reads neighbouring numbers.
        of_row = partial(
            log_density, target.density, target.density.likelihood_sites, target.params
        )
        terms = jax.vmap(jax.vmap(of_row, (1, None)), (None, 0))(z.T, data)
        return -weights @ jnp.where(weights[:, None] != 0, terms, 0)

    # A small density can be the difference of terms as large as the data, as a Poisson's is.
    columns = [abs(x).reshape(len(x), -1) for x in jax.tree.leaves(data) if x.dtype.kind == "f"]
    sizes = sum((jnp.where(x > 0, x, 0).sum(1) for x in columns), 0 * weights)
    return _evaluation(energies, z, jnp.abs(weights) @ sizes)


def chunk_length(density: Density, shortest: int) -> int:
    """Short chunks of rows stay in the cache, but each costs a gradient of all parameters."""
    if density.is_sparse:
        return max(1 << (density.dim // 2).bit_length(), shortest)
    if density.has_codes and density.dim > 16:
        return max(128, shortest)
    return max(16 if density.dim <= 32 else 64 if density.dim <= 128 else 128, shortest)


def of_prior(target: Target, z: jax.Array, prior: Any, base: Any) -> jax.Array:
    density = target.density

    def energy(z: jax.Array) -> jax.Array:
        if density.prior_can_be_drawn:
            return -(prior + base) * target.log_prior(z)
        latents = density.unflatten(z)
        start = log_density(density, density.drawn_terms, target.params, z, density.placeholder())
        start += sum(sites.stand_in_log_density(latents[x]) for x in sorted(density.flat_sites))
        return -prior * target.log_prior(z) - base * start

    return _evaluation(jax.vmap(energy), z, 0)


def starting_draws(target: Target, key: jax.Array, chains: int, kept: Any = None) -> jax.Array:
    """Where `kept` has numbers for the chains, only its NaN entries are drawn, given those."""
    density = target.density

    def one(key: jax.Array, kept: Any) -> jax.Array:
        run, kept = (
            density.without_data(target.params),
            {} if kept is None else density.unflatten(kept),
        )
        return density.flatten(sites.starting_latents(run, key, density.flat_sites, kept))

    return jax.vmap(one)(jax.random.split(key, chains), kept)


class Span(NamedTuple):
    """`batch` of the `size` rows from `start` on."""

    start: Any
    size: Any
    batch: Any


class TracedSource:
    """Reads the rows of a store, `chunk` at a time."""

    def __init__(self, target: Target, rows: Rows, chunk: int = 32) -> None:
        self.target, self.size, self._rows = target, rows.size, rows
        self._chunk = chunk_length(target.density, chunk)

    def start(self, random: Random, chains: int) -> Array:
        return starting_draws(self.target, random, chains)  # type: ignore[arg-type]

    def cost(self, start: Any, stop: Any) -> Any:
        return stop - start

    def select(self, start: Any, stop: Any, batch: Any) -> Span:
        return Span(*map(jnp.int32, (start, stop - start, jnp.minimum(batch, stop - start))))

    def matched(self, start: Any, stop: Any, size: int, probes: Array, exact: Array) -> None:
        return None

    def energy(
        self, parts: Sequence[tuple[Any, Any]], prior: Any = None, base: Any = 0
    ) -> Evaluate:
        spans = Span(*map(jnp.stack, zip(*(span for span, _ in parts), strict=True)))
        powers, chunk = jnp.array([power for _, power in parts], float), self._chunk
        lengths = (spans.batch + chunk - 1) // chunk
        ends = jnp.cumsum(lengths)

        def evaluate(z: jax.Array) -> jax.Array:
            def add(i: jax.Array, total: RunningSum) -> RunningSum:
                part = jnp.sum(i >= ends)
                start, size, batch = (column[part] for column in spans)
                numbers = (i - ends[part] + lengths[part]) * chunk + jnp.arange(chunk)
                real, numbers = numbers < batch, jnp.minimum(numbers, batch - 1).astype(jnp.uint32)
                spread = jax.lax.mulhi(numbers * jnp.uint32(GOLDEN), size.astype(jnp.uint32))
                chosen = jnp.where(batch < size, spread, numbers).astype(jnp.int32)
                data, counts = self._rows.take(start + chosen)
                weights = real * counts * (powers[part] * size / batch)
                return total.add(of_rows(self.target, z, data, weights))

            zero = RunningSum.like(jnp.zeros((len(z), 2 + z.shape[1])))
            total = jax.lax.fori_loop(jnp.zeros_like(ends[-1]), ends[-1], add, zero).value
            return total if prior is None else total + of_prior(self.target, z, prior, base)

        return evaluate
