"""From a file of CSV, JSON lines, Parquet or Excel to a table."""

import csv
import gzip
import io
import json
import shutil
import sys
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, compress, islice
from pathlib import Path
from statistics import mode
from tempfile import mkdtemp
from typing import Any

import duckdb
import numpy as np
from bs4 import UnicodeDammit
from python_calamine import CalamineError, CalamineWorkbook

from ppl_bandits.analysis.logs.tables import BLOCK, GAP, Table, as_cell, matches
from ppl_bandits.errors import InputError

MAX_LOG_ROWS, MAX_LOG_BYTES = 50_000_000, 8 * 2**30
MAX_HEADER_LINE = 50

type Rows = Iterable[tuple[int, list[str]]]


def read_table(
    path: Path, names: Sequence[str], encoding: str = "utf-8", sheet: str | None = None
) -> Table:
    """The table whose header has `names`. The path "-" is the standard input."""
    title = "standard input" if str(path) == "-" else path.name or str(path)
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            source: Any = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
            data = b"".join(
                islice(iter(lambda: source.read(2**24), b""), MAX_LOG_BYTES // 2**24 + 1)
            )
        if len(data) > MAX_LOG_BYTES:
            raise InputError(f"it is over {MAX_LOG_BYTES // 2**30} GiB. Leave out unused columns.")
        if data.startswith(b"PAR1"):
            table = _parquet(data)
        elif data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            table = _workbook(data, names, sheet)
        else:
            table = _text(data, names, encoding)
        return table.checked(title, names).matured()
    except (OSError, EOFError, zlib.error, duckdb.Error, CalamineError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"{title}: cannot be read: {cause:.200}") from error
    except (UnicodeError, LookupError) as error:
        advice = "Save it as UTF-8, or name its encoding with --encoding."
        raise InputError(f"{title}: cannot be decoded ({error}). {advice}") from error
    except InputError as error:
        raise InputError(f"{title}: {error}") from None


def _check_size(rows: int) -> None:
    if rows > MAX_LOG_ROWS:
        raise InputError(
            f"there are more than {MAX_LOG_ROWS:,} rows. Add them up to one row for each arm "
            "(and context), and name the column of counts with --trials."
        )


def _parquet(data: bytes) -> Table:
    def column(place: int) -> np.ndarray:
        # By position, so that no column's name is ever part of a query.
        return rows.project(f"#{place + 1}").df().iloc[:, 0].to_numpy()

    # Columns are read when they are asked for, so the copy lasts as long as that function.
    weakref.finalize(column, shutil.rmtree, folder := mkdtemp(), ignore_errors=True)
    (copy := Path(folder, "log")).write_bytes(data)
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    rows = db.read_parquet(str(copy), binary_as_string=True)
    _check_size(size := len(rows))
    return Table(rows.columns, size, column, lambda row: f"data row {row + 1}")


def _workbook(data: bytes, names: Sequence[str], sheet: str | None) -> Table:
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    if not (wanted := [x for x in book.sheet_names if sheet is None or matches([x], sheet)]):
        raise InputError(f"there is no sheet {sheet!r}. The sheets are {book.sheet_names}.")
    sheets = {x: book.get_sheet_by_name(x).to_python(skip_empty_area=False) for x in wanted}
    rows = {x: [list(map(as_cell, row)) for row in cells] for x, cells in sheets.items()}
    fits = [
        x
        for x in rows
        if any(_found(row, names) == len(names) for row in rows[x][:MAX_HEADER_LINE])
    ]
    if len(fits) > 1:
        raise InputError(f"the sheets {fits} all have these columns. Choose one with --sheet.")
    own = rows[(fits or wanted)[0]]
    start, _ = _header([[row] for row in own[:MAX_HEADER_LINE]], names)
    return _table(own[start], islice(enumerate(own, 1), start + 1, None), "row")


def _text(data: bytes, names: Sequence[str], encoding: str) -> Table:
    _check_size(data.count(b"\n") - MAX_HEADER_LINE)
    if encoding == "utf-8":
        encoding = (
            UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).original_encoding or encoding
        )
    # Files that were joined have a byte-order mark each.
    lines = (x.lstrip("\ufeff") for x in io.TextIOWrapper(io.BytesIO(data), encoding))
    top = list(islice(lines, MAX_HEADER_LINE))
    if "\0" in "".join(top):
        raise InputError("this has NUL bytes. It is damaged, or needs --encoding utf-16-le.")
    if "".join(top).lstrip().startswith('{"') or "".join(top).lstrip().startswith('{ "'):
        return _json_lines(chain(top, lines))
    csv.field_size_limit(2**31 - 1)
    readings = [
        [next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in ",;\t|"]
        for line in top
    ]
    start, which = _header(readings, names)
    rows = _records(chain(top[start:], lines), ",;\t|"[which], start)
    table = _table(next(rows)[1], rows, "line")
    notes = ["The file was read as Windows-1252 text."] if encoding == "cp1252" else []
    return table._replace(separator=",;\t|"[which], notes=notes)


