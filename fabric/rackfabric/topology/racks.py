"""Wire a cluster from its settings: the racks, their scale-up network, then the network between them."""

from dataclasses import replace

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints, RunLengthArray
from rackfabric.base.errors import InputError
from rackfabric.topology.builder import WiringBuilder
from rackfabric.topology.clos import add_clos, clos_cables
from rackfabric.topology.clos_sizing import size_plane
from rackfabric.topology.dragonfly import add_dragonfly, size_dragonfly
from rackfabric.topology.settings import Halls, Rack, ScaleOut, ScaleUp, Settings
from rackfabric.topology.site import PlacedSite, add_site
from rackfabric.topology.wiring import SCALE_UP, Bundles, Mesh, Stage, Wiring


def wire_racks(settings: Settings) -> Wiring:
    rack, up, out, halls = settings.rack, settings.scale_up, settings.scale_out, settings.halls
    if rack is None or up.link_rate is None:
        raise InputError(
            "rack.gpus and scale_up.link_rate are required. Give them, or start from a preset: "
            'extends = "helios".'
        )
    racks, noun = settings.racks or len(rack.populated or (1,)), settings.domain_noun
    if out is None and racks > 1:
        raise InputError(f"there is no scale-out network to join {racks} {noun}s. Set scale_out.nic_rate.")
    gpus = _gpus_in_each(rack, racks)
    # Count the cables first, so that a cluster that is too large is refused before it uses any memory.
    cables = _scale_up_cables(up, gpus, rack.gpus)
    if out is not None:
        _check_divides("scale_out.gpus_per_nic", out.gpus_per_nic, rack.gpus)
        cables += int((-(-gpus // out.gpus_per_nic)).sum()) * out.nics_per_gpu * out.ports_per_nic
        _check_link_count(cables)
        _check_halls_and_growth(out, halls, racks, noun)
        slots = rack.gpus // out.gpus_per_nic
        is_clos = out.design != "dragonfly"
        if is_clos:
            plane = size_plane(out, halls, racks, slots, noun)
            cables += out.plane_count * clos_cables(out, halls, plane, slots)
        else:
            groups = size_dragonfly(out, racks, slots, noun)
            cables += out.plane_count * groups.cables
    _check_link_count(cables)

    builder = WiringBuilder()
    scale_up = _add_racks(builder, up, gpus, rack.gpus)
    rail = np.zeros(len(builder.nodes[0]), np.int64)
    if out is None:
        return Wiring(*builder.finish(), scale_up, None, rail)
    if is_clos:
        scale_out = add_clos(builder, out, halls, plane, racks, slots)
    else:
        scale_out = add_dragonfly(builder, out, groups, racks, slots)
    if out.design == "rail-only":
        rail = builder.nodes[0].numbers // out.gpus_per_nic
    return Wiring(*builder.finish(), scale_up, scale_out, rail, out.ports_per_nic, out.gpus_per_nic)


def wire_site(settings: Settings, placed: PlacedSite) -> Wiring:
    """Wire a preset's servers or racks to a real fabric."""
    rack, up, out = settings.rack, settings.scale_up, settings.scale_out
    assert rack and out
    gpus = np.minimum([len(hosts) * placed.host_gpus for hosts in placed.domains], rack.gpus)
    builder = WiringBuilder()
    _check_link_count(_scale_up_cables(up, gpus, rack.gpus))
    scale_up = _add_racks(builder, up, gpus, rack.gpus)
    scale_out, names = add_site(builder, out, placed)
    rail = np.zeros(len(builder.nodes[0]), np.int64)
    return Wiring(*builder.finish(), scale_up, scale_out, rail, gpus_per_nic=out.gpus_per_nic, site=names)


def _add_racks(builder: WiringBuilder, up: ScaleUp, gpus: Ints, slots: int) -> Stage | Mesh:
    builder.add_nodes("gpu", "rack", gpus)
    add_scale_up = _add_mesh if up.design == "mesh" else _add_pcie if up.design == "pcie" else _add_switches
    assert up.link_rate
    return add_scale_up(builder, up, up.link_rate, gpus, slots)


def _check_link_count(cables: int) -> None:
    if 2 * cables > limits.MAX_LINKS:
        raise InputError(
            f"this cluster has at least {2 * cables:,} links, over the limit of {limits.MAX_LINKS:,}. "
            "Use fewer GPUs, links or NIC ports."
        )


def _check_halls_and_growth(out: ScaleOut, halls: Halls, racks: int, noun: str) -> None:
    if halls.count > 1 and out.design in ("rail-only", "dragonfly"):
        raise InputError(f"halls are joined at their spines, so a {out.design} design has only one hall.")
    if out.built_for_racks and (out.built_for_racks < racks or out.design == "dragonfly"):
        raise InputError(
            "scale_out.built_for_racks is for a leaf-spine design, and must be at least its "
            f"{racks:,} {noun}s."
        )
    for count in (racks, out.built_for_racks or racks):
        if count % halls.count:
            raise InputError(
                f"{count:,} {noun}s do not make {halls.count} equal halls. Use a multiple of {halls.count}."
            )


def _check_divides(key: str, count: int, gpus: int) -> None:
    if gpus % count:
        fits = ", ".join(str(n) for n in range(1, gpus + 1) if gpus % n == 0)
        raise InputError(
            f"{key} is {count}, which does not divide the {gpus} GPUs of rack.gpus. Set it to one of {fits}."
        )


def _gpus_in_each(rack: Rack, racks: int) -> Ints:
    if rack.populated is None:
        return np.full(racks, rack.gpus)
    if len(rack.populated) != racks or max(rack.populated) > rack.gpus:
        raise InputError(
            f"rack.populated must give one count of at most {rack.gpus} GPUs for each of the {racks} racks; "
            f"it gives {len(rack.populated)}, up to {max(rack.populated, default=0)}."
        )
    return np.array(rack.populated)


def _scale_up_cables(up: ScaleUp, gpus: Ints, slots: int) -> int:
    """Return an upper bound on the cables inside all racks."""
    if up.design == "pcie":
        return int(gpus.sum()) + len(gpus) * min(up.switches or 1, slots)
    if up.design == "mesh":
        return int(gpus.sum()) * (slots - 1) // 2
    return int(gpus.sum()) * int(_links_to_each_switch(up).sum())


def _links_to_each_switch(up: ScaleUp) -> Ints:
    if up.switches is None or not up.links_per_switch or len(up.links_per_switch) not in (1, up.switches):
        raise InputError(
            "a switched rack needs scale_up.switches, and scale_up.links_per_switch as one number "
            "or as one for each switch."
        )
    return np.broadcast_to(up.links_per_switch, up.switches)


def _add_switches(builder: WiringBuilder, up: ScaleUp, bytes_per_s: float, gpus: Ints, slots: int) -> Stage:
    cables = _links_to_each_switch(up)
    first = builder.add_nodes("switch", "rack", np.full(len(gpus), len(cables)))
    upper = first + builder.nodes[0].owners[:, None] * len(cables) + np.arange(len(cables))
    return builder.add_stage(SCALE_UP, 0, upper.astype(np.int32), cables, bytes_per_s, up.latency / 2)


def _add_pcie(builder: WiringBuilder, up: ScaleUp, bytes_per_s: float, gpus: Ints, slots: int) -> Stage:
    """Link each GPU to the switch that it shares with its neighbours, and each switch to the host."""
    switches, nodes, one = up.switches or 1, builder.nodes[0], np.array(1)
    if up.in_switch_reduction:
        raise InputError("PCIe switches cannot reduce. Set scale_up.in_switch_reduction to false.")
    if switches == 1 and up.host_rate:
        raise InputError(
            "scale_up.host_rate has no meaning with one PCIe switch, since nothing crosses the host. "
            'Set scale_up.switches to 2 or more, or use design = "switched" with one link to one switch.'
        )
    _check_divides("scale_up.switches", switches, slots)
    first = builder.add_nodes("switch", "rack", np.full(len(gpus), switches))
    switch = first + nodes.owners * switches + nodes.numbers // (slots // switches)
    stage = builder.add_stage(SCALE_UP, 0, switch[:, None], one, bytes_per_s, up.latency / 2)
    if switches == 1:
        return stage
    host = builder.add_nodes("host", "rack", np.ones(len(gpus), np.int64)) + builder.nodes[1].owners
    host_rate = up.host_rate or bytes_per_s
    to_host = builder.add_stage(SCALE_UP, first, host[:, None], one, host_rate, up.latency / 2)
    return replace(stage, above=to_host)


def _add_mesh(builder: WiringBuilder, up: ScaleUp, bytes_per_s: float, gpus: Ints, slots: int) -> Mesh:
    if up.in_switch_reduction:
        raise InputError("a full mesh has no switch to reduce in. Set scale_up.in_switch_reduction to false.")
    nodes = builder.nodes[0]
    gpu, slot = np.arange(len(nodes))[:, None], nodes.numbers[:, None]
    cabled = (np.arange(slots) != slot) & (np.arange(slots) < gpus[nodes.owners][:, None])
    peer = np.where(cabled, gpu - slot + np.arange(slots), gpu)
    mesh = Mesh(builder.bundle_count, slots)
    tiers, latencies_s = np.full(peer.size, SCALE_UP), RunLengthArray.constant(up.latency, peer.size)
    link_counts = cabled.ravel().astype(np.int64)
    bundles = Bundles(np.repeat(gpu, slots), peer.ravel(), tiers, latencies_s, link_counts)
    builder.add_bundles(bundles, np.full(int(cabled.sum()), bytes_per_s))
    return mesh
