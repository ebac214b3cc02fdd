"""What a cluster is made of, and what its links add up to."""

from dataclasses import dataclass

import numpy as np

from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.cost.materials import Bill, bill_for, count_parts
from rackfabric.cost.prices import PriceSource, read_prices
from rackfabric.engine.bounds import BandwidthBounds
from rackfabric.questions.audit import Finding, audit
from rackfabric.results import Result, Row, with_source
from rackfabric.routing.loads import summed_loads
from rackfabric.routing.recorder import LoadRecorder, Transfers
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.clos import tier_count
from rackfabric.topology.cluster import Cluster, ClusterRecipe, as_cluster
from rackfabric.topology.wiring import SCALE_UP, TIERS


@dataclass(frozen=True)
class Description(Result):
    """Rates are raw, for one direction, summed over all GPUs, and less any fault.

    `bisection_bytes_per_s` is what the first half of the GPUs can send to the second, every pair alike,
    as routed; with several racks the halves are whole racks. The latencies are the wires' alone, from
    GPU 0 to the last of its rack and to the last of all. These three are None where there is no such path.
    `materials` is the bill, with cost and power; an imported graph has none. `audit` lists the flaws of a
    real fabric whose file has its cables.
    """

    topology: str
    racks: int
    gpus: int
    hbm_bytes: float | None
    scale_up_bytes_per_s: float
    scale_out_bytes_per_s: float
    scale_up_switches: int
    scale_out_switches: int
    scale_out_tiers: int
    scale_out_planes: int
    switches: dict[str, int]
    cables: dict[str, int]
    bisection_bytes_per_s: float | None
    scale_up_latency_s: float | None
    scale_out_latency_s: float | None
    materials: Bill | None
    audit: list[Finding] | None = None

    @property
    def rows(self) -> list[Row]:
        """One row of the single figures, with the bill's totals."""
        row = {
            key: value
            for key, value in vars(self).items()
            if not isinstance(value, dict | Bill) and key != "audit"
        }
        totals = ("cost", "power_w", "total_cost", "total_power_w")
        return [row | {key: self.materials and getattr(self.materials, key) for key in totals}]


def describe(cluster: Cluster, prices: PriceSource | None = None) -> Description:
    """Return a cluster's parts, rates, latencies, cost and power.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    prices
        A file of your prices and watts, or its tables as a dict. By default the shipped, illustrative ones.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> describe(load_cluster("helios")).scale_up_bytes_per_s
    129600000000000.0
    """
    cluster = as_cluster(cluster)
    wiring, out, hbm = cluster.wiring, cluster.settings.scale_out, cluster.settings.gpu.hbm_capacity
    parts = count_parts(cluster)
    if parts is None and prices is not None:
        raise InputError("an imported graph has no bill of materials. Leave out the prices.")
    priced = read_prices(prices)
    materials = bill_for(parts, priced) if parts else None
    bounds, router = BandwidthBounds(cluster), Router(cluster)
    switches = {nodes.role: len(nodes) for nodes in wiring.nodes[1:] if nodes.role != "host"}
    one_way = wiring.links.reverse >= np.arange(len(wiring.link_tier))
    cables = np.bincount(wiring.link_tier[one_way], minlength=len(TIERS))
    last_in_rack = int(np.flatnonzero(wiring.gpus.owners == 0)[-1])
    found = Description(
        topology=cluster.name,
        racks=cluster.racks,
        gpus=cluster.gpus,
        hbm_bytes=hbm * int(np.count_nonzero(cluster.compute_health.whole())) if hbm else None,
        scale_up_bytes_per_s=float(bounds.scale_up.whole()[:, 0].sum()),
        scale_out_bytes_per_s=float(bounds.nics.whole()[:, 0].sum()),
        scale_up_switches=switches.get("switch", 0),
        scale_out_switches=sum(len(nodes) for nodes in wiring.nodes if nodes.owner == "plane"),
        scale_out_tiers=tier_count(wiring.scale_out),
        scale_out_planes=out.plane_count if out else 0,
        switches={TIERS[SCALE_UP] if role == "switch" else role: n for role, n in switches.items() if n},
        cables={tier: int(count) for tier, count in zip(TIERS, cables, strict=True) if count},
        bisection_bytes_per_s=_bisection(router),
        scale_up_latency_s=_latency_s(router, last_in_rack),
        scale_out_latency_s=_latency_s(router, cluster.gpus - 1) if cluster.racks > 1 else None,
        materials=materials,
        audit=audit(cluster),
    )
    return with_source(found, (ClusterRecipe(cluster), priced))


def _latency_s(router: Router, target: int) -> float | None:
    recorder = LoadRecorder(router.resources.count)
    try:
        router.route(Transfers.of(Pairs.of(0, target, 1.0)), recorder)
    except CutError:
        return None
    return float(recorder.latency_s.max()) if target else None


def _bisection(router: Router) -> float | None:
    cluster = router.cluster
    gpus = np.flatnonzero(cluster.compute_health.whole())
    first = (
        cluster.wiring.gpus.owners[gpus] < cluster.racks // 2
        if cluster.racks > 1
        else gpus < cluster.gpus // 2
    )
    if first.all() or not first.any():
        return None
    try:
        halves = AllPairs.of(0, gpus, first.astype(np.float64), (~first).astype(np.float64))
        routed = summed_loads(router, halves)
    except CutError:
        return None
    return float(
        first.sum() * (~first).sum() / (routed.amounts / router.resources.capacity[routed.rows]).max()
    )
