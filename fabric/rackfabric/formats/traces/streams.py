"""Turn what a host launches on its GPU's streams into nodes that wait for one another.

Kernels that follow one another with nothing in between make one node, so the nodes follow the transfers in
number, and not the kernels.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rackfabric.formats.traces.recording import Node, Transfer


class Launch(NamedTuple):
    at_s: float
    stream: Hashable
    kernel_s: float
    transfer: Transfer | None = None


@dataclass
class _Run:
    after: tuple[int, ...]
    launches_s: list[tuple[float, float]] = field(default_factory=list)
    kernels_s: float = 0.0


class Streams:
    """The host keeps its recorded pace, counted from the end of its last wait for the GPU."""

    def __init__(self, nodes: list[Node], main: Hashable) -> None:
        self._nodes, self._main = nodes, main
        self._host: tuple[int, ...] = ()
        self._host_s = 0.0
        self._last: dict[Hashable, int] = {}
        self._open: dict[Hashable, _Run] = {}
        self._computing = main  # the stream of the latest kernel, which is taken for the current one
        self._under_way: deque[int] = deque()  # transfers that nothing waits for yet
        self._awaited: list[int] = []  # those that the next kernel waits for

    def _add(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _end_of(self, stream: Hashable) -> tuple[int, ...]:
        if run := self._open.pop(stream, None):
            launched = self._add(Node(self._host, launches_s=tuple(run.launches_s)))
            self._last[stream] = self._add(
                Node((*run.after, launched), kernels_s=run.kernels_s, beside=stream != self._main)
            )
        return (self._last[stream],) if stream in self._last else ()

    def launch(self, launch: Launch, follows_compute: bool = True) -> None:
        since_s = max(launch.at_s - self._host_s, 0.0)
        if launch.transfer:
            before = (
                *self._end_of(launch.stream),
                *self._end_of(self._computing) * follows_compute,
                *self._awaited,
            )
            launched = self._add(Node(self._host, host_s=since_s))
            self._last[launch.stream] = self._add(Node((*before, launched), launch.transfer))
            if launch.stream != self._computing:
                self._under_way.append(self._last[launch.stream])
            return
        if self._awaited or launch.stream not in self._open:
            self._open[launch.stream], self._awaited = (
                _Run((*self._end_of(launch.stream), *self._awaited)),
                [],
            )
        run, self._computing = self._open[launch.stream], launch.stream
        run.launches_s.append((since_s, run.kernels_s))
        run.kernels_s += launch.kernel_s

    def wait_for_a_transfer(self) -> None:
        """A trace does not say which event a stream waits for. PyTorch waits for its transfers in order."""
        if self._under_way:
            self._awaited.append(self._under_way.popleft())

    def block(self, at_s: float, until_s: float, on_all: bool = False, on: Iterable[Hashable] = ()) -> None:
        """Have the host wait for some streams, by default the current one, however long they now take."""
        streams = [*self._last, *self._open] if on_all else list(on) or [self._computing]
        ends = [node for stream in streams for node in self._end_of(stream)]
        self.finish()
        arrived = self._add(Node(self._host, host_s=max(at_s - self._host_s, 0.0)))
        self._host, self._host_s = (
            (arrived, *dict.fromkeys([*ends, *self._awaited])),
            max(until_s, self._host_s),
        )

    def finish(self) -> None:
        for stream in list(self._open):
            self._end_of(stream)
