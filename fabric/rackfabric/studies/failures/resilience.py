"""`resilience`: how much each design slows down when parts fail, as flat rows and as an answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Unpack

from rackfabric.base.approximations import in_order
from rackfabric.base.files.write import csv_text
from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.base.units import format_time
from rackfabric.questions.scenario.source import Scenario, ScenarioSource
from rackfabric.studies.answers import (
    Cells,
    StudyRun,
    as_authored,
    cell,
    cluster_summaries,
    figure_text,
    flat_row,
    heading_of,
    point_in_words,
    table_of,
    with_inputs,
    with_same_columns,
)
from rackfabric.studies.cases import OK
from rackfabric.studies.failures.charts import TIME_USES, failure_charts
from rackfabric.studies.failures.designs import (
    Estimate,
    SingleFailure,
    TriedDesign,
    UnrunnableDesign,
    best_over_time,
    leads_of_best,
    try_failures,
    verdicts,
)
from rackfabric.studies.failures.over_time import LongRun
from rackfabric.studies.failures.spares import spares_in_words
from rackfabric.studies.grid import Point, grid
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted
from rackfabric.workloads.queue.rates import FailureRate, PartKind, ResilienceTable

_MOST_SINGLES_SHOWN, _MOST_SINGLES_OF_A_DESIGN = 30, 12
_PERCENTILE_NAMES = {50: "median", 95: "worst 1 in 20", 99: "worst 1 in 100"}
_MOST_TIES_NAMED = 3
_MUCH_WAITING = 0.05  # of a run's time
_HOUR_S = 3600


def _finding_and_key_figures(study: Study, tried: Sequence[TriedDesign]) -> tuple[list[str], list[KeyFigure]]:
    """Return the finding and key figures: of the best long run, or else of the design that suffers most."""
    if not tried:
        return ["No design runs even with nothing down."], []
    if study.resilience.duration:
        return _long_run_finding(study, tried)
    design = max(
        tried,
        key=lambda design: (design.stopped_trials, design.percentiles[99].value or 0, -design.mean_speed),
    )
    subject = "The work"
    if len(tried) > 1:
        subject = f"In the design that suffers most ({point_in_words(design.point, study.axes)}), the work"
    return _finding(subject, design), _key_figures(design)


def _finding(subject: str, design: TriedDesign) -> list[str]:
    sentences = []
    typical, rare = design.percentiles[50].value, design.percentiles[99].value
    if typical is not None and rare is not None:
        sentences.append(
            f"{subject} is {_slower(typical)} at a typical moment, and {_slower(rare)} at the worst moment "
            "in 100."
        )
        subject = "It"
    trials = counted(len(design.trials), "trial")
    if design.stopped_trials:
        sentences.append(f"{subject} cannot run in {design.stopped_trials:,} of {trials}.")
    else:
        sentences.append(f"{subject} runs in all {trials}.")
    if design.singles:
        worst = design.singles[0]
        effect = "stops it" if worst.slowdown is None else f"makes it {_slower(worst.slowdown)}"
        sentences.append(f"The worst single failure, {worst.part}, {effect}.")
    return sentences


def _key_figures(design: TriedDesign) -> list[KeyFigure]:
    figures = [KeyFigure.of_time("healthy time", design.healthy_time_s)]
    for percent, label in ((50, "a typical moment"), (99, "the worst moment in 100")):
        slowdown, _, high = design.percentiles[percent]
        if slowdown is not None:
            note = f"at most {high - 1:.1%}, with 95% confidence" if high else "too few trials to be sure"
            figures.append(KeyFigure(label, _slower(slowdown), note))
    share, _, high = design.cannot_run
    if share is not None and high is not None:
        note = f"at most {_percent(high)}, with 95% confidence"
        figures.append(KeyFigure("moments when it cannot run", _percent(share), note))
    return figures


def _long_run_finding(study: Study, tried: Sequence[TriedDesign]) -> tuple[list[str], list[KeyFigure]]:
    design, run = best_over_time(tried)
    opening, label, finding = "Over the run", "useful share of the time", []
    if len(tried) > 1:
        name = point_in_words(design.point, study.axes)
        opening, label = f"In the best design ({name})", f"{label}: {name}"
        if ties := [other for other, verdict in zip(tried, verdicts(tried), strict=True) if verdict == "tie"]:
            names = [f"({point_in_words(other.point, study.axes)})" for other in (design, *ties)]
            more = f" and {len(names) - _MOST_TIES_NAMED:,} more" if len(names) > _MOST_TIES_NAMED else ""
            finding.append(f"It is a tie between {' and '.join(names[:_MOST_TIES_NAMED])}{more}.")
            opening = "In the first"
    finding.append(
        f"{opening}, {run.goodput:.1%} of the time is useful, with about {run.interruptions:,.0f} "
        "interruptions."
    )
    if len(tried) > 1 and len(finding) == 1:
        lead = sorted(lead for lead, _ in leads_of_best(tried))[1]
        is_within_luck = run.goodput * (1 - lead) > run.goodput_range[0]
        luck = ", though a single run may be a tie or go the other way" if is_within_luck else ""
        finding.append(f"On average it leads the next by {lead:.1%}{luck}.")
    whose = ""
    if len(run.goodputs) > 1:
        worst, whose = min(run.goodputs, key=run.goodputs.__getitem__), " of the largest job"
        finding.append(f"Job {worst} fares worst, with {run.goodputs[worst]:.1%}.")
    finding += [
        f"Spares that pay for themselves: {spares_in_words(run.spares)}.",
        f"The best checkpoint interval{whose} is {_rough_time(run.best_checkpoint_interval_s)}.",
    ]
    return finding, [
        KeyFigure(label, f"{run.goodput:.1%}"),
        KeyFigure("interruptions", f"{run.interruptions:,.0f}"),
    ]


def _tables(study: Study, tried: Sequence[TriedDesign]) -> Iterator[Table]:
    if not tried:
        return
    if duration_s := study.resilience.duration:
        yield from _long_run_tables(study, tried, duration_s)
    rows = [(design.point, _slowdown_cells(design)) for design in tried]
    yield table_of("Slowdown at a random moment, with 95% confidence intervals", study.axes, rows)

    each = min(max(_MOST_SINGLES_SHOWN // len(tried), 1), _MOST_SINGLES_OF_A_DESIGN)
    rows = [(design.point, cells) for design in tried for cells in _singles_cells(design.singles)[:each]]
    yield table_of("The worst single failures", study.axes, rows)

    first = tried[0]
    whose = f": {point_in_words(first.point, study.axes)}" if len(tried) > 1 else ""
    yield table_of(
        f"Failure rates{whose}", [], [(first.point, _rate_cells(first, rate)) for rate in first.rates]
    )


def _long_run_tables(study: Study, tried: Sequence[TriedDesign], duration_s: float) -> Iterator[Table]:
    def cells(run: LongRun, tokens: Mapping[str, float]) -> Cells:
        priced = ("cost_per_million_tokens", "training_days")
        return {
            "goodput": f"{run.goodput:.1%}",
            "interruptions": f"{run.interruptions:,.1f}",
            "best interval": _rough_time(run.best_checkpoint_interval_s),
            "spare GPUs": f"{run.spare_gpus:,}",
            "spares that pay": spares_in_words(run.spares, names_ties=False),
            **{heading_of(key): figure_text(key, tokens.get(key), study.prices) for key in priced},
        }

    runs = [(design, design.long_run) for design in tried if design.long_run]
    rows = [
        (design.point, cells(run, design.tokens) | {"verdict": verdict if len(runs) > 1 else None})
        for (design, run), verdict in zip(runs, verdicts(tried), strict=True)
    ]
    yield table_of(f"A run of {format_time(duration_s)}", study.axes, rows)
    rows = [
        (design.point, {use: f"{share:.1%}" for use, share in zip(TIME_USES, run.shares, strict=True)})
        for design, run in runs
    ]
    yield table_of("Where the time goes", study.axes, rows)
    rows = [
        (design.point, {"job": name, "goodput": f"{goodput:.1%}"})
        for design, run in runs
        for name, goodput in run.goodputs.items()
        if len(run.goodputs) > 1
    ]
    yield table_of("Each job", study.axes, rows)


def _slowdown_cells(design: TriedDesign) -> Cells:
    return {
        "healthy time": format_time(design.healthy_time_s),
        **{
            name: _estimate_in_words(design.percentiles[percent])
            for percent, name in _PERCENTILE_NAMES.items()
        },
        "cannot run": _estimate_in_words(design.cannot_run, _percent),
        "mean speed": _percent(design.mean_speed),
    }


def _singles_cells(singles: Sequence[SingleFailure]) -> list[Cells]:
    """Return a row for each of a design's single failures, merging those of the same kind and slowdown."""
    groups: dict[tuple[PartKind, float | None], list[SingleFailure]] = {}
    for single in {single.part: single for single in singles}.values():  # A NIC and its cable go by one name.
        groups.setdefault((single.kind, single.slowdown and round(single.slowdown, 4)), []).append(single)
    return [
        {
            "part": group[0].part,
            "parts like it": f"{sum(single.alike for single in group):,}",
            "slowdown": cell(group[0].slowdown, "{:.3f}".format) or "cannot run",
        }
        for group in groups.values()
    ]


