"""List a cluster's settings, each with its source and its status: published, assumed and so on."""

from collections.abc import Collection
from typing import Any

from rackfabric.present.answer import Table
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import is_label


def figure_rows(cluster: Cluster) -> list[dict[str, Any]]:
    return [
        {
            "setting": key,
            "value": figure.value,
            "status": figure.status,
            "source": figure.source,
            "range": figure.range,
        }
        for key, figure in cluster.topology.figures.items()
        if not is_label(key)
    ]


def figures_table(cluster: Cluster, title: str, leave_out: Collection[str] = ()) -> Table:
    """Return a table of the cluster's settings, except those whose status is in `leave_out`."""

    def written(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ", ".join(map(written, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    rows = [
        [row["setting"], written(row["value"]), row["status"], row["source"]]
        for row in figure_rows(cluster)
        if row["status"] not in leave_out
    ]
    return Table(title, ["setting", "value", "status", "source"], rows)


def resolved(cluster: Cluster) -> dict[str, Any]:
    """Return a cluster's entry in inputs.json: all its settings, defaults too, in bytes and seconds."""
    return {
        "settings": cluster.settings.model_dump(),
        "figures": figure_rows(cluster),
        "sources": dict(cluster.topology.sources),
        "faults": [
            {"parts": fault.name, "count": len(fault.parts), "rate_left": fault.factor}
            for fault in cluster.faults
        ],
        "ideal": cluster.ideal,
        "seed": cluster.seed,
    }
