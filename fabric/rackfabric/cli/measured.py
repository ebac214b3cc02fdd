"""`rackfabric validate`, `compare`, `calibrate` and `fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rackfabric.cli import options
from rackfabric.cli.output import Output, emit, say
from rackfabric.errors import InputError


def _topology(default: str) -> Any:
    return Option(
        "-t",
        "--topology",
        metavar="NAME",
        help=f"A preset, a TOML file or a GraphML file.  [default: {default}]",
        autocompletion=options.shipped_topologies,
    )


_Logs = Annotated[
    list[Path], Argument(metavar="LOG...", help="Output of nccl-tests or rccl-tests: text, CSV or JSON.")
]
_LogTopology = Annotated[str | None, _topology("that of the GPU in the log, or else helios")]
_Collective = Annotated[
    str | None, Option("--collective", metavar="NAME", help="The collective, if a log does not tell.")
]
_Ranks = Annotated[
    int | None, Option("--ranks", metavar="N", help="The number of ranks, if a log does not tell.")
]
_Nodes = Annotated[
    int | None, Option("--nodes", metavar="N", help="The number of hosts, if a log does not tell.")
]
_Racks = Annotated[
    int | None,
    Option(
        "--racks", metavar="N", help="Number of scale-up domains.  [default: one a server; trays fill racks]"
    ),
]


def _cluster_keywords(
    settings: list[str] | None,
    fail: list[str] | None,
    degrade: list[str] | None,
    sharing: str | None,
    seed: int | None,
) -> dict[str, Any]:
    changes = options.ClusterFlags(settings=settings).changes()
    others = options.ClusterFlags(fail=fail, degrade=degrade, sharing=sharing, seed=seed).changes()
    return {"settings": changes, **others}


def validate(
    table: Annotated[
        Path | None,
        Argument(
            metavar="[CSV]",
            help="Columns: sweep_id, system, domains, ranks, scale_out_gbps_per_gpu, collective, bytes, "
            "time_us.  [default: the published sweeps that come with rackfabric]",
        ),
    ] = None,
    topology: Annotated[str | None, _topology("each row's system")] = None,
    settings: options.Settings = None,
    fail: options.Fail = None,
    degrade: options.Degrade = None,
    ideal: options.Ideal = False,
    sharing: options.Sharing = None,
    seed: options.Seed = None,
    format: options.Format = "table",
    plot: options.Plot = None,
    out: options.Out = None,
) -> None:
    """Predict a table of measured times, and show the error.

    \b
    Example: rackfabric validate --plot accuracy.png
    """
    output = Output(format, plot, out)

    from rackfabric.calibration.validate import validate as predict_all
    from rackfabric.present.calibration import validation_answer

    keywords = _cluster_keywords(settings, fail, degrade, sharing, seed)
    emit(validation_answer(predict_all(table, topology=topology, ideal=ideal, **keywords), table), output)


def compare(
    logs: _Logs,
    topology: _LogTopology = None,
    collective: _Collective = None,
    ranks: _Ranks = None,
    nodes: _Nodes = None,
    racks: _Racks = None,
    settings: options.Settings = None,
    fail: options.Fail = None,
    degrade: options.Degrade = None,
    ideal: options.Ideal = False,
    sharing: options.Sharing = None,
    seed: options.Seed = None,
    format: options.Format = "table",
    plot: options.Plot = None,
    out: options.Out = None,
) -> None:
    """Show where a cluster's benchmark logs fall short of the prediction.

    The exit status is 0 either way; in JSON, `passed` is the verdict.

    \b
    Example: rackfabric compare all_reduce.log alltoall.log -t mi355x --plot logs.png
    """
    output = Output(format, plot, out)

    from rackfabric.calibration.compare import compare as compare_logs
    from rackfabric.present.calibration import comparison_answer

    keywords = _cluster_keywords(settings, fail, degrade, sharing, seed)
    keywords |= {"collective": collective, "ranks": ranks, "nodes": nodes, "racks": racks}
    emit(comparison_answer(compare_logs(logs, topology, ideal=ideal, **keywords)), output)


def calibrate(
    logs: _Logs,
    preset: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the fitted topology here.")
    ] = None,
    topology: _LogTopology = None,
    collective: _Collective = None,
    ranks: _Ranks = None,
    nodes: _Nodes = None,
    racks: _Racks = None,
    settings: options.Settings = None,
    fail: options.Fail = None,
    degrade: options.Degrade = None,
    sharing: options.Sharing = None,
    seed: options.Seed = None,
    format: options.Format = "table",
    plot: options.Plot = None,
    out: options.Out = None,
) -> None:
    """Fit a preset to a cluster's benchmark logs.

    Figures given with --set are held as they are, and written into the file too.

    \b
    Example: rackfabric calibrate logs/*.log -t h100 -o mine.toml
    """
    output = Output(format, plot, out)

    from rackfabric.calibration.calibrate import calibrate as fit_logs
    from rackfabric.present.calibration import calibration_answer

    keywords = _cluster_keywords(settings, fail, degrade, sharing, seed)
    keywords |= {"collective": collective, "ranks": ranks, "nodes": nodes, "racks": racks}
    emit(calibration_answer(fit_logs(logs, topology, output=preset, **keywords), preset), output)
    if preset:
        say(f"Wrote {preset}")


def fit(
    held_out: Annotated[
        bool, Option("--held-out", help="Score each publisher by a fit that leaves it out. Takes minutes.")
    ] = False,
    write: Annotated[
        Path | None, Option("--write", metavar="DIR", help="Write the presets here, with the fitted figures.")
    ] = None,
    format: options.Format = "table",
) -> None:
    """Repeat the fit of the shipped presets to the published sweeps.

    \b
    Example: rackfabric fit --held-out
    """
    output = Output(format)
    if held_out and write:
        raise InputError("--held-out only scores the fit. Give it or --write, not both.")

    from rackfabric.calibration.refit import fit_presets, hold_out, write_presets
    from rackfabric.present.calibration import fit_answer, held_out_answer

    if held_out:
        emit(held_out_answer(hold_out()), output)
        return
    figures = fit_presets()
    emit(fit_answer(figures), output)
    if write:
        write_presets(figures, write)
        say(f"Wrote {len(figures)} presets to {write}")
