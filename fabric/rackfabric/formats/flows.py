"""Traffic between ranks, from a CSV file of flows or a square matrix."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError
from rackfabric.base.files.table import Header, Table, find_header, parse_table
from rackfabric.base.files.where import located
from rackfabric.base.units import parse_time
from rackfabric.formats.matrix import out_of_range, parse_matrix

TIME_UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12}
_STARTS = {
    f"start{unit}": tuple(word + unit for word in ("start_time", "begin", "at", "timestamp"))
    for unit in ("", *(f"_{unit}" for unit in TIME_UNITS_S))
}
_COLUMNS = {
    "src": ("source", "from", "sender", "src_rank", "source_rank", "src_gpu"),
    "dst": ("dest", "destination", "target", "to", "receiver", "dst_rank", "destination_rank", "dst_gpu"),
    "bytes": ("size", "size_bytes", "nbytes", "num_bytes"),
    **_STARTS,
}


class Flows(NamedTuple):
    """Flows in the order of their file. Each waits `start_s`, and for the flows that `after` lists for it."""

    src: Ints
    dst: Ints
    size_bytes: Floats
    start_s: Floats | None = None
    after: Mapping[int, tuple[int, ...]] | None = None


def parse_flows(text: str, path: str | Path, ranks: int, start_unit: str | None = None) -> Flows:
    """Read the columns src, dst, bytes and perhaps start, or a square matrix with a row for each sender.

    Repeated rows and flows from a rank to itself are kept. The zeros and empty cells of a matrix are no
    flows.
    """
    header = find_header(text, path, _COLUMNS)
    if header is not None and _is_flow_list_header(header):
        table = parse_table(text, path, header, _COLUMNS, optional=_STARTS)
        ends = _ranks(table, "src", ranks), _ranks(table, "dst", ranks)
        flows = Flows(*ends, table.sizes("bytes"), _starts_s(table, start_unit))
    else:
        flows = Flows(*parse_matrix(text, path, ranks))
    if not flows.size_bytes.any():
        raise InputError(f"{path}: there are no flows, since every size is zero.")
    return flows


def _starts_s(table: Table, start_unit: str | None) -> Floats | None:
    """A unit may stand in the column's name, in each cell, or in `start_unit`."""
    if not (names := [name for name in _STARTS if name in table]):
        return None
    if len(names) > 1:
        raise InputError(f"{table.grid.path}: {names[0]} and {names[1]} both give the start. Keep one.")
    [name], texts = names, table.text(names[0])
    unit = name.partition("_")[2] or start_unit
    if start_unit not in (None, unit):
        raise InputError(f"{table.grid.path}: the column {name} is not in {start_unit}. Remove start_unit.")
    if unit and not any(text[-1:].isalpha() for text in texts):
        starts_s = table.numbers(name, empty=0.0) * TIME_UNITS_S[unit]
        if len(early := np.flatnonzero((starts_s < 0) | (starts_s > limits.MAX_START_S))):
            raise InputError(f"{table.where(early[0], name)}: a start is from 0 to ten years.")
        return starts_s
    known_s = {"": 0.0}
    for text in dict.fromkeys(filter(None, texts)):
        with located(table.where(texts.index(text), name) if not text[-1:].isalpha() else table.grid.path):
            known_s[text] = parse_time(f"{text} {unit}" if unit and text[-1].isdigit() else text)
    return np.array([known_s[text] for text in texts])


def _is_flow_list_header(header: Header) -> bool:
    """Return whether this line is the header of a list of flows.

    It might instead be the corner of a matrix, or a title such as "Bytes from row to column".
    """
    places = header.places
    if header.separator == " ":
        has_all = places.keys() >= {"src", "dst", "bytes"}
        return has_all and abs(places["src"] - places["dst"]) == 1
    return len(places.keys() - _STARTS.keys()) > 1


def _ranks(table: Table, name: str, ranks: int) -> Ints:
    numbers = table.integers(name)
    outside = np.flatnonzero((numbers < 0) | (numbers >= ranks))
    if len(outside):
        raise out_of_range(table.where(outside[0], name), numbers[outside[0]], ranks)
    return numbers
