"""Judge predictions for publishers that were left out of the fit, and make the error band from them.

One publisher has 64 sweeps and another 1, so every publisher weighs the same, and within it every sweep.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rackfabric.base.arrays import Bools, Floats, sum_by
from rackfabric.base.files.write import write_text
from rackfabric.calibration.refit import HeldOut
from rackfabric.calibration.score import BANDS, band_numbers
from rackfabric.library.band import AT_SCALE_RANKS, BAND_FILE, KINDS, ends_of, kind_of

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
# A kind of few publishers borrows from the other collectives of its scale and size, as if from so many more.
_BORROWED_PUBLISHERS = 1.0


@dataclass(frozen=True)
class Judgement:
    """Some sweeps at some sizes. A negative `median_bias` is too fast. `in_band` is a share of the points."""

    sweeps: str
    sizes: str
    publishers: int
    median_error: float
    median_bias: float
    in_band: float


class _Points:
    """Every measured point, with the logarithm of measured / predicted time."""

    def __init__(self, held_out: Sequence[HeldOut]) -> None:
        counts = [len(one.predicted_s) for one in held_out]
        self.sweep = np.repeat(np.arange(len(held_out)), counts)
        self.publisher = np.array([one.publisher for one in held_out])[self.sweep]
        self.ranks = np.array([one.sweep.setup.ranks for one in held_out])[self.sweep]
        self.sizes = np.array(BANDS)[np.concatenate([band_numbers(one.sweep.size_bytes) for one in held_out])]
        self.log_ratio = np.concatenate([np.log(one.sweep.time_s / one.predicted_s) for one in held_out])
        setups = ((one.sweep.setup, size) for one in held_out for size in one.sweep.size_bytes.tolist())
        self.calls = [(s.collective, s.ranks, s.domains, size) for s, size in setups]
        self.kind = np.array([kind_of(*call) for call in self.calls])

    def weights(self, among: Bools) -> Floats:
        """Return a weight for each point: 0 outside `among`, and adding up to 1 for each publisher in it."""
        points = np.bincount(self.sweep[among], minlength=self.sweep[-1] + 1)[self.sweep]
        sweeps = Counter(self.publisher[among][np.unique(self.sweep[among], return_index=True)[1]].tolist())
        each = points * np.array([sweeps[name] for name in self.publisher.tolist()])
        return np.where(among, 1 / np.maximum(each, 1), 0.0)

    def band(self, among: Bools) -> dict[str, tuple[float, float]]:
        """Return each kind's ends of measured / predicted time, from the points `among`."""
        ends = {}
        for kind in KINDS:
            same = self.kind == np.array(kind)
            near = self.weights(among & same[:, 0] & same[:, 2])
            for wider in (same[:, 2], among):
                near = near if near.any() else self.weights(among & wider)
            weights = self.weights(among & same.all(axis=1)) + near * _BORROWED_PUBLISHERS / near.sum()
            low, first, middle, third, high = (_quantile(self.log_ratio, weights, q) for q in _QUANTILES)
            # A few publishers spread less than all would, so each end moves out by its quartile's error.
            low -= (middle - first) / np.sqrt(near.sum())
            high += (third - middle) / np.sqrt(near.sum())
            ends[str(kind)] = float(np.exp(min(low, 0))), float(np.exp(max(high, 0)))
        return ends


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)[weights[np.argsort(values)] > 0]
    middles = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(share * weights.sum(), middles, values[order]))


def write_band(held_out: Sequence[HeldOut], folder: Path) -> None:
    """Write the error band into `folder`, as the engine reads it from its own."""
    points = _Points(held_out)
    ends = points.band(np.ones(len(points.sweep), np.bool_))
    lines = [f'  "{kind}": [{ends[kind][0]:.3f}, {ends[kind][1]:.3f}]' for kind in sorted(ends)]
    write_text(folder / BAND_FILE.name, "{\n" + ",\n".join(lines) + "\n}\n")


def judgements(held_out: Sequence[HeldOut]) -> list[Judgement]:
    """Judge all sweeps and those at scale. Each publisher is held against a band made without it."""
    points = _Points(held_out)
    in_band, ratio = np.zeros(len(points.sweep), np.bool_), np.exp(points.log_ratio)
    for name in np.unique(points.publisher).tolist():
        own = points.publisher == name
        ends = points.band(~own)
        low, high = np.array([ends_of(ends, *points.calls[n]) for n in np.flatnonzero(own)]).T
        in_band[own] = (low <= ratio[own]) & (ratio[own] <= high)
    found = []
    for sweeps, at in (
        ("all", points.ranks > 0),
        (f"from {AT_SCALE_RANKS} ranks", points.ranks >= AT_SCALE_RANKS),
    ):
        for sizes in BANDS:
            if (among := at & (points.sizes == sizes)).any():
                weights = points.weights(among)
                of_sweep = sum_by(points.sweep, weights, 0)
                error, bias = (
                    _quantile(
                        np.bincount(points.sweep, weights * x) / np.maximum(of_sweep, 1e-30), of_sweep, 0.5
                    )
                    for x in (np.abs(1 / ratio - 1), 1 / ratio - 1)
                )
                share = float(weights @ in_band / weights.sum())
                found.append(Judgement(sweeps, sizes, round(weights.sum()), error, bias, share))
    return found
