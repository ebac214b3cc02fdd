"""`compare`: say where a cluster's own benchmark logs fall short of the prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from rackfabric.base.options import LogOptions, pick, takes_options
from rackfabric.base.units import format_size
from rackfabric.calibration.comparison import ComparedSweep, Comparison, Verdict, compare_sweeps
from rackfabric.calibration.matching import Logs, match_setups, read_logs
from rackfabric.calibration.predict import PredictOptions, Predictor
from rackfabric.calibration.score import SIZE_CLASSES
from rackfabric.topology.presets import read_topology
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Area, Axis, Chart, Line, Mark, Panel, Points
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.style import BLACK, COLOURS, RED, Dash, Marker
from rackfabric.view.table import Table
from rackfabric.view.words import counted, shortened

_FIXED_COSTS = {"launch": "the launch cost (host and harness)", "latency": "the latency of each step"}
_MOST_SWEEPS_DRAWN = 6
# By whether a row falls short: its name in the legend, and its colour, marker and marker size.
_MEASURED_STYLES: dict[bool, tuple[str, str, Marker, float]] = {
    False: ("measured", BLACK, "circle", 5),
    True: ("measured, slow", RED, "x", 7),
}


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
    options = pick(CompareOptions, given)
    predictor = Predictor(read_topology, **pick(PredictOptions, options))
    sweeps = read_logs(logs, options["collective"], options["ranks"], options["nodes"])
    system = None if topology is None else str(topology)
    matched = match_setups(sweeps, system, options["racks"], predictor.topology)
    return with_comparison_answer(*compare_sweeps(matched, predictor, detail))


def with_comparison_answer(comparison: Comparison, clusters: Sequence[ClusterSummary]) -> Comparison:
    title, rows = "Measured against predicted", comparison.rows
    verdicts = _verdicts_table(comparison)
    answer = Answer(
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
    return with_answer(comparison, answer)


def _sweep_json(sweep: ComparedSweep) -> dict[str, Any]:
    """The JSON has the points and notes of all sweeps at its top level."""
    fields = {key: value for key, value in vars(sweep).items() if key not in ("points", "notes")}
    return fields | {"verdicts": list(map(asdict, sweep.verdicts))}


# Words


def sweep_in_words(sweep: ComparedSweep) -> str:
    ranks = f"{sweep.groups} groups of {sweep.ranks} ranks" if sweep.groups > 1 else f"{sweep.ranks} ranks"
    return f"{sweep.collective}, {ranks} in {counted(sweep.racks, 'domain')} of {sweep.topology}"


def unknown_gpu_sentences(comparison: Comparison) -> list[str]:
    """Return what to say if no preset was found for a log, or else nothing."""
    sweep = next((sweep for sweep in comparison.sweeps if sweep.by_default), None)
    if sweep is None:
        return []
    return [
        f"A log names no known GPU, so it gets no verdict, and is only set beside {sweep.topology}.",
        "Give -t.",
    ]


def wrong_cluster_sentences(comparison: Comparison) -> list[str]:
    """Return what to say if a log is too fast to come from the cluster, or else nothing."""
    sweep = next((sweep for sweep in comparison.sweeps if sweep.beats_the_links), None)
    if sweep is None:
        return []
    return [
        f"The log of {sweep_in_words(sweep)} ({sweep.source}) is faster than those links allow, so that is "
        "not the cluster that was measured.",
        "Check -t, --nodes, --racks and scale_out.nic_rate.",
    ]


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


# Tables and the chart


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
        time_s = np.array([point.predicted_s for point in points])
        dash: Dash = "solid" if name == last_name else "dash"
        rates.append(Line(name, size_bytes, gbytes_per_s, colour=colour, dash=dash))
        times.append(Line(name, size_bytes, time_s, colour=colour, dash=dash))
        if name == last_name:
            low_s, high_s = np.array([p.low_s for p in points]), np.array([p.high_s for p in points])
            slowest, fastest = gbytes_per_s * time_s / high_s, gbytes_per_s * time_s / low_s
            rates.append(Area("error band", size_bytes, slowest, fastest, colour=colour, follows=name))
            times.append(Area("error band", size_bytes, low_s, high_s, colour=colour, follows=name))

    sweep = predictions[last_name]
    for is_slow, (name, colour, marker, marker_size) in _MEASURED_STYLES.items():
        if points := [point for point in sweep.points if point.size_bytes and point.falls_short == is_slow]:
            size_bytes = [point.size_bytes for point in points]
            for marks, values in (
                (rates, [point.measured_busbw_bytes_per_s / 1e9 for point in points]),
                (times, [point.measured_s for point in points]),
            ):
                marks.append(
                    Points(name, size_bytes, values, colour=colour, marker=marker, marker_size=marker_size)
                )
    title, sizes = shortened(sweep_in_words(sweep), 70), Axis("size", unit="bytes", is_log=True)
    return [
        Panel(title, sizes, Axis("bus bandwidth (GB/s)", low=0), rates, legend="inside"),
        Panel("", sizes, Axis("time", unit="seconds", is_log=True), times, legend="none"),
    ]
