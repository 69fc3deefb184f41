"""Draws that are made for a user to look at, from a copy of the chains."""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._compile import compiled
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import health, limits, programs
from ppl_bandits.agent.arms import Arms
from ppl_bandits.agent.core import VALUE_NOT_FINITE, Bandit, Draw
from ppl_bandits.agent.setup import Setup
from ppl_bandits.agent.streams import Stream
from ppl_bandits.model.analysis import as_rows, outputs_reading
from ppl_bandits.model.sites import central_latents, log_terms
from ppl_bandits.model.target import Density

if TYPE_CHECKING:
    import xarray

# The chains of `posterior` share a start, and drop this many draws to part company.
_PARTING_DRAWS = 20


def moved_by_draws(bandit: Bandit, stream: Stream, request: Tree, size: int) -> tuple[Bandit, Draw]:
    (chains, policy_state), store, blocks = bandit.state, bandit.history.store, []
    for start in range(0, size, programs.DRAW_BLOCK):
        wanted = min(programs.DRAW_BLOCK, size - start)
        chains, block = programs.draw_block(
            bandit.core, stream.take(), chains, bandit.targets, store, request, wanted
        )
        blocks.append(jax.tree.map(itemgetter(slice(wanted)), jax.device_get(block)))
    drawn = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
    return bandit._replace(state=(chains, policy_state)), drawn


def successive_draws(bandit: Bandit, stream: Stream, request: Tree, size: int) -> Draw:
    return moved_by_draws(bandit, stream, request, size)[1]


def value_draws(arms: Arms, bandit: Bandit, stream: Stream, request: Tree, size: int) -> np.ndarray:
    """Successive draws of the present arms' values."""
    limits.check_draws(size, len(arms))
    values, faults = [], np.zeros(len(arms), np.int32)
    # A block at a time, so that the parameters behind the values are not all held at once.
    for start in range(0, size, programs.DRAW_BLOCK):
        wanted = min(programs.DRAW_BLOCK, size - start)
        bandit, drawn = moved_by_draws(bandit, stream, request, wanted)
        values.append(drawn.values[:, arms.present])
        faults |= np.bitwise_or.reduce(drawn.faults)
    health.report(faults * arms.mask(arms.present), arms)
    return np.concatenate(values)


def parallel_draws(bandit: Bandit, stream: Stream, request: Tree, chains: int, size: int) -> Draw:
    """Successive draws from several copies of the chains, with leading axes (chain, draw)."""
    runs = [successive_draws(bandit, stream, request, size) for _ in range(chains)]
    return jax.tree.map(lambda *parts: np.stack(parts), *runs)


def posterior_tree(
    setup: Setup, bandit: Bandit, stream: Stream, draws: int, chains: int
) -> "xarray.DataTree":
    core = bandit.core
    limits.check_draws(draws * chains, core.n_posteriors * core.density.dim + core.n_arms)
    leading = {"context": (), "arm_context": (core.n_arms,)}
    request = {
        name: jax.tree.map(lambda x, axis=leading[name]: np.ones(axis + x.shape, x.dtype), leaves)
        for name, leaves in core.density.row.items()
        if name in leading
    }
    drawn = parallel_draws(bandit, stream, request, chains, _PARTING_DRAWS + draws)
    drawn = jax.tree.map(lambda x: x[:, _PARTING_DRAWS:], drawn)
    # Values in a made-up context mean nothing, and are neither checked nor returned.
    faults = np.bitwise_or.reduce(drawn.faults, axis=(0, 1))
    health.report(faults & ~VALUE_NOT_FINITE if request else faults, setup.arms)
    return as_tree(setup, bandit, drawn._replace(values=None) if request else drawn)


def as_tree(setup: Setup, bandit: Bandit, drawn: Draw) -> "xarray.DataTree":
    """Draws with leading axes (chain, draw), by the names of their sites and arms."""
    import arviz

    core = bandit.core
    sites = jax.device_get(_constrain(core.density, bandit.targets.params, drawn.z))
    stats = drawn.info
    if core.joint:
        sites, stats = jax.tree.map(lambda x: x[:, :, 0], (sites, stats))
        dims = _arm_dimensions(setup, core.density, sites)
        if setup.indices is not None:
            sites |= {k: sites[k].take(setup.indices, axis=len(dims[k]) + 1) for k in dims}
    else:
        dims = {name: ["arm"] for name in (*sites, *stats)}
    if drawn.values is not None:
        sites["value"], dims["value"] = drawn.values, ["arm"]
    groups = {"posterior": sites} | ({"sample_stats": stats} if stats else {})
    return arviz.from_dict(groups, coords={"arm": setup.arms.coordinate()}, dims=dims)


def _named_sites(density: Density, params: Tree, z: jax.Array) -> dict[str, jax.Array]:
    """The latents, and the deterministic sites that read no data."""

    def record(row: Tree, params: Tree, z: jax.Array) -> dict[str, jax.Array]:
        latents = dict(density.latent_shapes)
        return {
            name: jnp.asarray(site["value"])
            for name, site in density.trace(params, z, row)[1].items()
            if name in latents or (site["type"] == "deterministic" and name != "value")
        }

    reads_data = outputs_reading(record, density.row, params, z)
    found = record(density.placeholder(), params, z)
    return {name: value for name, value in found.items() if not reads_data[name]}


@compiled
def _constrain(density: Density, params: Tree, z: jax.Array) -> dict[str, jax.Array]:
    one_draw = partial(jax.vmap(partial(_named_sites, density)), params)
    return jax.vmap(jax.vmap(one_draw))(z)


def _arm_dimensions(setup: Setup, density: Density, sites: Tree) -> dict[str, list[str]]:
    """The axes of a joint model's sites that run over arms: those that grow with one more arm."""
    # These count removed arms too.
    n_arms = setup.model.n_arms or max((x.shape[1] for x in setup.params.values()), default=0)
    model = replace(setup.model, n_arms=setup.model.n_arms and n_arms + 1)
    params = {name: np.concatenate([x[0], x[0, :1]]) for name, x in setup.params.items()}

    def shapes(params: Tree, data: Tree) -> Tree:
        run = partial(model, params, data)
        trace = log_terms(run, central_latents(run))[1]
        return {name: trace[name]["value"] for name in sites}

    try:
        grown = jax.eval_shape(shapes, params, as_rows(density.row, 1))
    except (TypeError, ValueError, KeyError):
        return {}  # The model has its number of arms written into it.
    dims = {}
    for name, value in sites.items():
        sizes = list(zip(value.shape[2:], grown[name].shape, strict=True))
        if (n_arms, n_arms + 1) in sizes:
            axis = sizes.index((n_arms, n_arms + 1))
            dims[name] = [f"{name}_dim_{i}" for i in range(axis)] + ["arm"]
    return dims
