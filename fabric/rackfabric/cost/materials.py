"""The bill of materials: count the parts of a cluster, then work out their cost and power.

Counting is separate from pricing, so that a study can be repriced without running any case again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, log

import numpy as np

from rackfabric.cost.prices import Priced, Prices, Rated
from rackfabric.files.schema import fold_key
from rackfabric.topology.clos import tier_count
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import TIERS


@dataclass(frozen=True)
class Inventory:
    """The parts to buy, including any that have failed.

    Ports and cables are physical ones: a NIC broken out into four lanes still has one port and one cable.
    """

    topology: str
    gpus: int
    tiers: int
    nics: int
    port_bytes_per_s: float
    switch_ports: int
    switches: dict[str, int]
    spare_ports: dict[str, int]
    cables: dict[str, int]
    cable_m: dict[str, float]


@dataclass(frozen=True)
class Item:
    """One line of the bill. `cost` and `power_w` are for all `count` parts.

    It is `scaled` if the prices have no entry of its speed, and the nearest was scaled by speed.
    """

    part: str
    kind: str
    count: int
    unit_price: float
    cost: float
    power_w: float
    price_range: tuple[float, float] | None
    spare_ports: int | None
    scaled: bool
    source: str


@dataclass(frozen=True)
class Bill:
    """`cost` and `power_w` are the scale-out network's. The totals add the GPUs with their racks."""

    items: list[Item]
    cost: float
    power_w: float
    total_cost: float
    total_power_w: float
    currency: str
    illustrative: bool


def count_parts(cluster: Cluster) -> Inventory | None:
    """Return the parts of a cluster, or None for an imported graph, which does not say what they are."""
    wiring, out = cluster.wiring, cluster.settings.scale_out
    if cluster.topology.graph is not None:
        return None
    if out is None:
        return Inventory(cluster.name, cluster.gpus, 0, 0, 0.0, 0, {}, {}, {}, {})
    bundles, lanes = wiring.bundles, out.ports_per_nic
    ports_used = np.ceil(np.bincount(bundles.source, bundles.link_count, wiring.node_count) / lanes)
    roles = [nodes for nodes in wiring.nodes if nodes.owner == "plane"]
    links = np.bincount(bundles.tier, bundles.link_count, len(TIERS))
    cables = {tier: ceil(n / 2 / lanes) for tier, n in zip(TIERS[1:], links[1:], strict=True) if n}
    lengths_m = out.nic_cable, out.spine_cable, out.core_cable, out.spine_cable, out.core_cable
    return Inventory(
        topology=cluster.name,
        gpus=cluster.gpus,
        tiers=tier_count(wiring.scale_out),
        nics=int(np.count_nonzero(wiring.gpus.numbers % out.gpus_per_nic == 0)) * out.nics_per_gpu,
        port_bytes_per_s=out.nic_rate,
        switch_ports=out.switch_ports,
        switches={nodes.role: len(nodes) for nodes in roles},
        spare_ports={
            nodes.role: int((out.switch_ports - ports_used[nodes.first : nodes.first + len(nodes)]).sum())
            for nodes in roles
        },
        cables=cables,
        cable_m={tier: m for tier, m in zip(TIERS[1:], lengths_m, strict=True) if tier in cables},
    )


def bill_for(parts: Inventory, prices: Prices) -> Bill:
    network = list(_network(parts, prices))
    systems = {fold_key(name): entry for name, entry in prices.systems.items()}
    gpu = systems.get(fold_key(parts.topology), prices.gpu)
    racks = _item("GPUs, with their racks and scale-up network", "gpu", parts.gpus, gpu, gpu.power)
    cost, power_w = sum(item.cost for item in network), sum(item.power_w for item in network)
    totals = cost + racks.cost, power_w + racks.power_w
    return Bill([*network, racks], float(cost), float(power_w), *totals, prices.currency, prices.illustrative)


def _network(parts: Inventory, prices: Prices) -> Iterator[Item]:
    if not parts.nics:
        return
    rate, speed = parts.port_bytes_per_s, f"{parts.port_bytes_per_s * 8 / 1e9:g}G"

    def rated(
        part: str, kind: str, count: int, entries: Sequence[Rated], ports: int = 1, spare: int | None = None
    ) -> Item:
        entry = min(entries, key=lambda e: (abs(log(ports * rate / e.bytes_per_s)), e.rate != rate))
        return _item(part, kind, count, entry, entry.power, ports * rate / entry.bytes_per_s, spare)

    for role, count in parts.switches.items():
        name = f"{role} switches, {parts.switch_ports} x {speed}"
        yield rated(name, "switch", count, prices.switch, parts.switch_ports, parts.spare_ports[role])
    yield rated(f"NICs, {speed}", "nic", parts.nics, prices.nic)
    optics = 0
    for tier, count in parts.cables.items():
        length_m = parts.cable_m[tier]
        # A length of 0 means that the topology gives none. Such a cable is priced as fibre.
        if prices.copper and 0 < length_m <= prices.copper.reach:
            yield _item(f"{tier} copper cables, {length_m:g} m", "cable", count, prices.copper)
        else:
            name = f"{tier} fibres, {length_m:g} m" if length_m else f"{tier} fibres"
            yield _item(name, "cable", count, prices.fibre, extra=prices.fibre.per_metre * length_m)
            optics += 2 * count
    if optics:
        yield rated(f"optics, {speed}", "optic", optics, prices.optic)


def _item(
    part: str,
    kind: str,
    count: int,
    entry: Priced,
    power_w: float = 0.0,
    scale: float = 1.0,
    spare_ports: int | None = None,
    extra: float = 0.0,
) -> Item:
    price = entry.price * scale + extra
    return Item(
        part=part,
        kind=kind,
        count=count,
        unit_price=price,
        cost=count * price,
        power_w=count * power_w * scale,
        price_range=(entry.range[0] * scale + extra, entry.range[1] * scale + extra) if entry.range else None,
        spare_ports=spare_ports,
        scaled=scale != 1,
        source=entry.source,
    )
