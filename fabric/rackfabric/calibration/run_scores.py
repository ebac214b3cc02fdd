"""Score the predictions for a table of runs: of training, serving, expert traffic or the packet simulator."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from rackfabric.base.arrays import weighted_quantile
from rackfabric.base.units import format_size, format_time
from rackfabric.calibration.accuracy_chart import accuracy_chart
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Axis, Chart
from rackfabric.view.result import Result
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted

TRAINING, SERVING, EXPERTS, PACKETS = "training", "serving", "experts", "packets"
_ALL = "all"
_GROUP_HEADINGS = {TRAINING: "models", SERVING: "models", EXPERTS: "source", PACKETS: "pattern"}
_WORST_POINTS_SHOWN = 8


class _Figure(NamedTuple):
    """How a measured figure is shown. `scale` turns it into its `unit`."""

    words: str
    unit: Literal["", "bytes", "seconds"]
    is_main: bool = False
    scale: float = 1.0

    def written(self, value: float) -> str:
        write = {"seconds": format_time, "bytes": format_size}.get(self.unit, "{:,.4g}".format)
        return write(value * self.scale)


# By the names of their columns, the most telling first.
_FIGURES = {
    "step_time_s": _Figure("step time", "seconds", is_main=True),
    "tpot_s": _Figure("time per token", "seconds", is_main=True),
    "output_tokens_per_s_per_gpu": _Figure("tokens a second a GPU", "", is_main=True),
    "ttft_s": _Figure("time to first token", "seconds", is_main=True),
    "time_us": _Figure("exchange time", "seconds", is_main=True, scale=1e-6),
    "last_byte_s": _Figure("finish time", "seconds", is_main=True),
    "tokens_per_s_per_gpu": _Figure("training tokens a second a GPU", ""),
    "input_tokens_per_s_per_gpu": _Figure("prefill tokens a second a GPU", ""),
    "peak_memory_bytes": _Figure("peak memory", "bytes"),
    "ttft_median_s": _Figure("median time to first token", "seconds"),
    "e2e_s": _Figure("time for a request", "seconds"),
}


@dataclass(frozen=True)
class RunPoint:
    """One measured `figure`, by its column's name. `error` is predicted / measured - 1.

    `low` and `high` are the ends of the error band, or None for a figure that has no band.
    """

    run_id: str
    system: str
    model: str
    has_experts: bool
    figure: str
    measured: float
    predicted: float
    error: float
    low: float | None
    high: float | None
    fits: bool

    @property
    def group(self) -> str:
        """The runs with which it is scored."""
        return "with experts" if self.has_experts else "dense"

    @property
    def series(self) -> str:
        """The runs with which it is drawn."""
        return self.system


@dataclass(frozen=True)
class RunScore:
    """The median and the 90th percentile of |error|, and the median error with its sign."""

    figure: str
    models: str  # The points' `group`, or "all". The name is a JSON key, which users' programs read.
    runs: int
    median_error: float
    p90_error: float
    median_bias: float


@dataclass(frozen=True)
class RunValidation(Result):
    """The predictions for a table of runs of one `kind`. `points` are in the table's order."""

    kind: str
    points: Sequence[RunPoint]

    @property
    def scores(self) -> list[RunScore]:
        """For each figure: of training, each group's; of serving, one of all; and otherwise both."""
        found = []
        for figure in dict.fromkeys(point.figure for point in self.points):
            points = [point for point in self.points if point.figure == figure]
            groups = list(dict.fromkeys(point.group for point in points))
            if self.kind != TRAINING:
                found.append(self.score(_ALL, points))
            if self.kind == TRAINING or (self.kind != SERVING and len(groups) > 1):
                found += [self.score(name, [p for p in points if p.group == name]) for name in groups]
        return found

    def score(self, group: str, points: Sequence[RunPoint]) -> RunScore:
        errors = np.array([point.error for point in points])
        quantiles = (np.abs(errors), 0.5), (np.abs(errors), 0.9), (errors, 0.5)
        if self.kind == EXPERTS:  # One source may give a long sweep, so the sources weigh equally.
            runs = Counter(point.group for point in points)
            weights = np.array([1 / runs[point.group] for point in points])
            found = [weighted_quantile(values, weights, share) for values, share in quantiles]
        else:
            found = [float(np.quantile(values, share)) for values, share in quantiles]
        return RunScore(points[0].figure, group, len(points), *found)

    @property
    def rows(self) -> list[Row]:
        return [dict(vars(point)) for point in self.points]


