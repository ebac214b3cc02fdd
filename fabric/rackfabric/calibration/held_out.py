"""`fit --held-out`: predict each publisher from a fit without it, and make the error band from the errors.

One publisher has 64 sweeps and another 1. So every publisher weighs the same, and so do its own sweeps.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Bools, Floats, sum_by
from rackfabric.base.files.write import write_text
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.refit import VENDORS, Vendor, fit_vendor, sweeps_of
from rackfabric.calibration.sweeps import (
    SIZE_CLASSES,
    MeasuredSweep,
    medians_in_words,
    score_table,
    scores,
    size_class_numbers,
)
from rackfabric.calibration.table import publishers
from rackfabric.library.band import AT_SCALE_RANKS, BAND_FILE, KINDS, ends_of, kind_of
from rackfabric.topology.presets import read_topology
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
# Some kinds of prediction have few publishers. So each kind also takes in the points of all collectives at
# its scale and size, which together weigh as much as this many publishers.
_SIMILAR_POINTS_WEIGHT = 1.0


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


def hold_out(vendors: Iterable[Vendor] = VENDORS) -> list[HeldOutSweep]:
    """Predict each publisher's sweeps, with the ordinary engine, from a fit that left that publisher out."""
    publisher = publishers()
    folds = [
        (vendor, name)
        for vendor in vendors
        for name in sorted({publisher[sweep.name] for sweep in sweeps_of(vendor)})
    ]
    held_out = []
    for done, (vendor, name) in enumerate(folds):
        progress.report("fits", done, len(folds))
        fitted = {s: read_topology(s).overridden(figures) for s, figures in fit_vendor(vendor, name).items()}
        predictor = Predictor(fitted.__getitem__)
        held_out += [
            HeldOutSweep(sweep, name, predictor.times_s(sweep.setup, sweep.size_bytes))
            for sweep in sweeps_of(vendor)
            if publisher[sweep.name] == name
        ]
    return held_out


class _HeldOutPoints:
    """All the measured points of some sweeps. Each array has one entry for each point."""

    def __init__(self, held_out: Sequence[HeldOutSweep]) -> None:
        self.sweep = np.repeat(np.arange(len(held_out)), [len(one.predicted_s) for one in held_out])
        self.publisher = np.array([one.publisher for one in held_out])[self.sweep]
        self.ranks = np.array([one.sweep.setup.ranks for one in held_out])[self.sweep]
        self.size_class = np.concatenate([size_class_numbers(one.sweep.size_bytes) for one in held_out])
        self.log_ratio = np.concatenate([np.log(one.sweep.time_s / one.predicted_s) for one in held_out])
        self.calls = [
            (one.sweep.setup.collective, one.sweep.setup.ranks, one.sweep.setup.domains, size_bytes)
            for one in held_out
            for size_bytes in one.sweep.size_bytes.tolist()
        ]
        self.kind = np.array([kind_of(*call) for call in self.calls])

    def weights(self, among: Bools) -> Floats:
        """Return a weight for each point: 0 outside `among`, and adding up to 1 for each publisher in it."""
        points_of_sweep = np.bincount(self.sweep[among], minlength=self.sweep[-1] + 1)[self.sweep]
        _, first_points = np.unique(self.sweep[among], return_index=True)
        sweep_counts = Counter(self.publisher[among][first_points].tolist())
        sweeps_of_publisher = np.array([sweep_counts[name] for name in self.publisher.tolist()])
        return np.where(among, 1 / np.maximum(points_of_sweep * sweeps_of_publisher, 1), 0.0)

    def error_band(self, among: Bools) -> dict[str, tuple[float, float]]:
        """Return the ends of measured / predicted time for each kind, from the points `among`."""
        ends = {}
        for kind in KINDS:
            same_scale, same_collective, same_size = (self.kind == np.array(kind)).T
            widening = (among & same_scale & same_size, among & same_size, among)
            similar = self.weights(next(points for points in widening if points.any()))
            similar_publishers = similar.sum()
            weights = self.weights(among & same_scale & same_collective & same_size)
            weights += similar * _SIMILAR_POINTS_WEIGHT / similar_publishers
            low, first, median, third, high = (_quantile(self.log_ratio, weights, q) for q in _QUANTILES)
            # A small sample understates the spread, so each end moves out by its quartile's error.
            low -= (median - first) / np.sqrt(similar_publishers)
            high += (third - median) / np.sqrt(similar_publishers)
            ends[str(kind)] = float(np.exp(min(low, 0))), float(np.exp(max(high, 0)))
        return ends

    def are_in_band(self) -> Bools:
        """Return which points lie within an error band that was made without their publisher."""
        in_band, ratio = np.zeros(len(self.sweep), np.bool_), np.exp(self.log_ratio)
        for name in np.unique(self.publisher).tolist():
            own = self.publisher == name
            ends = self.error_band(~own)
            low, high = np.array([ends_of(ends, *self.calls[point]) for point in np.flatnonzero(own)]).T
            in_band[own] = (low <= ratio[own]) & (ratio[own] <= high)
        return in_band

    def median_over_sweeps(self, values: Floats, weights: Floats) -> float:
        """Return the weighted median of the sweeps' means of `values`."""
        sweep_weights = sum_by(self.sweep, weights, 0)
        means = np.bincount(self.sweep, weights * values) / np.maximum(sweep_weights, 1e-30)
        return _quantile(means, sweep_weights, 0.5)


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)
    order = order[weights[order] > 0]
    middles = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(share * weights.sum(), middles, values[order]))


def write_band(held_out: Sequence[HeldOutSweep], folder: Path) -> None:
    """Write the error band into `folder`, in the form of the shipped band.json."""
    points = _HeldOutPoints(held_out)
    ends = points.error_band(np.ones(len(points.sweep), np.bool_))
    lines = [f'  "{kind}": [{low:.3f}, {high:.3f}]' for kind, (low, high) in sorted(ends.items())]
    write_text(folder / BAND_FILE.name, "{\n" + ",\n".join(lines) + "\n}\n")


def weighted_scores(held_out: Sequence[HeldOutSweep]) -> Iterator[WeightedScore]:
    """Score each size class of all the sweeps, and then of those on many ranks."""
    points = _HeldOutPoints(held_out)
    in_band, error = points.are_in_band(), 1 / np.exp(points.log_ratio) - 1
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
        ],
    )
