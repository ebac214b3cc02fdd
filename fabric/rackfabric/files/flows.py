"""Traffic between ranks, from a CSV file of flows or a square matrix."""

from pathlib import Path

import numpy as np

from rackfabric.arrays import Floats, Ints
from rackfabric.errors import InputError
from rackfabric.files.matrix import out_of_range, parse_matrix
from rackfabric.files.table import Header, Table, find_header, parse_table
from rackfabric.files.text import read_text

_COLUMNS = {
    "src": ("source", "from", "sender", "src_rank", "source_rank", "src_gpu"),
    "dst": ("dest", "destination", "target", "to", "receiver", "dst_rank", "destination_rank", "dst_gpu"),
    "bytes": ("size", "size_bytes", "nbytes", "num_bytes"),
}


def read_flows(path: str | Path, ranks: int) -> tuple[Ints, Ints, Floats]:
    """Return each flow's source rank, destination rank and bytes, in the order of the file.

    The file has the columns src, dst and bytes, or is a square matrix with a row for each sender. Repeated
    rows and flows from a rank to itself are kept. The zeros and empty cells of a matrix are no flows.
    """
    text = read_text(path)
    header = find_header(text, path, _COLUMNS)
    if header is not None and _is_flow_list_header(header):
        table = parse_table(text, path, header, _COLUMNS)
        src, dst, size_bytes = _ranks(table, "src", ranks), _ranks(table, "dst", ranks), table.sizes("bytes")
    else:
        src, dst, size_bytes = parse_matrix(text, path, ranks)
    if not size_bytes.any():
        raise InputError(f"{path}: there are no flows, since every size is zero.")
    return src, dst, size_bytes


def _is_flow_list_header(header: Header) -> bool:
    """Return whether this line is the header of a list of flows.

    It might instead be the corner of a matrix, or a title such as "Bytes from row to column".
    """
    places = header.places
    if header.separator == " ":
        has_all = places.keys() >= {"src", "dst", "bytes"}
        return has_all and abs(places["src"] - places["dst"]) == 1
    return len(places) > 1


def _ranks(table: Table, name: str, ranks: int) -> Ints:
    numbers = table.integers(name)
    outside = np.flatnonzero((numbers < 0) | (numbers >= ranks))
    if len(outside):
        raise out_of_range(table.where(outside[0], name), numbers[outside[0]], ranks)
    return numbers
