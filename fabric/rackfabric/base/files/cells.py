"""Cutting the text of a table into cells, and reading a column of them as numbers."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base import limits, progress
from rackfabric.base.arrays import Floats, Ints, offsets
from rackfabric.base.errors import InputError
from rackfabric.base.files.where import at_line, located
from rackfabric.base.units import quoted

_SEPARATORS = "\t;|, "  # In order of preference: commas and spaces also turn up inside cells.
_HEAD_LINES = 200
_END = "\x01"
# Lines to skip: comments (but not a spreadsheet's #N/A or #REF!), and Markdown fences and rules.
_NOT_DATA = re.compile(
    r'^[ \t]*+(?:"?#(?!N/A|[A-Z/0]+[!?]).*|```\w*|[|:+ ]*+[-=]{3}[-=|:+ \t]*+)$', re.MULTILINE
)
# Numbers such as 1,250, in which the mark could be a decimal mark or a thousands separator.
_AMBIGUOUS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}(?![\d.,eE])") for mark in ".,"}
_PROVES_DECIMAL = {
    mark: re.compile(
        rf"^[-+]?(?:\d++[{mark}](?:\d\d?|\d{{4,}}+|\d++[eE][-+]?\d++)|(?:0|\d{{4,}}+)[{mark}]\d++"
        rf"|\d{{1,3}}[{other}]\d{{3}}(?:[{other}]\d{{3}})*+(?:[{mark}]\d++|(?<=[{other}]\d{{3}}[{other}]\d{{3}})))"
        r"(?: ?[A-Za-z/%]*)$",
        re.MULTILINE,
    )
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class Grid:
    """The cells of a file's rows, in one flat array: a list for each row would take far longer to build."""

    path: str | Path
    separator: str
    cells: NDArray[Any]
    starts: Ints
    lines: Ints

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> list[str]:
        """Return one row's cells."""
        return list(self.cells[self.starts[index] : self.starts[index + 1]])

    def column(self, index: int) -> NDArray[Any]:
        """Return one column's cells, empty where a row is too short."""
        place = self.starts[:-1] + index
        return np.where(place < self.starts[1:], self.cells.take(place, mode="clip"), "")

    def where(self, row: int) -> str:
        """Return how messages name a row."""
        return at_line(self.path, int(self.lines[row]))


def separators(text: str) -> str:
    """Return the separators that the text may use, the likeliest first."""
    declared = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)
    return declared[1] if declared and declared[1] in _SEPARATORS + ":" else _SEPARATORS


def head(text: str) -> Iterator[tuple[str, int]]:
    """Yield the first lines that hold anything, each with the place where it ends."""
    for line in islice(re.finditer(r"[^\n]+", text), _HEAD_LINES):
        yield line[0], line.end()


def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of a single line, of which only the start counts if it is very long."""
    cells = next(csv.reader([line[:20_000].strip(" ")], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def check_size(text: str, path: str | Path) -> None:
    """Refuse a table that is past the limits, before any of it is cut into cells."""
    if text.count("\n") > limits.MAX_TABLE_ROWS + _HEAD_LINES:
        raise InputError(f"{path}: the table has more rows than the limit of {limits.MAX_TABLE_ROWS:,}.")


def split_grid(text: str, path: str | Path, separator: str, start: int = 0) -> Grid:
    """Return the cells of the text from `start` on, without empty rows and comments."""
    body = text[start:]
    while separator == " " and "  " in body:
        body = body.replace("  ", " ")
    if body.count(separator) + body.count("\n") > limits.MAX_TABLE_CELLS:
        raise InputError(f"{path}: the table has more cells than the limit of {limits.MAX_TABLE_CELLS:,}.")
    if any(mark in body for mark in ("#", "```", "---", "===")):
        body = _NOT_DATA.sub("", body)
    reader = csv.reader(io.StringIO(f"{body}\n{_END}"), delimiter=separator, skipinitialspace=True)
    cells: list[str] = []
    widths, lines, done = [], [], 0
    with suppress(csv.Error):  # An unclosed quote overflows the cell size limit. It is reported below.
        for row in reader:
            if "".join(row).strip():
                cells += row
                widths.append(len(row))
                lines.append(done)
            done = reader.line_num
    first_line = text.count("\n", 0, start) + 1
    if not cells or cells[-1] != _END:
        line = first_line + (lines[-1] if cells and cells[-1].endswith(_END) else done)
        raise InputError(f"{at_line(path, line)}: a quote is never closed, or a cell is far too long.")
    stripped = np.array(list(map(str.strip, cells)), dtype=object)
    starts = offsets(np.array(widths[:-1], dtype=np.int64))
    return Grid(path, separator, stripped, starts, np.array(lines[:-1], dtype=np.int64) + first_line)


def read_numbers(
    cells: Sequence[str], parse: Callable[[str], float], grid: Grid, where: Callable[[int], str]
) -> Floats:
    """Return `parse` of each cell, where `parse` is `parse_number` or `parse_size`."""
    joined = "\n".join(cells)
    mark = _decimal_mark(joined) or _table_decimal_mark(joined, grid)
    doubtful = "." in joined and (mark == "," or (grid.separator == ";" and not mark))
    if not doubtful:
        with suppress(ValueError):
            # Bare numbers are the usual case, and far faster this way.
            bare = joined.replace(",", ".").split("\n") if mark == "," else cells
            values = np.array(bare, dtype=np.float64)
            sizes = np.abs(values[values != 0])
            for extreme in (values.min(), values.max(), *(sizes[[sizes.argmin()]] if len(sizes) else ())):
                parse(repr(float(extreme)))
            if len(values) == len(cells):
                return values + 0.0

    # Otherwise parse each distinct cell once.
    known = dict.fromkeys(cells, 0.0)
    for done, cell in enumerate(known, start=1):
        try:
            if len(cell) < 16 and cell.isascii() and cell.isdigit():
                known[cell] = float(cell)  # This keeps one odd cell from slowing a million plain ones.
            else:
                known[cell] = parse(_disambiguate(cell, mark, grid.separator))
        except InputError as error:
            with located(where(cells.index(cell))):
                raise error if cell else InputError("the cell is empty. Fill it in.") from None
        if not done % 50_000:
            progress.detail("Reading a table", done, len(known))
    return np.fromiter(map(known.__getitem__, cells), np.float64, len(cells))


def _decimal_mark(joined: str) -> str | None:
    """Return "." or "," if some cells can only be read with that decimal mark, and none needs the other."""
    if "," not in joined and "." not in joined:
        return "."
    proven = [mark for mark, proof in _PROVES_DECIMAL.items() if proof.search(joined)]
    return proven[0] if len(proven) == 1 else None


def _table_decimal_mark(joined: str, grid: Grid) -> str | None:
    """Find the decimal mark from the whole table, for an ambiguous column such as 1,250 and 2,500."""
    if "," not in joined and grid.separator != ";":
        return None
    return _decimal_mark("\n".join(grid.cells[:100_000]) + "\n,")


def _disambiguate(cell: str, mark: str | None, separator: str) -> str:
    """Return the cell with a 1,000 or 1.000 rewritten to what it means in this table."""
    for sign, ambiguous in _AMBIGUOUS.items():
        if ambiguous.match(cell):
            if mark:
                return cell.replace(sign, "" if sign != mark else ".", 1)
            if sign == "." and separator == ";":
                raise InputError(
                    f"{quoted(cell)} is ambiguous in a file with semicolons: the point may be a decimal "
                    "point or separate thousands. Write no separator of thousands, or one more decimal."
                )
    return cell
