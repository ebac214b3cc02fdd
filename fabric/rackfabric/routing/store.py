"""What writing to the shared store, or reading from it, loads."""

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, sum_by
from rackfabric.base.errors import InputError, NoAnswerError
from rackfabric.collectives.weights import WithStore
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.recorder import LoadRecorder
from rackfabric.routing.router import Router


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
    fabric: object = router.scale_out
    if fabric is None:
        raise InputError('this cluster has no scale-out network for the store. Use attach = "front-end".')
    while isinstance(fabric, ClosFabric):
        lower = nodes - fabric.stage.first_lower
        weight = fabric.up[lower]
        if len(cut := np.flatnonzero(~weight.any(axis=1))):
            name = router.cluster.wiring.node_name(int(nodes[cut[0]]))
            raise NoAnswerError(
                f"{name} cannot reach the store. Repair its links, or place the ranks elsewhere."
            )
        on_lanes = amounts[:, None] * weight / weight.sum(axis=1, keepdims=True)
        is_used = on_lanes > 0
        bundles = fabric.bundles(fabric.first_up if is_upward else fabric.first_down, lower)
        recorder.add(bundles[is_used], on_lanes[is_used])
        nodes, place = distinct(fabric.stage.upper[lower][is_used])
        amounts, fabric = sum_by(place, on_lanes[is_used], len(nodes)), fabric.above
