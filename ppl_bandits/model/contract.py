"""The model contract: which arguments a bandit model takes, and what an arm is worth."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.errors import ModelError
from ppl_bandits.model import discrete, sites
from ppl_bandits.model.analysis import PROBE_ROWS, analyse, as_rows, shapes_of
from ppl_bandits.model.digest import Digest
from ppl_bandits.model.probe import probe
from ppl_bandits.model.target import Call, Density
from ppl_bandits.model.tracing import margins
from ppl_bandits.model.tracing.flow import outputs_reading

# The whole numbers that an agent adds to each row.
INDICES = ("arm", "position")
DATA_ARGUMENTS = ("reward", "context", "arm_context", *INDICES)
VALUE_ADVICE = 'Say what an arm is worth with numpyro.deterministic("value", ...).'
_SOURCES = {"value": 'The site "value"', "reward": 'The mean of the site "reward"'}


class ShapeError(ModelError):
    """The model does not run on rows of these shapes, though it may on others."""


@dataclass(frozen=True)
class BanditModel:
    """A user's function and the arguments that it is given.

    `levels` has the number of levels of each column that is a category.
    """

    function: Callable[..., Any]
    data_arguments: tuple[str, ...]
    optional: tuple[str, ...]
    n_arms: int | None
    levels: tuple[tuple[str, int], ...] = ()
    takes_levels: bool = False

    @property
    def joint(self) -> bool:
        return "arm" in self.data_arguments or "arm_context" in self.data_arguments

    def __call__(self, params: Tree, data: Tree) -> None:
        extra: dict[str, Any] = {} if self.n_arms is None else {"n_arms": self.n_arms}
        extra |= {"levels": dict(self.levels)} if self.takes_levels else {}
        self.function(**data, **params, **extra)


def read_signature(
    function: Callable[..., Any],
    n_arms: int,
    param_names: Collection[str],
    levels: tuple[tuple[str, int], ...] = (),
) -> BanditModel:
    if not callable(function):
        raise ModelError(f"The model must be a NumPyro function or a family, not {function!r}.")
    declared = {
        name: parameter
        for name, parameter in sites.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    # An arm may have a constant that is called its position.
    data = [name for name in DATA_ARGUMENTS if name != "position" or name not in param_names]
    reserved = (*data, "n_arms", *["levels"] * bool(levels))
    for name, parameter in declared.items():
        if parameter.default is parameter.empty and name not in (*reserved, *param_names):
            raise ModelError(
                f"The model requires an argument {name!r} that a bandit cannot supply. Rename it "
                f"to one of {', '.join(reserved)}; give it a default; or pass it in arm_params."
                + " An agent supplies `levels` only if it has categories."
                * (name == "levels")
            )
    for name in param_names:
        if name in reserved or name not in declared:
            raise ModelError(
                f"arm_params has the key {name!r}, but its keys must be arguments of the model "
                f"other than {', '.join(reserved)}."
            )
    if "reward" not in declared:
        raise ModelError("The model needs an argument named 'reward' that holds the outcomes.")
    return BanditModel(
        function=function,
        data_arguments=tuple(name for name in data if name in declared),
        optional=tuple(name for name, p in declared.items() if p.default is not p.empty),
        n_arms=n_arms if "n_arms" in declared else None,
        levels=levels,
        takes_levels=bool(levels) and "levels" in declared,
    )


def bind(
    model: BanditModel,
    params: Tree,
    seen: Tree,
    known: Density | None = None,
    trusted: bool = False,
) -> Density:
    """A model's density, given one posterior's `params` and some rows. `check_rows` comes next.

    `known` is the density on earlier rows, which stands if these are as it stores them. A `trusted`
    model is one of the package's own, which read no outside variable.
    """
    if known is not None:
        known.refuse_if_changed()
        if _has_shapes(seen, known.row):
            return known
    shapes = tuple(shapes_of(params).items())
    latest = _latest_densities(model, shapes, trusted, jnp.result_type(float))
    for density in latest:
        if _has_shapes(seen, density.row) and not density.has_changed():
            return density
    try:
        density = analyse(model, params, _storage_types(model, params, seen))
    except sites.Enumerated:
        summed = discrete.SummedOut(model)
        density = analyse(summed, params, _storage_types(summed, params, seen))
    _check_dependencies(density, params)
    if not trusted:
        latents = {
            k: jax.ShapeDtypeStruct(x, jnp.result_type(float)) for k, x in density.latent_shapes
        }
        digest = Digest.of(model, dict(shapes), as_rows(density.row, 1), latents)
        density = replace(density, digest=digest)
    latest[:] = [density]
    return density


@lru_cache(256)
def _latest_densities(*key: Any) -> list[Density]:
    """A place for the one that was last made, which saves further agents most of their tracing."""
    return []


def _has_shapes(seen: Tree, row: Tree) -> bool:
    def forms(tree: Tree, leading: int) -> Tree:
        return jax.tree.map(lambda x: x.shape[leading:], tree)

    # Whether a column must hold integers depends on the first rows.
    kinds = {x.dtype.kind for name in row.keys() - INDICES for x in jax.tree.leaves(row[name])}
    return kinds == {"f"} and forms(seen, 1) == forms(row, 0)


def check_rows(density: Density, params: Tree, seen: Tree, n_arms: int) -> Density:
    """The density, once the rows `seen` have shown which of its terms repeat for each row."""
    with np.errstate(all="ignore"):
        seen = jax.tree.map(lambda x, to: np.nan_to_num(x).astype(to.dtype), seen, density.row)
    return probe(density, params, seen, {"arm": n_arms})


def value(density: Density, params: Tree, z: jax.Array, row: Tree) -> jax.Array:
    """What the arm and context in `row` are worth under the parameters `z`."""
    _, trace = density.trace(params, z, row)
    latents = {name: trace[name]["value"] for name, _ in density.latent_shapes}
    name = _source_of_value(density, params, row, trace)
    try:
        if name not in trace:
            run_on = partial(_plain_run, density, params, row)
            worth = discrete.expected_value(run_on, row["reward"], latents, name)
        else:
            worth = trace[name]["value"] if name == "value" else trace[name]["fn"].mean
    except NotImplementedError:
        raise ModelError(f'The site "reward" has no mean. {VALUE_ADVICE}') from None
    if jnp.size(worth) != 1:
        raise ModelError(
            f"{_SOURCES[name]} has shape {jnp.shape(worth)} for one row, but must be a scalar or "
            f"have one entry a row (in a joint model, index it with [arm]). {VALUE_ADVICE}"
        )
    return jnp.asarray(worth, z.dtype).reshape(())


def advice_on_value(density: Density, params: Tree) -> str:
    """For a model whose value is not finite."""
    row = density.placeholder()
    trace = density.trace(params, jnp.zeros(density.dim), row)[1]
    if _source_of_value(density, params, row, trace) == "value":
        return 'Check the site "value", and any constants and context that it reads.'
    return f"Ordinal, categorical and some heavy-tailed rewards have no mean. {VALUE_ADVICE}"


def _source_of_value(density: Density, params: Tree, row: Tree, trace: dict[str, Any]) -> str:
    types = {name: site["type"] for name, site in trace.items()}
    if isinstance(density.call, discrete.SummedOut):
        latents = {name: trace[name]["value"] for name, _ in density.latent_shapes}
        types = discrete.site_types(_plain_run(density, params, row, row["reward"]), latents)
    if types.get("value") == "deterministic":
        return "value"
    if types.get("reward") == "sample":
        return "reward"
    raise ModelError(f'The model has neither a "value" nor a "reward" site. {VALUE_ADVICE}')


def _plain_run(density: Density, params: Tree, row: Tree, reward: Tree) -> sites.Run:
    """The user's model, in which nothing is summed out."""
    plain = replace(density, call=discrete.as_written(density.call), digest=None)
    return plain.on_row(params, row | {"reward": reward})


