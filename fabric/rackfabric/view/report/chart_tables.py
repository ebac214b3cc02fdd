"""A panel's data as a table, for readers who cannot see or point at the chart."""

from collections.abc import Iterator
from itertools import islice
from math import isfinite

import numpy as np

from rackfabric.base.units import format_time
from rackfabric.view.chart import Area, Bars, Box, Heatmap, Line, Mark, Panel, Points, Rule, Spans
from rackfabric.view.scale import Scale
from rackfabric.view.table import Table

_MOST_ROWS = 600


def table_of_panel(panel: Panel, x: Scale, y: Scale) -> tuple[Table, bool]:
    """Return a row for each point, bar or cell, and whether that is all of them."""
    if boxes := [mark for mark in panel.marks if isinstance(mark, Box) and mark.text]:
        parts = [[box.text.replace("\n", " "), box.name] for box in boxes]
        return Table("", ["part", "kind"], parts[:_MOST_ROWS]), len(parts) <= _MOST_ROWS
    cells = next((mark for mark in panel.marks if isinstance(mark, Heatmap)), None)
    x_name = x.axis.label.partition("\n")[0] or "column"
    y_name = y.axis.label.partition("\n")[0] or "row"
    rows = list(islice((row for mark in panel.marks for row in _rows(mark, x, y)), _MOST_ROWS + 1))
    columns = [cells.unit if cells else "series", x_name, y_name]
    shown = [[cell.replace("\n", ", ") for cell in row] for row in rows[:_MOST_ROWS]]
    return Table("", columns, shown), len(rows) <= _MOST_ROWS


def _rows(mark: Mark, x: Scale, y: Scale) -> Iterator[tuple[str, str, str]]:
    match mark:
        case Line() | Points():
            names = mark.captions if isinstance(mark, Points) and mark.captions else [mark.name] * len(mark.x)
            for name, a, b in zip(names, mark.x, mark.y, strict=True):
                if isfinite(a + b):
                    yield name, x.written(a), y.written(b)
        case Bars():
            along, across = (x, y) if mark.is_horizontal else (y, x)
            for k in np.flatnonzero(np.isfinite(mark.lengths)).tolist():
                value, place = along.written(mark.lengths[k]), across.written(mark.positions[k])
                if mark.whiskers and (low := mark.whiskers[0][k]) < (high := mark.whiskers[1][k]):
                    value += f" ({along.written(low)} to {along.written(high)})"
                yield (mark.name, value, place) if mark.is_horizontal else (mark.name, place, value)
        case Spans():
            names = mark.texts or [mark.name] * len(mark.rows)
            for name, row, start, length in zip(names, mark.rows, mark.starts, mark.lengths, strict=True):
                ends = (format_time(at / mark.per_second) for at in (start, start + length))
                yield name, " to ".join(ends), y.written(row)
        case Area():
            name = f"{mark.follows}: {mark.name}" if mark.follows else mark.name
            for a, low, high in zip(mark.x, mark.low, mark.high, strict=True):
                if isfinite(low + high):
                    yield name, x.written(a), f"{y.written(low)} to {y.written(high)}"
        case Rule() if mark.name or mark.text:
            name = f"{mark.follows}: {mark.name}" if mark.follows else mark.name or mark.text
            yield (name, x.written(mark.at), "") if mark.is_vertical else (name, "", y.written(mark.at))
        case Heatmap():
            for row, column in np.argwhere(np.isfinite(mark.values))[: _MOST_ROWS + 1].tolist():
                yield f"{mark.values[row, column]:.4g}", x.written(column), y.written(row)
