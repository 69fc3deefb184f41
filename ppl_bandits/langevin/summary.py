"""A summary of the rows whose size, and cost to update, do not depend on their number.

It holds a batch and a control variate. The control variate is the second-order expansion of all
rows' energy around an anchor near the posterior, so the batch has to estimate only the remainder,
which fades as rows accumulate. The next anchor's sums are built a few rows per update.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._numerics import RunningSum, Tree, all_finite, select, spacing, when, zeros_like
from ppl_bandits.langevin import algebra, calibration, potential
from ppl_bandits.langevin.batch import Batch, absorb
from ppl_bandits.langevin.potential import Energy, Frame
from ppl_bandits.model.rows import Rows, between, minibatch
from ppl_bandits.model.target import Target

_HESSIAN_ULPS = 1000
_WAITING = 16


class Expansion(NamedTuple):
    """An energy near an anchor. `probe_gradients` are exact, and audit the approximation."""

    value: jax.Array
    gradient: jax.Array
    hessian: jax.Array
    probe_gradients: jax.Array

    @classmethod
    def of(cls, energy: Energy, frame: Frame) -> "Expansion":
        quadratic = potential.quadratic_expansion(energy, frame)
        return cls(*quadratic, potential.probe_gradients(energy, frame))

    def less(self, other: "Expansion") -> "Expansion":
        difference = jax.tree.map(jnp.subtract, self, other)
        # Curvature that is only rounding could outweigh the prior, and send the chain away.
        rounding = _HESSIAN_ULPS * spacing(self.hessian).max()
        is_noise = jnp.abs(difference.hessian).max() < rounding
        return difference._replace(hessian=jnp.where(is_noise, 0, difference.hessian))

    def misfit(self) -> jax.Array:
        """How far the exact gradients at the probes are from the quadratic's."""
        expected = self.gradient + potential.probe_points(len(self.gradient)) @ self.hessian
        return potential.worst_coordinate(self.probe_gradients - expected)

    def at(self, v: jax.Array) -> jax.Array:
        return self.value + v @ (self.gradient + self.hessian @ v / 2)


class Anchor(NamedTuple):
    """The expansion of the first `rows_summed` rows, in a frame chosen at `set_at` observations."""

    frame: Frame
    sums: RunningSum
    rows_summed: jax.Array
    set_at: jax.Array

    @classmethod
    def at(cls, frame: Frame, total: jax.Array) -> "Anchor":
        shapes = jax.eval_shape(lambda frame: Expansion.of(jnp.sum, frame), frame)
        return cls(frame, RunningSum.like(shapes), jnp.int32(0), total)


class Summary(NamedTuple):
    """`correction` is the anchor's expansion of all rows, less that of the batch at `weights`.

    `error` is that of the whitened gradient of `energy_of`, measured against all rows.

    A large batch is costly to update, so new rows may wait. `columns` then holds the batch and
    those rows, with their weights, along the last axis, where gradients are over twice as fast.
    """

    batch: Batch
    weights: jax.Array
    anchor: Anchor
    next_anchor: Anchor
    correction: Expansion
    error: jax.Array
    uncalibrated_error: jax.Array
    whitener: jax.Array
    columns: tuple[Tree, jax.Array] | None

    @classmethod
    def empty(cls, batch: Batch, frame: Frame, total: jax.Array) -> "Summary":
        anchor = Anchor.at(frame, total)
        weights = batch.weights.astype(frame.centre.dtype)
        nothing = anchor.sums.value
        zero, columns = nothing.value, _columns(batch, weights)
        return cls(batch, weights, anchor, anchor, nothing, zero, zero, nothing.hessian, columns)

    def from_anchor(self, z: jax.Array) -> jax.Array:
        return self.whitener @ (z - self.anchor.frame.centre)


