"""The output of Slurm's `sacct`: parsable with any delimiter, in fixed columns, or saved again as CSV."""

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from rackfabric.base.errors import InputError, at_line, note
from rackfabric.base.files.grid import CellGrid, first_lines, split_grid, split_line
from rackfabric.base.files.table import CsvHeader, CsvTable, fold_name
from rackfabric.base.files.times import read_moments
from rackfabric.formats.jobs.table import TOTALS, durations_s
from rackfabric.formats.jobs.trace import JobTrace, checked_trace

_COMMAND = "sacct -a -X -P -o JobID,Submit,Start,End,ElapsedRaw,TimelimitRaw,AllocTRES"
# Each column, and sacct's fields for it, the best first.
_FIELDS = {
    "id": ("JobID", "JobIDRaw"),
    "submit_s": ("Submit",),
    "start_s": ("Start",),
    "end_s": ("End",),
    "elapsed_s": ("ElapsedRaw", "Elapsed"),
    "limit_s": ("TimelimitRaw", "Timelimit"),
    "tres": ("AllocTRES", "ReqTRES"),
    "segment": ("SegmentSize",),
}
# What Sonar (https://github.com/NordicHPC/sonar) asks for, with no header.
_SONAR = (
    "JobID JobIDRaw User Account State Start End AveCPU AveDiskRead AveDiskWrite AveRSS AveVMSize ElapsedRaw "
    "ExitCode Layout MaxRSS MaxVMSize MinCPU ReqCPUS ReqMem ReqNodes Reservation Submit Suspended SystemCPU "
    "TimelimitRaw UserCPU NodeList Partition AllocTRES Priority JobName"
)
_TRES = re.compile(r"\b(?:billing|cpu|gres/gpu[^=,|]*)=\d")
_NO_TIME = ("unknown", "none", "n/a")
_Row = tuple[int, list[str]]  # a record's first line, and its cells


def read_sacct(text: str, path: Path, time_format: str | None) -> JobTrace | None:
    if (found := _records(text, path)) is None:
        return None
    names, rows = found
    table = _table(names, rows, path)
    submitted = read_moments(table, "submit_s", time_format, "time_format", "s")
    start_s, end_s = (
        read_moments(table, name, time_format, "time_format", "s", may_be_empty=True).times_s
        for name in ("start_s", "end_s")
    )
    duration_s = durations_s(table, "elapsed_s") if "elapsed_s" in table else end_s - start_s
    has_run = ~np.isnan(start_s) if "start_s" in table else duration_s > 0
    tres = table.text("tres")
    if cut := [row for row, cell in enumerate(tres) if cell.endswith("+")]:
        raise InputError(f"{table.where(cut[0])}: sacct has cut the resources short. Run {_COMMAND}.")
    has_run &= np.array(list(map(bool, tres)))
    gpus, nodes = np.array([_gpus_and_nodes(cell) for cell in tres]).T
    if "end_s" in table and (running := int((has_run & (gpus > 0) & np.isnan(end_s)).sum())):
        counts = "their time so far" if "elapsed_s" in table else "never having run"
        note(f"{path}: {running:,} jobs were still running. They count with {counts}.")
    segment = table.integers("segment", 0) * gpus // nodes
    duration_s, limit_s = np.where(has_run, duration_s, np.nan), durations_s(table, "limit_s")
    if table.header.units and len(wrong := np.flatnonzero(limit_s % 60 > 0)):
        raise InputError(
            f"{table.where(wrong[0], 'limit_s')}: give whole minutes, with no mark for thousands."
        )
    trace = JobTrace(table.text("id"), submitted.times_s, gpus, duration_s, limit_s, segment)
    return checked_trace(trace, path, table.where, submitted.on_calendar)


def _gpus_and_nodes(tres: str) -> tuple[int, int]:
    """GPUs are listed in all, by their type, or both ways at once."""
    counts = {name: int(count) for name, count in re.findall(r"([^=,\s]+)=(\d{1,9})(?=,|$)", tres)}
    typed = sum(count for name, count in counts.items() if name.startswith("gres/gpu:"))
    return counts.get("gres/gpu", typed), counts.get("node") or 1


def _records(text: str, path: Path) -> tuple[list[str], list[_Row]] | None:
    """Return the names of the fields and the records, or None if this is not sacct's output."""
    head = list(first_lines(text))
    for number, (line, end) in enumerate(head):
        words = re.findall(r"[a-z]+", line.lower())
        is_header = {"alloctres", "reqtres", "jobidraw", "elapsedraw"} & {*words} or (
            {"jobid", "submit"} <= {*words} and not any("gpu" in word for word in words)
        )
        if not is_header or line.lstrip().startswith(("$", "sacct", "# ")):
            continue
        under = head[number + 1] if number + 1 < len(head) else ("", end)
        if "-" in under[0] and not under[0].strip("- "):
            return _fixed_columns(line, under[0], text, under[1])
        delimiter = re.search(r"(?<=\w)\"?([^\w\"]+)", line.strip())
        mark = (delimiter[1].strip(" ") or " ") if delimiter else "|"
        return _delimited(text, path, mark, line, end)
    if (with_tres := next((end for line, end in head if _TRES.search(line)), None)) is not None:
        for (line, end), mark in product(head, "|\t;,"):
            cells = split_line(line, mark)
            if len(cells) >= len(_SONAR.split()) and cells[0][:1].isdigit():
                names = [f'"{name}"' if line.startswith('"') else name for name in _SONAR.split()]
                return _delimited(text, path, mark, mark.join(names), end - len(line))
        raise InputError(
            f"{at_line(path, text.count(chr(10), 0, with_tres) + 1)}: this looks like sacct's output, but no "
            f"header names its fields. Run {_COMMAND}."
        )
    return None


