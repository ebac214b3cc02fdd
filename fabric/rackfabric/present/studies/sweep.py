"""A sweep as an answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rackfabric.base.units import format_time
from rackfabric.present.answer import Answer, KeyFigure, band_in_words, counted, drawn_by
from rackfabric.present.studies.shared import (
    Column,
    axis_columns,
    clusters_of,
    figure_columns,
    named,
    table_of,
    with_inputs,
)
from rackfabric.results import Row
from rackfabric.studies.cases import OK
from rackfabric.studies.grid import grid
from rackfabric.studies.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_JOBS_SHOWN = 4
_LIKELY = Column("likely", "likely")


def sweep_answer(study: Study, rows: Sequence[Row]) -> Answer:
    title = study.heading.title or f"{study.scenario.name}: a sweep of {counted(len(rows), 'case')}"
    ran = [row for row in rows if row["status"] == OK]
    missed = [row for row in rows if row["status"] != OK]
    priced = len({row["cost"] for row in ran} - {None}) > 1
    reasons = [*axis_columns(study.axes), Column("status", "status"), Column("reason", "reason")]
    banded = [{**row, "likely": band_in_words(*_band_s(row)) or None} for row in ran]
    results = replace(table_of("Results", _columns(study, ran, priced), banded), spare=["likely"])
    tables = [results, table_of("No result", reasons, missed)]
    points = [point for point, row in zip(grid(study.axes), rows, strict=True) if row["status"] == OK]
    answer = Answer(
        title=title,
        finding=_finding(study, ran, missed),
        key_figures=_key_figures(study, ran),
        data={"varied": [axis.name for axis in study.axes], "rows": rows},
        rows=rows,
        tables=[table for table in tables if table.rows],
        figures=_figures(study, rows, title) if ran else {},
        clusters=clusters_of(study, points),
        warnings=_warnings(study, ran),
    )
    return with_inputs(answer, study)


def _columns(study: Study, ran: Sequence[Row], priced: bool) -> list[Column]:
    known = figure_columns(study.prices)
    columns = [*axis_columns(study.axes), known["time_s"], _LIKELY]
    jobs = [key.removesuffix(".time_s") for key in (ran[0] if ran else ()) if key.endswith(".time_s")]
    for job in jobs[:_MOST_JOBS_SHOWN]:
        columns.append(Column(f"{job}.time_s", f"{job} time", format_time))
    columns += [known["busbw_bytes_per_s"], known["tokens_per_s"]]
    if len({row["gpus"] for row in ran}) > 1:
        columns.append(Column("tokens_per_s_per_gpu", "a GPU", "{:,.0f}".format))
    if any(row.get("time_to_first_token_p99_s") for row in ran):  # A load's job time is only a sample step's.
        columns = [column for column in columns if column not in (known["time_s"], _LIKELY)]
        columns += [
            Column("time_to_first_token_s", "first token", format_time),
            Column("time_per_token_s", "each later", format_time),
            *(
                Column(key, key.replace("_gpus", " GPUs"))
                for key in ("prefill_gpus", "decode_gpus", "tp", "ep")
            ),
        ]
    elif any(
        job.get("train", {}).get("search") for job in study.at(grid(study.axes)[0]).table.get("job", ())
    ):
        columns += [
            Column(key, key.upper())
            for key in ("tp", "pp", "cp", "ep")
            if any(row.get(key) != 1 for row in ran)
        ]
    if any(row.get("fits") is False for row in ran):
        columns.append(Column("fits", "fits HBM", lambda fits: "yes" if fits else "no"))
    if len({row["scale_out_tiers"] for row in ran}) > 1:
        columns.append(Column("scale_out_tiers", "tiers"))
    if priced:
        columns += [known["cost"], known["power_w"]]
    if len({row["total_cost"] for row in ran}) > 1 or study.heading.training_tokens:
        columns += [known[key] for key in ("cost_per_million_tokens", "training_days", "training_cost")]
    return [*columns, Column("bottleneck", "bottleneck")]


def _fastest_and_slowest(ran: Sequence[Row]) -> tuple[Row, Row]:
    """Of cases whose times read the same, the cheapest counts as the fastest."""
    fastest = min(ran, key=lambda row: (float(f"{row['time_s']:.4g}"), row["cost"] or 0, row["time_s"]))
    return fastest, max(ran, key=lambda row: row["time_s"])


def _finding(study: Study, ran: Sequence[Row], missed: Sequence[Row]) -> str:
    if not ran:
        return "No case has a result."
    rest = f" {counted(len(missed), 'case')} of {len(ran) + len(missed):,} had no result." if missed else ""
    if all(row.get("time_to_first_token_p99_s") for row in ran):
        least, most = (pick(ran, key=lambda row: row["tokens_per_s"]) for pick in (min, max))
        return (
            f"Throughput runs from {least['tokens_per_s']:,.0f} tokens/s ({named(least, study.axes)}) to "
            f"{most['tokens_per_s']:,.0f} ({named(most, study.axes)}).{rest}"
        )
    fastest, slowest = _fastest_and_slowest(ran)
    if format_time(slowest["time_s"]) == format_time(fastest["time_s"]):
        return f"{'Every' if len(ran) > 1 else 'The'} run takes {format_time(fastest['time_s'])}.{rest}"
    return (
        f"Times run from {format_time(fastest['time_s'])} ({named(fastest, study.axes)}) "
        f"to {format_time(slowest['time_s'])} ({named(slowest, study.axes)}).{rest}"
    )


def _key_figures(study: Study, ran: Sequence[Row]) -> list[KeyFigure]:
    if len(ran) < 2 or any(row.get("time_to_first_token_p99_s") for row in ran):
        return []
    ends = dict(zip(("fastest", "slowest"), _fastest_and_slowest(ran), strict=True))
    return [
        KeyFigure.of_time(f"{word}: {named(row, study.axes)}", row["time_s"], *_band_s(row))
        for word, row in ends.items()
    ]


def _band_s(row: Row) -> tuple[float, float]:
    """Return the ends of a row's error band, or zeros if it has several jobs or one that starts late."""
    low_s, high_s = row.get("time_low_s") or 0.0, row.get("time_high_s") or 0.0
    return (low_s, high_s) if low_s <= row["time_s"] <= high_s else (0.0, 0.0)


