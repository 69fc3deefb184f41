"""From a file of CSV, JSON, Parquet or a spreadsheet to a table."""

import gzip
import io
import shutil
import sys
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import duckdb
import numpy as np

from ppl_bandits.analysis.logs.cells import check_size
from ppl_bandits.analysis.logs.tables import Table
from ppl_bandits.analysis.logs.text_files import read_text
from ppl_bandits.analysis.logs.workbooks import DAMAGE, read_workbook
from ppl_bandits.data.exact import may_be_rounded
from ppl_bandits.errors import InputError

MAX_LOG_BYTES = 8 * 2**30


def read_table(
    path: Path, names: Sequence[str], encoding: str | None = None, sheet: str | None = None
) -> Table:
    """The table whose header has `names`. The path "-" is the standard input."""
    title = "standard input" if str(path) == "-" else path.name or str(path)
    try:
        data = _contents(path)
        if data.startswith(b"PAR1"):
            table = _parquet(data)
        elif data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            table = read_workbook(data, names, sheet)
        else:
            table = read_text(data, names, encoding)
        table = table.checked(title, names)
    except (OSError, EOFError, zlib.error, duckdb.Error, *DAMAGE) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"{title}: cannot be read: {cause:.200}") from error
    except InputError as error:
        raise InputError(f"{title}: {error}") from None
    return table.matured()


def _contents(path: Path) -> bytes:
    contents = io.BytesIO()
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        source: Any = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
        while contents.write(source.read(2**20)):
            if contents.tell() > MAX_LOG_BYTES:
                raise InputError(
                    f"it is over {MAX_LOG_BYTES // 2**30} GiB. Leave out unused columns."
                )
    return contents.getvalue()


def _parquet(data: bytes) -> Table:
    def column(place: int) -> np.ndarray:
        # By position, so that no column's name is ever part of a query.
        chosen = rows.project(f"#{place + 1}")
        # DuckDB's own cast of a wide decimal can miss a whole number, and that of text cannot.
        is_decimal = chosen.types[0].id == "decimal"
        typed = chosen.project("#1::VARCHAR::DOUBLE") if is_decimal else chosen
        array = typed.df().iloc[:, 0].to_numpy()
        if may_be_rounded(array):
            # Decimals, and integers with a null, come as floats unless they come one by one.
            return np.array([value for (value,) in chosen.fetchall()], object)
        return array

    # Columns are read when they are asked for, so the copy lasts as long as that function.
    weakref.finalize(column, shutil.rmtree, folder := mkdtemp(), ignore_errors=True)
    (copy := Path(folder, "log")).write_bytes(data)
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    rows = db.read_parquet(str(copy), binary_as_string=True)
    check_size(size := len(rows))
    return Table(rows.columns, size, column, lambda row: f"data row {row + 1}")
