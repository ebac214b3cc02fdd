"""Files of traffic between ranks. Every reader returns `Flows`."""

from collections.abc import Callable
from pathlib import Path

from rackfabric.base.errors import InputError
from rackfabric.base.files.text import read_text
from rackfabric.formats.traffic.flows import Flows, out_of_range, parse_flow_list
from rackfabric.formats.traffic.htsim import parse_connections
from rackfabric.formats.traffic.matrix import parse_matrix

__all__ = ["Flows", "read_flows"]

# Each takes the text, its path, the job's ranks and the unit of start times. It returns None for text in
# another format. Text that none of them recognises is read as a matrix, which needs no header.
_READERS: tuple[Callable[[str, str | Path, int, str | None], Flows | None], ...] = (
    parse_connections,
    parse_flow_list,
)


def read_flows(path: str | Path, ranks: int, start_unit: str | None = None) -> Flows:
    """Return a file's flows. Repeated flows, and flows from a rank to itself, are kept."""
    text = read_text(path)
    results = (parse(text, path, ranks, start_unit) for parse in _READERS)
    flows = next(filter(None, results), None) or parse_matrix(text, path, ranks)
    for ends in (flows.src, flows.dst):  # Readers check this too where they can name the line.
        if len(absent := ends[(ends < 0) | (ends >= ranks)]):
            raise out_of_range(str(path), int(absent[0]), ranks)
    if not flows.size_bytes.any():
        raise InputError(f"{path}: there are no flows, since every size is zero.")
    return flows
