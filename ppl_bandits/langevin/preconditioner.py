"""The mass matrix, fitted to a pool's positions and gradients with no Hessian.

Its inverse is the geometric mean of the positions' covariance and the inverse of the gradients',
which is exact for a Gaussian wherever the chains lie (the method of nutpie,
arXiv 2603.18845). With many parameters, it is diagonal but for a few directions.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl_bandits._utils._arrays import Array, cholesky, namespace

# A gradient this many times the typical one's squared length counts for less in proportion.
_OUTLIER = 9.0
# Where the energy is flat or linear, scale and centre are held to these multiples of the pool's.
_MOST_STRETCH, _MOST_SHIFT = 100.0, 30.0


class Preconditioner(NamedTuple):
    """Whitened coordinates `u`, in which the posterior is close to a standard normal.

    `root` and `inverse` act within the span of `basis`, beside a `scale` for each coordinate. With
    no basis they act everywhere, and include that scale. `spread` is the posterior's largest sd in
    these coordinates, which is above 1 unless it is Gaussian, and `usual_spread` the median.
    """

    centre: Array
    scale: Array
    basis: Array | None
    root: Array
    inverse: Array
    spread: Array
    usual_spread: Array = 1.0

    def _times(self, x: Array, matrix: Array) -> Array:
        if self.basis is None:
            return x * matrix if len(matrix) == 1 else x @ matrix
        within = x @ self.basis
        return x + (within @ matrix - within) @ self.basis.T

    def position(self, u: Array) -> Array:
        offset = self._times(u, self.root)
        return self.centre + (offset if self.basis is None else offset * self.scale)

    def whitened(self, z: Array) -> Array:
        offset = z - self.centre
        return self._times(offset if self.basis is None else offset / self.scale, self.inverse)

    def gradient(self, gradient: Array) -> Array:
        return self._times(gradient if self.basis is None else gradient * self.scale, self.root.T)


def covariance_root(x: Array, ridge: float) -> Array:
    """An upper triangular R with R'R = x'x + ridge I, for columns of about unit length."""
    xp, dim = namespace(x), x.shape[1]
    ridge += 1e-12
    if dim == 1:
        return ((x * x).sum(keepdims=True) + ridge) ** 0.5
    if x.dtype == np.float64:
        return cholesky(x.T @ x + ridge * xp.eye(dim)).T
    # Forming x'x would square the condition number, which float32 cannot afford.
    return xp.linalg.qr(xp.vstack([x, ridge**0.5 * xp.eye(dim)]), mode="r")


def _basis(x: Array, g: Array) -> Array:
    """Where scaled positions and gradients differ most. For a standard normal they are equal."""
    xp, difference = namespace(x), x - g
    combinations = xp.linalg.eigh(difference @ difference.T)[1][:, -(len(x) // 4) :]
    return xp.linalg.qr(difference.T @ combinations)[0]


def fit(z: Array, gradients: Array, weights: Array, resolution: float) -> Preconditioner:
    """All of the arguments are finite. `resolution` is the relative spacing of stored positions."""
    xp, (chains, dim) = namespace(z), z.shape
    mean = weights @ z
    x = z - mean
    variance = weights @ (x * x) + (resolution * mean) ** 2 + 1e-30
    # Any weights give a Gaussian's covariance, so one steep chain need not shrink it for all.
    lengths = (gradients * gradients) @ variance
    typical = xp.exp(weights @ xp.log(lengths + 1))
    weights = weights / xp.maximum(lengths / (_OUTLIER * typical), 1)
    weights = weights / weights.sum()

    mean, slope, roots = weights @ z, weights @ gradients, weights[:, None] ** 0.5
    x, g = (z - mean) * roots, (gradients - slope) * roots
    x_sd = (xp.einsum("ij,ij->j", x, x) + (resolution * mean) ** 2 + 1e-30) ** 0.5
    g_sd = xp.einsum("ij,ij->j", g, g) ** 0.5 + 1 / (_MOST_STRETCH**2 * x_sd)
    scale, spreads = (x_sd / g_sd) ** 0.5, (x_sd * g_sd) ** 0.5
    if dim == 1:
        found = Preconditioner(mean, scale, None, scale[None], 1 / scale[None], spreads[0])
    else:
        x, g, basis, ridge = x / scale, g * scale, None, 0.0
        if 2 * dim > chains:
            # The first directions are found only to take them out of the coordinates' scales.
            basis, ridge = _basis(x, g), 0.01
            x_left, g_left = (((y - y @ basis @ basis.T) ** 2).sum(axis=0) + 1e-6 for y in (x, g))
            factor = (x_left / g_left) ** 0.25
            scale, x, g = scale * factor, x / factor, g * factor
            basis = _basis(x, g)
            x, g = x @ basis, g @ basis
        x_root, g_root = covariance_root(x, ridge), covariance_root(g, ridge)
        product = g_root @ x_root.T
        # On the host, the decomposition would raise on what is not finite.
        left, variances, right = xp.linalg.svd(xp.where(xp.isfinite(product), product, 0))
        root = right @ x_root / variances[:, None] ** 0.5
        inverse = g_root.T @ left / variances**0.5
        if basis is None:
            root, inverse = root * scale, inverse / scale[:, None]
        usual = variances[dim // 2] ** 0.5 if basis is None else 1.0
        found = Preconditioner(mean, scale, basis, root, inverse, variances[0] ** 0.5, usual)
    # A Newton step from the mean, which lands on a Gaussian's own.
    shift = found.gradient(slope[None])
    shift = shift / xp.maximum(abs(shift).max() / _MOST_SHIFT, 1)
    spread, compared = found.spread, float(len(found.root))
    if found.basis is not None:
        # The basis was chosen where this sample is wide, so single coordinates must tell.
        u, slopes = found.whitened(z), found.gradient(gradients - slope)
        spread, compared = ((weights @ u**2) * (weights @ slopes**2)).max() ** 0.25, math.log(dim)
    # By chance alone, a sample's largest sd is about so many times the true one.
    by_chance = 1 + (compared * weights.dot(weights)) ** 0.5
    return found._replace(centre=found.position(-shift)[0], spread=spread / by_chance)
