"""Chakra execution traces: a header and then the nodes, as length-prefixed protobuf messages."""

import io
import re
from collections.abc import Hashable
from functools import cache
from typing import Any

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.formats.traces.recording import Node, OpenTrace, RankTrace, Transfer

# The fields of Chakra's et_def.proto that are used, each with its number and type.
_SCHEMA = {
    "Node": {
        "id": (1, "uint64"),
        "type": (3, "uint64"),
        "ctrl_deps": (4, "repeated uint64"),
        "data_deps": (5, "repeated uint64"),
        "duration_micros": (7, "uint64"),
        "inputs": (8, "Inputs"),
        "attr": (10, "repeated Attribute"),
    },
    "Inputs": {"values": (1, "bytes")},
    "Attribute": {
        "name": (1, "bytes"),
        "int32_val": (7, "int32"),
        "int64_val": (9, "int64"),
        "uint32_val": (11, "uint32"),
        "uint64_val": (13, "uint64"),
        "sint32_val": (15, "sint32"),
        "sint64_val": (17, "sint64"),
        "fixed32_val": (19, "fixed32"),
        "fixed64_val": (21, "fixed64"),
        "sfixed32_val": (23, "sfixed32"),
        "sfixed64_val": (25, "sfixed64"),
        "bool_val": (27, "bool"),
        "string_val": (29, "bytes"),
    },
}
_METADATA, _COMPUTE, _SEND, _RECEIVE, _COLLECTIVE = 1, 4, 5, 6, 7  # The types of node.
_COLLECTIVES = {
    0: "all-reduce",
    1: "reduce",
    2: "all-gather",
    3: "gather",
    4: "scatter",
    5: "broadcast",
    6: "all-to-all",
    7: "reduce-scatter",
    8: "reduce-scatter",
    9: "barrier",
}


def read_chakra(open_trace: OpenTrace) -> RankTrace:
    """Return one rank's trace. The format has no signature, so any other file is refused here."""
    from google.protobuf.message import DecodeError

    data = io.BytesIO(b"".join(open_trace(limits.MAX_CHAKRA_BYTES)))
    try:
        trace = _rank_trace(_node_messages(data))
    except InputError:
        raise
    except (DecodeError, KeyError, OverflowError, ValueError):
        raise InputError("this is neither a PyTorch profiler trace nor a whole Chakra trace.") from None
    if not trace.nodes:
        raise InputError("this is neither a PyTorch profiler trace nor a Chakra trace with a node.")
    return trace


@cache
def _node_class() -> Any:
    """Build the message class at run time, because generated code is tied to one release of protobuf."""
    from google.protobuf import message_factory
    from google.protobuf.descriptor_pb2 import FileDescriptorProto

    file = FileDescriptorProto(name="chakra.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            field = message.field.add(name=name, number=number)
            kind = declared.removeprefix("repeated ")
            field.label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])["Node"]


def _node_messages(data: io.BytesIO) -> list[Any]:
    from google.protobuf.proto import parse_length_prefixed

    header = parse_length_prefixed(_node_class(), data)
    if header is not None and header.HasField("type"):  # Only a node has a type.
        raise InputError(
            "this is Chakra's older format, with no header. Convert it with today's Chakra tools."
        )
    messages = []
    while (message := parse_length_prefixed(_node_class(), data)) is not None:
        messages.append(message)
        if len(messages) > limits.MAX_TASKS:
            raise InputError(
                f"the trace has more nodes than the limit of {limits.MAX_TASKS:,}. Record fewer steps."
            )
    return messages


def _attributes(message: Any) -> dict[str, Any]:
    """Return a node's attributes that are whole numbers, truth values or text. A zero may be left out."""
    return {
        attribute.name.decode(errors="replace"): next(
            (value for field, value in attribute.ListFields() if field.name != "name"), 0
        )
        for attribute in message.attr
    }


