"""Size sweeps as an answer."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from rackfabric.base.units import format_rate, format_size, format_time
from rackfabric.collectives.matrices import algorithm_name
from rackfabric.present.answer import (
    SOFTWARE_NAMES,
    Answer,
    KeyFigure,
    Table,
    counted,
    drawn_by,
    limit_in_words,
)
from rackfabric.present.describe import cluster_figures, where
from rackfabric.present.traces import Details
from rackfabric.questions.bench import BenchResult, Curve, largest_run
from rackfabric.questions.notes import transfer_notes, unused_compute_notes

_MOST_EXPLAINED = 4
_OTHER = {"today": "tuned", "tuned": "today"}


def bench_answer(curves: Sequence[Curve], title: str | None = None) -> Answer:
    first = curves[0]
    clusters = list(dict.fromkeys(curve.planner.cluster for curve in curves))
    others = "".join(f", {cluster.name}" for cluster in clusters[1:])
    title = title or f"{first.results[0].collective} on {where(clusters[0])}{others}"
    largest = _largest(first)
    details = Details(
        clusters[0],
        partial(largest_run, first, True),
        f"{largest.collective} of {format_size(largest.size_bytes)} on {where(clusters[0])}",
    )
    rows = [{"label": curve.label, **asdict(result)} for curve in curves for result in curve.results]
    one_size_each = len(curves) > 1 and all(len(curve.results) == 1 for curve in curves)
    return Answer(
        title=title,
        finding=_finding(first, named=False) if len(curves) == 1 else _fastest(curves),
        reasons=[_finding(curve, named=True) for curve in curves[:_MOST_EXPLAINED] if len(curves) > 1],
        key_figures=_key_figures(curves),
        short=[_side_by_side(curves)] if len(curves) > 1 else None,
        load_map=partial(details.load_map, is_timed=False),
        data={"results": rows},
        rows=rows,
        tables=[_side_by_side(curves)] if one_size_each else [_table(curve) for curve in curves],
        figures={
            **{name: drawn_by("sweeps", name, curves, title) for name in _sweep_figures(curves)},
            "links": details.links_figure,
            "flows": details.flows_figure,
            **cluster_figures(clusters[0]),
        },
        files=details.files(),
        clusters=clusters,
        inputs={"sharing": first.planner.sharing, "tolerance": first.planner.tolerance},
        warnings=_notes(curves),
    )


def _notes(curves: Sequence[Curve]) -> list[str]:
    results = [result for curve in curves for result in curve.results]
    notes = transfer_notes(results, [], curves[0].planner.tolerance)
    notes += unused_compute_notes(fault for curve in curves for fault in curve.planner.cluster.faults)
    notes += [
        f"{algorithm_name(curve.algorithm)} beats the bandwidth bound, so it sends too little to be correct."
        for curve in curves
        if callable(curve.algorithm) and _largest(curve).fraction_of_bound > 1 + 1e-9
    ]
    clusters = (curve.planner.cluster for curve in curves if curve.results[0].collective == "send-recv")
    if any(
        c.settings.software == "today"
        and c.settings.library.peer_channel_rate
        and c.racks > 1
        and not c.ideal
        for c in clusters
    ):
        notes.append(
            "Today's libraries give a peer fewer channels as ranks multiply. That, and not the NICs' "
            "own rate, "
            "may be the limit here: see library.peer_channel_rate."
        )
    return notes


def _largest(curve: Curve) -> BenchResult:
    return max(curve.results, key=lambda result: result.size_bytes)


def _sweep_figures(curves: Sequence[Curve]) -> list[str]:
    if any(sum(result.size_bytes > 0 for result in curve.results) < 2 for curve in curves):
        return ["breakdown"]
    return ["sweep", "bandwidth", "latency", "algorithms", "breakdown"]


def _finding(curve: Curve, named: bool) -> str:
    result = _largest(curve)
    what = f"{format_size(result.size_bytes)} {result.collective}" if result.size_bytes else result.collective
    name = f"{curve.label}: " if named and curve.label != result.collective else ""
    text = f"{name}{what} takes {format_time(result.time_s)} with {result.algorithm}"
    if not result.transfer_s:
        return f"{text}; no data crosses the network."
    limit = limit_in_words(result.bottleneck) if result.limited_by == "bandwidth" else result.limited_by
    return (
        f"{text} ({format_rate(result.busbw_bytes_per_s)} busbw). That is {result.fraction_of_bound:.0%} "
        f"of the bandwidth bound, and the limit is {limit}."
    ) + _likely(result)


def _likely(result: BenchResult) -> str:
    if result.time_high_s <= result.time_low_s:
        return ""
    text = f" Expect {format_time(result.time_low_s)} to {format_time(result.time_high_s)}"
    if result.other_software_time_s is None:
        return f"{text}."
    other = SOFTWARE_NAMES[_OTHER[result.software]]
    if format_time(result.other_software_time_s) == format_time(result.time_s):
        return f"{text}. With {other} it would take the same."
    return f"{text}. With {other} it would take {format_time(result.other_software_time_s)}."


def _fastest(curves: Sequence[Curve]) -> str:
    best = max(curves, key=lambda curve: _largest(curve).busbw_bytes_per_s)
    worst = min(curves, key=lambda curve: _largest(curve).busbw_bytes_per_s)
    highest, lowest = (format_rate(_largest(curve).busbw_bytes_per_s) for curve in (best, worst))
    if highest == lowest:
        return f"All {len(curves)} cases reach a bus bandwidth of {highest}."
    return (
        f"The highest bus bandwidth is that of {best.label}, at {highest}. The lowest is that of "
        f"{worst.label}, at {lowest}."
    )


def _key_figures(curves: Sequence[Curve]) -> list[KeyFigure]:
    results = [_largest(curve) for curve in curves[:_MOST_EXPLAINED]]
    figures = [
        KeyFigure.of_time(
            f"{curve.label}, {format_size(r.size_bytes)}", r.time_s, r.time_low_s, r.time_high_s
        )
        for curve, r in zip(curves, results, strict=False)
    ]
    if len(curves) == 1 and (only := results[0]).transfer_s:
        times_s = only.time_s, only.time_low_s, only.time_high_s
        figures.append(KeyFigure.of_rate("bus bandwidth", only.busbw_bytes_per_s, times_s, format_rate))
        figures.append(KeyFigure("share of the bandwidth bound", f"{only.fraction_of_bound:.0%}"))
        if only.other_software_time_s:
            other = SOFTWARE_NAMES[_OTHER[only.software]]
            figures.append(KeyFigure.of_time(f"time with {other}", only.other_software_time_s))
    return figures


_COLUMNS = [
    *("size", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "of bound", "launch (us)", "latency (us)"),
    *("transfer (us)", "algorithm", "sharing", "bottleneck"),
]
_BAND = "likely (us)"
_SPARE = ["launch (us)", "latency (us)", "transfer (us)", "sharing", "algbw (GB/s)", "bottleneck"]


def _cells(result: BenchResult) -> list[str]:
    return [
        format_size(result.size_bytes),
        f"{result.time_s * 1e6:.2f}",
        *(
            f"{rate / 1e9:.2f}" if rate >= 1e8 or not rate else f"{rate / 1e9:.2g}"
            for rate in (result.algbw_bytes_per_s, result.busbw_bytes_per_s)
        ),
        f"{result.fraction_of_bound:.1%}",
        *(f"{time_s * 1e6:.1f}" for time_s in (result.launch_s, result.latency_s, result.transfer_s)),
        result.algorithm,
        result.sharing,
        result.bottleneck if result.limited_by == "bandwidth" else result.limited_by,
    ]


def _table(curve: Curve) -> Table:
    table = Table(
        f"{curve.label}, {counted(len(curve.gpus), 'rank')}",
        _COLUMNS,
        [_cells(r) for r in curve.results],
        _SPARE,
    )
    return _with_band_and_other(table, curve.results)


def _side_by_side(curves: Sequence[Curve]) -> Table:
    rows = [[curve.label, f"{len(curve.gpus):,}", *_cells(_largest(curve))] for curve in curves]
    table = Table("", ["case", "ranks", *_COLUMNS], rows, [*_SPARE, "ranks"])
    return _with_band_and_other(table, [_largest(curve) for curve in curves])


def _with_band_and_other(table: Table, results: Sequence[BenchResult]) -> Table:
    """Add the error band and the other software's time after the time, where the results have them."""
    added = {}
    if any(result.time_high_s > result.time_low_s for result in results):
        added[_BAND] = [f"{r.time_low_s * 1e6:.0f}-{r.time_high_s * 1e6:.0f}" for r in results]
    if all(result.other_software_time_s is not None for result in results):
        added[f"{SOFTWARE_NAMES[_OTHER[results[0].software]]} (us)"] = [
            f"{(r.other_software_time_s or 0) * 1e6:.2f}" for r in results
        ]
    at = table.columns.index("time (us)") + 1
    rows = [
        [*row[:at], *(cells[n] for cells in added.values()), *row[at:]] for n, row in enumerate(table.rows)
    ]
    return Table(
        table.title,
        [*table.columns[:at], *added, *table.columns[at:]],
        rows,
        table.spare,
    )