def requirement(density: Density, name: str, params: Tree, z: jax.Array, row: Tree) -> jax.Array:
    """Whether the arm and context in `row` meet the requirement in the site `name`."""
    trace = density.trace(params, z, row)[1]
    if (site := trace.get(name)) is None or site["type"] != "deterministic":
        listed = [key for key, x in trace.items() if x["type"] == "deterministic"]
        raise ModelError(
            f"require names {name!r}, but the model's deterministic sites are {listed}. Add one, "
            f"as in numpyro.deterministic({name!r}, refund_rate < 0.05). A family has none."
        )
    if (holds := jnp.asarray(site["value"])).dtype != bool or holds.size != 1:
        raise ModelError(
            f"The site {name!r} must be true or false, with at most one entry a row, but for one "
            f"row it has shape {holds.shape} and type {holds.dtype}."
        )
    return holds.reshape(())


def margin(density: Density, name: str, params: Tree, z: jax.Array, row: Tree) -> jax.Array:
    """By how much they meet it. That is above 0 just where they do."""
    return margins.margin(lambda z, p, row: requirement(density, name, p, z, row), z, params, row)


def check_requirement(density: Density, name: str, params: Tree) -> None:
    def holds(reward: Tree, row: Tree, params: Tree, z: jax.Array) -> jax.Array:
        return requirement(density, name, params, z, row | {"reward": reward})

    z = jax.ShapeDtypeStruct((density.dim,), jnp.result_type(float))
    if outputs_reading(holds, density.row["reward"], density.row, params, z):
        raise ModelError(f"The site {name!r} depends on 'reward', which no decision knows.")