def catch_up(
    key: jax.Array, summary: Summary, target: Target, frame: Frame, rows: Rows, tolerance: jax.Array
) -> Summary:
    """Take in the rows not yet summarised. `frame` is the best current guess at the posterior.

    The batch is reweighted if its gradient error is above `tolerance`.
    """
    size = len(summary.batch.weights)
    new = between(rows, summary.anchor.rows_summed, rows.size)
    # After a bulk load, an incomplete batch is sure to be thrown away and built again.
    doomed = _is_outgrown(summary.anchor, rows) & _is_outgrown(summary.next_anchor, rows)
    batch = absorb(key, summary.batch, target, frame, new, only_if_complete=doomed)

    def extend(work: tuple[Anchor, jax.Array]) -> Anchor:
        anchor, stop = work
        part = potential.likelihood_of(target, between(rows, anchor.rows_summed, stop), size)
        sums = anchor.sums.add(part(lambda energy: Expansion.of(energy, anchor.frame)))
        return anchor._replace(sums=sums, rows_summed=stop)

    instalment = jnp.minimum(summary.next_anchor.rows_summed + size, rows.size)
    # Mapped, so that the model's Hessian is compiled once for both anchors.
    work = (summary.anchor, rows.size), (summary.next_anchor, instalment)
    both = jax.lax.map(extend, jax.tree.map(lambda *pair: jnp.stack(pair), *work))
    anchor, next_anchor = (jax.tree.map(itemgetter(i), both) for i in range(2))
    anchor = select(instalment == rows.size, next_anchor, anchor)

    best = _weigh(batch, target, anchor, tolerance)
    whitener = algebra.inverse(anchor.frame.scale)
    return Summary(
        batch=batch,
        weights=best.weights,
        anchor=anchor,
        next_anchor=next_anchor,
        correction=best.correction,
        error=best.error,
        uncalibrated_error=best.uncalibrated_error,
        whitener=whitener,
        columns=_columns(batch, best.weights),
    )


class _Weighing(NamedTuple):
    """The best of the trials so far."""

    trials: jax.Array
    error: jax.Array
    weights: jax.Array
    correction: Expansion
    uncalibrated_error: jax.Array


def _weigh(batch: Batch, target: Target, anchor: Anchor, tolerance: jax.Array) -> _Weighing:
    """The batch's weights, calibrated if that is needed and better."""
    exact, counts = anchor.sums.value, batch.weights.astype(anchor.frame.centre.dtype)
    trials = 2 if calibration.is_possible(len(counts), target.dim) else 1

    def calibrate(counts: jax.Array) -> jax.Array:
        sums = exact.gradient, exact.probe_gradients
        return calibration.calibrated(target, anchor.frame, batch.data, counts, *sums)

    # A loop, so that the model's Hessian is compiled once for both trials.
    def try_weights(best: _Weighing) -> _Weighing:
        first = best.trials == 0
        weights = when(~first, calibrate, counts) if trials > 1 else counts
        in_batch = Expansion.of(potential.data_energy(target, batch.data, weights), anchor.frame)
        correction = select(batch.complete, zeros_like(exact), exact.less(in_batch))
        error = correction.misfit()
        tried = best._replace(error=error, weights=weights, correction=correction)
        return select(first | (error < best.error), tried, best)._replace(
            trials=best.trials + 1,
            uncalibrated_error=jnp.where(first, error, best.uncalibrated_error),
        )

    unknown = jnp.full((), jnp.inf, counts.dtype)
    start = _Weighing(jnp.int32(0), unknown, counts, exact, unknown)
    return jax.lax.while_loop(
        lambda best: (best.trials < trials) & (best.error > tolerance), try_weights, start
    )


def plan_next_anchor(summary: Summary, frame: Frame, rows: Rows) -> Summary:
    """Begin a new anchor at `frame`, if the last one is finished."""
    finished = summary.next_anchor.rows_summed == rows.size
    following = select(finished, Anchor.at(frame, rows.total), summary.next_anchor)
    return summary._replace(next_anchor=following)


