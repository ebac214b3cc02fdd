"""Failure trials as an answer."""

from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path

from rackfabric.base.files.write import csv_text, write_text
from rackfabric.base.units import format_time
from rackfabric.present.answer import Answer, KeyFigure, counted, drawn_by
from rackfabric.present.studies.goodput import best_design, goodput_finding, goodput_notes, goodput_tables
from rackfabric.present.studies.shared import Column, axis_columns, clusters_of, named, table_of, with_inputs
from rackfabric.results import Row
from rackfabric.studies.cases import OK
from rackfabric.studies.failures.resilience import ResilienceResult, failure_table
from rackfabric.studies.grid import Point
from rackfabric.studies.study import Study

_SINGLES_SHOWN = 30
_PERCENTILES = {50: "median", 95: "worst 1 in 20", 99: "worst 1 in 100"}


def resilience_answer(study: Study, points: Sequence[Point], result: ResilienceResult) -> Answer:
    title = study.heading.title or f"{study.scenario.name}: what failures cost"
    ran = [row for row in result.rows if row["status"] == OK]
    missed = [row for row in result.rows if row["status"] != OK]
    keys = axis_columns(study.axes)
    estimates = [Column(f"slowdown_p{p}", name) for p, name in _PERCENTILES.items()]
    estimates.append(Column("cannot_run", "cannot run"))
    summary = [
        Column("time_s", "healthy time", format_time),
        *estimates,
        Column("mean_speed", "mean speed", _share),
    ]
    singles = [
        Column("part", "part"),
        Column("alike", "parts like it", "{:,}".format),
        Column("effect", "slowdown"),
    ]
    rates = [
        Column("name", "parts"),
        *[Column("cause", "cause")] * any(row["cause"] for row in result.rates),
        Column("count", "count", "{:,}".format),
        Column("mtbf_s", "MTBF", _hours),
        Column("repair_s", "repair", format_time),
        Column("mean_down", "down, on average", "{:.3g}".format),
        Column("source", "source of the rate"),
    ]
    first = [row for row in result.rates if named(row, study.axes) == named(ran[0], study.axes)]
    is_timed = bool(ran and failure_table(study).duration)
    tables = [
        *(goodput_tables(study, ran) if is_timed else []),
        table_of(
            "Slowdown at a random moment, with 95% confidence intervals",
            keys + summary,
            [row | {column.key: _with_interval(row, column.key) for column in estimates} for row in ran],
        ),
        table_of("The worst single failures", keys + singles, _worst_singles(study, result, len(ran))),
        table_of("Failure rates" + (f": {named(ran[0], study.axes)}" if len(ran) > 1 else ""), rates, first),
        table_of("No result", [*keys, Column("reason", "reason")], missed),
    ]

    def write_trials(path: Path) -> None:
        write_text(path, csv_text(result.trials))

    figures = {"goodput": drawn_by("failures", "goodput_figure", study, result, title)} if is_timed else {}
    figures["failures"] = drawn_by("failures", "failure_figure", study, result, title)
    answer = Answer(
        title=title,
        finding=goodput_finding(study, ran) if is_timed else _finding(study, result, ran),
        key_figures=_key_figures(study, ran, is_timed) if ran else [],
        data={key: rows for key, rows in vars(result).items() if key != "trials"},
        rows=result.rows,
        tables=[table for table in tables if table.rows],
        figures=figures if ran else {},
        files={"trials.csv": write_trials},
        clusters=clusters_of(
            study, (p for p, r in zip(points, result.rows, strict=True) if r["status"] == OK)
        ),
        warnings=_notes(study, ran) + (goodput_notes(study, ran) if is_timed else []),
    )
    return with_inputs(answer, study, priced=any(row.get("cost_per_million_tokens") for row in ran))


def _hours(time_s: float) -> str:
    return f"{time_s / 3600:,.6g} h" if time_s < 3.6e8 else f"{time_s / 3600:,.0f} h"


def _share(share: float) -> str:
    return f"{100 * share:.{4 if share > 0.9 else 3}g}%"


def _with_interval(row: Row, key: str) -> str | None:
    written = _share if key == "cannot_run" else "{:.3f}".format
    value, low, high = (
        "" if row[key + end] is None else written(row[key + end]) for end in ("", "_low", "_high")
    )
    if row[key] is None:
        return None
    ends = (
        f"{low} to {high}" if low and high else f"{low} or more" if low else f"{high} or less" if high else ""
    )
    return f"{value} ({ends or 'too few trials'})"


