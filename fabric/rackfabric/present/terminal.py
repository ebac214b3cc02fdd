"""An answer as text in a terminal or a pipe."""

import sys
from textwrap import fill

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rackfabric.present.answer import Answer, Table
from rackfabric.printable import printable

_PROSE_WIDTH = 110


def print_answer(answer: Answer) -> None:
    # In a pipe nothing is wrapped, so that a row stays a line.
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
        console.print(_rich(table))
    for text, style in [(answer.finding, ""), (" ".join(answer.caveats), "dim")]:
        if text:
            console.print()
            prose(text, style)


def _rich(table: Table) -> RichTable:
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, column in enumerate(table.columns):
        shown.add_column(
            Text(printable(column)), justify="right" if table.is_numeric(number) else "left", overflow="fold"
        )
    for row in table.rows:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    return shown