def runs_answer(validation: RunValidation, table_name: str, clusters: Sequence[ClusterSummary]) -> Answer:
    scores, rows = validation.scores, validation.rows
    measured = [name for name in _FIGURES if any(score.figure == name for score in scores)]
    main = {
        name: [point for point in validation.points if point.figure == name]
        for name in [name for name in measured if _FIGURES[name].is_main] or measured
    }
    points = [point for own in main.values() for point in own]
    inside = [p.low <= p.measured <= p.high for p in points if p.low is not None and p.high is not None]
    in_band = fmean(inside) if inside else None
    finding = [_error_sentence(validation, [s for name in main for s in scores if s.figure == name])]
    if in_band is not None:
        finding.append(f"{in_band:.0%} of these figures lie within their error band.")
    if too_large := {point.run_id for point in validation.points if not point.fits}:
        runs = counted(len(too_large), "run")
        finding.append(f"The model of {runs} is predicted not to fit in HBM, and is timed as if it did.")
    charts: dict[str, Chart] = {}
    for name, own in main.items():
        charts[_FIGURES[name].words.replace(" ", "-").lower() if charts else "accuracy"] = _chart(
            validation, own
        )
    return Answer(
        title=f"Predictions against {table_name}",
        finding=finding,
        data={
            "kind": validation.kind,
            "in_band": in_band,
            "scores": list(map(asdict, scores)),
            "points": rows,
        },
        rows=rows,
        tables=[_scores_table(validation.kind, scores), _worst_table(points)],
        charts=charts,
        clusters=clusters,
    )


def _error_sentence(validation: RunValidation, scores: Sequence[RunScore]) -> str:
    runs = counted(len({point.run_id for point in validation.points}), "run")
    if validation.kind == EXPERTS and len(scores) > 1:
        runs += f", with {len(scores) - 1} sources weighing equally"
    scores = [score for score in scores if score.models == _ALL] or scores
    medians = []
    for score in scores:
        group = "" if score.models == _ALL else f" ({score.models})"
        medians.append(f"{score.median_error:.1%} in {_FIGURES[score.figure].words}{group}")
    tail = f", and the 90th percentile {scores[0].p90_error:.1%}" if len(scores) == 1 else ""
    return f"Over {runs}, the median error is {', '.join(medians)}{tail}."


def _scores_table(kind: str, scores: Sequence[RunScore]) -> Table:
    rows = [
        [
            s.figure,
            s.models,
            f"{s.runs:,}",
            f"{s.median_error:.1%}",
            f"{s.p90_error:.0%}",
            f"{s.median_bias:+.1%}",
        ]
        for s in scores
    ]
    columns = ["figure", _GROUP_HEADINGS[kind], "runs", "median", "p90", "bias"]
    return Table("Error, as predicted / measured - 1", columns, rows)


def _worst_table(points: Sequence[RunPoint]) -> Table:
    rows = []
    for point in sorted(points, key=lambda point: -abs(point.error))[:_WORST_POINTS_SHOWN]:
        values = map(_FIGURES[point.figure].written, (point.measured, point.predicted))
        rows.append([point.run_id, point.figure, *values, f"{point.error:+.0%}"])
    return Table("The worst", ["run", "figure", "measured", "predicted", "error"], rows)


def _chart(validation: RunValidation, points: Sequence[RunPoint]) -> Chart:
    figure, error = _FIGURES[points[0].figure], validation.score(_ALL, points).median_error
    return accuracy_chart(
        f"The median error in {figure.words} is {error:.1%}",
        Axis(f"measured {figure.words}", unit=figure.unit, is_log=True),
        [point.measured * figure.scale for point in points],
        [point.predicted / point.measured for point in points],
        [point.series for point in points],
        [point.run_id for point in points],
    )
