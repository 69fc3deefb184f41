"""Cells that a workbook shows in one way and stores in another."""

import zipfile

import openpyxl
import pytest

from ppl_bandits.analysis.logs import sheet_xml
from ppl_bandits.analysis.logs.files import read_table
from ppl_bandits.analysis.logs.numbers import numbers

HEADER = ["country", "arm", "reward"]


@pytest.fixture
def excel(tmp_path):
    def table(rows, merged=()):
        book = openpyxl.Workbook()
        book.active.append(["#REF!"])
        sheet = book.create_sheet("R&D")
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
        book.save(tmp_path / "log.xlsx")
        return read_table(tmp_path / "log.xlsx", HEADER)

    return table


def texts(table, name):
    labels, codes = table.labels(name)
    return [labels[code] for code in codes]


def test_a_merged_cell_counts_in_each_of_its_rows(excel):
    rows = [["Title"], HEADER, ["de", "A", 1], [None, "B", 0], [None, "A", 0], ["fr", "B", 1]]
    assert texts(excel(rows), "country") == ["de", "", "", "fr"]
    assert texts(excel(rows, ["A1:C1", "A3:A4"]), "country") == ["de", "de", "", "fr"]


def test_a_row_that_is_only_tall_counts_once(excel):
    merged = [f"{column}{row}:{column}{row + 1}" for column in "ABC" for row in (1, 3)]
    table = excel([HEADER, [], ["de", "A", 1], [], ["fr", "B", 0]], merged)
    assert texts(table, "arm") == ["A", "B"]


def test_a_header_of_two_rows_may_have_merged_names(excel):
    rows = [["country", "arm", "Results"], [None, None, "reward"], ["de", "A", 1]]
    assert texts(excel(rows, ["A1:A2", "B1:B2"]), "arm") == ["A"]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("#DIV/0!", "error #DIV/0!"), ("#N/A", "error #N/A"), ("=1+1", "never calculated")],
)
def test_a_cell_with_no_value_is_named_if_its_column_is_used(excel, cell, cause):
    table = excel([[], [None, *HEADER], [None, "de", "A", 1], [None, cell, "B", cell]])
    assert texts(table, "arm") == ["A", "B"]
    with pytest.raises(ValueError, match=f"^log.xlsx: cell D4 of sheet 'R&D' .*{cause}"):
        numbers(table, ["reward"], may_be_empty=["reward"])
    with pytest.raises(ValueError, match=f"cell B4 .*{cause}"):
        table.labels("country")


def test_errors_above_and_below_the_rows_do_no_harm(excel):
    table = excel([["#REF!"], HEADER, ["de", "A", 1], [None, None, "#DIV/0!"], [None, None, "=1"]])
    assert numbers(table, ["reward"])["reward"].tolist() == [1]
    assert texts(table, "country") == ["de"] and not table.notes


def test_an_id_that_a_workbook_has_rounded_is_refused(excel):
    with pytest.raises(ValueError, match="row 3 has .* 'arm'.*rounded to a float"):
        excel([HEADER, ["de", 10**14 + 1, 1], ["de", 10**17 + 1, 0]]).filled_labels("arm")


def test_a_point_in_text_may_mark_thousands_and_one_in_a_number_may_not(excel):
    table = excel([[*HEADER, "x", "y"], ["de", "A", "1.200", 1.234, "0,5"], ["de", "B", 18, 2, 1]])
    with pytest.raises(ValueError, match="row 2 has '1.200'.*--decimal"):
        numbers(table, ["reward", "x"])
    for found in (numbers(table, ["reward", "x", "y"]), numbers(table, ["reward", "x"], (), ",")):
        assert (found["reward"].tolist(), found["x"].tolist()) == ([1200, 18], [1.234, 2])
    assert numbers(table, ["reward"], decimal=".")["reward"].tolist() == [1.2, 18]


def test_cells_are_named_as_a_spreadsheet_names_them():
    for column in (0, 25, 26, 701, 702, 16383):
        letters = openpyxl.utils.get_column_letter(column + 1)
        assert sheet_xml.cell_name(4, column) == f"{letters}5"


def test_a_format_that_hides_errors_gets_a_note_on_its_empty_cells(excel, monkeypatch):
    monkeypatch.setattr(sheet_xml, "errors", lambda data, sheet: None)
    assert not excel([HEADER, ["de", "A", 1]]).notes
    (note,) = excel([HEADER, ["de", "A", 1], ["#N/A", "B", 0]]).notes
    assert "#DIV/0!" in note and ".xlsx" in note


def test_an_open_document_has_merged_cells_and_errors_too(tmp_path):
    def cell(text, more=""):
        kind = 'office:value-type="string"'
        return f"<table:table-cell {kind} {more}><text:p>{text}</text:p></table:table-cell>"

    def row(*cells, more=""):
        return f"<table:table-row {more}>{''.join(cells)}</table:table-row>"

    error = cell("#DIV/0!", 'office:string-value="" calcext:value-type="error"')
    rows = [
        row("<table:table-cell/>", more='table:number-rows-repeated="2"'),
        row(*map(cell, HEADER)),
        row(cell("de", 'table:number-rows-spanned="2"'), cell("A"), cell("1")),
        row("<table:covered-table-cell/>", cell("B"), cell("0")),
        row(cell("x", 'table:number-columns-repeated="2"'), error),
    ]
    spaces = [
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    ]
    spaces += [
        'xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
    ]
    with zipfile.ZipFile(path := tmp_path / "log.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
            f'<table:table table:name="Data">{"".join(rows)}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    table = read_table(path, HEADER)
    assert texts(table, "country") == ["de", "de", "x"]
    with pytest.raises(ValueError, match="cell C6 of sheet 'Data' has the error #DIV/0!"):
        table.column("reward")
