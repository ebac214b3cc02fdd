"""Find the resources that columns share.

Resources that carry the same mix of columns are merged into one *row* of the solver. A column's *footprint*
is its rows. Rows that have the same users share one *bit*, so that a footprint has a short *mask*, and two
columns have a resource in common if their masks have a bit in common.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import inf
from typing import TYPE_CHECKING, Any

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, PatchedArray, bit_mask, groups_in_order
from rackfabric.engine import peaks
from rackfabric.engine.planning.classes import aggregated_s, has_few_domains, splits_at_leaves
from rackfabric.engine.planning.load import Load, Usage, hashed
from rackfabric.engine.planning.plan import Motion
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.library.timing import Efficiency
from rackfabric.routing.recorder import Hashes, rehash

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_FEW_FLOWS = 1_000  # Routing so many flows singly takes no longer than routing their sum.
_SEVERAL_JOBS = -1
_FEW_PEERS = 2  # of a rank. Traffic with so few has no more flows than links.


@dataclass(eq=False, slots=True)
class Footprint:
    """A column's rows in the solver. Of resources that are merged into one row, the first stands for all."""

    rows: Ints
    places: Ints  # of those resources in the load's `rows`
    merged_into: Ints  # for each of the load's rows, its index in `rows`, or -1 if it can never fill
    busy_s: Floats  # for one unit; inf on a dead resource
    peak: Floats  # the largest share of each row that the column takes when it runs alone
    mask: int = 0
    bits_at_gpus: tuple[int, ...] = ()  # of the rows that are not between switches
    is_shared: Bools | None = None  # whether other jobs use each row too; None if they use none
    checksum: int = 0  # of its resources' signatures, to tell when newer columns have outdated it
    flow_busy_s: "csc_array[np.float64] | None" = None  # `rows` x flows, once it has been needed
    aggregated: Any = None  # the column's `AggregatedLoad`, likewise
    alike: dict[bytes, Any] = field(default_factory=dict)  # its `AlikeFlows`, by `is_shared`


@dataclass(eq=False)
class Column:
    """One job's load at one efficiency. `most_rate`, in units a second, is finite for a standing load."""

    load: Usage
    efficiency: Efficiency
    job: PlacedJob
    motion: Motion
    most_rate: float
    has_late_ranks: bool
    number: int
    contention: "Contention"
    footprint: Footprint = field(init=False)
    version: int = -1  # of the `Contention` when the footprint was last checked
    limit_row: int | None = None  # a row of its own, which holds it to `most_rate`
    weights: dict[tuple[int, float], float] = field(default_factory=dict)

    @property
    def phase_load(self) -> Load:
        assert isinstance(self.load, Load), "kernels have no flows"
        return self.load

    @property
    def mask(self) -> int:
        return self.footprint.mask

    @cached_property
    def rate_alone(self) -> float:
        """Its units a second when nothing else runs; 0 on a dead link."""
        load, capacity = self.load, self.contention.capacity
        if not isinstance(load, Load) or capacity is not load.router.resources.capacity:
            alone_s = float(load.busy_s(self.efficiency, capacity).max())
        elif self.motion == "fair":  # These three are known from planning, with no pass over the rows.
            alone_s = load.fair_s(self.efficiency, self.contention.tolerance)
        elif self.motion == "aggregated":
            alone_s = aggregated_s(load, self.efficiency)
        else:
            alone_s = load.paced_s(self.efficiency)
        return min(1 / alone_s, self.most_rate)


class _ResourceTables:
    """What is known of each resource. Zeros take no memory until they are written, so the cost is local."""

    def __init__(self, resources: int) -> None:
        self.signature = np.zeros(resources, np.uint64)  # a hash of who uses it, and how
        self.users = np.zeros(resources, np.uint64)  # a hash of who uses it
        self.job = np.zeros(resources, np.int32)  # 0 for none, a job's number, or _SEVERAL_JOBS
        self.row = np.zeros(resources, np.int32)  # its row plus 1, once it stands for one


