import csv
import gzip
import io
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_bandits.analysis.logs import cells as log_cells
from ppl_bandits.analysis.logs import files as log_files
from ppl_bandits.analysis.logs.numbers import is_text
from ppl_bandits.analysis.logs.numbers import numbers as numbers_of
from ppl_bandits.analysis.logs.totals import refuse_totals

CLEAN = "arm,reward\n007,1.5\nNA,0\n007,-2\n"
SEMICOLONS = "arm;reward\n007;1,5\nNA;0\n007;-2\n"


def read_log(path, arm, names, may_be_empty=(), decimal=None, **options):
    table = log_files.read_table(path, [arm, *names], **options)
    labels, arms = table.filled_labels(arm)
    found = numbers_of(table, names, may_be_empty, decimal)
    if names:
        refuse_totals(table, labels, arms, found[names[0]], found.get("trials"))
    return SimpleNamespace(labels=labels, arms=arms, numbers=found, place=table.place, table=table)


@pytest.fixture
def read(tmp_path):
    def read(content, numbers=("reward",), name="log.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, "arm", numbers, **options)

    return read


def parquet(path, query):
    duckdb.connect().execute(f"COPY ({query}) TO '{path}' (FORMAT parquet)")
    return path


def column(cells, separator=";"):
    return f"arm{separator}reward\n" + "".join(f'A{separator}"{cell}"\n' for cell in cells)


def assert_clean(log):
    assert log.labels == ["007", "NA"]
    assert log.arms.dtype == np.int32 and log.arms.tolist() == [0, 1, 0]
    assert log.numbers["reward"].dtype == np.float64
    assert log.numbers["reward"].tolist() == [1.5, 0, -2]


def assert_refused(cause, call, *args, **options):
    with pytest.raises(ValueError, match=cause) as error:
        call(*args, **options)
    assert str(error.value).startswith("log.") and "\n" not in str(error.value)


EXPORTS = {
    "clean": CLEAN,
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "excel": "\ufeffsep=;\r\n" + SEMICOLONS.replace("\n", "\r\n") + ";\r\n;;;\r\n",
    "joined": "\ufeffarm,reward\n007,1.5\n\ufeffNA,0\n007,-2\n",
    "mixed line ends": "arm,reward\r\n007,1.5\nNA,0\r007,-2\r\n",
    "title": '"Big" test, reward by arm, 5" screens\n\nExported, today\n' + SEMICOLONS,
    "padded title": "Results,\n,\n" + CLEAN,
    "blank rows": '\narm,reward\n\n007,1.5\n  \n,,,\n"",""\nNA,0\n007,-2\n\n',
    "spaces and case": ' Arm , REWARD\n 007 , 1.5\n"NA", "0"\n007\xa0,\t-2\n',
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators in the rows": "arm,reward\n007,1.5,\nNA,0,\n007,-2,\n",
    "a long cell": f"arm,reward,x\n007,1.5,{'x' * 200_000}\nNA,0,\n007,-2,\n",
    "other columns": ',arm,x,x,reward,\n0,007,"a\n\n""b",5",1.5,z\n1,NA,#,,0,\n2,007,;|,,-2,\n',
    "commas in the header": "arm;a, b, c;reward\n007;;1,5\nNA;;0\n007;;-2\n",
    "json lines": '{"arm": "007", "reward": 1.5}\n\n'
    '{"x": {"y": [1]}, "Z": 1, "reward": false, "arm": "NA"}\n'
    '{"arm": "007", "reward": "-2"}',
    "json array": '[{"arm": "007", "reward": 1.5}, {"arm": "NA", "reward": 0},'
    '{"arm": "007", "reward": -2}]',
    "indented json array": '\ufeff\n[\n {\n  "arm": "007",\n  "reward": 1.5\n },\n'
    ' {"arm": "NA", "reward": 0},\n {"arm": "007", "reward": -2}\n]\n',
    "a title in brackets": "[draft] results\n" + CLEAN,
    "json in the first column": 'x\tarm\treward\n{"a": 1}\t007\t1.5\n{"a": 1}\tNA\t0\n'
    '{"a": 1}\t007\t-2\n',
    "currency": "arm,reward\n007,$1.50\nNA,0\n007,($2.00)\n",
    "euros": "arm;reward\n007;1,5\xa0€\nNA;0,00 €\n007;-2 €\n",
    "percent": "arm,reward\n007,150%\nNA,0\n007,-200.0 %\n",
    "exact name first": "arm,Reward,reward\n007,9,1.5\nNA,9,0\n007,9,-2\n",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_clean_result(read, name):
    assert_clean(read(EXPORTS[name]))


def test_encodings_and_gzip(read):
    for encoding in ("cp1252", "utf-16", "utf-8", "utf-8-sig"):
        for label in ("5 €", "Größe", "é", "“½” • ™"):
            content = f"arm\treward\n{label}\t1\n".encode(encoding)
            assert read(content).labels == read(content, encoding=encoding).labels == [label]
    assert read("arm,reward\nЩи,1\n".encode("cp1251"), encoding="cp1251").labels == ["Щи"]
    assert_refused("unknown encoding: ansii", read, CLEAN, encoding="ansii")
    assert_clean(read(gzip.compress(CLEAN.encode()), name="log.csv.gz"))
    assert_refused("cannot be read", read, gzip.compress(CLEAN.encode())[:-9], name="log.csv.gz")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("rows", [0, 3, 5000])
@pytest.mark.parametrize("options", [{"encoding": "utf-8"}, {"encoding": "utf-8-sig"}])
def test_a_byte_of_another_encoding_is_refused_by_its_line(read, end, rows, options):
    start = f"\ufeffarm,reward{end}" + f"café,1{end}" * rows
    content = start.encode() + f"café,0{end}b,1{end}".encode("cp1252")
    assert_refused(f"line {rows + 2} is not utf-8.*0xe9.*--encoding", read, content, **options)


def test_a_named_encoding_is_the_only_one_tried(read):
    assert_refused("line 2 is not ascii", read, "arm,reward\né,1", encoding="ascii")
    assert_refused("line 1 is not utf-8.*utf-16", read, CLEAN.encode("utf-16"), encoding="utf-8")
    assert_refused("line 4 is not utf-16", read, CLEAN.encode("utf-16")[:-1], encoding="utf-16")
    assert read("arm,reward\né,1", encoding="cp1252").labels == ["Ã©"]


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1"])
def test_two_encodings_in_a_file_never_make_two_arms_of_one(read, encoding):
    content = "arm,reward\ncafé,1\n".encode(encoding) + "café,0\n".encode()
    assert_refused("line 3 has 'cafÃ©'.*'café' in another", read, content, encoding=encoding)
    assert_refused("line 3 has 'cafÃ©'", read, content)
    assert_refused("line 3 has 'cafÃ©'", read, content.decode(encoding))


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "lines",
    [
        ["arm reward note", 'A 1 "big', "B 0 x", 'C 1 5"'],
        ["arm reward note", 'A yes "big', "", 'C no 5"'],
        ["note arm reward", '"big A 0.5', "x B 0", '5" C 1'],
        ["arm reward", '"A 1', 'B" 0'],
        ["x arm note reward", '"a b" A " 1', 'c B " 0'],
    ],
)
def test_stray_quotes_do_not_join_rows(read, lines, separator):
    content = "\n".join(lines).replace(" ", separator)
    assert_refused(f"line 2 has a quote that is not closed until line {len(lines)}", read, content)


def test_a_cell_may_have_several_lines_and_a_quote_within_it(read):
    assert read('reward,arm\n1,"Hello\nthanks, Bob"\n').labels == ["Hello\nthanks, Bob"]
    assert read('arm\treward\n5" pan\t1\n7" pan\t0\n').labels == ['5" pan', '7" pan']


def test_labels_stay_text(read):
    labels = ["007", "7", "NA", "null", "1.0", "TRUE", "true", "#1", "arm"]
    assert read("arm,reward\n" + "".join(f"{label},1\n" for label in labels)).labels == labels
    assert read("arm,reward\ne\u0301,1\n\xe9,1\n").labels == ["\xe9"]


@pytest.mark.parametrize(
    ("cells", "separator", "decimal", "expected"),
    [
        (["TRUE", "false", "t", "F", " Yes", "no", "Y", "n"], ",", None, [1, 0] * 4),
        (["+3", "1E-2", ".5", "2.", "\u22124", "007"], ",", None, [3, 0.01, 0.5, 2, -4, 7]),
        (["1.234", "12.000"], ",", None, [1.234, 12]),
        (["1,234", "0.5", "1,234,567.5"], ",", None, [1234, 0.5, 1234567.5]),
        (["1,234", "12.000", "0,125", "1,5e3"], ";", None, [1.234, 12000, 0.125, 1500]),
        (["1 234,5", "1\u202f000", "1'000"], ";", None, [1234.5, 1000, 1000]),
        (["1,001", "12.000"], ";", ".", [1001, 12]),
        (["1,001", "-1.001", "1.000.000,5"], ",", ",", [1.001, -1001, 1000000.5]),
    ],
)
def test_numbers(read, cells, separator, decimal, expected):
    assert read(column(cells, separator), decimal=decimal).numbers["reward"].tolist() == expected


def test_another_column_settles_the_decimal_mark(read):
    log = read("arm;reward;n\nA;0,5;12.000\n", ["reward", "N"])
    assert log.numbers["N"].tolist() == [12000]
    content = "arm;reward;x;n\nA;0,5;0.5;12.000\n"
    assert_refused("'12.000'.*--decimal", read, content, ["reward", "x", "n"])
    assert_refused("'0,5'.*does not fit --decimal", read, content, decimal=".")


def test_empty_cells_where_they_are_allowed(read):
    log = read(column(["", " ", "NULL", "NA", "NaN", "\\N", "2"]), may_be_empty=["reward"])
    np.testing.assert_array_equal(log.numbers["reward"], [np.nan] * 6 + [2])


@pytest.mark.parametrize("cell", ["5 kg", "$", "inf", "1e999", "1_000", "1,23,4"])
def test_what_is_no_number_is_named(read, cell):
    with pytest.raises(ValueError) as error:
        read(column(["1", cell]), may_be_empty=["reward"])
    assert f"line 3 has {cell!r} in column 'reward', which is not a finite" in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (column(["5", "12.000"]), "line 3 has '12.000'.*--decimal"),
        (column(["1.234", "1,234"], ","), "line 3 has '1,234'.*--decimal"),
        (column(["1.5", "2,5"]), "line 2 has '1.5'.*line 3 has '2,5'"),
        (CLEAN + "\nB,NA\n", "line 6 has 'NA' in column 'reward', which is empty"),
        (column(["$5", "6", "7 €"]), "line 2 has '\\$5'.*line 4 has '7 €'.*one unit"),
        (column(["5%", "0.06"]), "line 2 has '5%'.*line 3 has '0.06'.*one unit"),
        ('{"arm": 1, "reward": 1}\n{"arm": 2, "rew', "line 2 .*not a JSON object"),
        (
            '{"arm": 1, "reward": 1}\n\n{"arm": 2}',
            "line 3 has '' in column 'reward', which is empty",
        ),
        ("// notes\n" + '{"arm": 1, "reward": 1}\n' * 2, "line 1 .*notes.*not a JSON object"),
        ('[{"arm": 1, "reward": 1},\n{"arm": 2, "rew', "not a whole JSON array.*line 2"),
        ('[{"arm": 1, "reward": 1}, 5]', "record 2 is not a JSON object"),
        ('[{"arm": 1, "reward": 1}, {"arm": 2}]', "record 2 has '' in column 'reward'"),
        ("[]", "no column 'arm'"),
        (CLEAN + "#REF!,1\n", "line 5 has '#REF!' in column 'arm'.*spreadsheet's error"),
        (CLEAN + "007 Total,9\n", "line 5 .*totals"),
        (CLEAN + " ,1\n", "line 5 has no label"),
        ("arm,reward,x\nA,1,\n,,note\n", "line 3 has no label"),
        ("Title\n\narm,reward\nA,1\n\nB,2,5\nC,3,5\n", "line 6 .*more cells"),
        ("arm,reward,note\nA,1,\nA,2,\nB,1,234,\n", "line 4 .*more cells"),
        ("arm,reward\nA,1,\nA,2,\nB,1,5\n", "line 4 .*more cells"),
        (CLEAN + "(3 rows)", "line 5 .*only 1 of the header's 2 cells"),
        ('arm,reward,x\nA,1,"a\nb"\nB,2\nC,1,x\n', "line 4 has only 2"),
        ('arm,reward,x\nA,1,"oops\nB,2,x\nC,3,y\n', "line 2 .*quote that is not closed"),
        ('arm,reward,x\nA,1,"oops\nB,2,"x"\nC,3,y\n', "line 2 .*quote that is not closed"),
        (CLEAN + CLEAN, "line 5 repeats the header"),
        ("A,1\narm,reward\nb,0\n", "line 1 .*looks like data"),
        (CLEAN + "Total,9\n", "line 5 .*totals"),
        ("arm,reward\n" + "A,1\nB,0\n" * 6 + "Gesamt,6\n", "line 14 .*totals"),
        ("Title\narm;clicks\nA;1\n", "no column 'reward'. The columns are 'arm', 'clicks'"),
        ("Title\ngroup;clicks\nA;1\n", "no column 'arm'. The columns are 'group', 'clicks'"),
        ("arm,Reward,REWARD\nA,1,2\n", r"columns 2 \('Reward'\) and 3"),
        ("arm,reward,reward\nA,1,2\n", "same name"),
        ("arm,reward\n,\n", "no rows"),
        ("", "empty"),
        (",,\n,,\n", "empty"),
        (b"PK\x03\x04", "cannot be read"),
        (b"PAR1 cut short", "cannot be read"),
    ],
)
def test_a_refusal_names_the_cause(read, content, cause):
    assert_refused(cause, read, content)


