"""Data whose columns have names: dicts, lists of dicts, and pandas, Polars or Arrow frames.

A model may read them as a dict (`context["age"]`) or as one vector (`context @ w`). Either way the
first names seen are remembered, and later data are matched to them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from ppl_bandits._utils._labels import by_label
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data.arms import Label
from ppl_bandits.data.exact import unrounded
from ppl_bandits.errors import InputError

type Columns = Mapping[str, tuple[Any, ...]]


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def _is_arrow(frame: Any) -> bool:
    # Of the type, since pandas has an attribute for each column.
    return hasattr(type(frame), "column_names")


def names_of(frame: Any) -> list[Any]:
    return list(map(_as_name, frame.column_names if _is_arrow(frame) else frame.columns))


def column_at(frame: Any, place: int) -> Any:
    if _is_arrow(frame):
        return unrounded(frame.column(place))
    return unrounded(getattr(frame, "iloc", frame)[:, place])


def _as_name(key: Any) -> Any:
    """A name that a saved agent can hold. One such as a date or an interval becomes its text."""
    if isinstance(key, tuple):
        return tuple(map(_as_name, key))
    key = key.item() if isinstance(key, np.number | np.bool_) else key
    return key if isinstance(key, str | int | float | None) else str(key)


def _has_named_entries(value: Any) -> bool:
    """Whether it is a pandas object whose index is made of names, as a frame's row is."""
    index: Any = getattr(value, "index", None)
    is_named = getattr(index, "inferred_type", None) == "string" or hasattr(index, "levels")
    return is_named and len(index) > 0


def of_rows(name: str, value: Any) -> Any:
    """Rows with named columns as a dict of columns. Anything else is left as it is."""
    if _is_frame(value):
        names = names_of(value)
        if len(set(names)) < len(names):
            raise InputError(f"{name} has two columns of one name: {names!r:.200}.")
        return {key: column_at(value, place) for place, key in enumerate(names)}
    if isinstance(value, Mapping) and any(type(key) is not str for key in value):
        return {_as_name(key): column for key, column in value.items()}
    if not isinstance(value, list | tuple) or not value or type(value[0]) in (int, float):
        return value
    if not isinstance(_of_entry(name, value[0]), Mapping):
        return value
    rows = [_of_entry(name, entry) for entry in value]
    for place, row in enumerate(rows):
        if not isinstance(row, Mapping) or row.keys() != rows[0].keys():
            raise InputError(f"Row {place}: {name} {row!r:.200} lacks the first row's keys.")
    return {key: [row[key] for row in rows] for key in rows[0]}


def _of_entry(name: str, entry: Any) -> Any:
    return of_rows(name, entry) if _is_frame(entry) else of_one_row(name, entry)


def of_one_row(name: str, value: Any) -> Any:
    if _is_frame(value):
        if len(value) != 1:
            raise InputError(
                f"{name} must be one row, but the frame has {len(value)}. "
                "For many, use select_batch or update_batch."
            )
        return {key: np.asarray(column)[0] for key, column in of_rows(name, value).items()}
    return of_rows(name, dict(value.items()) if _has_named_entries(value) else value)


def of_candidates(value: Any, wanted: Sequence[Label], arms: Sequence[Label]) -> Any:
    """`arm_context` in the order of the candidates, wherever a part of it is labelled by arm."""

    def ordered(part: Any) -> Any:
        if isinstance(part, Mapping) and not any(arm in part for arm in wanted):
            return {key: ordered(column) for key, column in part.items()}
        if isinstance(part, list | tuple) and part and _is_frame(part[0]):
            return list(map(ordered, part))
        return by_label("arm_context", part, wanted, arms)

    return of_rows("arm_context", ordered(value))


def picked(name: str, value: Any, columns: Columns) -> Any:
    """Only the remembered columns, so that others may hold anything."""
    if not isinstance(value, Mapping) or name not in columns:
        return value
    if missing := [key for key in columns[name] if key not in value]:
        raise InputError(
            f"{name} lacks {missing[0]!r}. It must have the keys {sorted(columns[name], key=str)}, "
            f"as it had first, but has {list(value)!r:.200}."
        )
    return {key: value[key] for key in columns[name]}


def _can_stack(value: Tree) -> bool:
    if not isinstance(value, dict) or any(isinstance(entry, dict) for entry in value.values()):
        return False
    return len({entry.shape for entry in value.values()}) == 1


def _stacked(value: dict[Any, np.ndarray], names: tuple[Any, ...]) -> np.ndarray:
    return np.stack([value[key] for key in names], axis=-1)


def layouts(
    rows: dict[str, Tree], columns: Columns, coded: Collection[str] = ()
) -> Iterator[dict[str, Tree]]:
    """The forms in which a model might take these rows, beginning with the one they came in.

    A `coded` column is never part of a vector, where its codes would pass for numbers.
    """

    def forms(name: str, value: Tree) -> list[Tree]:
        if name not in columns or not _can_stack(value):
            return [value]
        vector = _stacked(value, columns[name])
        if vector.ndim != 2:
            return [value]
        if name != "reward" and any(key in coded for key in value):
            return [value] if len(value) > 1 else [value, vector[:, 0]]
        if vector.shape[1] > 1:
            return [value, vector]
        return [value, vector[:, 0]] if name == "reward" else [value, vector, vector[:, 0]]

    for chosen in product(*map(forms, rows, rows.values())):
        yield dict(zip(rows, chosen, strict=True))


def as_stored(data: dict[str, Tree], stored: Tree, columns: Columns) -> dict[str, Tree]:
    """Named columns side by side, wherever the model takes a vector."""

    def arrange(name: str, value: Tree) -> Tree:
        shape = getattr(stored.get(name), "shape", None)
        if name not in columns or not _can_stack(value):
            return value
        if shape == (len(value),):
            return _stacked(value, columns[name])
        return next(iter(value.values())) if shape == () and len(value) == 1 else value

    return {name: arrange(name, value) for name, value in data.items()}
