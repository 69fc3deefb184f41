"""A log's columns, whether they came from a file or a frame."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from itertools import batched, compress
from typing import Any, NamedTuple

import numpy as np
import pandas

from ppl_bandits.data import frames, spelling
from ppl_bandits.data.exact import LEAST_INEXACT, as_value, unrounded
from ppl_bandits.errors import InputError

# A column of text is a list of blocks, each of which has its cells joined by this.
GAP, BLOCK = "\0", 2**14
TRUE, FALSE = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)")


def as_cell(value: Any) -> str:
    """A typed value as a spreadsheet would show it. A float too large to be exact shows that."""
    if type(value) is str:
        return value
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value)) if abs(int(value)) < LEAST_INEXACT else f"{value:.16e}"
    if isinstance(value, Decimal) and value.is_finite():
        whole = as_value(value)
        return str(whole) if isinstance(whole, int) else f"{value:f}".rstrip("0")
    return "" if pandas.isna(value) is True else str(value)


def matches(header: Sequence[Any], name: Any) -> list[int]:
    """The columns of exactly this name, or else of this name in any case."""
    folded = [str(x).strip().casefold() == str(name).strip().casefold() for x in header]
    return [i for i, x in enumerate(header) if x == name] or np.flatnonzero(folded).tolist()


class Table(NamedTuple):
    """`read` gives a column by its place: as an array, or as blocks of text.

    `place` says where a row stands. `separator` is None unless the file is CSV. `left_out` marks
    the rows of the table that it was made from which it lacks. `faults` says, by a column's place,
    why it cannot be used, which is an error only once it is read. `text_columns` are the places
    of those in a workbook that hold any fractions as text, as a CSV file does.
    """

    header: list[Any]
    size: int
    read: Callable[[int], Any]
    place: Callable[[int], str]
    separator: str | None = None
    notes: Sequence[str] = ()
    title: str = "The log"
    left_out: np.ndarray | None = None
    faults: Mapping[int, str] = {}
    text_columns: Collection[int] = ()

    @classmethod
    def of_frame(cls, frame: Any) -> "Table":
        if isinstance(frame, list):
            frame = pandas.DataFrame(frame, dtype=object).to_dict("list")
        if isinstance(frame, Mapping):
            frame = pandas.DataFrame({name: unrounded(x) for name, x in frame.items()})

        def read(place: int) -> np.ndarray:
            return np.asarray(frames.column_at(frame, place))

        return cls(frames.names_of(frame), len(frame), read, "row {}".format)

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
            raise self.error(f"{place}: the column 'matured' must be true or false.")
        if is_young.all():
            raise self.error(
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
            blocks, start = [], 0
            for block in column:
                end = start + block.count(GAP) + 1
                if (is_kept := ~is_left_out[start:end]).any():
                    blocks.append(GAP.join(compress(block.split(GAP), is_kept.tolist())))
                start = end
            return blocks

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
        if (place := self.find(name)) in self.faults:
            raise self.error(self.faults[place])
        return self.read(place)

    def blocks(self, name: Any) -> list[str]:
        if isinstance(column := self.column(name), list):
            return column
        return [GAP.join(map(as_cell, part)) for part in batched(column, BLOCK)]

    def labels(self, name: Any) -> tuple[list[str], np.ndarray]:
        """A column's distinct texts in order of appearance, and each row's place among them.

        Texts that look the same, such as two with different kinds of space, are one.
        """
        seen: dict[str, int] = {}
        column, codes, start = self.column(name), np.empty(self.size, np.int32), 0
        for part in (
            (np.array(x.split(GAP), object) for x in column) if type(column) is list else [column]
        ):
            # Without the hint, its table would start with room for up to a million labels.
            own, distinct = pandas.factorize(part, use_na_sentinel=False, size_hint=64)
            places = [seen.setdefault(as_cell(x), len(seen)) for x in distinct]
            codes[start : start + len(own)] = np.array(places, np.int32)[own]
            start += len(own)
        if found := _first_damaged(seen):
            raise self._label_error(name, codes == seen[found[0]], *found)
        texts = spelling.as_whole_numbers(list(map(spelling.as_seen, seen)))
        merged, labels = pandas.factorize(np.array(texts, object))
        return labels.tolist(), merged.astype(np.int32)[codes]

    def filled_labels(self, name: Any) -> tuple[list[str], np.ndarray]:
        """The same for a column that tells rows apart, so that none may be empty or rounded."""
        labels, codes = self.labels(name)
        if "" in labels:
            where = self.place(int(np.argmax(codes == labels.index(""))))
            raise self.error(f"{where} has no label in column {name!r}. Fill it in or delete it.")
        if label := spelling.first_rounded(labels):
            raise self._label_error(name, codes == labels.index(label), label, spelling.ROUNDED_ID)
        return labels, codes

    def _label_error(self, name: Any, rows: np.ndarray, label: str, cause: str) -> InputError:
        where = self.place(int(rows.argmax()))
        return self.error(f"{where} has {label!r:.80} in column {name!r}, which {cause}.")


def _first_damaged(texts: Mapping[str, int]) -> tuple[str, str] | None:
    """One that would pass for a label of its own, and why it is none."""
    for text in texts:
        if text.isascii():
            if text.startswith("#") and _SPREADSHEET_ERROR.fullmatch(text):
                return text, "is a spreadsheet's error. Correct it or delete the row"
            continue
        # A file that was joined from two encodings has both, if it is read as the older one.
        for encoding in ("cp1252", "latin-1"):
            if (garbled := text.encode(errors="replace").decode(encoding, "replace")) in texts:
                return garbled, f"is {text!r:.80} in another encoding. Save every row as UTF-8"
    return None
