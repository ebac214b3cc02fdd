"""Predict every row of a table of measurements, and score the predictions."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar, Unpack

from rackfabric.base import progress
from rackfabric.base.errors import InputError, located
from rackfabric.base.files.table import find_header
from rackfabric.base.files.text import read_text
from rackfabric.base.options import takes_options
from rackfabric.calibration.accuracy_chart import accuracy_chart
from rackfabric.calibration.expert_runs import ExpertRun, predicted_point, read_expert_runs
from rackfabric.calibration.model_runs import cluster_for, points_of
from rackfabric.calibration.model_table import MeasuredRun, read_runs
from rackfabric.calibration.packet_runs import PacketRun, packet_point, read_packet_runs
from rackfabric.calibration.predict import PredictOptions, Predictor, int_if_whole, predict_options, times_of
from rackfabric.calibration.run_scores import (
    EXPERTS,
    PACKETS,
    SERVING,
    TRAINING,
    RunPoint,
    RunValidation,
    runs_answer,
)
from rackfabric.calibration.sweeps import (
    SIZE_CLASSES,
    MeasuredSweep,
    Score,
    medians_in_words,
    score_table,
    scores,
)
from rackfabric.calibration.table import PUBLISHED, read_sweeps
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.curves import BenchResult
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import read_topology
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Axis, Chart
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted

_CREDIT = (
    "These are published sweeps, each credited in rackfabric/calibration/data/sources.csv. The presets were "
    "fitted to them: `rackfabric fit --held-out` gives the error on publishers left out of the fit."
)
_WORST_SWEEPS_SHOWN = 8
# The columns that tell each kind of table of runs, and how many of them it takes. Any other is of sweeps.
_TELLING_COLUMNS = {
    PACKETS: ({"topo", "cm"}, 1),
    EXPERTS: ({"phase", "tokens", "top_k", "experts"}, 3),
    TRAINING: ({"seq_len", "global_batch"}, 1),
    SERVING: ({"input_tokens", "tpot_s"}, 1),
}
_Run = TypeVar("_Run", bound=MeasuredSweep | MeasuredRun | ExpertRun | PacketRun)
_Predicted = TypeVar("_Predicted")


@dataclass(frozen=True)
class ValidatedPoint:
    """One row of the table. `error` is predicted / measured - 1, or None at a size of zero or on one rank.

    Four in five measurements of healthy clusters should lie between `low_s` and `high_s`.
    """

    sweep_id: str
    system: str
    collective: str
    domains: int
    ranks: int
    size_bytes: float
    measured_s: float
    predicted_s: float
    error: float | None
    algorithm: str
    low_s: float
    high_s: float


@dataclass(frozen=True)
class ValidatedSweep:
    """A sweep's mean of |predicted / measured - 1| in each size class that it has."""

    sweep_id: str
    system: str
    errors: dict[str, float]


@dataclass(frozen=True)
class Validation(Result):
    """`points` are in the table's order. `scores` are over all sweeps, for large, medium and small sizes."""

    points: list[ValidatedPoint]
    sweeps: list[ValidatedSweep]
    scores: list[Score]
    scores_by_system: dict[str, list[Score]]

    @property
    def in_band(self) -> float:
        """The share of the scored points that lie within their error band."""
        return fmean(p.low_s <= p.measured_s <= p.high_s for p in self.points if p.error is not None)

    @property
    def rows(self) -> list[Row]:
        return [dict(vars(point)) for point in self.points]


