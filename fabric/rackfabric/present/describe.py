"""A cluster's description as an answer."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rackfabric.present.answer import counted, drawn_by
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
