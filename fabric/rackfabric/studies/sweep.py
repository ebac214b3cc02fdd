"""Run a scenario at every point of a grid."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rackfabric.errors import InputError
from rackfabric.studies.cases import Case, Outcome
from rackfabric.studies.grid import Point, columns, grid
from rackfabric.studies.measure import measure
from rackfabric.studies.runner import Execution, Runner, running
from rackfabric.studies.study import Row, Source, Study, design_columns, with_same_columns
from rackfabric.units import parse_size


def sweep(
    study: Source,
    *,
    cluster: Mapping[str, Any] | None = None,
    prices: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    checkpoint: str | Path | None = None,
) -> list[Row]:
    """Return a flat row for each combination in a study's `[vary]`, with `time_s`, cost and power.

    A study is a shipped name, a TOML file or the same tables as a dict, and `cluster` changes keys of its
    `[cluster]`. Cases run on all cores, on so many `workers`, or on the Dask `scheduler`. Each is saved in
    the file `checkpoint`, and not run again. A row with no time has a `status` and a `reason`.

    >>> job = {"steps": [{"collective": "send-recv", "ranks": "0-1"}]}
    >>> rows = sweep({"job": [job], "vary": {"size": ["1.8 GB", "9 GB"]}}, cluster={"ideal": True})
    >>> [(row["size"], round(row["time_s"], 9)) for row in rows]
    [('1.8 GB', 0.001), ('9 GB', 0.005)]
    """
    opened = Study.read(study, cluster, prices)
    with running(Execution(workers, scheduler, checkpoint)) as runner:
        return sweep_rows(opened, runner)


def sweep_rows(study: Study, runner: Runner) -> list[Row]:
    points = grid(study.axes)
    outcomes = runner.run([Case(measure, snapshot) for snapshot in study.snapshots(points)], "cases")
    study.check_some_built(outcomes)
    rows = [_row(study, point, outcome) for point, outcome in zip(points, outcomes, strict=True)]
    return with_same_columns(rows, first=[name for point in points for name in columns(point)])


def _row(study: Study, point: Point, outcome: Outcome) -> Row:
    row = columns(point)
    for name in [name for name in row if name.lower().rpartition(".")[2] == "size"]:
        with suppress(InputError):
            row[f"{name}_bytes"] = parse_size(row[name])
    figures = {
        "time_s": outcome.get("time_s"),
        "status": outcome["status"],
        "reason": outcome.get("reason"),
        **design_columns(outcome, study.bill(outcome)),
        "bottleneck": outcome.get("bottleneck"),
    }
    workloads = outcome.get("workloads", {})
    for name, own in workloads.items():
        for key, value in own.items():
            if len(workloads) > 1 or key != "slowdown":
                figures.setdefault(f"{name}.{key}" if len(workloads) > 1 else key, value)
    return row | {key: value for key, value in figures.items() if key not in row}
