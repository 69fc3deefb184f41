"""Draws that are made for a user to look at. They leave the agent's posteriors as they are."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ppl_bandits._utils import _progress
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import health
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data import limits
from ppl_bandits.data.arms import Arms
from ppl_bandits.data.categories import Categories, Category
from ppl_bandits.data.frames import Columns
from ppl_bandits.langevin.problems import FATAL, NOT_OF_VALUES, VALUE_NOT_FINITE
from ppl_bandits.model import added_arms, levels, overflow
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.model.evaluator import Evaluator

if TYPE_CHECKING:
    import xarray

# The chains of `posterior` share a start, and drop this many draws to part company.
_PARTING_DRAWS = 20


class Draw(NamedTuple):
    """`z`, `info` and `values` have the leading axes (chain, draw). `faults` is by arm."""

    z: np.ndarray
    info: dict[str, Any]
    values: Any
    faults: np.ndarray


def chains_of_draws(
    bandit: Bandit, rng: np.random.Generator, request: Tree, chains: int, size: int
) -> Draw:
    blocks = list(bandit.fresh_draws(rng, chains, size))
    z, info = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *(block[:2] for block in blocks))
    values = bandit.evaluator.values_of_many(z, request)
    known = np.bitwise_or.reduce([block.faults for block in blocks])
    return Draw(z, info, values, health.faults_of(z, values, known))


def value_draws(
    arms: Arms,
    bandit: Bandit,
    rng: np.random.Generator,
    request: Tree,
    size: int,
    watched: np.ndarray,
    as_served: bool = False,
) -> np.ndarray:
    """Draws of the values, with 0 for removed arms. Only the `watched` ones' faults count.

    They follow the posterior, or if `as_served`, the law that decisions are drawn from.
    """
    return guarded_draws(arms, bandit, rng, request, size, watched, None, as_served)[0]


def guarded_draws(
    arms: Arms,
    bandit: Bandit,
    rng: np.random.Generator,
    request: Tree,
    size: int,
    watched: np.ndarray,
    require: str | None,
    as_served: bool = False,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The same, and the margin by which each arm meets any requirement in each draw."""
    limits.check_draws(size, len(arms))
    evaluator, present = bandit.evaluator, arms.present
    values, margins, faults = [], [], np.zeros(len(present), np.int32)
    cause: Callable[[], str] = str
    # A block at a time, so that the parameters behind the values are not all held at once.
    with _progress.showing("Drawing from the posterior"):
        draws = bandit.policy_draws if as_served else partial(bandit.fresh_draws, chains=1)
        for (z,), _, known in draws(rng, size=size, arms=present):
            values.append(evaluator.values_of_many(z, request, present))
            if require:
                margins.append(evaluator.margins(require, z, request, (), present))
            faults |= (own := health.faults_of(z, values[-1], known))
            if (own & FATAL).any():
                cause = partial(overflow.in_values, evaluator, z, request, present)
    faults = arms.spread(faults) * arms.mask(watched)
    health.report(faults, arms, advice=bandit.posteriors.advice, excused=NOT_OF_VALUES, cause=cause)
    return arms.spread(np.concatenate(values)), arms.spread(
        np.concatenate(margins)
    ) if require else None


