"""`fit --held-out`: predict each publisher from a fit without it, and make the error band from the errors.

One publisher has 64 sweeps and another 1. So every publisher weighs the same, and so do its own sweeps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from math import exp, hypot, sqrt
from pathlib import Path

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Bools, Floats, sum_by, weighted_quantile
from rackfabric.base.files.existing import write_output
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.refit import PresetFigures, PresetFit, healthy_sweeps
from rackfabric.calibration.sweeps import (
    SIZE_CLASSES,
    MeasuredSweep,
    medians_in_words,
    score_table,
    scores,
    size_class_numbers,
)
from rackfabric.calibration.table import publishers, sick_sweeps
from rackfabric.library.band import (
    A_FEW_DOMAINS,
    AT_SCALE,
    AT_SCALE_RANKS,
    BAND_FILE,
    HELD_SHARE,
    KINDS,
    ErrorKind,
    ends_of,
    kind_of,
)
from rackfabric.topology.presets import Topology, read_topology
from rackfabric.topology.transports import DEFAULT_TRANSPORT
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table

# Every transport's band also rests on these two, which most sweeps use. No other widens theirs.
_COMMON_TRANSPORTS = ("infiniband", "roce")
# Some kinds of prediction have few publishers. So each kind also takes in the points of all collectives at
# its scale and size, which together weigh as much as this many publishers.
_SIMILAR_POINTS_WEIGHT = 3.0
_FEW_PUBLISHERS = 3  # A kind with no more than this rests only on those points.
_UNSEEN_PUBLISHERS = 2.5  # A few spread less than all would, so the variance of n grows by this over n.
_SKEW = 1.15  # Measurements stray further to the slow side: the ends are this much further out, and in.


@dataclass(frozen=True, eq=False)
class HeldOutSweep:
    """One sweep, as predicted by a fit without its publisher."""

    sweep: MeasuredSweep
    publisher: str
    predicted_s: Floats

    @property
    def errors(self) -> dict[str, float]:
        return self.sweep.errors(self.predicted_s)


@dataclass(frozen=True)
class WeightedScore:
    """The error of some `sweeps` in the size class `sizes`, with every publisher weighing the same.

    A negative `median_bias` is too fast. `in_band` is the share of the points within their error band.
    """

    sweeps: str
    sizes: str
    publishers: int
    median_error: float
    median_bias: float
    in_band: float


def hold_out(sweeps: Sequence[MeasuredSweep] | None = None) -> list[HeldOutSweep]:
    """Predict each publisher's sweeps, with the ordinary engine, from a fit that left that publisher out.

    By default they are all the healthy published sweeps.
    """
    sweeps = healthy_sweeps() if sweeps is None else sweeps
    publisher, fit = publishers(), PresetFit(sweeps)
    names, held_out = sorted({publisher[sweep.name] for sweep in sweeps}), []
    for done, name in enumerate(names):
        progress.report("fits", done, len(names))
        figures, predictors = fit.figures(without=name), dict[str, Predictor]()
        for sweep in (sweep for sweep in sweeps if publisher[sweep.name] == name):
            if (transport := sweep.setup.transport) not in predictors:
                predictors[transport] = Predictor(partial(_with_figures, figures, transport))
            held_out.append(
                HeldOutSweep(sweep, name, predictors[transport].times_s(sweep.setup, sweep.size_bytes))
            )
    return held_out


def _with_figures(figures: PresetFigures, transport: str, system: str) -> Topology:
    return read_topology(system).overridden(figures.get(transport, {}) | figures[system])


class _HeldOutPoints:
    """All the measured points of some sweeps. Each array has one entry for each point."""

    def __init__(self, held_out: Sequence[HeldOutSweep]) -> None:
        self.sweep = np.repeat(np.arange(len(held_out)), [len(one.predicted_s) for one in held_out])
        self.publisher = np.unique([one.publisher for one in held_out], return_inverse=True)[1][self.sweep]
        self.ranks = np.array([one.sweep.setup.ranks for one in held_out])[self.sweep]
        self.size_class = np.concatenate([size_class_numbers(one.sweep.size_bytes) for one in held_out])
        self.log_ratio = np.concatenate([np.log(one.sweep.time_s / one.predicted_s) for one in held_out])
        self.calls = [call for one in held_out for call in one.sweep.calls(DEFAULT_TRANSPORT)]
        self.kind = np.array([kind_of(call) for call in self.calls])

    def weights(self, among: Bools) -> Floats:
        """Return a weight for each point: 0 outside `among`, and adding up to 1 for each publisher in it."""
        points_of_sweep = np.bincount(self.sweep[among], minlength=self.sweep[-1] + 1)[self.sweep]
        of_sweep = np.where(among, 1 / np.maximum(points_of_sweep, 1), 0.0)
        return of_sweep / np.maximum(np.bincount(self.publisher, of_sweep)[self.publisher], 1e-30)

    def error_band(self, among: Bools) -> dict[str, tuple[float, float]]:
        """Return the ends of measured / predicted time for each kind, from the points `among`."""
        usual, ends = {kind: self._usual_error(kind, among) for kind in KINDS}, {}
        for kind, error in usual.items():
            # The model's form at scale rests on these few clusters, whose errors therefore flatter it.
            if kind.scale == AT_SCALE:
                error = hypot(error, usual[kind._replace(scale=A_FEW_DOMAINS)])
            ends[str(kind)] = exp(-error / _SKEW), exp(error * _SKEW)
        return ends

    def _usual_error(self, kind: ErrorKind, among: Bools) -> float:
        """Return the |log(measured / predicted)| within which four in five points of a kind should lie."""
        same_transport, same_scale, same_collective, same_size = (self.kind == np.array(kind)).T
        if kind.collective == "sends" and kind.size == "large":  # For sends, that class has no upper end.
            same_size = self.size_class == 0
        related = among & (same_transport | np.isin(self.kind[:, 0], _COMMON_TRANSPORTS)) & same_scale
        alike = related & same_collective & same_size
        similar = self.weights(next(p for p in (related & same_size, among & same_size, among) if p.any()))
        weights = similar * _SIMILAR_POINTS_WEIGHT / similar.sum()
        if (publishers := len(np.unique(self.publisher[alike]))) > _FEW_PUBLISHERS:
            weights += self.weights(alike) + self.weights(alike & same_transport)

        of_each = [(self.publisher == p) & (weights > 0) for p in np.unique(self.publisher[weights > 0])]
        errors = np.array(
            [weighted_quantile(abs(self.log_ratio[own]), weights[own], HELD_SHARE) for own in of_each]
        )
        errors = np.minimum(errors, np.sort(errors)[-2:][0])  # The worst publisher counts as the next worst.
        variance = np.average(errors**2, weights=[weights[own].sum() for own in of_each])
        return sqrt(variance * (1 + _UNSEEN_PUBLISHERS / max(publishers, 1)))

    def bands_without_their_publishers(self) -> Floats:
        """Return 2 x points: the ends of an error band that was made without each point's publisher."""
        ends = np.zeros((len(self.sweep), 2))
        for number in np.unique(self.publisher).tolist():
            own = self.publisher == number
            band = self.error_band(~own)
            ends[own] = [ends_of(band, self.calls[point]) for point in np.flatnonzero(own)]
        return ends.T

    def median_over_sweeps(self, values: Floats, weights: Floats) -> float:
        """Return the weighted median of the sweeps' means of `values`."""
        sweep_weights = sum_by(self.sweep, weights, 0)
        means = np.bincount(self.sweep, weights * values) / np.maximum(sweep_weights, 1e-30)
        return weighted_quantile(means, sweep_weights, 0.5)


