"""A replay as an answer."""

from dataclasses import asdict
from pathlib import Path

from rackfabric.base.units import format_size, format_time
from rackfabric.present.answer import Answer, KeyFigure, Table, counted
from rackfabric.present.describe import where
from rackfabric.present.traces import Details
from rackfabric.questions.simulate import RunSource
from rackfabric.results import source_of
from rackfabric.workloads.replay.workload import ReplayResult


def replay_answer(result: ReplayResult) -> Answer:
    source: RunSource = source_of(result)
    cluster = source.recipe.cluster()
    title = f"{Path(result.trace).name} on {counted(result.ranks, 'GPU')} in {where(cluster)}"
    details = Details(cluster, source.timeline, title, not_drawn=("host", "recv", "unknown"))
    times = {
        "measured": result.measured_s,
        "predicted": result.predicted_s,
        "in kernels": result.compute_s,
        "in transfers, without waiting": result.communication_s,
    }
    transfers = [
        [
            row["name"],
            f"{row['count']:,.4g}",
            format_size(float(f"{row['size_bytes']:.4g}")),
            format_time(row["time_s"]),
        ]
        for row in result.transfers
    ]
    tables = [
        Table(
            "Times", ["", "time"], [[name, "-" if s is None else format_time(s)] for name, s in times.items()]
        ),
        Table("A rank's transfers", ["kind", "count", "size in all", "time"], transfers),
    ]
    return Answer(
        title=title,
        finding=_finding(result),
        key_figures=[KeyFigure.of_time(name, time_s) for name, time_s in times.items() if time_s],
        data=asdict(result),
        rows=result.rows,
        tables=[table for table in tables if table.rows],
        figures=details.figures(),
        files=details.files(),
        load_map=details.load_map,
        clusters=[cluster],
        warnings=result.warnings,
    )


def _finding(result: ReplayResult) -> str:
    what = (
        f"The trace's {counted(result.steps, 'step')} take{'s' * (result.steps == 1)}"
        if result.steps
        else "The trace takes"
    )
    text = f"{what} {format_time(result.predicted_s)} here"
    if result.measured_s:
        text += f", and took {format_time(result.measured_s)}"
        text += f" on {result.recorded_on}" if result.recorded_on else ""
    kernels = (
        "as recorded"
        if result.compute_scale == 1
        else f"at {result.compute_scale:g} times their recorded time"
    )
    return f"{text}. Here, transfers take {format_time(result.communication_s)}, and kernels are {kernels}."
