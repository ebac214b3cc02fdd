"""Measured sweeps, and the score of their predictions.

Each size class is scored by the median and the 90th percentile of the sweeps' mean errors.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.library.band import Call
from rackfabric.view.table import Table

SIZE_CLASSES = ("large", "medium", "small")
SIZES_IN_WORDS = {"large": "64 MiB and up", "medium": "1 to 64 MiB", "small": "below 1 MiB"}


@dataclass(frozen=True)
class Setup:
    """Which collective was run, and on what. A prediction depends only on this and the sizes."""

    system: str
    domains: int
    ranks: int
    collective: str
    scale_out_gbps_per_gpu: float | None = None
    groups: tuple[tuple[int, ...], ...] = ()  # each group's ranks, if several groups run at once
    aggregated: int = 1  # the calls that are grouped into one launch
    forced: tuple[tuple[str, str], ...] = ()  # NCCL's environment variables, with their values
    in_network: bool = False  # whether the network's switches did the reduction (SHARP)
    transport: str = ""  # `scale_out.transport`, if the log or the table tells it
    library_version: str = ""  # `library.version`, likewise
    # Where the run lay in a larger cluster, if that is known. Otherwise its domains are the whole cluster.
    cluster_racks: int = 0
    gpus: tuple[int, ...] = ()  # of each rank

    @property
    def ranks_per_group(self) -> int:
        return len(self.groups[0]) if self.groups else self.ranks


@dataclass(frozen=True, eq=False)
class MeasuredSweep:
    """One set-up's measured times, from a table or a log. `where` names its first row in the file."""

    where: str
    setup: Setup
    size_bytes: Floats
    time_s: Floats
    name: str = ""  # a table's sweep_id
    rows: tuple[int, ...] = ()  # the indices of its rows in a table
    notes: tuple[str, ...] = ()  # what was assumed in reading a log, and in choosing its set-up
    by_default: bool = False  # whether neither the user nor the log chose the preset

    @property
    def scored(self) -> Bools:
        """Which rows count towards the score."""
        return is_scored(self.setup.collective, self.setup.ranks, self.size_bytes)

    def calls(self, transport: str) -> list[Call]:
        """Return what the error band needs to know of each row. `transport` counts if the set-up has none."""
        setup = self.setup
        call = setup.collective, setup.ranks_per_group, setup.domains, setup.transport or transport
        return [Call(*call, size_bytes) for size_bytes in self.size_bytes.tolist()]

    def errors(self, predicted_s: Floats) -> dict[str, float]:
        """Return the mean error of the scored rows in each size class."""
        scored = self.scored
        return mean_errors(self.size_bytes[scored], self.time_s[scored], predicted_s[scored])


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


def is_scored(collective: str | NDArray[np.str_], ranks: int | Ints, size_bytes: Floats) -> Bools:
    """Return which rows count towards the score.

    Rows of size zero or on one rank do not, because the libraries return from them at once. Barriers are the
    exception, since their size is always zero.
    """
    return ((size_bytes > 0) | (collective == "barrier")) & (ranks != 1)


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
    table_rows = []
    for cells, found in rows:
        by_class = {score.band: [f"{score.median_error:.1%}", f"{score.p90_error:.1%}"] for score in found}
        errors = [cell for name in SIZE_CLASSES for cell in by_class.get(name, ["-", "-"])]
        table_rows.append([*cells, *errors])
    return Table(title, [*headings, *columns], table_rows)
