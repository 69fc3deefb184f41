"""The constants in the theorems of Mazumdar et al. (2020), estimated from a model."""

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import xarray
from jax.flatten_util import ravel_pytree

from ppl_bandits._utils._compile import Static, compiled
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream, as_key
from ppl_bandits._utils._view import View, cells
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import arrays
from ppl_bandits.diagnostics.report import Report
from ppl_bandits.diagnostics.table import SHARED
from ppl_bandits.diagnostics.worlds import own_world
from ppl_bandits.envs.from_model import FromModel
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.errors import InputError
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.target import Target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PARAMETERS = 200
_POINTS = 256
# How far the points go: from the truth (0) to a draw from the prior (1), and well beyond.
_REACHES = (0.0, 1.0, 8.0)
_ZERO = 1e-4
_KEY = (
    "m and L are the least and greatest curvature of one row's log likelihood in the unconstrained "
    "parameters, nu is the least in the reward, and kappa is L over the lesser of m and nu. They "
    "are extremes over {points} sampled points, so they can refute an assumption but not prove "
    "it. Typical kappa is the condition number of the average curvature at the truth."
)


@read_only
def curvature(
    agent: Agent,
    env: Environment | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    seed: int | None = 0,
) -> Report:
    """Estimate the constants m, L, nu and kappa of Mazumdar et al. (2020) for a model.

    It takes the Hessians of single rows at the truth, across the prior, and eight times as far out.
    A curvature that halves or doubles again in that last stretch is taken to have no bound. It also
    checks that the prior is log-concave, the value is linear, and arms are independent and have no
    context. Sampled points can refute an assumption, but not prove it.

    Parameters
    ----------
    agent
        It gives the model, the sampler and the policy. What it has learnt is ignored.
    env
        Supplies contexts, and nothing else. By default they are resampled from the agent's rows.
    params
        The true parameters, as for `FromModel`. By default they are drawn from the prior.
    seed
        Makes the result repeatable.

    Returns
    -------
    Report
        It passes if that paper's assumptions seem to hold. Its `table` has the constants for each
        arm. `typical_kappa` is the condition number of the average Hessian at the truth.
    """
    (stream,) = Stream.spawn(seed, 1)
    return assess(*own_world(agent, env, params, stream), stream)


def assess(setup: Setup, bandit: Bandit, world: FromModel, stream: Stream) -> Report:
    model = bandit.model
    if model.density.dim > MAX_PARAMETERS:
        raise InputError(
            f"Curvature is estimated for at most {MAX_PARAMETERS} parameters in a posterior, "
            f"and this model has {model.density.dim}."
        )
    found = jax.device_get(_sample(model, Static(world), stream.take(), bandit.evaluator.targets))
    typical = np.linalg.eigvalsh(np.nan_to_num(found.pop("information")).astype(float))
    labels = [SHARED] if model.joint else setup.arms.coordinate()
    sampled = xarray.Dataset(
        {name: (("point", "arm", "reach"), x.astype(float)) for name, x in found.items()},
        {"arm": labels, "reach": list(_REACHES)},
    )
    # Each extreme within the prior's reach, and then overall.
    near = sampled.isel(reach=[0, 1])
    least, greatest = (
        [getattr(x, extreme)(["point", "reach"], skipna=False) for x in (near, sampled)]
        for extreme in ("min", "max")
    )
    m, big, nu = least[1]["m"].values, greatest[1]["L"].values, least[1]["nu"].values
    scale = greatest[0]["L"].values
    concave = (m > _ZERO * scale) & (m > least[0]["m"].values / 2)
    smooth = big < 2 * scale
    log_concave = (nu > 0) & (nu > least[0]["nu"].values / 2)
    holds = {
        "Arms share parameters or take contexts, and the theorems cover neither.": np.array(
            set(model.density.row) == {"reward"}
        ),
        "The log likelihood is not strongly concave: its curvature is negative somewhere, or "
        "fades to 0, so there is no m.": concave,
        "The log likelihood is not smooth: its curvature keeps growing, so there is no L.": smooth,
        "The rewards are discrete or not strongly log-concave, so there is no nu.": log_concave,
        "The prior is not log-concave.": least[1]["prior"].values > -_ZERO * scale,
        "The value is not linear in the parameters.": greatest[1]["bend"].values < _ZERO,
    }
    findings = [text for text, held in holds.items() if not held.all()]

    with np.errstate(all="ignore"):
        table = pandas.DataFrame(
            {
                "m": np.where(concave, m, np.nan),
                "L": np.where(smooth, big, np.nan),
                "nu": np.where(log_concave, nu, np.nan),
            },
            pandas.Index(labels, name="arm"),
        )
        table["kappa"] = table["L"] / np.minimum(table["m"], table["nu"])
        flat = typical[:, 0] <= _ZERO * typical[:, -1]
        table["typical_kappa"] = np.where(flat, np.inf, typical[:, -1] / typical[:, 0])
    headline = "The paper's assumptions hold at every point tried, so its theorems should apply."
    if findings:
        headline = "The paper's assumptions fail for this model, so its theorems say nothing of it."
        findings.append(
            "No sampler but the paper's needs them. Use pb.diagnose to judge the draws."
        )
    text = table.apply(lambda column: cells("{:.3g}", column)).replace("", "none")
    key = _KEY.format(points=len(_REACHES) * _POINTS)
    text = text.rename(columns={"typical_kappa": "typical kappa"})
    view = View("The paper's assumptions", text, key, partial(_plot, sampled))
    tree = xarray.DataTree.from_dict({"curvature": sampled})
    return Report("fail" if findings else "pass", headline, tuple(findings), table, tree, view)


