"""Stochastic gradients: a batch of rows, a control variate, and an audit against all rows.

The *anchor* holds the exact energy and gradient at a fixed set of probes, which are the pool's
chains at some earlier time. The batch's error at those probes is fitted by a quadratic, which is
the control variate. What that leaves is the audit: if it is large, the batch grows.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp

from ppl_bandits._utils._arrays import (
    Array,
    branch,
    changed_if,
    greatest,
    namespace,
    negation,
    where,
    while_loop,
)
from ppl_bandits.data.rows import MAX_ROWS
from ppl_bandits.langevin.energy import ENERGY, GRADIENT, MAGNITUDE, Evaluate, Source
from ppl_bandits.langevin.preconditioner import covariance_root

# The probes are spread wider than the pool, so that they cover its tails and some drift, and find
# any edge of the support that only rows outside the batch would show.
_WIDENING = 1.2
# The error allowed in one whitened coordinate of the gradient, as a root mean square. The control
# variate then leaves the posterior's mean and sd off by about this over sqrt(chains).
_TOLERANCE = 0.2
_GROWTH = 4
# An audit costs about as much as this many rows do in a move.
_AUDIT_COST = 256
# Matched rows take a pass over all rows to find, so they are tried when one of these batches fails.
_MATCHED = range(256, 16_384)


class Anchor(NamedTuple):
    """`exact` is the evaluation at `probes` of the first `rows` rows. It was set at row `since`."""

    probes: Array
    exact: Array
    rows: Any
    since: Any
    batch: Any

    @classmethod
    def unset(cls, z: Array, batch: int) -> "Anchor":
        xp = namespace(z)
        # On the host these take no memory.
        probes = xp.broadcast_to(xp.zeros((), z.dtype), z.shape)
        return cls(probes, xp.broadcast_to(xp.zeros(()), (len(z), 2 + z.shape[1])), 0, 0, batch)


class Estimate(NamedTuple):
    """A selection of rows, and a quadratic about `centre` to add to its energy if `corrected`."""

    rows: Any
    batch: Any
    corrected: Any
    centre: Array
    level: Array
    slope: Array
    curvature: Array


def is_worthwhile(source: Source, anchor: Anchor, start: Any, stop: Any) -> Any:
    """Whether the rows outnumber the batch by enough."""
    return _saves(anchor.batch, source.cost(start, stop))


def _saves(batch: Any, cost: Any) -> Any:
    return cost > batch + greatest(batch, _AUDIT_COST)


def drift(anchor: Anchor, z: Array, weights: Array) -> Any:
    """How far the pool has left the probes, in their sd: by its mean, or by outgrowing them."""
    xp = namespace(z)

    def measured() -> Any:
        centre, _, inverse = _whitening(anchor.probes)
        u = (z - centre) @ inverse
        shift = weights @ u
        found = xp.maximum(abs(shift).max(), (weights @ (u - shift) ** 2).max() ** 0.5 - 0.5)
        return where(found == found, found, xp.inf)

    return branch(anchor.since > 0, measured, lambda: xp.inf)


def renewed(anchor: Anchor, z: Array, weights: Array, rows: Any, first_batch: int) -> Anchor:
    """With the pool's chains as probes, and a batch that may have become large enough."""
    probes = (weights @ z + _WIDENING * (z - z.mean(axis=0))).astype(z.dtype)
    batch = greatest(anchor.batch // _GROWTH, first_batch)
    return Anchor(probes, namespace(z).zeros(anchor.exact.shape), 0, rows, batch)


def summed(source: Source, anchor: Anchor, start: Any, stop: Any) -> Array:
    return source.energy([(source.select(start, stop, MAX_ROWS), 1.0)])(anchor.probes)


def _whitening(probes: Array) -> tuple[Array, Array, Array]:
    xp = namespace(probes)
    centre = probes.mean(axis=0, dtype=float)
    deviations = (probes - centre) / len(probes) ** 0.5
    sd = (xp.einsum("ij,ij->j", deviations, deviations) + 1e-30) ** 0.5
    root = covariance_root(deviations / sd, 0) * sd
    return centre, root, 1 / root if len(root) == 1 else xp.linalg.inv(root)


def exact(source: Source, start: Any, stop: Any, among_batches: bool = False) -> Estimate:
    """Compiled code that may choose a batch instead needs a quadratic of zeros."""
    rows, dim = source.select(start, stop, MAX_ROWS), source.target.dim
    if not among_batches or namespace(source.size) is not jnp:
        return Estimate(rows, MAX_ROWS, False, None, None, None, None)
    zero = jnp.zeros(dim)
    return Estimate(rows, MAX_ROWS, False, zero, zero[0], zero, jnp.zeros((dim, dim)))


def audited(source: Source, anchor: Anchor, start: Any, stop: Any, truth: Array) -> Estimate:
    """The cheapest estimate that agrees with `truth`, these rows' evaluation at the probes."""
    xp, (chains, dim), cost = namespace(truth), anchor.probes.shape, source.cost(start, stop)
    centre, root, inverse = _whitening(anchor.probes)
    u = (anchor.probes - centre) @ inverse
    # The fit's noise adds up over pairs of coordinates, and it flatters its own probes.
    allowed = _TOLERANCE**2 * min(1, 16 / dim) * (1 - (dim + 1) / chains)
    allowed /= greatest(source.target.gamma, 1) ** 2
    rounding = 16 * xp.finfo(anchor.probes.dtype).eps * truth[:, MAGNITUDE].mean()

    def audit(rows: Any, batch: Any) -> Estimate:
        error = truth - source.energy([(rows, 1.0)])(anchor.probes)
        whitened = error[:, GRADIENT] @ root.T
        slope = whitened.mean(axis=0)
        curvature = u.T @ whitened / chains
        curvature = (curvature + curvature.T) / 2
        bend = u @ curvature
        gradient_left = ((whitened - slope - bend) ** 2).mean(axis=0).max()
        # Energies show a jump in the likelihood, which gradients miss.
        energy_left = error[:, ENERGY] - u @ slope - (bend * u).sum(axis=1) / 2
        passed = (gradient_left < allowed) & (energy_left.std() < (dim * allowed) ** 0.5 + rounding)
        quadratic = energy_left.mean(), inverse @ slope, inverse @ curvature @ inverse.T
        return Estimate(rows, batch, passed, centre, *quadratic)

    def attempt(carry: tuple[Any, Estimate]) -> tuple[Any, Estimate]:
        batch = carry[0]
        found = audit(source.select(start, stop, batch), batch)
        if xp is not jnp and not found.corrected and int(batch) in _MATCHED:
            rows = source.matched(start, stop, batch // _GROWTH, anchor.probes, truth)
            found = found if rows is None else audit(rows, batch)
        return _GROWTH * batch, found

    def unfinished(carry: tuple[Any, Estimate]) -> Any:
        return negation(carry[1].corrected) & _saves(carry[0], cost)

    batch, found = while_loop(xp, unfinished, attempt, (anchor.batch, exact(source, 0, 0, True)))
    failed = negation(found.corrected)
    everything = partial(exact, source, start, stop, True)
    return changed_if(failed, lambda _: everything()._replace(batch=batch), found)


def energy_of(
    source: Source, parts: Sequence[tuple[Estimate, Any]], prior: Any, base: Any = 0
) -> Evaluate:
    """That of some estimates, the prior and the starting law, each times its power."""
    of_rows = source.energy([(part.rows, power) for part, power in parts], prior, base)

    def evaluate(z: Array) -> Array:
        xp, total = namespace(z), of_rows(z)
        for part, power in parts:
            if part.curvature is not None:
                offset = z - part.centre
                bend = offset @ part.curvature
                added = part.level + xp.vecdot(part.slope + bend / 2, offset)
                total = total + power * xp.column_stack([added, 0 * added, part.slope + bend])
        return total

    return evaluate