def _rank_trace(messages: list[Any]) -> RankTrace:
    trace = RankTrace(rank=None, events=len(messages))
    index_of = {message.id: index for index, message in enumerate(messages)}
    # A recorded trace's control dependencies only name each node's caller, so its data dependencies count.
    has_data_deps = any(message.data_deps for message in messages)
    groups, unlisted, stream_of = _process_groups(messages), set(), {}
    for index, message in enumerate(messages):
        ids = message.data_deps if has_data_deps else message.ctrl_deps
        after = tuple(index_of[node_id] for node_id in ids if node_id in index_of)
        if len(after) < len(ids):
            trace.unread["dependencies name no node"] += len(ids) - len(after)
        attributes = _attributes(message)
        time_s = min(message.duration_micros * 1e-6, limits.MAX_START_S)
        stream = attributes.get("stream", attributes.get("tid"))
        if not attributes.get("is_cpu_op", True) and stream is not None:
            stream_of[index] = stream
        if attributes.get("is_cpu_op") or message.type == _METADATA:
            trace.nodes.append(Node(after, host_s=time_s))
        elif message.type in (_SEND, _RECEIVE, _COLLECTIVE):
            name = attributes.get("pg_name")
            transfer = _transfer(message.type, attributes)._replace(
                group=groups.get(name, ()), recorded_s=time_s
            )
            trace.nodes.append(Node(after, transfer))
            if message.type == _COLLECTIVE and name not in groups:
                unlisted.add(name)
        else:
            trace.nodes.append(Node(after, kernels_s=time_s))
            if message.type != _COMPUTE:
                trace.unread["nodes are loads, stores or of no known type, and count as compute"] += 1
            elif not time_s and attributes.get("num_ops"):
                trace.unread["compute nodes have operations and no duration, and take no time"] += 1
    if stream_of:
        _queue_on_streams(trace.nodes, stream_of)
    if len(unlisted) > 1 or (groups and unlisted - {None}):
        problem = "process groups are named without their ranks, and each is taken to hold all"
        trace.unread[problem] = len(unlisted)
    return trace


def _process_groups(messages: list[Any]) -> dict[bytes | None, tuple[int, ...]]:
    """Return each group's ranks, which a metadata node lists as JSON. The whole job's list is empty."""
    groups: dict[bytes | None, tuple[int, ...]] = {}
    for message in (message for message in messages if message.type == _METADATA):
        for entry in re.findall(rb"\{[^{}]*\}", re.sub(rb'\\+"', b'"', message.inputs.values)):
            name, ranks = (
                re.search(rb'"pg_name": *"([^"]*)"', entry),
                re.search(rb'"ranks": *"?\[([0-9, ]*)\]', entry),
            )
            if name and ranks:
                groups[name[1]] = tuple(map(int, re.findall(rb"[0-9]{1,9}", ranks[1])))
    return groups


def _transfer(node_type: int, attributes: dict[str, Any]) -> Transfer:
    size_bytes = float(min(int(attributes.get("comm_size", 0)), limits.MAX_SIZE_BYTES))
    if size_bytes < 0:
        raise InputError("a node's comm_size is negative. Give each transfer its size in bytes.")
    if node_type == _COLLECTIVE:
        return Transfer(_COLLECTIVES[attributes.get("comm_type", 0)], size_bytes)
    name, peer_key = ("send", "comm_dst") if node_type == _SEND else ("recv", "comm_src")
    peer = int(attributes[peer_key]) if peer_key in attributes else None
    return Transfer(name, size_bytes, peer=peer, tag=int(attributes.get("comm_tag", 0)))


def _queue_on_streams(nodes: list[Node], stream_of: dict[int, Hashable]) -> None:
    """Make each kernel wait for the one before it on its stream, which a recorded trace leaves unsaid."""
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(nodes)))
    graph.add_edges_from((before, index) for index, node in enumerate(nodes) for before in node.after)
    if not nx.is_directed_acyclic_graph(graph):
        raise InputError("the trace's nodes wait for one another in a circle.")
    last_on: dict[Hashable, int] = {}
    for index in nx.lexicographical_topological_sort(graph):
        if (stream := stream_of.get(index)) is None:
            continue
        if stream in last_on:
            nodes[index] = nodes[index]._replace(after=(*nodes[index].after, last_on[stream]))
        last_on[stream] = index
