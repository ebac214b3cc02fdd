"""`rackfabric run`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from rackfabric.cli import options
from rackfabric.cli.output import Output, emit
from rackfabric.cli.studies import run_study

if TYPE_CHECKING:
    from rackfabric.present.answer import Answer
    from rackfabric.runs.scenario.source import Scenario


def run(
    scenario: Annotated[
        str,
        Argument(
            help="A scenario file, or the name of a shipped one.", autocompletion=options.shipped_scenarios
        ),
    ],
    topology: options.Topology = None,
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
    """Run a scenario (jobs, faults, benchmarks) or a study. Options override its [cluster].

    \b
    Examples:
      rackfabric run helios-collectives --out results
      rackfabric run mine.toml --racks 4 --fail rack0/switch-tray1 --format json
    """
    output = Output(format, plot, out, plot_kind)
    flags = options.ClusterFlags(topology, racks, settings, fail, degrade, ideal, seed, sharing, tolerance)
    opened = open_scenario(scenario, flags)
    if opened.study:
        run_study(opened, output)
    else:
        emit(answer_to(opened, detailed=output.writes_files), output)


def open_scenario(name: str, flags: options.ClusterFlags) -> "Scenario":
    """Read a scenario or study and apply the options to it."""
    from dataclasses import replace

    from rackfabric.runs.scenario.source import read_scenario

    scenario, changes = read_scenario(name), flags.changes()
    if changes:
        # The author's finding was about the cluster as written, and may no longer hold.
        scenario = replace(
            scenario, table={k: v for k, v in scenario.table.items() if k not in ("finding", "title")}
        )
    if scenario.study:
        from rackfabric.studies.grid import overridden

        return overridden(scenario, changes)
    return scenario.with_cluster(changes)


def answer_to(scenario: "Scenario", detailed: bool) -> "Answer":
    from rackfabric.present.scenario import scenario_answer
    from rackfabric.runs.scenario.run import prepare, run_benches, run_jobs

    if scenario.study:
        from rackfabric.present.studies.answers import study_answer
        from rackfabric.studies.runner import Execution, running
        from rackfabric.studies.study import Study

        with running(Execution()) as runner:
            return study_answer(Study.of(scenario), runner)[0]
    prepared = prepare(scenario)
    return scenario_answer(prepared, *run_jobs(prepared, detailed), run_benches(prepared))
