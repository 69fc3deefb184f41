"""What a row earned: the function of its outcomes whose mean is the model's value.

A model states its value in terms of its parameters, as in `price * rate`. If that is a sum of
products of its outcomes' means, then the same sum of products of the outcomes themselves, here
`price * bought`, has the value as its mean whatever the parameters are. The coefficients of that
sum are found by evaluating the model at several points, and count only if they fit them all.

A value that is the chance of an outcome below or above some limit is found in the same way.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._precision import computed
from ppl_bandits.model import discrete, sites
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.predictive import unmasked_entries
from ppl_bandits.model.sites import Site
from ppl_bandits.model.target import Density
from ppl_bandits.model.tracing.flow import outputs_reading

type Trace = dict[str, Site]

_TILE, _MOST_PRODUCTS = 256, 64
# The points lie this far from the prior's centre, in turn. The near ones are for large features.
_DISTANCES = (0.5, 1.0, 2.0, 0.5, 1e-2, 1.0, 1e-4, 0.25, 1e-6)
# A fit is exact if it misses by this share, which allows for a model that computes in float32.
_TOLERANCE = 1e-5
_DIGITS = 9


class Statistic(NamedTuple):
    """Some functions of one site's outcome, with their means, and whether each `is_known`."""

    observed: Any
    expected: Any
    is_known: Any


# From a site's name, the trace at some point, and the trace at the prior's centre.
type Describe = Callable[[str, Trace, Trace], Statistic]


def is_the_reward(evaluator: Evaluator) -> bool:
    """Whether the value is simply the mean of the argument `reward`."""
    density, found = evaluator.model.density, []

    def look(params: Tree, z: jax.Array, row: Tree) -> None:
        data = each(itemgetter(None), row)
        trace = _trace(density, params, z, data, jax.random.key(0))
        found.append(not _has_value(trace) and trace["reward"]["value"] is data["reward"])

    jax.eval_shape(look, evaluator.params_of(0), evaluator.centres[0], density.blank())
    return found[0]


def of_rows(evaluator: Evaluator, arms: np.ndarray, rows: Tree) -> np.ndarray:
    """What each of some checked rows earned, or NaN where its outcomes do not show that."""
    evaluator.model.density.refuse_if_changed()
    centres, found = evaluator.centres.astype(float), np.full(len(arms), np.nan)
    for describe in (_means, _tails):
        if len(left := np.flatnonzero(np.isnan(found))):
            own = arms[left], each(itemgetter(left), rows)
            # A model with fixed float32 types may not run in float64, and then has no known worth.
            with suppress(TypeError):
                found[left] = computed(True, _by_posterior, evaluator, describe, centres, *own)
    return found


