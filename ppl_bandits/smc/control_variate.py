"""Stochastic gradients: a batch of rows, a control variate, and an audit against all rows.

The exact energy and gradient are kept at some *reference points*, which are the pool's chains at an
earlier time. The batch's error at those points is fitted by a quadratic, which is the control
variate. What that leaves is the audit: if it is large, the batch grows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array, namespace
from ppl_bandits.data import ageing
from ppl_bandits.data.history import Age, Selection
from ppl_bandits.langevin.compiled_model import Terms
from ppl_bandits.langevin.energy import ENERGY, GRADIENT, MAGNITUDE, Energy
from ppl_bandits.langevin.mass_matrix import covariance_root
from ppl_bandits.smc.source import NO_ROWS, Source

# The points are spread wider than the pool, so that they cover its tails and some drift, and find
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
# The points are renewed when the rows have grown this much, and may have so many rows left to sum.
MOST_GROWTH, _MOST_UNSUMMED = 1.5, 4096


class Reference(NamedTuple):
    """`exact` is the evaluation at `points` of the first `rows` rows, with the weights of `age`.

    The points were chosen when there were `since` rows. `batch` is the size that last passed.
    """

    points: np.ndarray
    exact: np.ndarray
    rows: int
    since: int
    batch: int
    age: Age

    @property
    def lasts_until(self) -> int:
        """The number of rows past which the next move would have much of them to read."""
        return int(min(MOST_GROWTH * self.since, self.rows + _MOST_UNSUMMED))


class Quadratic(NamedTuple):
    """A control variate. `centre` and `slope` are columns."""

    centre: Array
    level: Array
    slope: Array
    curvature: Array

    def __call__(self, z: Array) -> Array:
        """Its evaluation at one pool's positions."""
        offset = z - self.centre
        bend = self.curvature @ offset
        energy = self.level + ((self.slope + bend / 2) * offset).sum(axis=0, keepdims=True)
        return namespace(z).concatenate([energy, 0 * energy, self.slope + bend])


class Estimate(NamedTuple):
    """Some rows that stand for others, and any control variate to add to their energy."""

    rows: Selection = NO_ROWS
    control: Quadratic | None = None


def saves(batch: int, cost: int) -> bool:
    """Whether so many rows outnumber the batch by enough."""
    return cost > batch + max(batch, _AUDIT_COST)


