"""Score predictions in each band of sizes: the median and 90th percentile of the sweeps' mean errors."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Bools, Floats, Ints

BANDS = ("large", "medium", "small")
BAND_SIZES = {"large": "64 MiB and up", "medium": "1 to 64 MiB", "small": "below 1 MiB"}


@dataclass(frozen=True)
class Score:
    """The error of some sweeps in one band of sizes, as a fraction of the measured time."""

    band: str
    sweeps: int
    median_error: float
    p90_error: float


def band_numbers(size_bytes: Floats) -> Ints:
    """Return each size's place in `BANDS`."""
    return (size_bytes < 64 * 2**20).astype(np.int64) + (size_bytes < 2**20)


def is_scored(collective: str | NDArray[np.str_], size_bytes: Floats) -> Bools:
    """Return which rows count towards the score.

    Rows of size zero do not, because the libraries return from them at once. Barriers are the exception,
    since their size is always zero.
    """
    return (size_bytes > 0) | (collective == "barrier")


def band_errors(size_bytes: Floats, measured_s: Floats, predicted_s: Floats) -> dict[str, float]:
    """Return one sweep's mean of |predicted / measured - 1| in each band."""
    band, errors = band_numbers(size_bytes), np.abs(predicted_s / measured_s - 1)
    return {BANDS[number]: float(errors[band == number].mean()) for number in np.unique(band)}


def scores(errors: Iterable[dict[str, float]]) -> list[Score]:
    """Return the score of each band, from the `band_errors` of each sweep."""
    sweeps = list(errors)
    by_band = {band: [sweep[band] for sweep in sweeps if band in sweep] for band in BANDS}
    return [
        Score(band, len(found), float(np.median(found)), float(np.percentile(found, 90)))
        for band, found in by_band.items()
        if found
    ]
