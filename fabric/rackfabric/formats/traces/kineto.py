"""PyTorch profiler (Kineto) traces, read as a stream.

A communication kernel's recorded duration is never used: the simulator times the transfer itself.
"""

import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import isfinite, prod
from types import SimpleNamespace
from typing import Any, NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.formats.traces.recording import Node, OpenTrace, RankTrace, Transfer

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_HOST_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_USED_CALL = re.compile("launch|memcpy|memset|waitevent|synchronize", re.I)
_NCCL_KERNEL = re.compile(r"^(void )?(\w+::)*([nr]ccl|msccl)", re.I)
_CUSTOM_COMMUNICATION = re.compile("cross_device|all_?reduce|all_?to_?all|nvshmem|deep_ep", re.I)
# A kernel runs the first of these that its name starts with, whatever its punctuation.
_COLLECTIVES = (
    *("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "barrier"),
    *("reduce", "gather", "scatter", "send", "recv"),
)
# The first of these patterns that is in a data type's name gives its size.
_TYPE_BYTES = {"float8": 1, "half|16|short": 2, "double|long|64": 8, "char|byte|bool|int8": 1, "float|int": 4}


class _Kernel(NamedTuple):
    """A kernel or a copy on the GPU."""

    start_us: float
    end_us: float
    stream: Any
    correlation: Any  # The same as that of the host's call that launched it.
    transfer_arguments: Mapping[str, Any] | None  # None unless it communicates.
    blocks_host: bool


class _HostEvent(NamedTuple):
    """A call of the CUDA runtime, or an annotation or operator that encloses such calls."""

    start_us: float
    end_us: float
    thread: Any
    name: str
    correlation: Any = None
    arguments: Mapping[str, Any] | None = None

    @property
    def waits_for_event(self) -> bool:
        return "waitevent" in self.name.lower()


_Launch = tuple[_HostEvent | None, _Kernel]  # A kernel, after the host's call that launched it if known.


def read_kineto(open_trace: OpenTrace) -> RankTrace | None:
    """Return one rank's trace, or None if the file is not a JSON object."""
    blocks = partial(open_trace, limits.MAX_TRACE_BYTES)
    if not re.match(rb'\s*\{\s*"', next(blocks(), b"")):
        return None
    import ijson

    def items(prefix: str) -> Iterator[Any]:
        unread = blocks()
        file = SimpleNamespace(read=lambda size: next(unread, b"") if size else b"")  # ijson takes a file.
        yield from ijson.items(file, prefix, use_float=True)

    def first(prefix: str) -> Any:
        # Looking for an absent key would parse the whole trace, so search the bytes first.
        key, tail = f'"{prefix.partition(".")[0]}"'.encode(), b""
        for block in blocks():
            if key in tail + block:
                return next(items(prefix), None)
            tail = block[-len(key) :]
        return None

    try:
        job = first("distributedInfo") or {}
        trace = RankTrace(job.get("rank") and int(job["rank"]), int(job.get("world_size", 0)))
        trace.device = str(first("deviceProperties.item.name") or "")[:80]
        groups = {
            str(group["pg_name"]): group.get("ranks", [])
            for group in job.get("pg_config") or ()
            if isinstance(group, dict)
        }
        _ProfilerEvents(trace, groups, items("traceEvents.item")).add_nodes()
    except InputError:
        raise
    except (ijson.JSONError, UnicodeDecodeError):
        raise InputError("this is not whole and valid JSON. Was the trace cut short?") from None
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError):
        raise InputError(
            "an event lacks a field, or has one of the wrong kind. Is it from the PyTorch profiler?"
        ) from None
    return trace


@dataclass
class _KernelBatch:
    """Consecutive compute kernels of one stream. The fields are those of `Node`."""

    after: tuple[int, ...]
    launches_s: list[tuple[float, float]] = field(default_factory=list)
    kernels_s: float = 0.0


class _Streams:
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

    def launch_transfer(self, at_s: float, stream: Hashable, transfer: Transfer, after_compute: bool) -> None:
        """Add a transfer. With `after_compute`, it also waits for the kernels of the current stream."""
        on_stream, on_current = self._end_batch(stream), self._end_batch(self.current)
        before = (*on_stream, *on_current) if after_compute else on_stream
        launched = self._add(Node(self._host_after, host_s=self._since_resumed_s(at_s)))
        self._last_node[stream] = self._add(Node((*before, *self._awaited, launched), transfer))
        if stream != self.current:
            self._unawaited.append(self._last_node[stream])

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