class Contention:
    """The columns that run on one set of resource capacities."""

    def __init__(self, capacity: PatchedArray, sharing: str, tolerance: float) -> None:
        self.capacity, self.sharing, self.tolerance = capacity, sharing, tolerance
        self.rows = 0
        self.copied_rows: dict[tuple[int, int], int] = {}  # by the rows of an uplink and of a GPU's link
        self._columns: dict[tuple[Usage, Efficiency, PlacedJob, Motion, float, bool], Column] = {}
        self._unmerged: list[Column] = []
        self.version = 0  # how many columns are known, so that a new one outdates all footprints
        self._job_numbers: dict[PlacedJob, int] = {}
        self._bits: dict[int, int] = {}  # by the hash of a row's users
        self._bit_of_row: Ints = np.zeros(0, np.int64)
        self._demand: Floats = np.zeros(0)  # the sum of the peaks of `_in_demand` on each row
        self._in_demand: set[Footprint] = set()
        self._shared: set[Footprint] = set()  # those with a row that another job uses too
        self._contended: int | None = None
        self.contended_rows: Ints = np.zeros(0, np.int64)  # as `contended` last found them
        self._has_late_ranks = cache(lambda job: bool(job.late_s) or any(task.late_s for task in job.tasks))

    @cached_property
    def _tables(self) -> _ResourceTables:
        return _ResourceTables(len(self.capacity))

    def column(
        self,
        load: Usage,
        efficiency: Efficiency,
        job: PlacedJob,
        motion: Motion,
        most_rate: float = inf,
        has_late_ranks: bool = False,
    ) -> Column:
        """Return the column of some work. Making all columns known early saves merging rows again."""
        # Late ranks change only how a load is aggregated. A job that ever has any always uses this column.
        has_late_ranks = motion == "divisible" and (has_late_ranks or self._has_late_ranks(job))
        key = load, efficiency, job, motion, most_rate, has_late_ranks
        if (column := self._columns.get(key)) is None:
            column = self._columns[key] = Column(*key, number=self.version, contention=self)
            self._unmerged.append(column)
            self.version += 1
        return column

    def close(self) -> None:
        """Forget the columns, which refer back to this. Those that records hold can still be updated."""
        self._columns.clear()

    def new_rows(self, count: int) -> Ints:
        self.rows += count
        if self.rows > len(self._demand):
            self._demand = np.pad(self._demand, (0, self.rows))
            self._bit_of_row = np.pad(self._bit_of_row, (0, self.rows))
        return np.arange(self.rows - count, self.rows)

    # Merging resources into rows.

    def update(self, columns: Iterable[Column]) -> None:
        """Bring the footprints of some columns up to date."""
        tables = self._tables
        for column in self._unmerged:
            self._merge(column)
        self._unmerged.clear()
        for column in columns:
            if column.version != self.version:
                signature = tables.signature[column.load.rows]
                if column.version < 0 or column.footprint.checksum != int(signature.sum()):
                    self._renew_footprint(column, signature)
                column.version = self.version

    def _merge(self, column: Column) -> None:
        tables, resources, identity = self._tables, column.load.rows, _identity(column)
        use = hashed(column.load.busy_s(column.efficiency, self.capacity))
        if self._has_flow_matrix(column):
            use = use + rehash(column.phase_load.flow_usage.kind.astype(np.uint64), 1)
        elif not _has_one_rate(column):
            use = use + hashed(column.phase_load.probed())
        tables.signature[resources] += rehash(use ^ identity, 0)
        tables.users[resources] += identity
        job = self._job_numbers.setdefault(column.job, len(self._job_numbers) + 1)
        before = tables.job[resources]
        tables.job[resources] = np.where((before == 0) | (before == job), job, _SEVERAL_JOBS)

    def _has_flow_matrix(self, column: Column) -> bool:
        """Tell whether each of a column's flows has been routed singly already, or is cheap to route so."""
        if column.motion != "fair" or (load := column.phase_load).phase.flows == 1:
            return False
        return self.sharing == "fair" or load.phase.flows <= _FEW_FLOWS or not load.has_equal_flows

    def _peak(self, column: Column, places: Ints, busy_s: Floats) -> Floats:
        """Return the largest share of each resource that a column takes, as long as it meets nothing."""
        if np.isinf(busy_s).any():
            return np.ones(len(places))
        if self._has_flow_matrix(column):
            return peaks.bound_for_flows(self._flow_busy_s(column, places))
        in_step: Floats = busy_s * min(1 / busy_s.max(), column.most_rate)
        if _has_one_rate(column):
            return in_step
        if column.motion == "fair":
            return peaks.at_full_nics(column.load, places, busy_s)
        return np.maximum(in_step, peaks.first_burst(column.load, places, busy_s))

    def _renew_footprint(self, column: Column, signature: Hashes) -> None:
        tables, load = self._tables, column.load
        places, merged_into = groups_in_order(signature)
        busy_s = load.busy_s(column.efficiency, self.capacity)[places]
        peak, users = self._peak(column, places, busy_s), tables.users[load.rows[places]]
        # Drop a resource that only this column uses, if another of its resources always fills first. That is
        # known only where the peak is a bound, and not an estimate.
        is_kept = (users != _identity(column)) | (peak >= peak.max() * (1 - peaks.ROUNDING))
        is_kept |= column.motion != "in-step" and not self._has_flow_matrix(column)
        places, resources = places[is_kept], load.rows[places[is_kept]]
        is_new = tables.row[resources] == 0
        tables.row[resources[is_new]] = self.new_rows(int(is_new.sum())) + 1
        rows = tables.row[resources].astype(np.int64) - 1
        if column.most_rate < inf and column.limit_row is None:
            column.limit_row = int(self.new_rows(1)[0])
        # Rows are only ever split or added. Otherwise the footprint stays, and the solver is not disturbed.
        if column.version < 0 or len(rows) > len(column.footprint.rows):
            merged_into = np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)[merged_into]
            column.footprint = Footprint(rows, places, merged_into, busy_s[is_kept], peak[is_kept])

        user_sets, user_set = np.unique(users[is_kept], return_inverse=True)
        bits = np.array([self._bits.setdefault(key, len(self._bits)) for key in user_sets.tolist()])
        self._bit_of_row[rows], self._contended = bits[user_set], None
        column.footprint.mask, column.footprint.checksum = bit_mask(bits), int(signature.sum())
        at_gpus = bits[user_set[~load.is_between_switches(places)]]
        column.footprint.bits_at_gpus = tuple(set(at_gpus.tolist()))
        is_shared = tables.job[resources] == _SEVERAL_JOBS
        column.footprint.is_shared = is_shared if is_shared.any() else None
        if column.footprint.is_shared is not None:
            self._shared.add(column.footprint)

    def flow_busy_s(self, column: Column) -> "csc_array[np.float64]":
        """Return the footprint's rows x flows: the seconds that one byte of each flow keeps each row busy."""
        footprint = column.footprint
        if footprint.flow_busy_s is None:
            footprint.flow_busy_s = self._flow_busy_s(column, footprint.places)
        return footprint.flow_busy_s

    def _flow_busy_s(self, column: Column, places: Ints) -> "csc_array[np.float64]":
        from scipy.sparse import csc_array

        load = column.phase_load
        if load.phase.flows == 1:  # Its one flow needs no routing of its own.
            return csc_array(load.busy_s(column.efficiency, self.capacity)[places, None] / load.pairs.amount)
        kind, usage = load.flow_usage
        busy_s = usage[kind[places]].tocsc()
        with np.errstate(divide="ignore"):
            busy_s.data /= column.load.payload_rates(column.efficiency, self.capacity)[places][busy_s.indices]
        return busy_s

    # Sharing the rows.

    def contended(self, running: Iterable[Footprint]) -> int:
        """Return the mask of the rows that jobs share, and that these footprints together could fill."""
        if len(self._job_numbers) < 2:
            return 0
        in_demand = self._shared.intersection(running)
        if self._contended is None or in_demand != self._in_demand:
            for footprint in self._in_demand - in_demand:
                self._demand[footprint.rows] -= footprint.peak
            for footprint in in_demand - self._in_demand:
                self._demand[footprint.rows] += footprint.peak
            self._in_demand = in_demand
            self.contended_rows = np.flatnonzero(self._demand > 1 + peaks.ROUNDING)
            self._contended = self.mask_of(self.contended_rows)
        return self._contended

    def mask_of(self, rows: Ints) -> int:
        """Return the mask of some rows of footprints."""
        return bit_mask(self._bit_of_row[rows])


def is_never_aggregated(load: Load) -> bool:
    """Tell whether a load is always divided into single flows, because classes would time it badly."""
    return load.peers <= _FEW_PEERS or load.is_stepped


def _has_one_rate(column: Column) -> bool:
    """Tell whether a column always has one rate: it is never divided, or only into one class of flows."""
    if column.motion == "in-step" or (load := column.phase_load).phase.flows == 1:
        return True
    is_one_class = load.has_equal_flows and not is_never_aggregated(load) and not column.has_late_ranks
    if column.motion != "divisible" or not is_one_class:
        return False
    return not (has_few_domains(load, parts=1) or splits_at_leaves(load))


def _identity(column: Column) -> Hashes:
    return rehash(np.array([column.number], np.uint64), 0)
