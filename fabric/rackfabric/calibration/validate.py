"""Predict every row of a table of measurements, and score the predictions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

import numpy as np

from rackfabric.base.options import takes_options
from rackfabric.calibration.expert_runs import has_expert_runs, validate_expert_runs
from rackfabric.calibration.model_runs import ModelValidation, validate_runs
from rackfabric.calibration.packet_runs import PacketValidation, is_packet_table, validate_packet_runs
from rackfabric.calibration.predict import PredictOptions, Predictor, int_if_whole, predict_options, times_of
from rackfabric.calibration.sweeps import (
    SIZE_CLASSES,
    MeasuredSweep,
    Score,
    medians_in_words,
    score_table,
    scores,
)
from rackfabric.calibration.table import PUBLISHED, kind_of_table, read_sweeps
from rackfabric.questions.curves import BenchResult
from rackfabric.topology.presets import read_topology
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Axis, Chart, Line, Panel, Points, Rule
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.style import GREY, series_style
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, shortened

_CREDIT = (
    "These are published sweeps, each credited in rackfabric/calibration/data/sources.csv. The presets were "
    "fitted to them: `rackfabric fit --held-out` gives the error on publishers left out of the fit."
)
_WORST_SWEEPS_SHOWN = 8
_MOST_SYSTEMS_IN_LEGEND = 12
_LARGEST_ERROR_DRAWN = 1.5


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
) -> Validation | ModelValidation | PacketValidation:
    """Predict every row of a table of measured times, and score the predictions.

    Parameters
    ----------
    table
        A CSV file with the columns `sweep_id`, `system`, `domains`, `ranks`, `collective`, `bytes`, `time_us`
        and perhaps `scale_out_gbps_per_gpu`, `transport`, `library_version` and `forced_env`. By default the
        published sweeps that come with rackfabric. Or a
        table of training, serving or expert runs, recognized by its columns: see docs/calibration.md.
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
) -> Validation | ModelValidation | PacketValidation:
    """Do what `validate` does, with the `detail` that a command asks for."""
    path, options = PUBLISHED if table is None else Path(table), predict_options(given)
    chosen = None if topology is None else read_topology(topology)
    topology_of = cache(lambda system: chosen or read_topology(system, path.parent))
    predictor = Predictor(topology_of, **options)  # This checks the options, for every kind of table.
    if is_packet_table(path):
        return validate_packet_runs(path, topology is not None, options)
    if has_expert_runs(path):
        return validate_expert_runs(path, predictor, detail)
    if kind := kind_of_table(path):
        return validate_runs(path, kind, topology_of, options, detail)

    measured, sweeps = read_sweeps(path), []
    all_results, clusters = predictor.results_of_all(measured, detail)
    points_by_row: dict[int, ValidatedPoint] = {}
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
    return with_answer(validation, _answer(validation, None if table is None else path.name, clusters))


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
    title = f"Predictions against {table_name or 'published measurements'}"
    sweeps, rows = validation.sweeps, validation.rows
    scored_sweeps = counted(sum(bool(sweep.errors) for sweep in sweeps), "sweep")
    counts, of_system = Counter(sweep.system for sweep in sweeps), validation.scores_by_system
    by_system = [([name, str(counts[name])], found) for name, found in of_system.items()]
    return Answer(
        title=title,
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
        charts={"accuracy": _accuracy_chart(validation, title)},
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


def _accuracy_chart(validation: Validation, title: str) -> Chart:
    """Return predicted against measured time, beside the error at each size."""
    points = [point for point in validation.points if point.error is not None]
    systems = np.array([point.system for point in points])
    size_bytes, measured_s, predicted_s, error = np.array(
        [(point.size_bytes, point.measured_s, point.predicted_s, point.error) for point in points]
    ).T
    drawn_error = np.minimum(error, _LARGEST_ERROR_DRAWN)
    if len(validation.scores_by_system) <= _MOST_SYSTEMS_IN_LEGEND:
        series = [(shortened(name), systems == name) for name in validation.scores_by_system]
    else:
        series = [("all", np.ones(len(points), np.bool_))]

    times, errors = [], []
    for number, (name, own) in enumerate(series):
        style, sized = series_style(number), own & (size_bytes > 0)
        times.append(Points(name, measured_s[own], predicted_s[own], marker_size=3, opacity=0.6, **style))
        errors.append(replace(times[-1], x=size_bytes[sized], y=drawn_error[sized]))

    all_times_s = np.append(measured_s, predicted_s[predicted_s > 0])
    low_s, high_s = float(all_times_s.min()) / 1.5, float(all_times_s.max()) * 1.5
    times_panel = Panel(
        "",
        Axis("measured time", unit="seconds", is_log=True, low=low_s, high=high_s),
        Axis("predicted time", unit="seconds", is_log=True, low=low_s, high=high_s),
        [*times, Line("exact", [low_s, high_s], [low_s, high_s], colour=GREY, width=0.8)],
        legend="inside",
    )
    errors_panel = Panel(
        "",
        Axis("size", unit="bytes", is_log=True),
        Axis(f"predicted / measured - 1 (cut off at {_LARGEST_ERROR_DRAWN:.0%})", unit="share"),
        [*errors, Rule("", 0)],
        legend="none",
    )
    return Chart(title, [times_panel, errors_panel], size_inches=(11.4, 5.0))
