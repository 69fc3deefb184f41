"""A log's numbers, as people and spreadsheets write them."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas

from ppl_bandits.analysis.logs.tables import FALSE, GAP, TRUE, Table

_MISSING = ("", "null", "na", "nan", "none", "n/a", "#n/a", "\\n")
_WORDS = dict.fromkeys(TRUE, "1") | dict.fromkeys(FALSE, "0")
_WORDS |= dict.fromkeys(_MISSING, "nan")
_UNIT = re.compile(r"%|[a-z]{0,2}[$¢£¥₠-₿]|usd|eur|gbp|chf|jpy|cad|aud|inr|kr\.?|zł")
_OTHER = {".": ",", ",": "."}
# 1.5 and 1,234,567 prove the decimal mark, but 1.234 could have a mark for thousands.
_UNSURE = {mark: rf"[1-9]\d?\d?[{mark}]\d\d\d" for mark in _OTHER}
_MARKED = {
    mark: rf"(?:\d+[{mark}]\d*|[{mark}]\d+)(?:e[-+]?\d+)?"
    rf"|[1-9]\d?\d?(?:[{other}]\d\d\d)+(?:[{mark}]\d*)?"
    for mark, other in _OTHER.items()
}
_SURE = {mark: rf"(?!(?:{'|'.join(_UNSURE.values())})$)(?:{x})" for mark, x in _MARKED.items()}
_BAD = rf"(?![-+]?(?:\d+(?:e[-+]?\d+)?|{'|'.join(_MARKED.values())}|nan)$).*"


@lru_cache(2**16)
def _tidied(cell: str) -> tuple[str, str]:
    """As far as it can be respelt without knowing the decimal mark, and its unit."""
    if (text := " ".join(cell.lower().replace("\u2212", "-").split())) in _WORDS:
        return _WORDS[text], ""
    if unit := _UNIT.search(text):
        text = text[: unit.start()].rstrip() + text[unit.end() :].lstrip()
    text = re.sub(r"^\((\d.*)\)$", r"-\1", text)  # Accountants put a loss in brackets.
    if re.fullmatch(r"[-+]?[1-9]\d?\d?([ '\u2019]\d\d\d)+([.,]\d*)?", text):
        text = re.sub(r"[ '\u2019]", "", text)
    return text or cell, unit[0] if unit else ""


class _Column:
    """Its cells, tidied, a line each. `units` has the first row of each that is not 0 or empty.

    They stay in `blocks`, by their first rows, so that no step needs a copy of the whole column.
    """

    def __init__(self, table: Table, name: Any) -> None:
        self.table, self.name, self.raw = table, name, table.blocks(name)
        self.is_written = bool(table.separator) or table.find(name) in table.text_columns
        self.units: dict[str, int] = {}
        self.blocks: dict[int, str] = {}
        start = 0
        for block in self.raw:
            if re.fullmatch(r"[-+\d.,e\0]*", block, re.A) and GAP * 2 not in GAP + block + GAP:
                self.blocks[start] = block.replace(GAP, "\n")
                self.units |= {"": start} if "" not in self.units and block.strip("0.,\0") else {}
            else:
                cells = list(map(_tidied, block.split(GAP)))
                self.blocks[start] = "\n".join(text for text, _ in cells)
                for row, (text, unit) in enumerate(cells, start):
                    if unit not in self.units and text.strip("0.,na"):
                        self.units[unit] = row
            start += block.count(GAP) + 1

    def has(self, mark: str) -> bool:
        return any(mark in block for block in self.blocks.values())

    def first(self, pattern: str, sign: str = "[-+]?") -> int | None:
        compiled = re.compile(rf"^{sign}(?:{pattern})$", re.M | re.A)
        for start, block in self.blocks.items():
            if found := compiled.search(block):
                return start + block.count("\n", 0, found.start())
        return None

    def cell(self, row: int) -> str:
        """As it was written."""
        start, block = max(x for x in zip(self.blocks, self.raw, strict=True) if x[0] <= row)
        return block.split(GAP)[row - start]

    def show(self, row: Any) -> str:
        text = self.cell(row).strip()
        return f"{self.table.place(row)} has {text[:80]!r} in column {self.name!r}"

    def proofs(self) -> dict[str, int]:
        """The first row that proves each decimal mark. A typed number's point is always one."""
        sure = _SURE if self.is_written else _SURE | {".": rf"\d+\.\d+|{_SURE['.']}"}
        marks = _OTHER if self.has(",") or self.has(".") else ()
        return {m: row for m in marks if (row := self.first(sure[m])) is not None}

    def values(self, marks: Collection[str]) -> np.ndarray:
        refuse, units = self.table.error, [x for x in self.units if x or "%" in self.units]
        if len(units) > 1:
            rows = " but ".join(self.show(self.units[x]) for x in units[:2])
            raise refuse(f"{rows}. Write the whole column in one unit.")
        may_group_by_points = self.is_written and self.table.separator != ","
        unsure = _UNSURE.values() if may_group_by_points else [_UNSURE[","]]
        if len(marks) != 1 and (row := self.first("|".join(unsure))) is not None:
            advice = "Name the decimal mark with --decimal ',' or --decimal '.'."
            raise refuse(f"{self.show(row)}, which could be decimals or thousands. {advice}")
        found = np.empty(self.table.size)
        for start, block in self.blocks.items():
            text = block.replace(".", "").replace(",", ".") if {*marks} == {","} else block
            own = np.fromstring(text.replace(",", ""), sep="\n")
            found[start : start + text.count("\n") + 1] = own
        return found / 100 if units == ["%"] else found