def _by_posterior(
    narrow: Evaluator, describe: Describe, centres: np.ndarray, arms: np.ndarray, rows: Tree
) -> np.ndarray:
    """In float64, where an exact fit cannot be mistaken for a close one."""
    evaluator, found = narrow.in_float64, np.full(len(arms), np.nan)
    density, rows = evaluator.model.density, evaluator.rounded(rows)
    if not (sizes := _usable_sites(evaluator, describe, centres[0])):
        return found
    has_products = math.prod(size + 1 for size in sizes.values()) <= _MOST_PRODUCTS
    n_terms = _terms([np.ones(size) for size in sizes.values()], has_products).size
    distances = np.append(0, np.resize(_DISTANCES, 3 * n_terms + 2 * len(_DISTANCES)))
    offsets = distances[:, None] * np.random.default_rng(0).normal(
        size=(len(distances), density.dim)
    )

    owners = evaluator.model.posterior_of(arms)
    order = owners.argsort(kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        owner = owners[group[0]]
        given = (
            (density, describe, tuple(sizes)),
            evaluator.params_of(owner),
            centres[owner] + offsets,
        )
        for own in np.split(group, range(_TILE, len(group), _TILE)):
            tile = _of_tile(*given, each(itemgetter(np.resize(own, _TILE)), rows))
            values, statistics = jax.tree.map(itemgetter(slice(len(own))), jax.device_get(tile))
            found[own] = _fitted(values, statistics, has_products)
    return found


def _usable_sites(evaluator: Evaluator, describe: Describe, centre: np.ndarray) -> dict[str, int]:
    """The sizes of the statistics of those that observe an outcome, and whose law reads none."""
    density, params = evaluator.model.density, evaluator.params_of(0)
    sizes = {}

    def statistics(reward: Tree, row: Tree) -> dict[str, Statistic]:
        data, found = each(itemgetter(None), row | {"reward": reward}), {}
        trace = _trace(density, jax.tree.map(jnp.asarray, params), jnp.asarray(centre), data, 0)
        for name, site in trace.items():
            if site.get("is_observed") and not _is_factor(site):
                try:
                    found[name] = describe(name, trace, trace)
                except NotImplementedError:
                    continue
                sizes[name] = found[name].expected.size
        return found

    reads = outputs_reading(statistics, density.row["reward"], density.row)
    return {name: sizes[name] for name, x in reads.items() if x.observed and not x.expected}


def _trace(density: Density, params: Tree, z: jax.Array, data: Tree, key: Any) -> Trace:
    """The model's own sites. Any discrete latents are drawn."""
    trace = sites.log_terms(partial(density.call, params, data), density.unflatten(z))[1]
    if not isinstance(density.call, discrete.SummedOut):
        return trace
    latents = {name: trace[name]["value"] for name, _ in density.latent_shapes}
    run = handlers.substitute(partial(density.call.model, params, data), latents)
    with sites.HANDLERS, handlers.block():
        return handlers.trace(handlers.seed(run, key)).get_trace()


def _has_value(trace: Trace) -> bool:
    return "value" in trace and trace["value"]["type"] == "deterministic"


def _is_factor(site: Site) -> bool:
    return bool(site.get("infer", {}).get("is_auxiliary"))


def _value(trace: Trace) -> jax.Array:
    found = trace["value"]["value"] if _has_value(trace) else trace["reward"]["fn"].mean
    return jnp.asarray(found, float).reshape(())


def _flat(*parts: Any) -> Statistic:
    observed, expected, is_known = (x.ravel() for x in jnp.broadcast_arrays(*parts))
    return Statistic(observed.astype(float), expected.astype(float), is_known)


def _means(name: str, trace: Trace, central: Trace) -> Statistic:
    """The outcome itself, or for classes, whether it is each of them."""
    law, outcome = trace[name]["fn"], jnp.asarray(trace[name]["value"])
    is_known = unmasked_entries(law)
    if isinstance(base := sites.unwrapped(law), dist.CategoricalProbs | dist.CategoricalLogits):
        classes = jnp.arange(base.probs.shape[-1])
        return _flat(outcome[..., None] == classes, base.probs, is_known[..., None])
    return _flat(outcome, law.mean, is_known)


def _tails(name: str, trace: Trace, central: Trace) -> Statistic:
    """Whether the outcome is within the limits that leave the value below them, and above them."""
    law, outcome = trace[name]["fn"], jnp.asarray(trace[name]["value"])
    base, value = sites.unwrapped(law), _value(central)
    if outcome.size != 1 or math.prod(law.shape()) != 1 or base.support.is_discrete:
        raise NotImplementedError
    limits = _quantiles(sites.unwrapped(central[name]["fn"]), jnp.stack([value, 1 - value]))
    # So that an outcome of exactly 7 is within a limit that was found as 6.999999999999.
    is_within = outcome.ravel() <= limits + abs(limits) / 10**_DIGITS
    # A censored outcome is masked and has a factor. It is at least what was recorded.
    is_censored = any(_is_factor(x) and not k.endswith("_log_det") for k, x in trace.items())
    is_known = unmasked_entries(law).ravel() | (
        is_censored & (outcome.ravel() > limits) & ~is_within
    )
    return _flat(is_within, base.cdf(limits).ravel(), is_known)


def _quantiles(law: Any, chances: jax.Array) -> jax.Array:
    """By bisection, since few laws have an inverse of their distribution function."""

    def outcome_at(free: jax.Array) -> jax.Array:
        return biject_to(law.support)(jnp.sinh(free)).ravel()

    def halve(step: jax.Array, free: jax.Array) -> jax.Array:
        is_low = law.cdf(outcome_at(free)).ravel() < chances
        return free + jnp.where(is_low, 1, -1) * 0.5 ** (step - 4.0)

    return outcome_at(jax.lax.fori_loop(0, 60, halve, jnp.zeros(len(chances))))


@compiled
def _of_tile(
    task: tuple[Density, Describe, tuple[str, ...]], params: Tree, z: jax.Array, rows: Tree
) -> tuple[jax.Array, list[Statistic]]:
    """The values and some sites' statistics, each with the leading axes (row, point)."""
    density, describe, names = task
    keys = jax.random.split(jax.random.key(0), len(z))

    def of_row(row: Tree) -> tuple[jax.Array, list[Statistic]]:
        data = each(itemgetter(None), row)
        central = _trace(density, params, z[0], data, keys[0])

        def at(point: jax.Array, key: jax.Array) -> tuple[jax.Array, list[Statistic]]:
            trace = _trace(density, params, point, data, key)
            return _value(trace), [describe(name, trace, central) for name in names]

        return jax.vmap(at)(z, keys)

    return jax.vmap(of_row)(rows)


def _terms(parts: list[np.ndarray], has_products: bool) -> np.ndarray:
    """Along the last axis: the parts' entries, and the products of those of different parts."""
    found = parts[0]
    for part in parts[1:]:
        products = [found * part[..., [i]] for i in range(part.shape[-1]) if has_products]
        found = np.concatenate([found, part, *products], axis=-1)
    return found


@np.errstate(all="ignore")
def _fitted(values: np.ndarray, statistics: list[Statistic], has_products: bool) -> np.ndarray:
    """Each row's worth. The first point is the prior's centre."""
    expected = _terms([x.expected for x in statistics], has_products)
    # A law with no mean can play no part.
    has_mean = np.isfinite(expected[:, :1])
    expected = np.where(has_mean, expected, 0)
    are_alike = (values == values[0]).all() and (expected == expected[0]).all()
    distinct = slice(1 if are_alike else None)
    slopes = _slopes(values[distinct], expected[distinct])

    def worth(filler: float) -> tuple[np.ndarray, np.ndarray]:
        parts = [
            np.where(x.is_known, x.observed, filler * (1 + abs(x.expected)))[:, 0]
            for x in statistics
        ]
        observed = np.where(has_mean[:, 0], _terms(parts, has_products), 0)
        size = abs(values[:, 0]) + np.vecdot(abs(slopes), abs(observed) + abs(expected[:, 0]))
        return values[:, 0] + np.vecdot(slopes, observed - expected[:, 0]), size

    # An outcome that the model masks must make no difference.
    (found, size), (other, _) = worth(0), worth(2.5)
    # Rounded, so that a worth of 0 or 1 is exactly that.
    scale = 10 ** (_DIGITS - np.ceil(np.log10(np.where(size > 0, size, 1))))
    return np.where(abs(found - other) <= _TOLERANCE * size, np.rint(found * scale) / scale, np.nan)


def _slopes(values: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """For each row, those of the plane through its values (point) at its terms (point, term).

    They are NaN if there is no such plane.
    """
    rises, runs = values - values[:, :1], terms - terms[:, :1]
    is_finite = np.isfinite(rises) & np.isfinite(runs).all(axis=-1)
    rises, runs = np.where(is_finite, rises, 0), np.where(is_finite[..., None], runs, 0)
    # Terms and points are both brought to one size, since a mean such as exp(x) has any.
    units = abs(terms[:, :1]) + np.median(abs(runs), axis=1, keepdims=True)
    units[units == 0] = 1
    sizes = np.maximum(abs(runs / units).max(axis=-1), 1)
    rises, runs = rises / sizes, runs / units / sizes[..., None]
    slopes = np.linalg.pinv(runs, rcond=1e-10) @ rises[..., None]
    errors = abs(rises - (runs @ slopes)[..., 0]).max(axis=1)
    fits = errors <= _TOLERANCE * abs(rises).max(axis=1)
    fits &= is_finite.sum(axis=1) > 2 * terms.shape[-1] + 2
    # Where the model is sure of a row's means, any plane fits, and the outcomes would not count.
    fits &= abs(runs).max(axis=(1, 2)) > _TOLERANCE
    return np.where(fits[:, None], slopes[..., 0] / units[:, 0], np.nan)
