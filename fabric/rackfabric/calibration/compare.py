"""`compare`: say whether a cluster's own benchmark logs keep up with the prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from rackfabric.base import limits, progress
from rackfabric.base.errors import InputError
from rackfabric.base.options import LogOptions, pick, takes_options
from rackfabric.calibration.evidence import Evidence, read_evidence
from rackfabric.calibration.fleet import Fleet
from rackfabric.calibration.matching import Logs
from rackfabric.calibration.pass_marks import fills_links
from rackfabric.calibration.predict import PredictOptions
from rackfabric.calibration.sweeps import SIZE_CLASSES
from rackfabric.calibration.verdicts import (
    FIXED_COSTS,
    ComparedSweep,
    Comparison,
    RunFailure,
    Verdict,
    compared_sweep,
    comparison_answer,
    sweep_in_words,
    unknown_gpu_sentences,
    wrong_cluster_sentences,
)
from rackfabric.formats.hostlist import compress_hosts
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.table import Table
from rackfabric.view.words import counted, shortened

# These fill every NIC of their hosts both ways at once.
_FILLING_NICS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")
FEW_CHANNELS = (
    "Send-recv is slow, but other collectives fill the same NICs, so the hardware is sound. The library "
    "gives a peer few channels: try NCCL_NCHANNELS_PER_NET_PEER=4."
)
_MOST_LISTED = 10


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
    flags = pick(LogOptions, given)
    if (racks := flags["racks"]) is not None and racks < 1:
        raise InputError(f"--racks must be 1 or more, not {racks}.")
    evidence = read_evidence(logs, flags["collective"], flags["ranks"], flags["nodes"])
    if sum(len(sweep.time_s) for sweep in evidence.sweeps) > limits.MAX_MEASUREMENTS:
        raise InputError(f"the logs have over {limits.MAX_MEASUREMENTS:,} rows. Give fewer, or use diagnose.")
    fleet = Fleet(evidence, topology, given)
    sweeps, clusters, unread = _compared(evidence, fleet, racks, detail)
    failed = [
        RunFailure(run.source, run.participants.hosts, run.collective, run.reason) for run in evidence.failed
    ]
    if not (sweeps or failed):
        raise InputError(unread[0])
    comparison = Comparison(sweeps, failed, unread)
    return with_answer(
        comparison, _answer(comparison, clusters, [*fleet.notes, *unread_notes(evidence.left_out)])
    )


def _compared(
    evidence: Evidence, fleet: Fleet, racks: int | None, detail: Detail
) -> tuple[list[ComparedSweep], list[ClusterSummary], list[str]]:
    sweeps, clusters, sound = [], {}, []
    unread = [
        *evidence.unread,
        *(f"{run.source}: give perftest's output to diagnose." for run in evidence.perftests),
    ]
    for done, sweep in enumerate(evidence.sweeps):
        progress.report("sweeps", done, len(evidence.sweeps))
        try:
            measured, prediction = fleet.predict(sweep, racks)
        except InputError as error:
            unread.append(str(error))
            continue
        one = compared_sweep(measured, prediction.results, prediction.is_one_tier, sweep.participants.hosts)
        sweeps.append(one)
        if (cluster := prediction.planner.cluster).name not in clusters:
            clusters[cluster.name] = summary_of(cluster, detail)
        is_proof = one.racks > 1 and one.collective in _FILLING_NICS and fills_links(prediction.results[-1])
        if is_proof and not one.falls_short:
            sound.append(one)
    return [_excused(sweep, sound) for sweep in sweeps], list(clusters.values()), unread


def _excused(sweep: ComparedSweep, sound: Sequence[ComparedSweep]) -> ComparedSweep:
    """A slow send-recv only advises if another test has filled the same NICs."""
    if not (sweep.collective == "send-recv" and sweep.falls_short and sweep.racks > 1 and sweep.hosts):
        return sweep
    ranks_per_host = sweep.ranks * sweep.groups / len(sweep.hosts)
    proofs = (other for other in sound if other.ranks * other.groups >= ranks_per_host * len(other.hosts))
    if not set(sweep.hosts) <= {host for other in proofs for host in other.hosts}:
        return sweep
    verdicts = [replace(v, falls_short=False, advises=v.advises or v.falls_short) for v in sweep.verdicts]
    return replace(sweep, verdicts=verdicts, notes=(*sweep.notes, FEW_CHANNELS))


def _answer(comparison: Comparison, clusters: Sequence[ClusterSummary], notes: Sequence[str]) -> Answer:
    plain = comparison_answer(comparison, clusters)
    leading = [
        table for table in (failures_table(comparison.failed_runs), _verdicts(comparison)) if table.rows
    ]
    unread = unread_table(comparison.unread)
    return replace(
        plain,
        finding=[*_sentences(comparison), *unknown_gpu_sentences(comparison)],
        data={
            **plain.data,
            "failed_runs": list(map(asdict, comparison.failed_runs)),
            "unread": comparison.unread,
        },
        tables=[*leading, *plain.tables, *([unread] if unread.rows else [])],
        short_tables=leading or None,
        warnings=[*plain.warnings, *notes, *unread_notes(comparison.unread)],
    )


def hosts_in_words(hosts: Sequence[str]) -> str:
    return shortened(compress_hosts(hosts), 60) or "unnamed hosts"


def failures_table(failures: Sequence[RunFailure]) -> Table:
    rows = [[hosts_in_words(run.hosts), run.collective or "-", run.reason, run.source] for run in failures]
    return Table("Failed runs", ["hosts", "collective", "what happened", "file"], rows)


def unread_table(unread: Sequence[str]) -> Table:
    return Table("Left out", ["file, and why"], [[why] for why in unread])


def unread_sentence(unread: Sequence[str]) -> str:
    return f"There is no verdict on the cluster, with {counted(len(unread), 'log')} left out."


def unread_notes(unread: Sequence[str]) -> list[str]:
    notes = [f"Left out: {why}" for why in unread[:_MOST_LISTED]]
    more = len(unread) - len(notes)
    return [*notes, f"{more:,} more are left out, and --details lists them."] if more else notes


def _sentences(comparison: Comparison) -> list[str]:
    sweeps, failures, sentences = comparison.sweeps, comparison.failed_runs, []
    if failures:
        first = failures[0]
        sentences += [
            f"The cluster does not pass: {counted(len(failures), 'run')} failed.",
            f"The {first.collective or 'run'} on {hosts_in_words(first.hosts)} {first.reason}.",
        ]
    if wrong_cluster := wrong_cluster_sentences(comparison):
        return [*(sentences or ["The cluster does not pass."]), *wrong_cluster]
    if not any(sweep.verdicts for sweep in sweeps):
        return sentences
    slow_sweeps = [sweep for sweep in sweeps if sweep.falls_short]
    if not slow_sweeps:
        who = "The sweeps that finished keep" if failures else "The cluster keeps"
        if comparison.unread and not failures:
            sentences.append(unread_sentence(comparison.unread))
            who = "The others keep"
        sentences.append(f"{who} up with the prediction.")
        if advising := sum(any(verdict.advises for verdict in sweep.verdicts) for sweep in sweeps):
            sentences.append(
                f"Some sizes of {counted(advising, 'sweep')} are slower than usual, which only advises."
            )
        return sentences
    # The worst shortfall in the largest size class leads, since large sizes are predicted best.
    verdict, sweep = min(
        ((verdict, sweep) for sweep in slow_sweeps for verdict in sweep.verdicts if verdict.falls_short),
        key=lambda pair: (SIZE_CLASSES.index(pair[0].band), -pair[0].time_ratio),
    )
    return [
        *sentences,
        f"The cluster falls short in {len(slow_sweeps):,} of {counted(len(sweeps), 'sweep')}.",
        f"At {verdict.band} sizes, {sweep_in_words(sweep)} on {hosts_in_words(sweep.hosts)} takes "
        f"{verdict.time_ratio:.2f} times as long as predicted.",
        f"{_advice(verdict, sweep, comparison)} `rackfabric diagnose` looks for the cause.",
    ]


def _advice(verdict: Verdict, sweep: ComparedSweep, comparison: Comparison) -> str:
    """Suggest where to look for the slowness, which need not be at the predicted bottleneck."""
    if verdict.limit in FIXED_COSTS:
        return f"Look first at {FIXED_COSTS[verdict.limit]}."
    in_one_domain = [
        v for s in comparison.sweeps if s.racks == 1 for v in s.verdicts if v.band == verdict.band
    ]
    if sweep.racks == 1 or any(other.falls_short for other in in_one_domain):
        return "Look first at the scale-up links: a run within one domain is slow."
    network = "the NICs and the network between domains (is scale_out.nic_rate yours?)"
    if in_one_domain:
        return f"Runs within one domain keep up, so look at {network}."
    return f"Look first at {network}; a log from one domain would rule out the scale-up links."


def _verdicts(comparison: Comparison) -> Table:
    columns = [
        "sweep",
        "hosts",
        "sizes",
        "measured / predicted time",
        "allowed",
        "verdict",
        "file",
        "predicted limit",
    ]
    rows = [
        [
            sweep_in_words(sweep),
            hosts_in_words(sweep.hosts),
            verdict.band,
            f"{verdict.time_ratio:.2f}",
            f"{verdict.allowed_ratio:.2f}",
            "FALLS SHORT" if verdict.falls_short else "ok, but slow" if verdict.advises else "ok",
            sweep.source,
            FIXED_COSTS.get(verdict.limit, verdict.limit),
        ]
        for sweep in sorted(comparison.sweeps, key=lambda sweep: not sweep.falls_short)
        for verdict in sweep.verdicts
    ]
    return Table("Verdict", columns, rows, optional=["predicted limit"])
