"""CSV as people and spreadsheets really save it: as a grid of cells, or as a table with named columns."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base import limits, progress
from rackfabric.base.arrays import Floats, Ints, expand, offsets
from rackfabric.base.errors import InputError, at_line, located, note
from rackfabric.base.files.text import read_text
from rackfabric.base.units import parse_number, parse_size, quoted, quoted_list

_SEPARATORS = "\t;|, "  # In order of preference: commas and spaces also turn up inside cells.
_HEAD_LINES = 200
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
        return at_line(self.path, int(self.lines[row]))


def separators(text: str) -> str:
    """Return the separators that the text may use, the likeliest first."""
    declared = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)
    return declared[1] if declared and declared[1] in _SEPARATORS + ":" else _SEPARATORS


def first_lines(text: str) -> Iterator[tuple[str, int]]:
    """Yield the first lines that are not empty, each with the index in `text` at which it ends."""
    for line in islice(re.finditer(r"[^\n]+", text), _HEAD_LINES):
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


# Tables with named columns

Columns = Mapping[str, Sequence[str]]
"""Each column's name, and the other names under which a header may give it."""

_SIZE_UNIT = re.compile(r"(.+?)[ _(\[]+(?:in )?([kmgtp]i?b|b|bytes)[)\]]?", re.IGNORECASE)


@dataclass(frozen=True)
class CsvHeader:
    """A table's row of column names. The dicts are keyed by the names that the reader asked for."""

    separator: str
    end: int  # The index in the text at which the header ends.
    cells: list[str]
    positions: dict[str, int]
    size_units: dict[str, str]  # Such as the "GB" of "size (GB)".
    ambiguous: dict[str, list[str]]  # The header's cells, where two name a column equally well.


@dataclass(frozen=True)
class CsvTable:
    """The rows under a header. A column that is optional and absent reads as empty cells."""

    header: CsvHeader
    grid: CellGrid
    rows: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return name in self.header.positions

    def where(self, row: int, name: str | None = None) -> str:
        """Return how messages name a row, counted from 0, or one cell of it."""
        return self.grid.where(int(self.rows[row])) + (f": {name}" if name else "")

    def text(self, name: str) -> list[str]:
        """Return a column's cells, without the spaces around them."""
        if name not in self:
            return [""] * len(self)
        texts: list[str] = self.grid.column(self.header.positions[name])[self.rows].tolist()
        return texts

    def numbers(self, name: str, empty: float | None = None) -> Floats:
        """Return a column of finite numbers. An empty cell is `empty`, or an error if that is None."""
        texts = self.text(name)
        filled = texts if empty is None else [cell or "0" for cell in texts]
        values = read_numbers(filled, parse_number, self.grid, partial(self.where, name=name))
        return values if empty is None else np.where([bool(cell) for cell in texts], values, empty)

    def integers(self, name: str, empty: int | None = None) -> Ints:
        """Return a column of whole numbers."""
        values = self.numbers(name, empty)
        wrong = np.flatnonzero((values != np.rint(values)) | (np.abs(values) > 2**53))
        if len(wrong):
            given = quoted(self.text(name)[wrong[0]])
            raise InputError(
                f"{self.where(wrong[0], name)}: {given} is not a whole number of up to 15 digits."
            )
        return values.astype(np.int64)

    def sizes(self, name: str) -> Floats:
        """Return a column of sizes in bytes. A unit may stand in each cell, or in the header: "size (GB)"."""
        texts = self.text(name)
        if unit := self.header.size_units.get(name):
            texts = [cell + unit if cell[-1:].isdigit() else cell for cell in texts]
        return read_numbers(texts, parse_size, self.grid, partial(self.where, name=name))


def read_table(path: str | Path, columns: Columns, optional: Collection[str] = ()) -> CsvTable:
    """Return the table in a CSV file. It must have a row, and each of `columns` that is not `optional`.

    Names match whatever their letter case, spaces and punctuation. Other columns get a note.
    """
    text = read_text(path)
    return parse_table(text, path, find_header(text, path, columns), columns, optional)


def find_header(text: str, path: str | Path, columns: Columns) -> CsvHeader | None:
    """Return the line near the top that names the most of `columns`, if any names one."""
    if text.count("\n") > limits.MAX_TABLE_ROWS + _HEAD_LINES:
        raise InputError(f"{path}: the table has more rows than the limit of {limits.MAX_TABLE_ROWS:,}.")
    names = {fold_name(alias): name for name, aliases in columns.items() for alias in (*aliases, name)}
    found: list[tuple[tuple[int, ...], CsvHeader]] = []
    for line, end in first_lines(text):
        letters = fold_name(line[:2000])
        if any(alias in letters for alias in names):
            for separator in separators(text):
                header = _as_header(split_line(line[:2000], separator), separator, end, names)
                # A comment may list the columns in prose, so a real row and a real separator come first.
                score = (len(header.positions), separator != " ", not line.startswith("#"), -len(found))
                found.append((score, header))
    best = max(found, key=lambda entry: entry[0])[1] if found else None
    return best if best and best.positions else None


