"""What the readers of traces return."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Transfer(NamedTuple):
    """A collective, a "send" or a "recv". `size_bytes` is what this rank puts in, and () is all ranks."""

    name: str
    size_bytes: float
    group: tuple[int, ...] = ()
    peer: int = -1
    tag: int = 0


class Node(NamedTuple):
    """Something that one rank does once the nodes `after` have ended.

    It is a transfer, or `kernels_s` on the GPU, or a plain wait. Kernels that run `beside` the GPU's main
    ones, and that were therefore slowed already, count as a wait that follows the GPU's speed.
    """

    after: tuple[int, ...]
    transfer: Transfer | None = None
    kernels_s: float = 0.0
    beside: bool = False
    host_s: float = 0.0
    # For the wait before a run of kernels: when the host launched each, and the kernels' time before it.
    launches_s: tuple[tuple[float, float], ...] = ()


@dataclass
class RankTrace:
    """One rank's nodes. `ranks` is the size of its job, or 0 if that is not recorded."""

    rank: int | None
    ranks: int = 0
    nodes: list[Node] = field(default_factory=list)
    measured_s: float | None = None
    device: str = ""
    steps: int = 0
    events: int = 0
    notes: list[str] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)  # what was not understood, and how often


class Recording(NamedTuple):
    origin: str
    ranks: int
    traces: dict[int, RankTrace]
