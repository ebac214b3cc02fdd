"""PyTorch profiler traces, read as a stream. A communication kernel's recorded times are never used."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from math import isfinite, prod
from typing import IO, Any, NamedTuple

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.formats.traces.recording import RankTrace, Transfer
from rackfabric.formats.traces.streams import Launch, Streams

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_ON_HOST = ("cuda_runtime", "cuda_driver", "runtime")
_CALLS = re.compile("launch|memcpy|memset|waitevent|synchronize", re.I)
_COMMUNICATES = re.compile(r"^(void )?(\w+::)*([nr]ccl|msccl)", re.I)
_OWN_TRANSFER = re.compile("cross_device|all_?reduce|all_?to_?all|nvshmem|deep_ep", re.I)
_COLLECTIVES = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send",
    "recv": "recv",
}
# The first word that a type's name holds gives its bytes.
_TYPE_BYTES = {
    "float8": 1,
    "half": 2,
    "16": 2,
    "short": 2,
    "double": 8,
    "long": 8,
    "64": 8,
    "char": 1,
    "byte": 1,
}
_TYPE_BYTES |= {"bool": 1, "int8": 1, "float": 4, "int": 4}


class _Span(NamedTuple):
    start_us: float
    end_us: float
    thread: Any
    name: str
    about: Any = None


def read_kineto(opened: Callable[[], IO[bytes]]) -> RankTrace:
    import ijson

    def items(prefix: str) -> Iterable[Any]:
        with opened() as file:
            yield from ijson.items(file, prefix, use_float=True, buf_size=1 << 20)

    def first(prefix: str) -> Any:
        """Looking for a key that is absent would parse the whole trace, so its bytes are searched first."""
        key, tail = f'"{prefix.partition(".")[0]}"'.encode(), b""
        with opened() as file:
            while block := file.read(1 << 20):
                if key in tail + block:
                    return next(iter(items(prefix)), None)
                tail = block[-len(key) :]
        return None

    try:
        job = first("distributedInfo") or {}
        trace = RankTrace(job.get("rank") and int(job["rank"]), int(job.get("world_size", 0)))
        trace.device = str(first("deviceProperties.item.name") or "")[:80]
        groups = {
            str(own["pg_name"]): own.get("ranks", [])
            for own in job.get("pg_config") or ()
            if isinstance(own, dict)
        }
        _Events(trace, groups, items("traceEvents.item")).add_nodes()
    except (ijson.JSONError, UnicodeDecodeError):
        raise InputError("this is not whole and valid JSON. Was the trace cut short?") from None
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            "an event lacks a field, or has one of the wrong kind. Is it from the PyTorch profiler?"
        ) from None
    return trace


class _Events:
    """The few events that matter: the GPU's work, the host's calls for it, and what encloses those."""

    def __init__(self, trace: RankTrace, groups: Mapping[str, Any], events: Iterable[Any]) -> None:
        self._trace, self._groups = trace, groups
        self._work: list[_Span] = []
        self._calls: list[_Span] = []
        self._labels: dict[Any, list[_Span]] = defaultdict(list)  # by thread: "nccl:" annotations
        self._operators: dict[Any, list[_Span]] = defaultdict(list)  # by thread: "c10d::" operators
        for event in events:
            if event.get("ph") == "X":
                self._keep(event, str(event.get("cat")).lower(), str(event.get("name")))
        for spans in (*self._labels.values(), *self._operators.values(), self._work, self._calls):
            spans.sort(key=lambda span: span.start_us)
        if not self._work:
            raise InputError("the trace has no GPU kernel. Record it with ProfilerActivity.CUDA.")

    def _keep(self, event: Any, category: str, name: str) -> None:
        arguments, thread = event.get("args") or {}, event.get("tid")
        about: Any
        if category in _ON_GPU:
            spans, thread = self._work, arguments.get("stream", thread)
            is_transfer = "Collective name" in arguments or _COMMUNICATES.match(name)
            if not is_transfer and _OWN_TRANSFER.search(name):
                self._trace.unread["kernels seem to communicate without NCCL, and count as compute"] += 1
            about, name = (
                (arguments.get("correlation"), arguments if is_transfer else None),
                "DtoH" * ("DtoH" in name and "Pinned" not in name),
            )
        elif category in _ON_HOST and _CALLS.search(name):
            spans, about = self._calls, arguments.get("correlation")
        elif category == "gpu_user_annotation" or not name.startswith(("nccl:", "c10d::", "ProfilerStep#")):
            return
        elif name.startswith("ProfilerStep#"):
            self._trace.steps += category == "user_annotation"
            return
        else:
            spans, about = (self._labels if name.startswith("nccl:") else self._operators)[thread], arguments
        start_us, lasts_us = float(event["ts"]), float(event["dur"])
        if not isfinite(start_us + lasts_us) or not 0 <= lasts_us <= 1e6 * limits.MAX_START_S:
            raise InputError("an event's time is negative, or beyond any real one.")
        spans.append(_Span(start_us, start_us + lasts_us, thread, name, about))
        self._trace.events += 1
        if self._trace.events > limits.MAX_TRACE_EVENTS:
            raise InputError(
                f"the trace has over {limits.MAX_TRACE_EVENTS:,} kernels and launches. Record fewer steps."
            )

    def add_nodes(self) -> None:
        work, trace = self._work, self._trace
        trace.measured_s = (max(span.end_us for span in work) - work[0].start_us) * 1e-6
        call_of = {call.about: call for call in self._calls if call.about is not None}
        launches = [(call_of.get(span.about[0]), span) for span in work]
        busy_us: dict[Any, float] = defaultdict(float)
        for span in work:
            busy_us[span.thread] += (span.end_us - span.start_us) * (span.about[1] is None)
        streams = Streams(trace.nodes, max(busy_us, key=busy_us.__getitem__))
        has_waits = any("waitevent" in call.name.lower() for call in self._calls) or len(busy_us) == 1
        if has_waits and any(call for call, _ in launches):
            self._follow_the_host(streams, launches)
            return
        trace.notes.append(
            "The trace lacks the host's calls, so the kernels' times tell what waits for what."
        )
        self._follow_the_clock(streams, launches)

    def _follow_the_host(self, streams: Streams, launches: list[tuple[_Span | None, _Span]]) -> None:
        """Go through the host's launches and waits in order. Work from before the trace comes first."""
        threads = {call.thread for call, _ in launches if call}
        last_us = first_us = min(call.start_us for call, _ in launches if call)
        actions: list[tuple[float, _Span | None, _Span | None]] = []
        for call, span in launches:
            last_us = call.start_us if call else last_us
            actions.append((last_us, call, span))
        for call in self._calls:
            waits = "waitevent" in call.name.lower() and not (
                _around(self._operators, call) or _around(self._labels, call)
            )
            if (
                call.thread in threads
                and call.start_us > first_us
                and (waits or "synchronize" in call.name.lower())
            ):
                actions.append((call.start_us, call, None))
        for at_us, call, work in sorted(actions, key=lambda action: action[0]):
            at_s, until_s = (at_us - first_us) * 1e-6, ((call.end_us if call else at_us) - first_us) * 1e-6
            if work:
                streams.launch(self._launch(at_s, call, work))
            if call and work is None and "waitevent" in call.name.lower():
                streams.wait_for_a_transfer()
            elif call and (work is None or work.name):  # A copy to pageable memory blocks too.
                streams.block(at_s, until_s, on_all="device" in call.name.lower())
        streams.finish()

    def _follow_the_clock(self, streams: Streams, launches: list[tuple[_Span | None, _Span]]) -> None:
        """Take each kernel to wait for all that had ended before it started, and then for the gap."""
        first_us = before_us = launches[0][1].start_us
        running: dict[Any, float] = {}
        for call, span in launches:
            ended = {stream: end_us for stream, end_us in running.items() if end_us <= span.start_us}
            if ended:
                streams.block(
                    (before_us - first_us) * 1e-6,
                    (max(*ended.values(), before_us) - first_us) * 1e-6,
                    on=list(ended),
                )
            streams.launch(self._launch((span.start_us - first_us) * 1e-6, call, span), follows_compute=False)
            running = {stream: end_us for stream, end_us in running.items() if stream not in ended}
            running[span.thread], before_us = span.end_us, span.start_us
        streams.finish()

    def _launch(self, at_s: float, call: _Span | None, span: _Span) -> Launch:
        if (arguments := span.about[1]) is None:
            return Launch(at_s, span.thread, (span.end_us - span.start_us) * 1e-6)
        return Launch(at_s, span.thread, 0.0, self._transfer(arguments, call and _around(self._labels, call)))

    def _transfer(self, kernel: Mapping[str, Any], label: _Span | None) -> Transfer:
        shapes = label.about if label else {}
        written = str(kernel.get("Collective name") or (label.name[5:] if label else ""))
        letters = re.sub("[^a-z]", "", written.lower())
        name = next((known for start, known in _COLLECTIVES.items() if letters.startswith(start)), None)
        if "In msg nelems" in kernel:
            count, kind = float(kernel["In msg nelems"]), kernel.get("dtype")
        elif shapes.get("Input Dims") and shapes.get("Input type"):
            count, kind = float(prod(map(int, shapes["Input Dims"][0]))), shapes["Input type"][0]
        else:
            count, kind = 0.0, None
        each_bytes = next((size for word, size in _TYPE_BYTES.items() if word in str(kind).lower()), 0)
        group = self._group(kernel)
        if len(set(re.findall("[0-9]+", str(kernel.get("In split size", ""))))) > 1:
            self._trace.unread["all-to-alls have uneven splits, and are run as even ones"] += 1
        peer = kernel.get("Dst Rank" if name == "send" else "Src Rank", -1) if name in ("send", "recv") else 0
        if (
            name is None
            or peer < 0
            or not (each_bytes or name == "barrier")
            or not 0 <= count * each_bytes <= limits.MAX_SIZE_BYTES
        ):
            what = (
                f"{written[:40]!a} kernels have no size or peer"
                if written
                else "communication kernels have no label"
            )
            self._trace.unread[f"{what}, and take no time"] += 1
            return Transfer("unknown", 0.0)
        return Transfer(name, count * each_bytes, group, group[peer] if group else int(peer))

    def _group(self, kernel: Mapping[str, Any]) -> tuple[int, ...]:
        """Kernels cut a long list of ranks short, with dots. The job's own table of groups does not."""
        listed = self._groups.get(str(kernel.get("Process Group Name")))
        if listed:
            return tuple(map(int, listed))
        text, size = str(kernel.get("Process Group Ranks", "")), int(kernel.get("Group size", 0))
        ranks = [int(rank) for rank in re.findall("[0-9]{1,9}", text)]
        if 1 < len(ranks) < size <= limits.MAX_NAMED_RANKS:
            return tuple(range(ranks[0], ranks[0] + size * (ranks[1] - ranks[0]), ranks[1] - ranks[0]))
        if not ranks and size not in (0, self._trace.ranks):
            self._trace.unread[
                "collectives of a smaller group do not name its ranks, and are run on all"
            ] += 1
        return tuple(ranks)


def _around(spans_by_thread: Mapping[Any, list[_Span]], call: _Span) -> _Span | None:
    spans = spans_by_thread.get(call.thread, [])
    place = bisect_right(spans, call.start_us, key=lambda span: span.start_us)
    return spans[place - 1] if place and call.start_us <= spans[place - 1].end_us else None
