"""Tables with named columns, from CSV or from JSON objects."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base import limits
from rackfabric.base.arrays import Floats, Ints, expand
from rackfabric.base.errors import InputError, at_line, located, note
from rackfabric.base.files.grid import (
    HEAD_LINES,
    CellGrid,
    first_lines,
    is_total,
    read_numbers,
    separators,
    split_grid,
    split_line,
)
from rackfabric.base.files.text import read_text
from rackfabric.base.units import TIME_UNITS, parse_number, parse_size, parse_time, quoted, quoted_list

Columns = Mapping[str, Sequence[str]]
"""Each column's name, and the other names under which a header may give it.

A name that ends in `_s` is a time. Its header may have another unit, as in "Start (us)", or none.
"""

_SIZE_UNIT = re.compile(r"(.+?)[ _(\[]+(?:in )?([kmgtp]i?b|b|bytes)[)\]]?", re.IGNORECASE)
_TIME_UNIT = re.compile(rf"(.+?)[ _(\[]+(?:in )?({'|'.join(TIME_UNITS)})[)\]]?", re.IGNORECASE)


@dataclass(frozen=True)
class CsvHeader:
    """A table's row of column names. The dicts are keyed by the names that the reader asked for."""

    separator: str
    end: int  # The index in the text at which the header ends.
    cells: list[str]
    positions: dict[str, int]
    units: dict[str, str]  # Such as the "GB" of "size (GB)", or the "ms" of "start_ms".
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
        column = self.heading(name) if name and name in self and _is_time(name) else name
        return self.grid.where(int(self.rows[row])) + (f": {column}" if column else "")

    def heading(self, name: str) -> str:
        """Return a column's name as the file has it."""
        return self.header.cells[self.header.positions[name]]

    def text(self, name: str) -> list[str]:
        """Return a column's cells, without the spaces around them."""
        if name not in self:
            return [""] * len(self)
        texts: list[str] = self.grid.column(self.header.positions[name])[self.rows].tolist()
        return texts

    def parsed(self, name: str, parse: Callable[[str], float | str]) -> NDArray[Any]:
        """Return a column as `parse` reads it. It sees each distinct cell once, and errors name the cell."""
        cells, known = self.text(name), dict[str, float | str]()
        for row, cell in enumerate(cells):
            if cell not in known:
                with located(self.where(row, name)):
                    known[cell] = parse(cell)
        return np.array([known[cell] for cell in cells])

    def numbers(self, name: str, empty: float | None = None) -> Floats:
        """Return a column of finite numbers, with times in seconds.

        An empty cell is `empty`, or an error if that is None.
        """
        unit = self.header.units.get(name, "s") if _is_time(name) else "s"
        return self.numbers_as_written(name, empty) * parse_time(f"1 {unit}")

    def numbers_as_written(self, name: str, empty: float | None = None) -> Floats:
        """Like `numbers`, but ignore any unit in the header."""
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
        if unit := self.header.units.get(name):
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
    if text.count("\n") > limits.MAX_TABLE_ROWS + HEAD_LINES:
        raise InputError(f"{path}: the table has more rows than the limit of {limits.MAX_TABLE_ROWS:,}.")
    names = _columns_by_spelling(columns)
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
        _check_header(header, needed, "the header")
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


def table_of_records(
    records: Sequence[Any], lines: Sequence[int] | None, path: str | Path, columns: Columns
) -> CsvTable:
    """Return JSON objects as a table with all of `columns`. The first object's keys are the header."""
    if not records or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{path}: give objects with the keys {', '.join(columns)}.")
    header = _as_header(list(records[0]), ",", 0, _columns_by_spelling(columns))
    with located(path):
        _check_header(header, list(columns), "the first object")
    keys = [header.cells[header.positions[name]] for name in columns]
    values = (record.get(key) for record in records for key in keys)
    cells = np.array(["" if value is None else str(value).strip() for value in values], dtype=object)
    starts = np.arange(len(records) + 1) * len(keys)
    numbers = np.arange(1, len(records) + 1) if lines is None else np.array(lines)
    grid = CellGrid(path, ",", cells, starts, numbers, "item" if lines is None else "line")
    header = replace(header, cells=keys, positions={name: at for at, name in enumerate(columns)})
    return CsvTable(header, grid, np.arange(len(records)))


def _check_header(header: CsvHeader, needed: Sequence[str], subject: str) -> None:
    if missing := [name for name in needed if name not in header.positions]:
        raise InputError(f"{subject} lacks {', '.join(missing)}. It needs {', '.join(needed)}.")
    if header.ambiguous:
        name, both = next(iter(header.ambiguous.items()))
        raise InputError(f"{' and '.join(map(quoted, both[:2]))} may both be '{name}'. Rename one.")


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


def _is_time(name: str) -> bool:
    return name.endswith("_s") and not name.endswith("_per_s")


def _columns_by_spelling(columns: Columns) -> dict[str, str]:
    """Return the column of each folded name or alias. A time's are without their unit."""
    return {
        fold_name(alias.removesuffix("_s") if _is_time(name) else alias): name
        for name, aliases in columns.items()
        for alias in (*aliases, name)
    }


def _name_and_unit(cell: str, names: Mapping[str, str]) -> tuple[str, str]:
    """Split a header's cell, such as "Size (GB)" or "arrivalMs", into a folded name and a unit, if any."""
    if fold_name(cell) in names or len(cell) > 80:
        return fold_name(cell), ""
    time = _TIME_UNIT.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell))
    if time and _is_time(names.get(fold_name(time[1]), "")):
        return fold_name(time[1]), time[2].casefold()
    size = _SIZE_UNIT.fullmatch(cell)
    if not size or _is_time(names.get(fold_name(size[1]), "")):
        return fold_name(cell), ""
    # Headers are often all in small letters, and no table counts sizes in bits.
    unit = size[2].upper() if size[2].islower() else size[2]
    return fold_name(size[1]), "" if unit.upper() in ("B", "BYTES") else unit


def _as_header(row: list[str], separator: str, end: int, names: Mapping[str, str]) -> CsvHeader:
    """Match a row's cells to columns. `names` gives the column of each folded name or alias."""
    row = row[1:] if separator == " " and row[:1] == ["#"] else row
    matches: dict[str, list[tuple[bool, int, str]]] = {}
    for position, cell in enumerate(row):
        spelled, unit = _name_and_unit(cell, names)
        if name := names.get(spelled):
            is_alias = spelled != fold_name(name.removesuffix("_s") if _is_time(name) else name)
            matches.setdefault(name, []).append((is_alias, position, unit))
    header = CsvHeader(separator, end, row, {}, {}, {})
    for name, candidates in matches.items():
        is_alias, header.positions[name], unit = min(candidates)  # A column's own name beats an alias.
        if unit:
            header.units[name] = unit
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
