"""The families of rings to try on an imported graph. The planner times each, and takes the fastest."""

from contextlib import suppress

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import depth_first_order

from rackfabric.base.arrays import Floats, Ints, ratio
from rackfabric.collectives.traffic import Pairs
from rackfabric.routing.loads import flow_loads
from rackfabric.routing.rings.direct import direct_rings
from rackfabric.routing.rings.loops import cheap_ring
from rackfabric.routing.router import CutError, Router

_MOST_ROUTED_RINGS = 96
_MOST_WORK = 200_000_000  # pairs of GPUs x links, for routing every pair: about a second
_STEEPNESS = 12.0  # a link's price falls by e for each twelfth by which it is less busy than the busiest


def ring_families(router: Router, groups: Ints) -> dict[str, list[Pairs]]:
    """Return, by name, each group's hops between positions in its row, with the share of the data on each."""
    bundles, nodes = router.cluster.wiring.bundles, router.cluster.wiring.node_count
    rate = router.resources.capacity[: router.resources.first_hbm]
    links = csr_array((rate, (bundles.source, bundles.target)), shape=(nodes, nodes))
    links.eliminate_zeros()
    members = groups.shape[1]
    direct = [_over_direct_links(links, gpus) for gpus in groups]
    families = {"direct links": direct} if all(hops.count for hops in direct) else {}
    if families and all(_fills_a_gpu(links, gpus, hops) for gpus, hops in zip(groups, direct, strict=True)):
        return families
    families["nearest first"] = [_nearest_first(links, gpus) for gpus in groups]
    if len(groups) * members**2 * links.nnz <= _MOST_WORK:
        with suppress(CutError):
            families["routed"] = [_routed(router, gpus) for gpus in groups]
    return families


def _as_hops(rings: Ints) -> Pairs:
    return Pairs.of(np.arange(rings.shape[1]), rings, 1 / max(len(rings), 1)).merged()


def _over_direct_links(links: "csr_array[np.float64]", gpus: Ints) -> Pairs:
    among = links[gpus][:, gpus]
    both_ways = csr_array(among.minimum(among.T))
    both_ways.sort_indices()
    listed = both_ways.tocoo()
    return _as_hops(
        direct_rings(len(gpus), listed.row.astype(np.int64), listed.col.astype(np.int64), listed.data)
    )


def _fills_a_gpu(links: "csr_array[np.float64]", gpus: Ints, hops: Pairs) -> bool:
    """Tell whether these rings use all that one of the GPUs can send, so that none could be faster."""
    rates: Floats = np.asarray(links[gpus[hops.source], gpus[hops.target]])
    return bool((rates / hops.amount).min() >= links[gpus].sum(axis=1).min() * (1 - 1e-9))


def _nearest_first(links: "csr_array[np.float64]", gpus: Ints) -> Pairs:
    """One ring, in depth-first order. GPUs have the lowest numbers, so it visits a switch's GPUs first."""
    visited = np.full(links.shape[0], links.shape[0])
    order = np.asarray(depth_first_order(links, int(gpus[0]), return_predecessors=False))
    visited[order] = np.arange(len(order))
    ring = np.argsort(visited[gpus], kind="stable")
    return Pairs.of(ring, np.roll(ring, -1), 1.0)


def _routed(router: Router, gpus: Ints) -> Pairs:
    """Rings whose hops may cross switches or other GPUs. Each avoids the links that those before it fill."""
    members = len(gpus)
    source, target = np.nonzero(~np.eye(members, dtype=np.bool_))
    uses = flow_loads(router, gpus[source], gpus[target]).columns()
    seconds_a_byte = ratio(np.ones(1), router.resources.capacity.whole())
    pair, cost = np.zeros((members, members), np.int64), np.zeros((members, members))
    pair[source, target] = np.arange(len(source))
    busy_s, rings, times_s = np.zeros(len(seconds_a_byte)), [], []
    for count in range(1, _MOST_ROUTED_RINGS + 1):
        price = seconds_a_byte * np.exp(_STEEPNESS * ratio(busy_s, busy_s.max(keepdims=True)))
        cost[source, target] = np.asarray(uses.T @ price)
        rings.append(cheap_ring(cost, (count - 1) % members))
        busy_s += uses[:, pair[np.arange(members), rings[-1]]].sum(axis=1) * seconds_a_byte
        times_s.append(round(float(np.log(busy_s.max() / count)), 9))
    return _as_hops(np.array(rings[: int(np.argmin(times_s)) + 1]))
