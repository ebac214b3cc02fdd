"""Tables as plain data: text for people to read, and rows of values for programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]
_LONGEST_NUMBER = 23  # characters; a longer cell that starts with a digit is prose


@dataclass(frozen=True)
class Table:
    """Text for people to read. Columns whose cells start with a digit are set flush right.

    The `optional` columns are left out where a terminal is too narrow for all. A long table that
    `is_series`, such as a size sweep, shows rows from its whole range there, and not only its first.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    optional: Sequence[str] = ()
    is_series: bool = False

    @property
    def numeric_columns(self) -> list[bool]:
        return list(map(self.is_numeric, range(len(self.columns))))

    def is_numeric(self, column: int) -> bool:
        cells = [row[column] for row in self.rows if row[column] not in ("", "-")]
        return bool(cells) and all(
            cell.lstrip("+-$")[:1].isdigit() and len(cell) <= _LONGEST_NUMBER for cell in cells
        )
