"""Compare a cluster's own benchmark logs with the prediction, as an acceptance test."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from rackfabric.base import progress
from rackfabric.base.files.where import located
from rackfabric.base.options.common import LogOptions
from rackfabric.base.options.declare import pick, takes_options
from rackfabric.calibration.matching import Logs, MatchedSweep, match_setups, read_logs
from rackfabric.calibration.predict import PredictOptions, Predictor, int_if_whole, times_of
from rackfabric.calibration.score import BANDS, Score, band_errors, band_numbers, is_scored, scores
from rackfabric.collectives.catalog import bus_factor
from rackfabric.questions.bench import BenchResult
from rackfabric.results import Result, Row
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import read_topology

_ROUNDING = 0.98  # This allows for logs rounding their times, and cutting sizes to whole elements.
_UNTESTED_ACROSS_DOMAINS = ("broadcast", "reduce")


@dataclass(frozen=True)
class ComparedPoint:
    """One row of a log. `limit` is what bounds the prediction.

    `error` is predicted / measured - 1, or None at a size of zero. It `falls_short` if it is slower than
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
    low_s: float = 0.0
    high_s: float = 0.0


@dataclass(frozen=True)
class Verdict:
    """One band of one sweep. `time_ratio` is its median of measured / predicted time.

    It `falls_short` if its middle row does. `allowed_ratio` is the median of `high_s` / predicted time.
    """

    band: str
    time_ratio: float
    falls_short: bool
    limit: str
    allowed_ratio: float = 1.0


@dataclass(frozen=True)
class ComparedSweep:
    """One run over many sizes. Rows of size zero appear in `points`, but not in `verdicts` or `errors`.

    `beats_the_links` means that the log is faster than the topology's links allow, so it must come from other
    hardware. `by_default` means that neither the user nor the log chose the topology.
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
    groups: int = 1  # of `ranks` each, that ran at once


@dataclass(frozen=True)
class Comparison(Result):
    """The cluster has `passed` if no band of any sweep is too slow, or faster than the links allow.

    `passed` is None if there is no verdict, because a log's GPU is unknown and no topology was given.
    """

    sweeps: list[ComparedSweep]
    _clusters: list[Cluster]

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
        judged = [sweep for sweep in self.sweeps if not sweep.by_default]
        if any(s.beats_the_links or any(v.falls_short for v in s.verdicts) for s in judged):
            return False
        return True if len(judged) == len(self.sweeps) else None


class _CompareArguments(LogOptions, PredictOptions):
    pass


@takes_options
def compare(
    logs: Logs, topology: str | Path | None = None, **options: Unpack[_CompareArguments]
) -> Comparison:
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
    predictor = Predictor(read_topology, **pick(PredictOptions, options))
    sweeps = read_logs(logs, options["collective"], options["ranks"], options["nodes"])
    system = None if topology is None else str(topology)
    return compare_matched(match_setups(sweeps, system, options["racks"], predictor.topology), predictor)


def compare_matched(matched: list[MatchedSweep], predictor: Predictor) -> Comparison:
    clusters: dict[str, Cluster] = {}
    sweeps = []
    for done, one in enumerate(matched):
        progress.report("sweeps", done, len(matched))
        with located(one.sweep.source):
            results = predictor.results(one.setup, one.sweep.size_bytes)
        clusters.setdefault(one.setup.system, predictor.planner(one.setup).cluster)
        sweeps.append(_compared(one, results))
    return Comparison(sweeps, list(clusters.values()))


def _compared(matched: MatchedSweep, results: list[BenchResult]) -> ComparedSweep:
    sweep, setup = matched.sweep, matched.setup
    measured_s, predicted_s = sweep.time_s, times_of(results)
    points = [_point(sweep.source, r, time_s) for r, time_s in zip(results, measured_s.tolist(), strict=True)]
    if matched.by_default:
        points = [replace(point, falls_short=False) for point in points]
    scored, high_s = is_scored(setup.collective, sweep.size_bytes), np.array([_most_s(r) for r in results])
    verdicts = []
    for number, band in enumerate(BANDS):
        rows = np.flatnonzero(scored & (band_numbers(sweep.size_bytes) == number))
        if len(rows) and not matched.by_default:
            ratio, allowed = (
                float(np.median(times_s[rows] / predicted_s[rows])) for times_s in (measured_s, high_s)
            )
            falls_short = bool(np.median(measured_s[rows] / high_s[rows]) > 1)
            verdicts.append(Verdict(band, ratio, falls_short, points[rows[-1]].limit, allowed))
    notes = matched.notes
    if setup.domains > 1 and setup.collective in _UNTESTED_ACROSS_DOMAINS:
        notes += (
            f"The presets were fitted to no {setup.collective} across domains, so a sound cluster may differ "
            "from this prediction by a factor of 2 or more.",
        )
    beats = not matched.by_default and bool(
        (measured_s < _ROUNDING * np.array([result.bound_s for result in results])).any()
    )
    errors = band_errors(sweep.size_bytes[scored], measured_s[scored], predicted_s[scored])
    what = (results[0].topology, setup.collective, sweep.ranks, setup.domains)
    return ComparedSweep(
        sweep.source,
        *what,
        points,
        verdicts,
        errors,
        beats,
        matched.by_default,
        notes,
        len(setup.groups) or 1,
    )


def _most_s(result: BenchResult) -> float:
    """Return the slow end of the band. An ideal prediction has none, so only a log's rounding is allowed."""
    return max(result.time_high_s, result.time_s / _ROUNDING)


def _point(source: str, result: BenchResult, measured_s: float) -> ComparedPoint:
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
        limit=result.bottleneck if result.limited_by == "bandwidth" else result.limited_by,
        falls_short=size_bytes > 0 and measured_s > _most_s(result),
        low_s=result.time_low_s,
        high_s=result.time_high_s,
    )
