"""`describe`: what a cluster is made of, and what its links add up to."""

from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from typing import Unpack

import numpy as np

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.options import PlotOptions, takes_options
from rackfabric.base.units import format_power, format_rate, format_size, format_time
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.cost.materials import Bill, bill_for, count_parts
from rackfabric.cost.prices import Prices, PriceSource, read_prices
from rackfabric.cost.tables import bill_table, cable_files, price_notes
from rackfabric.engine.planning.bounds import BandwidthBounds
from rackfabric.questions.audit import AuditFinding, audit, audit_in_words, audit_table
from rackfabric.questions.cluster_summary import (
    cluster_charts,
    setting_rows,
    settings_table,
    summary_of,
    where,
)
from rackfabric.routing.loads import summed_loads
from rackfabric.routing.recorder import LoadRecorder, Transfers
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.clos import tier_count
from rackfabric.topology.cluster import Cluster, as_cluster
from rackfabric.topology.wiring import SCALE_UP, TIERS
from rackfabric.view.answer import Answer, Columns
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted

_MOST_GRAPHML_LINKS = limits.MAX_WRITTEN_LINKS // 5  # in the file that `--out` writes unasked
_MOST_PARTS_NAMED = 4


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
    audit: list[AuditFinding] | None

    @property
    def rows(self) -> list[Row]:
        """One row of the single figures, with the bill's totals."""
        row = {key: value for key, value in vars(self).items() if not isinstance(value, dict | Bill)}
        del row["audit"]
        totals = ("cost", "power_w", "total_cost", "total_power_w")
        return [row | {key: self.materials and getattr(self.materials, key) for key in totals}]


@takes_options
def describe(
    cluster: Cluster,
    prices: PriceSource | None = None,
    planned: str | Path | None = None,
    **options: Unpack[PlotOptions],
) -> Description:
    """Return a cluster's parts, rates, latencies, cost and power.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    prices
        A file of your prices and watts, or its tables as a dict. By default the shipped, illustrative ones.
    planned
        A list of the cables as planned, with which the audit compares those of the cluster's fabric.
    **options
        `all_plots`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> describe(load_cluster("helios")).scale_up_bytes_per_s
    129600000000000.0
    """
    detail = Detail.for_python(options["all_plots"], as_cluster(cluster).gpus)
    return describe_cluster(cluster, prices, detail, planned)


def describe_cluster(
    cluster: Cluster, prices: PriceSource | None, detail: Detail, planned: str | Path | None = None
) -> Description:
    wiring, out, hbm = cluster.wiring, cluster.settings.scale_out, cluster.settings.gpu.hbm_capacity
    parts = count_parts(cluster)
    if parts is None and prices is not None:
        raise InputError("an imported graph has no bill of materials. Leave out the prices.")
    priced = read_prices(prices)
    materials = bill_for(parts, priced) if parts else None
    bounds, router = BandwidthBounds(cluster), Router(cluster)
    switches = {nodes.role: len(nodes) for nodes in wiring.nodes[1:] if nodes.role != "host"}
    is_one_direction = wiring.links.reverse >= np.arange(len(wiring.link_tier))
    cables = np.bincount(wiring.link_tier[is_one_direction], minlength=len(TIERS))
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
        audit=audit(cluster, planned),
    )
    return with_answer(found, _answer(cluster, found, priced, detail))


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
    if cluster.racks > 1:
        sends = cluster.wiring.gpus.owners[gpus] < cluster.racks // 2
    else:
        sends = gpus < cluster.gpus // 2
    if sends.all() or not sends.any():
        return None
    one_byte_a_pair = AllPairs.of(0, gpus, sends.astype(np.float64), (~sends).astype(np.float64))
    try:
        routed = summed_loads(router, one_byte_a_pair)
    except CutError:
        return None
    time_s = (routed.amounts / router.resources.capacity[routed.rows]).max()
    return float(sends.sum() * (~sends).sum() / time_s)


def graphml_text(cluster: Cluster) -> str:
    import networkx as nx

    file = BytesIO()
    nx.write_graphml_xml(cluster.graph, file, named_key_ids=True, edge_id_from_attribute="id")
    return file.getvalue().decode()


