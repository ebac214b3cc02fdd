"""The bill of materials: a cluster's parts and cables, their cost and power, and the cost of owning them.

Counting is separate from pricing, so that a study can be repriced without running any case again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, log
from typing import Any

import numpy as np

from rackfabric.base.arrays import Floats, distinct_pairs, ratio, sum_by
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import fold_key
from rackfabric.base.units import DAY_S
from rackfabric.cost.prices import Powered, Priced, Prices, Rated
from rackfabric.topology.clos import hall_legs_m, tier_count
from rackfabric.topology.clos_sizing import size_plane
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.settings import ScaleOut
from rackfabric.topology.wiring import BETWEEN_HALLS, NIC, TIERS

COPPER, ACTIVE_COPPER, FIBRE = "copper cable", "active copper cable", "fibre"
_INSIDE_A_RACK_M = 2.0
_TO_THE_TRAY_AND_BACK_M = 3.0
_JOULES_IN_A_KWH = 3.6e6


@dataclass(frozen=True)
class Inventory:
    """The parts to buy, including any that have failed.

    Ports and cables are physical ones: a NIC broken out into four lanes still has one port and one cable.
    """

    topology: str
    domain_noun: str
    gpus: int
    tiers: int
    nics: int
    port_bytes_per_s: float
    switch_ports: int
    switches: dict[str, int]
    spare_ports: dict[str, int]
    cables: dict[str, int]
    lengths: list[tuple[str, float, int]]  # a tier, a length in metres, and its cables of that length


@dataclass(frozen=True)
class Item:
    """One line of the bill. `cost` and `power_w` are for all `count` parts.

    It is `scaled` if the prices have no entry of its speed, and the nearest was scaled by speed.
    Parts of one `stock_name` can stand in for each other: a leaf switch can be reused as a spine.
    """

    part: str
    kind: str
    count: int
    unit_price: float
    cost: float
    power_w: float = 0.0
    price_range: tuple[float, float] | None = None
    spare_ports: int | None = None
    scaled: bool = False
    source: str = ""
    stock_name: str = ""


_Line = tuple[Item, Priced]  # with the entry of the prices that it is billed from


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
        return Inventory(
            cluster.name, cluster.settings.domain_noun, cluster.gpus, 0, 0, 0.0, 0, {}, {}, {}, []
        )
    bundles, lanes = wiring.bundles, out.ports_per_nic
    ports_used = np.ceil(np.bincount(bundles.source, bundles.link_count, wiring.node_count) / lanes)
    roles = [nodes for nodes in wiring.nodes if nodes.owner == "plane"]
    # In Slurm's files one switch may stand for a whole tier, and then takes several real ones.
    chassis = np.maximum(np.ceil(ports_used / out.switch_ports), 1)
    spans = {nodes.role: slice(nodes.first, nodes.first + len(nodes)) for nodes in roles}
    cabled = (bundles.tier >= NIC) & (bundles.link_count > 0)
    lengths_m, length = np.unique(cable_lengths_m(cluster)[cabled], return_inverse=True)
    tiers, length, kind = distinct_pairs(bundles.tier[cabled], length)
    counts = np.ceil(np.bincount(kind, bundles.link_count[cabled]) / 2 / lanes).astype(np.int64)
    return Inventory(
        topology=cluster.name,
        domain_noun=cluster.settings.domain_noun,
        gpus=cluster.gpus,
        tiers=tier_count(wiring.scale_out),
        nics=int(np.count_nonzero(wiring.link_tier == NIC)) // 2 // lanes,
        port_bytes_per_s=out.nic_rate,
        switch_ports=out.switch_ports,
        switches={role: int(chassis[span].sum()) for role, span in spans.items()},
        spare_ports={
            role: int((chassis * out.switch_ports - ports_used)[span].sum()) for role, span in spans.items()
        },
        cables={TIERS[tier]: int(counts[tiers == tier].sum()) for tier in np.unique(tiers)},
        lengths=[
            (TIERS[t], float(lengths_m[m]), int(n)) for t, m, n in zip(tiers, length, counts, strict=True)
        ],
    )


def cable_lengths_m(cluster: Cluster) -> Floats:
    """Return the length of each bundle's cables. It is 0 for scale-up, and where the topology gives none."""
    out, halls, bundles = cluster.settings.scale_out, cluster.settings.halls, cluster.wiring.bundles
    assert out is not None
    by_tier = 0.0, out.nic_cable, out.spine_cable, out.core_cable, out.spine_cable, out.core_cable, 0.0
    lengths_m = _on_the_floor_m(cluster, out) if halls.racks_per_row else np.array(by_tier)[bundles.tier]
    if halls.count > 1:
        is_long = bundles.tier == BETWEEN_HALLS
        top = np.minimum(bundles.source[is_long], bundles.target[is_long])
        tops = cluster.wiring.nodes_holding(int(top[0]))
        hall = (top - tops.first) * out.plane_count * halls.count // len(tops) % halls.count
        lengths_m[is_long] = np.array(hall_legs_m(out, halls))[hall]
    return lengths_m


