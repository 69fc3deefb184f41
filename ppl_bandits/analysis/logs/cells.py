"""From rows of cells, of any kind of file, to a header and a table."""

from collections.abc import Iterable, Sequence
from itertools import batched, compress
from statistics import mode

import numpy as np

from ppl_bandits.analysis.logs.tables import GAP, Table, matches
from ppl_bandits.errors import InputError

MAX_LOG_ROWS = 50_000_000
MAX_HEADER_LINE = 50
# With more lists alive at once, the garbage collector would go over all objects again and again.
_ROWS_AT_ONCE = 2**9

# Each row comes with its number in the file.
type Rows = Iterable[tuple[int, list[str]]]


def check_size(rows: int) -> None:
    if rows > MAX_LOG_ROWS:
        raise InputError(
            f"there are more than {MAX_LOG_ROWS:,} rows. Add them up to one row for each arm "
            "(and context), and name the column of counts with --trials."
        )


def names_found(cells: list[str], names: Sequence[str]) -> int:
    return sum(bool(matches(cells, name)) for name in names)


def find_header(readings: list[list[list[str]]], names: Sequence[str]) -> tuple[int, int]:
    """The first line with all the names, or else the likeliest header, and which way to read it."""

    def merit(place: tuple[int, int]) -> tuple[int, int]:
        line, way = place
        cells = readings[line][way]
        found = names_found(cells, names)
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


def as_table(header: list[str], rows: Rows, unit: str, pads: bool = False) -> Table:
    """Each column is kept as long strings, which take far less memory than its cells."""
    blocks: list[list[str]] = []
    numbers, size, usual = [np.zeros(0, np.int32)], 0, 0
    for block in batched(rows, _ROWS_AT_ONCE):
        lines, cells = zip(*block, strict=True)
        filled = [bool("".join(row).strip()) for row in cells]
        kept = list(compress(cells, filled))
        lengths = np.array([*map(len, kept)])
        numbers.append(np.array(lines, np.int32)[filled])
        check_size(size := size + len(kept))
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
    return Table(header, size, column, lambda row: f"{unit} {lines_of[row]}")
