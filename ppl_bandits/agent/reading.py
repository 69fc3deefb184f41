"""From the arguments of a call to rows and requests, and an experiment that is ready for them.

A request has one `context`, and an `arm_context` for every arm.
"""

import warnings
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import rounding
from ppl_bandits.agent.drawing import Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data import arrays, frames, limits, plain
from ppl_bandits.data.categories import Categories, known_codes, with_codes
from ppl_bandits.errors import InputError

_CHECKED_AT_ONCE = 2**18


def _arrays(now: Experiment, given: dict[str, Any]) -> tuple[Experiment, dict[str, Tree]]:
    """Only rows keep their new levels. A request's get codes that no row has yet."""
    for name, value in given.items():
        if isinstance(value, Mapping) and name not in now.columns:
            now = _with_columns(now, name, value)
    chosen = {name: frames.picked(name, value, now.columns) for name, value in given.items()}
    if now.categories:
        known, chosen, left_out = with_codes(now.categories, chosen, now.setup.family is not None)
        if "reward" in given:
            now = now._replace(categories=_warned_of(known, left_out))
    return now, arrays.gather(now.setup.model, **chosen)


def _with_columns(now: Experiment, name: str, first: Mapping[Any, Any]) -> Experiment:
    """A model that reads its columns by name may be given others, such as a user's id."""
    faults = {}
    if name != "reward" and now.bandit is None and now.setup.family is None:
        for key in first.keys() - now.categories.keys():
            try:
                arrays.as_arrays(f"{name}[{key!r}]", first[key])
            except InputError as error:
                faults[key] = str(error)
    kept = tuple(key for key in first if key not in faults) or tuple(first)
    set_aside = (*now.set_aside, *sorted(faults.values()))
    return now._replace(columns={**now.columns, name: kept}, set_aside=set_aside)


def _warned_of(categories: Categories, left_out: dict[str, str]) -> Categories:
    """A category that has run out of room says so once."""
    for column, level in left_out.items():
        warnings.warn(
            f"{column!r} has room for {categories[column].room:,} levels, so {level!r:.80} and "
            "every later new level share the last one. Give it more room in categories.",
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )
    return {k: x._replace(learns=False) if k in left_out else x for k, x in categories.items()}


def _as_stored(now: Experiment, data: dict[str, Tree]) -> dict[str, Tree]:
    # The first data may have columns that the model has since shown it does not read.
    data = {name: frames.picked(name, x, now.columns) for name, x in data.items()}
    return frames.as_stored(data, now.stored, now.columns)


def as_plain(now: Experiment, given: dict[str, Any]) -> dict[str, Tree] | None:
    """Plain data, if the agent is ready for them as it is. Only a row keeps all its digits."""
    bandit = now.bandit
    if (
        bandit is None
        or bandit.posteriors is None
        or ("reward" in given and not (bandit.history.total or now.knows_rewards))
    ):
        return None
    if now.categories:
        if (context := known_codes(now.categories, given["context"])) is None or now.setup.family:
            return None
        given = given | {"context": context}
    return plain.read(bandit.evaluator.row, now.columns, given)


def batch_of_one(now: Experiment, given: dict[str, Any]) -> dict[str, Tree] | None:
    """The same for a batch, if it has one entry."""
    entries = plain.only_entries(given)
    return entries and as_plain(now, entries)


def one_row(now: Experiment, **given: Any) -> tuple[Experiment, dict[str, Tree]]:
    now, data = _arrays(now, {k: frames.of_one_row(k, value) for k, value in given.items()})
    data = arrays.one_row(data)
    now = now.ready(data)
    return now, _as_stored(now, data)


def rows(now: Experiment, size: int, **given: Any) -> tuple[Experiment, dict[str, Tree]]:
    now = now if size else now._replace(categories={})
    now, data = _arrays(now, {k: frames.of_rows(k, value) for k, value in given.items()})
    for name, value in data.items():
        arrays.check_length(name, value, size, "entry of arms")
    if not size:
        return now, data
    now = now.ready(data)
    limits.check_rows(now.size + size, now.stored)
    return now, _as_stored(now, data)


def request(
    now: Experiment, context: Any, arm_context: Any, candidates: np.ndarray | None = None
) -> tuple[Experiment, Tree]:
    if arm_context is None and (found := as_plain(now, {"context": context})) is not None:
        return now, _in_range(now, found)
    candidates = now.setup.arms.present if candidates is None else candidates
    now, data = _requested(now, frames.of_one_row("context", context), arm_context, candidates)
    arrays.check_length("arm_context", data.get("arm_context"), len(candidates), "candidate")
    now, checked = _checked(now, arrays.one_row(data), candidates)
    return now, _in_range(now, jax.tree.map(itemgetter(0), checked))