def _fixed_columns(header: str, rule: str, text: str, start: int) -> tuple[list[str], list[_Row]]:
    spans = [slice(*dashes.span()) for dashes in re.finditer("-+", rule)]
    lines = enumerate(text[start:].split("\n"), start=text.count("\n", 0, start) + 1)
    rows = [(number, [line[span] for span in spans]) for number, line in lines if line.strip("- ")]
    return [header[span].strip() for span in spans], rows


def _delimited(text: str, path: Path, mark: str, header: str, start: int) -> tuple[list[str], list[_Row]]:
    names = [name.strip(' "') for name in header.strip(" ").split(mark)]
    if mark[0] == "|" and '"' not in header:
        return names, list(_unquoted_records(text, path, mark, names, start))
    if len(mark) > 1:
        raise InputError(f"{path}: the fields are separated by {mark!r}. Run {_COMMAND}.")
    grid = split_grid(text, path, mark, start)
    return names, [(int(grid.lines[row]), grid.row(row)) for row in range(len(grid))]


def _unquoted_records(text: str, path: Path, mark: str, names: list[str], start: int) -> Iterator[_Row]:
    """sacct quotes nothing, so a job's name or command may hold newlines, and even the delimiter."""
    free_text = [n for n, name in enumerate(names) if fold_name(name) in ("submitline", "jobname", "comment")]
    cells: list[str] = []
    first = 0
    for number, line in enumerate(text[start:].split("\n"), start=text.count("\n", 0, start) + 1):
        if cells:
            cells[-1:] = f"{cells[-1]} {line}".split(mark)
        elif mark in line and not line.startswith("#") and line.strip(f"{mark} "):
            first, cells = number, line.split(mark)
        if len(cells) >= len(names):
            while len(cells) > len(names) and not cells[-1].strip():
                cells.pop()
            if extra := len(cells) - len(names):
                mended = (cells[:place] + cells[place + extra :] for place in free_text[::-1])
                if (found := next((own for own in mended if _lines_up(own, names)), None)) is None:
                    break
                cells = found
            yield first, cells
            cells = []
        elif cells and len(cells) - 1 not in free_text:
            break
    if cells:
        raise InputError(
            f"{at_line(path, first)}: the job has {len(cells)} fields, and {len(names)} are expected. "
            f"Remove the line, or run {_COMMAND}."
        )


def _lines_up(cells: list[str], names: list[str]) -> bool:
    named = dict(zip(map(fold_name, names), cells, strict=True))
    return named.get("submit", "0")[:1].isdigit() and "=" in (named.get("alloctres") or "=")


def _table(names: list[str], rows: list[_Row], path: Path) -> CsvTable:
    """Return the jobs, without their steps, with a time that sacct does not know as an empty cell."""
    folded = list(map(fold_name, names))
    fields = {
        column: found
        for column, choices in _FIELDS.items()
        if (found := next((name for name in choices if name.lower() in folded), None))
    }
    needed = ["id", "submit_s", "tres", *(() if {"start_s", "end_s"} <= fields.keys() else ["elapsed_s"])]
    if missing := [_FIELDS[column][0] for column in needed if column not in fields]:
        raise InputError(f"{path}: sacct's output lacks {', '.join(missing)}. Run {_COMMAND}.")
    places, records = [folded.index(name.lower()) for name in fields.values()], dict[tuple[str, ...], int]()
    for line, row in rows:  # Listings that overlap repeat their jobs.
        own = (row[place].strip() if place < len(row) else "" for place in places)
        records.setdefault(tuple("" if cell.lower() in _NO_TIME else cell for cell in own), line)
    listed, cells, lines = {fields["id"], *(record[0] for record in records)}, [], []
    for (name, *rest), line in records.items():
        job, is_step, _ = name.partition(".")
        # A step repeats its job, so it counts only if the job's own line is missing.
        if name != fields["id"] and name.lower() not in TOTALS and not (is_step and job in listed):
            listed.add(job)
            cells += [job, *rest]
            lines.append(line)
    if not lines:
        raise InputError(f"{path}: there are no jobs under the header.")
    starts = np.arange(len(lines) + 1) * len(places)
    grid = CellGrid(path, "|", np.array(cells, dtype=object), starts, np.array(lines))
    units = {"limit_s": "min"} if fields.get("limit_s") == "TimelimitRaw" else {}
    header = CsvHeader("|", 0, list(fields.values()), {name: n for n, name in enumerate(fields)}, units, {})
    return CsvTable(header, grid, np.arange(len(lines)))
