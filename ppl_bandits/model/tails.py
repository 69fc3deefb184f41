"""Priors that put real mass nearer to an end of their support than floating-point numbers reach.

Nine tenths of a Gamma(0.001, 0.001) lies under the smallest float32. The rest of the model sees
such a site stop at the last number that it can work with. What lies beyond keeps its mass, which is
known since the log density there is a straight line. But that line is far longer than the rest of
the posterior, so its mass is gathered into a mound that chains can cross.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

# A tail that falls faster than this has no mass so far out.
_STEEP = 0.5
# The log of a site stops here, where a gradient in float32 can still divide a row's weight by it.
_FAR = 55.0
# The mound is a gamma law of this shape and rate.
_SHAPE, _RATE = 5, 0.1


class Tail(NamedTuple):
    """In the unconstrained coordinate. `side` is -1 or 1, and the log density falls by `slope`."""

    side: int
    start: float
    slope: Any

    def depth(self, free: jax.Array) -> jax.Array:
        return jnp.maximum(self.side * (free - self.start), 0)

    @property
    def _rate(self) -> jax.Array:
        return jnp.maximum(self.slope, _RATE)

    def log_density(self, free: jax.Array) -> jax.Array:
        """Less that at its start. An exponential that joins on there, and the mound."""
        depth = self._rate * self.depth(free)
        mound = (self._rate / self.slope - 1) * depth ** (_SHAPE - 1) / math.gamma(_SHAPE)
        return jnp.sum(jnp.log1p(mound) - depth)

    def gathered(self, key: jax.Array, free: jax.Array) -> jax.Array:
        """Draws of the prior, with those that lie in this tail drawn again."""
        coin, first, *others = jax.random.exponential(key, (1 + _SHAPE, *free.shape))
        depth = first + jnp.where(coin < jnp.log(self._rate / self.slope), sum(others), 0)
        return jnp.where(self.depth(free) > 0, self.start + self.side * depth / self._rate, free)


class Tails(NamedTuple):
    """Those of one site. `exact` draws its unconstrained value, given a key and a shape."""

    each: list[Tail]
    exact: Callable[[jax.Array, tuple[int, ...]], jax.Array]

    def reached(self, free: jax.Array) -> jax.Array:
        for tail in self.each:
            free = jnp.minimum(free, tail.start) if tail.side > 0 else jnp.maximum(free, tail.start)
        return free

    def log_density_beyond(self, free: jax.Array) -> Any:
        """What is to be added to the log density at the point that is reached."""
        return sum(tail.log_density(free) for tail in self.each)

    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, *keys = jax.random.split(key, 1 + len(self.each))
        free = self.exact(first, shape)
        for own, tail in zip(keys, self.each, strict=True):
            free = tail.gathered(own, free)
        return free


def tails_of(site: dict[str, Any]) -> Tails | None:
    """Those of a latent site, if they may be long."""
    if site["scale"] is not None or "_scan_current_index" in site["infer"]:
        return None
    prior, limits = site["fn"], np.finfo(jnp.result_type(float))
    while isinstance(prior, (dist.ExpandedDistribution, dist.Independent)):
        prior = prior.base_dist

    def log_gamma(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.loggamma(key, prior.concentration, shape) - jnp.log(prior.rate)

    def log_odds(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        first, second = jax.random.split(key)
        ones = jax.random.loggamma(first, prior.concentration1, shape)
        return ones - jax.random.loggamma(second, prior.concentration0, shape)

    if isinstance(prior, dist.Gamma) and _may_be_gentle(prior.concentration):
        return Tails([Tail(-1, -_FAR, prior.concentration)], log_gamma)
    if isinstance(prior, dist.InverseGamma) and _may_be_gentle(prior.concentration):
        return Tails([Tail(1, _FAR, prior.concentration)], lambda *given: -log_gamma(*given))
    if isinstance(prior, dist.Beta):
        near_one = Tail(1, -float(np.log(limits.eps)), prior.concentration0)
        both = Tail(-1, -_FAR, prior.concentration1), near_one
        if gentle := [tail for tail in both if _may_be_gentle(tail.slope)]:
            return Tails(gentle, log_odds)
    return None


def _may_be_gentle(slope: Any) -> bool:
    return isinstance(slope, jax.core.Tracer) or bool(np.min(np.asarray(slope)) < _STEEP)