def renewed(
    old: Reference | None, source: Source, z: np.ndarray, weights: np.ndarray, rows: int, batch: int
) -> Reference:
    """With the pool's chains as points, and a batch of at least `batch` that may now be enough."""
    points = (z @ weights)[:, None] + _WIDENING * (z - z.mean(axis=1, keepdims=True))
    batch = batch if old is None else max(old.batch // _GROWTH, batch)
    nothing = np.zeros((2 + len(z), z.shape[1]))
    return Reference(points.astype(source.model.dtype), nothing, 0, rows, batch, source.history.age)


def aged(reference: Reference, source: Source) -> Reference:
    """With a sum that has the rows' present weights."""
    history, old = source.history, reference.age
    if old == history.age:
        return reference
    exact = reference.exact * (history.age.scale / old.scale)
    if reference.rows:
        changed = ageing.changes_in(history, source.posterior, reference.rows, old)
        if len(changed.places):
            exact += source.evaluate(reference.points, changed)
    return reference._replace(exact=exact, age=history.age)


def extended(reference: Reference, source: Source, rows: int) -> Reference:
    """With a sum over the first `rows` rows."""
    if rows == reference.rows:
        return reference
    added = source.evaluate(reference.points, source.every_row(reference.rows, rows))
    return reference._replace(exact=reference.exact + added, rows=rows)


def _whitening(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their mean, a root of their covariance, and its inverse."""
    centre = points.mean(axis=1, dtype=float, keepdims=True)
    deviations = (points - centre) / points.shape[1] ** 0.5
    sd = np.sqrt(np.vecdot(deviations, deviations) + 1e-30)[:, None]
    root = sd * covariance_root((deviations / sd)[None])[0]
    return centre, root, 1 / root if len(root) == 1 else np.linalg.inv(root)


def drift(reference: Reference, z: np.ndarray, weights: np.ndarray) -> float:
    """How far a pool has left the points, in their sd: by its mean, or by outgrowing them."""
    centre, _, inverse = _whitening(reference.points)
    u = inverse @ (z - centre)
    shift = u @ weights
    widest = (np.square(u - shift[:, None]) @ weights).max() ** 0.5
    found = float(np.maximum(abs(shift).max(), widest - 0.5))
    return math.inf if math.isnan(found) else found


def audited(
    source: Source, reference: Reference, start: int, stop: int, truth: np.ndarray
) -> tuple[Estimate, int]:
    """The cheapest estimate of some rows that agrees with `truth`, and the batch that it took.

    `truth` is those rows' evaluation at the reference points.
    """
    audit, batch = _Audit(source, reference.points, truth), reference.batch
    while saves(batch, source.cost(start, stop)):
        if found := audit(source.batch(start, stop, batch)):
            return found, batch
        if batch in _MATCHED:
            rows = source.matched(start, stop, batch // _GROWTH, reference.points, truth)
            if rows is not None and (found := audit(rows)):
                return found, batch
        batch *= _GROWTH
    return Estimate(source.every_row(start, stop)), batch


class _Audit:
    """Fits a control variate to some rows' error, and gives their estimate if little is left."""

    def __init__(self, source: Source, points: np.ndarray, truth: np.ndarray) -> None:
        self._source, self._points, self._truth = source, points, truth
        self._centre, self._root, self._inverse = _whitening(points)
        self._u = self._inverse @ (points - self._centre)
        dim, chains = points.shape
        # The fit's noise adds up over pairs of coordinates, and it flatters its own points.
        variance = _TOLERANCE**2 * min(1, 16 / dim) * (1 - (dim + 1) / chains)
        self._gradient_allowed = variance / max(source.gamma, 1) ** 2
        rounding = 16 * np.finfo(points.dtype).eps * truth[MAGNITUDE].mean()
        self._energy_allowed = (dim * self._gradient_allowed) ** 0.5 + rounding

    def __call__(self, rows: Selection) -> Estimate | None:
        u, inverse = self._u, self._inverse
        error = self._truth - self._source.evaluate(self._points, rows)
        whitened = self._root.T @ error[GRADIENT]
        slope = whitened.mean(axis=1, keepdims=True)
        curvature = whitened @ u.T / u.shape[1]
        curvature = (curvature + curvature.T) / 2
        left = Quadratic(0, 0, slope, curvature)(u)
        if not np.square(whitened - left[GRADIENT]).mean(axis=1).max() < self._gradient_allowed:
            return None
        # Energies show a jump in the likelihood, which gradients miss.
        energy_left = error[ENERGY] - left[ENERGY]
        if not energy_left.std() < self._energy_allowed:
            return None
        shape = inverse.T @ slope, inverse.T @ curvature @ inverse
        return Estimate(rows, Quadratic(self._centre, energy_left.mean(), *shape))


class Tempered(NamedTuple):
    """One pool's energy: some estimates, the prior and the starting law, each with its power."""

    source: Source
    parts: Sequence[tuple[Estimate, float]]
    prior: float = 0.0
    base: float = 0.0


def energy_of(pools: Sequence[Tempered]) -> Energy:
    terms, controls = [], []
    for source, parts, prior, base in pools:
        places, weights = _joined([(x.rows, power) for x, power in parts if x.rows is not NO_ROWS])
        terms.append(Terms(source.posterior, places, weights, prior, base))
        controls.append([(part.control, power) for part, power in parts if part.control])
    of_rows = source.model.energy(source.history.buffers.data, terms)
    return _Controlled(of_rows, controls) if any(controls) else of_rows


def _joined(parts: list[tuple[Selection, float]]) -> Selection:
    if len(parts) == 1 and parts[0][1] == 1:
        return parts[0][0]
    places = np.concatenate([NO_ROWS.places, *(rows.places for rows, _ in parts)])
    return Selection(places, np.concatenate([[], *(power * x.weights for x, power in parts)]))


class _Controlled(NamedTuple):
    of_rows: Energy
    controls: list[list[tuple[Quadratic, float]]]

    def __call__(self, z: np.ndarray) -> np.ndarray:
        total = self.of_rows(z)
        for pool, own in enumerate(self.controls):
            for control, power in own:
                total[pool] += power * control(z[pool])
        return total

    def only(self, pools: list[int]) -> "_Controlled":
        return _Controlled(self.of_rows.only(pools), [self.controls[pool] for pool in pools])
