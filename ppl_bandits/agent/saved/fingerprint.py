"""Tells whether two models are the same by what they compute, whatever their source looks like."""

from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data.arrays import in_precision
from ppl_bandits.model.contract import INDICES
from ppl_bandits.model.programs import as_request
from ppl_bandits.model.target import Density
from ppl_bandits.storage import archive

_ROWS = 64
_SPREADS = (0.02, 0.5, 1.5)
_TOLERANCE = 1e-4


def _measured(now: Experiment, z: np.ndarray, rows: Tree, owners: np.ndarray) -> dict[str, Any]:
    """`z` has the axes (point, posterior, parameter), and `owners` is each row's posterior."""
    evaluator, usual = now.running.evaluator, jax.dtypes.canonicalize_dtype(float)
    given = z, rows, evaluator.targets.params, evaluator.params_of(owners)
    (z, rows, params, own), programs = in_precision(given, usual), evaluator.programs
    lanes, request = (len(z), len(owners)), as_request(rows)
    return {
        "z": z,
        "prior": programs.log_prior(z.shape[:2], params, z)[0],
        "likelihood": programs.log_likelihood(lanes, own, z[:, owners], rows)[0],
        "value": programs.value(lanes, own, z[:, owners], request)[0],
    }


def _latents(density: Density) -> list[list[Any]]:
    return [[name, list(shape)] for name, shape in density.latent_shapes]


def take(now: Experiment) -> dict[str, Any]:
    """The log prior, log likelihoods and values at a few points, on a few of the agent's rows."""
    model, history = now.running.model, now.running.history
    rows, arms = history.take(slice(now.size))[0], history.buffers.arms[: now.size]
    if not len(arms):
        ones = jax.tree.map(lambda x: np.ones((1, *x.shape), x.dtype), model.density.row)
        rows, arms = ones | now.shown, np.zeros(1, np.int32)
        rows |= {name: arms for name in INDICES if name in rows}
    # The extremes reach parts of the likelihood that only rare outcomes use.
    outcomes = [x.reshape(len(x), -1)[:, 0] for x in jax.tree.leaves(rows["reward"])]
    extremes = [end(x) for x in outcomes for end in (np.argmin, np.argmax)][: _ROWS // 2]
    chosen = np.append(extremes, np.linspace(0, len(arms) - 1, _ROWS - len(extremes)).astype(int))
    rows, owners = jax.tree.map(itemgetter(chosen), (rows, arms))
    owners = model.posterior_of(owners)

    shape = len(_SPREADS), model.n_posteriors, model.density.dim
    offsets = np.random.default_rng(0).normal(size=shape) * np.reshape(_SPREADS, (-1, 1, 1))
    found = _measured(now, now.running.evaluator.centres + offsets, rows, owners)
    return found | {
        "latents": _latents(model.density),
        "rows": archive.listed(rows),
        "owners": owners,
        "trace": _trace(model.density),
    }


def _trace(density: Density) -> str | None:
    return density.digest.value.hex() if density.digest else None


def is_traced_alike(now: Experiment, saved: dict[str, Any]) -> bool:
    """If not, the model may differ on rows that the fingerprint lacks. Older files cannot tell."""
    if now.setup.family is not None or saved.get("trace") is None:
        return True
    return saved["trace"] == _trace(now.running.model.density)


def difference(now: Experiment, saved: dict[str, Any]) -> str | None:
    """How the experiment's model differs from the one that left this fingerprint, if it does."""
    density = now.running.model.density
    if (latents := _latents(density)) != saved["latents"]:
        ours, theirs = ({k: tuple(shape) for k, shape in x} for x in (latents, saved["latents"]))
        return f"its latent sites are {ours}, and were {theirs}"
    rows = archive.nested(saved["rows"])
    rows = jax.tree.map(lambda x, leaf: x.astype(leaf.dtype), rows, density.row)
    found = _measured(now, saved["z"], rows, saved["owners"])
    for name in ("prior", "likelihood", "value"):
        # Rounding differs between machines, in proportion to the terms that cancelled.
        terms = {"prior": 1, "likelihood": rows["reward"], "value": saved["value"][0]}[name]
        size = max(np.abs(np.nan_to_num(1.0 * x)).max() for x in jax.tree.leaves(terms))
        slack = _TOLERANCE * 0.1 * size
        if name != "value":
            slack += _TOLERANCE  # A log density has an absolute scale too.
        if not np.allclose(found[name], saved[name], _TOLERANCE, slack, equal_nan=True):
            return f"its {name} is different"
    return None
