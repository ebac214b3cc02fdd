"""`compare`: say whether a cluster's own benchmark logs keep up with the prediction."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError
from rackfabric.base.options import LogOptions, pick, takes_options
from rackfabric.base.units import format_size, format_time
from rackfabric.calibration.evidence import Evidence, Logs, read_evidence
from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.log_charts import comparison_charts
from rackfabric.calibration.pass_marks import fills_links
from rackfabric.calibration.predict import PredictOptions
from rackfabric.calibration.sweeps import SIZE_CLASSES
from rackfabric.calibration.verdicts import (
    ComparedSweep,
    Comparison,
    RunFailure,
    collective_in_words,
    compared_sweep,
    hosts_in_words,
    sweep_in_words,
    with_send_recv_excused,
)
from rackfabric.formats.hostlist import compress_hosts
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.table import Table
from rackfabric.view.words import MinorNote, counted, first_few, shortened

# These fill every NIC of their hosts both ways at once.
_FILLING_NICS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")
_FIXED_COSTS = {"launch": "the launch cost (host and harness)", "latency": "the latency of each step"}
_MOST_SWEEPS_TABULATED = 100
_HOSTS_WIDTH = 24  # in a table


class CompareOptions(LogOptions, PredictOptions):
    pass


@takes_options
def compare(logs: Logs, topology: str | Path | None = None, **options: Unpack[CompareOptions]) -> Comparison:
    """Predict each row of some benchmark logs, and say where the cluster falls short.

    Parameters
    ----------
    logs
        Files or folders with the output of nccl-tests or rccl-tests: text, CSV or JSON.
    topology
        A preset's name or a file. By default each log takes the preset of the GPU that it names.
    **options
        What a log does not tell, those of `load_cluster`, and `sharing`.

    Examples
    --------
    >>> header = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
    >>> row = "1800000000 450000000 float none -1 2000 900 900 0 2000 900 900 0"
    >>> _ = Path("slow.log").write_text(f"{header}\\n{row}\\n")
    >>> compare("slow.log", "helios", collective="send-recv", ranks=2, nodes=1, ideal=True).passed
    False
    """
    return compare_logs(logs, topology, options, Detail())


def compare_logs(
    logs: Logs, topology: str | Path | None, given: Mapping[str, Any], detail: Detail
) -> Comparison:
    """Do what `compare` does, with the `detail` that a command asks for."""
    evidence = read_logs(logs, given)
    return compare_evidence(evidence, Fleet(evidence, topology, given), given.get("racks"), detail)


def read_logs(logs: Logs, given: Mapping[str, Any]) -> Evidence:
    """Read logs of which every row is to be predicted. `given` has the `LogOptions`."""
    flags = pick(LogOptions, given)
    if (racks := flags["racks"]) is not None and racks < 1:
        raise InputError(f"--racks must be 1 or more, not {racks}.")
    evidence = read_evidence(logs, flags["collective"], flags["ranks"], flags["nodes"])
    if sum(len(sweep.time_s) for sweep in evidence.sweeps) > limits.MAX_MEASUREMENTS:
        raise InputError(f"the logs have over {limits.MAX_MEASUREMENTS:,} rows. Give fewer, or use diagnose.")
    evidence.unread += [f"{run.source}: give perftest's output to diagnose." for run in evidence.perftests]
    return evidence


def compare_evidence(evidence: Evidence, fleet: Fleet, racks: int | None, detail: Detail) -> Comparison:
    sweeps, filling, unread, clusters = [], [], list(evidence.unread), dict[str, Cluster]()
    for done, sweep in enumerate(evidence.sweeps):
        progress.report("sweeps", done, len(evidence.sweeps))
        try:
            measured = fleet.measured(sweep, racks)
            prediction = fleet.predict(measured)
        except InputError as error:
            unread.append(str(error))
            continue
        sweeps.append(one := compared_sweep(measured, prediction, sweep.participants.hosts))
        clusters.setdefault(one.topology, prediction.planner.cluster)
        fills_nics = one.racks > 1 and one.collective in _FILLING_NICS and fills_links(prediction.results[-1])
        if fills_nics and not one.falls_short:
            filling.append(one)
    failed = [
        RunFailure(run.source, run.participants.hosts, run.collective, run.reason, run.error)
        for run in evidence.failed
    ]
    if not (sweeps or failed):
        raise InputError(unread[0])
    sweeps = [with_send_recv_excused(sweep, filling) for sweep in sweeps]
    comparison = Comparison(sweeps, failed, unread, evidence.missing)
    return with_answer(comparison, _answer(comparison, clusters, detail, fleet.notes, evidence.left_out))


# The answer


def _answer(
    comparison: Comparison,
    clusters: Mapping[str, Cluster],
    detail: Detail,
    notes: Sequence[str],
    left_out: Sequence[str],
) -> Answer:
    sweeps, rows = sorted(comparison.sweeps, key=_worst_first), comparison.rows
    left_out = [*comparison.unread, *left_out]
    verdicts = _verdicts(sweeps, clusters)
    leading = [table for table in (failures_table(comparison.failed_runs), verdicts) if table.rows]
    others = [*map(_points_table, sweeps[:_MOST_SWEEPS_TABULATED]), left_out_table(left_out)]
    return Answer(
        title="Measured against predicted",
        finding=[*_sentences(comparison), *unknown_gpu_sentences(comparison)],
        data={
            "passed": comparison.passed,
            "scores": list(map(asdict, comparison.scores)),
            "sweeps": list(map(_sweep_json, comparison.sweeps)),
            "points": rows,
            "failed_runs": list(map(asdict, comparison.failed_runs)),
            "unread": comparison.unread,
            "missing": comparison.missing,
        },
        rows=rows,
        tables=[*leading, *(table for table in others if table.rows)],
        short_tables=leading or None,
        charts=comparison_charts(sweeps),
        clusters=[summary_of(cluster, detail) for cluster in clusters.values()],
        warnings=[*left_out_notes(left_out, comparison.missing), *notes, *_notes(comparison.sweeps)],
    )


def _worst_first(sweep: ComparedSweep) -> tuple[bool, bool, bool, int, float]:
    """Among equal verdicts, one at large sizes comes first, since those are predicted best."""
    if not sweep.verdicts:
        return True, True, True, len(SIZE_CLASSES), 0
    verdict = sweep.main_verdict
    is_sound = not verdict.falls_short, not sweep.beats_the_links, not verdict.advises
    return *is_sound, SIZE_CLASSES.index(verdict.band), -verdict.time_ratio


def _sweep_json(sweep: ComparedSweep) -> dict[str, Any]:
    """The JSON has the points and notes of all sweeps at its top level."""
    fields = {key: value for key, value in vars(sweep).items() if key not in ("points", "notes")}
    return fields | {"verdicts": list(map(asdict, sweep.verdicts))}


def _sentences(comparison: Comparison) -> list[str]:
    sweeps, failures, sentences = comparison.sweeps, comparison.failed_runs, []
    if failures:
        first = failures[0]
        sentences += [
            f"The cluster does not pass: {counted(len(failures), 'run')} failed.",
            f"The {first.collective or 'run'} on {hosts_in_words(first.hosts)} {first.reason}.",
            *error_sentences(failures),
        ]
    if wrong_cluster := wrong_cluster_sentences(comparison):
        return [*(sentences or ["The cluster does not pass."]), *wrong_cluster]
    if not any(sweep.verdicts for sweep in sweeps):
        return sentences
    slow_sweeps = [sweep for sweep in sweeps if sweep.falls_short]
    if not slow_sweeps:
        who = "The sweeps that finished keep" if failures else "The cluster keeps"
        if (comparison.unread or comparison.missing) and not failures:
            sentences.append(no_verdict_sentence(comparison.unread, comparison.missing))
            who = "The others keep"
        sentences.append(f"{who} up with the prediction.")
        if advising := sum(any(verdict.advises for verdict in sweep.verdicts) for sweep in sweeps):
            sentences.append(
                f"Some sizes of {counted(advising, 'sweep')} are slower than usual, but not enough to fail."
            )
        return sentences
    worst = min(slow_sweeps, key=_worst_first)
    verdict = worst.main_verdict
    return [
        *sentences,
        f"The cluster falls short in {len(slow_sweeps):,} of {counted(len(sweeps), 'sweep')}.",
        f"At {verdict.band} sizes, {sweep_in_words(worst)} on {hosts_in_words(worst.hosts)} takes "
        f"{verdict.time_ratio:.2f} times as long as predicted.",
        f"{_advice(worst, sweeps)} `rackfabric diagnose` looks for the cause.",
    ]


def error_sentences(failures: Sequence[RunFailure]) -> list[str]:
    """Return a sentence that quotes the first error, if any run's log has one."""
    return [
        f"In {Path(run.source).name.partition(', line')[0]}, {run.error}." for run in failures if run.error
    ][:1]


