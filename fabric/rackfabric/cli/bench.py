"""`rackfabric bench`."""

from typing import Annotated

from typer import Argument, Option

from rackfabric.cli import options
from rackfabric.cli.output import Output, emit, say
from rackfabric.errors import InputError

_COLLECTIVES = (
    "all-reduce all-gather reduce-scatter all-to-all broadcast reduce gather scatter send-recv barrier"
)
_ALGORITHMS = "auto ring tree halving-doubling direct hierarchical in-switch all"


def bench(
    collective: Annotated[
        str,
        Argument(
            help=f"One of {', '.join(_COLLECTIVES.split())}.", autocompletion=lambda: _COLLECTIVES.split()
        ),
    ],
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="One size, such as 1GB, 256MiB or 8G.")
    ] = None,
    sizes: Annotated[
        str | None,
        Option("--sizes", metavar="FROM:TO", help="A doubling range, or a list.  [default: 1KiB:16GiB]"),
    ] = None,
    algorithm: Annotated[
        list[str] | None,
        Option(
            "--algorithm",
            metavar="NAME",
            help=f"One of {', '.join(_ALGORITHMS.split())}. Repeatable.  [default: auto, the fastest]",
            autocompletion=lambda: _ALGORITHMS.split(),
        ),
    ] = None,
    ranks: options.Ranks = None,
    topology: options.Topologies = None,
    racks: options.Racks = None,
    settings: options.Settings = None,
    fail: options.Fail = None,
    degrade: options.Degrade = None,
    ideal: options.Ideal = False,
    sharing: options.Sharing = None,
    tolerance: options.Tolerance = None,
    seed: options.Seed = None,
    format: options.Format = "table",
    plot: options.Plot = None,
    plot_kind: options.PlotKind = None,
    out: options.Out = None,
) -> None:
    """Time one collective over a range of sizes.

    \b
    Examples:
      rackfabric bench all-reduce --racks 16 --sizes 1KiB:16GiB --plot all-reduce.png
      rackfabric bench all-to-all --size 1GB -t helios -t vera-rubin-nvl72 --racks 2
    """
    output = Output(format, plot, out, plot_kind)
    if size is not None and sizes is not None:
        raise InputError("give --size or --sizes, not both.")

    from rackfabric.files.schema import read_sizes
    from rackfabric.present.bench import bench_answer
    from rackfabric.questions.bench import curves

    given = sizes if size is None else size
    sizes_bytes = read_sizes("1KiB:16GiB" if given is None else given)
    names = list(dict.fromkeys(topology or ["helios"]))
    planners = [
        options.ClusterFlags(name, racks, settings, fail, degrade, ideal, seed, sharing, tolerance).planner()
        for name in names
    ]
    labels = [planner.cluster.name for planner in planners]
    found = [
        curve
        for planner, label in zip(planners, labels if len(set(labels)) == len(labels) else names, strict=True)
        for curve in curves(planner, collective, sizes_bytes, algorithm or ["auto"], ranks, label)
    ]
    if given is not None and any(sizes_bytes) and found[0].results[0].collective == "barrier":
        say("Note: a barrier moves no data, so it has one time whatever the size.")
    emit(bench_answer(found), output)
