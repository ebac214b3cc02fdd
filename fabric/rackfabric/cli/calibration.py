"""`rackfabric validate`, `acceptance`, `compare`, `diagnose`, `calibrate` and `fit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from rackfabric.base.options import ClusterChanges, ClusterOptions, LogOptions, SharingOptions
from rackfabric.cli.flags import Racks, Topology, topology_flag
from rackfabric.cli.output import FormatFlags, OutputFlags, detail_for, emit, say
from rackfabric.diagnosis.options import DiagnoseOptions

_Logs = Annotated[
    list[Path], Argument(metavar="LOG...", help="Output of nccl-tests or rccl-tests: text, CSV or JSON.")
]
_Check = Annotated[bool, Option("--check", help="Exit with status 1 unless the cluster passes.")]
_LogTopology = Annotated[str | None, topology_flag("that of the GPU in the log, if it is known")]


def validate(
    table: Annotated[
        Path | None,
        Argument(
            metavar="[CSV]",
            help="Columns: sweep_id, system, domains, ranks, scale_out_gbps_per_gpu, collective, bytes, "
            "time_us. Or a table of training or serving runs.  [default: the published sweeps that "
            "come with rackfabric]",
        ),
    ] = None,
    topology: Annotated[str | None, topology_flag("each row's system")] = None,
    *,
    cluster: ClusterOptions,
    engine: SharingOptions,
    output: OutputFlags,
) -> None:
    """Predict a table of measured times, and show the error.

    \b
    Example: rackfabric validate --plot accuracy.png
    """
    from rackfabric.calibration.validate import validate_table

    emit(validate_table(table, topology, {**cluster, **engine}, detail_for(output)).answer, output)


def acceptance(
    topology: Topology = None, *, size: Racks, cluster: ClusterChanges, output: OutputFlags
) -> None:
    """Write the tests and pass marks for signing off a new cluster.

    \b
    Example: rackfabric acceptance -t mi355x --nodes 64 --out sheet
    """
    from rackfabric.diagnosis.acceptance import acceptance_sheet

    emit(acceptance_sheet(topology or "helios", size["racks"], cluster, detail_for(output)).answer, output)


def compare(
    logs: _Logs,
    topology: _LogTopology = None,
    check: _Check = False,
    *,
    log: LogOptions,
    cluster: ClusterOptions,
    engine: SharingOptions,
    output: OutputFlags,
) -> None:
    """Show where benchmark logs fall short of the prediction.

    A folder stands for the logs in it. In JSON, `passed` is the verdict.

    \b
    Example: rackfabric compare all_reduce.log alltoall.log -t mi355x --plot logs.png
    """
    from rackfabric.calibration.compare import compare_logs

    comparison = compare_logs(logs, topology, {**log, **cluster, **engine}, detail_for(output))
    emit(comparison.answer, output)
    if check and not comparison.passed:
        raise Exit(1)


def diagnose(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="PATH...",
            help="Logs of nccl-tests, rccl-tests or perftest, folders of them, or a CSV with the columns "
            "hosts, collective, ranks, size and busbw_gbytes_per_s.",
        ),
    ],
    topology: _LogTopology = None,
    check: _Check = False,
    *,
    options: DiagnoseOptions,
    output: OutputFlags,
) -> None:
    """Find the hosts, switches or cables behind slow or failed tests.

    \b
    Example: rackfabric diagnose logs -t h100 --fabric topology.conf --out findings
    """
    from rackfabric.diagnosis.diagnose import diagnose_logs

    diagnosis = diagnose_logs(paths, topology, options, detail_for(output))
    emit(diagnosis.answer, output)
    if check and not diagnosis.passed:
        raise Exit(1)


def calibrate(
    logs: _Logs,
    preset: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the fitted topology here.")
    ] = None,
    topology: _LogTopology = None,
    *,
    log: LogOptions,
    cluster: ClusterChanges,
    engine: SharingOptions,
    output: OutputFlags,
) -> None:
    """Fit a preset to a cluster's benchmark logs.

    Figures given with --set are not fitted, and go into the file as given.

    \b
    Example: rackfabric calibrate logs/*.log -t h100 -o mine.toml
    """
    from rackfabric.calibration.calibrate import calibrate_to_logs

    options = {**log, **cluster, **engine}
    emit(calibrate_to_logs(logs, topology, preset, options, detail_for(output)).answer, output)
    if preset:
        say(f"Wrote {preset}")


def fit(
    held_out: Annotated[
        bool, Option("--held-out", help="Score each publisher by a fit that leaves it out. Takes minutes.")
    ] = False,
    write: Annotated[
        Path | None,
        Option(
            "--write", metavar="DIR", help="Write the fitted presets here; with --held-out, the error band."
        ),
    ] = None,
    *,
    output: FormatFlags,
) -> None:
    """Fit the shipped presets to the published sweeps again.

    \b
    Example: rackfabric fit --held-out
    """
    from rackfabric.calibration.held_out import held_out_answer, hold_out, write_band
    from rackfabric.calibration.refit import fit_answer, fit_presets, write_presets

    if held_out:
        predicted = hold_out()
        emit(held_out_answer(predicted), output)
        if write:
            write_band(predicted, write)
            say(f"Wrote the error band to {write}")
        return
    figures = fit_presets()
    emit(fit_answer(figures), output)
    if write:
        write_presets(figures, write)
        say(f"Wrote the presets and transports to {write}")
