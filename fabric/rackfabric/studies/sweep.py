"""Run a scenario at every point of a grid, and compare the cases."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Unpack

from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError
from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.base.units import format_time, parse_size
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.answers import (
    Cells,
    PointFigures,
    StudyRun,
    as_authored,
    cell,
    cluster_summaries,
    flat_row,
    point_in_words,
    table_of,
    with_inputs,
    with_same_columns,
)
from rackfabric.studies.cases import OK, Case
from rackfabric.studies.grid import Point, grid
from rackfabric.studies.measure import Measurement, measure
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study
from rackfabric.studies.sweep_charts import sweep_charts
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import ResultList, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import band_in_words, counted

_MOST_JOBS_SHOWN = 4
_BAND_HEADING = "likely"
_SERVING_FIGURES = ("time_to_first_token_s", "time_per_token_s", "prefill_gpus", "decode_gpus")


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
    with open_study(study, "sweep", options) as (opened, runner):
        return run_sweep(opened, runner, Detail()).result


@dataclass(frozen=True)
class SweptCase(PointFigures):
    """One case. `overall` has its time, size and cost, and then the figures of its only workload."""

    measured: Measurement

    @classmethod
    def of(cls, study: Study, point: Point, measured: Measurement) -> "SweptCase":
        bill = study.bill(measured.parts)
        workloads = study.priced_workloads(measured, bill)
        overall = {"time_s": measured.time_s, "status": measured.status, "reason": measured.reason}
        overall |= {**study.size_and_cost(measured, bill), "bottleneck": measured.bottleneck}
        if len(workloads) == 1:
            _, figures = workloads.popitem()
            # A job that runs alone has no other to slow it down.
            overall |= {key: figures[key] for key in figures if key not in overall and key != "slowdown"}
        return cls(point, overall, workloads, measured)

    @property
    def time_s(self) -> float:
        """When the last job ends. Only a case that ran has a time."""
        return float(self.overall["time_s"])

    @property
    def band_s(self) -> tuple[float, float]:
        """The ends of the time's error band. It has no width with several jobs, or one that starts late."""
        low_s, high_s = self.figure("time_low_s"), self.figure("time_high_s")
        has_band = low_s is not None and high_s is not None and low_s <= self.time_s <= high_s
        return (low_s, high_s) if has_band else (self.time_s, self.time_s)

    @property
    def serves_requests(self) -> bool:
        """Whether the case is a model under a load, whose job's time is only that of a sample step."""
        return bool(self.figure("time_to_first_token_p99_s"))

    def row(self) -> Row:
        figures: Row = {}
        for name, (key, value) in (pair for choice in self.point.values() for pair in choice.sets.items()):
            if key.word == "size":
                with suppress(InputError):  # The case's `reason` tells what is wrong with the size.
                    figures[f"{name}_bytes"] = parse_size(value)
        figures |= {key: value for key, value in self.columns().items() if key not in figures}
        return flat_row(self.point, figures)


def run_sweep(study: Study, runner: Runner, detail: Detail) -> StudyRun[SweepRows]:
    points = grid(study.axes)
    outcomes = runner.run([Case(measure, snapshot) for snapshot in study.snapshots(points)], "cases")
    cases = [
        SweptCase.of(study, point, Measurement(**outcome))
        for point, outcome in zip(points, outcomes, strict=True)
    ]
    study.check_some_built((case.measured.status, case.measured.reason) for case in cases)
    rows = with_same_columns([case.row() for case in cases], points)
    ran = [case for case in cases if case.measured.status == OK]
    missed = [case for case in cases if case.measured.status != OK]

    title = study.heading.title or f"{study.scenario.name}: a sweep of {counted(len(cases), 'case')}"
    finding = [_finding(ran)] if ran else ["No case has a result."]
    if ran and missed:
        finding.append(f"{counted(len(missed), 'case')} of {len(cases):,} had no result.")
    reasons = [
        (case.point, {"status": case.measured.status, "reason": case.measured.reason}) for case in missed
    ]
    tables = [_results_table(study, ran), table_of("No result", study.axes, reasons)]
    answer = Answer(
        title=title,
        finding=finding,
        key_figures=_key_figures(ran),
        data={
            "varied": [axis.name for axis in study.axes],
            "rows": rows,
            "approximations": in_order(name for case in ran for name in case.measured.approximations),
        },
        rows=rows,
        tables=[table for table in tables if table.rows],
        charts=sweep_charts(study, cases, title) if ran else {},
        clusters=cluster_summaries(study, (case.point for case in ran), detail, study.axes),
        warnings=_warnings(study, ran),
    )
    answer = as_authored(with_inputs(answer, study, detail), study, study.heading.finding if ran else "")
    why_no_answer = None if ran else f"no case has a result. The first: {cases[0].measured.reason}"
    return StudyRun(with_answer(SweepRows(rows), answer), why_no_answer)


