"""`rackfabric describe`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rackfabric.cli import options
from rackfabric.cli.output import Output, emit, say
from rackfabric.cli.studies import Prices


def describe(
    topology: options.Topology = None,
    racks: options.Racks = None,
    settings: options.Settings = None,
    fail: options.Fail = None,
    degrade: options.Degrade = None,
    ideal: options.Ideal = False,
    seed: options.Seed = None,
    prices: Prices = None,
    graphml: Annotated[
        Path | None, Option("--graphml", metavar="FILE", help="Write the cluster as GraphML.")
    ] = None,
    format: options.Format = "table",
    plot: options.Plot = None,
    plot_kind: options.PlotKind = None,
    out: options.Out = None,
) -> None:
    """Show a cluster: rates, latency, parts, cost, and the source of each figure.

    \b
    Example:
      rackfabric describe --racks 16 --set scale_out.nics_per_gpu=2 --plot cluster.png
    """
    output = Output(format, plot, out, plot_kind)

    from rackfabric.present.describe import describe_answer, write_graphml
    from rackfabric.questions.describe import describe

    cluster = options.ClusterFlags(topology, racks, settings, fail, degrade, ideal, seed).cluster()
    if graphml:
        write_graphml(cluster, graphml)
        say(f"Wrote {graphml}")
    emit(describe_answer(cluster, describe(cluster, prices)), output)
