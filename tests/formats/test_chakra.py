"""Chakra traces, written byte by byte from protobuf's wire format."""

import pytest

from rackfabric.base.errors import InputError
from rackfabric.formats.traces import read_recording
from rackfabric.formats.traces.recording import Node, Transfer

HEADER = b"\x0a\x050.0.4"
# Node 1 computes (type 4) for 100 us, and has a name, which is not read.
COMPUTE = b"\x08\x01\x12\x02\xff\xfe\x18\x04\x38\x64"
# An attribute's value in each of protobuf's kinds of whole number.
THOUSAND = {
    "int64": b"\x48\xe8\x07",
    "uint64": b"\x68\xe8\x07",
    "sint64": b"\x88\x01\xd0\x0f",
    "fixed32": b"\x9d\x01\xe8\x03\x00\x00",
}


def with_length(data):
    return bytes([len(data)]) + data


def all_reduce(size, after=b"\x28\x01"):
    """Node 2 is a collective (type 7) that follows node 1."""
    return b"\x08\x02\x18\x07" + after + b"\x52" + with_length(b"\x0a\x09comm_size" + size)


def trace(*messages):
    return b"".join(map(with_length, messages))


@pytest.mark.parametrize("size", THOUSAND.values(), ids=THOUSAND)
@pytest.mark.parametrize(
    "after", [b"\x28\x01", b"\x2a\x01\x01", b"\x20\x01"], ids=["data", "packed", "control"]
)
def test_nodes_have_their_times_sizes_and_dependencies(saved, size, after):
    [nodes] = (
        rank.nodes
        for rank in read_recording(saved(trace(HEADER, COMPUTE, all_reduce(size, after)))).traces.values()
    )
    assert nodes == [Node((), kernels_s=pytest.approx(100e-6)), Node((0,), Transfer("all-reduce", 1000))]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (trace(COMPUTE), "older format"),
        (trace(HEADER), "with a node"),
        (b"", "with a node"),
        (trace(HEADER, COMPUTE)[:-2], "whole Chakra trace"),
        (trace(HEADER) + b"\xff" * 9 + b"\x01", "whole Chakra trace"),
        (trace(HEADER, all_reduce(b"\x48" + b"\xff" * 9 + b"\x01")), "comm_size is negative"),
    ],
)
def test_a_bad_trace_is_refused(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        read_recording(saved(content))
