"""What the answers about training and serving have in common."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rackfabric.topology.cluster import Cluster

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def compute_note(cluster: Cluster) -> list[str]:
    """Say so where the GPU's compute efficiency is nobody's measurement."""
    figure = cluster.topology.figures.get("gpu.matmul_efficiency")
    if cluster.ideal or (figure and figure.status in ("fitted", "user")):
        return []
    gpu = cluster.settings.gpu
    return [
        f"Compute efficiency is assumed for the {gpu.name}, not fitted: "
        f"gpu.matmul_efficiency is {gpu.matmul_efficiency:g}."
    ]


def gigabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB"


def drawn(name: str, *arguments: object) -> Callable[[], "Figure"]:
    """Return a figure of `plots.llm` that is drawn, and matplotlib imported, only when it is asked for."""

    def draw() -> "Figure":
        from rackfabric.present.plots import llm

        figure: Figure = getattr(llm, name)(*arguments)
        return figure

    return draw
