"""The answer of a resilience study: its finding, key figures, tables and notes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rackfabric.base.approximations import in_order
from rackfabric.base.files.write import csv_text
from rackfabric.base.units import format_time
from rackfabric.studies.asking import cluster_summaries, with_inputs
from rackfabric.studies.failures.charts import TIME_USES, failure_charts
from rackfabric.studies.failures.designs import (
    CountedRate,
    Estimate,
    SingleFailure,
    TriedDesign,
    UnrunnableDesign,
    best_over_time,
)
from rackfabric.studies.failures.over_time import LongRun
from rackfabric.studies.failures.rates import PartKind, ResilienceTable
from rackfabric.studies.rows import TableColumn, axis_columns, figure_formats, point_in_words, table_of
from rackfabric.studies.study import Study
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted

_MOST_SINGLES_SHOWN, _MOST_SINGLES_OF_A_DESIGN = 30, 12
_PERCENTILE_NAMES = {50: "median", 95: "worst 1 in 20", 99: "worst 1 in 100"}
_MUCH_WAITING = 0.05  # of a run's time
_HOUR_S = 3600


def resilience_answer(
    study: Study,
    table: ResilienceTable,
    designs: Sequence[TriedDesign | UnrunnableDesign],
    result: Mapping[str, list[Row]],
    detail: Detail,
) -> Answer:
    """`result` has the flat rows for the JSON and the CSV files. All else is made from the `designs`."""
    title = study.heading.title or f"{study.scenario.name}: what failures cost"
    tried = [design for design in designs if isinstance(design, TriedDesign)]
    unrunnable = [design for design in designs if isinstance(design, UnrunnableDesign)]
    finding, key_figures, tables = (
        ["No design runs even with nothing down."],
        list[KeyFigure](),
        list[Table](),
    )
    warnings = _notes_on_trials(table, tried)
    if tried:
        tables = [_slowdown_table(study, tried), _singles_table(study, tried), _rates_table(study, tried)]
        finding, key_figures = _finding(study, tried), _key_figures(_suffers_most(tried))
    if tried and table.duration:
        tables = _long_run_tables(study, tried, table.duration) + tables
        finding, key_figures = _long_run_summary(study, tried)
        warnings += _notes_on_long_runs(table, [design.long_run for design in tried if design.long_run])
    reason: TableColumn[UnrunnableDesign] = TableColumn("reason", lambda design: design.reason)
    tables.append(table_of("No result", [*axis_columns(study.axes), reason], unrunnable))
    answer = Answer(
        title=title,
        finding=finding,
        key_figures=key_figures,
        data={
            **{key: rows for key, rows in result.items() if key != "trials"},
            "approximations": in_order(name for design in tried for name in design.approximations),
        },
        rows=result["rows"],
        tables=[own for own in tables if own.rows],
        charts=failure_charts(study.axes, tried, title) if tried else {},
        files={"trials.csv": csv_text(result["trials"])} if detail.files else {},
        clusters=cluster_summaries(study, (design.point for design in tried), detail, study.axes),
        warnings=warnings,
    )
    is_priced = any(design.tokens.get("cost_per_million_tokens") for design in tried)
    return with_inputs(answer, study, detail, is_priced)


def _percent(share: float) -> str:
    """A share near 100% gets another digit, since what it lacks is what matters."""
    return f"{100 * share:.{4 if share > 0.9 else 3}g}%"


def _slower(slowdown: float) -> str:
    return f"{slowdown - 1:.1%} slower" if slowdown >= 1.0005 else "no slower"


def _suffers_most(tried: Sequence[TriedDesign]) -> TriedDesign:
    return max(tried, key=lambda own: (own.stopped_trials, own.percentiles[99].value or 0, -own.mean_speed))


def _finding(study: Study, tried: Sequence[TriedDesign]) -> list[str]:
    design, sentences, subject = _suffers_most(tried), [], "The work"
    if len(tried) > 1:
        subject = f"In the design that suffers most ({point_in_words(design.point, study.axes)}), the work"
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


def _estimate_in_words(estimate: Estimate, written: Callable[[float], str] = "{:.3f}".format) -> str | None:
    value, low, high = (None if number is None else written(number) for number in estimate)
    if value is None:
        return None
    if low and high:
        return f"{value} ({low} to {high})"
    if low or high:
        return f"{value} ({low} or more)" if low else f"{value} ({high} or less)"
    return f"{value} (too few trials)"


def _slowdown_table(study: Study, tried: Sequence[TriedDesign]) -> Table:
    def percentile(percent: int, heading: str) -> TableColumn[TriedDesign]:
        return TableColumn(heading, lambda design: _estimate_in_words(design.percentiles[percent]))

    columns: list[TableColumn[TriedDesign]] = [
        *axis_columns(study.axes),
        TableColumn("healthy time", lambda design: design.healthy_time_s, format_time),
        *(percentile(percent, heading) for percent, heading in _PERCENTILE_NAMES.items()),
        TableColumn("cannot run", lambda design: _estimate_in_words(design.cannot_run, _percent)),
        TableColumn("mean speed", lambda design: design.mean_speed, _percent),
    ]
    return table_of("Slowdown at a random moment, with 95% confidence intervals", columns, tried)


def _distinct_singles(singles: Sequence[SingleFailure]) -> list[SingleFailure]:
    """Return one design's single failures, merging those of the same kind and the same slowdown."""
    merged: dict[tuple[PartKind, float | None], SingleFailure] = {}
    for single in {own.part: own for own in singles}.values():  # A NIC and its cable go by one name.
        key = single.kind, single.slowdown and round(single.slowdown, 4)
        merged[key] = (
            merged[key]._replace(alike=merged[key].alike + single.alike) if key in merged else single
        )
    return list(merged.values())


