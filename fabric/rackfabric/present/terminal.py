"""An answer as text in a terminal or a pipe."""

import sys
from textwrap import fill

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rackfabric.present.answer import Answer, Table
from rackfabric.printable import printable

_PROSE_WIDTH = 110
_GAP = 2
_LONGEST_WORD = 24  # a longer one, such as an address, may be broken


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
        shown, left_out = _rich(table, console.width)
        console.print(shown)
        if left_out:
            prose(f"A wider terminal, or --format json, adds: {', '.join(left_out)}.", "dim")
    for text, style in [(answer.finding, ""), (" ".join(answer.caveats), "dim")]:
        if text:
            console.print()
            prose(text, style)


def _widths(heading: str, cells: list[str], numeric: bool) -> tuple[int, int, int]:
    """Return a column's width with everything wrapped, with only its heading wrapped, and with nothing."""
    longest = max(map(cell_len, cells), default=0)
    word = max(map(cell_len, heading.split()), default=0)
    words = max((cell_len(word) for cell in cells for word in cell.split()), default=0)
    least = longest if numeric else min(words, _LONGEST_WORD)
    return max(word, least, 1), max(word, longest, 1), max(cell_len(heading), longest, 1)


def _rich(table: Table, room: int) -> tuple[RichTable, list[str]]:
    """Fit a table into `room`, keeping words and numbers whole. Also return the columns left out."""
    headings = list(map(printable, table.columns))
    cells = [[printable(row[k]) for row in table.rows] for k in range(len(headings))]
    choices = {k: _widths(headings[k], cells[k], table.is_numeric(k)) for k in range(len(headings))}

    def needed(choice: int) -> int:
        return sum(widths[choice] + _GAP for widths in choices.values()) - _GAP

    left_out = [name for name in table.spare if needed(1) > room]
    choices = {k: widths for k, widths in choices.items() if table.columns[k] not in left_out}
    widths = {k: own[2 if needed(2) <= room else 1] for k, own in choices.items()}
    for _ in range(needed(1) - room):
        if narrowable := [k for k in widths if widths[k] > choices[k][0]]:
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
