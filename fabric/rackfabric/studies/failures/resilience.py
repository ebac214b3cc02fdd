"""`resilience`: how much each design slows down when parts fail, as flat rows and as an answer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Unpack

from rackfabric.base.approximations import in_order
from rackfabric.base.files.write import csv_text
from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.answers import (
    Cells,
    StudyRun,
    as_authored,
    cluster_summaries,
    flat_row,
    table_of,
    with_inputs,
    with_same_columns,
)
from rackfabric.studies.cases import OK
from rackfabric.studies.failures.charts import failure_charts
from rackfabric.studies.failures.designs import (
    TriedDesign,
    UnrunnableDesign,
    are_priced,
    leads_of_best,
    try_failures,
    verdicts,
)
from rackfabric.studies.failures.over_time import LongRun
from rackfabric.studies.failures.summary import finding_and_key_figures, resilience_notes, resilience_tables
from rackfabric.studies.grid import Point, grid
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study
from rackfabric.view.answer import Answer
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row
from rackfabric.workloads.queue.rates import FailureRate


@dataclass(frozen=True)
class ResilienceResult(Result):
    """Flat rows, each starting with its design's varied keys.

    `rows` has one for each design: `slowdown_p50`, `_p95` and `_p99` among the trials that can run, and
    `cannot_run`, the chance that one cannot; each has `_low` and `_high`, a 95% confidence interval.
    `singles` are single failures, the worst first. `rates` say how often each kind of part is down.

    With a `duration`, a row also has each job's `NAME.goodput`, their mean `goodput` and the `interruptions`.
    `work_per_cost` is its useful work for its money, as a share of the best design's, and gives the
    `verdict`: best, tie or worse. `spares` and `intervals` give the goodput with other spares, and at other
    checkpoint intervals.
    """

    rows: list[Row]
    singles: list[Row]
    trials: list[Row]
    rates: list[Row]
    spares: list[Row]
    intervals: list[Row]


@takes_options
def resilience(study: ScenarioSource, **options: Unpack[PricedStudyOptions]) -> ResilienceResult:
    """Return what the failures in a study's `[resilience]` cost each design in its `[vary]`.

    Parameters
    ----------
    study
        A shipped study's name, a TOML file, or the same tables as a dict.
    **options
        `cluster`, `workers`, `scheduler`, `checkpoint` and, for a run over time, `prices`.

    Examples
    --------
    >>> job = {"steps": [{"collective": "all-gather", "size": "1 GB"}]}
    >>> table = {"trials": 10, "part": [{"name": "rack0/switch-tray*", "down": "10%"}]}
    >>> worst = resilience({"job": [job], "resilience": table}, cluster={"ideal": True}).singles[0]
    >>> worst["part"], round(worst["slowdown"], 9)
    ('rack0/switch-tray0', 1.2)
    """
    with open_study(study, "resilience", options) as (opened, runner):
        return run_resilience(opened, runner, Detail()).result


def run_resilience(study: Study, runner: Runner, detail: Detail) -> StudyRun[ResilienceResult]:
    result = resilience_at(study, grid(study.axes), runner, detail)
    if not result.trials:
        return StudyRun(
            result, f"no design runs even with nothing down. The first: {result.rows[0]['reason']}"
        )
    answer = as_authored(result.answer, study, study.heading.finding)
    name, chart = next(iter(answer.charts.items()))
    if chart and study.heading.title:  # The author's title states the point of the first plot.
        answer = replace(answer, charts={**answer.charts, name: replace(chart, title=study.heading.title)})
    return StudyRun(with_answer(result, answer), None)


def resilience_at(study: Study, points: Sequence[Point], runner: Runner, detail: Detail) -> ResilienceResult:
    designs = try_failures(study, points, runner)
    tried = [design for design in designs if isinstance(design, TriedDesign)]
    lists: dict[str, list[Row]] = {member.name: [] for member in fields(ResilienceResult)}
    for design in designs:
        for name, rows in _rows_of(design).items():
            lists[name] += [flat_row(design.point, row) for row in rows]
    if tried and study.resilience.duration:
        rows_tried = [row for row in lists["rows"] if "goodput_margin" in row]
        for row, (lead, _), verdict in zip(rows_tried, leads_of_best(tried), verdicts(tried), strict=True):
            row["work_per_cost"] = 1 - lead
            row.setdefault("verdict", verdict)
    lists = {name: with_same_columns(rows, points) for name, rows in lists.items()}

    title = study.heading.title or f"{study.scenario.name}: what failures cost"
    finding, key_figures = finding_and_key_figures(study, tried)
    reasons: list[tuple[Point, Cells]] = [
        (design.point, {"reason": design.reason})
        for design in designs
        if isinstance(design, UnrunnableDesign)
    ]
    tables = [*resilience_tables(study, tried), table_of("No result", study.axes, reasons)]
    answer = Answer(
        title=title,
        finding=finding,
        key_figures=key_figures,
        data={
            **{name: rows for name, rows in lists.items() if name != "trials"},
            "approximations": in_order(name for design in tried for name in design.approximations),
        },
        rows=lists["rows"],
        tables=[table for table in tables if table.rows],
        charts=failure_charts(study, tried) if tried else {},
        files={"trials.csv": csv_text(lists["trials"])} if detail.files else {},
        clusters=cluster_summaries(study, (design.point for design in tried), detail, study.axes),
        warnings=resilience_notes(study.resilience, tried),
    )
    is_priced = any(design.tokens.get("cost_per_million_tokens") for design in tried)
    is_priced |= len(tried) > 1 and are_priced(tried)
    return with_answer(ResilienceResult(**lists), with_inputs(answer, study, detail, is_priced))


def _rows_of(design: TriedDesign | UnrunnableDesign) -> dict[str, list[Row]]:
    """Return what one design adds to each list of the result."""
    if isinstance(design, UnrunnableDesign):
        return {"rows": [{"status": design.status, "reason": design.reason}]}
    row: Row = {"status": OK, "reason": None, "time_s": design.healthy_time_s, "trials": len(design.trials)}
    estimates = {f"slowdown_p{percent}": estimate for percent, estimate in design.percentiles.items()}
    for name, estimate in (estimates | {"cannot_run": design.cannot_run}).items():
        row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    row["mean_speed"] = design.mean_speed
    lists = {
        "rows": [row],
        "singles": [single._asdict() | {"kind": single.kind.name} for single in design.singles],
        "trials": [{"trial": number, **trial._asdict()} for number, trial in enumerate(design.trials)],
        "rates": [_rate_row(rate, design.counts[rate.kind]) for rate in design.rates],
    }
    if run := design.long_run:
        row |= {**_long_run_columns(run), **design.tokens}
        lists["spares"] = [option._asdict() for option in run.spares]
        lists["intervals"] = [
            {"checkpoint_interval_s": time_s, "goodput": share} for time_s, share in run.intervals
        ]
    return lists


def _rate_row(rate: FailureRate, count: int) -> Row:
    shown = {key: value for key, value in vars(rate).items() if key not in ("kind", "is_per_gpu")}
    return {"name": rate.kind.name, **shown, "count": count, "mean_down": count * rate.down}


def _long_run_columns(run: LongRun) -> Row:
    row = {
        "goodput": run.goodput,
        **{f"{name}.goodput": goodput for name, goodput in run.goodputs.items()},
        "goodput_margin": run.goodput_margin,
        "goodput_low": run.goodput_range[0],
        "goodput_high": run.goodput_range[1],
        "interruptions": run.interruptions,
        "checkpoint_interval_s": run.checkpoint_interval_s,
        "best_checkpoint_interval_s": run.best_checkpoint_interval_s,
        **{f"{use}_share": share for use, share in run.shares._asdict().items() if use != "useful"},
        "gpus_in_use": run.gpus_in_use,
        "spare_gpus": run.spare_gpus,
        "group_gpus": run.group_gpus,
        "best_spare_gpus_a_rack": run.best_spares.spare_gpus_a_rack,
        "best_spare_racks": run.best_spares.spare_racks,
    }
    return row if run.fits is None else row | {"fits": run.fits}
