"""Set each row of some benchmark logs beside its prediction, and judge it by the error band."""

from dataclasses import dataclass

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import located
from rackfabric.calibration.matching import MatchedSweep
from rackfabric.calibration.predict import Predictor, int_if_whole, times_of
from rackfabric.calibration.score import (
    SIZE_CLASSES,
    Score,
    is_scored,
    mean_errors,
    scores,
    size_class_numbers,
)
from rackfabric.collectives.catalog import bus_factor
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.curves import BenchResult
from rackfabric.view.answer import ClusterSummary
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result
from rackfabric.view.table import Row

_ROUNDING = 0.98  # This allows for logs rounding their times, and cutting sizes to whole elements.
_UNTESTED_ACROSS_DOMAINS = ("broadcast", "reduce")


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


def compare_sweeps(
    matched: list[MatchedSweep], predictor: Predictor, detail: Detail
) -> tuple[Comparison, list[ClusterSummary]]:
    """Return the comparison, which has no answer yet, and a summary of each system's first cluster."""
    clusters: dict[str, ClusterSummary] = {}
    sweeps = []
    for done, one in enumerate(matched):
        progress.report("sweeps", done, len(matched))
        with located(one.sweep.source):
            results = predictor.results(one.setup, one.sweep.size_bytes)
        if one.setup.system not in clusters:
            clusters[one.setup.system] = summary_of(predictor.planner(one.setup).cluster, detail)
        sweeps.append(_compared_sweep(one, results))
    return Comparison(sweeps), list(clusters.values())


def _compared_sweep(matched: MatchedSweep, results: list[BenchResult]) -> ComparedSweep:
    sweep, setup, is_judged = matched.sweep, matched.setup, not matched.by_default
    scored = is_scored(setup.collective, sweep.size_bytes)
    bound_s = np.array([result.bound_s for result in results])
    notes = matched.notes
    if setup.domains > 1 and setup.collective in _UNTESTED_ACROSS_DOMAINS:
        notes += (
            f"The presets were fitted to no {setup.collective} across domains, so a sound cluster may differ "
            "from this prediction by a factor of 2 or more.",
        )
    return ComparedSweep(
        source=sweep.source,
        topology=results[0].topology,
        collective=setup.collective,
        ranks=sweep.ranks,
        racks=setup.domains,
        points=[
            _compared_point(sweep.source, result, measured_s, is_judged)
            for result, measured_s in zip(results, sweep.time_s.tolist(), strict=True)
        ],
        verdicts=_verdicts(matched, results) if is_judged else [],
        errors=mean_errors(sweep.size_bytes[scored], sweep.time_s[scored], times_of(results)[scored]),
        beats_the_links=is_judged and bool((sweep.time_s < _ROUNDING * bound_s).any()),
        by_default=matched.by_default,
        notes=notes,
        groups=len(setup.groups) or 1,
    )


def _verdicts(matched: MatchedSweep, results: list[BenchResult]) -> list[Verdict]:
    size_bytes, measured_s = matched.sweep.size_bytes, matched.sweep.time_s
    predicted_s, allowed_s = times_of(results), np.array(list(map(_slowest_allowed_s, results)))
    scored, classes = is_scored(matched.setup.collective, size_bytes), size_class_numbers(size_bytes)
    verdicts = []
    for number, size_class in enumerate(SIZE_CLASSES):
        if len(rows := np.flatnonzero(scored & (classes == number))):
            verdict = Verdict(
                band=size_class,
                time_ratio=float(np.median(measured_s[rows] / predicted_s[rows])),
                falls_short=bool(np.median(measured_s[rows] / allowed_s[rows]) > 1),
                limit=_limit(results[rows[-1]]),
                allowed_ratio=float(np.median(allowed_s[rows] / predicted_s[rows])),
            )
            verdicts.append(verdict)
    return verdicts


def _slowest_allowed_s(result: BenchResult) -> float:
    """Return the slow end of the error band. An ideal prediction has no band, and allows only rounding."""
    return max(result.time_high_s, result.time_s / _ROUNDING)


def _limit(result: BenchResult) -> str:
    return result.bottleneck if result.limited_by == "bandwidth" else result.limited_by


def _compared_point(source: str, result: BenchResult, measured_s: float, is_judged: bool) -> ComparedPoint:
    size_bytes = float(result.size_bytes)
    algbw_bytes_per_s = size_bytes / measured_s if size_bytes else 0.0
    return ComparedPoint(
        source=source,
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
        falls_short=is_judged and size_bytes > 0 and measured_s > _slowest_allowed_s(result),
        low_s=result.time_low_s,
        high_s=result.time_high_s,
    )