def is_empty(table: Table, name: Any) -> np.ndarray:
    """Which rows of a column of numbers have none, however that is written."""
    if getattr(column := table.column(name), "dtype", np.dtype("O")).kind in "biuf":
        return np.isnan(column)
    if isinstance(column, np.ndarray) and any(map(np.ndim, column[~pandas.isna(column)][:1])):
        return pandas.isna(column)  # Its cells are vectors, which are no labels.
    return table.has_label(name, *_MISSING)


def is_text(table: Table, name: Any) -> bool:
    """Whether a column holds words. One of numbers with a few slips does not."""
    if getattr(table.column(name), "dtype", np.dtype("O")).kind in "biuf":
        return False
    cells = [_tidied(x)[0] for x in table.labels(name)[0][:1000]]
    words = [x for x in cells if re.fullmatch(_BAD, x, re.A)]
    return len(words) > sum(x not in ("0", "1", "nan") for x in cells) / 2


def numbers(
    table: Table,
    names: Sequence[Any],
    may_be_empty: Collection[Any] = (),
    decimal: str | None = None,
) -> dict[Any, np.ndarray]:
    """Columns in float64. Of those written as text, one may show another's decimal mark."""
    found = {name: table.column(name) for name in names}
    texts = {
        k: _Column(table, k)
        for k, x in found.items()
        if type(x) is list or x.dtype.kind not in "biuf"
    }
    for name, column in texts.items():
        if (row := column.first(_BAD, "")) is not None:
            if _tidied(column.cell(row))[0] == _tidied(str(name))[0]:
                raise table.error(f"{table.place(row)} repeats the header. Delete it.")
            raise table.error(f"{column.show(row)}, which is not a finite number, a yes or a no.")
    proofs = {name: column.proofs() for name, column in texts.items()}
    shared = {m for name, own in proofs.items() for m in own if texts[name].is_written}
    for name, column in texts.items():
        own, given = proofs[name], decimal if column.is_written or column.has(",") else None
        if given and _OTHER[given] in own:
            raise table.error(
                f"{column.show(own[_OTHER[given]])}, which does not fit --decimal {given!r}."
            )
        if len(own) == 2:
            rows = f"{column.show(own['.'])}, but {column.show(own[','])}"
            raise table.error(f"{rows}. Write the whole column with one decimal mark.")
        found[name] = column.values(given or own or (shared if column.is_written else ()))
    for name, values in found.items():
        found[name] = values = values.astype(float, copy=False)
        if (bad := np.isinf(values) if name in may_be_empty else ~np.isfinite(values)).any():
            cause = (
                "not a finite number"
                if np.isinf(values[bad][0])
                else "empty. Fill it in or delete the row"
            )
            raise table.error(f"{_Column(table, name).show(int(bad.argmax()))}, which is {cause}.")
    return found
