"""Cost as tables: the bill of materials, the prices behind it, and the list of cables to install."""

from collections.abc import Collection
from functools import partial
from math import inf

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import expand
from rackfabric.base.units import format_power, format_time
from rackfabric.cost.materials import FIBRE, Bill, Item, cable_kind, cable_lengths_m, optic_reach_m
from rackfabric.cost.prices import Powered, Priced, Prices, Rated, format_money
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import NIC, TIERS
from rackfabric.view.answer import Columns
from rackfabric.view.table import Table


def bill_table(bill: Bill, title: str = "Bill of materials") -> Table:
    money = partial(format_money, currency=bill.currency)

    def line(item: Item) -> list[str]:
        spare = "" if item.spare_ports is None else f"{item.spare_ports:,}"
        power = format_power(item.power_w) if item.power_w else ""
        each = money(item.unit_price)
        if item.scaled:
            each += " (scaled)"
        return [item.part, f"{item.count:,}", spare, each, money(item.cost), power]

    def total(name: str, cost: float, power_w: float) -> list[str]:
        return [name, "", "", "", money(cost), format_power(power_w)]

    *network, racks = bill.items
    rows = [
        *map(line, network),
        total("the scale-out network", bill.cost, bill.power_w),
        line(racks),
        total("the whole cluster", bill.total_cost, bill.total_power_w),
    ]
    columns = ["part", "count", "spare ports", "each", "cost", "power"]
    if bill.illustrative:
        title += " (illustrative prices and watts)"
    return Table(title, columns, rows)


def prices_table(prices: Prices, used: Collection[Priced] = ()) -> Table:
    """List the prices, or only those `used` if any are given."""

    def speed(entry: Rated) -> str:
        return f"{entry.rate * 8 / 1e9:g}G"

    entries: dict[str, Priced | None] = {
        "GPU, with its share of a rack or server": prices.gpu,
        **{f"GPU of {name}": entry for name, entry in prices.systems.items()},
        **{f"switch, {entry.ports} x {speed(entry)}": entry for entry in prices.switch},
        **{f"NIC, {speed(entry)}": entry for entry in prices.nic},
        **{
            f"optic, {speed(entry)} {entry.name}".strip()
            + (f", to {entry.reach:g} m" if entry.reach else ""): entry
            for entry in prices.optic
        },
        f"fibre, and {prices.money(prices.fibre.per_metre)} a metre": prices.fibre,
        "copper cable": prices.copper,
        "active copper cable": prices.active_copper,
    }
    rows = [
        [
            name,
            prices.money(entry.price),
            " to ".join(map(prices.money, entry.range or ())),
            format_power(entry.power) if isinstance(entry, Powered) and entry.power else "",
            entry.source,
        ]
        for name, entry in entries.items()
        if entry and (not used or entry in used)
    ]
    ownership = prices.ownership
    terms = f"a life of {format_time(ownership.life)}, and a PUE of {ownership.pue:g}"
    rows.append(["a kWh of electricity", prices.money(ownership.electricity_per_kwh), "", "", terms])
    title = "Prices and watts, all illustrative" if prices.illustrative else "Prices and watts"
    return Table(title, ["part", "price", "range", "power", "source"], rows)


def price_notes(illustrative: bool) -> list[str]:
    advice = "Prices and watts are illustrative. `rackfabric init prices` writes a file for your own quotes."
    return [advice] if illustrative else []


def cable_files(name: str, cluster: Cluster, prices: Prices) -> dict[str, Columns]:
    """Return the list of cables as the file `name`, unless it is empty or too long for a spreadsheet."""
    links = np.count_nonzero(cluster.wiring.link_tier >= NIC)
    has_list = cluster.topology.graph is None and 0 < links <= 2 * limits.MAX_WRITTEN_LINKS
    return {name: cable_columns(cluster, prices)} if has_list else {}


def cable_columns(cluster: Cluster, prices: Prices) -> Columns:
    """List each scale-out cable or, where ports are split, each lane. `name` is the one for --fail."""
    wiring, bundles, lanes = cluster.wiring, cluster.wiring.bundles, cluster.wiring.ports_per_nic
    link = np.flatnonzero(wiring.link_tier >= NIC)
    source, target = (end[wiring.links.bundle[link]] for end in (bundles.source, bundles.target))
    # A switch's ports are numbered from its downlinks on.
    port = np.zeros(len(wiring.link_tier), np.int64)
    port[link[np.lexsort((target, source))]] = expand(np.bincount(source))[1]
    is_up = source < target
    if (out := cluster.settings.scale_out) and out.built_for_racks:
        # Uplinks take the last ports, so that they stay where they are as downlinks are added.
        port[link[is_up]] += out.radix - np.bincount(source)[source[is_up]]
    link, lower, upper = link[is_up], source[is_up].tolist(), target[is_up].tolist()
    names, tiers = wiring.link_names(link), wiring.link_tier[link].tolist()
    lengths_m = cable_lengths_m(cluster)[wiring.links.bundle[link]].tolist()
    kinds = {length_m: _cable_in_words(length_m, prices) for length_m in set(lengths_m)}

    def switch_port(number: int) -> str:
        return f"port{number}" if lanes == 1 else f"port{number // lanes}/lane{number % lanes}"

    def nic_port(name: str, gpu: int) -> str:
        return name.removeprefix(wiring.nic_users_name(gpu)).partition("/")[2]

    return {
        "from": [wiring.node_names[node] for node in lower],
        "from_port": [
            nic_port(name, node) if tier == NIC else switch_port(number)
            for name, node, tier, number in zip(names, lower, tiers, port[link].tolist(), strict=True)
        ],
        "to": [wiring.node_names[node] for node in upper],
        "to_port": list(map(switch_port, port[wiring.links.reverse[link]].tolist())),
        "tier": [TIERS[tier] for tier in tiers],
        "length_m": lengths_m,
        "kind": [kinds[length_m] for length_m in lengths_m],
        "name": names,
    }


def _cable_in_words(length_m: float, prices: Prices) -> str:
    if (kind := cable_kind(length_m, prices)) != FIBRE:
        return kind
    reach_m = optic_reach_m(length_m, prices)
    return kind if reach_m == inf else f"fibre with optics for {reach_m:g} m"