def paired_draws(
    bandit: Bandit, rng: np.random.Generator, request: Tree, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draws of the parameters, and all arms' values under them."""
    limits.check_draws(size, bandit.model.n_posteriors * bandit.model.density.dim)
    drawn = chains_of_draws(bandit, rng, request, 1, size)
    return drawn.z[0], drawn.values[0]


def parameter_draws(
    setup: Setup, bandit: Bandit, rng: np.random.Generator, draws: int, chains: int
) -> Draw:
    model = bandit.model
    limits.check_draws(draws * chains, model.n_posteriors * model.density.dim + model.n_arms)
    request = {name: x for name, x in model.density.blank().items() if name in CONTEXTS}
    with _progress.showing("Drawing from the posterior"):
        *drawn, faults = chains_of_draws(bandit, rng, request, chains, _PARTING_DRAWS + draws)
    z, info, values = jax.tree.map(lambda x: x[:, _PARTING_DRAWS:], drawn)
    # Values in a made-up context mean nothing, and are neither checked nor returned.
    faults = faults & ~VALUE_NOT_FINITE if request else faults
    health.report(faults, setup.arms, advice=bandit.posteriors.advice, excused=0)
    return Draw(z, info, None if request else values, faults)


def labelled_tree(
    setup: Setup, bandit: Bandit, drawn: Draw, categories: Categories, columns: Columns
) -> "xarray.DataTree":
    """`as_tree`, with the categories' levels as coordinates."""
    tree = as_tree(setup, bandit, drawn)
    if categories:
        label = _with_features if setup.family else _with_levels
        tree["posterior"] = label(tree["posterior"].to_dataset(), bandit, categories, columns)  # type: ignore[assignment]
    return tree


def as_variable(name: str) -> str:
    """A DataTree reads a slash, which a scope puts in a name, as a path."""
    return name.replace("/", ".")


def _shown(category: Category) -> dict[str, int]:
    """The levels that have been met, and the last."""
    return category.codes | {category.other: category.room}


def _with_levels(
    draws: "xarray.Dataset", bandit: Bandit, categories: Categories, columns: Columns
) -> "xarray.Dataset":
    leading, sites = 2 if bandit.model.joint else 3, dict(draws.data_vars)
    for site, axes in levels.level_axes(bandit.evaluator.programs).items():
        if (name := as_variable(site)) not in sites:
            continue
        for axis, column in axes.items():
            own, shown, dimension = (
                sites[name],
                _shown(categories[column]),
                as_variable(column),
            )
            while dimension in sites or dimension in (*own.dims, "arm"):
                dimension += "_level"
            old = own.dims[leading + axis]
            own = own.isel({old: list(shown.values())}).rename({old: dimension})
            sites[name] = own.assign_coords({dimension: list(shown)})
    return type(draws)(sites, attrs=draws.attrs)


def _with_features(
    draws: "xarray.Dataset", bandit: Bandit, categories: Categories, columns: Columns
) -> "xarray.Dataset":
    """A family's weights, by the names of their columns and levels."""
    places: dict[str, int] = {}
    start = 0
    for column in columns["context"]:
        own = categories.get(column)
        named = {f"{column}={k}": x for k, x in _shown(own).items()} if own else {str(column): 0}
        places |= {name: start + place for name, place in named.items()}
        start += own.room + 1 if own else 1
    last = draws["weights"].dims[-1]
    found = draws.isel({last: list(places.values())}).rename({last: "feature"})
    return found.assign_coords(feature=list(places))


def as_tree(setup: Setup, bandit: Bandit, drawn: Draw) -> "xarray.DataTree":
    """Draws by the names of their sites and arms."""
    import arviz

    sites, stats = jax.tree.map(np.array, bandit.evaluator.sites(drawn.z)), drawn.info
    if bandit.model.joint:
        sites, stats = jax.tree.map(lambda x: x[:, :, 0], (sites, stats))
        dims = _arm_dimensions(bandit.evaluator, sites)
        if setup.indices is not None:
            sites |= {k: sites[k].take(setup.indices, axis=len(dims[k]) + 1) for k in dims}
    else:
        dims = {name: ["arm"] for name in (*sites, *stats)}
    if drawn.values is not None:
        sites["value"], dims["value"] = drawn.values, ["arm"]
    sites, dims = ({as_variable(name): x for name, x in d.items()} for d in (sites, dims))
    groups = {"posterior": sites} | ({"sample_stats": stats} if stats else {})
    return arviz.from_dict(groups, coords={"arm": setup.arms.coordinate()}, dims=dims)


def _arm_dimensions(evaluator: Evaluator, sites: Tree) -> dict[str, list[str]]:
    axes = added_arms.layout_of(evaluator.programs).axes
    return {
        name: [f"{as_variable(name)}_dim_{i}" for i in range(axes["value", name])] + ["arm"]
        for name in sites
        if ("value", name) in axes
    }