def _rate_cells(design: TriedDesign, rate: FailureRate) -> Cells:
    def in_hours(time_s: float) -> str:
        hours = time_s / _HOUR_S
        return f"{hours:,.6g} h" if hours < 1e5 else f"{hours:,.0f} h"

    return {
        "parts": rate.kind.name,
        "cause": rate.cause if any(other.cause for other in design.rates) else None,
        "count": f"{design.counts[rate.kind]:,}",
        "MTBF": cell(rate.mtbf_s, in_hours),
        "repair": cell(rate.repair_s, format_time),
        "down, on average": f"{design.counts[rate.kind] * rate.down:.3g}",
        "source of the rate": rate.source,
    }


def _notes(table: ResilienceTable, tried: Sequence[TriedDesign], has_store: bool) -> list[str]:
    notes = ["Parts fail independently, and the slowdowns are those of the trials that can run."]
    if not table.duration and any(
        design.slowdowns and design.percentiles[99].high is None for design in tried
    ):
        notes.append(
            "Too few trials ran to be sure of the worst moment in 100, which may be far worse. That "
            "takes 368. Raise `trials` in [resilience]."
        )
    if table.duration:
        notes += table.assumptions(has_store)
    elif not table.part:
        notes.append(
            "The failure rates are defaults, measured on other hardware. They cover the network and not the "
            "GPUs. Give your own in [[resilience.part]]."
        )
    uses_default_repair = any(rate.repair_s == table.repair for rate in table.rates())
    if "repair" not in table.model_fields_set and uses_default_repair and not table.duration:
        notes.append("A repair is assumed to take 24 h. Set `repair` in [resilience].")
    runs = [design.long_run for design in tried if design.long_run]
    if any(run.fits is False for run in runs):
        notes.append(
            "The model does not fit in HBM in some designs, so they have no tokens and no cost for them."
        )
    if any(run.shares.waiting > _MUCH_WAITING for run in runs):
        notes.append(
            "With too few spares, the job waits for repairs. Give it fewer `ranks` than there are GPUs."
        )
    return notes


