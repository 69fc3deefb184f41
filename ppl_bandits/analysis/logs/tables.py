"""A log's columns, whether they came from a file or a frame."""

from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas

from ppl_bandits.errors import InputError

# A column of text is a list of blocks, each of which has its cells joined by this.
GAP, BLOCK = "\0", 2**14
TRUE, FALSE = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0")


def as_cell(value: Any) -> str:
    """A typed value as a spreadsheet would show it."""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    return "" if pandas.isna(value) is True else str(value)


def matches(header: Sequence[Any], name: Any) -> list[int]:
    """The columns of exactly this name, or else of this name in any case."""
    folded = [str(x).strip().casefold() == str(name).strip().casefold() for x in header]
    return [i for i, x in enumerate(header) if x == name] or np.flatnonzero(folded).tolist()


class Table(NamedTuple):
    """`read` gives a column by its place: as an array, or as blocks of text.

    `place` says where a row stands. `separator` is None unless the file is CSV. `left_out` marks
    the rows of the table that it was made from which it lacks.
    """

    header: list[Any]
    size: int
    read: Callable[[int], Any]
    place: Callable[[int], str]
    separator: str | None = None
    notes: Sequence[str] = ()
    title: str = "The log"
    left_out: np.ndarray | None = None

    @classmethod
    def of_frame(cls, frame: Any) -> "Table":
        frame = pandas.DataFrame(frame) if isinstance(frame, Mapping | list) else frame
        header, columns = list(frame.columns), getattr(frame, "iloc", frame)
        return cls(header, len(frame), lambda i: columns[:, i].to_numpy(), "row {}".format)

    def checked(self, title: str, names: Sequence[Any]) -> "Table":
        for name in names:
            self.find(name)
        if not self.size:
            raise InputError("there is a header but no rows.")
        return self._replace(title=title)

    @property
    def is_of_an_agent(self) -> bool:
        """Whether it is as `Agent.log` writes it."""
        return all(len(matches(self.header, name)) == 1 for name in ("matured", "status"))

    def has_label(self, name: Any, *wanted: str) -> np.ndarray:
        """Which rows have one of these texts in a column, in any case."""
        labels, codes = self.labels(name)
        return np.array([x.casefold() in wanted for x in labels])[codes]

    def matured(self) -> "Table":
        """Without the rows of an agent's log that came ahead of decisions which still wait."""
        if not self.is_of_an_agent:
            return self
        is_young = self.has_label("matured", *FALSE)
        if (is_unclear := ~is_young & ~self.has_label("matured", *TRUE)).any():
            place = self.place(int(is_unclear.argmax()))
            raise InputError(f"{place}: the column 'matured' must be true or false.")
        if is_young.all():
            raise InputError(
                "none of its decisions has matured, so it shows only the rewards that came early. "
                "Read it again after the timeout, once expire() has been called."
            )
        return self.without(is_young, "have not matured")

    def without(self, is_left_out: np.ndarray, reason: str, advice: str = "") -> "Table":
        if not is_left_out.any():
            return self
        kept = (~is_left_out).nonzero()[0]

        def read(place: int) -> Any:
            if not isinstance(column := self.read(place), list):
                return column[kept]
            cells = np.array(GAP.join(column).split(GAP), object)[kept]
            return [GAP.join(part) for part in batched(cells, BLOCK)]

        note = f"{self.size - len(kept):,} decisions {reason}, and are left out.{advice}"
        left_out = np.zeros(self.size, bool) if self.left_out is None else self.left_out.copy()
        left_out[~left_out] = is_left_out
        return self._replace(
            size=len(kept),
            read=read,
            place=lambda row: self.place(kept.item(row)),
            notes=(*self.notes, note),
            left_out=left_out,
        )

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.title}: {cause}")

    def find(self, name: Any) -> int:
        if not (found := matches(self.header, name)):
            raise InputError(
                f"there is no column {name!r}. The columns are {str(self.header)[1:-1]:.1000}."
            )
        if len(found) > 1:
            which = " and ".join(f"{i + 1} ({self.header[i]!r})" for i in found)
            raise InputError(f"columns {which} have the same name, {name!r}. Rename all but one.")
        return found[0]

    def column(self, name: Any) -> Any:
        return self.read(self.checked(self.title, ()).find(name))

    def blocks(self, name: Any) -> list[str]:
        if isinstance(column := self.column(name), list):
            return column
        return [GAP.join(map(as_cell, part)) for part in batched(column, BLOCK)]

    def labels(self, name: Any) -> tuple[list[str], np.ndarray]:
        """A column's distinct texts in order of appearance, and each row's place among them."""
        seen: dict[str, tuple[int, str]] = {}
        column, parts = self.column(name), []
        for part in (
            (np.array(x.split(GAP), object) for x in column) if type(column) is list else [column]
        ):
            codes, distinct = pandas.factorize(part, use_na_sentinel=False)
            # An accent may be saved as part of its letter or after it, and no reader can see which.
            texts = (as_cell(x).strip() for x in distinct)
            places = [seen.setdefault(normalize("NFC", x), (len(seen), x))[0] for x in texts]
            parts.append(np.array(places, np.int32)[codes])
        return [text for _, text in seen.values()], np.concatenate(parts)

    def filled_labels(self, name: Any) -> tuple[list[str], np.ndarray]:
        labels, codes = self.labels(name)
        if "" in labels:
            where = self.place(int(np.argmax(codes == labels.index(""))))
            raise self.error(f"{where} has no label in column {name!r}. Fill it in or delete it.")
        return labels, codes