def write_band(held_out: Sequence[HeldOutSweep], folder: Path) -> None:
    """Write the error band into `folder`, in the form of the shipped band.json."""
    points = _HeldOutPoints(held_out)
    ends = points.error_band(np.ones(len(points.sweep), np.bool_))
    lines = [f'  "{kind}": [{low:.3f}, {high:.3f}]' for kind, (low, high) in sorted(ends.items())]
    write_output(folder / BAND_FILE.name, "{\n" + ",\n".join(lines) + "\n}\n")


def weighted_scores(held_out: Sequence[HeldOutSweep]) -> Iterator[WeightedScore]:
    """Score each size class of all the sweeps, and then of those on many ranks."""
    points = _HeldOutPoints(held_out)
    (low, high), ratio = points.bands_without_their_publishers(), np.exp(points.log_ratio)
    in_band, error = (low <= ratio) & (ratio <= high), 1 / ratio - 1
    for sweeps, least_ranks in (("all", 1), (f"from {AT_SCALE_RANKS} ranks", AT_SCALE_RANKS)):
        for number, size_class in enumerate(SIZE_CLASSES):
            if (among := (points.ranks >= least_ranks) & (points.size_class == number)).any():
                weights = points.weights(among)
                yield WeightedScore(
                    sweeps=sweeps,
                    sizes=size_class,
                    publishers=round(weights.sum()),
                    median_error=points.median_over_sweeps(np.abs(error), weights),
                    median_bias=points.median_over_sweeps(error, weights),
                    in_band=float(weights @ in_band / weights.sum()),
                )


def held_out_answer(held_out: Sequence[HeldOutSweep]) -> Answer:
    overall, weighted = scores(one.errors for one in held_out), list(weighted_scores(held_out))
    by_publisher = []
    for name in sorted({one.publisher for one in held_out}, key=str.lower):
        errors = [one.errors for one in held_out if one.publisher == name]
        by_publisher.append(([name, str(len(errors))], scores(errors)))
    weighted_columns = ["sweeps", "sizes", "publishers", "median error", "median bias", "points in the band"]
    weighted_rows = []
    for score in weighted:
        shares = f"{score.median_error:.1%}", f"{score.median_bias:+.1%}", f"{score.in_band:.0%}"
        weighted_rows.append([score.sweeps, score.sizes, str(score.publishers), *shares])
    return Answer(
        title="Each publisher, predicted by a fit that left it out",
        finding=[f"The median error is {medians_in_words(overall)}."],
        data={
            "scores": list(map(asdict, overall)),
            "sick": sick_sweeps(),
            "publishers_weighed_equally": list(map(asdict, weighted)),
            "sweeps": [
                {"sweep_id": one.sweep.name, "publisher": one.publisher, "errors": one.errors}
                for one in held_out
            ],
        },
        rows=[{"sweep_id": one.sweep.name, "publisher": one.publisher, **one.errors} for one in held_out],
        tables=[
            score_table(["publisher", "sweeps"], [*by_publisher, (["all", str(len(held_out))], overall)]),
            Table("With every publisher weighing the same", weighted_columns, weighted_rows),
            Table("Left out as sick", ["sweep", "evidence"], list(map(list, sick_sweeps().items()))),
        ],
    )