def _warnings(study: Study, ran: Sequence[Row]) -> list[str]:
    warnings = []
    overfull = sum(any(v is False and k.rpartition(".")[2] == "fits" for k, v in row.items()) for row in ran)
    if overfull:
        warnings.append(
            f"In {counted(overfull, 'case')} a model does not fit HBM, and is timed as if it did."
        )
    if any("sizes" in bench for bench in study.at(grid(study.axes)[0]).table.get("bench", ())):
        warnings.append("A bench counts at its largest size. Put `size` in [vary] for a row at each size.")
    return warnings


def _figures(study: Study, rows: Sequence[Row], title: str) -> dict[str, Callable[[], "Figure"]]:
    def has(key: str) -> bool:
        return any(row.get(key) for row in rows)

    def differs(key: str) -> bool:
        return len({row.get(key) for row in rows} - {None}) > 1

    wanted = {
        "time": True,
        "slowdown": bool(study.axes) and has("time_s"),
        "busbw": has("busbw_bytes_per_s"),
        "tokens": has("tokens_per_s"),
        "tokens-per-gpu": has("tokens_per_s_per_gpu") and differs("gpus"),
        "tradeoff": has("time_to_first_token_p99_s") and differs("tokens_per_s_per_user"),
        "cost-of-tokens": differs("cost_per_million_tokens"),
        "tokens-a-joule": differs("tokens_per_joule"),
        "cost": differs("cost"),
        "power": differs("power_w"),
    }
    return {
        name: drawn_by("studies", "sweep_figure", study, rows, name, title)
        for name, is_wanted in wanted.items()
        if is_wanted
    }
