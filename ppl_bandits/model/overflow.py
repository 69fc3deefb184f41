"""Finds the features whose size makes a model overflow, by trying it with them made small."""

from collections.abc import Callable

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model.columns import name_of
from ppl_bandits.model.evaluator import Evaluator

_MOST_NAMED = 3
_DRAWS_TRIED = 32


def too_large(request: Tree, is_finite: Callable[[Tree], bool]) -> str:
    """A sentence on the entries of one request that keep it from being finite, or "" if none do."""
    leaves, structure = jax.tree.flatten_with_path(request)
    given = [np.asarray(x) for _, x in leaves]
    tried = [np.array(x.clip(-1, 1) if x.dtype.kind == "f" else x) for x in given]
    if not is_finite(jax.tree.unflatten(structure, tried)):
        return ""
    large = [
        (abs(x[place]), leaf, place)
        for leaf, x in enumerate(given)
        for place in map(tuple, np.argwhere(abs(1.0 * x) > abs(1.0 * tried[leaf])).tolist())
    ]
    # They are put back from the smallest up, and each that then overflows is left small.
    named: list[str] = []
    for _, leaf, place in sorted(large):
        small, tried[leaf][place] = tried[leaf][place], given[leaf][place]
        if not is_finite(jax.tree.unflatten(structure, tried)):
            tried[leaf][place] = small
            named.insert(
                0, f"{name_of(leaves[leaf][0])}{list(place) or ''} = {given[leaf][place]:g}"
            )
    if not named:
        return ""
    return (
        f"The model overflows on {' and '.join(named[:_MOST_NAMED])}. Rescale each such column to "
        "a size of about 1, or give its weight a prior that is narrow enough for it."
    )


def in_values(evaluator: Evaluator, z: np.ndarray, requests: Tree, arms: np.ndarray | None) -> str:
    """The same for the values of some `arms` under the draws `z`, with any number of requests."""

    def largest(column: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
        rows = np.reshape(column, (-1, *like.shape))
        places = np.nan_to_num(abs(1.0 * rows)).argmax(axis=0, keepdims=True)
        return np.take_along_axis(rows, places, 0)[0]

    def finite(z: np.ndarray, request: Tree) -> np.ndarray:
        if "arm_context" in request:
            for_all = (evaluator.model.n_arms,)
            own = jax.tree.map(
                lambda x: np.broadcast_to(x, for_all + x.shape), request["arm_context"]
            )
            request = request | {"arm_context": own}
        return np.isfinite(evaluator.values_of_many(z, request, arms)).all(axis=-1)

    request = {name: jax.tree.map(largest, x, evaluator.row[name]) for name, x in requests.items()}
    z = z.reshape(-1, *z.shape[-2:])
    # A sampler that has diverged leaves no draws, so points near the prior's middle stand in.
    near = evaluator.centres[: z.shape[1]] + np.random.default_rng(0).normal(0, 0.1, z.shape)
    z = np.where(np.isfinite(z), z, near.astype(z.dtype))
    if not len(z := z[~finite(z, request)][:_DRAWS_TRIED]):
        return ""
    return too_large(request, lambda request: bool(finite(z, request).all()))
