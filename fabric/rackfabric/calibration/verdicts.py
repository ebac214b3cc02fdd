"""Logs beside their predictions, row by row, as `compare` and `calibrate` show them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.units import format_size
from rackfabric.calibration.pass_marks import ROUNDING, fills_links, loads_one_tier, slowest_allowed_s
from rackfabric.calibration.predict import Predictor, int_if_whole, times_of
from rackfabric.calibration.sweeps import SIZE_CLASSES, MeasuredSweep, Score, scores, size_class_numbers
from rackfabric.collectives.catalog import bus_factor
from rackfabric.formats.hostlist import compress_hosts
from rackfabric.questions.curves import BenchResult
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Area, Axis, Chart, Line, Mark, Panel, Points
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.style import BLACK, COLOURS, RED, Dash
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, first_few, shortened

_UNTESTED_ACROSS_DOMAINS = ("broadcast", "reduce")
FIXED_COSTS = {"launch": "the launch cost (host and harness)", "latency": "the latency of each step"}
_MOST_SWEEPS_DRAWN, _MOST_SWEEPS_TABULATED = 6, 100


@dataclass(frozen=True)
class ComparedPoint:
    """One row of a log. `limit` is what limits the predicted time.

    `error` is predicted / measured - 1, or None at a size of zero. The row `falls_short` if it is slower than
    `allowed_s`, its pass mark. `low_s` and `high_s` are the prediction's error band. `hosts` is a Slurm list.
    """

    source: str
    hosts: str
    collective: str
    ranks: int
    size_bytes: float
    measured_s: float
    predicted_s: float
    error: float | None
    measured_busbw_bytes_per_s: float
    predicted_busbw_bytes_per_s: float
    algorithm: str
    limit: str
    falls_short: bool
    low_s: float
    high_s: float
    allowed_s: float


@dataclass(frozen=True)
class Verdict:
    """One size class of one sweep, which `falls_short` if its median row does.

    `time_ratio` is the median of measured / predicted time, and `allowed_ratio` that of `allowed_s` /
    predicted. It `advises` if it passes, but is slower than the error band.
    """

    band: str  # The size class. The name is a JSON key, which users' programs read.
    time_ratio: float
    falls_short: bool
    limit: str
    allowed_ratio: float
    advises: bool


@dataclass(frozen=True)
class ComparedSweep:
    """One run over many sizes. Rows of size zero appear in `points`, but not in `verdicts` or `errors`.

    `beats_the_links` means that the log is faster than the topology's links allow, so it must come from other
    hardware. `by_default` means that neither the user nor the log chose the topology. `groups` is the number
    of groups that ran at once, each with this many `ranks`.
    """

    source: str
    hosts: list[str]
    topology: str
    collective: str
    ranks: int
    racks: int
    points: list[ComparedPoint]
    verdicts: list[Verdict]
    errors: dict[str, float]
    beats_the_links: bool
    by_default: bool
    notes: tuple[str, ...]
    groups: int

    @property
    def falls_short(self) -> bool:
        return any(verdict.falls_short for verdict in self.verdicts)


@dataclass(frozen=True)
class RunFailure:
    """A run that crashed, hung or computed wrong values."""

    source: str
    hosts: list[str]
    collective: str | None
    reason: str


@dataclass(frozen=True)
class Comparison(Result):
    """The cluster has `passed` if no run failed, and no sweep is too slow or faster than the links allow.

    Short of a failure, `passed` is None if some log has no verdict: its GPU is unknown and no topology was
    given, or it is one of the `unread`, each of which says why.
    """

    sweeps: list[ComparedSweep]
    failed_runs: list[RunFailure] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)

    @property
    def points(self) -> list[ComparedPoint]:
        return [point for sweep in self.sweeps for point in sweep.points]

    @property
    def rows(self) -> list[Row]:
        return [dict(vars(point)) for point in self.points]

    @property
    def scores(self) -> list[Score]:
        return scores(sweep.errors for sweep in self.sweeps)

    @property
    def passed(self) -> bool | None:
        if self.failed_runs or any(sweep.beats_the_links or sweep.falls_short for sweep in self.sweeps):
            return False
        return None if self.unread or any(sweep.by_default for sweep in self.sweeps) else True


def compare_sweeps(measured: list[MeasuredSweep], predictor: Predictor, detail: Detail) -> Comparison:
    all_results, clusters = predictor.results_of_all(measured, detail)
    sweeps = []
    for sweep, results in zip(measured, all_results, strict=True):
        setup, cluster = sweep.setup, predictor.planner(sweep.setup).cluster
        is_one_tier = loads_one_tier(
            cluster, setup.collective, cluster.spread_ranks(setup.ranks), setup.groups
        )
        sweeps.append(compared_sweep(sweep, results, is_one_tier, []))
    comparison = Comparison(sweeps)
    return with_answer(comparison, comparison_answer(comparison, clusters))


def compared_sweep(
    sweep: MeasuredSweep, results: list[BenchResult], is_one_tier: bool, hosts: list[str]
) -> ComparedSweep:
    allowed_s = np.array([slowest_allowed_s(result, is_one_tier) for result in results])
    setup, notes, is_judged = sweep.setup, sweep.notes, not sweep.by_default
    bound_s = np.array([result.bound_s for result in results])
    if setup.domains > 1 and setup.collective in _UNTESTED_ACROSS_DOMAINS:
        notes += (
            f"The presets were fitted to no {setup.collective} across domains, so a sound cluster may differ "
            "from this prediction by a factor of 2 or more.",
        )
    return ComparedSweep(
        source=sweep.where,
        hosts=hosts,
        topology=results[0].topology,
        collective=setup.collective,
        ranks=setup.ranks_per_group,
        racks=setup.domains,
        points=list(_points(sweep, results, allowed_s, compress_hosts(hosts))),
        verdicts=list(_verdicts(sweep, results, allowed_s)) if is_judged else [],
        errors=sweep.errors(times_of(results)),
        beats_the_links=is_judged and bool((sweep.time_s < ROUNDING * bound_s).any()),
        by_default=sweep.by_default,
        notes=notes,
        groups=len(setup.groups) or 1,
    )


def _points(
    sweep: MeasuredSweep, results: list[BenchResult], allowed_s: Floats, hosts: str
) -> Iterator[ComparedPoint]:
    for result, measured_s, slowest_s in zip(results, sweep.time_s.tolist(), allowed_s.tolist(), strict=True):
        size_bytes = float(result.size_bytes)
        algbw_bytes_per_s = size_bytes / measured_s if size_bytes else 0.0
        yield ComparedPoint(
            source=sweep.where,
            hosts=hosts,
            collective=result.collective,
            ranks=result.ranks,
            size_bytes=int_if_whole(size_bytes),
            measured_s=measured_s,
            predicted_s=result.time_s,
            error=result.time_s / measured_s - 1 if size_bytes else None,
            measured_busbw_bytes_per_s=algbw_bytes_per_s * bus_factor(result.collective, result.ranks),
            predicted_busbw_bytes_per_s=result.busbw_bytes_per_s,
            algorithm=result.algorithm,
            limit=_limit(result),
            falls_short=not sweep.by_default and size_bytes > 0 and measured_s > slowest_s,
            low_s=result.time_low_s,
            high_s=result.time_high_s,
            allowed_s=slowest_s,
        )


def _verdicts(sweep: MeasuredSweep, results: list[BenchResult], allowed_s: Floats) -> Iterator[Verdict]:
    predicted_s, high_s = times_of(results), np.array([result.time_high_s for result in results])
    fills = np.array(list(map(fills_links, results)))
    for number, size_class in enumerate(SIZE_CLASSES):
        if not len(rows := np.flatnonzero(sweep.scored & (size_class_numbers(sweep.size_bytes) == number))):
            continue
        # The rows that fill the links are predicted best, so smaller ones do not outvote them.
        if (filling := rows[fills[rows]]).size and median(sweep.time_s[filling] / allowed_s[filling]) > 1:
            rows = filling
        falls_short = bool(median(sweep.time_s[rows] / allowed_s[rows]) > 1)
        yield Verdict(
            band=size_class,
            time_ratio=float(median(sweep.time_s[rows] / predicted_s[rows])),
            falls_short=falls_short,
            limit=_limit(results[rows[-1]]),
            allowed_ratio=float(median(allowed_s[rows] / predicted_s[rows])),
            advises=not falls_short and number > 0 and bool(median(sweep.time_s[rows] / high_s[rows]) > 1),
        )


def _limit(result: BenchResult) -> str:
    return result.bottleneck if result.limited_by == "bandwidth" else result.limited_by


# The answer


def comparison_answer(comparison: Comparison, clusters: Sequence[ClusterSummary]) -> Answer:
    """Return the rows beside their predictions. The sweeps that fall short are shown first."""
    title, rows = "Measured against predicted", comparison.rows
    shown = sorted(comparison.sweeps, key=lambda sweep: not sweep.falls_short)
    return Answer(
        title=title,
        finding=unknown_gpu_sentences(comparison),
        data={
            "passed": comparison.passed,
            "scores": list(map(asdict, comparison.scores)),
            "sweeps": list(map(_sweep_json, comparison.sweeps)),
            "points": rows,
        },
        rows=rows,
        tables=list(map(_points_table, shown[:_MOST_SWEEPS_TABULATED])),
        charts={"logs": logs_chart({"predicted": Comparison(shown)}, title)} if shown else {},
        clusters=clusters,
        warnings=_notes(comparison) if shown else [],
    )


def _sweep_json(sweep: ComparedSweep) -> dict[str, Any]:
    """The JSON has the points and notes of all sweeps at its top level."""
    fields = {key: value for key, value in vars(sweep).items() if key not in ("points", "notes")}
    return fields | {"verdicts": list(map(asdict, sweep.verdicts))}


def sweep_in_words(sweep: ComparedSweep) -> str:
    ranks = f"{sweep.groups} groups of {sweep.ranks} ranks" if sweep.groups > 1 else f"{sweep.ranks} ranks"
    return f"{sweep.collective}, {ranks} in {counted(sweep.racks, 'domain')} of {sweep.topology}"


def unknown_gpu_sentences(comparison: Comparison) -> list[str]:
    """Return what to say if no preset was found for a log, or else nothing."""
    if sweep := next((sweep for sweep in comparison.sweeps if sweep.by_default), None):
        problem = f"A log names no known GPU, so it gets no verdict, and is only set beside {sweep.topology}."
        return [problem, "Give -t."]
    return []


def wrong_cluster_sentences(comparison: Comparison) -> list[str]:
    """Return what to say if a log is too fast to come from the cluster, or else nothing."""
    if sweep := next((sweep for sweep in comparison.sweeps if sweep.beats_the_links), None):
        return [
            f"The log of {sweep_in_words(sweep)} ({sweep.source}) is faster than those links allow, so that "
            "is not the cluster that was measured.",
            "Check -t, --nodes, --racks and scale_out.nic_rate.",
        ]
    return []


def _notes(comparison: Comparison) -> list[str]:
    """Return each note once, naming its log if it is not true of every sweep."""
    sweeps, sources = comparison.sweeps, dict[str, list[str]]()
    for sweep in sweeps:
        too_fast = [f"faster than the links of {sweep.topology} allow."] if sweep.beats_the_links else []
        for note in dict.fromkeys([*sweep.notes, *too_fast]):
            sources.setdefault(note, []).append(sweep.source)
    notes = []
    for note, own in sources.items():
        is_shared = len(own) == len(sweeps) and note in sweeps[0].notes
        notes.append(note if is_shared else f"{first_few(own, 1)}: {note}")
    return notes


def _points_table(sweep: ComparedSweep) -> Table:
    times = ["measured (us)", "predicted (us)", "slowest allowed (us)", "error"]
    columns = ["size", *times, "measured busbw (GB/s)", "predicted (GB/s)", "algorithm", ""]
    rows = [
        [
            format_size(point.size_bytes),
            *(f"{time_s * 1e6:.1f}" for time_s in (point.measured_s, point.predicted_s, point.allowed_s)),
            "-" if point.error is None else f"{point.error:+.1%}",
            f"{point.measured_busbw_bytes_per_s / 1e9:.2f}",
            f"{point.predicted_busbw_bytes_per_s / 1e9:.2f}",
            point.algorithm,
            "slow" if point.falls_short else "",
        ]
        for point in sweep.points
    ]
    return Table(f"{sweep_in_words(sweep)} ({sweep.source})", columns, rows)


def logs_chart(predictions: Mapping[str, Comparison], title: str) -> Chart:
    """Return each sweep's bus bandwidth and time: points for the log, and a line for each prediction.

    The `predictions` are of the same logs, by their names in the legend.
    """
    count = len(next(iter(predictions.values())).sweeps)
    shown = min(count, _MOST_SWEEPS_DRAWN)
    if shown < count:
        title += f" (the first {shown} of {count} sweeps)"
    panels = []
    for number in range(shown):
        panels += _sweep_panels({name: comparison.sweeps[number] for name, comparison in predictions.items()})
    return Chart(title, panels, columns=2, size_inches=(11.4, 1.2 + 2.9 * shown))


def _sweep_panels(predictions: Mapping[str, ComparedSweep]) -> list[Panel]:
    """The last prediction is the one that counts: it has the error band, and marks the slow rows."""
    rates: list[Mark] = []
    times: list[Mark] = []
    last_name = list(predictions)[-1]
    for colour, (name, sweep) in zip(COLOURS, predictions.items(), strict=False):
        points = [point for point in sweep.points if point.size_bytes]
        size_bytes = [point.size_bytes for point in points]
        gbytes_per_s = np.array([point.predicted_busbw_bytes_per_s / 1e9 for point in points])
        time_s, low_s, high_s = np.array([(p.predicted_s, p.low_s, p.high_s) for p in points]).T
        dash: Dash = "solid" if name == last_name else "dash"
        rates.append(Line(name, size_bytes, gbytes_per_s, colour=colour, dash=dash))
        times.append(Line(name, size_bytes, time_s, colour=colour, dash=dash))
        if name == last_name:
            slowest, fastest = gbytes_per_s * time_s / high_s, gbytes_per_s * time_s / low_s
            rates.append(Area("error band", size_bytes, slowest, fastest, colour=colour, follows=name))
            times.append(Area("error band", size_bytes, low_s, high_s, colour=colour, follows=name))

    sweep = predictions[last_name]
    sound_style = partial(Points, "measured", colour=BLACK, marker="circle", marker_size=5)
    slow_style = partial(Points, "measured, slow", colour=RED, marker="x", marker_size=7)
    for is_slow, styled in ((False, sound_style), (True, slow_style)):
        if own := [point for point in sweep.points if point.size_bytes and point.falls_short == is_slow]:
            size_bytes = [point.size_bytes for point in own]
            rates.append(styled(size_bytes, [point.measured_busbw_bytes_per_s / 1e9 for point in own]))
            times.append(styled(size_bytes, [point.measured_s for point in own]))
    title, sizes = shortened(sweep_in_words(sweep), 70), Axis("size", unit="bytes", is_log=True)
    return [
        Panel(title, sizes, Axis("bus bandwidth (GB/s)", low=0), rates, legend="inside"),
        Panel("", sizes, Axis("time", unit="seconds", is_log=True), times, legend="none"),
    ]
