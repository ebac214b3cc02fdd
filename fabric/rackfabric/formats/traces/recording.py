"""The plain data that every reader of traces returns."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rackfabric.base.errors import InputError

# Yields a trace's file in blocks, unzipped. Reading more than the given number of bytes raises InputError.
OpenTrace = Callable[[int], Iterator[bytes]]


class NoTraceError(InputError):
    """JSON that holds no kernels and names no rank, such as a config that lies beside the traces."""


class Transfer(NamedTuple):
    """A collective, a "send", a "recv", or "unknown". `size_bytes` is this rank's input.

    `recorded_s` is how long its kernel ran, waiting for other ranks included.
    """

    name: str
    size_bytes: float
    group: tuple[int, ...] = ()  # Empty for all ranks.
    peer: int | None = None
    tag: int = 0
    splits_bytes: tuple[float, ...] = ()  # What an uneven all-to-all sends to each rank of the group.
    recorded_s: float = 0.0


class Node(NamedTuple):
    """Something that one rank does once the nodes `after` have ended.

    It is a transfer, `kernels_s` of compute on the GPU, `host_s` of work on the host, or `unexplained_s` in
    which nothing that the trace shows held the GPU back. Kernels that ran `beside` those of the main
    stream were recorded already slowed by them, so they do not occupy the GPU.
    """

    after: tuple[int, ...]
    transfer: Transfer | None = None
    kernels_s: float = 0.0
    beside: bool = False
    host_s: float = 0.0
    unexplained_s: float = 0.0
    # Only in the node before a batch of kernels: each one's launch time, and the compute and gaps before it.
    launches_s: tuple[tuple[float, float, float], ...] = ()


@dataclass
class RankTrace:
    """One rank's nodes. `ranks` is the size of its job, or 0 if that is not recorded."""

    rank: int | None
    ranks: int = 0
    nodes: list[Node] = field(default_factory=list)
    measured_s: float | None = None
    start_s: float = 0.0  # on its host's clock
    lead_s: float | None = None  # from its start to the end of its first collective of all ranks
    device: str = ""
    steps: int = 0
    events: int = 0
    notes: list[str] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)  # Counts of what was not understood.


class Recording(NamedTuple):
    """The traces of a job, by rank. `origin` is their file or folder."""

    origin: str
    ranks: int
    traces: dict[int, RankTrace]
