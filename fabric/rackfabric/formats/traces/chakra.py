"""Chakra execution traces: protobuf messages, each after its length. Only a few plain fields are needed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.formats.traces.recording import Node, RankTrace, Transfer

_ID, _NAME, _TYPE, _CONTROL, _DATA, _MICROSECONDS, _ATTRIBUTE = 1, 2, 3, 4, 5, 7, 10
_METADATA, _COMPUTE, _SEND, _RECEIVE, _COLLECTIVE = 1, 4, 5, 6, 7
_COLLECTIVES = (
    *("all-reduce", "reduce", "all-gather", "gather", "scatter", "broadcast", "all-to-all"),
    *("reduce-scatter", "reduce-scatter", "barrier"),
)
_WHOLE_NUMBERS, _ZIGZAG, _FIXED, _TEXT = (7, 9, 11, 13, 27), (15, 17), (19, 21, 23, 25), 29
_Fields = dict[int, list[Any]]


def read_chakra(data: bytes, rank: int | None) -> RankTrace:
    try:
        messages = list(map(_fields, _records(data)))
        # A header's field 1 is text, and its field 2 holds attributes. A node has a type.
        if messages and _TYPE in messages[0] and not isinstance(messages[0][_TYPE][0], bytes):
            raise InputError(
                "this is Chakra's older layout, with no header. Convert it with today's Chakra tools."
            )
        trace = _trace(messages[1:], rank)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError("this is neither a PyTorch profiler trace nor a whole Chakra trace.") from None
    if not trace.nodes:
        raise InputError("this is neither a PyTorch profiler trace nor a Chakra trace with a node.")
    return trace


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError


def _sized(data: bytes, at: int, size: int) -> tuple[bytes, int]:
    if at + size > len(data):
        raise ValueError
    return data[at : at + size], at + size


def _records(data: bytes) -> Iterator[bytes]:
    at = count = 0
    while at < len(data):
        size, at = _varint(data, at)
        record, at = _sized(data, at, size)
        if (count := count + 1) > limits.MAX_TASKS:
            raise InputError(
                f"the trace has more nodes than the limit of {limits.MAX_TASKS:,}. Record fewer steps."
            )
        yield record


def _fields(data: bytes) -> _Fields:
    fields: _Fields = defaultdict(list)
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        value: int | bytes
        if key & 7 == 0:
            value, at = _varint(data, at)
        elif key & 7 == 2:
            size, at = _varint(data, at)
            value, at = _sized(data, at, size)
        elif key & 7 in (1, 5):
            value, at = _sized(data, at, 8 if key & 7 == 1 else 4)
        else:
            raise ValueError
        fields[key >> 3].append(value)
    return dict(fields)


def _numbers(values: list[Any]) -> Iterator[int]:
    """Yield a repeated field's numbers, whether or not they are packed."""
    for value in values:
        at = 0
        while isinstance(value, bytes) and at < len(value):
            number, at = _varint(value, at)
            yield number
        if isinstance(value, int):
            yield value


def _attributes(message: _Fields) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for fields in map(_fields, message.get(_ATTRIBUTE, ())):
        name = fields.get(1, [b""])[0].decode(errors="replace")
        for number, (value, *_) in fields.items():
            if number in _WHOLE_NUMBERS or number in _ZIGZAG:
                found[name] = int(value) >> (number in _ZIGZAG)
            elif number in _FIXED or number == _TEXT:
                found[name] = (
                    value.decode(errors="replace") if number == _TEXT else int.from_bytes(value, "little")
                )
    return found


def _trace(messages: list[_Fields], rank: int | None) -> RankTrace:
    trace = RankTrace(rank, events=len(messages))
    place = {int(message.get(_ID, [0])[0]): number for number, message in enumerate(messages)}
    # In a recorded trace the control dependencies are only the callers, so they count only if there are no
    # others.
    waits = _DATA if any(_DATA in message for message in messages) else _CONTROL
    groups, stream_of = set(), {}
    for message in messages:
        kind, own = int(message.get(_TYPE, [0])[0]), _attributes(message)
        time_s = min(int(message.get(_MICROSECONDS, [0])[0]) * 1e-6, limits.MAX_START_S)
        named = list(_numbers(message.get(waits, [])))
        after = tuple(place[number] for number in named if number in place)
        if len(after) < len(named):
            trace.unread["dependencies name no node"] += len(named) - len(after)
        size_bytes = float(min(int(own.get("comm_size", 0)), limits.MAX_SIZE_BYTES))
        if not own.get("is_cpu_op", True) and (stream := own.get("stream", own.get("tid"))) is not None:
            stream_of[len(trace.nodes)] = stream
        if own.get("is_cpu_op") or kind == _METADATA:
            trace.nodes.append(Node(after, host_s=time_s))
        elif kind in (_SEND, _RECEIVE):
            name, peer = (
                ("send", own.get("comm_dst", 0)) if kind == _SEND else ("recv", own.get("comm_src", 0))
            )
            trace.nodes.append(
                Node(after, Transfer(name, size_bytes, peer=int(peer), tag=int(own.get("comm_tag", 0))))
            )
        elif kind == _COLLECTIVE:
            groups.add(own.get("pg_name"))
            trace.nodes.append(Node(after, Transfer(_COLLECTIVES[own.get("comm_type", 0)], size_bytes)))
        else:
            trace.nodes.append(Node(after, kernels_s=time_s))
            if kind != _COMPUTE:
                trace.unread["nodes are loads, stores or of no known type, and count as compute"] += 1
            elif not time_s and own.get("num_ops"):
                trace.unread["compute nodes have operations and no duration, and take no time"] += 1
    if stream_of:
        _queue_on_streams(trace.nodes, stream_of)
    if len(groups) > 1:
        trace.unread["process groups are named without their ranks, and each is taken to hold all"] = len(
            groups
        )
    return trace


def _queue_on_streams(nodes: list[Node], stream_of: dict[int, Any]) -> None:
    """A stream runs one kernel at a time, which a recorded trace's dependencies do not say."""
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(nodes)))
    graph.add_edges_from((before, number) for number, node in enumerate(nodes) for before in node.after)
    if not nx.is_directed_acyclic_graph(graph):
        raise InputError("the trace's nodes wait for one another in a circle.")
    last: dict[Any, int] = {}
    for number in filter(stream_of.__contains__, nx.lexicographical_topological_sort(graph)):
        if (before := last.get(stream_of[number])) is not None:
            nodes[number] = nodes[number]._replace(after=(*nodes[number].after, before))
        last[stream_of[number]] = number
