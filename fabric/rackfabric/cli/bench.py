"""`rackfabric bench`."""

from typing import Annotated

from typer import Argument, Option

from rackfabric.base.errors import InputError
from rackfabric.base.options.common import BenchOptions
from rackfabric.base.options.declare import pick
from rackfabric.cli.flags import ClusterFlags, cluster_of, topology_flag
from rackfabric.cli.output import OutputFlags, emit, say
from rackfabric.collectives.names import ALGORITHMS, COLLECTIVES

_ALGORITHMS = ["auto", *ALGORITHMS, "all"]


def bench(
    collective: Annotated[
        str,
        Argument(help=f"One of {', '.join(COLLECTIVES)}.", autocompletion=lambda: list(COLLECTIVES)),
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
            help=f"One of {', '.join(_ALGORITHMS)}. Repeatable.  [default: auto, the fastest]",
            autocompletion=lambda: _ALGORITHMS,
        ),
    ] = None,
    topology: Annotated[list[str] | None, topology_flag("helios", " Repeat it to compare.")] = None,
    *,
    cluster: ClusterFlags,
    engine: BenchOptions,
    output: OutputFlags,
) -> None:
    """Time one collective over a range of sizes.

    \b
    Examples:
      rackfabric bench all-reduce --racks 16 --sizes 1KiB:16GiB --plot all-reduce.png
      rackfabric bench all-to-all --size 1GB -t helios -t vera-rubin-nvl72 --racks 2
    """
    if size is not None and sizes is not None:
        raise InputError("give --size or --sizes, not both.")

    from rackfabric.base.files.schema import read_sizes
    from rackfabric.engine.planner import Planner
    from rackfabric.present.bench import bench_answer
    from rackfabric.questions.bench import beside_other_software, curves

    given = sizes if size is None else size
    sizes_bytes = read_sizes("1KiB:16GiB" if given is None else given)
    names = list(dict.fromkeys(topology or ["helios"]))
    options = pick(BenchOptions, engine)
    clusters = [cluster_of(name, cluster) for name in names]
    if len({one.settings.software for one in clusters}) > 1:
        clusters = [cluster_of(name, {**cluster, "software": "today"}) for name in names]
        say(
            "Note: every system has today's software, so that they compare. --software tuned gives all tuned."
        )
    planners = [Planner(one, options["sharing"], options["tolerance"]) for one in clusters]
    labels = [planner.cluster.name for planner in planners]
    found = [
        beside_other_software(curve)
        for planner, label in zip(planners, labels if len(set(labels)) == len(labels) else names, strict=True)
        for curve in curves(planner, collective, sizes_bytes, algorithm or ["auto"], options["ranks"], label)
    ]
    if given is not None and any(sizes_bytes) and found[0].results[0].collective == "barrier":
        say("Note: a barrier moves no data, so it has one time whatever the size.")
    emit(bench_answer(found), output)
