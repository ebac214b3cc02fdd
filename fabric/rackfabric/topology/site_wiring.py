"""Wire a real fabric: its hosts' adapters as one stage, and all its switches as a graph above that."""

from dataclasses import replace

import numpy as np

from rackfabric.base.arrays import distinct_pairs
from rackfabric.formats.hostlist import natural_order
from rackfabric.topology.builder import WiringBuilder
from rackfabric.topology.clos import nic_hop_s, switch_hop_s
from rackfabric.topology.settings import ScaleOut
from rackfabric.topology.site import Placed
from rackfabric.topology.stretches import Stretches
from rackfabric.topology.wiring import LEAF_SPINE, NIC, SPINE_CORE, Bundles, Graph, SiteNames, Stage

_ROLES = ("leaf", "spine", "core")


def add_site(builder: WiringBuilder, out: ScaleOut, placed: Placed) -> tuple[Stage, SiteNames]:
    names = sorted(placed.level, key=lambda name: (placed.level[name], natural_order(name)))
    level, number = (
        np.array([placed.level[name] for name in names]),
        {name: n for n, name in enumerate(names)},
    )
    first = sum(map(len, builder.nodes))
    for role, count in zip(_ROLES, np.bincount(np.minimum(level, 2)), strict=False):
        builder.add_nodes(role, "plane", np.array([count]))

    slots = [cable for own in placed.slots.values() for cable in own]
    switch, rate, latency_s = (
        np.array([(number[c.switch], c.rate_bytes_per_s, c.latency_s) if c else (0, 0, 0) for c in slots])
        .reshape(-1, out.nics_per_gpu, 3)
        .repeat(out.gpus_per_nic, axis=0)
        .transpose(2, 0, 1)
    )
    is_cabled = (rate > 0) & (builder.nodes[0].numbers % out.gpus_per_nic == 0)[:, None]
    upper, hop_s = first + switch.astype(np.int64), float(latency_s.max()) or nic_hop_s(out)
    nics = builder.add_stage(NIC, 0, upper, is_cabled.astype(np.int64), rate[is_cabled], hop_s)
    site_names = SiteNames(
        tuple(placed.slots), placed.host_gpus, tuple(c.adapter if c else "" for c in slots), tuple(names)
    )
    if not placed.trunks:
        return nics, site_names

    table = np.array(
        [(number[c.start], number[c.switch], c.rate_bytes_per_s, c.latency_s) for c in placed.trunks]
    )
    ends = table[:, :2].astype(np.int64)
    source, target, bundle = distinct_pairs(ends.T.ravel(), ends[:, ::-1].T.ravel())
    is_low = np.minimum(level[source], level[target]) == 0
    stated_s = np.zeros(len(source))
    np.maximum.at(stated_s, bundle, np.tile(table[:, 3], 2))
    usual_s = np.where(is_low, switch_hop_s(out, out.spine_cable), switch_hop_s(out, out.core_cable))
    graph = Graph(first, len(names), builder.bundle_count, len(source), level=level)
    tier, hops_s = np.where(is_low, LEAF_SPINE, SPINE_CORE), np.where(stated_s > 0, stated_s, usual_s)
    # Both directions of a bundle list its cables in one order, so that each link finds its reverse.
    order = np.lexsort((np.tile(np.arange(len(table)), 2), bundle))
    builder.add_graph(
        Bundles(first + source, first + target, tier, Stretches.of(hops_s), np.bincount(bundle)),
        np.tile(table[:, 2], 2)[order],
    )
    return replace(nics, above=graph), site_names
