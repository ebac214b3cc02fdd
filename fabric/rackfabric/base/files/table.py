"""Tables with named columns, from CSV as people and spreadsheets really save it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from rackfabric.base.arrays import Floats, Ints, expand
from rackfabric.base.errors import InputError
from rackfabric.base.files import cells
from rackfabric.base.files.text import read_text
from rackfabric.base.files.totals import is_sum
from rackfabric.base.files.where import at_line, located
from rackfabric.base.notes import note
from rackfabric.base.units import parse_number, parse_size, quoted

Columns = Mapping[str, Sequence[str]]
"""Each column's name, and the other names under which a header may give it."""

_MOST_NAMED = 12
_SIZE_UNIT = re.compile(r"(.+?)[ _(\[]+(?:in )?([kmgtp]i?b|b|bytes)[)\]]?", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """A table's row of names: where it ends in the text, and where it puts each known column."""

    separator: str
    end: int
    cells: list[str]
    places: dict[str, int]
    size_units: dict[str, str]
    ambiguous: dict[str, list[str]]  # Columns that two cells name equally well.


@dataclass(frozen=True)
class Table:
    """The rows under a header. A column that is optional and absent reads as empty cells."""

    header: Header
    grid: cells.Grid
    rows: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return name in self.header.places

    def where(self, row: int, name: str | None = None) -> str:
        """Return how messages name a row, counted from 0, or one cell of it."""
        return self.grid.where(int(self.rows[row])) + (f": {name}" if name else "")

    def text(self, name: str) -> list[str]:
        """Return a column's cells, without the spaces around them."""
        if name not in self:
            return [""] * len(self)
        texts: list[str] = self.grid.column(self.header.places[name])[self.rows].tolist()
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


def read_table(path: str | Path, columns: Columns, optional: Collection[str] = ()) -> Table:
    """Return the table in a CSV file that has all of `columns` but the `optional` ones, and a row or more.

    Names match whatever their letter case, spaces and punctuation. Other columns get a note.
    """
    text = read_text(path)
    return parse_table(text, path, find_header(text, path, columns), columns, optional)


def find_header(text: str, path: str | Path, columns: Columns) -> Header | None:
    """Return the line near the top that names the most of `columns`, if any names one."""
    cells.check_size(text, path)
    names = {fold_name(alias): name for name, aliases in columns.items() for alias in (*aliases, name)}
    found: list[tuple[tuple[int, ...], Header]] = []
    for line, end in cells.head(text):
        letters = fold_name(line[:2000])
        if any(alias in letters for alias in names):
            for separator in cells.separators(text):
                header = _header(cells.split_line(line[:2000], separator), separator, end, names)
                # A comment may list the columns in prose, so a real row and a real separator come first.
                rank = (len(header.places), separator != " ", not line.startswith("#"), -len(found))
                found.append((rank, header))
    best = max(found, key=lambda entry: entry[0])[1] if found else None
    return best if best and best.places else None


def parse_table(
    text: str, path: str | Path, header: Header | None, columns: Columns, optional: Collection[str] = ()
) -> Table:
    """Return the table under the header that `find_header` found in the text."""
    needed = [name for name in columns if name not in optional]
    if header is None:
        problem = "no header names the columns" if text.strip() else "the file is empty"
        raise InputError(f"{path}: {problem}. It needs the columns {', '.join(needed)}.")
    with located(at_line(path, text.count("\n", 0, header.end) + 1)):
        missing = [name for name in needed if name not in header.places]
        if missing:
            raise InputError(f"the header lacks {', '.join(missing)}. It needs {', '.join(needed)}.")
        if header.ambiguous:
            name, both = next(iter(header.ambiguous.items()))
            raise InputError(f"{' and '.join(map(quoted, both[:2]))} may both be '{name}'. Rename one.")
    grid = cells.split_grid(text, path, header.separator, header.end)
    repeated = np.ones(len(grid), dtype=np.bool_)  # Files that were joined repeat their header.
    for place in list(header.places.values())[:2]:
        repeated &= grid.column(place) == header.cells[place]
    if repeated.all():
        raise InputError(f"{path}: there are no rows under the header.")
    _check_widths(grid, header)
    if unused := [
        cell for place, cell in enumerate(header.cells) if cell and place not in header.places.values()
    ]:
        shown = ", ".join(map(quoted, unused[:_MOST_NAMED])) + ", ..." * (len(unused) > _MOST_NAMED)
        note(f"{path}: these columns are not used: {shown}.")
    return _without_totals(Table(header, grid, np.flatnonzero(~repeated)), needed)


def _without_totals(table: Table, needed: Sequence[str]) -> Table:
    """Drop a last row that sums a column, if it is no whole row: a cell is empty, or a word among numbers."""
    last, above = (replace(table, rows=rows) for rows in (table.rows[-1:], table.rows[:-1]))
    ends = [(last.text(name)[0], replace(table, rows=table.rows[:1]).text(name)[0]) for name in needed]
    if not any(not cell or (first[:1].isdigit() and not cell[0].isdigit()) for cell, first in ends):
        return table
    cells_of = {name: last.text(name)[0] for name in table.header.places}
    if any(
        cell.strip("0.,") and is_sum(cell, above.text(name), table.grid) for name, cell in cells_of.items()
    ):
        note(f"{last.where(0)}: this row holds totals, and is left out.")
        return above
    return table


def fold_name(name: str) -> str:
    """Return only the letters and digits of a column's name, in small letters."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _header(row: list[str], separator: str, end: int, names: Mapping[str, str]) -> Header:
    row = row[1:] if separator == " " and row[:1] == ["#"] else row
    matches: dict[str, list[tuple[bool, int, str]]] = {}
    for place, cell in enumerate(row):
        with_unit = None if fold_name(cell) in names or len(cell) > 80 else _SIZE_UNIT.fullmatch(cell)
        spelled = fold_name(with_unit[1] if with_unit else cell)
        if spelled in names:
            is_alias = spelled != fold_name(names[spelled])
            unit = with_unit[2] if with_unit else "b"
            matches.setdefault(names[spelled], []).append((is_alias, place, unit))
    header = Header(separator, end, row, {}, {}, {})
    for name, rivals in matches.items():
        is_alias, header.places[name], unit = min(rivals)
        if unit.lower() not in ("b", "bytes"):
            # Headers are often all in small letters, and no table counts sizes in bits.
            header.size_units[name] = unit.upper() if unit.islower() else unit
        if len(equals := [row[place] for alias, place, _ in rivals if alias == is_alias]) > 1:
            header.ambiguous[name] = equals
    return header


def _check_widths(grid: cells.Grid, header: Header) -> None:
    """Raise if a row has more cells than the header, as when an unquoted number contains a comma.

    Otherwise the later cells of that row would silently be read as the wrong columns.
    """
    named = max(place for place, cell in enumerate(header.cells) if cell) + 1
    row, extra = expand(np.maximum(np.diff(grid.starts) - named, 0))
    found = grid.cells[grid.starts[row] + named + extra]
    commented = -1
    for at in np.flatnonzero(found != ""):
        commented = row[at] if found[at].startswith("#") else commented
        unnamed_note = named + extra[at] < len(header.cells) and not found[at][0].isdigit()
        if not unnamed_note and row[at] != commented:
            raise InputError(
                f"{grid.where(row[at])}: the row has more cells than the header. If a number or a name holds "
                f"{quoted(grid.separator)}, which separates the cells, put it in quotes or write it without."
            )
