"""The mass matrix, fitted to a pool's positions and gradients with no Hessian.

Its inverse is the geometric mean of the positions' covariance and the inverse of the gradients',
which is exact for a Gaussian wherever the chains lie (the method of nutpie,
arXiv 2603.18845). With many parameters, it is diagonal but for a few directions.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array

# A gradient this many times the typical one's squared length counts for less in proportion.
_OUTLIER = 9.0
# Where the energy is flat or linear, scale and centre are held to these multiples of the pool's.
_MOST_STRETCH, _MOST_SHIFT = 100.0, 30.0


class MassMatrix(NamedTuple):
    """For each pool, whitened coordinates `u` in which its posterior is nearly a standard normal.

    `root` and `inverse` act within the span of `basis`, beside a `scale` for each coordinate. With
    no basis they act everywhere, and include that scale. `spread` is the posterior's largest sd in
    these coordinates, which is above 1 unless it is Gaussian.
    """

    centre: Array
    scale: Array
    basis: Array | None
    root: Array
    inverse: Array
    spread: Array

    @classmethod
    def blank(cls, pools: int, dim: int, chains: int) -> "MassMatrix":
        """Zeros, in the shapes that `fit` gives."""
        rank = dim if _is_dense(dim, chains) else chains // 4
        basis = None if _is_dense(dim, chains) else np.zeros((pools, dim, rank))
        column, square = np.zeros((pools, dim, 1)), np.zeros((pools, rank, rank))
        return cls(column, column, basis, square, square, np.zeros(pools))

    def _times(self, matrix: Array, x: Array) -> Array:
        if self.basis is None:
            return matrix * x if matrix.shape[1] == 1 else matrix @ x
        within = self.basis.mT @ x
        return x + self.basis @ (matrix @ within - within)

    def position(self, u: Array) -> Array:
        offset = self._times(self.root, u)
        return self.centre + (offset if self.basis is None else offset * self.scale)

    def whitened(self, z: Array) -> Array:
        offset = z - self.centre
        return self._times(self.inverse, offset if self.basis is None else offset / self.scale)

    def gradient(self, gradient: Array) -> Array:
        return self._times(self.root.mT, gradient if self.basis is None else gradient * self.scale)

    @property
    def log_volume(self) -> Array:
        """For each pool, the log determinant of `position`."""
        within = np.linalg.slogdet(self.root)[1]
        return within if self.basis is None else within + np.log(self.scale).sum(axis=(1, 2))

    def only(self, pools: Any) -> "MassMatrix":
        return MassMatrix(*(None if x is None else x[pools] for x in self))

    def replace(self, pools: Any, others: "MassMatrix") -> None:
        """Put the matrices `others` in the place of some pools' own."""
        for column, new in zip(self, others, strict=True):
            if column is not None:
                column[pools] = new


def _is_dense(dim: int, chains: int) -> bool:
    return 2 * dim <= chains


