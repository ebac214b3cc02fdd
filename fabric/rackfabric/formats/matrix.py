"""A square matrix of bytes, with a row for each sender, and with or without labels."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base import limits
from rackfabric.base.arrays import Floats, Ints, expand
from rackfabric.base.errors import InputError
from rackfabric.base.files import cells
from rackfabric.base.files.totals import is_sum
from rackfabric.base.notes import note
from rackfabric.base.units import parse_size

_AMOUNT = re.compile(r"[-+]?(?:[.,]?\d[\d.,_' \u00a0\u202f]*+(?:e[-+]?\d+)? ?[a-z]{0,5}|nan|inf)", re.I)
_RANK_LABEL = re.compile(r"(?:gpu|rank|src|dst|from|to|[rg])?[ _-]?([0-9]{1,9})(?:\.0)?", re.I)
_SUMS_TRIED = 16
_FORMS = (
    "Give a header of src, dst, bytes over a list of flows, or a square matrix with a row for each sender."
)


def out_of_range(where: str, rank: int, ranks: int) -> InputError:
    """Return the error for a rank that the job does not have."""
    return InputError(f"{where}: there is no rank {rank}. The job's {ranks} ranks run from 0 to {ranks - 1}.")


def parse_matrix(text: str, path: str | Path, ranks: int) -> tuple[Ints, Ints, Floats]:
    """Return the sender, receiver and bytes of each cell above zero."""
    grid = cells.split_grid(text, path, _separator(text))
    rows, block = _without_totals(*_block(grid), grid)
    top, left = _has_labels(block, grid, rows, ranks)
    body = block[top:, left:]
    if len(body) > ranks:
        raise InputError(f"{path}: the matrix is for {len(body)} ranks, but the job has only {ranks}.")
    senders, receivers = _label_ranks(block, top, left, grid, rows, ranks)
    row, column = np.nonzero((body != "") & (body != "-") & (body != "0"))

    def where(at: int) -> str:
        return f"{grid.where(rows[top + row[at]])}: to rank {receivers[column[at]]}"

    size_bytes = cells.read_numbers(body[row, column].tolist(), parse_size, grid, where)
    sent = size_bytes > 0
    return senders[row[sent]], receivers[column[sent]], size_bytes[sent]


def _without_totals(rows: Ints, block: NDArray[Any], grid: cells.Grid) -> tuple[Ints, NDArray[Any]]:
    """Drop a row and a column of totals.

    Among three ranks, one's traffic may be the others' sum by chance. But then it has both a row and a
    column, it has no label unlike theirs, and it sends itself nothing.
    """

    def sums_the_rest(lines: NDArray[Any]) -> bool:
        """Look at a few columns, without the first and the last. The first row may be labels."""
        tried = lines[:, 1:-1][:, :: max(lines.shape[1] // _SUMS_TRIED, 1)].T
        return any(cell.strip("0-.,") for cell in tried[:, -1]) and any(
            all(is_sum(column[-1], list(column[first:-1]), grid) for column in tried) for first in (0, 1)
        )

    if min(block.shape) < 3:
        return rows, block
    if min(block.shape) > 3 and block[0, 1] == block[1, 0] and block[0, 1][:1].isalpha():
        # Under their own label, totals may come first.
        down, across = ([0, *range(2, size), 1] for size in block.shape)
        moved = block[np.ix_(down, across)]
        if len(moved) > 4 and sums_the_rest(moved) and sums_the_rest(moved.T):
            note(f"{grid.path}: the totals in the first row and column are left out.")
            return rows[down[:-1]], moved[:-1, :-1]
    has_row, has_column = sums_the_rest(block), sums_the_rest(block.T)
    labels = [list(line[1:]) for line, has in ((block[:, 0], has_row), (block[0], has_column)) if has]
    is_odd = any(_numbers(own[:-1]) is not None and _numbers(own[-1:]) is None for own in labels)
    if has_row and has_column:
        has_labels = list(block[1:, 0]) == ["1", "2", "3"] or not is_sum(
            block[-1, 0], list(block[:-1, 0]), grid
        )
        are_totals = is_odd or bool(block[-1, -1].strip("0-.,")) or len(block) - has_labels > 3
    else:
        are_totals = (has_row or has_column) and (
            is_odd or block.shape[0] - has_row == block.shape[1] - has_column
        )
    if not are_totals:
        return rows, block
    what = " and ".join(word for word, has in (("row", has_row), ("column", has_column)) if has)
    note(f"{grid.path}: the totals in the last {what} are left out.")
    return rows[: len(rows) - has_row], block[: len(rows) - has_row, : block.shape[1] - has_column]


def _is_amount(cell: str) -> bool:
    return _AMOUNT.fullmatch(cell) is not None


def _holds_amounts(row: list[str]) -> bool:
    """Return whether a row is data rather than a title. A data row may have a label and a few bad cells."""
    filled = [cell for cell in row if cell not in ("", "-")]
    return len(row) > 1 and 0 < len(filled) <= 2 * sum(map(_is_amount, filled))


def _separator(text: str) -> str:
    lines = [line[:200] for line, _ in cells.head(text) if line[0] != "#"][:30]

    def clean_rows(separator: str) -> int:
        rows = (cells.split_line(line, separator) for line in lines)
        return sum(
            _holds_amounts(row) and all(cell in ("", "-") or _is_amount(cell) for cell in row[1:])
            for row in rows
        )

    return max(cells.separators(text), key=clean_rows)


def _block(grid: cells.Grid) -> tuple[Ints, NDArray[Any]]:
    """Find the matrix in the grid. Return its row indices and cells, with labels but no empty columns."""
    widths = np.diff(grid.starts)
    starts = (row for row in range(min(len(grid), 200)) if _holds_amounts(grid.row(row)[:200]))
    first = next((row for row in starts if 2 * widths[row] > widths[-1]), None)
    if first is None:
        raise InputError(f"{grid.path}: there are no flows. {_FORMS}")
    if first and _is_label_row(grid.row(first - 1), grid.row(first), len(grid) - first):
        first -= 1
    rows = np.arange(first, len(grid))
    if len(rows) * widths[rows].max() > limits.MAX_TABLE_CELLS:
        raise InputError(
            f"{grid.where(first + int(widths[rows].argmax()))}: the row is far too long. {_FORMS}"
        )
    block = np.full((len(rows), widths[rows].max()), "", dtype=object)
    block[expand(widths[rows])] = grid.cells[grid.starts[first] : grid.starts[-1]]
    filled = (block != "").any(axis=0)
    short = np.flatnonzero(widths[rows] <= np.flatnonzero(filled)[-1])
    if len(short):
        raise InputError(
            f"{grid.where(rows[short[0]])}: the row has {widths[rows[short[0]]]} cells, but line "
            f"{grid.lines[rows[widths[rows].argmax()]]} has {block.shape[1]}. {_FORMS}"
        )
    if filled.sum() < block.shape[1] and (block[:, filled] == "").any(axis=1).sum() > 1:
        # Where empty cells stand for zero, an empty row or column may be a rank rather than a margin.
        labelled = (block[0, filled][1:] != "").all() and (block[1:, filled.argmax()] != "").all()
        if not labelled and (block[:, filled] == "").sum() > len(rows):
            raise InputError(
                f"{grid.path}: an empty column may be a rank or a margin. Write 0 in empty cells."
            )
    return rows, block[:, filled]


def _is_label_row(row: list[str], below: list[str], rows_below: int) -> bool:
    labels = sum(map(bool, row))
    return labels in (rows_below, rows_below + 1) and len(row) >= len(below) - 1 and rows_below > 1


def _has_labels(block: NDArray[Any], grid: cells.Grid, rows: Ints, ranks: int) -> tuple[int, int]:
    """Return how many rows of labels stand above the matrix, and how many columns of them to its left."""
    height, width = block.shape
    across, down = list(block[0]), list(block[:, 0])
    if height == width + 1 and _are_labels(across):
        return 1, 0
    # Two rows of three numbers are more likely two flows that lack their header.
    if width == height + 1 and _are_labels(down) and not (width == 3 and _is_amount(down[0])):
        return 0, 1
    if height != width:
        raise InputError(
            f"{grid.where(rows[0])}: {height} rows of {width} cells start here, with no header. {_FORMS}"
        )
    corner = block[0, 0]
    if corner in ("", "-"):
        # An empty corner is either that of the labels, or the start of a diagonal that is left empty.
        numbers = _numbers(across[1:])
        small = numbers is not None and max(numbers, default=0) <= ranks
        named = not any(map(_is_amount, across[1:]))
        labelled = width > 1 and (named or small or any(cell not in ("", "-") for cell in block.diagonal()))
        return (1, 1) if labelled else (0, 0)
    if not _is_amount(corner):
        return 1, 1
    listed = _numbers([*down, *block[:, 1]]) if width == 3 else None
    if listed and max(listed) < ranks and any(cell != "0" for cell in block.diagonal()):
        raise InputError(f"{grid.path}: these 3 rows may be a matrix or a list of flows. {_FORMS} Label it.")
    if width > 2 and _numbers(across[1:]) == _numbers(down[1:]) == list(range(width - 1)):
        raise InputError(f"{grid.path}: the first row and column may be labels. If so, empty their corner.")
    return 0, 0


def _numbers(labels: list[str]) -> list[int] | None:
    matches = [_RANK_LABEL.fullmatch(label) for label in labels]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def _are_labels(labels: list[str]) -> bool:
    if all(label and not _is_amount(label) for label in labels):
        return True
    return _numbers(labels) == list(range(len(labels)))


def _label_ranks(
    block: NDArray[Any], top: int, left: int, grid: cells.Grid, rows: Ints, ranks: int
) -> tuple[Ints, Ints]:
    """Return the rank of each row and column: the number in its label, or else its place."""
    across = list(block[0, left:]) if top else list(block[:, 0]) if left else []
    down = list(block[top:, 0]) if left else across
    if not across:
        return np.arange(len(block)), np.arange(len(block))
    senders, receivers = _numbers(down), _numbers(across)
    if senders is None or receivers is None:
        place = {label.casefold(): rank for rank, label in enumerate(down)}
        senders, receivers = list(range(len(down))), [place.get(label.casefold(), -1) for label in across]
    if len(set(senders)) < len(senders) or sorted(senders) != sorted(receivers):
        raise InputError(
            f"{grid.where(rows[0])}: the rows and the columns must each name every rank once. {_FORMS}"
        )
    if max(senders) >= ranks:
        row = top + int(np.argmax(senders)) if left else 0
        raise out_of_range(grid.where(rows[row]), max(senders), ranks)
    return np.array(senders), np.array(receivers)
