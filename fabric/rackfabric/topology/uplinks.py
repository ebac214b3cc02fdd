"""The uplinks of the scale-out switches, which packet effects, diagnosis and the queue all count."""

from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints, sum_by
from rackfabric.topology.wiring import Graph, Wiring


class SwitchUplinks(NamedTuple):
    """An uplink leads from a switch to a higher one, or to one of its own level, as in a dragonfly.

    So a cable within a level is an uplink of both its ends.
    """

    bundles: Ints  # ascending
    counts: Ints  # of each node's uplinks
    above: Ints  # each switch's first higher switch, and each GPU's first leaf; without one, the node itself


def uplinks_of(wiring: Wiring) -> SwitchUplinks:
    """Return the uplinks of the healthy cluster."""
    return wiring.shared("uplinks", lambda: _find(wiring))


def _find(wiring: Wiring) -> SwitchUplinks:
    bundles, nics, nodes = wiring.bundles, wiring.scale_out, wiring.node_count
    # The bundles between switches come last. Starting there skips most of a large cluster's bundles.
    first = nics.first_bundle + 2 * nics.upper.size if nics else len(bundles.tier)
    trunks = first + np.flatnonzero(bundles.link_count[first:])
    level = _levels(wiring)
    rise = level[bundles.target[trunks]] - level[bundles.source[trunks]]
    up, higher = trunks[rise >= 0], trunks[rise > 0]
    count = sum_by(bundles.source[up], bundles.link_count[up].astype(np.float64), nodes)
    above = np.full(nodes, nodes)
    np.minimum.at(above, bundles.source[higher], bundles.target[higher])
    if nics:
        to_leaves = bundles.link_count[nics.first_bundle :][: nics.upper.size].reshape(nics.upper.shape)
        first_leaf = np.where(to_leaves > 0, nics.upper, nodes).min(axis=1)
        above[: len(first_leaf)] = first_leaf[wiring.nic_holder(np.arange(len(first_leaf)))]
    return SwitchUplinks(up, count.astype(np.int64), np.where(above < nodes, above, np.arange(nodes)))


def _levels(wiring: Wiring) -> Ints:
    """Return a number for each node that is larger for a higher switch. Roles are listed from the bottom."""
    level = np.repeat(np.arange(len(wiring.nodes)), [len(role) for role in wiring.nodes])
    graph = wiring.scale_out.above if wiring.scale_out else None
    if isinstance(graph, Graph) and graph.level is not None:  # A real fabric may have more levels than roles.
        level[graph.first_node :] = graph.level
    return level
