"""The flows that the solver is measured on. All are all-to-all exchanges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

LINK_BYTES_PER_S = 100e9
RANKS_PER_LEAF = 72
SPINES = 36


class Workload(NamedTuple):
    usage: csc_array
    capacity: np.ndarray
    size: np.ndarray


def _pairs(ranks: int) -> tuple[np.ndarray, np.ndarray]:
    source, target = np.nonzero(~np.eye(ranks, dtype=bool))
    return source, target


def _sizes(rng: np.random.Generator, flows: int, lognormal: bool) -> np.ndarray:
    # Whole bytes, which is what SimGrid takes.
    return np.ceil(2**20 * (rng.lognormal(0, 1, flows) if lognormal else np.ones(flows)))


def pinned(ranks: int, *, lognormal: bool, seed: int = 0) -> Workload:
    """Each rank has one link up and one down, and a flow between leaves is hashed to one spine."""
    rng = np.random.default_rng(seed)
    source, target = _pairs(ranks)
    flow = np.arange(len(source))
    leaves = -(-ranks // RANKS_PER_LEAF)
    far = flow[source // RANKS_PER_LEAF != target // RANKS_PER_LEAF]
    spine = rng.integers(SPINES, size=len(far))
    up = 2 * ranks + source[far] // RANKS_PER_LEAF * SPINES + spine
    down = 2 * ranks + (leaves + target[far] // RANKS_PER_LEAF) * SPINES + spine
    link = np.concatenate((source, ranks + target, up, down))
    usage = csc_array((np.ones(len(link)), (link, np.concatenate((flow, flow, far, far)))))
    return Workload(usage, np.full(usage.shape[0], LINK_BYTES_PER_S), _sizes(rng, len(flow), lognormal))


def striped(racks: int, *, lognormal: bool, seed: int = 0) -> Workload:
    """Racks of 72. Each end of a flow is cut over 36 links, or between racks over 3 NICs and 24 uplinks."""
    ranks = 72 * racks
    source, target = _pairs(ranks)
    near = source // 72 == target // 72
    flows, links, shares, capacity = [], [], [], []
    # Which flows, who shares a bundle of links, links in the bundle, and each link's rate.
    tiers = [(near, 1, 36, 50e9), (~near, 1, 3, 100e9), (~near, 72, 24, 800e9)]
    for chosen, sharers, width, rate in tiers:
        flow = np.flatnonzero(chosen)
        for end in (source, target):
            bundle = len(capacity) + end[flow] // sharers * width
            links.append((bundle[:, None] + np.arange(width)).ravel())
            flows.append(np.repeat(flow, width))
            shares.append(np.full(len(flow) * width, 1 / width))
            capacity += [rate] * (ranks // sharers * width)
    entries = np.concatenate(shares), (np.concatenate(links), np.concatenate(flows))
    usage = csc_array(entries, shape=(len(capacity), len(source)))
    return Workload(usage, np.array(capacity), _sizes(np.random.default_rng(seed), len(source), lognormal))


WORKLOADS: dict[str, tuple[str, Callable[[], Workload]]] = {
    "A": ("72 ranks, one switch, lognormal", lambda: pinned(72, lognormal=True)),
    "B": ("144 ranks, leaf-spine, uniform", lambda: pinned(144, lognormal=False)),
    "C": ("144 ranks, leaf-spine, lognormal", lambda: pinned(144, lognormal=True)),
    "D": ("288 ranks, leaf-spine, uniform", lambda: pinned(288, lognormal=False)),
    "E": ("576 ranks, leaf-spine, uniform", lambda: pinned(576, lognormal=False)),
    "F": ("144 ranks, striped, uniform", lambda: striped(2, lognormal=False)),
    "G": ("144 ranks, striped, lognormal", lambda: striped(2, lognormal=True)),
}
