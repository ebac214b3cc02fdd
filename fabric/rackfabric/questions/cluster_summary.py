"""What any answer tells about the cluster that was simulated: its name, caveats, settings and charts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from rackfabric.library.interface import library_of
from rackfabric.questions.details.drawing import cluster_chart, pairs_chart
from rackfabric.questions.what_if import faults_in_words
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import is_label
from rackfabric.topology.settings import figure_kind
from rackfabric.view.answer import ClusterSummary
from rackfabric.view.chart import Chart
from rackfabric.view.detail import Detail
from rackfabric.view.table import Row, Table

_SETTINGS = {
    "gpu.collective_share": "compute lost to collectives",
    "gpu.graph_launch": "launch time in a graph",
    "gpu.kernel_launch": "launch time of a kernel",
    "gpu.serving_hbm_efficiency": "HBM efficiency in serving",
    "gpu.tensor_overlap": "overlap of tensor-parallel transfers",
    "library.launch": "launch time of a collective",
    "library.ramp": "ramp-up of a transfer",
    "library.two_network_efficiency": "efficiency on both networks at once",
    "scale_out.cable_latency_per_metre": "cable latency for each metre",
    "scale_out.nic_latency": "NIC latency",
    "scale_out.nic_rate": "NIC rate",
    "scale_up.host_rate": "PCIe rate to the host",
}
_SPELLINGS = {
    "scale up": "scale-up",
    "scale out": "scale-out",
    "low latency": "low-latency",
    "in switch": "in-switch",
    "matmul": "matrix multiply",
    "hbm": "HBM",
    "fp4": "FP4",
    "flops": "FLOPS",
    "ll128": "LL128",
    "nic": "NIC",
}
_SETTING_COLUMNS = ("setting", "value", "status", "source")
# A program may ask many questions of one cluster, and these charts are the same in every answer.
_CACHED_CHARTS: WeakKeyDictionary[Cluster, dict[Callable[[Cluster], Chart], Chart]] = WeakKeyDictionary()


def setting_in_words(key: str) -> str:
    """Return `scale_up.link_rate` as "scale-up link rate". Anything but a dotted key stays as it is."""
    if key in _SETTINGS or "." not in key:
        return _SETTINGS.get(key, key)
    words = key.removeprefix("library.").removeprefix("gpu.").replace(".", " ").replace("_", " ")
    for plain, written in _SPELLINGS.items():
        words = re.sub(rf"\b{plain}\b", written, words)
    return f"{words} time" if key.endswith(("_step", "_message")) else words


def where(cluster: Cluster) -> str:
    """Return the cluster as it stands in a title, such as "16 racks of helios"."""
    return cluster.name if cluster.topology.graph else f"{cluster.racks_in_words} of {cluster.name}"


def cluster_charts(cluster: Cluster) -> dict[str, Callable[[], Chart]]:
    """Return the charts of the cluster itself, for `Detail.build`."""
    charts: dict[str, Callable[[], Chart]] = {"cluster": partial(_cached, cluster_chart, cluster)}
    if cluster.gpus > 1:
        charts["pairs"] = partial(_cached, pairs_chart, cluster)
    return charts


def _cached(build: Callable[[Cluster], Chart], cluster: Cluster) -> Chart:
    charts = _CACHED_CHARTS.setdefault(cluster, {})
    if build not in charts:
        charts[build] = build(cluster)
    return charts[build]


@dataclass(frozen=True)
class Exercised:
    """What an answer's work may use: a model's kernels, expert traffic, and the scale-out network."""

    kernels: bool = True
    experts: bool = True
    scale_out: bool = True

    def uses(self, key: str) -> bool:
        """Tell whether a setting can matter. Of a GPU's figures, transfers feel only its memory's rates."""
        if key.startswith("gpu."):
            return self.kernels or figure_kind(key) == "rate"
        is_of_experts = key.startswith(("library.expert_", "library.dispatch_", "library.combine_"))
        is_of_scale_out = "scale_out" in key or "network" in key or key.startswith("halls.")
        return (self.experts or not is_of_experts) and (self.scale_out or not is_of_scale_out)


def summary_of(
    cluster: Cluster, detail: Detail, uses: Callable[[str], bool] = lambda _: True
) -> ClusterSummary:
    """Return an entry for `Answer.clusters`. It has the assumptions and inputs only with `detail.files`.

    The assumptions are the unpublished figures that the answer `uses`.
    """
    name, software, caveats = cluster.name, cluster.settings.software, list(_caveats(cluster))
    faults = faults_in_words(cluster.faults)
    if not detail.files:
        return ClusterSummary(name, software, caveats, faults)
    unpublished = [
        [setting_in_words(row["setting"]), *_cells(row)]
        for row in setting_rows(cluster)
        if row["status"] != "published" and uses(row["setting"])
    ]
    cited = " ".join(row[-1] for row in unpublished)
    return ClusterSummary(
        name,
        software,
        caveats,
        faults,
        assumptions=Table(name, ["figure", *_SETTING_COLUMNS], unpublished) if unpublished else None,
        sources=[f"{key}: {text}" for key, text in cluster.topology.sources.items() if key in cited],
        inputs=_inputs(cluster),
    )


def _caveats(cluster: Cluster) -> Iterator[str]:
    if cluster.ideal:
        yield "Ideal: no latency or launch cost, and every efficiency is 1."
    out = cluster.settings.scale_out
    if out and out.leaf_ratio > 1 and out.design == "rail-only" and not cluster.wiring.role("spine"):
        yield "Oversubscription has no effect on a rail-only design whose rails each fit one switch."
    hall_ratio = out.leaf_ratio * out.spine_ratio if out else 1.0
    if (cluster.settings.halls.oversubscription or hall_ratio) < hall_ratio:
        yield f"A hall's own tiers are {hall_ratio:g}:1, so the fibre between halls is sized for that."
    yield from library_of(cluster).notes_on_settings()
    if cluster.placed:
        yield from cluster.placed.notes
    if cluster.settings.caveat:
        yield cluster.settings.caveat
    has_library_costs = any(key.startswith("library.") for key in cluster.topology.figures)
    if cluster.topology.graph and not cluster.ideal and not has_library_costs:
        yield "An imported graph has no library costs unless they are set: only its links' latencies count."


def setting_rows(cluster: Cluster) -> list[Row]:
    """Return each setting that the topology gives, with its source and its status, such as "assumed"."""
    figures = cluster.topology.figures
    return [{"setting": key, **dict(figure)} for key, figure in figures.items() if not is_label(key)]


def settings_table(rows: list[Row]) -> Table:
    """Return `setting_rows` as a table."""
    return Table("Where each figure comes from", _SETTING_COLUMNS, [_cells(row) for row in rows])


def _cells(row: Row) -> list[str]:
    return [row["setting"], _as_text(row["value"]), row["status"], row["source"]]


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _inputs(cluster: Cluster) -> dict[str, Any]:
    """Return a cluster's entry in inputs.json: all its settings, defaults too, in bytes and seconds."""
    return {
        "settings": cluster.settings.model_dump(),
        "figures": setting_rows(cluster),
        "sources": dict(cluster.topology.sources),
        "faults": [
            {"parts": fault.name, "count": len(fault.parts), "rate_left": fault.factor}
            for fault in cluster.faults
        ],
        "ideal": cluster.ideal,
        "seed": cluster.seed,
    }
