"""PyTorch profiler (Kineto) traces: which kernels ran, and what each waited for."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from math import inf, isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.formats.traces.kineto_transfers import TransferReader
from rackfabric.formats.traces.recording import NoTraceError, OpenTrace, RankTrace
from rackfabric.formats.traces.streams import Streams

if TYPE_CHECKING:
    from rackfabric.formats.traces.kineto_json import ProfilerEvent

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_HOST_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_USED_CALL = re.compile("launch|memcpy|memset|waitevent|synchronize", re.I)
_NCCL_KERNEL = re.compile(r"^(void )?(\w+::)*([nr]ccl|msccl)", re.I)
_CUSTOM_COMMUNICATION = re.compile("cross_device|all_?reduce|all_?to_?all|nvshmem|deep_ep", re.I)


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
    from msgspec import DecodeError, ValidationError

    from rackfabric.formats.traces.kineto_json import ProfilerJson

    try:
        document, trace = ProfilerJson(blocks()), RankTrace(rank=None)
        events = _ProfilerEvents(trace, document.events())
        job = document.job
        if not events.has_kernels:
            kind = InputError if job else NoTraceError
            raise kind("the trace has no GPU kernel. Record it with ProfilerActivity.CUDA.")
        trace.rank = None if job.get("rank") is None else int(job["rank"])
        trace.ranks = int(job.get("world_size", 0))
        trace.device = document.device[:80]
        events.add_nodes(TransferReader(trace, job.get("pg_config") or ()))
    except InputError:
        raise
    except (DecodeError, RecursionError, UnicodeDecodeError) as error:
        if not isinstance(error, ValidationError):
            raise InputError("this is not whole and valid JSON. Was the trace cut short?") from None
        raise _not_from_the_profiler() from None
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError):
        raise _not_from_the_profiler() from None
    return trace


def _not_from_the_profiler() -> InputError:
    return InputError(
        "an event lacks a field, or has one of the wrong kind. Is it from the PyTorch profiler?"
    )


@lru_cache(maxsize=2**16)
def _kind_of(category: str, name: str) -> str:
    """Return an event's kind, or "" if a replay does not use it. Names repeat, hence the cache."""
    if (category := category.lower()) in _GPU_CATEGORIES:
        if _NCCL_KERNEL.match(name):
            return "nccl"
        return "custom" if _CUSTOM_COMMUNICATION.search(name) else "kernel"
    if category in _HOST_CATEGORIES and _USED_CALL.search(name):
        return "call"
    if category != "gpu_user_annotation" and name.startswith(("nccl:", "c10d::")):
        return "annotation" if name.startswith("nccl:") else "operator"
    if category == "user_annotation" and name.startswith("ProfilerStep#"):
        return "step"
    return "description" if name == "record_param_comms" else ""


