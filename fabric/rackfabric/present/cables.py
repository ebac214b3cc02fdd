"""The list of a cluster's scale-out cables, port to port, for those who install them."""

from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import expand
from rackfabric.base.files.write import csv_text, write_text
from rackfabric.cost.materials import FIBRE, cable_kind, optic_reach_m
from rackfabric.cost.prices import Prices
from rackfabric.results import Row
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.floor import cable_lengths_m
from rackfabric.topology.wiring import NIC, TIERS


def cable_files(name: str, cluster: Cluster, prices: Prices) -> dict[str, Callable[[Path], None]]:
    """Return what writes the list under `name`, unless there is none or a spreadsheet could not open it."""
    links = np.count_nonzero(cluster.wiring.link_tier >= NIC)
    has_list = cluster.topology.graph is None and 0 < links <= 2 * limits.MAX_WRITTEN_LINKS
    return {name: partial(_write, cluster, prices)} if has_list else {}


def _write(cluster: Cluster, prices: Prices, path: Path) -> None:
    write_text(path, csv_text(cable_rows(cluster, prices)))


def cable_rows(cluster: Cluster, prices: Prices) -> list[Row]:
    """Return a row for each cable or, where ports are split, for each lane. `name` is the one for --fail."""
    wiring, bundles, lanes = cluster.wiring, cluster.wiring.bundles, cluster.wiring.ports_per_nic
    link = np.flatnonzero(wiring.link_tier >= NIC)
    source, target = (end[wiring.links.bundle[link]] for end in (bundles.source, bundles.target))
    # A switch's ports are numbered from its downlinks on.
    port = np.zeros(len(wiring.link_tier), np.int64)
    port[link[np.lexsort((target, source))]] = expand(np.bincount(source))[1]
    if (out := cluster.settings.scale_out) and out.built_for_racks:
        # Uplinks take the last ports, so that they stay where they are as downlinks are added.
        is_up = source < target
        port[link[is_up]] += out.radix - np.bincount(source)[source[is_up]]
    link, source, target = (column[source < target] for column in (link, source, target))
    lengths_m = cable_lengths_m(cluster)[wiring.links.bundle[link]]
    kinds = {length_m: _kind(length_m, prices) for length_m in np.unique(lengths_m).tolist()}

    def switch_port(number: int) -> str:
        return f"port{number}" if lanes == 1 else f"port{number // lanes}/lane{number % lanes}"

    columns = (
        link,
        source,
        target,
        wiring.link_tier[link],
        port[link],
        port[wiring.links.reverse[link]],
        lengths_m,
    )
    return [
        {
            "from": wiring.node_names[lower],
            "from_port": wiring.link_name(one).removeprefix(wiring.nic_users_name(lower)).partition("/")[2]
            if tier == NIC
            else switch_port(own),
            "to": wiring.node_names[upper],
            "to_port": switch_port(far),
            "tier": TIERS[tier],
            "length_m": length_m,
            "kind": kinds[length_m],
            "name": wiring.link_name(one),
        }
        for one, lower, upper, tier, own, far, length_m in zip(*(c.tolist() for c in columns), strict=True)
    ]


def _kind(length_m: float, prices: Prices) -> str:
    if (kind := cable_kind(length_m, prices)) != FIBRE:
        return kind
    reach_m = optic_reach_m(length_m, prices)
    return kind if reach_m == inf else f"fibre with optics for {reach_m:g} m"