def _on_the_floor_m(cluster: Cluster, out: ScaleOut) -> Floats:
    """Return the lengths on a simple floor plan.

    Racks stand in rows. A leaf stands at the middle of the racks that it serves. Spines, and then cores,
    stand along rows of their own at the head of the hall.
    """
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
        slots = cluster.settings.rack.gpus // out.gpus_per_nic
        leaves = size_plane(out, halls, cluster.racks, slots).leaves(hall_racks)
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


def bill_for(parts: Inventory, prices: Prices) -> Bill:
    *network, racks = (item for item, _ in _lines(parts, prices))
    cost, power_w = sum(item.cost for item in network), sum(item.power_w for item in network)
    totals = cost + racks.cost, power_w + racks.power_w
    return Bill([*network, racks], float(cost), float(power_w), *totals, prices.currency, prices.illustrative)


def entries_used(parts: Inventory, prices: Prices) -> list[Priced]:
    """Return the entries of the prices from which these parts are billed."""
    return [entry for _, entry in _lines(parts, prices)]


def _lines(parts: Inventory, prices: Prices) -> Iterator[_Line]:
    if parts.nics:
        yield from _network(parts, prices)
    systems = {fold_key(name): entry for name, entry in prices.systems.items()}
    gpu = systems.get(fold_key(parts.topology), prices.gpu)
    yield _line(
        f"GPUs, with their {parts.domain_noun}s and scale-up network",
        "gpu",
        parts.gpus,
        gpu,
        stock_name="GPUs",
    )


def _network(parts: Inventory, prices: Prices) -> Iterator[_Line]:
    rate, speed = parts.port_bytes_per_s, f"{parts.port_bytes_per_s * 8 / 1e9:g}G"

    def nearest(entries: Sequence[Rated], ports: int = 1) -> tuple[Rated, float]:
        """Return the entry of the nearest speed, and the factor that scales it to the part's."""
        entry = min(
            entries, key=lambda entry: (abs(log(ports * rate / entry.bytes_per_s)), entry.rate != rate)
        )
        return entry, ports * rate / entry.bytes_per_s

    name, switch = f"switches, {parts.switch_ports} x {speed}", nearest(prices.switch, parts.switch_ports)
    for role, count in parts.switches.items():
        yield _line(
            f"{role} {name}", "switch", count, *switch, stock_name=name, spare_ports=parts.spare_ports[role]
        )
    yield _line(f"NICs, {speed}", "nic", parts.nics, *nearest(prices.nic))
    counts_by_length: dict[tuple[str, str], dict[float, int]] = defaultdict(dict)
    optics: Counter[float] = Counter()
    for tier, length_m, count in parts.lengths:
        kind = cable_kind(length_m, prices)
        counts_by_length[tier, kind][length_m] = count
        if kind == FIBRE:
            optics[optic_reach_m(length_m, prices)] += 2 * count
    for (tier, kind), counts in counts_by_length.items():
        yield _cables(f"{tier} {kind}s", kind, counts, prices)
    for reach_m, count in sorted(optics.items()):
        entries = [entry for entry in prices.optic if (entry.reach or inf) == reach_m]
        yield _line(f"optics, {speed} {entries[0].name}".strip(), "optic", count, *nearest(entries))


