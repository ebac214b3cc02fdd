"""Every algorithm written out hop by hop. Only ring orders, tree parents and rails come from the source.

Each function yields the chunks of one variant on a `Layout`.
"""

from collections import defaultdict
from itertools import pairwise, permutations

from collectives.chunks import Chunk, flipped
from rackfabric.collectives.rings import ring_paths
from rackfabric.collectives.trees import binary_tree, double_tree


def _rails(layout):
    shares, places = layout.rails
    return list(zip(shares.tolist(), (places + layout.first).tolist(), strict=True))


def _beside(layout, rank):
    first = int(layout.first[layout.domain[rank]])
    return range(first, first + layout.sizes[layout.domain[rank]])


def _star(centre, ranks):
    return [(centre, rank) for rank in ranks if rank != centre]


def _chain(ring, first):
    start = ring.index(first)
    return list(pairwise(ring[start:] + ring[:start]))


def _outwards(root, edges):
    """Put a tree's edges in the order in which data from `root` reaches them."""
    children = defaultdict(list)
    for parent, child in edges:
        if child not in (parent, root):
            children[parent].append(child)
    hops = [(root, child) for child in children.pop(root, [])]
    for _, node in hops:
        hops += [(node, child) for child in children.pop(node, [])]
    return hops


def _there_and_back(size, spread):
    return Chunk(size, None, None, flipped(spread), spread)


def _renumberings(size):
    """Permutations that take any two places to any two others equally often."""
    if size <= 4:
        return list(permutations(range(size)))
    if size == 8:  # x -> a x + b in the field of 8 elements
        powers = [1, 2, 4, 3, 6, 7, 5]
        times = [[0] + [powers[(powers.index(x) + a) % 7] for x in range(1, 8)] for a in range(7)]
        return [[x ^ b for x in row] for row in times for b in range(8)]
    assert size in (5, 7)
    return [[(a * x + b) % size for x in range(size)] for a in range(1, size) for b in range(size)]


