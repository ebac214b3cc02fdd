"""Run a scenario at every point of a grid, and compare the cases."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Unpack

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError
from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.base.units import format_time, parse_size
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.asking import StudyRun, authored_plots, cluster_summaries, open_study, with_inputs
from rackfabric.studies.cases import OK, Case, Outcome
from rackfabric.studies.grid import Point, columns, grid
from rackfabric.studies.measure import measure
from rackfabric.studies.rows import (
    DesignSize,
    FigureFormat,
    TableColumn,
    axis_columns,
    figure_formats,
    flat_row,
    point_in_words,
    table_of,
    with_same_columns,
    yes_or_no,
)
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.studies.sweep_charts import sweep_charts
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import ResultList, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import band_in_words, counted

_MOST_JOBS_SHOWN = 4
_BAND_HEADING = "likely"
_SERVING_FIGURES = (
    FigureFormat("time_to_first_token_s", "first token", format_time),
    FigureFormat("time_per_token_s", "each later", format_time),
    FigureFormat("prefill_gpus", "prefill GPUs"),
    FigureFormat("decode_gpus", "decode GPUs"),
    FigureFormat("tp", "tp"),
    FigureFormat("ep", "ep"),
)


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


def run_sweep(study: Study, runner: Runner, detail: Detail) -> StudyRun[SweepRows]:
    points = grid(study.axes)
    outcomes = runner.run([Case(measure, snapshot) for snapshot in study.snapshots(points)], "cases")
    study.check_some_built(outcomes)
    cases = [SweptCase.of(study, point, outcome) for point, outcome in zip(points, outcomes, strict=True)]
    varied_keys = [name for point in points for name in columns(point)]
    rows = with_same_columns([case.row() for case in cases], first=varied_keys)

    answer, why_no_answer = _answer(study, cases, rows, detail), None
    if any(case.status == OK for case in cases):
        answer = answer.as_authored(study.heading.finding, authored_plots(answer, study))
    else:
        why_no_answer = f"no case has a result. The first: {cases[0].reason}"
    return StudyRun(with_answer(SweepRows(rows), answer), why_no_answer)


@dataclass(frozen=True)
class SweptCase:
    """What was found at one point. `workloads` has the figures of each job and bench, by its name."""

    point: Point
    status: str
    reason: str | None
    size: DesignSize
    workloads: Mapping[str, Row]
    approximations: Sequence[Approximation]
    overall: Row  # the time, size and cost of the whole case, then the figures of its only workload

    @classmethod
    def of(cls, study: Study, point: Point, outcome: Outcome) -> "SweptCase":
        bill = study.bill(outcome)
        size, workloads = DesignSize.of(outcome, bill, study.prices), study.priced_workloads(outcome, bill)
        overall = {
            "time_s": outcome.get("time_s"),
            "status": outcome["status"],
            "reason": outcome.get("reason"),
            **vars(size),
            "bottleneck": outcome.get("bottleneck"),
        }
        if len(workloads) == 1:
            [figures] = workloads.values()
            # A job that runs alone has no other to slow it down.
            overall |= {
                key: value for key, value in figures.items() if key not in overall and key != "slowdown"
            }
        return cls(
            point,
            outcome["status"],
            outcome.get("reason"),
            size,
            workloads,
            outcome.get("approximations", ()),
            overall,
        )

    def figure(self, key: str, workload: str | None = None) -> Any:
        return (self.overall if workload is None else self.workloads.get(workload, {})).get(key)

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
        figures |= {key: value for key, value in self.overall.items() if key not in figures}
        if len(self.workloads) > 1:
            figures |= {f"{name}.{key}": v for name, own in self.workloads.items() for key, v in own.items()}
        return flat_row(self.point, figures)


def _answer(study: Study, cases: Sequence[SweptCase], rows: list[Row], detail: Detail) -> Answer:
    title = study.heading.title or f"{study.scenario.name}: a sweep of {counted(len(cases), 'case')}"
    ran = [case for case in cases if case.status == OK]
    missed = [case for case in cases if case.status != OK]
    reasons: list[TableColumn[SweptCase]] = [
        *axis_columns(study.axes),
        TableColumn("status", lambda case: case.status),
        TableColumn("reason", lambda case: case.reason),
    ]
    tables = [_results_table(study, ran), table_of("No result", reasons, missed)]
    finding = [_finding(ran)] if ran else ["No case has a result."]
    if ran and missed:
        finding.append(f"{counted(len(missed), 'case')} of {len(cases):,} had no result.")
    answer = Answer(
        title=title,
        finding=finding,
        key_figures=_key_figures(ran),
        data={
            "varied": [axis.name for axis in study.axes],
            "rows": rows,
            "approximations": in_order(name for case in ran for name in case.approximations),
        },
        rows=rows,
        tables=[table for table in tables if table.rows],
        charts=sweep_charts(study, cases, title) if ran else {},
        clusters=cluster_summaries(study, (case.point for case in ran), detail, study.axes),
        warnings=_warnings(study, ran),
    )
    return with_inputs(answer, study, detail)


def _results_table(study: Study, ran: Sequence[SweptCase]) -> Table:
    def differs(key: str) -> bool:
        return len({case.figure(key) for case in ran}) > 1

    formats = figure_formats(study.prices)
    serves_requests = any(case.serves_requests for case in ran)
    shown: list[TableColumn[SweptCase]] = axis_columns(study.axes)
    if not serves_requests:
        shown.append(formats["time_s"].column())
        shown.append(TableColumn(_BAND_HEADING, lambda case: band_in_words(*case.band_s) or None))
    jobs = dict.fromkeys(name for case in ran if len(case.workloads) > 1 for name in case.workloads)
    shown += [formats["time_s"].column(job) for job in list(jobs)[:_MOST_JOBS_SHOWN]]

    figures = [formats["busbw_bytes_per_s"], formats["tokens_per_s"]]
    if differs("gpus"):
        figures.append(FigureFormat("tokens_per_s_per_gpu", "a GPU", "{:,.0f}".format))
    if serves_requests:
        figures += _SERVING_FIGURES
    elif study.searches_layouts:
        degrees = (key for key in ("tp", "pp", "cp", "ep") if any(case.figure(key) != 1 for case in ran))
        figures += [FigureFormat(key, key.upper()) for key in degrees]
    if any(case.figure("fits") is False for case in ran):
        figures.append(FigureFormat("fits", "fits HBM", yes_or_no))
    if differs("scale_out_tiers"):
        figures.append(FigureFormat("scale_out_tiers", "tiers"))
    if len({case.size.cost for case in ran} - {None}) > 1:
        figures += [formats["cost"], formats["power_w"]]
    if differs("total_cost") or study.heading.training_tokens:
        figures += [formats[key] for key in ("cost_per_million_tokens", "training_days", "training_cost")]
    figures.append(FigureFormat("bottleneck", "bottleneck"))
    shown += [figure.column() for figure in figures]
    return replace(table_of("Results", shown, ran), optional=[_BAND_HEADING])


def _fastest_and_slowest(ran: Sequence[SweptCase]) -> tuple[SweptCase, SweptCase]:
    """Of cases whose times read the same, the cheapest counts as the fastest."""
    fastest = min(ran, key=lambda case: (float(f"{case.time_s:.4g}"), case.size.cost or 0, case.time_s))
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
    if too_large := sum(any(own.get("fits") is False for own in case.workloads.values()) for case in ran):
        warnings.append(
            f"In {counted(too_large, 'case')} a model does not fit HBM, and is timed as if it did."
        )
    if study.has_bench_of_several_sizes:
        warnings.append("A bench counts at its largest size. Put `size` in [vary] for a row at each size.")
    return warnings