def _advice(slow: ComparedSweep, sweeps: Sequence[ComparedSweep]) -> str:
    """Suggest where to look for the slowness, which need not be at the predicted bottleneck."""
    verdict = slow.main_verdict
    if verdict.limit in _FIXED_COSTS:
        return f"Look first at {_FIXED_COSTS[verdict.limit]}."
    # Another host's scale-up links say nothing about these. Logs that name no hosts may be of the same.
    related = (s for s in sweeps if not (s.hosts and slow.hosts and set(s.hosts).isdisjoint(slow.hosts)))
    in_one_domain = [v for s in related if s.racks == 1 for v in s.verdicts if v.band == verdict.band]
    if any(other.falls_short for other in in_one_domain):
        return "Look first at the scale-up links: a run within one domain is slow."
    network = "the NICs and the network between domains (is scale_out.nic_rate yours?)"
    if in_one_domain:
        return f"Runs within one domain keep up, so look at {network}."
    return f"Look first at {network}; a log from one of its domains would rule out the scale-up links."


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


def no_verdict_sentence(unread: Sequence[str], missing: Sequence[str]) -> str:
    gaps = [f"{counted(len(missing), 'log')} of the acceptance sheet missing"] if missing else []
    gaps += [f"{counted(len(unread), 'log')} left out"] if unread else []
    return f"There is no verdict on the cluster, with {' and '.join(gaps)}."


