"""Look things up in an `Answer`."""

import numpy as np


def marks(panel, kind):
    return [mark for mark in panel.marks if isinstance(mark, kind)]


def named(panel, kind, name):
    [mark] = [mark for mark in marks(panel, kind) if mark.name == name]
    return mark


def xy(mark):
    return np.array([mark.x, mark.y], dtype=float)


def step_values(x, y, at):
    """Return the values of a step curve, each of which holds until the next x."""
    return np.asarray(y)[np.searchsorted(x, at, side="right") - 1]


def cells(answer, title, *headings):
    """Return the cells under some headings, row by row, of the first table whose title starts so."""
    table = next(table for table in answer.tables if table.title.startswith(title))
    return [[row[table.columns.index(heading)] for heading in headings] for row in table.rows]


def file_rows(answer, name):
    columns = answer.files[name]
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
