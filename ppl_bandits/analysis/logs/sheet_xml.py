"""What calamine passes off as empty cells, from the XML of an .xlsx or .ods file.

Those are errors, formulas that were never calculated, and the merged cells of an .ods file.
Rows and columns count from 0.
"""

import io
import posixpath
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile, is_zipfile

# A range by its first and last cells, and a cell with what is wrong with it.
type Merged = tuple[tuple[int, int], tuple[int, int]]
type Fault = tuple[int, int, str]

_EXCEL, _OPEN_DOCUMENT = "xl/workbook.xml", "content.xml"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_ERROR_OR_FORMULA = re.compile(rb"""t=["']e["']|[<:]f[ >]""")


def cell_name(row: int, column: int) -> str:
    letters, rest = "", column + 1
    while rest:
        rest, letter = divmod(rest - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{row + 1}"


def errors(data: bytes, sheet: str) -> list[Fault] | None:
    """The cells that have no value, or None if the workbook is in a binary format."""
    if (archive := _archive_with(data, _EXCEL)) is not None:
        return list(_excel_errors(_excel_sheet(archive, sheet)))
    if (archive := _archive_with(data, _OPEN_DOCUMENT)) is None:
        return None
    return [
        (row, column, _has_error("".join(cell.itertext()).strip()))
        for row, column, cell in _open_document_cells(archive, sheet)
        if cell.get(f"{_CALC}value-type") == "error"
    ]


def merged(data: bytes, sheet: str) -> list[Merged]:
    """The cells of an .ods file that span several rows."""
    if (archive := _archive_with(data, _OPEN_DOCUMENT)) is None:
        return []
    return [
        ((row, column), (row + rows - 1, column))
        for row, column, cell in _open_document_cells(archive, sheet)
        if (rows := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1
    ]


def _has_error(error: str) -> str:
    return f"has the error {error:.40}. Correct it or delete the row."


def _archive_with(data: bytes, member: str) -> ZipFile | None:
    if not is_zipfile(io.BytesIO(data)):
        return None
    archive = ZipFile(io.BytesIO(data))
    return archive if member in archive.namelist() else None


def _excel_sheet(archive: ZipFile, sheet: str) -> bytes:
    sheets = fromstring(archive.read(_EXCEL)).iterfind(".//{*}sheet")
    entry = next(x for x in sheets if x.get("name") == sheet)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(x.get("Target", "") for x in links if x.get("Id") == link)
    # Excel takes no notice of the case of a member's name.
    members = {name.lower(): name for name in archive.namelist()}
    return archive.read(members[posixpath.join("/xl", target).lstrip("/").lower()])


def _excel_errors(xml: bytes) -> Iterator[Fault]:
    if not _ERROR_OR_FORMULA.search(xml):
        return
    row = -1
    for _, element in iterparse(io.BytesIO(xml)):
        if not element.tag.endswith("}row"):
            continue
        # A row or a cell that does not say where it is follows the one before.
        row, column = int(element.get("r", row + 2)) - 1, -1
        for cell in element.iterfind("{*}c"):
            column = _column_of(cell.get("r", "")) if "r" in cell.attrib else column + 1
            value, kind = cell.findtext("{*}v"), cell.get("t", "n")
            if kind == "e":
                yield row, column, _has_error(value or "")
            elif kind == "n" and not value and cell.find("{*}f") is not None:
                advice = "Open the workbook in a spreadsheet program, and save it."
                yield row, column, f"has a formula that was never calculated. {advice}"
        element.clear()


def _column_of(name: str) -> int:
    number = 0
    for letter in filter(str.isalpha, name.upper()):
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _open_document_cells(archive: ZipFile, sheet: str) -> Iterator[tuple[int, int, Element]]:
    """Those that hold anything. Equal rows, and equal cells, are written once with a count."""
    row, is_wanted = 0, False
    for event, element in iterparse(archive.open(_OPEN_DOCUMENT), ("start", "end")):
        if event == "start" and element.tag == f"{_TABLE}table":
            row, is_wanted = 0, element.get(f"{_TABLE}name") == sheet
        elif event == "end" and element.tag == f"{_TABLE}table-row":
            column = 0
            for cell in element:
                end = column + int(cell.get(f"{_TABLE}number-columns-repeated", 1))
                if is_wanted and len(cell):
                    yield from ((row, place, cell) for place in range(column, end))
                column = end
            row += int(element.get(f"{_TABLE}number-rows-repeated", 1))
            element.clear()