def _singles_table(study: Study, tried: Sequence[TriedDesign]) -> Table:
    each = min(max(_MOST_SINGLES_SHOWN // len(tried), 1), _MOST_SINGLES_OF_A_DESIGN)
    columns: list[TableColumn[SingleFailure]] = [
        *axis_columns(study.axes),
        TableColumn("part", lambda single: single.part),
        TableColumn("parts like it", lambda single: single.alike, "{:,}".format),
        TableColumn("slowdown", lambda own: "cannot run" if own.slowdown is None else f"{own.slowdown:.3f}"),
    ]
    worst = [single for design in tried for single in _distinct_singles(design.singles)[:each]]
    return table_of("The worst single failures", columns, worst)


def _rates_table(study: Study, tried: Sequence[TriedDesign]) -> Table:
    def in_hours(time_s: float) -> str:
        hours = time_s / _HOUR_S
        return f"{hours:,.6g} h" if hours < 1e5 else f"{hours:,.0f} h"

    rates = tried[0].rates
    columns: list[TableColumn[CountedRate]] = [TableColumn("parts", lambda own: own.rate.kind.name)]
    if any(own.rate.cause for own in rates):
        columns.append(TableColumn("cause", lambda own: own.rate.cause))
    columns += [
        TableColumn("count", lambda own: own.parts, "{:,}".format),
        TableColumn("MTBF", lambda own: own.rate.mtbf_s, in_hours),
        TableColumn("repair", lambda own: own.rate.repair_s, format_time),
        TableColumn("down, on average", lambda own: own.mean_down, "{:.3g}".format),
        TableColumn("source of the rate", lambda own: own.rate.source),
    ]
    whose = f": {point_in_words(tried[0].point, study.axes)}" if len(tried) > 1 else ""
    return table_of(f"Failure rates{whose}", columns, rates)


def _notes_on_trials(table: ResilienceTable, tried: Sequence[TriedDesign]) -> list[str]:
    notes = ["Parts fail independently, and the slowdowns are those of the trials that can run."]
    if not table.duration and any(own.slowdowns and own.percentiles[99].high is None for own in tried):
        notes.append(
            "Too few trials ran to be sure of the worst moment in 100, which may be far worse. That "
            "takes 368. Raise `trials` in [resilience]."
        )
    if not table.part:
        coverage = "" if table.duration else "They cover the network and not the GPUs. "
        notes.append(
            f"The failure rates are defaults, measured on other hardware. {coverage}"
            "Give your own in [[resilience.part]]."
        )
    uses_default_repair = any(rate.repair_s == table.repair for rate in table.rates())
    if "repair" not in table.model_fields_set and uses_default_repair:
        notes.append("A repair is assumed to take 24 h. Set `repair` in [resilience].")
    return notes


def _rough_time(time_s: float) -> str:
    """Return a time in two digits of hours, minutes or seconds."""
    unit_s = _HOUR_S if time_s >= 2 * _HOUR_S else 60 if time_s >= 120 else 1
    return format_time(float(f"{time_s / unit_s:.2g}") * unit_s)


def _best_spares_in_words(run: LongRun) -> str:
    best, spares = run.best_spares, []
    if best.spare_gpus_a_rack:
        spares.append(f"{counted(best.spare_gpus_a_rack, 'GPU')} in each rack")
    if best.spare_racks:
        spares.append(counted(best.spare_racks, "whole rack"))
    return " and ".join(spares) or "none"


def _long_run_summary(study: Study, tried: Sequence[TriedDesign]) -> tuple[list[str], list[KeyFigure]]:
    """Return the finding and the key figures of the best design's long run."""
    design, run = best_over_time(tried)
    opening, label = "Over the run", "useful share of the time"
    if len(tried) > 1:
        name = point_in_words(design.point, study.axes)
        opening, label = f"In the best design ({name})", f"{label}: {name}"
    finding = [
        f"{opening}, {run.goodput:.1%} of the time is useful, with about {run.interruptions:,.0f} "
        "interruptions.",
        f"The best checkpoint interval is {_rough_time(run.best_checkpoint_interval_s)}.",
        f"Spares that pay for themselves: {_best_spares_in_words(run)}.",
    ]
    return finding, [
        KeyFigure(label, f"{run.goodput:.1%}"),
        KeyFigure("interruptions", f"{run.interruptions:,.0f}"),
    ]


def _long_run_tables(study: Study, tried: Sequence[TriedDesign], duration_s: float) -> list[Table]:
    def of_run(
        heading: str, value: Callable[[LongRun], Any], written: Callable[[Any], str] = str
    ) -> TableColumn[TriedDesign]:
        return TableColumn(heading, lambda own: value(own.long_run) if own.long_run else None, written)

    def of_tokens(key: str) -> TableColumn[TriedDesign]:
        shown = figure_formats(study.prices)[key]
        return TableColumn(shown.heading, lambda design: design.tokens.get(key), shown.written)

    def of_use(number: int, heading: str) -> TableColumn[TriedDesign]:
        return of_run(heading, lambda run: run.shares[number], "{:.1%}".format)

    keys = axis_columns(study.axes)
    figures = [
        of_run("goodput", lambda run: run.goodput, "{:.1%}".format),
        of_run("interruptions", lambda run: run.interruptions, "{:,.1f}".format),
        of_run("best interval", lambda run: run.best_checkpoint_interval_s, _rough_time),
        of_run("spare GPUs", lambda run: run.spare_gpus, "{:,}".format),
        of_run("spares that pay", _best_spares_in_words),
        of_tokens("cost_per_million_tokens"),
        of_tokens("training_days"),
    ]
    uses = [of_use(number, heading) for number, heading in enumerate(TIME_USES)]
    return [
        table_of(f"A run of {format_time(duration_s)}", keys + figures, tried),
        table_of("Where the time goes", keys + uses, tried),
    ]


def _notes_on_long_runs(table: ResilienceTable, runs: Sequence[LongRun]) -> list[str]:
    notes = []
    if any(run.fits is False for run in runs):
        notes.append(
            "The model does not fit in HBM in some designs, so they have no tokens and no cost for them."
        )
    if any(run.shares.waiting > _MUCH_WAITING for run in runs):
        notes.append(
            "With too few spares, the job waits for repairs. Give it fewer `ranks` than there are GPUs."
        )
    if assumed := [key for key in ("checkpoint_write", "restart") if key not in table.model_fields_set]:
        times = " and ".join(f"{key} = {format_time(getattr(table, key))}" for key in assumed)
        notes.append(f"Assumed: {times}. Set your own in [resilience].")
    return notes
