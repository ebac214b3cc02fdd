"""Rings and chains: one for each rail, so that every NIC works, and in a mesh enough to use every link."""

from collections.abc import Iterator

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps
from rackfabric.collectives.traffic import Pairs


def ring_paths(layout: Layout) -> Iterator[tuple[float, list[Ints], Ints]]:
    """Yield each family of rings: its share of the data, its path through each domain, and its rotations.

    A path starts at position 0. The ring of a rail that serves position p of domain k walks
    `(path[k] + rotation[k] + p) % size`. Between equal domains the rotations line up a domain's first
    rank with the last of the domain before, so that a ring changes domain without changing rail.
    """
    zigzag = layout.mesh and not layout.equal
    directions = (1, -1) if zigzag and any(size % 2 for size in layout.sizes) else (1,)
    kinds = np.arange(layout.domains) % 2  # Paths run forwards and backwards, so their shifts cancel.
    if layout.domains % 2 and layout.domains > 1 and not zigzag:
        kinds[-2:] = 0, 2  # With an odd number of domains, the last undoes the shifts of two others.
    keys = list(zip(layout.sizes, kinds.tolist(), strict=True))
    for direction in directions:
        known = {key: _path(*key, zigzag) * direction for key in set(keys)}
        paths = [known[key] for key in keys]
        ends = np.array([path[-1] for path in paths])
        yield 1 / len(directions), paths, (np.cumsum(ends) - ends) * layout.equal


def _path(size: int, kind: int, zigzag: bool) -> Ints:
    place = np.arange(size)
    if zigzag:
        # 0, 1, -1, 2, -2, ...: its steps have every length, so its rotations cover every pair (Walecki).
        place = (place + 1) // 2 * np.where(place % 2, 1, -1)
    elif kind == 2 and size > 2:
        return np.concatenate((np.delete(place, 2), [2]))
    return -place if kind == 1 else place


def ring_hops(layout: Layout) -> Pairs:
    """Return the share of the data that passes each hop when every ring is walked once.

    On equal meshes the rings run under every renumbering of the positions, the same in all domains. That
    keeps them on rail, and spreads them over all the links of a mesh alike.
    """
    if layout.ring_hops is not None:
        return layout.ring_hops
    share, place = layout.rails
    hops = []
    for weight, paths, rotation in ring_paths(layout):
        hops += _inside_domains(layout, paths, weight)
        ends = np.array([path[-1] for path in paths])
        first_rank, last_rank = (layout.rank_at(place + rotation + offset) for offset in (0, ends))
        if layout.domains > 1:
            hops.append(Pairs.of(last_rank, np.roll(first_rank, -1, axis=1), share[:, None] * weight))
    return Pairs.joined(hops).merged()


def _inside_domains(layout: Layout, paths: list[Ints], weight: float) -> list[Pairs]:
    closed = layout.domains == 1
    if layout.mesh and layout.equal:
        size = layout.sizes[0]
        others = np.arange(1, size)
        return [rotated_hops(others * 0, others, size, layout.first, size / (size - 1) if closed else 1.0)]
    if closed:
        return [Pairs.of(paths[0], np.roll(paths[0], -1), 1.0)]
    alike: dict[int, list[int]] = {}
    for domain, path in enumerate(paths):
        alike.setdefault(id(path), []).append(domain)
    walked = [(paths[domains[0]], layout.first[domains]) for domains in alike.values()]
    return [rotated_hops(path[:-1], path[1:], len(path), first, weight) for path, first in walked]


def rotated_hops(source: Ints, target: Ints, size: int, first: Ints, weight: float = 1.0) -> Pairs:
    """Return hops among `size` positions, averaged over all rotations, in domains that start at `first`."""
    stride, count = np.unique((target - source) % size, return_counts=True)
    place = np.arange(size)[:, None]
    start = first[:, None, None]
    return Pairs.of(start + place, start + (place + stride) % size, count * weight / size)


def _longest_path(layout: Layout, laps: int) -> Steps:
    """A chunk makes n - 1 hops a lap. The slowest is the one whose skipped hops lie inside a domain."""
    skipped_across = max(laps - (max(layout.sizes) - 1), 0)
    across = laps * layout.domains - skipped_across if layout.domains > 1 else 0
    return Steps(laps * (layout.ranks - 1) - across) + layout.across(across, laps * len(layout.halls))


def _laps(layout: Layout, laps: int) -> list[Schedule]:
    amount = laps * (layout.ranks - 1) / layout.ranks
    steps = _longest_path(layout, laps)
    return [Schedule((Phase((Leg(ring_hops(layout), amount),), steps, pipelined=True),))]


def all_gather(layout: Layout) -> list[Schedule]:
    return _laps(layout, 1)


def all_reduce(layout: Layout) -> list[Schedule]:
    return _laps(layout, 2)


def broadcast(layout: Layout) -> list[Schedule]:
    """Each ring is cut open before the root and becomes a chain."""
    hops = ring_hops(layout)
    chain = Pairs.of(hops.source, hops.target, hops.amount * (hops.target != 0))
    # Most chains come back into the root's domain, for the ranks that their ring passes before the root.
    across = layout.domains - (layout.domains == 1 or layout.sizes[0] == 1)
    steps = Steps(layout.ranks - 1 - across) + layout.across(across, len(layout.halls))
    return [Schedule((Phase((Leg(chain, depth=layout.ranks - 1),), steps, pipelined=True),))]


BUILDERS = {"all-reduce": all_reduce, "all-gather": all_gather, "broadcast": broadcast}
