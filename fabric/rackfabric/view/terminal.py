"""Print an answer as text, to a terminal or a pipe."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from io import StringIO
from math import ceil
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rackfabric.base.errors import TERMINAL_WIDTH, printable
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table
from rackfabric.view.words import counted

_MOST_ROWS = 30
_MOST_LINES = _MOST_ROWS + 5  # of a table whose cells wrap, with its headings
_MOST_ROWS_OF_A_SERIES = 13  # Every second size of the default sweep.
_GAP = 2
_LONGEST_WORD = 24  # a longer word, such as a URL, may be split over lines


def answer_text(answer: Answer, details: bool, has_report: bool = False) -> str:
    """Return the answer, one small table, and where to find more. `details` gives every table, whole."""
    is_terminal = sys.stdout.isatty()
    room = shutil.get_terminal_size().columns if is_terminal else 10_000
    width = room if details else min(room, TERMINAL_WIDTH)
    console = Console(file=(text := StringIO()), highlight=False, width=width, force_terminal=is_terminal)

    def prose(words: str, style: str = "") -> None:
        console.print(Text(printable(words), style), width=min(width, TERMINAL_WIDTH))

    prose(answer.title, "bold")
    if answer.headline:
        console.print()
        prose(answer.headline)
    tables, hidden_rows, hides_columns = list(answer.main_tables), 0, False
    others = [table for table in answer.tables if table not in tables]
    for table in tables + others if details else tables:
        console.print()
        if table.title:
            prose(table.title, "bold")
        rows = table.rows if details else _rows_for_a_screen(table, console)
        shown, left_out = _fit_table(replace(table, rows=rows), width)
        console.print(shown)
        hidden_rows += len(table.rows) - len(rows)
        hides_columns |= bool(left_out)
    more = [counted(hidden_rows, "more row")] if hidden_rows else []
    more += ["more columns"] if hides_columns else []
    for words in [*answer.explanation, *answer.doubts] if details else filter(None, [answer.rest_of_finding]):
        console.print()
        prose(words)
    notes = [note for note in answer.footnotes if note not in answer.warnings]
    if details:
        if more:
            notes.append("A wider terminal, or --format json, shows more columns.")
    elif more or others:
        missing = [*more, counted(len(others), "more table")] if others else more
        report = "" if has_report else ", and --out DIR writes a report"
        notes.append(f"--details adds {' and '.join(missing)}{report}.")
    if notes:
        console.print()
    for note in notes:
        prose(note, "dim")
    return "".join(f"{line.rstrip(' ')}\n" for line in text.getvalue().splitlines())


def _rows_for_a_screen(table: Table, console: Console) -> Sequence[Sequence[str]]:
    if not table.is_series:
        rows = table.rows[:_MOST_ROWS]
        while len(rows) > 1:
            shown, _ = _fit_table(replace(table, rows=rows), console.width)
            if (lines := len(console.render_lines(shown))) <= _MOST_LINES:
                break
            rows = rows[: max(len(rows) * _MOST_LINES // lines, 1)]
        return rows
    stride = ceil(len(table.rows) / _MOST_ROWS_OF_A_SERIES)
    return table.rows[::-stride][::-1]  # Counted from the last row, which the answer is about.


class _Widths(NamedTuple):
    """How wide a column must be, depending on how much of it is wrapped."""

    all_wrapped: int
    heading_wrapped: int
    unwrapped: int


def _widths(heading: str, cells: list[str], numeric: bool) -> _Widths:
    longest = max(map(cell_len, cells), default=0)
    heading_word = min(max(map(cell_len, heading.split()), default=0), _LONGEST_WORD)
    cell_word = max((cell_len(word) for cell in cells for word in cell.split()), default=0)
    least = longest if numeric else min(cell_word, _LONGEST_WORD)
    return _Widths(
        max(heading_word, least, 1), max(heading_word, longest, 1), max(cell_len(heading), longest, 1)
    )


def _table_width(widths: Iterable[int]) -> int:
    return sum(width + _GAP for width in widths) - _GAP


def _fit_table(table: Table, room: int) -> tuple[RichTable, list[str]]:
    """Fit a table into `room` characters. Return it, and the names of the columns that were left out.

    A table that is too wide first has its headings wrapped, then loses optional columns, and then has its
    widest text columns wrapped. Numbers are never split, so as a last resort it loses its last columns.
    """
    headings = list(map(printable, table.columns))
    cells = [[printable(row[k]) for row in table.rows] for k in range(len(headings))]
    choices = {k: _widths(headings[k], cells[k], table.is_numeric(k)) for k in range(len(headings))}

    left_out = []
    for optional in table.optional:
        if _table_width(column.heading_wrapped for column in choices.values()) > room:
            left_out.append(optional)
            choices = {k: column for k, column in choices.items() if table.columns[k] != optional}
    while len(choices) > 1 and _table_width(column.all_wrapped for column in choices.values()) > room:
        left_out.append(table.columns[choices.popitem()[0]])
    widths = {k: column.unwrapped for k, column in choices.items()}
    if _table_width(widths.values()) > room:
        widths = {k: column.heading_wrapped for k, column in choices.items()}
    for _ in range(_table_width(widths.values()) - room):
        if narrowable := [k for k in widths if widths[k] > choices[k].all_wrapped]:
            widths[max(narrowable, key=widths.__getitem__)] -= 1

    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for k, width in widths.items():
        shown.add_column(
            Text(headings[k]),
            justify="right" if table.is_numeric(k) else "left",
            overflow="fold",
            width=width,
        )
    for row in zip(*(cells[k] for k in widths), strict=True):
        shown.add_row(*map(Text, row))
    return shown, left_out
