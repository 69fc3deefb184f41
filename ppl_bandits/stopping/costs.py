"""What it costs to move two arms' means until the better one loses, in a one-parameter family."""

import jax
import jax.numpy as jnp

type Array = jax.Array

FAMILIES = ("gaussian", "bernoulli", "poisson")


def divergence(family: str, mean: Array, shift: Array) -> Array:
    """KL from `mean` to `mean + shift`, in a form that keeps its digits when the shift is small."""
    if family == "gaussian":
        return shift**2 / 2
    if family == "bernoulli":
        return divergence("poisson", mean, shift) + divergence("poisson", 1 - mean, -shift)
    return shift - jnp.where(mean > 0, mean * jnp.log1p(jnp.maximum(shift / mean, -1)), 0)


def unit_variance(family: str, mean: Array) -> Array:
    """The variance of one reward with this mean. A Gaussian's is in the arm's size instead."""
    if family == "gaussian":
        return jnp.ones_like(mean)
    return mean * (1 - mean) if family == "bernoulli" else mean


def divergences(
    family: str, means: tuple[Array, Array], sizes: tuple[Array, Array], epsilon: float
) -> tuple[Array, Array]:
    """How far a leader and a rival each move, when the rival comes to win by `epsilon` cheapest.

    `means` and `sizes` are the leader's and the rival's. A size is a number of pulls, divided for a
    Gaussian arm by its variance. The transportation cost is the sizes times the two results.
    """
    margin = jnp.maximum(means[0] - means[1] + epsilon, 0)
    if epsilon and family != "gaussian":
        fall = _cheapest_fall(family, means, sizes, margin)
        rise = 1 - fall
    else:
        fall, rise = sizes[1] / (sizes[0] + sizes[1]), sizes[0] / (sizes[0] + sizes[1])
    return divergence(family, means[0], -fall * margin), divergence(family, means[1], rise * margin)


def _cheapest_fall(
    family: str, means: tuple[Array, Array], sizes: tuple[Array, Array], margin: Array
) -> Array:
    """The share of the margin that the leader gives up. The cost is convex in it."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        fall = (low + high) / 2
        leader = unit_variance(family, means[0] - fall * margin)
        rival = unit_variance(family, means[1] + (1 - fall) * margin)
        too_far = sizes[0] * fall * rival > sizes[1] * (1 - fall) * leader
        return jnp.where(too_far, low, fall), jnp.where(too_far, fall, high)

    width = jnp.where(margin > 0, margin, 1)
    high = jnp.minimum(means[0] / width, 1)
    low = jnp.maximum(1 - (1 - means[1]) / width, 0) if family == "bernoulli" else 0 * high
    low, high = jax.lax.fori_loop(0, jnp.finfo(margin.dtype).nmant, halve, (low, high))
    return (low + high) / 2
