"""Rings and chains: one for each rail, so that every NIC works, and in a mesh enough to use every link."""

from collections.abc import Iterator

import numpy as np

from rackfabric.arrays import Ints
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps
from rackfabric.traffic import Pairs


def ring_paths(layout: Layout) -> Iterator[tuple[float, list[Ints], Ints]]:
    """Yield each family of rings: its share of the data, its path through each domain, and its turns.

    A path starts at place 0. The ring of a rail that serves place p of domain k walks
    `(path[k] + turn[k] + p) % size`. The turns line a domain's first rank up with the last one of the
    domain before, so that a ring changes domain without changing rail wherever that can be done.
    """
    senses = (1, -1) if layout.mesh and any(size % 2 for size in layout.sizes) else (1,)
    kinds = np.arange(layout.domains) % 2  # there and back: the ends of two paths cancel out
    if layout.domains % 2 and layout.domains > 1 and not layout.mesh:
        kinds[-2:] = 0, 2  # with an odd number of domains, the last takes back what two others moved
    for sense in senses:
        known = {
            key: _path(*key, layout.mesh) * sense
            for key in set(zip(layout.sizes, kinds.tolist(), strict=True))
        }
        paths = [known[key] for key in zip(layout.sizes, kinds.tolist(), strict=True)]
        ends = np.array([path[-1] for path in paths])
        turn = np.cumsum(ends) - ends if len(set(layout.sizes)) == 1 else np.zeros(layout.domains, np.int64)
        yield 1 / len(senses), paths, turn


def _path(size: int, kind: int, mesh: bool) -> Ints:
    place = np.arange(size)
    if mesh:
        # 0, 1, -1, 2, -2, ...: its steps have every length, so its turns cover every pair (Walecki).
        place = (place + 1) // 2 * np.where(place % 2, 1, -1)
    elif kind == 2 and size > 2:
        return np.concatenate((np.delete(place, 2), [2]))
    return -place if kind == 1 else place


def ring_hops(layout: Layout) -> Pairs:
    """Return the share of the data that passes each hop when every ring is walked once."""
    share, place = layout.rails
    hops = []
    for weight, paths, turn in ring_paths(layout):
        if layout.domains == 1 and not layout.mesh:
            return Pairs.of(paths[0], np.roll(paths[0], -1), 1.0)
        alike: dict[int, list[int]] = {}
        for domain, path in enumerate(paths):
            alike.setdefault(id(path), []).append(domain)
        for domains in alike.values():
            path = paths[domains[0]]
            hops.append(turned(path[:-1], path[1:], len(path), layout.first[domains], weight))
        ends = np.array([path[-1] for path in paths])
        enters, leaves = (layout.first + (place + turn + offset) % layout.size for offset in (0, ends))
        hops.append(Pairs.of(leaves, np.roll(enters, -1, axis=1), share[:, None] * weight))
    return Pairs.joined(hops).merged()


def turned(source: Ints, target: Ints, size: int, first: Ints, weight: float = 1.0) -> Pairs:
    """Return hops among `size` places, averaged over all their turns, in domains that start at `first`."""
    stride, count = np.unique((target - source) % size, return_counts=True)
    place = np.arange(size)[:, None]
    start = first[:, None, None]
    return Pairs.of(start + place, start + (place + stride) % size, count * weight / size)


def _lap(layout: Layout) -> Steps:
    """The n - 1 hops that take a chunk from its owner to the last rank of its ring."""
    return Steps(layout.ranks - layout.domains, layout.domains - 1)


def _laps(layout: Layout, laps: int) -> list[Schedule]:
    amount = laps * (layout.ranks - 1) / layout.ranks
    steps = sum([_lap(layout)] * laps, Steps())
    return [Schedule((Phase((Leg(ring_hops(layout), amount),), steps, pipelined=True),))]


def all_gather(layout: Layout) -> list[Schedule]:
    return _laps(layout, 1)


def all_reduce(layout: Layout) -> list[Schedule]:
    return _laps(layout, 2)


def broadcast(layout: Layout) -> list[Schedule]:
    """Each ring is cut open before the root and becomes a chain."""
    hops = ring_hops(layout)
    chain = Pairs.of(hops.source, hops.target, hops.amount * (hops.target != 0))
    return [Schedule((Phase((Leg(chain, depth=layout.ranks - 1),), _lap(layout), pipelined=True),))]
