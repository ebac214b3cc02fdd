"""A square matrix of bytes, with a row for each sender, and with or without labels."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base import limits
from rackfabric.base.arrays import Ints, expand
from rackfabric.base.errors import InputError, note
from rackfabric.base.files.grid import (
    CellGrid,
    first_lines,
    is_total,
    read_numbers,
    separators,
    split_grid,
    split_line,
)
from rackfabric.base.units import parse_size
from rackfabric.formats.traffic.flows import Flows, out_of_range

_AMOUNT = re.compile(r"[-+]?(?:[.,]?\d[\d.,_' \u00a0\u202f]*+(?:e[-+]?\d+)? ?[a-z]{0,5}|nan|inf)", re.I)
_RANK_LABEL = re.compile(r"(?:gpu|rank|src|dst|from|to|[rg])?[ _-]?([0-9]{1,9})(?:\.0)?", re.I)
_COLUMNS_CHECKED = 16  # For totals. Summing every column of a large matrix would slow its reading.
_ADVICE = (
    "Give a header of src, dst, bytes over a list of flows, or a square matrix with a row for each sender."
)


def parse_matrix(text: str, path: str | Path, ranks: int) -> Flows:
    """Return a flow for each cell above zero."""
    grid = split_grid(text, path, _separator(text))
    rows, block = _without_totals(*_find_matrix(grid), grid)
    top, left = _label_margins(block, grid, rows, ranks)
    body = block[top:, left:]
    if len(body) > ranks:
        raise InputError(f"{path}: the matrix is for {len(body)} ranks, but the job has only {ranks}.")
    senders, receivers = _label_ranks(block, top, left, grid, rows, ranks)
    row, column = np.nonzero((body != "") & (body != "-") & (body != "0"))

    def where(at: int) -> str:
        return f"{grid.where(rows[top + row[at]])}: to rank {receivers[column[at]]}"

    size_bytes = read_numbers(body[row, column].tolist(), parse_size, grid, where)
    sent = size_bytes > 0
    return Flows(senders[row[sent]], receivers[column[sent]], size_bytes[sent])


def _without_totals(rows: Ints, block: NDArray[Any], grid: CellGrid) -> tuple[Ints, NDArray[Any]]:
    """Leave out a row and a column of totals, which would otherwise be read as one more rank."""
    if min(block.shape) < 3:
        return rows, block
    if len(block) > 4 and block.shape[1] > 3 and block[0, 1] == block[1, 0] and block[0, 1][:1].isalpha():
        # Labelled totals may come first. Move them last, and test them there.
        row_order, column_order = ([0, *range(2, size), 1] for size in block.shape)
        moved = block[np.ix_(row_order, column_order)]
        if _ends_with_sums(moved, grid) and _ends_with_sums(moved.T, grid):
            note(f"{grid.path}: the totals in the first row and column are left out.")
            return rows[row_order[:-1]], moved[:-1, :-1]
    has_row, has_column = _ends_with_sums(block, grid), _ends_with_sums(block.T, grid)
    if not (has_row or has_column) or not _sums_are_totals(block, grid, has_row, has_column):
        return rows, block
    what = " and ".join(word for word, has in (("row", has_row), ("column", has_column)) if has)
    note(f"{grid.path}: the totals in the last {what} are left out.")
    height, width = block.shape[0] - has_row, block.shape[1] - has_column
    return rows[:height], block[:height, :width]


def _ends_with_sums(block: NDArray[Any], grid: CellGrid) -> bool:
    """Return whether the last row sums the rows above it, of which the first may be labels."""
    stride = max(block.shape[1] // _COLUMNS_CHECKED, 1)
    columns = block[:, 1:-1:stride].T  # The outer columns may be labels or totals themselves.
    return any(map(_is_nonzero, columns[:, -1])) and any(
        all(is_total(column[-1], list(column[first:-1]), grid) for column in columns) for first in (0, 1)
    )


def _sums_are_totals(block: NDArray[Any], grid: CellGrid, has_row: bool, has_column: bool) -> bool:
    """Tell totals from a rank whose traffic is the sum of the others' by chance, as among three ranks.

    Such a rank has both a row and a column, is labelled like the others, and sends itself nothing.
    """
    for labels, has_sums in ((list(block[1:, 0]), has_row), (list(block[0, 1:]), has_column)):
        if has_sums and _rank_numbers(labels[:-1]) is not None and _rank_numbers(labels[-1:]) is None:
            return True
    if not (has_row and has_column):
        return bool(block.shape[0] - has_row == block.shape[1] - has_column)
    first_column = list(block[:, 0])
    is_labelled = first_column[1:] == ["1", "2", "3"] or not is_total(block[-1, 0], first_column[:-1], grid)
    return _is_nonzero(block[-1, -1]) or len(block) - is_labelled > 3


def _is_nonzero(cell: str) -> bool:
    return bool(cell.strip("0-.,"))


def _is_amount(cell: str) -> bool:
    return _AMOUNT.fullmatch(cell) is not None


def _holds_amounts(row: list[str]) -> bool:
    """Return whether a row is data rather than a title. A data row may have a label and a few bad cells."""
    filled = [cell for cell in row if cell not in ("", "-")]
    return len(row) > 1 and 0 < len(filled) <= 2 * sum(map(_is_amount, filled))


def _separator(text: str) -> str:
    """Return the separator that splits the most lines into amounts."""
    lines = [line[:200] for line, _ in first_lines(text) if line[0] != "#"][:30]

    def clean_rows(separator: str) -> int:
        rows = (split_line(line, separator) for line in lines)
        return sum(
            _holds_amounts(row) and all(cell in ("", "-") or _is_amount(cell) for cell in row[1:])
            for row in rows
        )

    return max(separators(text), key=clean_rows)


def _find_matrix(grid: CellGrid) -> tuple[Ints, NDArray[Any]]:
    """Find the matrix in the grid. Return its row indices and cells, with labels but no empty columns."""
    widths = np.diff(grid.starts)
    starts = (row for row in range(min(len(grid), 200)) if _holds_amounts(grid.row(row)[:200]))
    # A title may hold numbers too, but it is far narrower than the last row.
    first = next((row for row in starts if 2 * widths[row] > widths[-1]), None)
    if first is None:
        raise InputError(f"{grid.path}: there are no flows. {_ADVICE}")
    if first and _is_label_row(grid.row(first - 1), grid.row(first), len(grid) - first):
        first -= 1
    rows = np.arange(first, len(grid))
    if len(rows) * widths[rows].max() > limits.MAX_TABLE_CELLS:
        raise InputError(
            f"{grid.where(first + int(widths[rows].argmax()))}: the row is far too long. {_ADVICE}"
        )
    block = np.full((len(rows), widths[rows].max()), "", dtype=object)
    block[expand(widths[rows])] = grid.cells[grid.starts[first] : grid.starts[-1]]
    filled = (block != "").any(axis=0)
    short = np.flatnonzero(widths[rows] <= np.flatnonzero(filled)[-1])
    if len(short):
        raise InputError(
            f"{grid.where(rows[short[0]])}: the row has {widths[rows[short[0]]]} cells, but line "
            f"{grid.lines[rows[widths[rows].argmax()]]} has {block.shape[1]}. {_ADVICE}"
        )
    if filled.sum() < block.shape[1] and (block[:, filled] == "").any(axis=1).sum() > 1:
        # If empty cells stand for zero, an empty row or column may be a rank rather than a margin.
        labelled = (block[0, filled][1:] != "").all() and (block[1:, filled.argmax()] != "").all()
        if not labelled and (block[:, filled] == "").sum() > len(rows):
            raise InputError(
                f"{grid.path}: an empty column may be a rank or a margin. Write 0 in empty cells."
            )
    return rows, block[:, filled]


def _is_label_row(row: list[str], below: list[str], rows_below: int) -> bool:
    """Return whether a row has one label for each row below it, and perhaps one in the corner."""
    labels = sum(map(bool, row))
    return labels in (rows_below, rows_below + 1) and len(row) >= len(below) - 1 and rows_below > 1


def _label_margins(block: NDArray[Any], grid: CellGrid, rows: Ints, ranks: int) -> tuple[int, int]:
    """Return how many rows of labels stand above the matrix, and how many columns of them to its left."""
    height, width = block.shape
    top_labels, left_labels = list(block[0]), list(block[:, 0])
    if height == width + 1 and _are_labels(top_labels):
        return 1, 0
    # Two rows of three numbers are more likely two flows that lack their header.
    if width == height + 1 and _are_labels(left_labels) and not (width == 3 and _is_amount(left_labels[0])):
        return 0, 1
    if height != width:
        raise InputError(
            f"{grid.where(rows[0])}: {height} rows of {width} cells start here, with no header. {_ADVICE}"
        )
    corner = block[0, 0]
    if corner in ("", "-"):
        # An empty corner either lies between the labels, or starts a diagonal that is left empty.
        numbers = _rank_numbers(top_labels[1:])
        are_ranks = numbers is not None and max(numbers, default=0) <= ranks
        are_names = not any(map(_is_amount, top_labels[1:]))
        has_diagonal = any(cell not in ("", "-") for cell in block.diagonal())
        return (1, 1) if width > 1 and (are_names or are_ranks or has_diagonal) else (0, 0)
    if not _is_amount(corner):
        return 1, 1
    flow_ends = _rank_numbers([*left_labels, *block[:, 1]]) if width == 3 else None
    if flow_ends and max(flow_ends) < ranks and any(cell != "0" for cell in block.diagonal()):
        raise InputError(f"{grid.path}: these 3 rows may be a matrix or a list of flows. {_ADVICE} Label it.")
    in_order = list(range(width - 1))
    if width > 2 and _rank_numbers(top_labels[1:]) == _rank_numbers(left_labels[1:]) == in_order:
        raise InputError(f"{grid.path}: the first row and column may be labels. If so, empty their corner.")
    return 0, 0


def _rank_numbers(labels: list[str]) -> list[int] | None:
    """Return the rank in each label, such as "GPU 3", or None unless every label has one."""
    matches = [_RANK_LABEL.fullmatch(label) for label in labels]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def _are_labels(labels: list[str]) -> bool:
    if all(label and not _is_amount(label) for label in labels):
        return True
    return _rank_numbers(labels) == list(range(len(labels)))


def _label_ranks(
    block: NDArray[Any], top: int, left: int, grid: CellGrid, rows: Ints, ranks: int
) -> tuple[Ints, Ints]:
    """Return the rank of each row and column: the number in its label, or else its position."""
    top_labels = list(block[0, left:]) if top else list(block[:, 0]) if left else []
    left_labels = list(block[top:, 0]) if left else top_labels
    if not top_labels:
        return np.arange(len(block)), np.arange(len(block))
    senders, receivers = _rank_numbers(left_labels), _rank_numbers(top_labels)
    if senders is None or receivers is None:
        rank_of = {label.casefold(): rank for rank, label in enumerate(left_labels)}
        senders = list(range(len(left_labels)))
        receivers = [rank_of.get(label.casefold(), -1) for label in top_labels]
    if len(set(senders)) < len(senders) or sorted(senders) != sorted(receivers):
        raise InputError(
            f"{grid.where(rows[0])}: the rows and the columns must each name every rank once. {_ADVICE}"
        )
    if max(senders) >= ranks:
        row = top + int(np.argmax(senders)) if left else 0
        raise out_of_range(grid.where(rows[row]), max(senders), ranks)
    return np.array(senders), np.array(receivers)