@takes_options
def validate(
    table: str | Path | None = None, *, topology: str | Path | None = None, **options: Unpack[PredictOptions]
) -> Validation | RunValidation:
    """Predict every row of a table of measured times, and score the predictions.

    Parameters
    ----------
    table
        A CSV file with the columns `sweep_id`, `system`, `domains`, `ranks`, `collective`, `bytes`, `time_us`
        and perhaps `scale_out_gbps_per_gpu`, `transport`, `library_version` and `forced_env`. Or a table of
        training, serving, expert or htsim runs, recognized by its columns: see docs/calibration.md. By
        default the published sweeps that come with rackfabric.
    topology
        A preset's name or a file, to use in place of every row's `system`.
    **options
        Those of `load_cluster`, and `sharing`.

    Examples
    --------
    >>> header = "sweep_id,system,domains,ranks,collective,bytes,time_us"
    >>> _ = Path("times.csv").write_text(header + "\\nmine,helios,1,2,send-recv,1800000000,2000")
    >>> round(validate("times.csv", ideal=True).points[0].error, 9)
    -0.5
    """
    return validate_table(table, topology, options, Detail())


def validate_table(
    table: str | Path | None, topology: str | Path | None, given: Mapping[str, Any], detail: Detail
) -> Validation | RunValidation:
    """Do what `validate` does, with the `detail` that a command asks for."""
    path, options = PUBLISHED if table is None else Path(table), predict_options(given)
    chosen = None if topology is None else read_topology(topology)
    topology_of = cache(lambda system: chosen or read_topology(system, path.parent))
    predictor = Predictor(topology_of, **options)  # This checks the options, for every kind of table.
    if (kind := _kind_of_table(path)) is None:
        return _validate_sweeps(read_sweeps(path), None if table is None else path.name, predictor, detail)

    def of_packets(run: PacketRun) -> tuple[list[RunPoint], None]:
        return [packet_point(run, options)], None

    def of_experts(run: ExpertRun) -> tuple[list[RunPoint], Cluster]:
        return [predicted_point(run, predictor)], predictor.planner(run.setup).cluster

    def of_model(run: MeasuredRun) -> tuple[list[RunPoint], Cluster]:
        cluster = cluster_for(run, topology_of(run.system), options)
        return points_of(run, cluster, options["sharing"]), cluster

    if kind == PACKETS:
        if topology is not None or options["fabric"] is not None:
            raise InputError(f"{path}: each of these runs names its own fabric. Leave out -t and --fabric.")
        points, clusters = _predict_each(read_packet_runs(path), of_packets, detail)
    elif kind == EXPERTS:
        points, clusters = _predict_each(read_expert_runs(path), of_experts, detail)
    else:
        points, clusters = _predict_each(read_runs(path, kind), of_model, detail)
    validation = RunValidation(kind, [point for own in points for point in own])
    return with_answer(validation, runs_answer(validation, path.name, clusters))


def _kind_of_table(path: Path) -> str | None:
    telling = (name for names, _ in _TELLING_COLUMNS.values() for name in names)
    # The other columns help to tell the header from a title above it.
    header = find_header(read_text(path), path, dict.fromkeys((*telling, "run_id", "system", "case"), ()))
    present = header.positions.keys() if header else set[str]()
    return next(
        (kind for kind, (names, least) in _TELLING_COLUMNS.items() if len(names & present) >= least), None
    )


def _predict_each(
    runs: Sequence[_Run], predict: Callable[[_Run], tuple[_Predicted, Cluster | None]], detail: Detail
) -> tuple[list[_Predicted], list[ClusterSummary]]:
    """Return each run's prediction, and a summary of each system's first cluster."""
    predictions, summaries = [], {}
    for done, run in enumerate(runs):
        progress.report("runs", done, len(runs))
        with located(run.where), progress.watched_by(None):
            prediction, cluster = predict(run)
        predictions.append(prediction)
        if cluster and cluster.name not in summaries:
            summaries[cluster.name] = summary_of(cluster, detail)
    return predictions, list(summaries.values())


