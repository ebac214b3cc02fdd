"""A cluster's description as an answer."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base import limits
from rackfabric.base.files.write import replacing
from rackfabric.base.units import format_power, format_rate, format_size, format_time
from rackfabric.cost.materials import count_parts
from rackfabric.cost.prices import Prices
from rackfabric.present.answer import Answer, Table, counted, drawn_by
from rackfabric.present.assumptions import figure_rows, figures_table
from rackfabric.present.cables import cable_files
from rackfabric.present.materials import bill_table, price_notes
from rackfabric.questions.audit import SIZE
from rackfabric.questions.describe import Description
from rackfabric.results import source_of
from rackfabric.topology.audit import UNNAMED
from rackfabric.topology.cluster import Cluster

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def where(cluster: Cluster) -> str:
    return cluster.name if cluster.topology.graph else f"{counted(cluster.racks, 'rack')} of {cluster.name}"


def cluster_figures(cluster: Cluster) -> dict[str, Callable[[], "Figure"]]:
    figures = {"cluster": drawn_by("drawing", "draw_cluster", cluster)}
    if cluster.gpus > 1:
        figures["pairs"] = drawn_by("links", "pair_maps", cluster)
    return figures


def write_graphml(cluster: Cluster, path: Path) -> None:
    import networkx as nx

    graph = cluster.graph
    with replacing(path) as partial_file:
        nx.write_graphml_xml(graph, partial_file, named_key_ids=True, edge_id_from_attribute="id")


def describe_answer(found: Description) -> Answer:
    recipe, prices = source_of(found)
    cluster: Cluster = recipe.cluster()
    data = asdict(found) | found.rows[0]
    sources = Table(
        "Sources", ["key", "source"], [list(source) for source in cluster.topology.sources.items()]
    )
    tables = [
        _audit(found),
        _rates(cluster, found),
        _parts(cluster, found),
        *([bill_table(found.materials)] if found.materials else []),
        _faults(cluster),
        figures_table(cluster, "Where each figure comes from"),
        sources,
    ]
    small = len(cluster.link_health) <= limits.MAX_WRITTEN_LINKS // 5
    return Answer(
        title=f"{counted(found.gpus, 'GPU')} in {where(cluster)}. {cluster.settings.description}".strip(),
        finding=_audit_in_words(found) or _in_words(found, prices),
        short=[table for table in (_audit(found), _rates(cluster, found), _faults(cluster)) if table.rows],
        data=data | {"figures": figure_rows(cluster), "sources": dict(cluster.topology.sources)},
        rows=found.rows,
        tables=[table for table in tables if table.rows],
        figures=cluster_figures(cluster),
        files=({"cluster.graphml": partial(write_graphml, cluster)} if small else {})
        | cable_files("cables.csv", cluster, prices),
        clusters=[cluster],
        warnings=price_notes(bool(found.materials and found.materials.illustrative)),
    )


def _audit(found: Description) -> Table:
    def cost(share: float | None, kind: str) -> str:
        return (
            "left out"
            if kind == UNNAMED
            else "cannot run"
            if share is None
            else f"{round(share, 3) + 0:+.1%}"
        )

    rows = [
        [
            f.kind,
            f"{f.count:,}",
            cost(f.all_reduce_cost, f.kind),
            cost(f.all_to_all_cost, f.kind),
            "".join(f.where[:1]),
        ]
        for f in found.audit or ()
    ]
    title = f"The fabric's flaws, and the time that each kind adds at {SIZE}"
    return Table(title, ["flaw", "count", "all-reduce", "all-to-all", "such as"], rows)


def _in_words(found: Description, prices: Prices) -> str:
    text = f"A GPU has {format_rate(found.scale_up_bytes_per_s / found.gpus)} of scale-up"
    text += f" and {format_rate(found.scale_out_bytes_per_s / found.gpus)} of scale-out" * bool(
        found.scale_out_bytes_per_s
    )
    if (bill := found.materials) is None:
        return f"{text}, each way."
    return (
        f"{text}, each way. The cluster costs {prices.money(bill.total_cost)} and draws "
        f"{format_power(bill.total_power_w)}."
    )


def _audit_in_words(found: Description) -> str:
    if found.audit is None:
        return ""
    flaws = [f"{finding.count:,} {finding.kind}" for finding in found.audit if finding.where]
    return (
        f"The fabric has {', '.join(flaws)}." if flaws else "The fabric has no missing, slow or stray cable."
    )


def _rates(cluster: Cluster, found: Description) -> Table:
    def two_way(rate: float, advertised: float | None) -> str:
        quoted = f" (the maker quotes {format_rate(advertised)} a rack)" if advertised else ""
        return f"{format_rate(2 * rate)} two-way{quoted}"

    settings, rows = cluster.settings, []
    networks = [("scale-up", found.scale_up_bytes_per_s, settings.advertised.scale_up)]
    if settings.scale_out:
        networks.append(("scale-out", found.scale_out_bytes_per_s, settings.advertised.scale_out))
    for name, rate, advertised in networks:
        rows.append(
            [f"{name}, one way", format_rate(rate), format_rate(rate / found.gpus), two_way(rate, advertised)]
        )
    if found.bisection_bytes_per_s is not None:
        rows.append(
            [
                "bisection, one way",
                format_rate(found.bisection_bytes_per_s),
                "",
                "first half to second, as routed",
            ]
        )
    if found.hbm_bytes:
        rows.append(
            [
                "HBM",
                format_size(float(f"{found.hbm_bytes:.3g}")),
                format_size(settings.gpu.hbm_capacity or 0),
                "",
            ]
        )
    for name, latency_s in (
        ("in a rack", found.scale_up_latency_s),
        ("across racks", found.scale_out_latency_s),
    ):
        if latency_s is not None:
            rows.append(
                [f"latency {name}", format_time(latency_s), "", "wires, NICs and switches; no software"]
            )
    return Table("Raw rates", ["", "all GPUs", "each GPU", ""], rows)


def _parts(cluster: Cluster, found: Description) -> Table:
    rows = [["GPUs", f"{found.gpus:,}"]]
    rows += [[f"{role} switches", f"{count:,}"] for role, count in found.switches.items()]
    rows += [[f"{tier} cables", f"{count:,}"] for tier, count in found.cables.items()]
    out = cluster.settings.scale_out
    if out and out.gpus_per_nic > 1 and (parts := count_parts(cluster)):
        rows.insert(1, [f"NICs, each shared by {out.gpus_per_nic} GPUs", f"{parts.nics:,}"])
    planes = counted(found.scale_out_planes, "plane")
    design = (
        f": {'as its file has it' if cluster.placed else f'{out.design}, {planes}'}, "
        f"{counted(found.scale_out_tiers, 'tier')}"
        if out
        else ""
    )
    return Table(f"Parts{design}", ["part", "count"], rows)


def _faults(cluster: Cluster) -> Table:
    rows = []
    for fault in cluster.faults:
        count = len(fault.parts)
        names = ", ".join(fault.parts.only(np.arange(count) < 4).names())
        rows.append(
            [fault.name, f"{fault.factor:.0%}", f"{count:,}", f"{names}, ..." if count > 4 else names]
        )
    return Table("Faults", ["asked for", "rate left", "parts", "which"], rows)