def distinct_singles(singles: Sequence[Row]) -> list[Row]:
    """Return one design's single failures, merging those of the same kind and the same slowdown."""
    joined: dict[tuple[str, float | None], Row] = {}
    for row in {row["part"]: row for row in singles}.values():  # A NIC and its cable go by one name.
        key = row["kind"], row["slowdown"] and round(row["slowdown"], 4)
        joined[key] = joined[key] | {"alike": joined[key]["alike"] + row["alike"]} if key in joined else row
    return list(joined.values())


def _worst_singles(study: Study, result: ResilienceResult, designs: int) -> list[Row]:
    each = min(max(_SINGLES_SHOWN // max(designs, 1), 1), 12)
    return [
        row | {"effect": "cannot run" if row["slowdown"] is None else f"{row['slowdown']:.3f}"}
        for _, rows in groupby(result.singles, lambda row: named(row, study.axes))
        for row in islice(distinct_singles(list(rows)), each)
    ]


def _suffers_most(ran: Sequence[Row]) -> Row:
    return max(ran, key=lambda row: (row["cannot_run"], row["slowdown_p99"] or 0, -row["mean_speed"]))


def _slower(slowdown: float) -> str:
    return f"{slowdown - 1:.1%} slower" if slowdown >= 1.0005 else "no slower"


def _key_figures(study: Study, ran: Sequence[Row], is_timed: bool) -> list[KeyFigure]:
    if is_timed:
        best = best_design(ran)
        name = f": {named(best, study.axes)}" if len(ran) > 1 else ""
        return [
            KeyFigure(f"useful share of the time{name}", f"{best['goodput']:.1%}"),
            KeyFigure("interruptions", f"{best['interruptions']:,.0f}"),
        ]
    row = _suffers_most(ran)
    figures = [
        KeyFigure(
            label,
            _slower(slowdown),
            f"at most {high - 1:.1%}, with 95% confidence"
            if (high := row[f"slowdown_p{p}_high"])
            else "too few trials to be sure",
        )
        for p, label in ((50, "a typical moment"), (99, "the worst moment in 100"))
        if (slowdown := row[f"slowdown_p{p}"]) is not None
    ]
    stopped = KeyFigure(
        "moments when it cannot run",
        _share(row["cannot_run"]),
        f"at most {_share(row['cannot_run_high'])}, with 95% confidence",
    )
    return [KeyFigure.of_time("healthy time", row["time_s"]), *figures, stopped]


def _finding(study: Study, result: ResilienceResult, ran: Sequence[Row]) -> str:
    if not ran:
        return "No design runs even with nothing down."
    row = _suffers_most(ran)
    design = named(row, study.axes)
    text = f"In the design that suffers most ({design}), the work" if len(ran) > 1 else "The work"
    if row["slowdown_p50"] is not None:
        typical, rare = (_slower(row[f"slowdown_p{p}"]) for p in (50, 99))
        text += f" is {typical} at a typical moment, and {rare} at the worst moment in 100. It"
    stopped, trials = round(row["cannot_run"] * row["trials"]), counted(row["trials"], "trial")
    text += f" cannot run in {stopped:,} of {trials}." if stopped else f" runs in all {trials}."
    if worst := next((single for single in result.singles if named(single, study.axes) == design), None):
        slowdown = worst["slowdown"]
        effect = "stops it" if slowdown is None else f"makes it {_slower(slowdown)}"
        text += f" The worst single failure, {worst['part']}, {effect}."
    return text


def _notes(study: Study, ran: Sequence[Row]) -> list[str]:
    table = failure_table(study)
    notes = ["Parts fail independently, and the slowdowns are those of the trials that can run."]
    if not table.duration and any(
        row["slowdown_p99"] is not None and row["slowdown_p99_high"] is None for row in ran
    ):
        notes.append(
            "Too few trials ran to be sure of the worst moment in 100, which may be far worse. That "
            "takes 368. Raise `trials` in "
            "[resilience]."
        )
    if not table.part:
        notes.append(
            "The failure rates are defaults, measured on other hardware. "
            + "They cover the network and not the GPUs. " * (not table.duration)
            + "Give your own in [[resilience.part]]."
        )
    uses_default_repair = any(rate.repair_s == table.repair for rate in table.rates())
    if "repair" not in table.model_fields_set and uses_default_repair:
        notes.append("A repair is assumed to take 24 h. Set `repair` in [resilience].")
    return notes