def _in_range(now: Experiment, request: Tree) -> Tree:
    if request and (found := now.running.evaluator.stray_request(request)):
        arrays.refuse_stray(found, 1)
    return request


def requests(
    now: Experiment,
    contexts: Any,
    arm_context: Any,
    size: int | None,
    candidates: np.ndarray,
    are_decisions: bool = True,
) -> tuple[Experiment, Requests]:
    is_one = type(size) is int and size == 1 if contexts is None else size is None
    if (
        is_one
        and arm_context is None
        and (one := batch_of_one(now, {"context": contexts})) is not None
    ):
        return now, Requests({}, each(lambda x: x[None], _in_range(now, one)), 1)
    now, data = _requested(now, frames.of_rows("contexts", contexts), arm_context, candidates)
    if size is None and "context" in data:
        size = next(iter(jax.tree.leaves(data["context"])[0].shape), 1)
    varies = "arm_context" in data and _is_by_request(now, data["arm_context"], size, candidates)
    if size is None and not varies:
        raise InputError("Say how many decisions to make: with contexts, one for each, or size.")
    size = len(jax.tree.leaves(data["arm_context"])[0]) if size is None else size
    size = _options.whole_number("size", size, 0)
    limits.check_draws(size, 8 if are_decisions else 1, "decisions")
    arrays.check_length("contexts", data.get("context"), size, "decision")
    if not size:
        return now, Requests({}, {}, 0)
    if "arm_context" in data:
        offered = data["arm_context"] if varies else arrays.one_row(data["arm_context"])
        arrays.check_length("arm_context", offered, size if varies else 1, "decision")
        first = jax.tree.map(itemgetter(0), offered)
        arrays.check_length("arm_context", first, len(candidates), "candidate")
        data["arm_context"] = offered
    now, varying = _checked(now, data, candidates)
    shared = (
        {} if varies or "arm_context" not in data else {"arm_context": varying.pop("arm_context")}
    )
    found, evaluator = (
        Requests(jax.tree.map(itemgetter(0), shared), varying, size),
        now.running.evaluator,
    )
    block = max(_CHECKED_AT_ONCE // len(now.setup.arms), 1) if varying else size
    for start in range(0, size, block):
        part = found.part(start, start + block if varying else 1)
        if stray := evaluator.stray_request(part.over_draws(), part.size, 1):
            raise arrays.RowError(stray[1], start + stray[0], size)
    return now, found


def _requested(
    now: Experiment, context: Any, arm_context: Any, candidates: np.ndarray
) -> tuple[Experiment, dict[str, Tree]]:
    if arm_context is not None:
        arms = now.setup.arms
        arm_context = frames.of_candidates(arm_context, arms.at(candidates), arms.labels)
    return _arrays(now, {"context": context, "arm_context": arm_context})


def _is_by_request(now: Experiment, given: Tree, size: int | None, candidates: np.ndarray) -> bool:
    """Whether `arm_context` has an axis of requests before that of the candidates."""
    if now.bandit is not None and "arm_context" in (stored := now.stored):
        arranged = _as_stored(now, {"arm_context": given})["arm_context"]
        return (
            jax.tree.leaves(arranged)[0].ndim > jax.tree.leaves(stored["arm_context"])[0].ndim + 1
        )
    # Until shapes are known, a named column is taken to hold numbers, and an array vectors.
    shape = min((leaf.shape for leaf in jax.tree.leaves(given)), key=len)
    by_shape = size != len(candidates) and shape == (size, len(candidates))
    return len(shape) > (1 if isinstance(given, dict) else 2) or by_shape


def _checked(
    now: Experiment, data: dict[str, Tree], candidates: np.ndarray
) -> tuple[Experiment, Tree]:
    first = {"context": itemgetter(slice(1)), "arm_context": itemgetter((slice(1), 0))}
    now = now.ready({name: jax.tree.map(first[name], value) for name, value in data.items()})
    data, evaluator = _as_stored(now, data), now.running.evaluator
    flat = dict(data)
    if "arm_context" in data:
        flat["arm_context"] = each(lambda x: x.reshape(-1, *x.shape[2:]), data["arm_context"])
    checked = arrays.check_contexts(flat, evaluator)
    if not now.size:
        # Later on, the rows show what rounding does to such contexts.
        own = arrays.with_digits(*(each(itemgetter(slice(1)), x) for x in (checked, flat)))
        rounding.check_request(now.setup, now.streams.entropy, now.running, own)
    if "arm_context" not in data:
        return now, checked
    # An arm that is no candidate borrows the first one's features; its value is not used.
    spread = np.zeros(len(now.setup.arms), int)
    spread[candidates] = np.arange(len(candidates))
    checked["arm_context"] = jax.tree.map(
        lambda x: x.reshape(-1, len(candidates), *x.shape[1:])[:, spread], checked["arm_context"]
    )
    return now, checked