def parse_table(
    text: str, path: str | Path, header: CsvHeader | None, columns: Columns, optional: Collection[str] = ()
) -> CsvTable:
    """Return the table under the header that `find_header` found in the text."""
    needed = [name for name in columns if name not in optional]
    if header is None:
        problem = "no header names the columns" if text.strip() else "the file is empty"
        raise InputError(f"{path}: {problem}. It needs the columns {', '.join(needed)}.")
    with located(at_line(path, text.count("\n", 0, header.end) + 1)):
        missing = [name for name in needed if name not in header.positions]
        if missing:
            raise InputError(f"the header lacks {', '.join(missing)}. It needs {', '.join(needed)}.")
        if header.ambiguous:
            name, both = next(iter(header.ambiguous.items()))
            raise InputError(f"{' and '.join(map(quoted, both[:2]))} may both be '{name}'. Rename one.")
    grid = split_grid(text, path, header.separator, header.end)
    repeated = np.ones(len(grid), dtype=np.bool_)  # Concatenated files repeat their header.
    for position in list(header.positions.values())[:2]:
        repeated &= grid.column(position) == header.cells[position]
    if repeated.all():
        raise InputError(f"{path}: there are no rows under the header.")
    _check_widths(grid, header)
    used = header.positions.values()
    if unused := [cell for position, cell in enumerate(header.cells) if cell and position not in used]:
        note(f"{path}: these columns are not used: {quoted_list(unused)}.")
    return _without_totals(CsvTable(header, grid, np.flatnonzero(~repeated)), needed)


def _without_totals(table: CsvTable, needed: Sequence[str]) -> CsvTable:
    """Leave out the last row if it is the sum of a column, and cannot be a row of data."""
    first, last, above = (replace(table, rows=table.rows[part]) for part in np.s_[:1, -1:, :-1])

    def lacks_data(name: str) -> bool:
        """The last row's cell is empty, or is a word in a column of numbers."""
        [first_cell], [last_cell] = first.text(name), last.text(name)
        return not last_cell or (first_cell[:1].isdigit() and not last_cell[0].isdigit())

    def sums_column(name: str) -> bool:
        [cell] = last.text(name)
        return bool(cell.strip("0.,")) and is_total(cell, above.text(name), table.grid)

    if any(map(lacks_data, needed)) and any(map(sums_column, table.header.positions)):
        note(f"{last.where(0)}: this row holds totals, and is left out.")
        return above
    return table


def fold_name(name: str) -> str:
    """Return only the letters and digits of a column's name, in small letters."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _as_header(row: list[str], separator: str, end: int, names: Mapping[str, str]) -> CsvHeader:
    """Match a row's cells to columns. `names` gives the column of each folded name or alias."""
    row = row[1:] if separator == " " and row[:1] == ["#"] else row
    matches: dict[str, list[tuple[bool, int, str]]] = {}
    for position, cell in enumerate(row):
        with_unit = None if fold_name(cell) in names or len(cell) > 80 else _SIZE_UNIT.fullmatch(cell)
        spelled = fold_name(with_unit[1] if with_unit else cell)
        if spelled in names:
            is_alias = spelled != fold_name(names[spelled])
            unit = with_unit[2] if with_unit else "b"
            matches.setdefault(names[spelled], []).append((is_alias, position, unit))
    header = CsvHeader(separator, end, row, {}, {}, {})
    for name, candidates in matches.items():
        is_alias, header.positions[name], unit = min(candidates)  # A column's own name beats an alias.
        if unit.lower() not in ("b", "bytes"):
            # Headers are often all in small letters, and no table counts sizes in bits.
            header.size_units[name] = unit.upper() if unit.islower() else unit
        if len(equals := [row[position] for alias, position, _ in candidates if alias == is_alias]) > 1:
            header.ambiguous[name] = equals
    return header


def _check_widths(grid: CellGrid, header: CsvHeader) -> None:
    """Raise if a row has more cells than the header, as when an unquoted number contains a comma.

    Otherwise the later cells of that row would silently be read as the wrong columns.
    """
    width = max(position for position, cell in enumerate(header.cells) if cell) + 1
    row, beyond = expand(np.maximum(np.diff(grid.starts) - width, 0))
    extra_cells = grid.cells[grid.starts[row] + width + beyond]
    row_with_comment = -1
    for at in np.flatnonzero(extra_cells != ""):
        if extra_cells[at].startswith("#"):
            row_with_comment = row[at]
        # A spreadsheet may have remarks in a column that has no name.
        is_remark = width + beyond[at] < len(header.cells) and not extra_cells[at][0].isdigit()
        if not is_remark and row[at] != row_with_comment:
            raise InputError(
                f"{grid.where(row[at])}: the row has more cells than the header. If a number or a name holds "
                f"{quoted(grid.separator)}, which separates the cells, put it in quotes or write it without."
            )
