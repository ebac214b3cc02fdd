"""Print an answer as text, to a terminal or a pipe."""

import sys
from collections.abc import Iterable
from textwrap import fill
from typing import NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rackfabric.present.answer import Answer, Table
from rackfabric.printable import printable

_PROSE_WIDTH = 110
_GAP = 2
_LONGEST_WORD = 24  # a longer word, such as a URL, may be split over lines


def print_answer(answer: Answer) -> None:
    # In a pipe nothing is wrapped, so that each row of a table stays on one line.
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)

    def prose(text: str, style: str = "") -> None:
        wrapped = fill(
            printable(text), min(console.width, _PROSE_WIDTH), break_on_hyphens=False, break_long_words=False
        )
        console.print(Text(wrapped if console.is_terminal else printable(text), style))

    prose(answer.title, "bold")
    for table in answer.tables:
        console.print()
        if table.title:
            prose(table.title, "bold")
        shown, left_out = _fit_table(table, console.width)
        console.print(shown)
        if left_out:
            prose(f"A wider terminal, or --format json, adds: {', '.join(left_out)}.", "dim")
    for text, style in [(answer.finding, ""), (" ".join(answer.footnotes), "dim")]:
        if text:
            console.print()
            prose(text, style)


class _Widths(NamedTuple):
    """How wide a column must be, depending on how much of it is wrapped."""

    all_wrapped: int
    heading_wrapped: int
    unwrapped: int


def _widths(heading: str, cells: list[str], numeric: bool) -> _Widths:
    longest = max(map(cell_len, cells), default=0)
    heading_word = max(map(cell_len, heading.split()), default=0)
    cell_word = max((cell_len(word) for cell in cells for word in cell.split()), default=0)
    least = longest if numeric else min(cell_word, _LONGEST_WORD)
    return _Widths(
        max(heading_word, least, 1), max(heading_word, longest, 1), max(cell_len(heading), longest, 1)
    )


def _table_width(widths: Iterable[int]) -> int:
    return sum(width + _GAP for width in widths) - _GAP


def _fit_table(table: Table, room: int) -> tuple[RichTable, list[str]]:
    """Fit a table into `room` characters. Return it, and the names of the columns that were left out.

    A table that is too wide first has its headings wrapped, then loses its spare columns, and then has its
    widest text columns wrapped. Numbers are never split.
    """
    headings = list(map(printable, table.columns))
    cells = [[printable(row[k]) for row in table.rows] for k in range(len(headings))]
    choices = {k: _widths(headings[k], cells[k], table.is_numeric(k)) for k in range(len(headings))}

    left_out = []
    if _table_width(column.heading_wrapped for column in choices.values()) > room:
        left_out = list(table.spare)
    choices = {k: column for k, column in choices.items() if table.columns[k] not in left_out}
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
