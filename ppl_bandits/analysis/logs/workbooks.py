"""From an Excel or OpenDocument workbook to a table."""

import io
from collections.abc import Sequence
from itertools import islice
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from ppl_bandits.analysis.logs import sheet_xml
from ppl_bandits.analysis.logs.cells import MAX_HEADER_LINE, as_table, find_header, names_found
from ppl_bandits.analysis.logs.tables import Table, as_cell, matches
from ppl_bandits.errors import InputError

# What the libraries raise for a damaged file.
DAMAGE = (CalamineError, BadZipFile, ParseError)


def read_workbook(data: bytes, names: Sequence[str], sheet: str | None) -> Table:
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    if not (wanted := [x for x in book.sheet_names if sheet is None or matches([x], sheet)]):
        raise InputError(f"there is no sheet {sheet!r}. The sheets are {book.sheet_names}.")
    sheets = {x: _cells(book.get_sheet_by_name(x), sheet_xml.merged(data, x)) for x in wanted}
    fits = [
        name
        for name, rows in sheets.items()
        if any(names_found(row, names) == len(names) for row in rows[:MAX_HEADER_LINE])
    ]
    if len(fits) > 1:
        raise InputError(f"the sheets {fits} all have these columns. Choose one with --sheet.")
    rows = sheets[name := (fits or wanted)[0]]
    start, _ = find_header([[row] for row in rows[:MAX_HEADER_LINE]], names)
    table = as_table(rows[start], islice(enumerate(rows, 1), start + 1, None), "row")
    table = table._replace(text_columns=_text_columns(book.get_sheet_by_name(name), start))
    if (errors := sheet_xml.errors(data, name)) is None:
        return table._replace(notes=_notes_on_empty_cells(rows[start + 1 :]))
    faults: dict[int, str] = {}
    for row, column, cause in errors:
        # A formula that was dragged past the last row does no harm.
        if start < row < len(rows) and any(rows[row]):
            cell = f"cell {sheet_xml.cell_name(row, column)} of sheet {name!r}"
            faults.setdefault(column, f"{cell} {cause}")
    return table._replace(faults=faults)


def _cells(sheet: CalamineSheet, merged: list[sheet_xml.Merged]) -> list[list[str]]:
    """A cell that is merged over several rows counts in each that has anything of its own."""
    rows = [list(map(as_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    is_filled = list(map(any, rows))
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or merged:
        for row in range(top + 1, min(bottom + 1, len(rows))):
            if is_filled[row] and column < len(rows[row]):
                rows[row][column] = rows[top][column]
    return rows


def _text_columns(sheet: CalamineSheet, header: int) -> list[int]:
    """Those with no fraction that is stored as a number, whose point would be a decimal mark."""
    columns = zip(*sheet.to_python(skip_empty_area=False)[header + 1 :], strict=True)
    return [
        place
        for place, column in enumerate(columns)
        if not any(type(x) is float and not x.is_integer() for x in column)
    ]


def _notes_on_empty_cells(rows: list[list[str]]) -> list[str]:
    filled = [row for row in rows if any(row)]
    if not any(any(column) and not all(column) for column in zip(*filled, strict=True)):
        return []
    return [
        "Some cells count as empty. In this format that includes errors such as #DIV/0!, and may "
        "include merged cells. Save the workbook as .xlsx to have those checked."
    ]
