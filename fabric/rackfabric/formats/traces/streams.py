"""Turn a host's launches and waits into nodes that wait for one another, as a GPU's streams do.

A trace does not say which event a wait is for. PyTorch's usual order suggests one, and the recorded times
have the last word: nothing waited for a kernel that was still running, and a late start has a cause.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rackfabric.formats.traces.recording import Node, Transfer

_ROUNDING_US = 2  # Older traces have whole microseconds.
_MOST_HOST_LATENCY_US = 100  # from a launch to its kernel, or from a kernel's end to the host
_MOST_QUEUED_GAP_US = 10  # between two kernels of a stream, unless the second waits for something else
_HOST = object()  # in place of a stream


class _Action(NamedTuple):
    """A kernel, or a wait of the host. It starts `idle_s` after all that it waits for."""

    stream: Hashable
    after: tuple[int, ...]  # Actions, besides the one before it on its stream.
    host_wait: tuple[int, ...]  # The host's latest wait, if any.
    launched_s: float  # since that wait ended
    idle_s: float
    end_us: float
    kernel_s: float = 0.0
    transfers: Sequence[Transfer] = ()


class Streams:
    """Takes the host's actions in their order, with their recorded times. The replay starts at `first_us`."""

    def __init__(self, main: Hashable, first_us: float) -> None:
        self.current = main  # A trace does not name the current stream, so take that of the latest kernel.
        self._main, self._first_us = main, first_us
        self._actions: list[_Action] = []
        self._on_stream: dict[Hashable, list[int]] = defaultdict(list)
        self._host_wait: tuple[int, ...] = ()
        self._host_resumed_us = first_us
        self._unawaited: deque[int] = deque()  # Transfers that nothing waits for yet.
        self._waits: list[int] = []  # For each wait before the next kernel, how many actions preceded it.

    def all(self) -> list[Hashable]:
        """Return the streams that have had a kernel."""
        return list(self._on_stream)

    def launch(
        self, at_us: float, stream: Hashable, start_us: float, end_us: float, transfers: Sequence[Transfer]
    ) -> None:
        """Add a kernel, which computes unless it has `transfers`."""
        after, own = self._awaited_transfers(start_us), self._on_stream[stream]
        if transfers:
            after += self._last_ended([self.current], start_us)
        else:
            for number in after:
                self._unawaited.remove(number)
            self.current, self._waits = stream, []
        ready_us = self._end_us(after + own[-1:])
        if start_us - ready_us > _MOST_QUEUED_GAP_US and (
            ready_us > at_us or start_us - at_us > _MOST_HOST_LATENCY_US
        ):
            after += self._last_to_end(max(at_us, ready_us), start_us)
            ready_us = self._end_us(after + own[-1:])
        if ready_us <= at_us and start_us - at_us <= _MOST_HOST_LATENCY_US:
            at_us = start_us
        if transfers and stream != self.current:
            self._unawaited.append(len(self._actions))
        own.append(len(self._actions))
        idle_us = start_us - max(at_us, ready_us)
        self._add(stream, after, at_us, idle_us, end_us, (end_us - start_us) * 1e-6, transfers)

    def wait_for_event(self) -> None:
        """Make the next kernel wait for a transfer. PyTorch waits for its transfers in order."""
        if len(self._waits) < len(self._unawaited):
            self._waits.append(len(self._actions))

    def block_host(self, at_us: float, until_us: float, streams: Iterable[Hashable]) -> None:
        """Make the host wait for what `streams` had done by then, however long that takes in the replay."""
        after = self._last_ended(streams, until_us) + self._awaited_transfers(until_us)
        after += self._last_to_end(max(at_us, self._end_us(after)), until_us)
        ready_us = max(at_us, self._end_us(after))
        resumed_us = until_us if until_us - ready_us > _MOST_HOST_LATENCY_US else ready_us
        self._add(_HOST, after, at_us, resumed_us - ready_us, resumed_us)
        self._host_wait = (len(self._actions) - 1,)
        self._host_resumed_us = max(resumed_us, self._host_resumed_us)

    def nodes(self) -> list[Node]:
        while self._actions[-1].stream is _HOST:  # The recorded time ends with the last kernel.
            self._actions.pop()
        return _Batches(self._actions, self._main).nodes

    def _add(
        self,
        stream: Hashable,
        after: list[int],
        at_us: float,
        idle_us: float,
        end_us: float,
        kernel_s: float = 0.0,
        transfers: Sequence[Transfer] = (),
    ) -> None:
        launched_s, idle_s = max(at_us - self._host_resumed_us, 0.0) * 1e-6, max(idle_us, 0.0) * 1e-6
        self._actions.append(
            _Action(stream, tuple(after), self._host_wait, launched_s, idle_s, end_us, kernel_s, transfers)
        )

    def _end_us(self, numbers: list[int]) -> float:
        return max([self._actions[number].end_us for number in numbers], default=self._first_us)

    def _awaited_transfers(self, until_us: float) -> list[int]:
        """Return, for each wait, the oldest transfer that was launched before it and had ended by then."""
        found: list[int] = []
        ended = (n for n in self._unawaited if self._actions[n].end_us <= until_us + _ROUNDING_US)
        oldest = next(ended, None) if self._waits else None
        for preceding in self._waits:
            if oldest is not None and oldest < preceding:
                found.append(oldest)
                oldest = next(ended, None)
        return found

    def _last_ended(self, streams: Iterable[Hashable], until_us: float) -> list[int]:
        """Return each stream's last kernel that had ended by then."""
        found = []
        for numbers in (self._on_stream.get(stream, []) for stream in streams):
            if ended := bisect_right(numbers, until_us + _ROUNDING_US, key=lambda n: self._actions[n].end_us):
                found.append(numbers[ended - 1])
        return found

    def _last_to_end(self, from_us: float, until_us: float) -> list[int]:
        """Return the kernel, if any, that ended last during a wait."""
        ended = self._last_ended(self._on_stream, until_us)
        during = (number for number in ended if self._actions[number].end_us > from_us)
        return sorted(during, key=lambda number: self._actions[number].end_us)[-1:]


