"""Every path that traffic may take, as a directed acyclic graph.

A node of the cluster appears once for each point at which a path may pass it: a leaf on the way up, and
again on the way down. So a path relays only at its two ends, and a Clos is crossed up and then down.
"""

from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct_pairs, ratio, sum_by
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.fabric import Fabric, MeshFabric
from rackfabric.routing.recorder import LoadRecorder, Transfers
from rackfabric.routing.router import Router

if TYPE_CHECKING:
    from scipy.sparse import csc_array

DETOUR = 0.01  # the weight of a further hop before any link is full, so that short paths are preferred
_DRAGONFLY_HOPS = 5  # local, global, local, global, local: through one other group


class Paths:
    """A graph that is built in the order in which traffic passes it. Each arc uses some resources."""

    def __init__(self, router: Router) -> None:
        self.router, self.nodes, self.arcs = router, 0, 0
        self._arcs: list[tuple[Ints, Ints, Floats]] = []
        self._uses: list[tuple[Ints, Ints, Floats]] = []

    def add_nodes(self, count: int) -> Ints:
        self.nodes += count
        return np.arange(self.nodes - count, self.nodes)

    def add_arcs(
        self, tail: Ints, head: Ints, weight: Floats | float = 1.0, bundle: Ints | None = None
    ) -> None:
        """Add arcs, each over one bundle or else free."""
        if bundle is not None:
            self._uses.append((bundle, self.arcs + np.arange(len(tail)), np.ones(len(tail))))
        self._arcs.append((tail, head, np.broadcast_to(weight, len(tail))))
        self.arcs += len(tail)

    def arrays(self) -> tuple[Ints, Ints, Floats, "csc_array[np.float64]"]:
        """Return each arc's tail, head and first weight, sorted by tail, and resources x arcs of use."""
        from scipy.sparse import csc_array

        tail, head, weight = map(np.concatenate, zip(*self._arcs, strict=True))
        resource, arc, share = map(np.concatenate, zip(*self._uses, strict=True))
        order = np.argsort(tail, kind="stable")
        uses = csc_array(
            (share, (resource, np.argsort(order)[arc])), shape=(self.router.resources.count, self.arcs)
        )
        return tail[order], head[order], weight[order], uses

    def over_scale_up(self, gpus: Ints, start: Ints, hops: int) -> Ints:
        """Let traffic at the nodes `start` of `gpus` move up to `hops` times. Return the nodes after."""
        fabric = self.router.scale_up
        for _ in range(hops):
            if isinstance(fabric, ClosFabric):
                end = self._over_level(fabric, gpus, start, DETOUR)
            else:
                assert isinstance(fabric, MeshFabric)
                end = self._over_mesh(gpus, start)
            self.add_arcs(start, end)
            start = end
        return start

    def over_scale_out(self, gpus: Ints, start: Ints) -> Ints:
        assert self.router.scale_out
        nics, rails, pcie = (
            self.router.scale_out,
            self.router.cluster.wiring.rail[gpus],
            self.router.resources.pcie_links(gpus),
        )
        if not len(pcie):
            return self._over_level(nics, gpus, start, 1.0, rails)
        self.add_arcs(start, at_nics := self.add_nodes(len(gpus)), bundle=pcie[0])
        arrived = self._over_level(nics, gpus, at_nics, 1.0, rails)
        self.add_arcs(arrived, end := self.add_nodes(len(gpus)), bundle=pcie[1])
        return end

    def above_leaves(self, fabric: Fabric, switches: Ints, start: Ints) -> Ints:
        """Let traffic go between `switches` as the routing policy allows, or stay where it is."""
        if self.router.policy.scale_out != "adaptive":
            end = self._over_sprayed_routes(fabric, switches, start)
        elif isinstance(fabric, ClosFabric):
            end = self._over_level(fabric, switches, start, DETOUR)
        else:
            return self._over_dragonfly(switches, start)
        self.add_arcs(start, end)
        return end

    def _over_level(
        self, level: ClosFabric, nodes: Ints, start: Ints, weight: float, rail: Ints | None = None
    ) -> Ints:
        lower = nodes - level.stage.first_lower
        rate = level.up[lower]
        row, lane = np.nonzero(rate)
        # Rails that share a switch are kept apart in it.
        partition = np.zeros(len(row), np.int64) if rail is None else rail[row]
        switches, _, switch = distinct_pairs(level.stage.upper[lower[row], lane], partition)
        up = self.add_nodes(len(switches))
        down = self.above_leaves(level.above, switches, up) if level.above and len(switches) else up
        end = self.add_nodes(len(nodes))
        share = rate[row, lane] / rate.max(initial=1)
        self.add_arcs(
            start[row],
            up[switch],
            weight * share / level.lanes,
            level.bundles(level.first_up, lower)[row, lane],
        )
        self.add_arcs(down[switch], end[row], share, level.bundles(level.first_down, lower)[row, lane])
        return end

    def _over_mesh(self, gpus: Ints, start: Ints) -> Ints:
        wiring = self.router.cluster.wiring
        bundles = wiring.scale_up_bundles(gpus)
        rate, peer = self.router.resources.weight[bundles], wiring.bundles.target[bundles]
        row, lane = np.nonzero((rate > 0) & np.isin(peer, gpus))
        end = self.add_nodes(len(gpus))
        weight = DETOUR * rate[row, lane] / rate.max(initial=1)
        self.add_arcs(start[row], end[gpus.searchsorted(peer[row, lane])], weight, bundles[row, lane])
        return end

    def _over_sprayed_routes(self, fabric: Fabric, leaves: Ints, start: Ints) -> Ints:
        """Spraying splits the traffic between two leaves in fixed shares, so each pair is one arc."""
        wiring = self.router.cluster.wiring
        plane = np.concatenate([nodes.owners for nodes in wiring.nodes])[leaves]
        source, target = np.nonzero((plane[:, None] == plane) & (leaves[:, None] != leaves))
        joined = fabric.width(leaves[source], leaves[target]) > 0
        source, target, end = source[joined], target[joined], self.add_nodes(len(leaves))
        if len(source):
            recorder = LoadRecorder(self.router.resources.count, len(source))
            fabric.spread(
                Transfers(leaves[source], leaves[target], np.ones(len(source)), np.arange(len(source))),
                recorder,
            )
            uses = recorder.columns().tocoo()
            self._uses.append((uses.row, self.arcs + uses.col, uses.data))
            self.add_arcs(start[source], end[target], DETOUR)
        return end

    def _over_dragonfly(self, switches: Ints, start: Ints) -> Ints:
        wiring = self.router.cluster.wiring
        first = min(nodes.first for nodes in wiring.nodes if nodes.owner == "plane")
        bundle = dragonfly_bundles(self.router)
        rate = self.router.resources.weight[bundle]
        bundle, rate = bundle[rate > 0], rate[rate > 0]
        source, target = (
            wiring.bundles.source[bundle] - first,
            wiring.bundles.target[bundle] - first,
        )
        weight = DETOUR * ratio(rate, sum_by(source, rate, 0)[source])
        layers = [self.add_nodes(wiring.node_count - first) for _ in range(_DRAGONFLY_HOPS + 1)]
        end = self.add_nodes(len(switches))
        self.add_arcs(start, layers[0][switches - first])
        for hops, layer in enumerate(layers):
            if hops:
                self.add_arcs(layers[hops - 1][source], layer[target], weight, bundle)
            self.add_arcs(layer[switches - first], end)
        return end


def dragonfly_bundles(router: Router) -> Ints:
    stage = router.cluster.wiring.scale_out
    assert stage and stage.above
    return np.arange(stage.above.first_bundle, router.resources.first_hbm)


def size_above_leaves(router: Router, gpus: Ints) -> tuple[int, int]:
    """Return about how many arcs join the leaves of some GPUs, and how many resources they use in all."""
    nics = router.scale_out
    if nics is None or nics.above is None:
        return 0, 0
    leaves = len(np.unique(nics.stage.upper[gpus, 0]))
    adaptive, pairs = router.policy.scale_out == "adaptive", nics.lanes * leaves**2
    if not isinstance(nics.above, ClosFabric):
        arcs = _DRAGONFLY_HOPS * len(dragonfly_bundles(router))
        return (arcs, arcs) if adaptive else (pairs, pairs * 4 * _DRAGONFLY_HOPS)
    cores = nics.above.above.lanes if isinstance(nics.above.above, ClosFabric) else 0
    if adaptive:
        arcs = 2 * nics.lanes * leaves * nics.above.lanes * (2 if cores else 1)
        return arcs, arcs
    return pairs, pairs * 2 * nics.above.lanes * (1 + cores)
