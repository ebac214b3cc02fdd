"""Turn a host's launches and waits into nodes that wait for one another, as a GPU's streams do."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from rackfabric.formats.traces.recording import Node, Transfer


@dataclass
class _KernelBatch:
    """Consecutive compute kernels of one stream. The fields are those of `Node`."""

    after: tuple[int, ...]
    launches_s: list[tuple[float, float]] = field(default_factory=list)
    kernels_s: float = 0.0


class Streams:
    """Appends to `nodes` as the host's actions are reported. `main` is the stream with the most compute.

    Consecutive compute kernels of a stream become one node, so a trace has few nodes for each transfer.
    The host launches at its recorded times, counted from the end of its latest wait for the GPU.
    """

    def __init__(self, nodes: list[Node], main: Hashable) -> None:
        self.current = main  # A trace does not name the current stream, so take that of the latest kernel.
        self._nodes, self._main = nodes, main
        self._host_after: tuple[int, ...] = ()  # The nodes that ended the host's latest wait.
        self._host_resumed_s = 0.0  # When that wait ended in the trace.
        self._last_node: dict[Hashable, int] = {}
        self._open_batch: dict[Hashable, _KernelBatch] = {}
        self._unawaited: deque[int] = deque()  # Transfers that nothing waits for yet.
        self._awaited: list[int] = []  # Transfers that the next kernel waits for.

    def all(self) -> list[Hashable]:
        """Return the streams that have had a kernel."""
        return [*self._last_node, *self._open_batch]

    def launch_compute(self, at_s: float, stream: Hashable, kernel_s: float) -> None:
        if self._awaited or stream not in self._open_batch:
            self._open_batch[stream] = _KernelBatch((*self._end_batch(stream), *self._awaited))
            self._awaited = []
        batch, self.current = self._open_batch[stream], stream
        batch.launches_s.append((self._since_resumed_s(at_s), batch.kernels_s))
        batch.kernels_s += kernel_s

    def launch_transfer(
        self, at_s: float, stream: Hashable, transfers: Sequence[Transfer], after_compute: bool
    ) -> int:
        """Add a kernel's transfers, and return its node. `after_compute` puts it after the current stream."""
        on_stream, on_current = self._end_batch(stream), self._end_batch(self.current)
        before = (*on_stream, *on_current) if after_compute else on_stream
        launched = self._add(Node(self._host_after, host_s=self._since_resumed_s(at_s)))
        added = [self._add(Node((*before, *self._awaited, launched), transfer)) for transfer in transfers]
        self._last_node[stream] = added[0] if len(added) == 1 else self._add(Node(tuple(added)))
        if stream != self.current:
            self._unawaited.append(self._last_node[stream])
        return self._last_node[stream]

    def hold(self, at_s: float, stream: Hashable, time_s: float) -> None:
        """Keep a stream idle for a time that nothing explains, once the host has come to `at_s`."""
        before = (*self._end_batch(stream), *self._awaited)
        launched = self._add(Node(self._host_after, host_s=self._since_resumed_s(at_s)))
        self._last_node[stream] = self._add(Node((*before, launched), unexplained_s=time_s))

    def wait_for(self, node: int) -> None:
        """Make the next kernel wait for a transfer that its times show it to have waited for."""
        self._awaited.append(node)

    def wait_for_a_transfer(self) -> None:
        """A trace does not say which event a stream waits for. PyTorch waits for its transfers in order."""
        if self._unawaited:
            self._awaited.append(self._unawaited.popleft())

    def block_host(self, at_s: float, until_s: float, streams: Iterable[Hashable]) -> None:
        """Make the host wait for `streams`, however long they take in the simulation."""
        ends = [node for stream in streams for node in self._end_batch(stream)]
        self.end_batches()
        arrived = self._add(Node(self._host_after, host_s=self._since_resumed_s(at_s)))
        self._host_after = (arrived, *dict.fromkeys([*ends, *self._awaited]))
        self._host_resumed_s = max(until_s, self._host_resumed_s)

    def end_batches(self) -> None:
        """Add the nodes of all the batches that are still open."""
        for stream in list(self._open_batch):
            self._end_batch(stream)

    def _end_batch(self, stream: Hashable) -> tuple[int, ...]:
        """Add the nodes of a stream's open batch. Return the stream's last node, if it has any."""
        if batch := self._open_batch.pop(stream, None):
            launched = self._add(Node(self._host_after, launches_s=tuple(batch.launches_s)))
            kernels = Node((*batch.after, launched), kernels_s=batch.kernels_s, beside=stream != self._main)
            self._last_node[stream] = self._add(kernels)
        return (self._last_node[stream],) if stream in self._last_node else ()

    def _since_resumed_s(self, at_s: float) -> float:
        return max(at_s - self._host_resumed_s, 0.0)

    def _add(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1