@dataclass
class _Batch:
    """Consecutive compute kernels of one stream. The fields are those of `_Action` and `Node`."""

    after: tuple[int, ...]
    host_wait: tuple[int, ...]
    launches_s: list[tuple[float, float, float]] = field(default_factory=list)
    kernels_s: float = 0.0
    idle_s: float = 0.0


class _Batches:
    """The `nodes` of actions. Consecutive compute kernels become one, so there are few for each transfer."""

    def __init__(self, actions: Sequence[_Action], main: Hashable) -> None:
        self.nodes: list[Node] = []
        self._main = main
        self._last: dict[Hashable, tuple[int, ...]] = defaultdict(tuple)  # Each stream's last node, if any.
        self._open: dict[Hashable, _Batch] = {}
        self._node_of: dict[int, int] = {}
        awaited = {number for action in actions for number in action.after}
        for number, action in enumerate(actions):
            if action.transfers or action.stream is _HOST:
                self._add_alone(action)
            else:
                self._add_to_batch(action)
            if number in awaited or action.stream is _HOST:
                self._close(action.stream)
                [self._node_of[number]] = self._last[action.stream]
        for stream in list(self._open):
            self._close(stream)

    def _add_alone(self, action: _Action) -> None:
        self._close(action.stream)
        launched = self._add(Node(self._nodes_of(action.host_wait), host_s=action.launched_s))
        before = self._ready(action.stream, action.after, launched, action.idle_s)
        added = tuple(self._add(Node(before, transfer)) for transfer in action.transfers) or before
        self._last[action.stream] = added if len(added) == 1 else (self._add(Node(added)),)

    def _add_to_batch(self, action: _Action) -> None:
        batch = self._open.get(action.stream)
        if batch is None or action.after or action.host_wait != batch.host_wait:
            self._close(action.stream)
            batch = self._open[action.stream] = _Batch(action.after, action.host_wait)
        batch.launches_s.append((action.launched_s, batch.kernels_s, batch.idle_s))
        batch.kernels_s += action.kernel_s
        batch.idle_s += action.idle_s

    def _close(self, stream: Hashable) -> None:
        if batch := self._open.pop(stream, None):
            launched = self._add(Node(self._nodes_of(batch.host_wait), launches_s=tuple(batch.launches_s)))
            before = self._ready(stream, batch.after, launched, batch.idle_s)
            kernels = Node(before, kernels_s=batch.kernels_s, beside=stream != self._main)
            self._last[stream] = (self._add(kernels),)

    def _ready(self, stream: Hashable, after: Iterable[int], launched: int, idle_s: float) -> tuple[int, ...]:
        """Return the nodes after which a stream's next kernel starts."""
        before = tuple(dict.fromkeys((*self._last[stream], *self._nodes_of(after), launched)))
        return (self._add(Node(before, unexplained_s=idle_s)),) if idle_s else before

    def _nodes_of(self, actions: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._node_of[number] for number in actions)

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1
