"""`rackfabric bench`."""

from typing import Annotated

from typer import Argument, Option

from rackfabric.base.errors import InputError
from rackfabric.base.options import BenchOptions, pick
from rackfabric.cli.flags import ClusterFlags, topology_flag
from rackfabric.cli.output import OutputFlags, detail_for, emit
from rackfabric.collectives.names import ALGORITHMS, COLLECTIVES

_ALGORITHMS = ["auto", *ALGORITHMS, "all"]


def bench(
    collective: Annotated[
        str, Argument(help=f"One of {', '.join(COLLECTIVES)}.", autocompletion=lambda: list(COLLECTIVES))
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

    from rackfabric.questions.bench import bench_topologies

    answer = bench_topologies(
        topology or ["helios"],
        cluster,
        collective,
        sizes if size is None else size,
        algorithm or ["auto"],
        pick(BenchOptions, engine),
        detail_for(output),
    )
    emit(answer, output)