def _has_store(scenario: Scenario) -> bool:
    return "storage.rate" in scenario.cluster.settings or "storage.rate" in scenario.topology().figures


def _percent(share: float) -> str:
    """Write a share near 100% with one more digit, because its distance from 100% is what matters."""
    return f"{100 * share:.{4 if share > 0.9 else 3}g}%"


def _slower(slowdown: float) -> str:
    return f"{slowdown - 1:.1%} slower" if slowdown >= 1.0005 else "no slower"


def _estimate_in_words(estimate: Estimate, written: Callable[[float], str] = "{:.3f}".format) -> str | None:
    value, low, high = (None if number is None else written(number) for number in estimate)
    if value is None:
        return None
    if low and high:
        return f"{value} ({low} to {high})"
    if low or high:
        return f"{value} ({low} or more)" if low else f"{value} ({high} or less)"
    return f"{value} (too few trials)"


def _rough_time(time_s: float) -> str:
    """Return a time in two digits of hours, minutes or seconds."""
    unit_s = _HOUR_S if time_s >= 2 * _HOUR_S else 60 if time_s >= 120 else 1
    return format_time(float(f"{time_s / unit_s:.2g}") * unit_s)


@dataclass(frozen=True)
class ResilienceResult(Result):
    """Flat rows, each starting with its design's varied keys.

    `rows` has one for each design: `slowdown_p50`, `_p95` and `_p99` among the trials that can run, and
    `cannot_run`, the chance that one cannot; each has `_low` and `_high`, a 95% confidence interval.
    `singles` are single failures, the worst first. `rates` say how often each kind of part is down.

    With a `duration`, a row also has each job's `NAME.goodput`, their mean `goodput`, the `interruptions` and
    a `verdict`: best, tie or worse. `spares` and `intervals` give the goodput with other spares, and at other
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
    return StudyRun(with_answer(result, as_authored(result.answer, study, study.heading.finding)), None)


def resilience_at(study: Study, points: Sequence[Point], runner: Runner, detail: Detail) -> ResilienceResult:
    designs = try_failures(study, points, runner)
    tried = [design for design in designs if isinstance(design, TriedDesign)]
    lists: dict[str, list[Row]] = {member.name: [] for member in fields(ResilienceResult)}
    for design in designs:
        for name, rows in _rows_of(design).items():
            lists[name] += [flat_row(design.point, row) for row in rows]
    if tried and study.resilience.duration:
        for row, verdict in zip(
            (r for r in lists["rows"] if "goodput_margin" in r), verdicts(tried), strict=True
        ):
            row.setdefault("verdict", verdict)
    lists = {name: with_same_columns(rows, points) for name, rows in lists.items()}

    title = study.heading.title or f"{study.scenario.name}: what failures cost"
    finding, key_figures = _finding_and_key_figures(study, tried)
    reasons: list[tuple[Point, Cells]] = [
        (design.point, {"reason": design.reason})
        for design in designs
        if isinstance(design, UnrunnableDesign)
    ]
    tables = [*_tables(study, tried), table_of("No result", study.axes, reasons)]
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
        charts=failure_charts(study.axes, tried, title) if tried else {},
        files={"trials.csv": csv_text(lists["trials"])} if detail.files else {},
        clusters=cluster_summaries(study, (design.point for design in tried), detail, study.axes),
        warnings=_notes(study.resilience, tried, any(map(_has_store, map(study.at, points)))),
    )
    is_priced = any(design.tokens.get("cost_per_million_tokens") for design in tried)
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
