"""Read the rows of a table of runs: of training, serving, expert traffic or the packet simulator."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rackfabric.base import limits
from rackfabric.base.errors import InputError, located
from rackfabric.base.files.table import read_table

Cells = dict[str, Any]
"""A row's cells that are not empty, by their columns."""

_Run = TypeVar("_Run")


class RunColumns(NamedTuple):
    """The columns of one kind of table. `counts` are whole numbers, and `amounts` any numbers."""

    words: tuple[str, ...]
    counts: tuple[str, ...]
    amounts: tuple[str, ...]
    required: tuple[str, ...]
    may_be_zero: tuple[str, ...] = ()


def read_run_table(path: Path, columns: RunColumns, run_of: Callable[[Cells, str], _Run]) -> list[_Run]:
    """Return `run_of(cells, where)` for each row. `where` names the row, as any error of `run_of` will."""
    names = dict.fromkeys((*columns.required, *columns.words, *columns.counts, *columns.amounts), ())
    table = read_table(path, names, names.keys() - columns.required)
    if len(table) > limits.MAX_MODEL_RUNS:
        raise InputError(f"{path}: {len(table):,} rows; the limit is {limits.MAX_MODEL_RUNS:,}. Split it.")
    texts = {name: table.text(name) for name in names}
    values: dict[str, list[Any]] = {
        **texts,
        **{name: table.integers(name, empty=0).tolist() for name in columns.counts},
        **{name: table.numbers(name, empty=0.0).tolist() for name in columns.amounts},
    }
    runs = []
    for row in range(len(table)):
        cells = {name: values[name][row] for name in names if texts[name][row]}
        with located(where := table.where(row)):
            _check_cells(cells, columns)
            runs.append(run_of(cells, where))
    return runs


def _check_cells(cells: Cells, columns: RunColumns) -> None:
    for name in columns.required:
        if name not in cells:
            raise InputError(f"{name} is empty. Fill it in.")
    for name, value in cells.items():
        if not isinstance(value, str) and (value < 0 or (value == 0 and name not in columns.may_be_zero)):
            advice = "Correct it." if name in columns.required else "If it is not known, leave it empty."
            raise InputError(f"{name} must be above zero, not {value:g}. {advice}")
