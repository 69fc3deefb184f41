"""Arms' labels, and the constants that each arm has."""

import copy
import difflib
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._labels import by_label
from ppl_bandits.data import limits
from ppl_bandits.data.exact import LEAST_INEXACT, as_values
from ppl_bandits.data.spelling import ROUNDED_ID
from ppl_bandits.errors import InputError, InputTypeError

type Label = str | int

_CHUNK = 2**16


class Arms:
    """An agent's labels, each at an index. It is never changed: a change makes a successor.

    `present` holds the indices of the arms that can be chosen, and `removed` all the others. Some
    of those are `vacant`: their arm has been forgotten, and their label is None.
    """

    def __init__(self, arms: int | Iterable[Label], removed: Iterable[int] = ()) -> None:
        if isinstance(arms, Integral):
            arms = range(limits.check_arms(_options.whole_number("arms", arms)))
        if isinstance(arms, str | set) or not isinstance(arms, Iterable):
            raise InputTypeError(f"arms must be a count or a list of labels, not {arms!r}.")
        self.labels: tuple[Any, ...] = tuple(as_list(arms))
        self._set_removed(frozenset(removed))
        self.vacant = frozenset(index for index in self.removed if self.labels[index] is None)
        self._indices: dict[Any, int] = {}
        self._enter(0)

    def _set_removed(self, removed: frozenset[int]) -> None:
        if not limits.check_arms(len(self.labels) - len(removed)):
            raise InputError("arms is empty: a bandit needs at least one.")
        self.removed, self.present = removed, np.delete(np.arange(len(self.labels)), list(removed))

    def _enter(self, first: int) -> None:
        for index, label in enumerate(self.labels[first:], first):
            if index in self.vacant:
                continue
            if isinstance(label, bool) or not isinstance(label, str | int):
                raise InputTypeError(
                    f"An arm's label must be a string or an integer, not {label!r}."
                )
            if self._indices.setdefault(label, index) != index:
                raise InputError(f"The label {label!r} is given to two arms.")

    def with_removed(self, removed: frozenset[int]) -> "Arms":
        arms = copy.copy(self)
        arms._set_removed(removed)
        return arms

    def extended(self, labels: Iterable[Label]) -> "Arms":
        arms = copy.copy(self)
        arms.labels, arms._indices = (*self.labels, *labels), self._indices.copy()
        arms._set_removed(self.removed)
        arms._enter(len(self))
        return arms

    def vacated(self, index: int) -> "Arms":
        arms = self.with_removed(self.removed | {index})
        arms.labels = (*self.labels[:index], None, *self.labels[index + 1 :])
        arms.vacant, arms._indices = self.vacant | {index}, self._indices.copy()
        del arms._indices[self.labels[index]]
        return arms

    @property
    def occupied(self) -> np.ndarray:
        """The indices that are not vacant."""
        return np.delete(np.arange(len(self)), list(self.vacant))

    def closed_up(self) -> "Arms":
        """With no vacant indices, and the arms in the same order."""
        kept = self.occupied
        return Arms(self.at(kept), np.flatnonzero(~self.mask(self.present)[kept]).tolist())

    def __len__(self) -> int:
        return len(self.labels)

    def __contains__(self, label: Label) -> bool:
        return label in self._indices

    def at(self, indices: np.ndarray) -> list[Label]:
        return [self.labels[i] for i in indices.tolist()]

    def mask(self, indices: np.ndarray) -> np.ndarray:
        chosen = np.zeros(len(self), bool)
        chosen[indices] = True
        return chosen

    def spread(self, entries: np.ndarray) -> np.ndarray:
        """From a last axis over the present arms to one over all, with zeros for the others."""
        if not self.removed:
            return entries
        whole = np.zeros((*entries.shape[:-1], len(self)), entries.dtype)
        whole[..., self.present] = entries
        return whole

    def index(self, label: Label) -> int:
        if type(label) in (str, int) and label in self._indices:
            return self._indices[label]
        return int(self.indices([label])[0])

    def indices(self, labels: Any, in_rows: bool = False) -> np.ndarray:
        if not getattr(labels, "shape", ()):
            labels = as_list(labels)
        found = np.empty(len(labels), np.int32)
        # In pieces, since a million labels as Python objects would outweigh their rows.
        for start in range(0, len(labels), _CHUNK):
            piece = as_list(labels[start : start + _CHUNK])
            places = [
                self._indices.get(x, -1) if isinstance(x, str | int) or _is_exact(x) else -1
                for x in piece
            ]
            if -1 in places:
                row = places.index(-1)
                where = f"Row {start + row}: " if in_rows else ""
                raise InputError(f"{where}{piece[row]!r} is not an arm. {self._hint(piece[row])}")
            found[start : start + _CHUNK] = places
        return found

    def _hint(self, unknown: Any) -> str:
        if isinstance(unknown, float) and unknown.is_integer() and not _is_exact(unknown):
            return f"It {ROUNDED_ID}."
        close = difflib.get_close_matches(str(unknown), map(str, self._indices), n=1)
        guess = next((repr(x) for x in self._indices if str(x) in close), None)
        listed = self.named(self.mask(self.present))
        return f"Did you mean {guess}?" if guess else f"The arms are {listed}."

    def coordinate(self) -> list[Label]:
        """The labels for an xarray axis, which a file can hold only if they are of one type."""
        mixed = len({isinstance(label, str) for label in self.labels}) > 1
        return [str(label) if mixed else label for label in self.labels]

    def candidates(self, among: Iterable[Label] | None) -> np.ndarray:
        if among is None:
            return self.present
        indices = self.indices(as_list(among))
        if not len(indices):
            raise InputError("among is empty, so no arm can be chosen.")
        if len(set(indices)) < len(indices):
            raise InputError(f"among names an arm twice: {among!r:.200}.")
        if gone := self.removed.intersection(indices.tolist()):
            raise InputError(f"among names {self.labels[min(gone)]!r}, which has been removed.")
        return indices

    def named(self, chosen: np.ndarray | None = None) -> str:
        """The labels, or those that a boolean array picks, as a short list in words."""
        labels = [x for i, x in enumerate(self.labels) if chosen is None or chosen[i]]
        more = f" and {len(labels) - 8} more" if len(labels) > 8 else ""
        return ", ".join(map(repr, labels[:8])) + more

    def one_each(self, name: str, values: Any) -> np.ndarray:
        """An array with an entry for each arm, matched by label if `values` has labels."""
        values = by_label(name, values, self.labels)
        _options.finite(name, values)
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or array.shape[:1] != (len(self),):
            raise InputError(
                f"{name} must have a numeric entry for each of the {len(self)} arms, "
                f"but has shape {array.shape} and type {array.dtype}."
            )
        return array.astype(float if array.dtype.kind == "f" else array.dtype)


def _is_exact(label: Any) -> bool:
    """Whether it is a float that can stand for only one whole number."""
    return isinstance(label, float) and abs(label) < LEAST_INEXACT


def as_list(labels: Any) -> list[Any]:
    """Labels as plain Python values, whether they come in a list, an array or a series."""
    if isinstance(labels, str) or not np.iterable(labels):
        raise InputTypeError(f"Expected a list of arms, not {labels!r}.")
    return as_values(labels)
