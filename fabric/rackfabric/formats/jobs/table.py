"""Jobs as a table: the plain one, the public traces with their own columns, or a mix of sizes."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError, note
from rackfabric.base.files.table import CsvTable, find_header, fold_name, parse_table
from rackfabric.base.files.times import read_moments, time_in_cell_s
from rackfabric.base.units import quoted
from rackfabric.formats.jobs.trace import JobMix, JobTrace, checked_trace

# The other names are those of Acme, SenseTime's Helios, Philly, ITP, Alibaba's spot trace and Batsim.
_GPUS = ("gpu_num", "num_gpu", "num_gpus", "gpu_count", "ngpus", "gpu")
_COLUMNS = {
    "submit_s": (
        *("submit_time", "submission_time", "submitted_time", "submitted", "submitted_at"),
        *("arrival", "arrival_time", "timestamp"),
    ),
    "gpus": (*_GPUS, "gpu_request", "requested_number_of_resources"),
    "duration_s": ("run_time", "execution_time", "elapsed"),
    "id": ("job_id", "job", "job_name"),
    "limit_s": ("time_limit", "requested_time", "walltime"),
    "segment": ("segment_size",),
    "start_s": ("start_time",),
    "end_s": ("end_time",),
    "worker_num": (),
}
_MIX_COLUMNS = {"gpus": _GPUS, "jobs": (), "gpu_seconds": (), "mean_duration_s": ("duration",)}
TOTALS = ("total", "totals", "sum", "grand total")
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?,? ))?(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)")
_NO_LIMIT = ("unlimited", "partitionlimit", "invalid", "infinite")


def read_job_table(text: str, path: Path, time_format: str | None) -> JobTrace | JobMix:
    header = find_header(text, path, _COLUMNS)
    given = header.positions if header else {}
    if "submit_s" not in given and (mix := find_header(text, path, _MIX_COLUMNS)) and "jobs" in mix.positions:
        lengths = "gpu_seconds" if "mean_duration_s" in mix.positions else "mean_duration_s"
        return _mix(parse_table(text, path, mix, _MIX_COLUMNS, [lengths]))
    has_ends = "start_s" in given and "end_s" in given
    needed = ("submit_s", "gpus") if has_ends else ("submit_s", "gpus", "duration_s")
    table = parse_table(text, path, header, _COLUMNS, _COLUMNS.keys() - needed)
    if len(table) > 1 and table.text("id")[-1].lower().rstrip(":") in TOTALS:
        note(f"{table.where(len(table) - 1)}: this row holds totals, and is left out.")
        table = replace(table, rows=table.rows[:-1])
    submitted = read_moments(table, "submit_s", time_format, "time_format", "s")
    if has_ends:  # Kalos's own `duration` includes the wait.
        start_s, end_s = (
            read_moments(table, name, time_format, "time_format", "s", may_be_empty=True).times_s
            for name in ("start_s", "end_s")
        )
        duration_s = end_s - start_s
    else:
        duration_s = durations_s(table, "duration_s")
        if len(empty := np.flatnonzero(np.isnan(duration_s))):
            raise InputError(f"{table.where(empty[0], 'duration_s')}: give the time, or remove the job.")
    ids = [name or str(row) for row, name in enumerate(table.text("id"))]
    limit_s, segment = durations_s(table, "limit_s"), table.integers("segment", 0)
    trace = JobTrace(ids, submitted.times_s, _gpus(table), duration_s, limit_s, segment)
    if time_format and submitted.read_as == time_format and not has_ends:
        note(f"{path}: durations are in seconds, unless their header or their cells give a unit.")
    return checked_trace(trace, path, table.where, submitted.on_calendar)


def _gpus(table: CsvTable) -> Ints:
    if fold_name(table.heading("gpus")) != "gpurequest":
        return table.integers("gpus")
    # Alibaba's trace has the GPUs of each worker, which may be a fraction of one.
    return np.ceil(table.numbers("gpus")).astype(np.int64) * table.integers("worker_num", 1)


def durations_s(table: CsvTable, name: str) -> Floats:
    """Return a column of numbers, of times with their units, or of Slurm's 2-03:04:05. No time is NaN."""
    cells = table.text(name)
    if not any(":" in cell or cell[-1:].isalpha() for cell in cells):
        return table.numbers(name, empty=np.nan)
    return table.parsed(name, lambda cell: _duration_s(cell, table.header.units.get(name, "s")))


def _duration_s(cell: str, unit: str) -> float:
    if clock := _CLOCK.fullmatch(cell[:40]):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        # Slurm reads 12:30 as minutes and seconds, but 1-12:30 as a day, hours and minutes.
        if clock[1] and not clock[2]:
            hours, minutes, seconds = minutes, seconds, 0.0
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return np.nan if fold_name(cell) in _NO_LIMIT else time_in_cell_s(cell, unit)


def _mix(table: CsvTable) -> JobMix:
    gpus, jobs = table.integers("gpus"), table.numbers("jobs")
    name = "mean_duration_s" if "mean_duration_s" in table else "gpu_seconds"
    time_s = durations_s(table, name) if name == "mean_duration_s" else table.numbers(name)
    for column, values in (("gpus", gpus), ("jobs", jobs), (name, time_s)):
        if len(wrong := np.flatnonzero(~(values > 0))):
            cell = quoted(table.text(column)[wrong[0]])
            raise InputError(f"{table.where(wrong[0], column)}: {cell} is not above 0. Remove the row.")
    return JobMix(gpus, jobs, time_s if name == "mean_duration_s" else time_s / gpus / jobs)
