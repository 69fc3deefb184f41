"""What a model says of single rows: their sites' log likelihoods, and replicates of outcomes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from ppl_bandits._utils import _progress
from ppl_bandits._utils._compile import compiled
from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._streams import as_key, key_from
from ppl_bandits.errors import ModelError
from ppl_bandits.model import discrete
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.sites import HANDLERS, Run, Site
from ppl_bandits.model.target import Density
from ppl_bandits.model.tracing.flow import outputs_reading

# One compiled call takes at most so many pairs of a draw and a row, and numbers of the draws.
_TILE_PAIRS, _TILE_NUMBERS = 2**14, 2**22
# A tile's rows are those of one posterior, so it has few where they do.
_FEW_ROWS, _MANY_ROWS = 8, 128
_OTHERWISE = "or ask for log_likelihood=True alone."


class Wanted(NamedTuple):
    log_likelihood: bool
    predictive: bool


class Pointwise(NamedTuple):
    """Arrays by site, with a leading axis of rows. The last two then have one of draws.

    `unmasked` tells which entries of a site's outcome count. Sites that depend on a discrete
    latent have one log likelihood between them.
    """

    observed: dict[str, Any]
    unmasked: dict[str, Any]
    log_likelihoods: dict[str, Any]
    replicates: dict[str, Any]


def shapes(evaluator: Evaluator, wanted: Wanted) -> Pointwise:
    """Those for one row and one draw. It refuses a model that cannot give what is wanted."""
    density, dtype = evaluator.model.density, evaluator.targets.gamma.dtype
    params, row = each(itemgetter(0), evaluator.targets.params), _cast(density.blank(), dtype)
    draw = np.zeros(density.dim, dtype), np.zeros(2, np.uint32)

    def of_row(draw: Tree) -> Pointwise:
        return _of_row(density, wanted, params, row, draw[0], as_key(draw[1]))

    with jax.enable_x64(dtype == np.float64):
        if wanted.predictive:
            _refuse_moving_outcomes(outputs_reading(of_row, draw))
        return jax.eval_shape(of_row, draw)


def _refuse_moving_outcomes(moves: Pointwise) -> None:
    for name in moves.observed:
        if moves.observed[name] or moves.unmasked[name]:
            raise ModelError(
                f"What the site {name!r} observes, or its mask, depends on a latent, so it has no "
                f"outcome to predict. Compute both from the data alone, {_OTHERWISE}"
            )


def evaluate(
    evaluator: Evaluator,
    wanted: Wanted,
    rng: np.random.Generator,
    z: np.ndarray,
    rows: Tree,
    owners: np.ndarray,
) -> Pointwise:
    """Each row under the draws (draw, posterior, parameter) of the posterior that owns it."""
    density, dtype = evaluator.model.density, evaluator.targets.gamma.dtype
    order = owners.argsort(kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    height = _FEW_ROWS if len(owners) < 2 * _FEW_ROWS * len(groups) else _MANY_ROWS
    width = max(1, min(_TILE_PAIRS // height, _TILE_NUMBERS // density.dim))
    parts = [part for group in groups for part in _cut(group, height)]
    found = None
    for own, draws in _progress.each_of(list(product(parts, _cut(np.arange(len(z)), width)))):
        owner = owners[own[0]]
        params = each(itemgetter(owner), evaluator.targets.params)
        given = _cast(each(itemgetter(np.resize(own, height)), rows), dtype)
        points = z[np.resize(draws, width), owner].astype(dtype, copy=False)
        with jax.enable_x64(dtype == np.float64):
            tile = _of_tile((density, wanted), params, given, points, key_from(rng))
        found = found or _room_for(tile, len(owners), len(z))
        for whole, part in zip(*map(jax.tree.leaves, (found[:2], tile[:2])), strict=True):
            whole[own] = np.asarray(part)[: len(own)]
        for whole, part in zip(*map(jax.tree.leaves, (found[2:], tile[2:])), strict=True):
            whole[own, draws[0] : draws[-1] + 1] = np.asarray(part)[: len(own), : len(draws)]
    assert found is not None
    return found


def _cut(places: np.ndarray, length: int) -> list[np.ndarray]:
    return np.split(places, range(length, len(places), length))


def _cast(rows: Tree, dtype: np.dtype) -> Tree:
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, rows)


def _room_for(tile: Pointwise, rows: int, draws: int) -> Pointwise:
    of_rows = jax.tree.map(lambda x: np.empty((rows, *x.shape[1:]), x.dtype), tile[:2])
    of_pairs = jax.tree.map(lambda x: np.empty((rows, draws, *x.shape[2:]), x.dtype), tile[2:])
    return Pointwise(*of_rows, *of_pairs)


@compiled
def _of_tile(
    task: tuple[Density, Wanted], params: Tree, rows: Tree, z: jax.Array, key: jax.Array
) -> Pointwise:
    keys = jax.random.split(as_key(key), (len(jax.tree.leaves(rows)[0]), len(z)))
    over_draws = jax.vmap(partial(_of_row, *task, params), (None, 0, 0))
    found = jax.vmap(over_draws, (0, None, 0))(rows, z, keys)
    return found._replace(
        observed={name: x[:, 0] for name, x in found.observed.items()},
        unmasked={name: x.any(axis=1) for name, x in found.unmasked.items()},
    )


def _of_row(
    density: Density, wanted: Wanted, params: Tree, row: Tree, z: jax.Array, key: jax.Array
) -> Pointwise:
    terms, trace = density.trace(params, z, row)
    found = Pointwise({}, {}, {}, {})
    if wanted.log_likelihood:
        found.log_likelihoods.update({name: terms[name] for name in density.likelihood_sites})
    sites = {name: trace[name] for name in trace if name in density.likelihood_sites}
    key, latents_key = jax.random.split(key)
    if sites.pop(discrete.FACTOR, None):
        latents = {name: trace[name]["value"] for name, _ in density.latent_shapes}
        plain = replace(density, call=density.call.model, digest=None)  # type: ignore[attr-defined]
        run = handlers.substitute(plain.on_row(params, row), latents)
        sites |= dict(_summed_out(run, trace, latents_key, wanted.predictive))
    for number, (name, site) in enumerate(sites.items()):
        law, unmasked = site["fn"], unmasked_entries(site["fn"])
        if site["infer"].get("is_auxiliary") and not wanted.predictive:
            found.unmasked[name] = jnp.any(unmasked)
            continue
        shape = jnp.broadcast_shapes(jnp.shape(site["value"]), law.shape())
        found.unmasked[name] = jnp.broadcast_to(unmasked, shape).squeeze()
        if wanted.predictive:
            # ArviZ tells counts from measurements by their type.
            dtype = int if getattr(law.support, "is_discrete", False) else z.dtype
            drawn = _replicate(site, shape, jax.random.fold_in(key, number))
            found.observed[name] = jnp.broadcast_to(site["value"], shape).squeeze().astype(dtype)
            found.replicates[name] = drawn.squeeze().astype(dtype)
    return found


def _replicate(site: Site, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    name, law = site["name"], site["fn"]
    if site["infer"].get("is_auxiliary"):
        raise ModelError(
            f"The site {name!r} is a factor on the data, and no outcome can be drawn from a "
            f"factor. Observe the outcome with a distribution, {_OTHERWISE}"
        )
    try:
        return law.expand(shape[: len(shape) - law.event_dim]).sample(key)
    except NotImplementedError:
        raise ModelError(
            f"The distribution of the site {name!r} cannot be sampled. Give its class a method "
            f"`sample`, {_OTHERWISE}"
        ) from None


def unmasked_entries(law: Any) -> jax.Array:
    """Which entries of its values count, in a shape that broadcasts with them."""
    if isinstance(law, dist.MaskedDistribution):
        mask = jnp.reshape(law._mask, jnp.shape(law._mask) + (1,) * law.event_dim)
        return mask & unmasked_entries(law.base_dist)
    if isinstance(law, dist.ExpandedDistribution | dist.Independent):
        return unmasked_entries(law.base_dist)
    return jnp.array(True)


def _summed_out(
    run: Run, visible: dict[str, Site], key: jax.Array, are_drawn: bool
) -> Iterator[tuple[str, Site]]:
    """The observed sites that depend on discrete latents, each under a draw of those.

    A site's mask or distribution may read the outcomes before it. So if its own outcome is to be
    drawn, the latents are drawn given those.
    """
    from numpyro.contrib.funsor import infer_discrete

    def traced(model: Run) -> dict[str, Site]:
        with HANDLERS, handlers.block():
            return handlers.trace(handlers.seed(model, key)).get_trace()

    trace = traced(run)
    names = [name for name, x in trace.items() if x.get("is_observed") and name not in visible]
    for number, name in enumerate(names):
        if number and are_drawn:
            earlier = traced(infer_discrete(handlers.block(run, hide=names[number:]), rng_key=key))
            latents = {k: x["value"] for k, x in earlier.items() if x["type"] == "sample"}
            trace = traced(handlers.substitute(run, latents))
        yield name, trace[name]