def _records(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the number of the line on which it begins."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped
    try:
        for row in reader:
            yield line + 1, row
            line = skipped + reader.line_num
    except csv.Error:
        advice = 'Within a cell, write " as "".'
        raise InputError(f"line {line + 1} has a quote that is not closed. {advice}") from None


def _json_lines(lines: Iterable[str]) -> Table:
    def flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, x in record.items():
            yield from (
                flat(x, f"{prefix}{key}.") if type(x) is dict else [(prefix + key, as_cell(x))]
            )

    def records() -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(lines, 1):
            try:
                cells = dict(flat(json.loads(line.strip() or "{}")))
            except (ValueError, AttributeError, RecursionError):
                raise InputError(f"line {number} ({line[:80]!r}) is not a JSON object.") from None
            header.extend(key for key in cells if key not in header)
            yield number, [cells.get(key, "") for key in header]

    header: list[str] = []
    return _table(header, records(), "line", pads=True)


def _found(cells: list[str], names: Sequence[str]) -> int:
    return sum(bool(matches(cells, name)) for name in names)


def _header(readings: list[list[list[str]]], names: Sequence[str]) -> tuple[int, int]:
    """The first line with all the names, or else the likeliest header, and which way to read it."""

    def merit(place: tuple[int, int]) -> tuple[int, int]:
        line, way = place
        cells = readings[line][way]
        found = _found(cells, names)
        if found == len(names):
            return found, 0
        return found, sum(any(map(str.isalpha, cell)) for cell in cells)

    places = [(i, j) for i, ways in enumerate(readings) for j in range(len(ways))]
    if not places or not any(merit(best := max(places, key=merit))):
        raise InputError("the file is empty, or has no header near its top.")
    line, way = best
    header = readings[line][way]
    # A file that was sorted or joined has rows above its header, and those are no title.
    for number, ways in enumerate(readings[:line], 1):
        cells = ways[way]
        own = [
            cells[i].strip() for x in names for i in matches(header, x) if len(cells) >= len(header)
        ]
        if len(own) > 1 and own[0] and any(x.strip("+-.,0123456789") == "" != x for x in own[1:]):
            raise InputError(f"line {number} looks like data, but the header is below it.")
    return best


def _table(header: list[str], rows: Rows, unit: str, pads: bool = False) -> Table:
    """Each column is kept as a few long strings, which take far less memory than its cells."""
    blocks: list[list[str]] = []
    numbers, usual = [np.zeros(0, int)], 0
    for block in batched(rows, BLOCK):
        lines, cells = zip(*block, strict=True)
        filled = [bool("".join(row).strip()) for row in cells]
        kept = list(compress(cells, filled))
        lengths = np.array([*map(len, kept)])
        numbers.append(np.array(lines)[filled])
        _check_size(sum(map(len, numbers)))
        # Some programs end every row with a separator. On one row alone, it betrays shifted cells.
        usual, width = usual or (mode(lengths) if kept else 0), len(header)
        for i in np.flatnonzero(lengths != width):
            row, is_short = kept[i], lengths[i] < width
            extra = "".join(header[len(row) :] if is_short else row[width:]).strip()
            if not pads and (extra or (not is_short and len(row) != usual)):
                cause = f"has only {len(row)} of" if is_short else "has more cells than"
                advice = "Complete it." if is_short else "Quote values that hold the separator."
                raise InputError(
                    f"{unit} {numbers[-1][i]} {cause} the header's {width} cells. {advice}"
                )
            kept[i] = (row + [""] * width)[:width]
        if kept:
            blocks.append(list(map(GAP.join, zip(*kept, strict=True))))
            if sum(x.count(GAP) + 1 for x in blocks[-1]) != len(kept) * width:
                raise InputError("this has NUL bytes, and is damaged.")

    def column(place: int) -> list[str]:
        return [x[place] if place < len(x) else GAP * x[0].count(GAP) for x in blocks]

    lines_of = np.concatenate(numbers)
    return Table(header, len(lines_of), column, lambda row: f"{unit} {lines_of[row]}")
