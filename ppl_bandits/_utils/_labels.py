"""Matches whatever has one entry for each arm to the arms, by its labels if it carries any."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_bandits.errors import InputError

type Labels = tuple[Any, ...]


class Labelled(NamedTuple):
    """Entries that wait for the arms to be known. With no `labels`, they go by position."""

    labels: Labels | None
    entries: Any


def split(value: Any) -> Labelled:
    """A dict's keys, or the index of a pandas or xarray object unless it is 0, 1, 2 and so on."""
    if isinstance(value, Labelled):
        return value
    if isinstance(value, Mapping):
        return Labelled(tuple(value), list(value.values()))
    if getattr(value, "dims", None):
        index = value.indexes.get(value.dims[0], ())
    elif hasattr(value, "iloc"):
        index = value.index
    else:
        return Labelled(None, value)
    labels = tuple(index.tolist()) if len(index) else ()
    return Labelled(None if labels == tuple(range(len(labels))) else labels, value)


def _are_row_numbers(labels: Labels, arms: Sequence[Any]) -> bool:
    """Whether an index is only what sorting or sampling has left of a larger frame's."""
    names = {str(arm) for arm in arms}
    are_slots = list(arms) == list(range(len(arms)))
    if are_slots:
        return not set(labels) <= set(arms) and not {str(x) for x in labels} <= names
    is_numeric = all(isinstance(label, int) for label in labels)
    return (
        is_numeric and all(isinstance(arm, str) for arm in arms) and not names & {*map(str, labels)}
    )


def by_label(
    name: str, value: Any, wanted: Sequence[Any], arms: Sequence[Any] | None = None
) -> Any:
    """The entries for the arms `wanted`, in their order, or `value` itself if it has no labels.

    If `wanted` are only some of `arms`, there may be further entries, of any label.
    """
    labels, entries = split(value)
    is_index = hasattr(entries, "iloc")
    if labels is None or (
        is_index and not set(wanted) <= set(labels) and _are_row_numbers(labels, arms or wanted)
    ):
        return entries
    places = {label: place for place, label in enumerate(labels)}
    if len(places) < len(labels):
        twice = next(label for place, label in enumerate(labels) if places[label] != place)
        raise InputError(f"{name} has two entries for {twice!r}.")
    missing, known = [arm for arm in wanted if arm not in places], set(arms or wanted)
    unknown = [label for label in labels if label not in known]
    if missing or (unknown and arms is None):
        causes = [f"has no entry for {missing[0]!r}"] if missing else []
        if unknown:
            meant = difflib.get_close_matches(str(missing[:1] and missing[0]), map(str, unknown), 1)
            stray = next((label for label in unknown if str(label) in meant), unknown[0])
            causes.append(f"has one for {stray!r}, which is not an arm")
        raise InputError(
            f"{name} must have the arms as its keys or index, but {' and '.join(causes)}."
            + " To match it by position, pass its .to_numpy()." * is_index
        )
    order = [places[arm] for arm in wanted]
    if is_index:
        return entries.iloc[order].reset_index(drop=True)
    return [entries[i] for i in order] if isinstance(entries, list) else np.asarray(entries)[order]


def aligned(**given: Any) -> tuple[Labels | None, list[Any]]:
    """The labels of the first argument that has any, and all the arguments in that order."""
    labels = next((x for value in given.values() if (x := split(value).labels)), None)
    return labels, [
        split(value).entries if labels is None else by_label(name, value, labels)
        for name, value in given.items()
    ]