class _ProfilerEvents:
    """The events that a replay needs: the GPU's kernels, the host's calls and their annotations."""

    def __init__(self, trace: RankTrace, events: Iterable["ProfilerEvent"]) -> None:
        self._trace = trace
        self._kernels: list[_Kernel] = []
        self._calls: list[_HostEvent] = []
        # By thread: those named "nccl:...", those named "c10d::...", and PyTorch's descriptions of transfers.
        self._annotations: dict[Any, list[_HostEvent]] = defaultdict(list)
        self._operators: dict[Any, list[_HostEvent]] = defaultdict(list)
        self._descriptions: dict[Any, list[_HostEvent]] = defaultdict(list)
        for event in events:
            # "X" is an event with a start and a duration.
            if event.ph == "X" and (kind := _kind_of(str(event.cat), str(event.name))):
                self._keep(event, kind)
        by_thread = (*self._annotations.values(), *self._operators.values(), *self._descriptions.values())
        for kept in (*by_thread, self._calls):
            kept.sort(key=lambda event: event.start_us)
        self._kernels.sort(key=lambda kernel: kernel.start_us)
        self.has_kernels = bool(self._kernels)
        self._last_transfer_us: dict[Any, float] = {}  # When each thread last launched a transfer.

    def _keep(self, event: "ProfilerEvent", kind: str) -> None:
        if kind == "step":
            self._trace.steps += 1
            return
        arguments, thread, name = event.arguments(), event.tid, str(event.name)
        if kind in ("kernel", "nccl", "custom"):
            is_transfer = kind == "nccl" or "Collective name" in arguments
            if kind == "custom" and not is_transfer:
                self._trace.unread["kernels seem to communicate without NCCL, and count as compute"] += 1
            kernel = _Kernel(
                *_start_and_end_us(event),
                stream=arguments.get("stream", thread),
                correlation=arguments.get("correlation"),
                transfer_arguments=arguments if is_transfer else None,
                blocks_host="DtoH" in name and "Pinned" not in name,  # A copy to pageable memory.
            )
            self._kernels.append(kernel)
        elif kind == "call":
            self._calls.append(
                _HostEvent(*_start_and_end_us(event), thread, name, arguments.get("correlation"))
            )
        else:
            kept = {
                "annotation": self._annotations,
                "operator": self._operators,
                "description": self._descriptions,
            }
            kept[kind][thread].append(_HostEvent(*_start_and_end_us(event), thread, name, None, arguments))
        self._trace.events += 1
        if self._trace.events > limits.MAX_TRACE_EVENTS:
            raise InputError(
                f"the trace has over {limits.MAX_TRACE_EVENTS:,} kernels and launches. Record fewer steps."
            )

    def add_nodes(self, reader: TransferReader) -> None:
        """Add the nodes to the trace, with the dependencies between them."""
        kernels, trace, self._reader = self._kernels, self._trace, reader
        trace.measured_s = (max(kernel.end_us for kernel in kernels) - kernels[0].start_us) * 1e-6
        call_of = {call.correlation: call for call in self._calls if call.correlation is not None}
        launches = [(call_of.get(kernel.correlation), kernel) for kernel in kernels]
        compute_us = dict.fromkeys((kernel.stream for kernel in kernels), 0.0)
        for kernel in kernels:
            if kernel.transfer_arguments is None:
                compute_us[kernel.stream] += kernel.end_us - kernel.start_us
        trace.start_s = kernels[0].start_us * 1e-6
        streams = Streams(max(compute_us, key=compute_us.__getitem__), kernels[0].start_us)
        shows_waits = any(call.waits_for_event for call in self._calls) or len(compute_us) == 1
        if shows_waits and any(call for call, _ in launches):
            self._order_by_host_calls(streams, launches)
        else:
            trace.notes.append(
                "The trace lacks the host's calls, so the kernels' times tell what waits for what."
            )
            self._order_by_kernel_times(streams, launches)
        trace.nodes = streams.nodes()

    def _order_by_host_calls(self, streams: Streams, launches: list[_Launch]) -> None:
        """Follow the host's launches and waits. Kernels that were launched before the trace come first."""
        threads = {call.thread for call, _ in launches if call}
        first_us = min(call.start_us for call, _ in launches if call)
        last_us = min(first_us, launches[0][1].start_us)
        actions: list[tuple[float, _HostEvent | None, _Kernel | None]] = []
        for call, launched in launches:
            last_us = call.start_us if call else last_us
            actions.append((last_us, call, launched))
        for call in self._calls:
            if call.thread in threads and call.start_us > first_us and self._is_wait(call):
                actions.append((call.start_us, call, None))
        for at_us, call, kernel in sorted(actions, key=lambda action: action[0]):
            if kernel:
                self._launch(streams, at_us, call, kernel)
            if call and kernel is None and call.waits_for_event:
                streams.wait_for_event()
            elif call and (kernel is None or kernel.blocks_host):
                awaited = streams.all() if "device" in call.name.lower() else [streams.current]
                streams.block_host(at_us, call.end_us, awaited)

    def _is_wait(self, call: _HostEvent) -> bool:
        """A wait inside a collective's own call only orders that collective, so it does not count."""
        if "synchronize" in call.name.lower():
            return True
        return call.waits_for_event and not (
            _enclosing(self._operators, call) or _enclosing(self._annotations, call)
        )

    def _order_by_kernel_times(self, streams: Streams, launches: list[_Launch]) -> None:
        """Assume that each kernel waits for all that ended before it started, plus the recorded gap."""
        previous_us = launches[0][1].start_us
        running: dict[Any, float] = {}  # When the latest kernel of each stream ends.
        for call, kernel in launches:
            ended = {stream: end_us for stream, end_us in running.items() if end_us <= kernel.start_us}
            if ended:
                streams.block_host(previous_us, max(*ended.values(), previous_us), ended)
            self._launch(streams, kernel.start_us, call, kernel)
            running = {stream: end_us for stream, end_us in running.items() if stream not in ended}
            running[kernel.stream], previous_us = kernel.end_us, kernel.start_us

    def _launch(self, streams: Streams, at_us: float, call: _HostEvent | None, kernel: _Kernel) -> None:
        if kernel.transfer_arguments is None:
            streams.launch(at_us, kernel.stream, kernel.start_us, kernel.end_us, ())
            return
        annotation = _enclosing(self._annotations, call) if call else None
        transfers = self._reader.transfers(
            kernel.transfer_arguments,
            annotation.name.removeprefix("nccl:") if annotation else "",
            (annotation.arguments if annotation else None) or {},
            self._described_before(call) if call else [],
            (kernel.end_us - kernel.start_us) * 1e-6,
        )
        streams.launch(at_us, kernel.stream, kernel.start_us, kernel.end_us, transfers)
        if self._trace.lead_s is None and self._reader.joins_all_ranks(transfers[0]):
            self._trace.lead_s = kernel.end_us * 1e-6 - self._trace.start_s

    def _described_before(self, call: _HostEvent) -> list[Mapping[str, Any]]:
        """Return the transfers that a thread has described since it launched its last one."""
        events, since_us = self._descriptions[call.thread], self._last_transfer_us.get(call.thread, -inf)
        self._last_transfer_us[call.thread] = call.start_us
        first, last = (
            bisect_right(events, at, key=lambda event: event.start_us) for at in (since_us, call.start_us)
        )
        return [event.arguments or {} for event in events[first:last]]


def _start_and_end_us(event: "ProfilerEvent") -> tuple[float, float]:
    start_us, duration_us = float(event.ts), float(event.dur)
    if not isfinite(start_us + duration_us) or not 0 <= duration_us <= 1e6 * limits.MAX_START_S:
        raise InputError("an event's time is negative, or beyond any real one.")
    return start_us, start_us + duration_us


def _enclosing(by_thread: Mapping[Any, list[_HostEvent]], call: _HostEvent) -> _HostEvent | None:
    """Return the event of the call's thread during which the call started, if there is one."""
    events = by_thread.get(call.thread, [])
    index = bisect_right(events, call.start_us, key=lambda event: event.start_us)
    return events[index - 1] if index and call.start_us <= events[index - 1].end_us else None
