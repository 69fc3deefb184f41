"""Tells whether two models are the same by what they compute, whatever their source looks like."""

from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._compile import compiled
from ppl_bandits._numerics import Tree
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import archive
from ppl_bandits.model import contract
from ppl_bandits.model.target import Density, Target

_ROWS = 64
_SPREADS = (0.02, 0.5, 1.5)
_TOLERANCE = 1e-4


@compiled(runs_once=True)
def _measure(
    density: Density, targets: Target, z: jax.Array, centred: bool, rows: Tree, owners: jax.Array
) -> dict[str, jax.Array]:
    z += jnp.where(centred, jax.vmap(Target.prior_centre)(targets), 0)

    def of_row(z: jax.Array, row: Tree, owner: jax.Array) -> tuple[jax.Array, jax.Array]:
        target = jax.tree.map(itemgetter(owner), targets)
        likelihood = target.log_likelihood(z[owner], jax.tree.map(itemgetter(None), row))[0]
        return likelihood, contract.value(density, target.params, z[owner], row)

    likelihood, value = jax.vmap(lambda z: jax.vmap(partial(of_row, z))(rows, owners))(z)
    prior = jax.vmap(partial(jax.vmap(Target.log_prior), targets))(z)
    return {"z": z, "prior": prior, "likelihood": likelihood, "value": value}


def _measured(now: Experiment, z: Tree, centred: bool, rows: Tree, owners: Tree) -> dict[str, Any]:
    density, posteriors = now.running.core.density, itemgetter(slice(z.shape[1]))
    targets = Target(density, *jax.tree.map(posteriors, (now.setup.params, now.setup.gamma)))
    return jax.device_get(_measure(density, targets, z, centred, rows, owners))


def _latents(density: Density) -> list[list[Any]]:
    return [[name, list(shape)] for name, shape in density.latent_shapes]


def take(now: Experiment, rows: Tree, arms: np.ndarray) -> dict[str, Any]:
    """The log prior, log likelihoods and values at a few points, on a few of the agent's rows."""
    core = now.running.core
    if not len(arms):
        ones = jax.tree.map(lambda x: np.ones((1, *x.shape), x.dtype), core.density.row)
        rows, arms = ones | now.shown, np.zeros(1, np.int32)
        rows |= {"arm": arms} if "arm" in rows else {}
    # The extremes reach parts of the likelihood that only rare outcomes use.
    outcomes = [x.reshape(len(x), -1)[:, 0] for x in jax.tree.leaves(rows["reward"])]
    extremes = [end(x) for x in outcomes for end in (np.argmin, np.argmax)][: _ROWS // 2]
    chosen = np.append(extremes, np.linspace(0, len(arms) - 1, _ROWS - len(extremes)).astype(int))
    rows, owners = jax.tree.map(itemgetter(chosen), (rows, arms))
    owners = core.posterior_of(owners)

    shape = len(_SPREADS), 1 if core.joint else len(now.setup.arms.labels), core.density.dim
    offsets = np.random.default_rng(0).normal(size=shape) * np.reshape(_SPREADS, (-1, 1, 1))
    found = _measured(now, offsets, True, rows, owners)
    return found | {
        "latents": _latents(core.density),
        "rows": archive.listed(rows),
        "owners": owners,
    }


def difference(now: Experiment, saved: dict[str, Any]) -> str | None:
    """How the experiment's model differs from the one that left this fingerprint, if it does."""
    density = now.running.core.density
    if (latents := _latents(density)) != saved["latents"]:
        ours, theirs = ({k: tuple(shape) for k, shape in x} for x in (latents, saved["latents"]))
        return f"its latent sites are {ours}, and were {theirs}"
    rows = archive.nested(saved["rows"])
    rows = jax.tree.map(lambda x, leaf: x.astype(leaf.dtype), rows, density.row)
    found = _measured(now, saved["z"], False, rows, saved["owners"])
    for name in ("prior", "likelihood", "value"):
        # Rounding differs between machines, in proportion to the terms that cancelled.
        terms = {"prior": 1, "likelihood": rows["reward"], "value": saved["value"][0]}[name]
        size = max(np.abs(np.nan_to_num(1.0 * x)).max() for x in jax.tree.leaves(terms))
        slack = _TOLERANCE * (0.1 * size + (name != "value"))
        if not np.allclose(found[name], saved[name], _TOLERANCE, slack, equal_nan=True):
            return f"its {name} is different"
    return None