def _check_dependencies(density: Density, params: Tree) -> None:
    def outputs(reward: Tree, row: Tree, params: Tree, z: jax.Array) -> tuple[Tree, jax.Array]:
        row = row | {"reward": reward}
        return density.trace(params, z, row)[0], value(density, params, z, row)

    z = jax.ShapeDtypeStruct((density.dim,), jnp.result_type(float))
    terms, worth = outputs_reading(outputs, density.row["reward"], density.row, params, z)
    if not any(terms.values()):
        raise ModelError("No site of the model reads 'reward'. Observe it with obs=reward.")
    if worth:
        raise ModelError(
            "The arm's value depends on 'reward', which is not known when an arm is chosen. "
            f"{VALUE_ADVICE} Compute it from the parameters and the context alone."
        )


def _storage_types(model: Call, params: Tree, seen: Tree) -> Tree:
    """The shape and type of one row: floats, except where the model needs integers or booleans.

    A first reward of 1 must not make a later 0.5 unstorable, yet an index must stay an integer.
    """
    paths, columns = zip(*jax.tree.leaves_with_path(seen), strict=True)
    coded = dict(getattr(getattr(model, "model", model), "levels", ()))
    are_codes = [
        path[0].key in INDICES
        or (path[0].key != "reward" and path[-1].key in coded and len(path) == 2)
        for path in paths
    ]

    def row_of(types: list[Any]) -> Tree:
        leaves = [
            jax.ShapeDtypeStruct(column.shape[1:], jnp.result_type(int if is_code else kind))
            for is_code, column, kind in zip(are_codes, columns, types, strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(seen), leaves)

    def terms(params: Tree, data: Tree) -> Tree:
        run = partial(model, params, data)
        return sites.log_terms(run, sites.central_latents(run))[0]

    def failure(types: list[Any]) -> Exception | None:
        try:
            for size in (1, PROBE_ROWS):
                jax.eval_shape(terms, params, as_rows(row_of(types), size))
        except ModelError:
            raise
        except Exception as error:
            return error
        return None

    floats = [float] * len(columns)
    if (error := failure(floats)) is None:
        return row_of(floats)
    given = [{"b": bool, "f": float}.get(column.dtype.kind, int) for column in columns]
    whole = [int if np.array_equal(column, np.round(column * 1.0)) else float for column in columns]
    for types in (given, whole):
        if failure(types) is None:
            for i, kind in enumerate(types):
                if kind is not float and failure([*types[:i], float, *types[i + 1 :]]) is None:
                    types[i] = float
            return row_of(types)
    shapes = jax.tree.map(lambda column: str(column.shape[1:]), seen)
    raise ShapeError(
        f"The model failed on rows of shapes {shapes} with {type(error).__name__}: "
        f"{str(error).partition(chr(10))[0]}\nIt must be traceable by JAX. If the shapes are "
        "wrong, as they are for a dict of outcomes before any is seen, show one row with "
        "example={'reward': ..., 'context': ...}."
    ) from error