def _answer(cluster: Cluster, found: Description, prices: Prices, detail: Detail) -> Answer:
    settings, sources, bill = setting_rows(cluster), dict(cluster.topology.sources), found.materials
    flaws, rates = audit_table(found.audit or []), _rates_table(cluster, found)
    faults = _faults_table(cluster)
    tables = [flaws, rates, _parts_table(cluster, found), *([bill_table(bill)] if bill else []), faults]
    # The headline names a few faults, so their table leads only if it tells more.
    tells_more = len(cluster.faults) > 1 or any(len(fault.parts) > 1 for fault in cluster.faults)
    tables.append(settings_table(settings))
    tables.append(Table("Sources", ["key", "source"], list(sources.items())))
    return Answer(
        title=f"{counted(found.gpus, 'GPU')} in {where(cluster)}. {cluster.settings.description}".strip(),
        finding=_finding(cluster, found, prices) if found.audit is None else [audit_in_words(found.audit)],
        data=asdict(found) | {"figures": settings, "sources": sources},
        rows=found.rows,
        tables=[table for table in tables if table.rows],
        short_tables=[table for table in (flaws, rates, *([faults] if tells_more else [])) if table.rows],
        charts=detail.build(cluster_charts(cluster)),
        files=_files(cluster, prices) if detail.files else {},
        clusters=[summary_of(cluster, detail)],
        warnings=price_notes(bill.illustrative) if bill else [],
    )


def _files(cluster: Cluster, prices: Prices) -> dict[str, str | Columns]:
    is_small = len(cluster.link_health) <= _MOST_GRAPHML_LINKS
    graph = {"cluster.graphml": graphml_text(cluster)} if is_small else {}
    return {**graph, **cable_files("cables.csv", cluster, prices)}


def _finding(cluster: Cluster, found: Description, prices: Prices) -> list[str]:
    rates = f"{format_rate(found.scale_up_bytes_per_s / found.gpus)} of scale-up"
    if found.scale_out_bytes_per_s:
        rates += f" and {format_rate(found.scale_out_bytes_per_s / found.gpus)} of scale-out"
    sentences = [f"{'On average a' if cluster.faults else 'A'} GPU has {rates}, each way."]
    if bill := found.materials:
        cost, power = prices.money(bill.total_cost), format_power(bill.total_power_w)
        sentences.append(f"The cluster costs {cost} and draws {power}.")
    return sentences


def _rates_table(cluster: Cluster, found: Description) -> Table:
    settings, rows = cluster.settings, []
    noun = settings.domain_noun
    networks = [("scale-up", found.scale_up_bytes_per_s, settings.advertised.scale_up)]
    if settings.scale_out:
        networks.append(("scale-out", found.scale_out_bytes_per_s, settings.advertised.scale_out))
    for name, rate, advertised in networks:
        two_way = f"{format_rate(2 * rate)} two-way"
        if advertised:
            two_way += f" (the maker quotes {format_rate(advertised)} a {noun})"
        rows.append([f"{name}, one way", format_rate(rate), format_rate(rate / found.gpus), two_way])
    if found.bisection_bytes_per_s is not None:
        bisection = format_rate(found.bisection_bytes_per_s)
        rows.append(["bisection, one way", bisection, "", "first half to second, as routed"])
    if found.hbm_bytes:
        in_all = format_size(float(f"{found.hbm_bytes:.3g}"))
        rows.append(["HBM", in_all, format_size(settings.gpu.hbm_capacity or 0), ""])
    latencies_s = {f"in a {noun}": found.scale_up_latency_s, f"across {noun}s": found.scale_out_latency_s}
    rows += [
        [f"latency {name}", format_time(latency_s), "", "wires, NICs and switches; no software"]
        for name, latency_s in latencies_s.items()
        if latency_s is not None
    ]
    return Table("Raw rates", ["", "all GPUs", "each GPU", ""], rows)


def _parts_table(cluster: Cluster, found: Description) -> Table:
    out, title, rows = cluster.settings.scale_out, "Parts", [["GPUs", f"{found.gpus:,}"]]
    if out and out.gpus_per_nic > 1 and (parts := count_parts(cluster)):
        rows.append([f"NICs, each shared by {out.gpus_per_nic} GPUs", f"{parts.nics:,}"])
    rows += [[f"{role} switches", f"{count:,}"] for role, count in found.switches.items()]
    rows += [[f"{tier} cables", f"{count:,}"] for tier, count in found.cables.items()]
    if out:
        planes = counted(found.scale_out_planes, "plane")
        design = "as its file has it" if cluster.placed else f"{out.design}, {planes}"
        title += f": {design}, {counted(found.scale_out_tiers, 'tier')}"
    return Table(title, ["part", "count"], rows)


def _faults_table(cluster: Cluster) -> Table:
    rows = []
    for fault in cluster.faults:
        count = len(fault.parts)
        names = ", ".join(fault.parts.only(np.arange(count) < _MOST_PARTS_NAMED).names())
        if count > _MOST_PARTS_NAMED:
            names += ", ..."
        rows.append([fault.name, f"{fault.factor:.0%}", f"{count:,}", cluster.part_label(names)])
    return Table("Faults", ["asked for", "rate left", "parts", "which"], rows)
