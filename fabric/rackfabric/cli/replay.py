"""`rackfabric replay` and `rackfabric export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from rackfabric.base.errors import collected_notes
from rackfabric.base.options import EngineOptions
from rackfabric.cli.flags import ClusterFlags, ScenarioFlags, Topology, cluster_of, scenario_changes
from rackfabric.cli.output import OutputFlags, detail_for, emit, say, say_notes
from rackfabric.workloads.options import ReplayOptions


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
    """Write a scenario as htsim's files, to check it packet by packet.

    \b
    Example:
      rackfabric export mine.toml htsim -t h100 --racks 16
    """
    from rackfabric.questions.export import export_htsim

    paths = export_htsim(scenario, folder, cluster=scenario_changes(topology, cluster))
    say_notes(collected_notes())
    for path in paths:
        say(f"Wrote {path}")
