"""CSV as people and spreadsheets really save it: as a grid of cells, and the numbers in them."""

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
from rackfabric.base.errors import InputError, at_line, located
from rackfabric.base.units import parse_size, quoted

_SEPARATORS = "\t;|, "  # In order of preference: commas and spaces also turn up inside cells.
HEAD_LINES = 200
_END_MARK = "\x01"  # Appended as a last row. If an unclosed quote swallows it, that shows.
# Lines to skip: comments (but not a spreadsheet's #N/A or #REF!), and Markdown fences and rules.
_NOT_DATA = re.compile(
    r'^[ \t]*+(?:"?#(?!N/A|[A-Z/0]+[!?]).*|```\w*|[|:+ ]*+[-=]{3}[-=|:+ \t]*+)$', re.MULTILINE
)
# Numbers such as 1,250, in which the mark could be a decimal mark or a thousands separator.
_AMBIGUOUS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}(?![\d.,eE])") for mark in ".,"}
# Numbers that prove which mark is the decimal one. For a point: 1.5, 1.2500, 0.125, 1,250.000 or 1,250,000.
_PROVES_DECIMAL = {
    mark: re.compile(
        rf"^[-+]?(?:\d++[{mark}](?:\d\d?|\d{{4,}}+|\d++[eE][-+]?\d++)|(?:0|\d{{4,}}+)[{mark}]\d++"
        rf"|\d{{1,3}}[{other}]\d{{3}}(?:[{other}]\d{{3}})*+(?:[{mark}]\d++|(?<=[{other}]\d{{3}}[{other}]\d{{3}})))"
        r"(?: ?[A-Za-z/%]*)$",
        re.MULTILINE,
    )
    for mark, other in (".,", ",.")
}
_SUM_TOLERANCE = 1e-3  # Relative. The cells that a total sums may have been rounded.
_MAX_TOTAL_ROUNDING = 0.03


@dataclass(frozen=True)
class CellGrid:
    """The cells of a file's rows, in one flat array: a list for each row would take far longer to build."""

    path: str | Path
    separator: str
    cells: NDArray[Any]
    starts: Ints  # The index of each row's first cell, and then the number of cells.
    lines: Ints  # Each row's line in the file.
    line_word: str = "line"  # The rows of a JSON array are items, and not lines.

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> list[str]:
        """Return one row's cells."""
        return list(self.cells[self.starts[index] : self.starts[index + 1]])

    def column(self, index: int) -> NDArray[Any]:
        """Return one column's cells, empty where a row is too short."""
        positions = self.starts[:-1] + index
        return np.where(positions < self.starts[1:], self.cells.take(positions, mode="clip"), "")

    def where(self, row: int) -> str:
        """Return how messages name a row."""
        return f"{self.path}, {self.line_word} {self.lines[row]}"


def separators(text: str) -> str:
    """Return the separators that the text may use, the likeliest first."""
    declared = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)
    return declared[1] if declared and declared[1] in _SEPARATORS + ":" else _SEPARATORS


def first_lines(text: str) -> Iterator[tuple[str, int]]:
    """Yield the first lines that are not empty, each with the index in `text` at which it ends."""
    for line in islice(re.finditer(r"[^\n]+", text), HEAD_LINES):
        yield line[0], line.end()


def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of one line. Only the start of a very long line is read."""
    cells = next(csv.reader([line[:20_000].strip(" ")], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def split_grid(text: str, path: str | Path, separator: str, start: int = 0) -> CellGrid:
    """Return the cells of the text from `start` on, without empty rows and comments."""
    body = text[start:]
    while separator == " " and "  " in body:
        body = body.replace("  ", " ")
    if body.count(separator) + body.count("\n") > limits.MAX_TABLE_CELLS:
        raise InputError(f"{path}: the table has more cells than the limit of {limits.MAX_TABLE_CELLS:,}.")
    if any(mark in body for mark in ("#", "```", "---", "===")):
        body = _NOT_DATA.sub("", body)
    reader = csv.reader(io.StringIO(f"{body}\n{_END_MARK}"), delimiter=separator, skipinitialspace=True)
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
    if not cells or cells[-1] != _END_MARK:
        line = first_line + (lines[-1] if cells and cells[-1].endswith(_END_MARK) else done)
        raise InputError(f"{at_line(path, line)}: a quote is never closed, or a cell is far too long.")
    stripped = np.array(list(map(str.strip, cells)), dtype=object)
    starts = offsets(np.array(widths[:-1], dtype=np.int64))
    return CellGrid(path, separator, stripped, starts, np.array(lines[:-1], dtype=np.int64) + first_line)


def read_numbers(
    cells: Sequence[str], parse: Callable[[str], float], grid: CellGrid, where: Callable[[int], str]
) -> Floats:
    """Return each cell as read by `parse`, which is `parse_number` or `parse_size`.

    `where` names a cell by its index, for messages.
    """
    joined = "\n".join(cells)
    mark = _decimal_mark(joined) or _table_decimal_mark(joined, grid)
    point_may_group_digits = "." in joined and (mark == "," or (grid.separator == ";" and not mark))
    if not point_may_group_digits:
        with suppress(ValueError):
            # Bare numbers are the usual case, and far faster this way.
            bare = joined.replace(",", ".").split("\n") if mark == "," else cells
            values = np.array(bare, dtype=np.float64)
            # If `parse` accepts the extremes, every value is within its limits.
            magnitudes = np.abs(values[values != 0])
            for extreme in (values.min(), values.max(), magnitudes.min() if len(magnitudes) else 0):
                parse(repr(float(extreme)))
            if len(values) == len(cells):
                return values + 0.0  # Adding zero turns -0.0 into 0.0.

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


def is_total(cell: str, parts: Sequence[str], grid: CellGrid) -> bool:
    """Return whether a cell is the sum of two or more others. Empty cells count as 0."""
    try:
        texts = ["0" if text in ("", "-") else text for text in (cell, *parts)]
        values = read_numbers(texts, parse_size, grid, str)
    except InputError:
        return False
    # A total such as 2.1 GB has been rounded to its last digit.
    digits = re.match(r"([0-9]+)[.,]([0-9]{1,2})(?![0-9])", cell)
    rounding = min(1 / max(int(digits[1] + digits[2]), 1), _MAX_TOTAL_ROUNDING) if digits else 0.0
    tolerance = _SUM_TOLERANCE + rounding
    return len(parts) > 1 and bool(np.isclose(values[0], values[1:].sum(), rtol=tolerance, atol=0))


def _decimal_mark(joined: str) -> str | None:
    """Return "." or "," if some cells can only be read with that decimal mark, and none needs the other."""
    if "," not in joined and "." not in joined:
        return "."
    proven = [mark for mark, proof in _PROVES_DECIMAL.items() if proof.search(joined)]
    return proven[0] if len(proven) == 1 else None


def _table_decimal_mark(joined: str, grid: CellGrid) -> str | None:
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
