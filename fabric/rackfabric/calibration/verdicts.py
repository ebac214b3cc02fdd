"""Hold each row of some logs against its prediction, and judge each sweep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.calibration.fleet import Prediction
from rackfabric.calibration.pass_marks import ROUNDING, fills_links, slowest_allowed_s
from rackfabric.calibration.predict import int_if_whole, times_of
from rackfabric.calibration.sweeps import SIZE_CLASSES, MeasuredSweep, Score, scores, size_class_numbers
from rackfabric.collectives.catalog import bus_factor
from rackfabric.formats.hostlist import compress_hosts
from rackfabric.questions.curves import BenchResult
from rackfabric.view.result import Result
from rackfabric.view.table import Row
from rackfabric.view.words import counted, shortened

_UNTESTED_ACROSS_DOMAINS = ("broadcast", "reduce")
FEW_CHANNELS = (
    "Send-recv is slow, but other collectives fill the same NICs, so the hardware is sound. The library "
    "gives a peer few channels: try NCCL_NCHANNELS_PER_NET_PEER=4."
)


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

    @property
    def main_verdict(self) -> Verdict:
        """The worst verdict, and among equals that of the largest sizes, which are predicted best."""
        return min(self.verdicts, key=lambda verdict: (not verdict.falls_short, not verdict.advises))


@dataclass(frozen=True)
class RunFailure:
    """A run that crashed, hung or computed wrong values. `error` is the library's, if the log has one."""

    source: str
    hosts: list[str]
    collective: str | None
    reason: str
    error: str


@dataclass(frozen=True)
class Comparison(Result):
    """The cluster has `passed` if no run failed, and no sweep is too slow or faster than the links allow.

    Short of a failure, `passed` is None if some log has no verdict: its GPU is unknown and no topology was
    given, or it is one of the `unread`, each of which says why. It is also None if the logs are of the
    acceptance sheet, and those of the runs named in `missing` are not among them.
    """

    sweeps: list[ComparedSweep]
    failed_runs: list[RunFailure]
    unread: list[str]
    missing: list[str]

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
        is_partial = self.unread or self.missing or any(sweep.by_default for sweep in self.sweeps)
        return None if is_partial else True


def compared_sweep(sweep: MeasuredSweep, prediction: Prediction, hosts: list[str]) -> ComparedSweep:
    results = prediction.results
    allowed_s = np.array([slowest_allowed_s(result, prediction.is_one_tier) for result in results])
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


def with_send_recv_excused(sweep: ComparedSweep, filling: Sequence[ComparedSweep]) -> ComparedSweep:
    """Let a slow send-recv only advise, if the sound sweeps that are `filling` their NICs cover its own."""
    if not (sweep.collective == "send-recv" and sweep.falls_short and sweep.racks > 1 and sweep.hosts):
        return sweep
    ranks_per_host = sweep.ranks * sweep.groups / len(sweep.hosts)
    proofs = (other for other in filling if other.ranks * other.groups >= ranks_per_host * len(other.hosts))
    if not set(sweep.hosts) <= {host for other in proofs for host in other.hosts}:
        return sweep
    verdicts = [replace(v, falls_short=False, advises=v.advises or v.falls_short) for v in sweep.verdicts]
    return replace(sweep, verdicts=verdicts, notes=(*sweep.notes, FEW_CHANNELS))


def collective_in_words(collective: str, ranks: int, groups: int) -> str:
    """Return "all-reduce, 16 ranks", or "all-reduce, 8 x 2 ranks" for 8 groups of 2 `ranks`."""
    return f"{collective}, {f'{groups:,} x ' if groups > 1 else ''}{counted(ranks, 'rank')}"


def sweep_in_words(sweep: ComparedSweep) -> str:
    test = collective_in_words(sweep.collective, sweep.ranks, sweep.groups)
    return f"{test} in {counted(sweep.racks, 'domain')} of {sweep.topology}"


def hosts_in_words(hosts: Sequence[str], width: int = 60) -> str:
    return shortened(compress_hosts(hosts), width) or "unnamed hosts"