def _validate_sweeps(
    measured: Sequence[MeasuredSweep], table_name: str | None, predictor: Predictor, detail: Detail
) -> Validation:
    sweeps, points_by_row = [], dict[int, ValidatedPoint]()
    all_results, clusters = _predict_each(
        measured,
        lambda one: (predictor.results(one.setup, one.size_bytes), predictor.planner(one.setup).cluster),
        detail,
    )
    for sweep, results in zip(measured, all_results, strict=True):
        sweeps.append(ValidatedSweep(sweep.name, results[0].topology, sweep.errors(times_of(results))))
        points_by_row.update(zip(sweep.rows, _points(sweep, results), strict=True))
    systems = sorted({sweep.system for sweep in sweeps})
    validation = Validation(
        [points_by_row[row] for row in sorted(points_by_row)],
        sweeps,
        scores(sweep.errors for sweep in sweeps),
        {name: scores(sweep.errors for sweep in sweeps if sweep.system == name) for name in systems},
    )
    return with_answer(validation, _answer(validation, table_name, clusters))


def _points(sweep: MeasuredSweep, results: list[BenchResult]) -> Iterator[ValidatedPoint]:
    rows = zip(sweep.size_bytes.tolist(), sweep.time_s.tolist(), sweep.scored, results, strict=True)
    for size_bytes, measured_s, is_scored, result in rows:
        yield ValidatedPoint(
            sweep_id=sweep.name,
            system=result.topology,
            collective=sweep.setup.collective,
            domains=sweep.setup.domains,
            ranks=sweep.setup.ranks,
            size_bytes=int_if_whole(size_bytes),
            measured_s=measured_s,
            predicted_s=result.time_s,
            error=result.time_s / measured_s - 1 if is_scored else None,
            algorithm=result.algorithm,
            low_s=result.time_low_s,
            high_s=result.time_high_s,
        )


def _answer(validation: Validation, table_name: str | None, clusters: Sequence[ClusterSummary]) -> Answer:
    """`table_name` is None for the published sweeps."""
    sweeps, rows = validation.sweeps, validation.rows
    scored_sweeps = counted(sum(bool(sweep.errors) for sweep in sweeps), "sweep")
    counts, of_system = Counter(sweep.system for sweep in sweeps), validation.scores_by_system
    by_system = [([name, str(counts[name])], found) for name, found in of_system.items()]
    return Answer(
        title=f"Predictions against {table_name or 'published measurements'}",
        finding=[
            f"Over {scored_sweeps}, the median error is {medians_in_words(validation.scores)}.",
            f"{validation.in_band:.0%} of the points lie within their error band.",
        ],
        data={
            "in_band": validation.in_band,
            "scores": list(map(asdict, validation.scores)),
            "scores_by_system": {name: list(map(asdict, found)) for name, found in of_system.items()},
            "sweeps": list(map(asdict, sweeps)),
            "points": rows,
        },
        rows=rows,
        tables=[
            score_table(["system", "sweeps"], [*by_system, (["all", str(len(sweeps))], validation.scores)]),
            _worst_sweeps_table(validation),
        ],
        charts={"accuracy": _chart(validation)},
        clusters=clusters,
        warnings=[] if table_name else [_CREDIT],
    )


def _worst_sweeps_table(validation: Validation) -> Table:
    largest = validation.scores[0].band
    worst = sorted((s for s in validation.sweeps if largest in s.errors), key=lambda s: -s.errors[largest])
    rows = [
        [s.sweep_id, *(f"{s.errors[name]:.1%}" if name in s.errors else "-" for name in SIZE_CLASSES)]
        for s in worst[:_WORST_SWEEPS_SHOWN]
    ]
    return Table(f"The worst sweeps at {largest} sizes: mean error", ["sweep", *SIZE_CLASSES], rows)


def _chart(validation: Validation) -> Chart:
    points = [point for point in validation.points if point.error is not None]
    return accuracy_chart(
        f"The median error is {medians_in_words(validation.scores)}",
        Axis("size", unit="bytes", is_log=True),
        [max(point.size_bytes, 1) for point in points],  # A barrier has no size.
        [point.predicted_s / point.measured_s for point in points],
        [point.system for point in points],
        [point.sweep_id for point in points],
    )