def _results_table(study: Study, ran: Sequence[SweptCase]) -> Table:
    def differs(key: str) -> bool:
        return len({case.figure(key) for case in ran}) > 1

    serves_requests = any(case.serves_requests for case in ran)
    jobs = list(dict.fromkeys(name for case in ran for name in case.workloads))[:_MOST_JOBS_SHOWN]
    speeds, degrees, others = ["busbw_bytes_per_s", "tokens_per_s"], {}, []
    if differs("gpus"):
        speeds.append("tokens_per_s_per_gpu")
    if serves_requests:
        speeds += _SERVING_FIGURES
        degrees = {"tp": "tp", "ep": "ep"}
    elif study.searches_layouts:
        degrees = {
            key.upper(): key for key in ("tp", "pp", "cp", "ep") if any(case.figure(key) != 1 for case in ran)
        }
    if any(case.figure("fits") is False for case in ran):
        others.append("fits")
    if differs("scale_out_tiers"):
        others.append("scale_out_tiers")
    if len({case.figure("cost") for case in ran} - {None}) > 1:
        others += ["cost", "power_w"]
    if differs("total_cost") or study.heading.training_tokens:
        others += ["cost_per_million_tokens", "training_days", "training_cost"]

    def row(case: SweptCase) -> Cells:
        cells: Cells = {}
        if not serves_requests:
            cells = {"time": format_time(case.time_s), _BAND_HEADING: band_in_words(*case.band_s) or None}
        for job in jobs:
            cells |= case.cells(["time_s"], study.prices, job)
        cells |= case.cells(speeds, study.prices)
        cells |= {heading: cell(case.figure(key)) for heading, key in degrees.items()}
        return cells | case.cells([*others, "bottleneck"], study.prices)

    table = table_of("Results", study.axes, [(case.point, row(case)) for case in ran])
    return replace(table, optional=[_BAND_HEADING])


def _fastest_and_slowest(ran: Sequence[SweptCase]) -> tuple[SweptCase, SweptCase]:
    """Of cases whose times read the same, the cheapest counts as the fastest."""
    fastest = min(ran, key=lambda case: (float(f"{case.time_s:.4g}"), case.figure("cost") or 0, case.time_s))
    return fastest, max(ran, key=lambda case: case.time_s)


def _finding(ran: Sequence[SweptCase]) -> str:
    if all(case.serves_requests for case in ran):
        least, most = (pick(ran, key=lambda case: case.figure("tokens_per_s")) for pick in (min, max))
        return (
            f"Throughput runs from {least.figure('tokens_per_s'):,.0f} tokens/s "
            f"({point_in_words(least.point)}) to {most.figure('tokens_per_s'):,.0f} "
            f"({point_in_words(most.point)})."
        )
    fastest, slowest = _fastest_and_slowest(ran)
    if format_time(slowest.time_s) == format_time(fastest.time_s):
        return f"{'Every' if len(ran) > 1 else 'The'} run takes {format_time(fastest.time_s)}."
    return (
        f"Times run from {format_time(fastest.time_s)} ({point_in_words(fastest.point)}) "
        f"to {format_time(slowest.time_s)} ({point_in_words(slowest.point)})."
    )


def _key_figures(ran: Sequence[SweptCase]) -> list[KeyFigure]:
    if len(ran) < 2 or any(case.serves_requests for case in ran):
        return []
    return [
        KeyFigure.of_time(f"{word}: {point_in_words(case.point)}", case.time_s, *case.band_s)
        for word, case in zip(("fastest", "slowest"), _fastest_and_slowest(ran), strict=True)
    ]


def _warnings(study: Study, ran: Sequence[SweptCase]) -> list[str]:
    warnings = []
    workloads = (case.measured.workloads.values() for case in ran)
    if too_large := sum(any(figures.get("fits") is False for figures in of_case) for of_case in workloads):
        warnings.append(
            f"In {counted(too_large, 'case')} a model does not fit HBM, and is timed as if it did."
        )
    if study.has_bench_of_several_sizes:
        warnings.append("A bench counts at its largest size. Put `size` in [vary] for a row at each size.")
    return warnings