def test_a_fault_far_down_is_found(read):
    rows = "arm,reward\n" + "A,1\n\n" * 25_000
    assert_refused("line 50002 .*more cells", read, rows + "B,1,5\n")
    assert_refused("line 50002 has 'x' in", read, rows + "B,x\n")
    log = read(rows + '"B, b",0.5\n')
    assert log.numbers["reward"][-2:].tolist() == [1, 0.5]
    assert (log.labels[log.arms[-1]], log.place(25_000)) == ("B, b", "line 50002")


def test_a_place_is_a_line(read):
    assert read("Title\n\narm,reward\nA,1\n,\n\nB,2\n").place(1) == "line 7"
    assert read('arm,reward,x\nA,1,"a\nb"\nB,2,c\n').place(1) == "line 4"


def test_paths_and_names_are_literal(read, tmp_path):
    assert_refused("No such file", read_log, tmp_path / "log.*", "arm", [])
    folder = tmp_path / "arm=x" / "log.d"
    folder.mkdir(parents=True)
    assert_refused("directory", read_log, folder, "arm", [])
    parquet(folder / "a1.parquet", "SELECT 'other' AS arm")
    path = parquet(folder / "b", "SELECT 'this' AS arm").rename(folder / "a[1]*.parquet")
    assert read_log(path, "arm", []).labels == ["this"]
    name = 'it\'s "x"); --'
    log = read('arm,"it\'s ""x""); --"\nA,3\n', [name], name="o'[1]?.csv")
    assert log.numbers[name].tolist() == [3]