def left_out_notes(reasons: Sequence[str], missing: Sequence[str] = ()) -> list[str]:
    more = f" The table of what was left out has {len(reasons) - 1:,} more." if len(reasons) > 1 else ""
    notes = [f"Left out: {reasons[0]}{more}"] if reasons else []
    if missing:
        names = shortened(re.sub(r",(?=[a-z])", ", ", compress_hosts(missing)), 200)
        notes.append(f"The sheet's logs {names} are missing. Give them too, or run the script again.")
    return notes


def _notes(sweeps: Sequence[ComparedSweep]) -> list[str]:
    """Return each note once, naming its log if it is not true of every sweep.

    The finding is about the worst sweep, so notes that are true only of others are minor.
    """
    on_the_worst = min(sweeps, key=_worst_first).notes if sweeps else ()
    sources = dict[str, list[str]]()
    for sweep in sweeps:
        for note in dict.fromkeys(sweep.notes):
            sources.setdefault(note, []).append(sweep.source)
    notes = []
    for note, own in sources.items():
        text = note if len(own) == len(sweeps) else f"{first_few(own, 1)}: {note}"
        notes.append(text if note in on_the_worst else MinorNote(text))
    return notes


def _without_shared_folder(sources: Sequence[str]) -> list[str]:
    """A table has no room for the folder that all its files lie in."""
    paths = list(map(Path, sources))
    if len({path.parent for path in paths}) == 1:
        return [path.name for path in paths]
    return list(sources)


def failures_table(failures: Sequence[RunFailure]) -> Table:
    rows = [
        [hosts_in_words(run.hosts, _HOSTS_WIDTH), run.collective or "-", run.reason, file, run.error or "-"]
        for run, file in zip(failures, _without_shared_folder([run.source for run in failures]), strict=True)
    ]
    return Table(
        "Failed runs", ["hosts", "collective", "what happened", "file", "error"], rows, optional=["error"]
    )


def left_out_table(reasons: Sequence[str]) -> Table:
    return Table("Left out", ["file, and why"], [[why] for why in reasons])


def _verdicts(sweeps: Sequence[ComparedSweep], clusters: Mapping[str, Cluster]) -> Table:
    rows, judged = [], [sweep for sweep in sweeps if sweep.verdicts]
    for sweep, file in zip(judged, _without_shared_folder([sweep.source for sweep in judged]), strict=True):
        verdict = sweep.main_verdict
        outcome = "SLOW" if verdict.falls_short else "ok, but slow" if verdict.advises else "ok"
        rows.append(
            [
                "TOO FAST" if sweep.beats_the_links else outcome,
                collective_in_words(sweep.collective, sweep.ranks, sweep.groups),
                hosts_in_words(sweep.hosts, _HOSTS_WIDTH),
                verdict.band,
                f"{verdict.time_ratio:.2f}",
                f"{verdict.allowed_ratio:.2f}",
                file,
                _FIXED_COSTS.get(verdict.limit) or clusters[sweep.topology].part_label(verdict.limit),
            ]
        )
    columns = ["verdict", "sweep", "hosts", "sizes", "ratio", "allowed", "file", "predicted limit"]
    title = "Verdicts, by the ratio of measured to predicted time"
    return Table(title, columns, rows, optional=["predicted limit", "sizes"])


def _points_table(sweep: ComparedSweep) -> Table:
    times = ["measured", "predicted", "slowest allowed", "error"]
    columns = ["size", *times, "measured busbw (GB/s)", "predicted (GB/s)", "algorithm", ""]
    rows = [
        [
            format_size(point.size_bytes),
            *map(format_time, (point.measured_s, point.predicted_s, point.allowed_s)),
            "-" if point.error is None else f"{point.error:+.1%}",
            f"{point.measured_busbw_bytes_per_s / 1e9:.2f}",
            f"{point.predicted_busbw_bytes_per_s / 1e9:.2f}",
            point.algorithm,
            "slow" if point.falls_short else "",
        ]
        for point in sweep.points
    ]
    return Table(f"{sweep_in_words(sweep)} ({sweep.source})", columns, rows, is_series=True)
