"""From the bytes of a CSV or JSON file to a table."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from bs4 import UnicodeDammit

from ppl_bandits.analysis.logs.cells import MAX_HEADER_LINE, as_table, check_size, find_header
from ppl_bandits.analysis.logs.tables import FALSE, TRUE, Table, as_cell
from ppl_bandits.errors import InputError

_SEPARATORS = ",;\t|"
_JSON_ARRAY, _JSON_OBJECT = re.compile(r"\s*\[\s*[{\]]"), re.compile(r'\s*\{\s*"')
_ON_QUOTES = 'Put a cell that has " in quotes, and write each " within it as "".'


def read_text(data: bytes, names: Sequence[str], encoding: str | None) -> Table:
    check_size(data.count(b"\n") - MAX_HEADER_LINE)
    if encoding or not data:
        return _table(_lines(data, encoding or "utf-8"), names)
    found = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).original_encoding or "utf-8"
    notes = ["The file was read as Windows-1252 text."] if found == "cp1252" else []
    return _table(_lines(data, found), names)._replace(notes=notes)


def _table(lines: Iterator[str], names: Sequence[str]) -> Table:
    top = list(islice(lines, MAX_HEADER_LINE))
    start, lines = "".join(top), chain(top, lines)
    if "\0" in start:
        raise InputError("this has NUL bytes. It is damaged, or needs --encoding utf-16-le.")
    if _JSON_ARRAY.match(start):
        return _of_objects(_json_array("".join(lines)), "record")
    # If most lines are objects, the others are slips in a JSON file, and not a header.
    objects = sum(line.rstrip().endswith("}") for line in top if _JSON_OBJECT.match(line))
    if _JSON_OBJECT.match(start) or 2 * objects > len(top):
        return _of_objects(_json_lines(lines), "line")
    csv.field_size_limit(2**31 - 1)
    readings = [
        [next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in _SEPARATORS]
        for line in top
    ]
    skipped, which = find_header(readings, names)
    rows = _records(islice(lines, skipped, None), _SEPARATORS[which], skipped)
    return as_table(next(rows)[1], rows, "line")._replace(separator=_SEPARATORS[which])


def _lines(data: bytes, encoding: str) -> Iterator[str]:
    source = io.BytesIO(data)
    try:
        text = io.TextIOWrapper(source, encoding)
        for line in text:
            # Files that were joined have a byte-order mark each.
            yield line.lstrip("\ufeff")
    except UnicodeDecodeError as error:
        # The error counts from the start of the last bytes that were read.
        before = data[: source.tell() - len(error.object) + error.start]
        ends = re.findall(r"\r\n?|\n", before.decode(encoding, "replace"))
        raise InputError(
            f"line {len(ends) + 1} is not {encoding} text (byte {error.object[error.start]:#04x}). "
            "Save the whole file as UTF-8, or name its encoding with --encoding or encoding=. "
            "Excel on Windows writes cp1252, or utf-16 for Unicode text."
        ) from None
    except (UnicodeError, LookupError) as error:
        raise InputError(f"cannot be decoded as {encoding!r}: {error}") from None


def _records(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the number of the line on which it begins."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    first = skipped + 1
    try:
        for row in reader:
            last = skipped + reader.line_num
            if last > first and _has_rows_in_a_cell(row, separator):
                raise InputError(
                    f"line {first} has a quote that is not closed until line {last}, though the "
                    f"lines look like separate rows. {_ON_QUOTES} If they are one, join them."
                )
            yield first, row
            first = last + 1
    except csv.Error:
        raise InputError(f"line {first} has a quote that is not closed. {_ON_QUOTES}") from None


def _has_rows_in_a_cell(row: list[str], separator: str) -> bool:
    """Whether two stray quotes have made one cell of several rows, which is still valid CSV.

    Without the quotes each line is then a whole row, and some column has a number in all of them.
    """
    # Separators that are properly quoted in the other cells do not count.
    cells = [x if "\n" in x else x.replace(separator, "") for x in row]
    lines = [x.split(separator) for x in separator.join(cells).split("\n") if x.strip()]
    if len(lines) < 2 or any(len(line) != len(row) for line in lines):
        return False
    return any(all(map(_is_like_a_number, column)) for column in zip(*lines, strict=True))


def _is_like_a_number(cell: str) -> bool:
    return any(map(str.isdigit, cell)) or cell.strip().lower() in ("", *TRUE, *FALSE)


def _json_lines(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            yield number, json.loads(line.strip() or "{}")
        except (ValueError, RecursionError):
            raise InputError(
                f"line {number} ({line[:80]!r}) is not a JSON object. Write one on each line, "
                "or all of them in one array."
            ) from None


def _json_array(text: str) -> Iterator[tuple[int, Any]]:
    try:
        return enumerate(json.loads(text), 1)
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not a whole JSON array: {error}.") from None


def _of_objects(objects: Iterable[tuple[int, Any]], unit: str) -> Table:
    def flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, x in record.items():
            yield from (
                flat(x, f"{prefix}{key}.") if type(x) is dict else [(prefix + key, as_cell(x))]
            )

    def rows() -> Iterator[tuple[int, list[str]]]:
        for number, record in objects:
            try:
                cells = dict(flat(record))
            except (AttributeError, RecursionError):
                raise InputError(f"{unit} {number} is not a JSON object.") from None
            header.extend(key for key in cells if key not in header)
            yield number, [cells.get(key, "") for key in header]

    header: list[str] = []
    return as_table(header, rows(), unit, pads=True)