class _ProfilerEvents:
    """The events that a replay needs: the GPU's kernels, the host's calls and their annotations."""

    def __init__(self, trace: RankTrace, groups: Mapping[str, Any], events: Iterable[Any]) -> None:
        self._trace, self._groups = trace, groups
        self._kernels: list[_Kernel] = []
        self._calls: list[_HostEvent] = []
        self._annotations: dict[Any, list[_HostEvent]] = defaultdict(list)  # Named "nccl:...", by thread.
        self._operators: dict[Any, list[_HostEvent]] = defaultdict(list)  # Named "c10d::...", by thread.
        for event in events:
            if event.get("ph") == "X":  # An event with a start and a duration.
                self._keep(event, str(event.get("cat")).lower(), str(event.get("name")))
        for kept in (*self._annotations.values(), *self._operators.values(), self._calls):
            kept.sort(key=lambda event: event.start_us)
        self._kernels.sort(key=lambda kernel: kernel.start_us)
        if not self._kernels:
            raise InputError("the trace has no GPU kernel. Record it with ProfilerActivity.CUDA.")

    def _keep(self, event: Any, category: str, name: str) -> None:
        arguments, thread = event.get("args") or {}, event.get("tid")
        if category in _GPU_CATEGORIES:
            is_transfer = "Collective name" in arguments or _NCCL_KERNEL.match(name)
            if not is_transfer and _CUSTOM_COMMUNICATION.search(name):
                self._trace.unread["kernels seem to communicate without NCCL, and count as compute"] += 1
            kernel = _Kernel(
                *_start_and_end_us(event),
                stream=arguments.get("stream", thread),
                correlation=arguments.get("correlation"),
                transfer_arguments=arguments if is_transfer else None,
                blocks_host="DtoH" in name and "Pinned" not in name,  # A copy to pageable memory.
            )
            self._kernels.append(kernel)
        elif category in _HOST_CATEGORIES and _USED_CALL.search(name):
            correlation = arguments.get("correlation")
            self._calls.append(_HostEvent(*_start_and_end_us(event), thread, name, correlation))
        elif category != "gpu_user_annotation" and name.startswith(("nccl:", "c10d::")):
            by_thread = self._annotations if name.startswith("nccl:") else self._operators
            by_thread[thread].append(_HostEvent(*_start_and_end_us(event), thread, name, None, arguments))
        else:
            if category == "user_annotation" and name.startswith("ProfilerStep#"):
                self._trace.steps += 1
            return
        self._trace.events += 1
        if self._trace.events > limits.MAX_TRACE_EVENTS:
            raise InputError(
                f"the trace has over {limits.MAX_TRACE_EVENTS:,} kernels and launches. Record fewer steps."
            )

    def add_nodes(self) -> None:
        """Add the nodes to the trace, with the dependencies between them."""
        kernels, trace = self._kernels, self._trace
        trace.measured_s = (max(kernel.end_us for kernel in kernels) - kernels[0].start_us) * 1e-6
        call_of = {call.correlation: call for call in self._calls if call.correlation is not None}
        launches = [(call_of.get(kernel.correlation), kernel) for kernel in kernels]
        compute_us = dict.fromkeys((kernel.stream for kernel in kernels), 0.0)
        for kernel in kernels:
            if kernel.transfer_arguments is None:
                compute_us[kernel.stream] += kernel.end_us - kernel.start_us
        streams = _Streams(trace.nodes, main=max(compute_us, key=compute_us.__getitem__))
        shows_waits = any(call.waits_for_event for call in self._calls) or len(compute_us) == 1
        if shows_waits and any(call for call, _ in launches):
            self._order_by_host_calls(streams, launches)
        else:
            trace.notes.append(
                "The trace lacks the host's calls, so the kernels' times tell what waits for what."
            )
            self._order_by_kernel_times(streams, launches)
        streams.end_batches()

    def _order_by_host_calls(self, streams: _Streams, launches: list[_Launch]) -> None:
        """Follow the host's launches and waits. Kernels that were launched before the trace come first."""
        threads = {call.thread for call, _ in launches if call}
        last_us = first_us = min(call.start_us for call, _ in launches if call)
        actions: list[tuple[float, _HostEvent | None, _Kernel | None]] = []
        for call, launched in launches:
            last_us = call.start_us if call else last_us
            actions.append((last_us, call, launched))
        for call in self._calls:
            if call.thread in threads and call.start_us > first_us and self._is_wait(call):
                actions.append((call.start_us, call, None))
        for at_us, call, kernel in sorted(actions, key=lambda action: action[0]):
            at_s = (at_us - first_us) * 1e-6
            if kernel:
                self._launch(streams, at_s, call, kernel, after_compute=True)
            if call and kernel is None and call.waits_for_event:
                streams.wait_for_a_transfer()
            elif call and (kernel is None or kernel.blocks_host):
                awaited = streams.all() if "device" in call.name.lower() else [streams.current]
                streams.block_host(at_s, (call.end_us - first_us) * 1e-6, awaited)

    def _is_wait(self, call: _HostEvent) -> bool:
        """A wait inside a collective's own call only orders that collective, so it does not count."""
        if "synchronize" in call.name.lower():
            return True
        return call.waits_for_event and not (
            _enclosing(self._operators, call) or _enclosing(self._annotations, call)
        )

    def _order_by_kernel_times(self, streams: _Streams, launches: list[_Launch]) -> None:
        """Assume that each kernel waits for all that ended before it started, plus the recorded gap."""
        first_us = previous_us = launches[0][1].start_us
        running: dict[Any, float] = {}  # When the latest kernel of each stream ends.
        for call, kernel in launches:
            ended = {stream: end_us for stream, end_us in running.items() if end_us <= kernel.start_us}
            if ended:
                until_us = max(*ended.values(), previous_us)
                streams.block_host((previous_us - first_us) * 1e-6, (until_us - first_us) * 1e-6, ended)
            self._launch(streams, (kernel.start_us - first_us) * 1e-6, call, kernel, after_compute=False)
            running = {stream: end_us for stream, end_us in running.items() if stream not in ended}
            running[kernel.stream], previous_us = kernel.end_us, kernel.start_us

    def _launch(
        self, streams: _Streams, at_s: float, call: _HostEvent | None, kernel: _Kernel, after_compute: bool
    ) -> None:
        if kernel.transfer_arguments is None:
            streams.launch_compute(at_s, kernel.stream, (kernel.end_us - kernel.start_us) * 1e-6)
        else:
            annotation = _enclosing(self._annotations, call) if call else None
            transfer = self._transfer(kernel.transfer_arguments, annotation)
            streams.launch_transfer(at_s, kernel.stream, transfer, after_compute)

    def _transfer(self, arguments: Mapping[str, Any], annotation: _HostEvent | None) -> Transfer:
        """Return a kernel's transfer. An older trace describes it only in its launch's annotation."""
        annotated_name = annotation.name.removeprefix("nccl:") if annotation else ""
        written = str(arguments.get("Collective name") or annotated_name)
        letters = re.sub("[^a-z]", "", written.lower())
        name = next((known for known in _COLLECTIVES if letters.startswith(known.replace("-", ""))), None)
        count, value_bytes = _count_and_value_bytes(arguments, annotation)
        size_bytes, group = count * value_bytes, self._group(arguments)
        if len(set(re.findall("[0-9]+", str(arguments.get("In split size", ""))))) > 1:
            self._trace.unread["all-to-alls have uneven splits, and are run as even ones"] += 1
        peer = 0
        if name in ("send", "recv"):
            peer = arguments.get("Dst Rank" if name == "send" else "Src Rank", -1)
        has_size = (value_bytes or name == "barrier") and 0 <= size_bytes <= limits.MAX_SIZE_BYTES
        if name is not None and peer >= 0 and has_size:
            return Transfer(name, size_bytes, group, group[peer] if group else int(peer))
        if written:
            self._trace.unread[f"{written[:40]!a} kernels have no size or peer, and take no time"] += 1
        else:
            self._trace.unread["communication kernels have no label, and take no time"] += 1
        return Transfer("unknown", 0.0)

    def _group(self, arguments: Mapping[str, Any]) -> tuple[int, ...]:
        """Return a kernel's ranks. Prefer the job's table of groups, since a kernel truncates a long list."""
        if listed := self._groups.get(str(arguments.get("Process Group Name"))):
            return tuple(map(int, listed))
        size = int(arguments.get("Group size", 0))
        ranks = list(map(int, re.findall("[0-9]{1,9}", str(arguments.get("Process Group Ranks", "")))))
        if 1 < len(ranks) < size <= limits.MAX_NAMED_RANKS:
            stride = ranks[1] - ranks[0]
            return tuple(range(ranks[0], ranks[0] + size * stride, stride))
        if not ranks and size not in (0, self._trace.ranks):
            problem = "collectives of a smaller group do not name its ranks, and are run on all"
            self._trace.unread[problem] += 1
        return tuple(ranks)