def covariance_root(x: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    """For each pool, a lower triangular L with L L' = x x' + ridge I, or NaN if there is none."""
    products = x @ x.mT
    products.reshape(len(x), -1)[:, :: x.shape[1] + 1] += ridge + 1e-12
    if x.shape[1] == 1:
        return np.sqrt(products)
    try:
        return np.linalg.cholesky(products)
    except np.linalg.LinAlgError:
        if len(x) == 1:
            return np.full((1, x.shape[1], x.shape[1]), np.nan)
        return np.concatenate([covariance_root(own[None], ridge) for own in x])


def _basis(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    """Where scaled positions and gradients differ most. For a standard normal they are equal."""
    difference = x - g
    combinations = np.linalg.eigh(difference.mT @ difference)[1][..., -(x.shape[2] // 4) :]
    return np.linalg.qr(difference @ combinations)[0]


def _lengths(x: np.ndarray) -> np.ndarray:
    """The sum of squares over the chains, as a column."""
    return np.vecdot(x, x)[..., None]


def fit(z: np.ndarray, gradients: np.ndarray, weights: np.ndarray, resolution: float) -> MassMatrix:
    """All of the arguments are finite. `resolution` is the relative spacing of stored positions."""
    (dim, chains), weights = z.shape[1:], _without_outliers(z, gradients, weights, resolution)
    column, roots = weights[..., None], np.sqrt(weights)[:, None]
    mean, slope = z @ column, gradients @ column
    x, g = (z - mean) * roots, (gradients - slope) * roots
    x_sd = np.sqrt(_lengths(x) + (resolution * mean) ** 2 + 1e-30)
    g_sd = np.sqrt(_lengths(g) + (_MOST_STRETCH**2 * x_sd) ** -2)
    scale = np.sqrt(x_sd / g_sd)
    if dim == 1:
        spread = np.sqrt(x_sd * g_sd).ravel()
        found = MassMatrix(mean, scale, None, scale.copy(), 1 / scale, spread)
    elif _is_dense(dim, chains):
        root, inverse, sds = _geometric_mean(x / scale, g * scale, 0.0)
        root, inverse = scale * root, inverse / scale.mT
        found = MassMatrix(mean, scale, None, root, inverse, sds[:, 0])
    else:
        found = _low_rank(mean, scale, x / scale, g * scale)

    # A Newton step from the mean, which lands on a Gaussian's own.
    shift = found.gradient(slope)
    if (length := abs(shift).max(axis=1, keepdims=True)).max() > _MOST_SHIFT:
        shift /= np.maximum(length / _reach(found, x, g), 1)
    spread, compared = found.spread, float(dim)
    if found.basis is not None:
        # The basis was chosen where this sample is wide, so single coordinates must tell.
        u, slopes = found.whitened(z), found.gradient(gradients - slope)
        spread = ((u**2 @ column) * (slopes**2 @ column)).max(axis=(1, 2)) ** 0.25
        compared = math.log(dim)
    # By chance alone, a sample's largest sd is about so many times the true one.
    by_chance = 1 + np.sqrt(compared * np.vecdot(weights, weights))
    return found._replace(centre=found.position(-shift), spread=spread / by_chance)


def _reach(mass: MassMatrix, x: np.ndarray, g: np.ndarray) -> np.ndarray:
    """How far a Newton step may go, in sd: the further, the more nearly linear the gradients are.

    `x` and `g` are the weighted deviations of the positions and the gradients.
    """
    u = mass._replace(centre=0).whitened(x)
    misfit = _lengths(u - mass.gradient(g)).sum(axis=1) / _lengths(u).sum(axis=1)
    return np.fmax(1 / np.sqrt(misfit + 1e-30), _MOST_SHIFT)[..., None]


def _without_outliers(
    z: np.ndarray, gradients: np.ndarray, weights: np.ndarray, resolution: float
) -> np.ndarray:
    """Any weights give a Gaussian's covariance, so one steep chain need not shrink it for all."""
    mean = z @ weights[..., None]
    variance = np.square(z - mean) @ weights[..., None] + (resolution * mean) ** 2 + 1e-30
    lengths = (variance * np.square(gradients)).sum(axis=1)
    typical = np.exp(np.vecdot(weights, np.log(lengths + 1)))
    weights = weights / np.maximum(lengths / (_OUTLIER * typical[:, None]), 1)
    return weights / weights.sum(axis=1, keepdims=True)


def _geometric_mean(x: np.ndarray, g: np.ndarray, ridge: float) -> tuple[np.ndarray, ...]:
    """A root of that mean, its inverse, and the sds that it leaves, the largest first."""
    roots = covariance_root(np.concatenate([x, g]), ridge)
    x_root, g_root = roots[: len(x)], roots[len(x) :]
    product = g_root.mT @ x_root
    # The decomposition would raise on what is not finite.
    left, variances, right = np.linalg.svd(np.where(np.isfinite(product), product, 0))
    sds = np.sqrt(variances)
    return x_root @ right.mT / sds[:, None], (g_root @ left).mT / sds[..., None], sds


def _low_rank(mean: np.ndarray, scale: np.ndarray, x: np.ndarray, g: np.ndarray) -> MassMatrix:
    # The first directions are found only to take them out of the coordinates' scales.
    basis = _basis(x, g)
    x_left, g_left = (_lengths(y - basis @ (basis.mT @ y)) + 1e-6 for y in (x, g))
    factor = (x_left / g_left) ** 0.25
    x, g = x / factor, g * factor
    basis = _basis(x, g)
    root, inverse, sds = _geometric_mean(basis.mT @ x, basis.mT @ g, 0.01)
    return MassMatrix(mean, scale * factor, basis, root, inverse, sds[:, 0])
