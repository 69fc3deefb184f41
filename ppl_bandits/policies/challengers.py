"""The challenger of top-two Thompson sampling: the best arm of a draw that the leader loses.

Redrawing until the leader loses takes a time that grows exponentially with the data. These have the
same law, in bounded time. `rivals` is a mask of the arms that compete with the leader.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr, ndtri

from ppl_bandits import families
from ppl_bandits.policies.protocol import Evidence
from ppl_bandits.stopping.beliefs import Normal
from ppl_bandits.stopping.closed_form import ClosedForm

type Array = jax.Array

_TRIES_PER_RIVAL = 30
# In posterior sds. A Beta or Gamma with a small shape has a long tail, hence the far points.
_OFFSETS = (0.4, 1.2, 2.0, 3.0, 4.2, 6.0, 10.0, 20.0)


def family_challenger(
    key: Array, model: ClosedForm, evidence: Evidence, leader: Array, rivals: Array, epsilon: float
) -> Array:
    """The challenger under the posterior of a family that has a closed form."""
    pulls, means = evidence.pulls, jnp.asarray(evidence.mean_rewards)
    if model.family in ("gaussian", "linear"):
        posterior = model.belief(pulls, means)
        if model.family == "gaussian":
            sums = pulls, pulls * means
            constants = jax.tree.map(jnp.asarray, model.constants)
            hyper = families.Gaussian.update(constants, sums, None, jnp.ones(()))
            posterior = Normal(hyper[0][0], hyper[1][0])
        assert isinstance(posterior, Normal)
        return normal_challenger(key, posterior, leader, rivals, epsilon)
    if model.family == "bernoulli":
        first = model.constant("alpha") + pulls * means
        second = model.constant("beta") + pulls * (1 - means)
        size = first + second
        moments = Normal(first / size, jnp.sqrt(first * second / (size + 1)) / size)
    else:
        first, second = model.constant("shape") + pulls * means, model.constant("rate") + pulls
        moments = Normal(first / second, jnp.sqrt(first) / second)
    if epsilon:
        return normal_challenger(key, moments, leader, rivals, epsilon)
    return conjugate_challenger(key, model.family, first, second, leader, rivals)


class _Search(NamedTuple):
    tries: Array
    rival: Array
    is_accepted: Array


def normal_challenger(
    key: Array, posterior: Normal, leader: Array, rivals: Array, epsilon: float = 0.0
) -> Array:
    """Propose a rival, draw the values given that it beats the leader, and accept if it is best.

    Each try is accepted with a chance of at least 1 / rivals, so the cap on tries is met with a
    chance below e^-30. The leader has a head start of `epsilon`.
    """
    gaps = posterior.means - posterior.means[leader] - epsilon
    sds = jnp.sqrt(posterior.gap_variances(leader))
    # An arm that cannot differ from the leader never beats it.
    scores = jnp.where(sds > 0, gaps / sds, jnp.where(gaps > 0, 1e4, -1e4))
    log_chances = jnp.where(rivals, log_ndtr(jnp.clip(scores, -1e4, 1e4)), -jnp.inf)
    root, arms = posterior.root, jnp.arange(len(gaps))

    def attempt(search: _Search) -> _Search:
        keys = jax.random.split(jax.random.fold_in(key, search.tries), 3)
        rival = jax.random.categorical(keys[0], log_chances)
        depth = _upper_quantile(log_chances[rival] - jax.random.exponential(keys[1]))
        if posterior.independent:
            direction = jnp.where(arms == rival, root, 0) - jnp.where(arms == leader, root, 0)
        else:
            direction = root[rival] - root[leader]
        direction /= sds[rival]
        noise = jax.random.normal(keys[2], direction.shape)
        noise += direction * (depth - direction @ noise)
        values = gaps + (root * noise if posterior.independent else root @ noise)
        return _Search(search.tries + 1, rival, ~jnp.any(rivals & (values > values[rival])))

    def undecided(search: _Search) -> Array:
        return ~search.is_accepted & (search.tries < _TRIES_PER_RIVAL * rivals.sum())

    start = _Search(jnp.int32(0), jnp.argmax(rivals), jnp.array(False))
    return jax.lax.while_loop(undecided, attempt, start).rival


def _upper_quantile(log_chance: Array) -> Array:
    """The z that a standard normal exceeds with this log chance, however small."""
    twice = -2 * jnp.minimum(log_chance, -30)
    far = jnp.sqrt(twice - jnp.log(twice) - math.log(2 * math.pi))
    far = jnp.sqrt(twice - jnp.log(2 * math.pi * (far**2 + 2)))
    return jnp.where(log_chance < -30, far, -ndtri(jnp.exp(jnp.clip(log_chance, -30, -1e-7))))


def conjugate_challenger(
    key: Array, family: str, first: Array, second: Array, leader: Array, rivals: Array
) -> Array:
    """For independent Beta(first, second) or, if `family` is "poisson", Gamma posteriors."""
    # The grid takes memory in the square of the arms, so runs that are side by side take turns.
    in_turn = jax.custom_batching.sequential_vmap(partial(log_chances_of_best, family))
    chances = in_turn(first, second, leader, rivals)
    return jax.random.categorical(key, jnp.where(rivals, chances, -jnp.inf))


def log_chances_of_best(
    family: str, first: Array, second: Array, leader: Array, rivals: Array
) -> Array:
    """Each arm's log chance of being the best of the leader and its rivals, to about three digits.

    The integrals are over the natural parameter. Their grid has points around each posterior, and
    around where each meets the leader's, which is far out in both tails once the leader is clear.
    """
    both = [jnp.concatenate([shape, shape + shape[leader]]) for shape in (first, second)]
    sds = jnp.sqrt(1 / both[0] + (1 / both[1] if family == "bernoulli" else 0))
    offsets = jnp.array([*_OFFSETS, *(-offset for offset in _OFFSETS)])
    grid = jnp.sort((jnp.log(both[0] / both[1]) + sds * offsets[:, None]).ravel())[:, None]

    log_density, slope = _log_density(family, first, second, grid)
    cells = _log_integrals(grid, log_density, slope)
    below = jax.lax.associative_scan(jnp.logaddexp, jnp.concatenate([cells[:1] - 20, cells]))
    hazard = jnp.exp(jnp.minimum(log_density - below, 30))
    log_density, log_cdf = log_density - below[-1], below - below[-1]

    def of_others(terms: Array) -> Array:
        # Summed from both sides, since taking an arm's own huge term off a total loses the rest.
        terms = jnp.where(rivals.at[leader].set(True), terms, 0)
        before = jnp.cumsum(jnp.pad(terms[:, :-1], [(0, 0), (1, 0)]), axis=1)
        return before + jax.lax.cumsum(jnp.pad(terms[:, 1:], [(0, 0), (0, 1)]), 1, reverse=True)

    cells = _log_integrals(grid, log_density + of_others(log_cdf), slope + of_others(hazard))
    return jax.nn.logsumexp(cells, axis=0)


def _log_density(family: str, first: Array, second: Array, grid: Array) -> tuple[Array, Array]:
    """Relative to the mode, so that large counts keep their digits; and its derivative."""
    shift = grid - jnp.log(first / second)
    if family == "poisson":
        growth = jnp.expm1(jnp.minimum(shift, 40))
        return first * (shift - growth), -first * growth
    sign, size = jnp.where(first <= second, 1, -1), first + second
    rare, shift = jnp.minimum(first, second) / size, sign * shift
    growth = rare * jnp.expm1(jnp.minimum(shift, 40))
    log_density = rare * shift - jnp.log1p(growth) - jnp.maximum(shift - 40, 0)
    return size * log_density, -sign * size * (1 - rare) * growth / (1 + growth)


def _log_integrals(grid: Array, logs: Array, slopes: Array) -> Array:
    """Over each cell: exact for an exponential, and corrected for the bend that `slopes` show."""
    width = jnp.maximum(jnp.diff(grid, axis=0), 1e-30)
    drop = jnp.maximum(jnp.abs(jnp.diff(logs, axis=0)), 1e-6)
    bend = jnp.clip(-width * jnp.diff(slopes, axis=0) / 2, 0, 3) / jnp.sqrt(36 + 1.4 * drop**2)
    return (
        jnp.maximum(logs[:-1], logs[1:]) + jnp.log(width) + jnp.log(-jnp.expm1(-drop) / drop) + bend
    )
