"""Run a scenario at every point of a grid."""

from contextlib import suppress
from typing import Unpack

from rackfabric.base.errors import InputError
from rackfabric.base.options.common import PricedStudyOptions
from rackfabric.base.options.declare import takes_options
from rackfabric.base.units import parse_size
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.results import ResultList, Row, with_source
from rackfabric.studies.cases import Case, Outcome
from rackfabric.studies.grid import Point, columns, grid
from rackfabric.studies.measure import measure
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, design_columns, open_study, with_same_columns


class SweepRows(ResultList[Row]):
    """A list with a row for each case."""

    @property
    def rows(self) -> list[Row]:
        return list(self)


@takes_options
def sweep(study: ScenarioSource, **options: Unpack[PricedStudyOptions]) -> SweepRows:
    """Return a flat row for each combination in a study's `[vary]`, with `time_s`, cost and power.

    A row with no time has a `status` and a `reason`.

    Parameters
    ----------
    study
        A shipped study's name, a TOML file, or the same tables as a dict.
    **options
        `cluster`, `workers`, `scheduler`, `checkpoint` and `prices`.

    Examples
    --------
    >>> job = {"steps": [{"collective": "send-recv", "ranks": "0-1"}]}
    >>> rows = sweep({"job": [job], "vary": {"size": ["1.8 GB", "9 GB"]}}, cluster={"ideal": True})
    >>> [(row["size"], round(row["time_s"], 9)) for row in rows]
    [('1.8 GB', 0.001), ('9 GB', 0.005)]
    """
    with open_study(study, options) as (opened, runner):
        return with_source(SweepRows(sweep_rows(opened, runner)), opened)


def sweep_rows(study: Study, runner: Runner) -> list[Row]:
    points = grid(study.axes)
    outcomes = runner.run([Case(measure, snapshot) for snapshot in study.snapshots(points)], "cases")
    study.check_some_built(outcomes)
    rows = [_row(study, point, outcome) for point, outcome in zip(points, outcomes, strict=True)]
    return with_same_columns(rows, first=[name for point in points for name in columns(point)])


def _row(study: Study, point: Point, outcome: Outcome) -> Row:
    row, bill = columns(point), study.bill(outcome)
    for name in [name for name in row if name.lower().rpartition(".")[2] == "size"]:
        with suppress(InputError):
            row[f"{name}_bytes"] = parse_size(row[name])
    figures = {
        "time_s": outcome.get("time_s"),
        "status": outcome["status"],
        "reason": outcome.get("reason"),
        **design_columns(outcome, bill, study.prices),
        "bottleneck": outcome.get("bottleneck"),
    }
    workloads = study.priced_workloads(outcome, bill)
    for name, own in workloads.items():
        for key, value in own.items():
            if len(workloads) > 1 or key != "slowdown":
                figures.setdefault(f"{name}.{key}" if len(workloads) > 1 else key, value)
    return row | {key: value for key, value in figures.items() if key not in row}
