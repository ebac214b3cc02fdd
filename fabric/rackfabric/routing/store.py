"""What writing to the shared store, or reading from it, loads."""

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, sum_by
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.collectives.weights import WithStore
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.fabric import Fabric
from rackfabric.routing.recorder import LoadRecorder
from rackfabric.routing.router import Router
from rackfabric.topology.wiring import Graph


def load_store(router: Router, pattern: WithStore, recorder: LoadRecorder) -> None:
    """A store on the front end loads only itself. One on scale-out hangs on the top tier of every plane."""
    if (storage := router.cluster.settings.storage) is None:
        raise InputError('a checkpoint or a restore needs a store. Add [storage] with rate = "100 GB/s".')
    for way, amounts in enumerate((pattern.sends, pattern.receives)):
        if amounts.any():
            recorder.add(np.array([router.resources.first_store + way]), np.array([amounts.sum()]))
            if storage.attach == "scale-out":
                _load_uplinks(router, pattern.member, amounts, recorder, is_upward=not way)


def _load_uplinks(
    router: Router, nodes: Ints, amounts: Floats, recorder: LoadRecorder, is_upward: bool
) -> None:
    """Spread each node's bytes over its uplinks by their weights, tier by tier."""
    if (nics := router.scale_out) is None:
        raise InputError('this cluster has no scale-out network for the store. Use attach = "front-end".')
    if len(pcie := router.resources.pcie_links(nodes)):
        recorder.add(pcie[0 if is_upward else 1], amounts)
    fabric: Fabric | None = nics
    while isinstance(fabric, ClosFabric):
        lower = nodes - fabric.stage.first_lower
        weight = fabric.up[lower]
        if len(cut := np.flatnonzero(~weight.any(axis=1))):
            raise _cut_off(router, int(nodes[cut[0]]))
        on_lanes = amounts[:, None] * weight / weight.sum(axis=1, keepdims=True)
        is_used = on_lanes > 0
        bundles = fabric.bundles(fabric.first_up if is_upward else fabric.first_down, lower)
        recorder.add(bundles[is_used], on_lanes[is_used])
        nodes, place = distinct(fabric.stage.upper[lower][is_used])
        amounts, fabric = sum_by(place, on_lanes[is_used], len(nodes)), fabric.above
    if isinstance(graph := nics.stage.above, Graph):
        _load_real_fabric(router, graph, nodes, amounts, recorder, is_upward)


def _load_real_fabric(
    router: Router, graph: Graph, nodes: Ints, amounts: Floats, recorder: LoadRecorder, is_upward: bool
) -> None:
    """Spread the leaves' bytes up a real fabric, level by level. A dragonfly has no higher level."""
    if (level := graph.level) is None:
        return
    own, bundles = graph.first_bundle + np.arange(graph.bundles), router.cluster.wiring.bundles
    source, target = (end[own] - graph.first_node for end in (bundles.source, bundles.target))
    lower, upper = (source, target) if is_upward else (target, source)
    weight = router.resources.weight[graph.first_bundle : graph.first_bundle + graph.bundles]
    held = sum_by(nodes - graph.first_node, amounts, graph.nodes)
    for tier in np.unique(level):
        used = np.flatnonzero((level[lower] == tier) & (level[upper] > tier) & (held[lower] > 0))
        total = sum_by(lower[used], weight[used], graph.nodes)[lower[used]]
        if not total.all():
            raise _cut_off(router, graph.first_node + int(lower[used[total.argmin()]]))
        loads = held[lower[used]] * weight[used] / total
        recorder.add(own[used[loads > 0]], loads[loads > 0])
        held += sum_by(upper[used], loads, graph.nodes)


def _cut_off(router: Router, node: int) -> NoAnswerError:
    name = router.cluster.wiring.node_name(node)
    return NoAnswerError(f"{name} cannot reach the store. Repair its links, or place the ranks elsewhere.")
