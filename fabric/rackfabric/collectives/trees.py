"""Double binary trees: two trees carry half the data each, and a leaf of one is inside the other.

Across domains the pair of trees joins one rank of each, its leader, once for every rail. Each leader
is the root of a binary tree in its own domain.
"""

import numpy as np

from rackfabric.base.arrays import Floats, Ints
from rackfabric.collectives.rings import ring_hops, rotated_hops
from rackfabric.collectives.schedule import Layout, Leg, Phase, Schedule, Steps
from rackfabric.collectives.traffic import Pairs


def binary_tree(nodes: int) -> Ints:
    """Return each node's parent in the tree whose root is 0 and whose leaves are odd. A root has itself."""
    node = np.arange(nodes)
    bit = node & -node
    above = (node ^ bit) | (bit << 1)
    return np.where(above < nodes, above, node ^ bit)


def double_tree(nodes: int) -> tuple[Ints, Ints]:
    """Return the parents in two trees. The second is the first mirrored, or for an odd count shifted."""
    first = binary_tree(nodes)
    if nodes % 2 == 0:
        return first, nodes - 1 - first[::-1]
    return first, (np.roll(first, 1) + 1) % nodes


def height(nodes: int) -> int:
    return (nodes - 1).bit_length()


def _leaders(layout: Layout) -> tuple[Ints, Floats]:
    """Return rails x nodes of the ranks that the double trees join, and each rail's share of the data."""
    if layout.domains == 1:
        return np.arange(layout.ranks)[None, :], np.ones((1, 1))
    _, share, ranks = layout.on_rails()
    return ranks, share


def _leader_hops(layout: Layout, both_ways: bool) -> Pairs:
    """Return the hops from parent to child in the double trees, and perhaps back, for all rails together."""
    leaders, share = _leaders(layout)
    node = np.arange(leaders.shape[1])
    down = Pairs.joined([Pairs.of(parent, node, 0.5) for parent in double_tree(len(node))])
    one_rail = (Pairs.joined([down.reversed(), down]) if both_ways else down).merged()
    hops = Pairs.of(leaders[:, one_rail.source], leaders[:, one_rail.target], share * one_rail.amount)
    return hops if layout.equal else hops.merged()  # In unequal domains a rank serves several rails.


def _in_racks(layout: Layout, both_ways: bool) -> Pairs:
    """Return the hops from parent to child inside the domains, and perhaps back, for all rails together."""
    hops = []
    for size in set(layout.sizes):
        source, target = binary_tree(size)[1:], np.arange(1, size)
        if both_ways:
            source, target = np.append(source, target), np.append(target, source)
        hops.append(rotated_hops(source, target, size, layout.first[layout.size == size]))
    return Pairs.joined(hops)


def _leader_height(layout: Layout) -> Steps:
    if layout.domains == 1:
        return Steps(inside=height(layout.ranks))
    # The tree is in the order of the domains, so only its upper levels, and the root's hop, leave a hall.
    return layout.across(height(layout.domains), height(len(layout.halls)) + 1)


def _streaming(hops: Pairs, steps: Steps) -> Phase:
    return Phase((Leg(hops, depth=steps.inside + steps.across),), steps, pipelined=True)


def all_reduce_among_leaders(layout: Layout) -> Phase:
    """Reduce up the double trees and broadcast back down."""
    return _streaming(_leader_hops(layout, both_ways=True), _leader_height(layout) + _leader_height(layout))


def _from_first_leaders(layout: Layout) -> tuple[Pairs, Steps]:
    """Each rail's first rank has the data: it feeds the second tree's root, and needs nothing back."""
    leaders, share = _leaders(layout)
    second = double_tree(leaders.shape[1])[1]
    feed = Pairs.of(leaders[:, :1], leaders[:, second == np.arange(len(second))], share / 2)
    hop = Steps(across=1) if layout.domains > 1 else Steps(inside=1)
    down = _not_to(_leader_hops(layout, both_ways=False), leaders[:, 0])
    return Pairs.joined([feed, down]), _leader_height(layout) + hop


def _not_to(hops: Pairs, ranks: Ints | int) -> Pairs:
    return Pairs.of(hops.source, hops.target, hops.amount * ~np.isin(hops.target, ranks))


def broadcast_among_leaders(layout: Layout) -> Phase:
    hops, steps = _from_first_leaders(layout)
    return _streaming(hops.merged(), steps)


def all_reduce(layout: Layout) -> list[Schedule]:
    if layout.domains == 1 and layout.mesh and layout.ranks > 2:
        # Two trees would use few of a mesh's links. So each of its rings is cut into a chain, up and down.
        hops = ring_hops(layout).scaled(2 * (layout.ranks - 1) / layout.ranks)
        return [Schedule((_streaming(hops, Steps(inside=2 * (layout.ranks - 1))),))]
    if layout.domains == 1:
        return [Schedule((all_reduce_among_leaders(layout),))]
    hops = Pairs.joined([_leader_hops(layout, both_ways=True), _in_racks(layout, both_ways=True)])
    one_way = _leader_height(layout) + Steps(inside=height(max(layout.sizes)))
    return [Schedule((_streaming(hops, one_way + one_way),))]


def broadcast(layout: Layout) -> list[Schedule]:
    """Across domains the root first hands each rail's share to its neighbour on that rail."""
    if layout.domains == 1:
        return [Schedule((broadcast_among_leaders(layout),))]
    across, steps = _from_first_leaders(layout)
    size = layout.sizes[0]
    down = _not_to(_in_racks(layout, both_ways=False), 0)
    hops = Pairs.joined([Pairs.of(0, np.arange(size), 1 / size), across, down]).merged()
    return [Schedule((_streaming(hops, steps + Steps(inside=(size > 1) + height(max(layout.sizes)))),))]


BUILDERS = {"all-reduce": all_reduce, "broadcast": broadcast}
