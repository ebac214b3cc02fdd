"""`compare`: say where a cluster's own benchmark logs fall short of the prediction."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from rackfabric.base.options import LogOptions, pick, takes_options
from rackfabric.base.units import format_size
from rackfabric.calibration.matching import Logs, read_logs
from rackfabric.calibration.predict import PredictOptions, Predictor, int_if_whole, times_of
from rackfabric.calibration.sweeps import SIZE_CLASSES, MeasuredSweep, Score, scores, size_class_numbers
from rackfabric.collectives.catalog import bus_factor
from rackfabric.questions.curves import BenchResult
from rackfabric.topology.presets import read_topology
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Area, Axis, Chart, Line, Mark, Panel, Points
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.style import BLACK, COLOURS, RED, Dash
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, shortened

_ROUNDING = 0.98  # This allows for logs rounding their times, and cutting sizes to whole elements.
_UNTESTED_ACROSS_DOMAINS = ("broadcast", "reduce")
_FIXED_COSTS = {"launch": "the launch cost (host and harness)", "latency": "the latency of each step"}
_MOST_SWEEPS_DRAWN = 6


@dataclass(frozen=True)
class ComparedPoint:
    """One row of a log. `limit` is what limits the predicted time.

    `error` is predicted / measured - 1, or None at a size of zero. The row `falls_short` if it is slower than
    `high_s`, the slow end of the prediction's error band.
    """

    source: str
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


@dataclass(frozen=True)
class Verdict:
    """One size class of one sweep, which `falls_short` if its median row does.

    `time_ratio` is the median of measured / predicted time, and `allowed_ratio` that of `high_s` / predicted.
    """

    band: str  # The size class. The name is a JSON key, which users' programs read.
    time_ratio: float
    falls_short: bool
    limit: str
    allowed_ratio: float


@dataclass(frozen=True)
class ComparedSweep:
    """One run over many sizes. Rows of size zero appear in `points`, but not in `verdicts` or `errors`.

    `beats_the_links` means that the log is faster than the topology's links allow, so it must come from other
    hardware. `by_default` means that neither the user nor the log chose the topology. `groups` is the number
    of groups that ran at once, each with this many `ranks`.
    """

    source: str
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
class Comparison(Result):
    """The cluster has `passed` if no sweep is too slow in a size class, or faster than the links allow.

    `passed` is None if there is no verdict, because a log's GPU is unknown and no topology was given.
    """

    sweeps: list[ComparedSweep]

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
        if any(sweep.beats_the_links or sweep.falls_short for sweep in self.sweeps):
            return False
        return None if any(sweep.by_default for sweep in self.sweeps) else True


class CompareOptions(LogOptions, PredictOptions):
    pass


@takes_options
def compare(logs: Logs, topology: str | Path | None = None, **options: Unpack[CompareOptions]) -> Comparison:
    """Predict each row of some benchmark logs, and say where the cluster falls short.

    Parameters
    ----------
    logs
        One file or several, with the output of nccl-tests or rccl-tests: text, CSV or JSON.
    topology
        A preset's name or a file. By default each log takes the preset of the GPU that it names.
    **options
        What a log does not tell, those of `load_cluster`, and `sharing`.

    Examples
    --------
    >>> header = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
    >>> row = "1800000000 450000000 float none -1 2000 900 900 0 2000 900 900 0"
    >>> _ = Path("slow.log").write_text(f"{header}\\n{row}\\n")
    >>> compare("slow.log", "helios", collective="send-recv", ranks=2, nodes=1).passed
    False
    """
    return compare_logs(logs, topology, options, Detail())


def compare_logs(
    logs: Logs, topology: str | Path | None, given: Mapping[str, Any], detail: Detail
) -> Comparison:
    """Do what `compare` does, with the `detail` that a command asks for."""
    predictor = Predictor(read_topology, **pick(PredictOptions, given))
    return compare_sweeps(read_logs(logs, topology, given, predictor.topology), predictor, detail)


def compare_sweeps(measured: list[MeasuredSweep], predictor: Predictor, detail: Detail) -> Comparison:
    all_results, clusters = predictor.results_of_all(measured, detail)
    comparison = Comparison(list(map(_compared_sweep, measured, all_results)))
    return with_answer(comparison, _answer(comparison, clusters))


def _compared_sweep(sweep: MeasuredSweep, results: list[BenchResult]) -> ComparedSweep:
    setup, notes, is_judged = sweep.setup, sweep.notes, not sweep.by_default
    bound_s = np.array([result.bound_s for result in results])
    if setup.domains > 1 and setup.collective in _UNTESTED_ACROSS_DOMAINS:
        notes += (
            f"The presets were fitted to no {setup.collective} across domains, so a sound cluster may differ "
            "from this prediction by a factor of 2 or more.",
        )
    return ComparedSweep(
        source=sweep.where,
        topology=results[0].topology,
        collective=setup.collective,
        ranks=setup.ranks_per_group,
        racks=setup.domains,
        points=list(_points(sweep, results)),
        verdicts=list(_verdicts(sweep, results)) if is_judged else [],
        errors=sweep.errors(times_of(results)),
        beats_the_links=is_judged and bool((sweep.time_s < _ROUNDING * bound_s).any()),
        by_default=sweep.by_default,
        notes=notes,
        groups=len(setup.groups) or 1,
    )


def _points(sweep: MeasuredSweep, results: list[BenchResult]) -> Iterator[ComparedPoint]:
    for result, measured_s in zip(results, sweep.time_s.tolist(), strict=True):
        size_bytes = float(result.size_bytes)
        algbw_bytes_per_s = size_bytes / measured_s if size_bytes else 0.0
        yield ComparedPoint(
            source=sweep.where,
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
            falls_short=not sweep.by_default and size_bytes > 0 and measured_s > _slowest_allowed_s(result),
            low_s=result.time_low_s,
            high_s=result.time_high_s,
        )


def _verdicts(sweep: MeasuredSweep, results: list[BenchResult]) -> Iterator[Verdict]:
    predicted_s, allowed_s = times_of(results), np.array(list(map(_slowest_allowed_s, results)))
    for number, size_class in enumerate(SIZE_CLASSES):
        if len(rows := np.flatnonzero(sweep.scored & (size_class_numbers(sweep.size_bytes) == number))):
            yield Verdict(
                band=size_class,
                time_ratio=float(np.median(sweep.time_s[rows] / predicted_s[rows])),
                falls_short=bool(np.median(sweep.time_s[rows] / allowed_s[rows]) > 1),
                limit=_limit(results[rows[-1]]),
                allowed_ratio=float(np.median(allowed_s[rows] / predicted_s[rows])),
            )


def _slowest_allowed_s(result: BenchResult) -> float:
    """Return the slow end of the error band. An ideal prediction has no band, and allows only rounding."""
    return max(result.time_high_s, result.time_s / _ROUNDING)


def _limit(result: BenchResult) -> str:
    return result.bottleneck if result.limited_by == "bandwidth" else result.limited_by


# The answer


def _answer(comparison: Comparison, clusters: Sequence[ClusterSummary]) -> Answer:
    title, rows = "Measured against predicted", comparison.rows
    verdicts = _verdicts_table(comparison)
    return Answer(
        title=title,
        finding=[*unknown_gpu_sentences(comparison), *_verdict_sentences(comparison)],
        data={
            "passed": comparison.passed,
            "scores": list(map(asdict, comparison.scores)),
            "sweeps": list(map(_sweep_json, comparison.sweeps)),
            "points": rows,
        },
        rows=rows,
        tables=[table for table in (*map(_points_table, comparison.sweeps), verdicts) if table.rows],
        short_tables=[verdicts] if verdicts.rows else None,
        charts={"logs": logs_chart({"predicted": comparison}, title)},
        clusters=clusters,
        warnings=_notes(comparison),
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


def _verdict_sentences(comparison: Comparison) -> list[str]:
    if wrong_cluster := wrong_cluster_sentences(comparison):
        return ["The cluster does not pass.", *wrong_cluster]
    sweeps = comparison.sweeps
    if not any(sweep.verdicts for sweep in sweeps):
        return []
    slow_sweeps = [sweep for sweep in sweeps if sweep.falls_short]
    if not slow_sweeps:
        return ["The cluster keeps up with the prediction: no sizes are slower than its error band."]
    # The worst shortfall in the largest size class leads, since large sizes are predicted best.
    verdict, sweep = min(
        ((verdict, sweep) for sweep in slow_sweeps for verdict in sweep.verdicts if verdict.falls_short),
        key=lambda pair: (SIZE_CLASSES.index(pair[0].band), -pair[0].time_ratio),
    )
    return [
        f"The cluster falls short in {len(slow_sweeps)} of {counted(len(sweeps), 'sweep')}.",
        f"At {verdict.band} sizes, {sweep_in_words(sweep)} takes {verdict.time_ratio:.2f} times as long as "
        "predicted.",
        _advice(verdict, sweep, comparison),
    ]


def _advice(verdict: Verdict, sweep: ComparedSweep, comparison: Comparison) -> str:
    """Suggest where to look for the slowness, which need not be at the predicted bottleneck."""
    if verdict.limit in _FIXED_COSTS:
        return f"Look first at {_FIXED_COSTS[verdict.limit]}."
    in_one_domain = [
        v for s in comparison.sweeps if s.racks == 1 for v in s.verdicts if v.band == verdict.band
    ]
    if sweep.racks == 1 or any(other.falls_short for other in in_one_domain):
        return "Look first at the scale-up links: a run within one domain is slow."
    network = "the NICs and the network between domains (is scale_out.nic_rate yours?)"
    if in_one_domain:
        return f"Runs within one domain keep up, so look at {network}."
    return f"Look first at {network}; a log from one domain would rule out the scale-up links."


def _notes(comparison: Comparison) -> list[str]:
    """Return each note once, naming its log if it is not true of every sweep."""
    sweeps = comparison.sweeps
    shared = set.intersection(*(set(sweep.notes) for sweep in sweeps))
    notes = [
        note if note in shared else f"{sweep.source}: {note}" for sweep in sweeps for note in sweep.notes
    ]
    notes += [
        f"{s.source}: faster than the links of {s.topology} allow." for s in sweeps if s.beats_the_links
    ]
    return list(dict.fromkeys(notes))


def _points_table(sweep: ComparedSweep) -> Table:
    times = ["measured (us)", "predicted (us)", "slowest allowed (us)", "error"]
    columns = ["size", *times, "measured busbw (GB/s)", "predicted (GB/s)", "algorithm", ""]
    rows = [
        [
            format_size(point.size_bytes),
            *(f"{time_s * 1e6:.1f}" for time_s in (point.measured_s, point.predicted_s, point.high_s)),
            "-" if point.error is None else f"{point.error:+.1%}",
            f"{point.measured_busbw_bytes_per_s / 1e9:.2f}",
            f"{point.predicted_busbw_bytes_per_s / 1e9:.2f}",
            point.algorithm,
            "slow" if point.falls_short else "",
        ]
        for point in sweep.points
    ]
    return Table(f"{sweep_in_words(sweep)} ({sweep.source})", columns, rows)


def _verdicts_table(comparison: Comparison) -> Table:
    columns = ["sweep", "sizes", "measured / predicted time", "allowed", "verdict", "predicted limit"]
    rows = [
        [
            sweep_in_words(sweep),
            verdict.band,
            f"{verdict.time_ratio:.2f}",
            f"{verdict.allowed_ratio:.2f}",
            "FALLS SHORT" if verdict.falls_short else "ok",
            _FIXED_COSTS.get(verdict.limit, verdict.limit),
        ]
        for sweep in comparison.sweeps
        for verdict in sweep.verdicts
    ]
    return Table("Verdict", columns, rows)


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