def _columns(batch: Batch, weights: jax.Array) -> tuple[Tree, jax.Array] | None:
    if len(weights) < 8 * _WAITING:
        return None
    # Empty places repeat a real row, since a made-up one could have a NaN gradient.
    places = np.append(np.arange(len(weights)), np.zeros(_WAITING, int))
    data = jax.tree.map(lambda x: jnp.moveaxis(x[places], 0, -1), batch.data)
    return data, jnp.pad(weights, (0, _WAITING))


def with_waiting(summary: Summary, rows: Rows) -> tuple[Summary, jax.Array]:
    """With the rows that are not yet summarised in its `columns`, and whether all of them fit."""

    def put(column: jax.Array, waiting: jax.Array) -> jax.Array:
        return column.at[..., -_WAITING:].set(jnp.moveaxis(waiting, 0, -1).astype(column.dtype))

    summed = summary.anchor.rows_summed
    waiting = rows.take(summed + jnp.arange(_WAITING, dtype=jnp.int32))
    # An empty batch holds made-up rows, which must not stand beside real ones.
    fit = (rows.size - summed <= _WAITING) & (summed > 0)
    return summary._replace(columns=jax.tree.map(put, summary.columns, waiting)), fit


def energy_of(summary: Summary, target: Target) -> Energy:
    """The posterior's energy, exact where the batch is complete and approximate otherwise."""
    prior = potential.prior_energy(target)
    if summary.columns is None:
        in_batch = potential.data_energy(target, summary.batch.data, summary.weights)
    else:
        in_batch = potential.data_energy(target, *summary.columns, axis=-1)
    return lambda z: prior(z) + in_batch(z) + summary.correction.at(summary.from_anchor(z))


def fresh_estimate(key: jax.Array, summary: Summary, target: Target, rows: Rows) -> Energy:
    """An unbiased estimate of the posterior's energy, from a new uniform minibatch if need be."""
    batch = summary.batch
    sample = minibatch(key, rows, len(batch.weights))
    drawn = potential.data_energy(target, *select(batch.complete, batch[:2], sample))
    centre = summary.anchor.frame.centre

    def energy(z: jax.Array) -> jax.Array:
        exact = potential.prior_energy(target)(z) + drawn(z)
        # An anchor that a complete batch never needed may hold NaN, which must reach no gradient.
        z = jnp.where(batch.complete, jax.lax.stop_gradient(z), z)

        def slope(point: jax.Array) -> Tree:
            return jax.jvp(drawn, (point,), (z - centre,))

        (value, first), (_, second) = jax.jvp(slope, (centre,), (z - centre,))
        correction = summary.anchor.sums.value.at(summary.from_anchor(z))
        correction -= value + first + second / 2
        return exact + jnp.where(batch.complete, 0, correction)

    return energy


def is_inexact(summary: Summary, frame: Frame, limit: jax.Array) -> jax.Array:
    """Whether the error is over `limit`. Calibration earns nothing if the probes miss `frame`.

    Far out on either side of a kink, any weights with the right total have the right gradient.
    """

    def or_missed(inexact: jax.Array) -> jax.Array:
        widths = jnp.linalg.norm(algebra.product(summary.whitener, frame.scale), axis=1)
        return inexact | (widths.min() < 0.2)

    return when(summary.uncalibrated_error > limit, or_missed, summary.error > limit)


def is_outdated(summary: Summary, frame: Frame, rows: Rows) -> jax.Array:
    """Whether the posterior, now at `frame`, has outrun the anchor."""
    drift = jnp.sqrt(jnp.mean(summary.from_anchor(frame.centre) ** 2)) / potential.PROBE_RMS
    # The error is the remainder's gradient, which grows as the square of the distance.
    moved = (drift > 20) | ((drift > 2) & (summary.error * drift**2 > 0.2))
    return moved | _is_outgrown(summary.anchor, rows) | ~all_finite(summary.correction)


def _is_outgrown(anchor: Anchor, rows: Rows) -> jax.Array:
    return rows.total // 2 > anchor.set_at