def _rings(layout):
    """Return each ring's share of the data and its ranks in order."""
    if layout.mesh and layout.domains == 1:  # Walecki: a hub, and zigzags around the rest
        rest = layout.ranks - 1
        zigzag = [(i + 1) // 2 * (1 if i % 2 else -1) for i in range(rest)]
        turns = [(sense, turn) for sense in (1, -1) for turn in range(rest)]
        return [(1 / len(turns), [rest] + [(s * x + t) % rest for x in zigzag]) for s, t in turns]
    rings = []
    for weight, paths, turn in ring_paths(layout):
        for share, places in zip(*layout.rails, strict=True):
            walks = zip(layout.first, paths, turn + places, layout.sizes, strict=True)
            rings.append((weight * share, [int(f + (x + t) % n) for f, path, t, n in walks for x in path]))
    if layout.domains == 1:  # its turns are all the same ring
        return [(1.0, rings[0][1])]
    if layout.mesh and len(set(layout.sizes)) == 1:
        size, ring = layout.sizes[0], rings[0][1]
        ways = _renumberings(size)
        return [(1 / len(ways), [rank - rank % size + way[rank % size] for rank in ring]) for way in ways]
    return rings


def ring_all_reduce(layout):
    for share, ring in _rings(layout):
        for last, first in pairwise([*ring, ring[0]]):
            yield Chunk(share / len(ring), None, None, _chain(ring, first), _chain(ring, last))


def ring_all_gather(layout):
    for share, ring in _rings(layout):
        for rank in ring:
            yield Chunk(share / len(ring), rank, None, [], _chain(ring, rank))


def ring_broadcast(layout):
    return [Chunk(share, 0, None, [], _chain(ring, 0)) for share, ring in _rings(layout)]


def _two_trees(tops):
    """Yield the root and the edges of each tree over these ranks."""
    for parents in double_tree(len(tops)):
        edges = [(tops[parent], tops[node]) for node, parent in enumerate(parents.tolist())]
        yield next(a for a, b in edges if a == b), edges


def _trees(layout):
    """Yield each tree's share, its first top, its root and its edges."""
    for share, tops in _rails(layout) if layout.domains > 1 else [(1.0, list(range(layout.ranks)))]:
        below = []
        for top in tops if layout.domains > 1 else []:
            rack = list(_beside(layout, top))
            rack = rack[rack.index(top) :] + rack[: rack.index(top)]
            below += [(rack[parent], rack[i]) for i, parent in enumerate(binary_tree(len(rack)).tolist())]
        for root, edges in _two_trees(tops):
            yield share / 2, tops[0], root, edges + below


def tree_all_reduce(layout):
    if layout.mesh and layout.domains == 1 and layout.ranks > 2:
        chains = [(share / len(ring), top, ring) for share, ring in _rings(layout) for top in ring]
        return [_there_and_back(share, _chain(ring, top)) for share, top, ring in chains]
    return [_there_and_back(share, _outwards(root, edges)) for share, _, root, edges in _trees(layout)]


def _fed(first, root, edges):
    """`first` has the data already: it feeds the root and is sent nothing."""
    return [(first, root)] + [edge for edge in edges if edge[1] != first]


def tree_broadcast(layout):
    for share, first, root, edges in _trees(layout):
        yield Chunk(share, 0, None, [], _outwards(0, [(0, first), *_fed(first, root, edges)]))


def _doubling(layout, start):
    """Return the hops by which the holders of a chunk double, and the pairs (stand-in, idle rank)."""
    count = max(2**k for k in range(10) if 2**k <= layout.ranks)
    folded = [(2 * i, 2 * i + 1) for i in range(layout.ranks - count)]
    active = [pair[0] for pair in folded] + list(range(2 * len(folded), layout.ranks))
    if start not in active:
        return None, folded
    holders, hops, distance = [active.index(start)], [], count // 2
    while distance:
        hops += [(active[i], active[i ^ distance]) for i in holders]
        holders += [i ^ distance for i in holders]
        distance //= 2
    return hops, folded


def halving_all_reduce(layout):
    for rank in range(layout.ranks):
        hops, folded = _doubling(layout, rank)
        if hops is not None:
            yield _there_and_back(1 / (layout.ranks - len(folded)), hops + folded)


def halving_all_gather(layout):
    for rank in range(layout.ranks):
        hops, folded = _doubling(layout, rank)
        if hops is None:
            hops = [(rank, rank - 1), *_doubling(layout, rank - 1)[0]]
        yield Chunk(1 / layout.ranks, rank, None, [], hops + [hop for hop in folded if hop[1] != rank])


def direct_all_reduce(layout):
    return [_there_and_back(1 / layout.ranks, _star(i, range(layout.ranks))) for i in range(layout.ranks)]


def direct_all_gather(layout):
    return [Chunk(1 / layout.ranks, i, None, [], _star(i, range(layout.ranks))) for i in range(layout.ranks)]


def direct_broadcast(layout):
    return [Chunk(1.0, 0, None, [], _star(0, range(layout.ranks)))]


def _straight(size, pairs):
    return [Chunk(size, i, j, [], _star(i, [j])) for i, j in pairs]


def direct_all_to_all(layout):
    return _straight(1 / layout.ranks, [(i, j) for i in range(layout.ranks) for j in range(layout.ranks)])


def direct_scatter(layout):
    return _straight(1 / layout.ranks, [(0, j) for j in range(layout.ranks)])


def send_recv(layout):
    return _straight(1.0, pairwise([*range(layout.ranks), 0]))


def _in_racks(layout, tops, in_switch=False):
    hops = []
    for top in tops:
        rack, switch = _beside(layout, top), layout.ranks + int(layout.domain[top])
        hops += [(top, switch), *_star(switch, rack)] if in_switch and len(rack) > 1 else _star(top, rack)
    return hops


def hierarchical_all_reduce(layout, on_rails="direct", in_switch=False):
    for share, tops in _rails(layout):
        if on_rails == "tree":
            spreads = [_outwards(root, edges) for root, edges in _two_trees(tops)]
        else:
            spreads = [_star(top, tops) if on_rails == "direct" else _chain(tops, top) for top in tops]
        adds = [_chain(tops, top) for top in tops[1:] + tops[:1]]
        racks = _in_racks(layout, tops, in_switch)
        for i, spread in enumerate(spreads):
            add = adds[i] if on_rails == "ring" else flipped(spread)
            yield Chunk(share / len(spreads), None, None, flipped(racks) + add, spread + racks)


def hierarchical_all_gather(layout, on_rails="direct", in_switch=False):
    for share, tops in _rails(layout):
        racks = _in_racks(layout, tops, in_switch)
        for top, size in zip(tops, layout.sizes, strict=True):
            across = _star(top, tops) if on_rails == "direct" else _chain(tops, top)
            yield Chunk(share * size / layout.ranks, top, None, [], across + racks)


def hierarchical_broadcast(layout, on_rails="chain"):
    for share, tops in _rails(layout):
        spreads = [_chain(tops, tops[0])]
        if on_rails == "tree":
            spreads = [_outwards(tops[0], _fed(tops[0], *tree)) for tree in _two_trees(tops)]
        racks = [hop for hop in _in_racks(layout, tops) if hop[1] != 0]
        for across in spreads:
            yield Chunk(share / len(spreads), 0, None, [], _star(0, tops[:1]) + across + racks)


def hierarchical_all_to_all(layout):
    for share, tops in _rails(layout):
        for here in tops:
            for there in tops:
                size = share * len(_beside(layout, there)) / layout.ranks
                for rank in _beside(layout, here):
                    yield Chunk(size, rank, there, [], _star(rank, [here]) + _star(here, [there]))


def _in_switch(write):
    return lambda layout, *on_rails: write(layout, *on_rails, in_switch=True)


def _backwards(write):
    return lambda *arguments: (chunk.backwards() for chunk in write(*arguments))


WRITTEN = {
    "all-reduce": {
        "ring": ring_all_reduce,
        "tree": tree_all_reduce,
        "halving-doubling": halving_all_reduce,
        "direct": direct_all_reduce,
        "hierarchical": hierarchical_all_reduce,
        "in-switch": _in_switch(hierarchical_all_reduce),
    },
    "all-gather": {
        "ring": ring_all_gather,
        "halving-doubling": halving_all_gather,
        "direct": direct_all_gather,
        "hierarchical": hierarchical_all_gather,
        "in-switch": _in_switch(hierarchical_all_gather),
    },
    "broadcast": {
        "ring": ring_broadcast,
        "tree": tree_broadcast,
        "direct": direct_broadcast,
        "hierarchical": hierarchical_broadcast,
    },
    "all-to-all": {"direct": direct_all_to_all, "hierarchical": hierarchical_all_to_all},
    "scatter": {"direct": direct_scatter},
    "send-recv": {"direct": send_recv},
}
for reduction, spreading in (
    ("reduce-scatter", "all-gather"),
    ("reduce", "broadcast"),
    ("gather", "scatter"),
):
    WRITTEN[reduction] = {name: _backwards(write) for name, write in WRITTEN[spreading].items()}
