"""The length of every scale-out cable: one for each tier, or from a simple floor plan.

Racks stand in rows. A leaf stands at the middle of the racks that it serves. Spines, and then cores, stand
along rows of their own at the head of the hall.
"""

import numpy as np

from rackfabric.base.arrays import Floats, distinct_pairs, ratio, sum_by
from rackfabric.topology.clos import hall_legs_m
from rackfabric.topology.clos_sizing import size_plane
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import ScaleOut
from rackfabric.topology.wiring import BETWEEN_HALLS, NIC

_INSIDE_A_RACK_M = 2.0
_TO_THE_TRAY_AND_BACK_M = 3.0


def cable_lengths_m(cluster: Cluster) -> Floats:
    """Return the length of each bundle's cables. It is 0 for scale-up, and where the topology gives none."""
    out, halls, bundles = cluster.settings.scale_out, cluster.settings.halls, cluster.wiring.bundles
    assert out is not None
    by_tier = 0.0, out.nic_cable, out.spine_cable, out.core_cable, out.spine_cable, out.core_cable, 0.0
    lengths_m: Floats = (
        _on_the_floor_m(cluster, out) if halls.racks_per_row else np.array(by_tier)[bundles.tier]
    )
    if halls.count > 1:
        is_long = bundles.tier == BETWEEN_HALLS
        top = np.minimum(bundles.source[is_long], bundles.target[is_long])
        tops = cluster.wiring.nodes_holding(int(top[0]))
        hall = (top - tops.first) * out.plane_count * halls.count // len(tops) % halls.count
        lengths_m[is_long] = np.array(hall_legs_m(out, halls))[hall]
    return lengths_m


def _on_the_floor_m(cluster: Cluster, out: ScaleOut) -> Floats:
    wiring, halls, bundles = cluster.wiring, cluster.settings.halls, cluster.wiring.bundles
    hall_racks = (out.built_for_racks or cluster.racks) // halls.count
    row_racks = min(halls.racks_per_row or 1, hall_racks)
    row, place = np.divmod(np.arange(hall_racks), row_racks)
    racks_m = np.array([place * halls.rack_pitch, row * halls.row_pitch])
    rack = wiring.gpus.owners % (cluster.racks // halls.count)
    places_m = np.zeros((2, wiring.node_count))
    places_m[:, : cluster.gpus] = racks_m[:, rack]

    to_leaf = (bundles.tier == NIC) & (bundles.source < cluster.gpus) & (bundles.link_count > 0)
    gpu, leaf = bundles.source[to_leaf], bundles.target[to_leaf]
    label, (served_by, served) = leaf, (leaf, rack[gpu])
    if out.built_for_racks and cluster.settings.rack:  # A leaf stands among the racks still to come, too.
        leaves = size_plane(out, halls, cluster.racks, cluster.settings.rack.gpus // out.gpus_per_nic).leaves(
            hall_racks
        )
        label = leaves[rack[gpu], wiring.gpus.numbers[gpu] // out.gpus_per_nic % leaves.shape[1]]
        served_by, served = leaves.ravel(), np.repeat(np.arange(hall_racks), leaves.shape[1])
    count = np.bincount(served_by).astype(np.float64)
    places_m[:, leaf] = [ratio(sum_by(served_by, along_m[served], 0), count)[label] for along_m in racks_m]
    has_one_rack = np.zeros(wiring.node_count, np.bool_)
    has_one_rack[leaf] = np.bincount(distinct_pairs(served_by, served)[0])[label] == 1
    x_m, y_m = places_m
    for rows_ahead, role in enumerate(("spine", "core"), start=1):
        if switches := wiring.role(role):
            in_a_hall = (int(switches.numbers.max()) + 1) // halls.count
            own = slice(switches.first, switches.first + len(switches))
            x_m[own] = (switches.numbers % in_a_hall + 0.5) / in_a_hall * (row_racks - 1) * halls.rack_pitch
            y_m[own] = -rows_ahead * halls.row_pitch

    apart_m = abs(x_m[bundles.source] - x_m[bundles.target]) + abs(y_m[bundles.source] - y_m[bundles.target])
    is_in_rack = (bundles.tier == NIC) & has_one_rack[np.maximum(bundles.source, bundles.target)]
    lengths_m = np.where(is_in_rack, _INSIDE_A_RACK_M, np.ceil(apart_m + _TO_THE_TRAY_AND_BACK_M - 1e-9))
    return np.where(bundles.tier >= NIC, lengths_m, 0.0)
