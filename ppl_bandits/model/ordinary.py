"""Finds the rows in an ordinary NumPyro model, whose arguments may have any names."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.errors import ModelError, SamplerWarning
from ppl_bandits.model.analysis import analyse
from ppl_bandits.model.discrete import SummedOut
from ppl_bandits.model.probe import probe
from ppl_bandits.model.sites import Enumerated, signature
from ppl_bandits.model.target import Density, Target

_WORTH_BATCHING = 512


@dataclass(frozen=True, eq=False)
class _Call:
    """Runs the model with some of its arguments replaced by a few rows."""

    model: Callable[..., Any]
    bound: inspect.BoundArguments
    sizes: tuple[str, ...]

    def __call__(self, params: Tree, data: Tree) -> None:
        size = len(jax.tree.leaves(data)[0])
        given = self.bound.arguments | dict.fromkeys(self.sizes, size)
        given |= {name: value for name, value in data.items() if name in given}
        bound = inspect.BoundArguments(self.bound.signature, given)  # type: ignore[arg-type]
        self.model(*bound.args, **bound.kwargs)


@dataclass(frozen=True)
class Split:
    """Which arguments hold rows, and which integers count them. With none, all is prior."""

    rows: tuple[str, ...] = ()
    sizes: tuple[str, ...] = ()
    likelihood_sites: frozenset[str] = frozenset()


def bind(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    return signature(model).bind(*args, **(kwargs or {}))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in "biuf"


def _length(value: Any) -> int | None:
    """The shared length of the arrays in an argument, if it holds nothing else."""
    leaves = jax.tree.leaves(value)
    lengths = {len(leaf) if is_array(leaf) and leaf.ndim else None for leaf in leaves}
    return lengths.pop() if len(lengths) == 1 else None


def _density(model: Callable[..., Any], bound: Any, split: Split) -> tuple[Density, Tree]:
    data = {name: bound.arguments[name] for name in split.rows} or {"": np.zeros(1)}
    row = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)), data
    )
    call = _Call(model, bound, split.sizes)
    try:
        return analyse(call, {}, row), data
    except Enumerated:
        return analyse(SummedOut(call), {}, row), data


def posterior(model: Callable[..., Any], bound: Any, split: Split) -> tuple[Target, Tree]:
    density, data = _density(model, bound, split)
    density = replace(density, likelihood_sites=split.likelihood_sites)
    return Target(density, {}, jax.dtypes.canonicalize_dtype(float).type(1)), data


def find_split(model: Callable[..., Any], bound: Any, names: Sequence[str] | None) -> Split:
    """The arguments over which the likelihood is a sum of independent rows."""
    lengths = {name: n for name, value in bound.arguments.items() if (n := _length(value))}
    if names is not None:
        if not set(names) <= set(lengths) or len({lengths[name] for name in names}) != 1:
            raise ModelError(
                f"rows={names!r} must name array arguments of one length. "
                f"The arrays given and their lengths are {lengths}."
            )
        return _verified(model, bound, tuple(names), lengths[names[0]])

    found, refusals = [], []
    for length in sorted(set(lengths.values()), reverse=True):
        group = tuple(name for name, n in lengths.items() if n == length)
        try:
            found.append(_verified(model, bound, group, length))
        except ModelError as error:
            refusals.append((length, group, error))
    if len(found) > 1:
        options = " or ".join(f"rows={split.rows!r}" for split in found)
        raise ModelError(f"Several groups of arguments could be the rows. Choose one: {options}.")
    if not found and refusals and refusals[0][0] > _WORTH_BATCHING:
        # A model that cannot be sampled at all is refused, with no warning about its rows.
        _density(model, bound, Split())
        _, group, reason = refusals[0]
        warnings.warn(
            f"SGLD cannot split {group} into rows, so every gradient reads all the data. If only "
            f"some of them hold rows, name those with rows=; if none do, use ULA. {reason}",
            SamplerWarning,
            stacklevel=2,
        )
    return found[0] if found else Split()


def _verified(model: Callable[..., Any], bound: Any, rows: tuple[str, ...], length: int) -> Split:
    counting = tuple(
        name
        for name, value in bound.arguments.items()
        if isinstance(value, Integral) and int(value) == length
    )
    refusal = ModelError(f"No site of the model reads {rows}.")
    # An integer may equal the number of rows by chance, so first try leaving it alone.
    for sizes in dict.fromkeys([(), counting]):
        try:
            density, data = _density(model, bound, Split(rows, sizes))
            density = probe(density, {}, data, {})
            if density.likelihood_sites:
                return Split(rows, sizes, density.likelihood_sites)
        except ModelError as error:
            refusal = error
        except Exception as error:
            refusal = ModelError(f"The model fails on a few rows of {rows}: {error!r:.300}")
    raise refusal
