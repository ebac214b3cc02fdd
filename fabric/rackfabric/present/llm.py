"""What the answers about training and serving have in common."""

from rackfabric.topology.cluster import Cluster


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
