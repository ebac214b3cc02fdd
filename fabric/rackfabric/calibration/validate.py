"""Predict every row of a table of measurements, and score the predictions."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Unpack

from rackfabric.base import progress
from rackfabric.base.files.where import located
from rackfabric.base.options.declare import takes_options
from rackfabric.calibration.model_runs import ModelValidation, validate_runs
from rackfabric.calibration.model_tables import kind_of_table
from rackfabric.calibration.predict import PredictOptions, Predictor, int_if_whole, times_of
from rackfabric.calibration.score import Score, band_errors, is_scored, scores
from rackfabric.calibration.table import PUBLISHED, read_series
from rackfabric.results import Result, Row, with_source
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import read_topology


@dataclass(frozen=True)
class ValidatedPoint:
    """One row of the table. `error` is predicted / measured - 1, or None at a size of zero or on one rank.

    Nine measurements in ten should lie between `low_s` and `high_s`.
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
    low_s: float = 0.0
    high_s: float = 0.0


@dataclass(frozen=True)
class SweepError:
    """A sweep's mean of |predicted / measured - 1| in each band of sizes that it has."""

    sweep_id: str
    system: str
    errors: dict[str, float]


@dataclass(frozen=True)
class Validation(Result):
    """`points` are in the table's order. `scores` are over all sweeps, for large, medium and small sizes."""

    points: list[ValidatedPoint]
    sweeps: list[SweepError]
    scores: list[Score]
    scores_by_system: dict[str, list[Score]]
    _clusters: list[Cluster]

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
) -> Validation | ModelValidation:
    """Predict every row of a table of measured times, and score the predictions.

    Parameters
    ----------
    table
        A CSV file with the columns `sweep_id`, `system`, `domains`, `ranks`, `collective`, `bytes`, `time_us`
        and perhaps `scale_out_gbps_per_gpu`. By default the published sweeps that come with rackfabric. Or a
        table of training or serving runs, which is told by its columns: see docs/calibration.md.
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
    path = PUBLISHED if table is None else Path(table)
    chosen = None if topology is None else read_topology(topology)
    topology_of = cache(lambda system: chosen or read_topology(system, path.parent))
    predictor = Predictor(topology_of, **options)
    if kind := kind_of_table(path):
        return with_source(validate_runs(path, kind, topology_of, options), path)
    points: dict[int, ValidatedPoint] = {}
    clusters: dict[str, Cluster] = {}
    sweeps = []
    every = read_series(path)
    for done, series in enumerate(every):
        progress.report("sweeps", done, len(every))
        setup = series.setup
        with located(series.where):
            results = predictor.results(setup, series.size_bytes)
        cluster = predictor.planner(setup).cluster
        clusters.setdefault(cluster.name, cluster)
        what = (series.name, cluster.name, setup.collective, setup.domains, setup.ranks)
        scored = is_scored(setup.collective, series.size_bytes) & (setup.ranks > 1)
        rows = zip(series.rows.tolist(), series.size_bytes.tolist(), series.time_s.tolist(), strict=True)
        for (row, size_bytes, time_s), result, counts in zip(rows, results, scored, strict=True):
            times = (time_s, result.time_s, result.time_s / time_s - 1 if counts else None)
            points[row] = ValidatedPoint(
                *what,
                int_if_whole(size_bytes),
                *times,
                result.algorithm,
                result.time_low_s,
                result.time_high_s,
            )
        errors = band_errors(series.size_bytes[scored], series.time_s[scored], times_of(results)[scored])
        sweeps.append(SweepError(series.name, cluster.name, errors))
    validation = Validation(
        [points[row] for row in sorted(points)],
        sweeps,
        scores(sweep.errors for sweep in sweeps),
        {name: scores(sweep.errors for sweep in sweeps if sweep.system == name) for name in sorted(clusters)},
        list(clusters.values()),
    )
    return with_source(validation, None if table is None else path)