def cable_kind(length_m: float, prices: Prices) -> str:
    """Return the first of copper, active copper and fibre that reaches this far. 0 is an unknown length."""
    for kind, entry in ((COPPER, prices.copper), (ACTIVE_COPPER, prices.active_copper)):
        if entry and 0 < length_m <= entry.reach:
            return kind
    return FIBRE


def optic_reach_m(length_m: float, prices: Prices) -> float:
    """Return the reach of the shortest-reach optic that can drive this length of fibre."""
    reaches_m = [entry.reach or inf for entry in prices.optic]
    if length_m > max(reaches_m):
        raise InputError(
            f"no optic in the prices reaches {length_m / 1000:g} km. Add an [[optic]] with that `reach`."
        )
    return min(reach_m for reach_m in reaches_m if reach_m >= length_m)


def _cables(name: str, kind: str, counts: dict[float, int], prices: Prices) -> _Line:
    count, shortest_m, longest_m = sum(counts.values()), min(counts), max(counts)
    lengths = f"{shortest_m:g}" if shortest_m == longest_m else f"{shortest_m:g} to {longest_m:g}"
    part = f"{name}, {lengths} m" if longest_m else name
    if copper := {COPPER: prices.copper, ACTIVE_COPPER: prices.active_copper}.get(kind):
        return _line(part, "cable", count, copper, stock_name=name)
    mean_m = sum(length_m * n for length_m, n in counts.items()) / count
    return _line(part, "cable", count, prices.fibre, stock_name=name, extra=prices.fibre.per_metre * mean_m)


def _line(
    part: str,
    kind: str,
    count: int,
    entry: Priced,
    scale: float = 1.0,
    *,
    stock_name: str = "",
    spare_ports: int | None = None,
    extra: float = 0.0,
) -> _Line:
    price = entry.price * scale + extra
    item = Item(
        part=part,
        kind=kind,
        count=count,
        unit_price=price,
        cost=count * price,
        power_w=count * entry.power * scale if isinstance(entry, Powered) else 0.0,
        price_range=(entry.range[0] * scale + extra, entry.range[1] * scale + extra) if entry.range else None,
        spare_ports=spare_ports,
        scaled=scale != 1,
        source=entry.source,
        stock_name=stock_name or part,
    )
    return item, entry


def ownership_cost(bill: Bill, prices: Prices) -> float:
    """Return the purchase, and the site's electricity at full power for the whole life."""
    own = prices.ownership
    kwh = bill.total_power_w * own.pue * own.life / _JOULES_IN_A_KWH
    return bill.total_cost + kwh * own.electricity_per_kwh


def token_figures(
    bill: Bill | None, prices: Prices, job: Mapping[str, Any], share: float, training_tokens: float | None
) -> dict[str, float]:
    """Return what a model's tokens cost, if the job with these figures bears a `share` of the cluster."""
    if bill is None or not (tokens_per_s := job.get("tokens_per_s")):
        return {}
    cost_per_token = share * ownership_cost(bill, prices) / prices.ownership.life / tokens_per_s
    figures = {"cost_per_million_tokens": 1e6 * cost_per_token}
    if bill.total_power_w:
        figures["tokens_per_joule"] = tokens_per_s / (share * bill.total_power_w)
    if training_tokens and "step_time_s" in job:
        figures["training_days"] = training_tokens / tokens_per_s / DAY_S
        figures["training_cost"] = training_tokens * cost_per_token
    return figures
