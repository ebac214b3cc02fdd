"""Tables with named columns, from CSV as people and spreadsheets really save it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from rackfabric.base.arrays import Floats, Ints, expand
from rackfabric.base.errors import InputError, at_line, located, note
from rackfabric.base.files import cells
from rackfabric.base.files.text import read_text
from rackfabric.base.units import parse_number, parse_size, quoted, quoted_list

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
    grid: cells.CellGrid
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
        return self._read(name, parse_number, empty)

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

    def sizes(self, name: str, empty: float | None = None) -> Floats:
        """Return a column of sizes in bytes. A unit may stand in each cell, or in the header: "size (GB)"."""
        unit = self.header.size_units.get(name)
        if unit is None:
            return self._read(name, parse_size, empty)
        with_unit = [cell + unit if cell[-1:].isdigit() else cell for cell in self.text(name)]
        return self._read(name, parse_size, empty, with_unit)

    def _read(
        self, name: str, parse: Callable[[str], float], empty: float | None, texts: list[str] | None = None
    ) -> Floats:
        texts = self.text(name) if texts is None else texts
        filled = texts if empty is None else [cell or "0" for cell in texts]
        values = cells.read_numbers(filled, parse, self.grid, partial(self.where, name=name))
        return values if empty is None else np.where([bool(cell) for cell in texts], values, empty)


def read_table(path: str | Path, columns: Columns, optional: Collection[str] = ()) -> CsvTable:
    """Return the table in a CSV file. It must have a row, and each of `columns` that is not `optional`.

    Names match whatever their letter case, spaces and punctuation. Other columns get a note.
    """
    text = read_text(path)
    return parse_table(text, path, find_header(text, path, columns), columns, optional)


def find_header(text: str, path: str | Path, columns: Columns) -> CsvHeader | None:
    """Return the line near the top that names the most of `columns`, if any names one."""
    cells.check_size(text, path)
    names = {fold_name(alias): name for name, aliases in columns.items() for alias in (*aliases, name)}
    found: list[tuple[tuple[int, ...], CsvHeader]] = []
    for line, end in cells.first_lines(text):
        letters = fold_name(line[:2000])
        if any(alias in letters for alias in names):
            for separator in cells.separators(text):
                header = _as_header(cells.split_line(line[:2000], separator), separator, end, names)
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
    grid = cells.split_grid(text, path, header.separator, header.end)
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
        return bool(cell.strip("0.,")) and cells.is_total(cell, above.text(name), table.grid)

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


def _check_widths(grid: cells.CellGrid, header: CsvHeader) -> None:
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