def test_parquet(tmp_path):
    path = parquet(
        tmp_path / "log.parquet",
        """SELECT {'arm': [1]} AS nested, * FROM (VALUES
        (7, true, 1.234::DECIMAL(5, 3), '1,5', 1::DOUBLE, 1::DOUBLE),
        (8, false, NULL, '2', 'nan', 'inf')) t(Arm, hit, price, text, gap, huge)""",
    )
    log = read_log(path, "arm", ["hit", "price", "text", "gap"], may_be_empty=["price", "gap"])
    assert (log.labels, log.place(1)) == (["7", "8"], "data row 2")
    expected = [[1, 0], [1.234, np.nan], [1.5, 2], [1, np.nan]]
    np.testing.assert_array_equal(list(log.numbers.values()), expected)
    assert_refused("data row 2 .*'price', which is empty", read_log, path, "arm", ["price"])
    assert_refused("data row 2 has 'inf'", read_log, path, "arm", ["huge"])


def test_the_limit_on_rows(read, tmp_path, monkeypatch):
    monkeypatch.setattr(log_cells, "MAX_LOG_ROWS", 3)
    assert_clean(read(CLEAN))
    assert_refused("more than 3 rows.*--trials", read, CLEAN + "B,1\n")
    path = parquet(tmp_path / "log.parquet", "SELECT range AS arm FROM range(4)")
    assert_refused("more than 3 rows", read_log, path, "arm", [])


