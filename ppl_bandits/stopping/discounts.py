"""Why a posterior's evidence may be worth less than it claims, and by how much.

The rows may be too few to fix the noise. They may scatter more than the posterior allows, which the
infinitesimal jackknife measures (Giordano and Broderick 2023). Or the prior may hold a value away
from where the rows would put it. The last two follow from covariances, over posterior draws,
between the arms' values and the rows' log likelihoods.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from ppl_bandits._utils._arrays import Array, namespace

_FEWEST_DRAWS, _MOST_DRAWS, _DRAWS_A_PARAMETER = 128, 512, 8
# With no degrees of freedom at all there is next to no evidence, but ratios stay finite.
_LEAST_FREEDOM = 0.01


class Discounts(NamedTuple):
    """Each has an entry for every arm.

    Attributes
    ----------
    freedom
        The degrees of freedom behind its value.
    scatter
        The jackknife's variance of its gap from the leader.
    strain
        The square of how many sd its value would move if every row counted for more.
    """

    freedom: Array
    scatter: Array
    strain: Array

    @classmethod
    def of_pulls(cls, pulls: Array, joint: bool) -> "Discounts":
        """What is known without reading the rows."""
        freedom = 0 * pulls + pulls.sum() / 2 - 1 if joint else pulls - 1.0
        return cls(freedom, 0 * freedom, 0 * freedom)

    def applied(self, costs: Array, leader: Array, gap_variances: Array) -> Array:
        """What is left of the evidence against each rival."""
        widening = jnp.maximum(self.scatter / gap_variances, 1) + self.strain[leader] + self.strain
        freedom = jnp.minimum(self.freedom[leader], self.freedom)
        return jnp.nan_to_num(student_costs(costs / widening, freedom), posinf=jnp.inf)


def student_costs(costs: Array, freedom: Array) -> Array:
    """A normal law's evidence, t^2 / 2, as that of Student's law, whose tail it then bounds."""
    freedom = jnp.maximum(freedom, _LEAST_FREEDOM)
    return freedom / 2 * jnp.log1p(2 * costs / freedom)


def draws_for(dim: int) -> int:
    """How many draws to compare with the rows, for so many parameters."""
    return min(max(_DRAWS_A_PARAMETER * dim, _FEWEST_DRAWS), _MOST_DRAWS)


class Influence(NamedTuple):
    """Sums over a posterior's rows, which add up over parts of them."""

    weight: Any
    log_likelihood: Array
    squared_covariances: Array
    variance: Any

    @classmethod
    def of(cls, gaps: Array, log_likelihoods: Array, weights: Array) -> "Influence":
        """`gaps` is centred, with the axes (draw, arm). `log_likelihoods` has (draw, row)."""
        xp = namespace(log_likelihoods)
        terms = xp.where(weights > 0, log_likelihoods - log_likelihoods.mean(axis=0), 0)
        covariances = gaps.T @ terms / len(terms)
        variance = (terms**2).mean(axis=0) @ weights
        return cls(weights.sum(), terms @ weights, covariances**2 @ weights, variance)


def measured(
    known: Discounts,
    values: Array,
    leader: Any,
    joint: bool,
    influences: Callable[[Array], Influence],
) -> Discounts:
    """With what the rows show. `values` has the axes (draw, arm).

    `influences(gaps)` takes an array (posterior, draw, arm), and stacks each one's `Influence`.
    With no `leader`, the scatter is that of each arm's own value.
    """
    xp, size, values = namespace(values), len(values), values - values.mean(axis=0)
    own = values[None] if joint else values.T[..., None]
    gaps = own - values[:, leader, None] if joint and leader is not None else own
    weight, totals, squares, variance = influences(gaps)

    def with_totals(x: Array) -> Array:
        return xp.einsum("pda,pd->pa", x, totals) / size

    # So few draws add to each squared covariance by chance, and that part is taken off.
    scatter = squares - with_totals(gaps) ** 2 / xp.maximum(weight, 1)[:, None]
    scatter = xp.maximum(scatter - gaps.var(axis=1) * variance[:, None] / size, 0).ravel()
    strain = with_totals(own) ** 2 / xp.maximum(own.var(axis=1), xp.finfo(own.dtype).tiny)
    strain = xp.maximum(strain - totals.var(axis=1, keepdims=True) / size, 0).ravel()
    scatter = scatter if joint or leader is None else scatter + scatter[leader]
    return known._replace(scatter=scatter, strain=strain)
