"""`rackfabric describe`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rackfabric.base.options import PriceOptions
from rackfabric.cli.flags import ClusterFlags, Topology, cluster_of
from rackfabric.cli.output import OutputFlags, detail_for, emit, say


def describe(
    topology: Topology = None,
    *,
    cluster: ClusterFlags,
    priced: PriceOptions,
    graphml: Annotated[
        Path | None, Option("--graphml", metavar="FILE", help="Write the cluster as GraphML.")
    ] = None,
    output: OutputFlags,
) -> None:
    """Show a cluster: rates, latency, parts, cost, and the source of each figure.

    \b
    Example:
      rackfabric describe --racks 16 --set scale_out.nics_per_gpu=2 --plot cluster.png
    """
    from rackfabric.base.files.write import write_text
    from rackfabric.questions.describe import describe_cluster, graphml_text

    built = cluster_of(topology, cluster)
    if graphml:
        write_text(graphml, graphml_text(built))
        say(f"Wrote {graphml}")
    emit(describe_cluster(built, priced.get("prices"), detail_for(output)).answer, output)