@settings(derandomize=True, deadline=None, max_examples=8, database=None)
@given(
    rows=st.lists(
        st.tuples(
            st.text("aA07 ,;|\"'#é\n", min_size=1, max_size=5).map(lambda text: f"<{text}>"),
            st.floats(allow_nan=False, allow_infinity=False),
        ),
        min_size=1,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
)
def test_round_trip(tmp_path_factory, rows, separator, mark):
    path = tmp_path_factory.mktemp("trip") / "log.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        cells = [(label, repr(value).replace(".", mark)) for label, value in rows]
        csv.writer(file, delimiter=separator).writerows([("arm", "reward"), *cells])
    log = read_log(path, "arm", ["reward"], decimal=mark)
    labels = [log.labels[arm] for arm in log.arms]
    assert list(zip(labels, log.numbers["reward"], strict=True)) == rows


def test_a_workbook(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on each arm and its reward"])
    sheet = book.create_sheet("Data")
    day = date(2026, 1, 2)
    for row in [
        ["Title"],
        [],
        ["Arm", "reward", "day"],
        ["007", 1.5, day],
        ["NA", False],
        [],
        ["007", -2],
    ]:
        sheet.append(row)
    book.save(path := tmp_path / "log.xlsx")
    assert_clean(log := read_log(path, "arm", ["reward"], decimal=","))
    assert log.place(2) == "row 7" and log.table.labels("day")[0] == ["2026-01-02", ""]
    book.copy_worksheet(sheet)
    book.save(path)
    assert_refused("'Data', 'Data Copy'.*--sheet", read_log, path, "arm", ["reward"])
    assert_clean(read_log(path, "arm", ["reward"], sheet="data"))


def test_the_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))
    assert_clean(read_log(Path("-"), "arm", ["reward"], encoding="utf-16"))


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("A,300,10000 B,420,10000 Alle,720,20000", 4),
        ("Every,720,20000 A,300,10000 B,420,10000", 2),
        ("A,100,4000 A,200,6000 ΣA,300,10000 B,420,10000", 4),
        ("A,300,10000 B,420,10000 C,721,20000", None),
        ("A,1,2 B,1,2 C,2,4", None),
    ],
)
def test_a_total_is_known_by_its_numbers(read, rows, line):
    content = "\n".join(["arm,reward,trials", *rows.split()])
    if line:
        assert_refused(f"line {line} .*totals", read, content, ["reward", "trials"])
    else:
        assert read(content, ["reward", "trials"]).labels == ["A", "B", "C"]


def test_words_are_text_and_numbers_with_a_slip_are_not(read):
    table = read("arm,side,age,member\nA,N,31,Y\nA,S,3o,N\nA,N,45,\nA,N,46,N\n", []).table
    assert [is_text(table, name) for name in ("side", "age", "member")] == [True, False, False]
