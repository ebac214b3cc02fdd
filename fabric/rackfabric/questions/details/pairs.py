"""The heat maps of wire latency and bandwidth between each pair of GPUs."""

import numpy as np

from rackfabric.base.arrays import Floats, Ints, slices
from rackfabric.routing.loads import flow_loads
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.cluster import Cluster
from rackfabric.view.chart import Axis, Chart, Heatmap, Panel

_MOST_GPUS = 144
_SAMPLED_RACKS, _SAMPLED_GPUS_PER_RACK = 8, 12  # of a cluster that has more GPUs
_MOST_TICKS = 9
_PAIRS_AT_ONCE = 512


def pairs_chart(cluster: Cluster) -> Chart:
    gpus = _shown_gpus(cluster)
    latency_s, bytes_per_s = pair_map(cluster, gpus)
    racks = cluster.wiring.gpus.owners[gpus]
    places = np.flatnonzero(np.diff(racks, prepend=-1)) if racks[-1] else np.arange(len(gpus))
    ticks = {float(place): str(gpus[place]) for place in places[:: -(-len(places) // _MOST_TICKS)]}
    axes = Axis("receiving GPU", ticks=ticks), Axis("sending GPU", ticks=ticks)
    sample = f", {len(gpus)} of {cluster.gpus:,} GPUs" if len(gpus) < cluster.gpus else ""
    heatmaps = {  # These are most of a pickled result, and a colour needs few digits.
        "Wire latency": Heatmap((latency_s * 1e6).astype(np.float32), "us"),
        "Bandwidth of one transfer alone": Heatmap((bytes_per_s / 1e9).astype(np.float32), "GB/s, raw"),
    }
    return Chart(
        f"Rank to rank on {cluster.name}{sample}",
        [Panel(f"{name} (white: no path)", *axes, [heatmap]) for name, heatmap in heatmaps.items()],
        size_inches=(11, 5.1),
        section="cluster",
    )


def _shown_gpus(cluster: Cluster) -> Ints:
    if cluster.gpus <= _MOST_GPUS or cluster.racks == 1:
        return np.arange(min(cluster.gpus, _MOST_GPUS))
    racks = np.linspace(0, cluster.racks - 1, _SAMPLED_RACKS).round()
    gpus = cluster.wiring.gpus
    stride = max((int(gpus.numbers.max()) + 1) // _SAMPLED_GPUS_PER_RACK, 1)
    return np.flatnonzero(np.isin(gpus.owners, racks) & (gpus.numbers % stride == 0))


def pair_map(cluster: Cluster, gpus: Ints) -> tuple[Floats, Floats]:
    """Return senders x receivers of wire latency, and of the raw rate of one transfer alone; NaN if cut."""
    router = Router(cluster)
    latency_s, bytes_per_s = np.full((2, len(gpus), len(gpus)), np.nan)

    def fill(rows: Ints, columns: Ints) -> None:
        try:
            recorder = flow_loads(router, gpus[rows], gpus[columns])
        except CutError:
            for half in np.array_split(np.arange(len(rows)), 2) if len(rows) > 1 else []:
                fill(rows[half], columns[half])
            return
        usage = recorder.columns()
        latency_s[rows, columns] = recorder.latency_s.max(axis=0)
        bytes_per_s[rows, columns] = 1 / np.maximum.reduceat(
            usage.data / router.resources.capacity[usage.indices], usage.indptr[:-1]
        )

    is_alive = cluster.compute_health[gpus] > 0
    senders, receivers = np.nonzero(np.outer(is_alive, is_alive) & ~np.eye(len(gpus), dtype=np.bool_))
    for part in slices(len(senders), _PAIRS_AT_ONCE):
        fill(senders[part], receivers[part])
    return latency_s, bytes_per_s
