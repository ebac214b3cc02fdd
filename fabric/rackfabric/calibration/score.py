"""Score predictions in each size class: the median and 90th percentile of the sweeps' mean errors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.view.table import Table

SIZE_CLASSES = ("large", "medium", "small")
SIZES_IN_WORDS = {"large": "64 MiB and up", "medium": "1 to 64 MiB", "small": "below 1 MiB"}


@dataclass(frozen=True)
class Score:
    """The error of some sweeps in one size class, as a share of the measured time."""

    band: str  # The size class. The name is a JSON key, which users' programs read.
    sweeps: int
    median_error: float
    p90_error: float


def size_class_numbers(size_bytes: Floats) -> Ints:
    """Return each size's index in `SIZE_CLASSES`."""
    return (size_bytes < 64 * 2**20).astype(np.int64) + (size_bytes < 2**20)


def is_scored(collective: str | NDArray[np.str_], size_bytes: Floats) -> Bools:
    """Return which rows count towards the score.

    Rows of size zero do not, because the libraries return from them at once. Barriers are the exception,
    since their size is always zero.
    """
    return (size_bytes > 0) | (collective == "barrier")


def mean_errors(size_bytes: Floats, measured_s: Floats, predicted_s: Floats) -> dict[str, float]:
    """Return one sweep's mean of |predicted / measured - 1| in each size class that it has."""
    classes, errors = size_class_numbers(size_bytes), np.abs(predicted_s / measured_s - 1)
    return {SIZE_CLASSES[number]: float(errors[classes == number].mean()) for number in np.unique(classes)}


def scores(errors: Iterable[Mapping[str, float]]) -> list[Score]:
    """Return the score of each size class, from the `mean_errors` of each sweep."""
    sweeps = list(errors)
    by_class = {name: [sweep[name] for sweep in sweeps if name in sweep] for name in SIZE_CLASSES}
    return [
        Score(name, len(found), float(np.median(found)), float(np.percentile(found, 90)))
        for name, found in by_class.items()
        if found
    ]


def medians_in_words(found: Sequence[Score]) -> str:
    """Return a phrase such as "5.0% for large, 13.1% for medium sizes"."""
    return ", ".join(f"{score.median_error:.1%} for {score.band}" for score in found) + " sizes"


def score_table(headings: Sequence[str], rows: Iterable[tuple[Sequence[str], Sequence[Score]]]) -> Table:
    """Return a table whose rows each have some cells under the `headings`, and then some scores."""
    title = "Error by size: " + "; ".join(f"{name} is {sizes}" for name, sizes in SIZES_IN_WORDS.items())
    columns = [f"{name}: {statistic}" for name in SIZE_CLASSES for statistic in ("median", "p90")]
    return Table(title, [*headings, *columns], [[*cells, *_score_cells(found)] for cells, found in rows])


def _score_cells(found: Sequence[Score]) -> list[str]:
    by_class = {score.band: [f"{score.median_error:.1%}", f"{score.p90_error:.1%}"] for score in found}
    return [cell for name in SIZE_CLASSES for cell in by_class.get(name, ["-", "-"])]