def _start_and_end_us(event: Any) -> tuple[float, float]:
    start_us, duration_us = float(event["ts"]), float(event["dur"])
    if not isfinite(start_us + duration_us) or not 0 <= duration_us <= 1e6 * limits.MAX_START_S:
        raise InputError("an event's time is negative, or beyond any real one.")
    return start_us, start_us + duration_us


def _count_and_value_bytes(arguments: Mapping[str, Any], annotation: _HostEvent | None) -> tuple[float, int]:
    """Return how many values a transfer takes in, and the size of each. Either is 0 if it is not known."""
    shapes = (annotation.arguments if annotation else None) or {}
    if "In msg nelems" in arguments:
        count, data_type = float(arguments["In msg nelems"]), arguments.get("dtype")
    elif shapes.get("Input Dims") and shapes.get("Input type"):
        count, data_type = float(prod(map(int, shapes["Input Dims"][0]))), shapes["Input type"][0]
    else:
        return 0.0, 0
    sizes = (size for words, size in _TYPE_BYTES.items() if re.search(words, str(data_type).lower()))
    return count, next(sizes, 0)


def _enclosing(by_thread: Mapping[Any, list[_HostEvent]], call: _HostEvent) -> _HostEvent | None:
    """Return the event of the call's thread during which the call started, if there is one."""
    events = by_thread.get(call.thread, [])
    index = bisect_right(events, call.start_us, key=lambda event: event.start_us)
    return events[index - 1] if index and call.start_us <= events[index - 1].end_us else None