@compiled(static_argnums=(0, 1), runs_once=True)
def _sample(model: BoundModel, static_world: Static, key: jax.Array, targets: Target) -> Tree:
    """Curvatures with axes (point, posterior, reach), and each posterior's mean Hessian."""
    world = static_world.value

    def at_posterior(key: jax.Array, truths: jax.Array, posterior: jax.Array) -> Tree:
        keys = jax.random.split(key, 4)
        target, truth = jax.tree.map(itemgetter(posterior), (targets, truths))
        arm = jax.random.randint(keys[0], (), 0, model.n_arms) if model.joint else posterior
        now = world.round(keys[1], truths, 0)
        request = model.request(now)
        row = model.row(request, arm, world.reward(keys[2], truths, now, arm))
        points = truth + jnp.outer(jnp.array(_REACHES), target.sample_prior(keys[3]) - truth)

        def value(z: jax.Array) -> jax.Array:
            return model.values(targets, truths.at[posterior].set(z), request)[arm]

        slopes = jax.vmap(jax.grad(value))(points)
        bend = jnp.abs(slopes - slopes[0]).max(axis=1) / (jnp.abs(slopes[0]).max() + 1e-30)
        return jax.vmap(partial(_curvatures, target, row))(points) | {"bend": bend}

    def at_point(total: jax.Array, key: jax.Array) -> tuple[jax.Array, Tree]:
        keys = jax.random.split(key, model.n_posteriors + 1)
        each = jax.vmap(at_posterior, (0, None, 0))
        found = each(keys[1:], world.init(keys[0]), jnp.arange(model.n_posteriors))
        return total + found.pop("hessian")[:, 0], found

    zero = jnp.zeros((model.n_posteriors, model.density.dim, model.density.dim))
    total, found = jax.lax.scan(at_point, zero, jax.random.split(as_key(key), _POINTS))
    return found | {"information": total / _POINTS}


def _curvatures(target: Target, row: Tree, z: jax.Array) -> dict[str, jax.Array]:
    def energy(z: jax.Array, reward: Tree) -> jax.Array:
        return -target.log_likelihood(z, arrays.one_row(row | {"reward": reward}))[0]

    hessian = jax.hessian(energy)(z, row["reward"])
    of_likelihood = jnp.linalg.eigvalsh(hessian)
    of_prior = jnp.linalg.eigvalsh(-jax.hessian(target.log_prior)(z))
    trace = target._density.trace(target.params, z, row)[1]
    nu = jnp.full((), jnp.nan)
    if not any(trace[name]["fn"].support.is_discrete for name in target._density.likelihood_sites):
        flat, shaped = ravel_pytree(row["reward"])
        nu = jnp.linalg.eigvalsh(jax.hessian(lambda x: energy(z, shaped(x)))(flat))[0]
    extremes = {"m": of_likelihood[0], "L": of_likelihood[-1], "nu": nu, "prior": of_prior[0]}
    return extremes | {"hessian": hessian}


def _plot(sampled: xarray.Dataset) -> "Figure":
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    places = ["at the truth", "across the prior", "far beyond"]
    for axes, name, title in zip(panels, "mL", ("Least", "Greatest"), strict=True):
        values = sampled[name].values.reshape(-1, len(places))
        axes.boxplot([x[np.isfinite(x)] for x in values.T], whis=(0, 100), tick_labels=places)
        axes.set_yscale("asinh", linear_width=np.nanmedian(np.abs(sampled["L"][:, :, 0])) or 1)
        axes.set_title(f"{title} curvature of one row's log likelihood")
    return figure
