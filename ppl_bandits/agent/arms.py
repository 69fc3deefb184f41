"""Arms' labels, and the constants that each arm has."""

import difflib
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import jax
import numpy as np

from ppl_bandits import _options

type Label = str | int


class Arms:
    def __init__(self, arms: int | Iterable[Label]) -> None:
        if isinstance(arms, Integral):
            arms = range(_options.whole_number("arms", arms))
        if isinstance(arms, str | set) or not isinstance(arms, Iterable):
            raise TypeError(f"arms must be a count or a list of labels, not {arms!r}.")
        self.labels: tuple[Label, ...] = tuple(as_list(arms))
        self._indices: dict[Any, int] = {}
        if not self.labels:
            raise ValueError("arms is empty: a bandit needs at least one.")
        for index, label in enumerate(self.labels):
            if isinstance(label, bool) or not isinstance(label, str | int):
                raise TypeError(f"An arm's label must be a string or an integer, not {label!r}.")
            if self._indices.setdefault(label, index) != index:
                raise ValueError(f"The label {label!r} is given to two arms.")

    def __len__(self) -> int:
        return len(self.labels)

    def indices(self, labels: list[Any], in_rows: bool = False) -> np.ndarray:
        found = [
            self._indices.get(x, -1) if isinstance(x, str | int | float) else -1 for x in labels
        ]
        if -1 in found:
            row = found.index(-1)
            close = difflib.get_close_matches(str(labels[row]), map(str, self.labels), n=1)
            guess = next((repr(x) for x in self.labels if str(x) in close), None)
            hint = f"Did you mean {guess}?" if guess else f"The arms are {self.named()}."
            where = f"Row {row}: " if in_rows else ""
            raise ValueError(f"{where}{labels[row]!r} is not an arm. {hint}")
        return np.array(found, np.int32)

    def coordinate(self) -> list[Label]:
        """The labels for an xarray axis, which a file can hold only if they are of one type."""
        mixed = len({isinstance(label, str) for label in self.labels}) > 1
        return [str(label) if mixed else label for label in self.labels]

    def candidates(self, among: Iterable[Label] | None) -> np.ndarray:
        if among is None:
            return np.arange(len(self))
        indices = self.indices(as_list(among))
        if not len(indices):
            raise ValueError("among is empty, so no arm can be chosen.")
        if len(set(indices)) < len(indices):
            raise ValueError(f"among names an arm twice: {among!r:.200}.")
        return indices

    def named(self, chosen: np.ndarray | None = None) -> str:
        """The labels, or those that a boolean array picks, as a short list in words."""
        labels = [x for i, x in enumerate(self.labels) if chosen is None or chosen[i]]
        more = f" and {len(labels) - 8} more" if len(labels) > 8 else ""
        return ", ".join(map(repr, labels[:8])) + more

    def one_each(self, name: str, values: Any) -> np.ndarray:
        """An array with an entry for each arm, from a sequence or a dict by label."""
        if isinstance(values, Mapping):
            if set(values) != set(self.labels):
                raise ValueError(
                    f"{name} must have the arms ({self.named()}) as its keys, not {list(values)}."
                )
            values = [values[label] for label in self.labels]
        _options.finite(name, values)
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or array.shape[:1] != (len(self),):
            raise ValueError(
                f"{name} must have a numeric entry for each of the {len(self)} arms, "
                f"but has shape {array.shape} and type {array.dtype}."
            )
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def as_list(labels: Any) -> list[Any]:
    """Labels as plain Python values, whether they come in a list, an array or a series."""
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"Expected a list of arms, not {labels!r}.")
    if hasattr(labels, "tolist"):
        return labels.tolist()
    return [label.tolist() if hasattr(label, "tolist") else label for label in labels]
