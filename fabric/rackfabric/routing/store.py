"""What writing to the shared store, or reading from it, loads."""

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, distinct, sum_by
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
        weight = _weights_to_store(router, fabric, nodes)
        if len(cut := np.flatnonzero(~weight.any(axis=1))):
            raise NoAnswerError(
                f"{router.cluster.node_label(int(nodes[cut[0]]))} cannot reach the store. Repair a part "
                "between them, or place the ranks elsewhere."
            )
        on_lanes = amounts[:, None] * weight / weight.sum(axis=1, keepdims=True)
        is_used = on_lanes > 0
        bundles = fabric.bundles(fabric.first_up if is_upward else fabric.first_down, lower)
        recorder.add(bundles[is_used], on_lanes[is_used])
        nodes, place = distinct(fabric.stage.upper[lower][is_used])
        amounts, fabric = sum_by(place, on_lanes[is_used], len(nodes)), fabric.above
    if isinstance(graph := nics.stage.above, Graph):
        _load_real_fabric(router, graph, nodes, amounts, recorder, is_upward)


def _weights_to_store(router: Router, fabric: ClosFabric, nodes: Ints) -> Floats:
    """Return nodes x lanes: the weights of their uplinks, with 0 for one that leads to a dead end."""
    lower = nodes - fabric.stage.first_lower
    weight: Floats = fabric.up[lower].astype(np.float64)
    upper, place = distinct(fabric.stage.upper[lower][weight > 0])
    if isinstance(fabric.above, ClosFabric):
        weight[weight > 0] *= (_weights_to_store(router, fabric.above, upper).sum(axis=1) > 0)[place]
    elif isinstance(graph := fabric.stage.above, Graph) and graph.level is not None:
        weight[weight > 0] *= _reaches_top(router, graph, graph.level)[upper - graph.first_node][place]
    return weight


def _links_of(router: Router, graph: Graph) -> tuple[Ints, Ints, Floats]:
    """Return the source, the target and the weight of each bundle of a real fabric."""
    own, bundles = (
        slice(graph.first_bundle, graph.first_bundle + graph.bundles),
        router.cluster.wiring.bundles,
    )
    source, target = (end[own] - graph.first_node for end in (bundles.source, bundles.target))
    return source, target, router.resources.weight[own]


def _reaches_top(router: Router, graph: Graph, level: Ints) -> Bools:
    """Tell which switches of a real fabric have working links all the way up."""
    lower, upper, weight = _links_of(router, graph)
    reaches = np.ones(graph.nodes, np.bool_)
    for tier in np.unique(level)[::-1]:
        up = np.flatnonzero((level[lower] == tier) & (level[upper] > tier))
        reaches[lower[up]] = sum_by(lower[up], weight[up] * reaches[upper[up]], graph.nodes)[lower[up]] > 0
    return reaches


def _load_real_fabric(
    router: Router, graph: Graph, nodes: Ints, amounts: Floats, recorder: LoadRecorder, is_upward: bool
) -> None:
    """Spread the leaves' bytes up a real fabric, level by level. A dragonfly has no higher level."""
    if (level := graph.level) is None:
        return
    source, target, weight = _links_of(router, graph)
    lower, upper = (source, target) if is_upward else (target, source)
    weight = weight * _reaches_top(router, graph, level)[upper]
    held = sum_by(nodes - graph.first_node, amounts, graph.nodes)
    for tier in np.unique(level):
        used = np.flatnonzero((level[lower] == tier) & (level[upper] > tier) & (held[lower] > 0))
        total = sum_by(lower[used], weight[used], graph.nodes)[lower[used]]
        loads = held[lower[used]] * weight[used] / total
        recorder.add(graph.first_bundle + used[loads > 0], loads[loads > 0])
        held += sum_by(upper[used], loads, graph.nodes)
