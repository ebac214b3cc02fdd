"""`Flows`, which every reader of traffic returns, and the CSV file that lists them one to a row."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError
from rackfabric.base.files.table import CsvHeader, CsvTable, find_header, parse_table
from rackfabric.base.files.times import read_moments

_START = "start_s"
_COLUMNS = {
    "src": ("source", "from", "sender", "src_rank", "source_rank", "src_gpu"),
    "dst": ("dest", "destination", "target", "to", "receiver", "dst_rank", "destination_rank", "dst_gpu"),
    "bytes": ("size", "size_bytes", "nbytes", "num_bytes"),
    _START: ("start_time", "begin", "at", "timestamp"),
}


class Flows(NamedTuple):
    """Flows in the order of their file. Each waits for its `start_s`, and for the flows in its `after`."""

    src: Ints
    dst: Ints
    size_bytes: Floats
    start_s: Floats | None = None
    after: Mapping[int, tuple[int, ...]] | None = None


def out_of_range(where: str, rank: int, ranks: int) -> InputError:
    """Return the error for a rank that the job does not have."""
    return InputError(f"{where}: there is no rank {rank}. The job's {ranks} ranks run from 0 to {ranks - 1}.")


def parse_flow_list(text: str, path: str | Path, ranks: int, start_unit: str | None) -> Flows | None:
    """Read the columns src, dst, bytes and perhaps start. Return None if the text has no such header."""
    header = find_header(text, path, _COLUMNS)
    if header is None or not _is_flow_list_header(header):
        return None
    table = parse_table(text, path, header, _COLUMNS, optional=[_START])
    src, dst = _ranks(table, "src", ranks), _ranks(table, "dst", ranks)
    return Flows(src, dst, table.sizes("bytes"), _starts_s(table, start_unit))


def _starts_s(table: CsvTable, start_unit: str | None) -> Floats | None:
    """Return the start times, if any. Dates and epoch times count from the earliest."""
    if _START not in table:
        return None
    moments = read_moments(table, _START, start_unit, "start_unit", may_be_empty=True)
    first_s = np.nanmin(moments.times_s) if moments.on_calendar else 0.0
    starts_s = np.nan_to_num(moments.times_s - first_s)
    if len(outside := np.flatnonzero((starts_s < 0) | (starts_s > limits.MAX_START_S))):
        raise InputError(f"{table.where(outside[0], _START)}: a start is from 0 to ten years.")
    return starts_s


def _is_flow_list_header(header: CsvHeader) -> bool:
    """Return whether this line is the header of a list of flows.

    It might instead be the corner of a matrix, or a title such as "Bytes from row to column".
    """
    positions = header.positions
    if header.separator == " ":
        has_all = positions.keys() >= {"src", "dst", "bytes"}
        return has_all and abs(positions["src"] - positions["dst"]) == 1
    return len(positions.keys() - {_START}) > 1


def _ranks(table: CsvTable, name: str, ranks: int) -> Ints:
    numbers = table.integers(name)
    outside = np.flatnonzero((numbers < 0) | (numbers >= ranks))
    if len(outside):
        raise out_of_range(table.where(outside[0], name), numbers[outside[0]], ranks)
    return numbers
