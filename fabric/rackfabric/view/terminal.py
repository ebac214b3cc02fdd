"""Print an answer as text, to a terminal or a pipe."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from io import StringIO
from itertools import accumulate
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
from rackfabric.view.words import MinorNote, counted, note_lines

SCREEN_LINES = 36
_LINES_AFTERWARDS = 1  # to say which files were written
_MOST_NOTE_LINES = 10
_FEWEST_ROWS = 4  # A table is not cut further, even if a narrow screen then overflows.
_MOST_ROWS_OF_A_SERIES = 14  # The default sweep of sizes then shows every second one.
_WIDER = "A wider terminal, or --format json, shows more columns."
_HINT_LETTERS = 120  # at most
_GAP = 2
_LONGEST_WORD = 24  # a longer word, such as a URL, may be split over lines


class _PrintedTable(NamedTuple):
    lines: list[str]
    hidden_rows: int
    hides_columns: bool


class _Printer:
    """Turns prose and tables into lines. A pipe has room for tables of any width, if they may be wide."""

    def __init__(self, may_be_wide: bool) -> None:
        is_terminal = sys.stdout.isatty()
        self.room = shutil.get_terminal_size().columns if is_terminal else 10_000
        self.prose_width = min(self.room, TERMINAL_WIDTH)
        width = self.room if may_be_wide else self.prose_width
        self._console = Console(file=StringIO(), highlight=False, width=width, force_terminal=is_terminal)

    def _lines(self, shown: Text | RichTable, width: int | None = None) -> list[str]:
        with self._console.capture() as captured:
            self._console.print(shown, width=width)
        return [line.rstrip(" ") for line in captured.get().splitlines()]

    def prose(self, texts: Iterable[str], style: str = "") -> list[str]:
        wrapped = (self._lines(Text(printable(text), style), self.prose_width) for text in texts if text)
        return [line for lines in wrapped for line in lines]

    def paragraphs(self, texts: Iterable[str]) -> list[str]:
        return [line for text in texts if text for line in ("", *self.prose([text]))]

    def table(self, table: Table, most_rows: int) -> _PrintedTable:
        rows = table.rows[:most_rows]
        if table.is_series and rows:  # Counted from the last row, which the answer is about.
            rows = table.rows[:: -ceil(len(table.rows) / most_rows)][::-1]
        fitted = _fit_table(replace(table, rows=rows), self._console.width)
        lines = ["", *self.prose([table.title], "bold"), *self._lines(fitted)]
        return _PrintedTable(lines, len(table.rows) - len(rows), len(fitted.columns) < len(table.columns))


def whole_text(answer: Answer, may_be_wide: bool) -> str:
    """Return the answer with every row of every table, and its reasons and doubts."""
    printer = _Printer(may_be_wide)
    tables = [printer.table(table, len(table.rows)) for table in answer.all_tables]
    notes = _footnotes(answer)
    if any(table.hides_columns for table in tables):
        notes.append(_WIDER)
    return _text(
        [
            *_opening(printer, answer),
            *(line for table in tables for line in table.lines),
            *printer.paragraphs([*answer.explanation, *answer.doubts]),
        ],
        printer.prose(notes, "dim"),
    )


def screen_text(answer: Answer, has_report: bool = False) -> str:
    """Return the answer, as much of its main tables as leaves room for `screen_warnings`, and a hint."""
    printer, warnings = _Printer(may_be_wide=False), screen_warnings(answer)
    opening, closing = _opening(printer, answer), printer.paragraphs([answer.rest_of_finding])
    notes = printer.prose(_footnotes(answer), "dim")
    taken = len([*opening, *closing, "", *notes, *note_lines(warnings, printer.prose_width)])
    hint_lines = ceil(_HINT_LETTERS / printer.prose_width)
    tables = _tables_within(
        SCREEN_LINES - taken - hint_lines - _LINES_AFTERWARDS, answer.main_tables, printer
    )
    hidden = {
        "row": sum(table.hidden_rows for table in tables),
        "table": len(answer.all_tables) - len(tables),
        "note": len(set(answer.warnings)) - len(warnings),
    }
    more = [counted(count, f"more {noun}") for noun, count in hidden.items() if count]
    hides_columns = any(table.hides_columns for table in tables)
    if hides_columns and printer.room > printer.prose_width:
        more.append("more columns")
    if more:
        listed = " and ".join(filter(None, [", ".join(more[:-1]), more[-1]]))
        report = "" if has_report else ", and --out DIR writes a report"
        notes += printer.prose([f"--details adds {listed}{report}."], "dim")
    elif hides_columns:
        notes += printer.prose([_WIDER], "dim")
    return _text([*opening, *(line for table in tables for line in table.lines), *closing], notes)


def screen_warnings(answer: Answer) -> list[str]:
    """Return the warnings, less the last minor ones if they would crowd the screen."""
    major = dict.fromkeys(text for text in answer.warnings if not isinstance(text, MinorNote))
    minor = [text for text in dict.fromkeys(answer.warnings) if text not in major]
    room = _MOST_NOTE_LINES - len(note_lines(major))
    lines = accumulate(len(note_lines([text])) for text in minor)
    return [*major, *minor[: sum(so_far <= room for so_far in lines)]]


def _opening(printer: _Printer, answer: Answer) -> list[str]:
    return [*printer.prose([answer.title], "bold"), *printer.paragraphs([answer.headline])]


def _footnotes(answer: Answer) -> list[str]:
    return [note for note in answer.footnotes if note not in answer.warnings]


def _text(body: list[str], notes: list[str]) -> str:
    return "\n".join([*body, "", *notes] if notes else body) + "\n"


def _tables_within(lines: int, tables: Sequence[Table], printer: _Printer) -> list[_PrintedTable]:
    """Cut rows from the longest tables until all fit. If that is not enough, the last tables go."""
    counts = [min(len(t.rows), _MOST_ROWS_OF_A_SERIES if t.is_series else SCREEN_LINES) for t in tables]
    printed = list(map(printer.table, tables, counts))
    while (excess := sum(len(table.lines) for table in printed) - lines) > 0:
        if not (long := [k for k, count in enumerate(counts) if count > _FEWEST_ROWS]):
            return _tables_within(lines, tables[:-1], printer) if len(tables) > 1 else printed
        k = max(long, key=lambda k: len(printed[k].lines))
        too_many = ceil(excess * counts[k] / len(printed[k].lines))
        counts[k] = max(counts[k] - too_many, counts[k] // 2, _FEWEST_ROWS)
        printed[k] = printer.table(tables[k], counts[k])
    return printed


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


def _fit_table(table: Table, room: int) -> RichTable:
    """Fit a table into `room` characters.

    A table that is too wide first has its headings wrapped, then loses optional columns, and then has its
    widest text columns wrapped. Numbers are never split, so as a last resort it loses its last columns.
    """
    headings = list(map(printable, table.columns))
    cells = [[printable(row[k]) for row in table.rows] for k in range(len(headings))]
    choices = {k: _widths(headings[k], cells[k], table.is_numeric(k)) for k in range(len(headings))}

    for optional in table.optional:
        if _table_width(column.heading_wrapped for column in choices.values()) > room:
            choices = {k: column for k, column in choices.items() if table.columns[k] != optional}
    while len(choices) > 1 and _table_width(column.all_wrapped for column in choices.values()) > room:
        choices.popitem()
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
    return shown
