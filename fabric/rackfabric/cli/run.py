"""`rackfabric run`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from rackfabric.cli import options
from rackfabric.cli.output import Output, emit
from rackfabric.cli.studies import run_study

if TYPE_CHECKING:
    from rackfabric.scenario.source import Scenario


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
        from rackfabric.present.whole import answer_to

        emit(answer_to(opened, detailed=output.writes_files)[0], output)


def open_scenario(name: str, flags: options.ClusterFlags) -> "Scenario":
    """Read a scenario or study and apply the options to it."""
    from rackfabric.present.whole import opened

    return opened(name, flags.changes())
