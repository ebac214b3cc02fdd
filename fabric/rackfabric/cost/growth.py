"""What a cluster that grows in phases must buy, which cables it must move, and which parts are left over."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.cost.materials import Bill, Item
from rackfabric.cost.prices import Prices
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import NIC, TIERS


@dataclass(frozen=True)
class Growth:
    """One phase. `bill` holds all that has been spent so far, and `spend` is this phase's part of that.

    `stranded` parts were bought earlier and are unused now. `moved` counts the replugged cables by tier.
    """

    bill: Bill
    spend: float
    bought: dict[str, int]
    stranded: dict[str, int]
    stranded_cost: float
    moved: dict[str, int]


def grow(bills: Sequence[Bill], moved: Sequence[dict[str, int]], prices: Prices) -> Iterator[Growth]:
    """Yield each phase, from the bill of what it has installed, and the cables that moved for it."""
    stock, last_seen, spent, moves = Counter[str](), dict[str, Item](), 0.0, 0
    for bill, own_moves in zip(bills, moved, strict=True):
        needed = Counter[str]()
        for item in bill.items:
            needed[item.stock_name] += item.count
            last_seen[item.stock_name] = item
        bought, stranded = needed - stock, stock - needed
        stock, moves = stock | needed, moves + sum(own_moves.values())
        idle = [_idle(f"stranded {name}", last_seen[name], count) for name, count in stranded.items()]
        each = prices.ownership.cable_move
        labour = Item("moves of cables", "labour", moves, unit_price=each, cost=moves * each)
        more = [*idle, labour] if moves else idle
        extra = sum(item.cost for item in more)
        whole = replace(
            bill,
            items=[*bill.items[:-1], *more, bill.items[-1]],
            cost=bill.cost + extra,
            total_cost=bill.total_cost + extra,
        )
        stranded_cost = float(sum(item.cost for item in idle))
        yield Growth(whole, whole.total_cost - spent, dict(bought), dict(stranded), stranded_cost, own_moves)
        spent = whole.total_cost


def _idle(name: str, item: Item, count: int) -> Item:
    return replace(item, part=name, count=count, cost=count * item.unit_price, power_w=0.0, spare_ports=None)


def moved_cables(before: Cluster, after: Cluster) -> dict[str, int]:
    """Count, by tier, the cables that no longer join the same two devices once a cluster has grown.

    Racks keep their places in their halls. Tier by tier, each switch takes the new role that keeps most of
    its cables. All planes are the same, so only one is counted.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.sparse import csr_array

    out = after.settings.scale_out
    if out is None:
        return {}
    old, new = before.wiring, after.wiring
    (source, target, count, tier), (new_source, new_target, new_count, _) = map(
        _plane_cables, (before, after)
    )
    cables = csr_array((new_count, (new_source, new_target)), shape=(new.node_count,) * 2)
    becomes = np.full(old.node_count, -1)  # each old node's number in the new wiring
    added_to_a_hall = (after.gpus - before.gpus) // after.settings.halls.count
    becomes[: before.gpus] = np.arange(before.gpus) + before.hall * added_to_a_hall
    for switches in old.nodes:
        if switches.owner != "plane" or (roles := new.role(switches.role)) is None:
            continue
        before_count, after_count = (int(np.count_nonzero(nodes.owners == 0)) for nodes in (switches, roles))
        if out.built_for_racks and switches.role != "leaf":  # Upper tiers are whole from the start.
            becomes[switches.first : switches.first + before_count] = roles.first + np.arange(before_count)
            continue
        row = target - switches.first
        below = (row >= 0) & (row < before_count) & (becomes[source] >= 0)
        downlinks = csr_array(
            (count[below], (row[below], becomes[source[below]])), shape=(before_count, new.node_count)
        )
        in_common = (downlinks @ cables[:, roles.first : roles.first + after_count]).toarray()
        rows, columns = linear_sum_assignment(in_common, maximize=True)
        becomes[switches.first + rows] = roles.first + columns
    ends = np.sort([becomes[source], becomes[target]], axis=0)
    kept = np.minimum(cables[np.maximum(ends[0], 0), np.maximum(ends[1], 0)], count) * (ends[0] >= 0)
    moved = np.ceil(np.bincount(tier, count - kept) * out.plane_count / out.ports_per_nic)
    return {name: int(number) for name, number in zip(TIERS, moved, strict=False) if number}


def _plane_cables(cluster: Cluster) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the lower end, upper end, number and tier of the bundles of plane 0."""
    wiring, bundles = cluster.wiring, cluster.wiring.bundles
    owner = np.concatenate([nodes.owners for nodes in wiring.nodes])
    own = (bundles.tier >= NIC) & (bundles.source < bundles.target) & (owner[bundles.target] == 0)
    own &= bundles.link_count > 0
    return bundles.source[own], bundles.target[own], bundles.link_count[own], bundles.tier[own]
