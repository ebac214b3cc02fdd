"""The Standard Workload Format: 18 numbers for each job, with -1 for unknown. A processor counts as a GPU."""

import re
from pathlib import Path

import numpy as np

from rackfabric.base.errors import InputError, at_line
from rackfabric.base.files.grid import first_lines, separators, split_grid, split_line
from rackfabric.base.files.table import CsvHeader, CsvTable
from rackfabric.formats.jobs.trace import JobTrace, checked_trace

_FIELDS = 18
_POSITIONS = {"id": 0, "submit": 1, "run time": 3, "processors": 4, "requested processors": 7, "limit": 8}
_NUMBER = re.compile(r"-?[\d.,]+(?:[eE][-+]?\d+)?")


def read_swf(text: str, path: Path, time_format: str | None) -> JobTrace | None:
    text = re.sub(r"(?m)^[ \t]*;.*", "", text)
    first = next((line for line, _ in first_lines(text) if line.strip() and line.lstrip()[0] != "#"), "")
    if len(first.split()) == _FIELDS:
        first, text = " ".join(first.split()), text.replace("\t", " ")
    for separator in separators(text):
        cells = split_line(first, separator)
        if len(cells) == _FIELDS and all(map(_NUMBER.fullmatch, cells)):
            break
    else:
        return None
    if time_format not in (None, "s"):
        raise InputError(f"{path}: the Standard Workload Format counts seconds. Remove time_format.")
    grid = split_grid(re.sub(r"(?m)^ +| +$", "", text), path, separator)
    if len(wrong := np.flatnonzero(np.diff(grid.starts) != _FIELDS)):
        raise InputError(
            f"{at_line(path, grid.lines[wrong[0]])}: the job has {len(grid.row(wrong[0]))} fields, and the "
            f"Standard Workload Format has {_FIELDS}. Write -1 for one that is unknown."
        )
    table = CsvTable(CsvHeader(separator, 0, cells, _POSITIONS, {}, {}), grid, np.arange(len(grid)))
    given, requested = table.integers("processors"), table.integers("requested processors")
    gpus = np.maximum(np.where(given > 0, given, requested), 0)
    run_s, limit_s = (np.where(s == -1, np.nan, s) for s in map(table.numbers, ("run time", "limit")))
    trace = JobTrace(table.text("id"), table.numbers("submit"), gpus, run_s, limit_s, np.zeros_like(gpus))
    return checked_trace(trace, path, table.where)
