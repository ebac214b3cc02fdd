"""Networks with dimensions, such as a torus, as a graph in which every node forwards."""

from collections.abc import Sequence
from math import prod

import numpy as np

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.formats.fabrics.astra import Dimension
from rackfabric.topology.imported import ImportedGraph
from rackfabric.topology.settings import ScaleUp


def torus(up: ScaleUp) -> ImportedGraph:
    if not up.shape or up.link_rate is None:
        raise InputError("a torus needs scale_up.shape, such as [4, 4, 4], and scale_up.link_rate.")
    return grid(
        [Dimension("ring" if up.wrap else "line", size, up.link_rate, up.latency) for size in up.shape]
    )


def grid(dimensions: Sequence[Dimension]) -> ImportedGraph:
    """Return the graph, with GPUs numbered along the first dimension fastest."""
    gpus = prod(dimension.size for dimension in dimensions)
    nodes = gpus + sum(gpus // own.size for own in dimensions if own.shape == "switch")
    meshed = sum(gpus * own.size for own in dimensions if own.shape == "fullyconnected")
    if not 1 < gpus <= nodes <= limits.MAX_IMPORTED_NODES or meshed > limits.MAX_SITE_CABLES:
        raise InputError(
            f"a network with dimensions takes 2 to {limits.MAX_IMPORTED_NODES:,} GPUs and switches, "
            "and at most "
            f"{limits.MAX_SITE_CABLES:,} links. Change its sizes."
        )
    names, links, stride = [f"gpu{number}" for number in range(gpus)], [], 1
    for number, (shape, size, rate, latency_s) in enumerate(dimensions):
        rows = np.arange(gpus).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)
        if shape == "switch":
            ends = rows, np.broadcast_to(len(names) + np.arange(len(rows))[:, None], rows.shape)
            names += [f"switch{number}-{row}" for row in range(len(rows))]
        elif shape == "fullyconnected":
            first, second = np.triu_indices(size, 1)
            ends = rows[:, first], rows[:, second]
        else:  # Two GPUs have one link, even as a ring.
            ends = (
                (rows, np.roll(rows, -1, axis=1))
                if shape == "ring" and size > 2
                else (rows[:, :-1], rows[:, 1:])
            )
        for source, target in (ends, ends[::-1]):
            links.append(np.broadcast_arrays(source.ravel(), target.ravel(), rate, latency_s))
        stride *= size
    source, target, rates, latencies_s = map(np.concatenate, zip(*links, strict=True))
    return ImportedGraph(tuple(names), gpus, source, target, rates, latencies_s)
