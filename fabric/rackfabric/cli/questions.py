"""The commands `bench`, `describe`, `replay`, `export`, `list` and `init`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rackfabric.base.errors import InputError, collected_notes
from rackfabric.base.options import BenchOptions, EngineOptions, PriceOptions, declared_in, pick
from rackfabric.cli.flags import (
    ClusterFlags,
    ScenarioFlags,
    Topology,
    cluster_of,
    scenario_changes,
    shipped_scenarios,
    shipped_topologies,
    topology_flag,
)
from rackfabric.cli.output import FormatFlags, OutputFlags, detail_for, emit, say, say_notes
from rackfabric.collectives.names import ALGORITHMS, COLLECTIVES, EXPERT_EXCHANGES
from rackfabric.workloads.options import ExpertBenchOptions, ExpertShapeOptions, ReplayOptions

_ALGORITHMS = ["auto", *ALGORITHMS, "all"]
_BENCHMARKS = [*COLLECTIVES, *EXPERT_EXCHANGES]


def _repeatable(name: str, metavar: str) -> Any:
    _, option = declared_in(ExpertBenchOptions)[name]
    return Option(f"--{name}", metavar=metavar, help=option.help_with_default)


def bench(
    collective: Annotated[
        str, Argument(help=f"One of {', '.join(_BENCHMARKS)}.", autocompletion=lambda: _BENCHMARKS)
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
            help=f"One of {', '.join(_ALGORITHMS)}. Repeatable.  [default: auto, the library's choice]",
            autocompletion=lambda: _ALGORITHMS,
        ),
    ] = None,
    topology: Annotated[list[str] | None, topology_flag("helios", " Repeat it to compare.")] = None,
    tokens: Annotated[list[str] | None, _repeatable("tokens", "FROM:TO")] = None,
    dispatcher: Annotated[list[str] | None, _repeatable("dispatcher", "NAME")] = None,
    *,
    shape: ExpertShapeOptions,
    cluster: ClusterFlags,
    engine: BenchOptions,
    output: OutputFlags,
) -> None:
    """Time one collective over a range of sizes.

    \b
    Examples:
      rackfabric bench all-reduce --racks 16 --sizes 1KiB:16GiB --plot all-reduce.png
      rackfabric bench all-to-all --size 1GB -t helios -t vera-rubin-nvl72 --racks 2
      rackfabric bench moe-dispatch --racks 2 --model deepseek-v3 --tokens 128,4096 --dispatcher all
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
        {**pick(BenchOptions, engine), **shape, "tokens": tokens or None, "dispatcher": dispatcher or None},
        detail_for(output),
    )
    emit(answer, output)


def describe(
    topology: Topology = None,
    *,
    cluster: ClusterFlags,
    priced: PriceOptions,
    planned: Annotated[
        Path | None, Option("--planned", metavar="FILE", help="Audit --fabric against this list of cables.")
    ] = None,
    graphml: Annotated[
        Path | None, Option("--graphml", metavar="FILE", help="Write the cluster as GraphML.")
    ] = None,
    output: OutputFlags,
) -> None:
    """Show a cluster's rates, latency, parts, cost and sources.

    \b
    Example:
      rackfabric describe --racks 16 --set scale_out.nics_per_gpu=2 --plot cluster.png
    """
    from rackfabric.base.files.existing import write_output
    from rackfabric.questions.describe import describe_cluster, graphml_text

    built = cluster_of(topology, cluster)
    if graphml:
        say(f"Wrote {write_output(graphml, graphml_text(built))}")
    emit(describe_cluster(built, priced.get("prices"), detail_for(output), planned).answer, output)


def replay(
    trace: Annotated[
        str, Argument(help="A PyTorch profiler or Chakra trace, or a folder with one for each rank.")
    ],
    topology: Topology = None,
    *,
    replaying: ReplayOptions,
    cluster: ClusterFlags,
    engine: EngineOptions,
    output: OutputFlags,
) -> None:
    """Run a recorded job on any cluster. Without --racks, it gets as many as it needs.

    \b
    Examples:
      rackfabric replay traces/ -t a100
      rackfabric replay traces/ -t helios --compute-scale 0.1 --replicas 18
    """
    from rackfabric.questions.replay import racks_needed, replay_with_answer
    from rackfabric.workloads.replay import Replay

    workload, built = Replay(trace, **replaying), cluster_of(topology, cluster)
    if racks := racks_needed(built, workload):
        built = cluster_of(topology, {**cluster, "racks": racks})
    emit(replay_with_answer(built, workload, engine, detail_for(output)).answer, output)


def export(
    scenario: Annotated[str, Argument(help="A scenario file, or the name of a shipped one.")],
    folder: Annotated[Path, Argument(help="Where fabric.topo and traffic.cm go.")],
    topology: Topology = None,
    *,
    cluster: ScenarioFlags,
) -> None:
    """Write a scenario as htsim's files, to check it by packets.

    \b
    Example:
      rackfabric export mine.toml htsim -t h100 --racks 16
    """
    from rackfabric.questions.export import export_htsim

    paths = export_htsim(scenario, folder, cluster=scenario_changes(topology, cluster))
    say_notes(collected_notes())
    for path in paths:
        say(f"Wrote {path}")


def list_shipped(output: FormatFlags) -> None:
    """List the shipped topologies, scenarios, models and algorithms.

    \b
    Example:
      rackfabric list --format json
    """
    from rackfabric.questions.catalog import catalog_answer

    emit(catalog_answer(), output)


def init(
    name: Annotated[
        str | None,
        Argument(
            help="A shipped scenario or topology to copy, or `prices`.  [default: starter]",
            autocompletion=lambda: shipped_scenarios() + shipped_topologies(),
        ),
    ] = None,
    file: Annotated[Path | None, Argument(help="Where to write it.  [default: NAME.toml]")] = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="The same as FILE.")] = None,
    force: Annotated[
        bool, Option("--force", help="Replace a file that is already there, and keep it as NAME.old.")
    ] = False,
) -> None:
    """Copy a shipped scenario or topology, with comments, to edit.

    \b
    Examples:
      rackfabric init
      rackfabric init helios my-rack.toml
    """
    from rackfabric.questions.catalog import init

    if file and output:
        raise InputError("give FILE or --output, not both.")
    if name and name.lower().endswith(".toml") and not (file or output):
        file, name = Path(name), None  # `init mine.toml` asks for the starter under that name
    for path in init(name or "starter", file or output, force=force):
        say(f"Wrote {path}")
