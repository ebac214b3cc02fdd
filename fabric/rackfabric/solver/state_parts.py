"""What the states of the two compiled loops have in common: their types, and the arrays about the flows."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from rackfabric.base.arrays import Floats, Ints

Records = NDArray[Any]
# Unsigned, so that numba leaves out its test for a negative index.
Indices = NDArray[np.uint32]
unsigned = cast(Callable[[Any], int], np.uint32)
signed = cast(Callable[[Any], int], np.int64)


def record(floats: str, integers: str, integer: str = "u4") -> np.dtype[Any]:
    fields = [(name, "f8") for name in floats.split()] + [(name, integer) for name in integers.split()]
    return np.dtype((np.record, np.dtype(fields, align=True)))


def flow_fields(usage: csc_array, size: Floats, start: Floats, group: Ints) -> dict[str, Any]:
    """Return the fields that both states have, as they are before any flow starts."""
    links, flows = usage.shape
    return {
        "column": usage.indptr.astype(np.uint32),
        "link": usage.indices.astype(np.uint32),
        "share": np.require(usage.data, np.float64, ["C", "W"]),
        "start": np.array(start, np.float64),
        "by_start": np.argsort(start, kind="stable").astype(np.uint32),
        "group": group.astype(np.uint32),
        "unfinished": np.bincount(group).astype(np.int64),
        "remaining": np.array(size, np.float64),
        "finish": np.full(flows, np.inf),
        "owner": np.full(flows, links, np.uint32),
        "place": np.zeros(flows, np.uint32),
    }
