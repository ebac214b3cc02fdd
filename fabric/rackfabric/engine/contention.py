"""Which columns contend for which resources, and how fast those that move in step then go.

Resources that carry the same mix of columns are merged into one *row* of the solver. A column's *footprint*
is its rows. Rows that have the same users share one *bit*, so that a footprint has a short *mask*, and two
columns have a resource in common if their masks have a bit in common.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rackfabric.base.arrays import (
    Bools,
    Floats,
    Ints,
    PatchedArray,
    bit_mask,
    distinct,
    expand,
    offsets,
    ratio,
    sum_by,
)
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.planning.load import Load, Usage, hashed, probe_values
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.library.timing import Efficiency
from rackfabric.routing.loads import summed_loads
from rackfabric.routing.recorder import Hashes, rehash
from rackfabric.routing.resources import HBM
from rackfabric.topology.wiring import NIC

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_ROUNDING = 1e-9
_FEW_FLOWS = 1_000  # Routing so many flows singly takes no longer than routing their sum.
_DENSE_ENTRIES = 20_000  # Up to this size a dense matrix is faster, since SciPy costs much for each call.
_SEVERAL_JOBS = -1
FEW_PEERS = 2  # of a rank. Such traffic has no more flows than links, so it is never aggregated.


# "in-step": all of it moves at one pace. "fair": each flow has its own rate. "divisible": it is paced only to
# simulate faster, and is divided if it contends with another job or has late ranks.
Motion = Literal["in-step", "divisible", "fair"]


@dataclass(eq=False, slots=True)
class Footprint:
    """A column's rows. Each is one of its resources, which stands for all that are merged with it."""

    rows: Ints
    places: Ints  # of those resources in the load's `rows`
    merged_into: Ints  # for each of the load's rows, its index in `rows`, or -1 if it can never fill
    busy_s: Floats  # for one unit; inf on a dead resource
    peak: Floats  # the largest share of each row that the column takes when it runs alone
    mask: int
    meets_other_jobs: bool
    checksum: int  # of its resources' signatures, to tell when newer columns have outdated it
    flow_busy_s: "csc_array[np.float64] | None" = None  # `rows` x flows, once it has been needed
    aggregated: Any = None  # the column's `AggregatedLoad`, likewise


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
    def job_weight(self) -> float:
        """A job's weight is a traffic class, so it does not apply to kernels."""
        return self.job.weight if isinstance(self.load, Load) else 1.0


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
        self.capacity, self._sharing, self._tolerance = capacity, sharing, tolerance
        self.rows = 0
        self._columns: dict[tuple[Usage, Efficiency, PlacedJob, Motion, float, bool], Column] = {}
        self._unmerged: list[Column] = []
        self.version = 0  # how many columns are known, so that a new one outdates all footprints
        self._job_numbers: dict[PlacedJob, int] = {}
        self._bits: dict[int, int] = {}  # by the hash of a row's users
        self._bit_of_row: Ints = np.zeros(0, np.int64)
        self._demand: Floats = np.zeros(0)  # the sum of the peaks of `_in_demand` on each row
        self._in_demand: set[Footprint] = set()
        self._contended = 0
        self._rates: dict[tuple[int, ...], list[float]] = {}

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
        key = load, efficiency, job, motion, most_rate, has_late_ranks
        if (column := self._columns.get(key)) is None:
            column = self._columns[key] = Column(*key, number=self.version, contention=self)
            self._unmerged.append(column)
            self.version += 1
        return column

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
                    column.footprint = self._footprint(column, signature)
                column.version = self.version

    def _merge(self, column: Column) -> None:
        tables, resources, identity = self._tables, column.load.rows, _identity(column)
        use = hashed(column.load.busy_s(column.efficiency, self.capacity))
        # Equal flows that start together are aggregated into one class, which only needs their summed load.
        is_one_class = (
            column.motion == "divisible" and not column.has_late_ranks and _is_uniform(column.phase_load)
        )
        if column.motion != "in-step" and not is_one_class:
            use = use + self._flow_hashes(column)
        tables.signature[resources] += rehash(use ^ identity, 0)
        tables.users[resources] += identity
        job, before = (
            self._job_numbers.setdefault(column.job, len(self._job_numbers) + 1),
            tables.job[resources],
        )
        tables.job[resources] = np.where((before == 0) | (before == job), job, _SEVERAL_JOBS)

    def _lists_flows(self, column: Column) -> bool:
        """Tell whether a column's flows have been routed singly, or soon can be."""
        load = column.phase_load
        if column.motion != "fair":
            return False
        return self._sharing == "fair" or load.phase.flows <= _FEW_FLOWS or not load.has_equal_flows

    def _flow_hashes(self, column: Column) -> Hashes:
        """Return a hash for each resource of the flows that cross it, and their shares."""
        load = column.phase_load
        if self._lists_flows(column):
            return rehash(load.distinct_flow_usage.kind.astype(np.uint64), 1)
        # With flows of random sizes, only resources that carry the same flows have the same load.
        carried = np.zeros(len(load.rows))
        for pattern in (leg.pattern for leg in load.phase.legs):
            if isinstance(pattern, Pairs):
                probe = summed_loads(load.router, replace(pattern, amount=probe_values(pattern.count)))
            else:
                sends, receives = probe_values(2 * len(pattern.member)).reshape(2, -1)
                sends, receives = sends * (pattern.sends > 0), receives * (pattern.receives > 0)
                probe = summed_loads(load.router, replace(pattern, sends=sends, receives=receives))
            carried += probe.at(load.rows)
        return hashed(carried)

    def _footprint(self, column: Column, signature: Hashes) -> Footprint:
        tables, load = self._tables, column.load
        places, merged_into = _first_of_each(signature)
        busy_s = load.busy_s(column.efficiency, self.capacity)[places]
        flow_busy_s = None
        if np.isinf(busy_s).any():
            peak = most = np.ones(len(places))
        else:
            peak = busy_s * min(1 / busy_s.max(), column.most_rate)
            if column.motion == "in-step":
                most = busy_s / busy_s.max()
            elif self._lists_flows(column):
                flow_busy_s = self._flow_busy_s(column, places)
                most = _peak_of_flows(flow_busy_s)
            else:
                most = _peak_at_full_nics(load, places, busy_s)
            if column.motion == "fair":
                peak = most
            elif column.motion == "divisible" and not column.phase_load.has_equal_flows:
                peak = np.maximum(peak, _first_burst(load, places, busy_s))

        # A resource that only this column uses matters only if the column can fill it.
        users = tables.users[load.rows[places]]
        is_kept = (users != _identity(column)) | (most >= 1 - _ROUNDING)
        places, resources = places[is_kept], load.rows[places[is_kept]]
        is_new = tables.row[resources] == 0
        tables.row[resources[is_new]] = self.new_rows(int(is_new.sum())) + 1
        rows = tables.row[resources].astype(np.int64) - 1
        user_sets, user_set = np.unique(users[is_kept], return_inverse=True)
        bits = np.array([self._bits.setdefault(key, len(self._bits)) for key in user_sets.tolist()])
        self._bit_of_row[rows] = bits[user_set]
        if column.most_rate < inf and column.limit_row is None:
            column.limit_row = int(self.new_rows(1)[0])
        return Footprint(
            rows,
            places,
            np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)[merged_into],
            busy_s[is_kept],
            peak[is_kept],
            bit_mask(bits),
            bool((tables.job[resources] == _SEVERAL_JOBS).any()),
            int(signature.sum()),
            None if flow_busy_s is None else flow_busy_s[is_kept],
        )

    def flow_busy_s(self, column: Column) -> "csc_array[np.float64]":
        """Return the footprint's rows x flows: the seconds that one byte of each flow keeps each row busy."""
        footprint = column.footprint
        if footprint.flow_busy_s is None:
            footprint.flow_busy_s = self._flow_busy_s(column, footprint.places)
        return footprint.flow_busy_s

    def _flow_busy_s(self, column: Column, places: Ints) -> "csc_array[np.float64]":
        kind, usage = column.phase_load.distinct_flow_usage
        busy_s = usage[kind[places]].tocsc()
        with np.errstate(divide="ignore"):
            busy_s.data /= column.load.payload_rates(column.efficiency, self.capacity)[places][busy_s.indices]
        return busy_s

    # Sharing the rows.

    def contended(self, running: Iterable[Column]) -> int:
        """Return the mask of the rows that jobs share, and that the running columns together could fill."""
        if len(self._job_numbers) < 2:
            return 0
        in_demand = {column.footprint for column in running if column.footprint.meets_other_jobs}
        if in_demand != self._in_demand:
            for footprint in self._in_demand - in_demand:
                self._demand[footprint.rows] -= footprint.peak
            for footprint in in_demand - self._in_demand:
                self._demand[footprint.rows] += footprint.peak
            self._in_demand = in_demand
            self._contended = bit_mask(self._bit_of_row[self._demand > 1 + _ROUNDING])
        return self._contended

    def rates(self, columns: Sequence[Column]) -> list[float]:
        """Return the units a second of columns that run together, each as a whole; 0 on a dead link.

        A training step meets the same few columns in thousands of combinations, so the rates are cached.
        """
        key = tuple([column.number for column in columns])
        if (rates := self._rates.get(key)) is None:
            rates = [self._rate_alone(columns[0])] if len(key) == 1 else self._shared_rates(columns)
            self._rates[key] = rates
        return rates

    def _rate_alone(self, column: Column) -> float:
        load = column.load
        if isinstance(load, Load) and self.capacity is load.router.resources.capacity:
            # The time is known from planning, with no pass over the rows.
            is_fair = column.motion == "fair"
            alone_s = (
                load.fair_s(column.efficiency, self._tolerance)
                if is_fair
                else load.paced_s(column.efficiency)
            )
        else:
            alone_s = float(load.busy_s(column.efficiency, self.capacity).max())
        return min(1 / alone_s, column.most_rate)

    def _shared_rates(self, columns: Sequence[Column]) -> list[float]:
        from scipy.sparse import csc_array

        from rackfabric.solver.reference import max_min_rates

        weight = self.weights(columns, columns)
        if len({column.job for column in columns}) > 1:
            weight = {column: own * column.job_weight for column, own in weight.items()}
        moving = [column for column in weight if np.isfinite(column.footprint.busy_s).all()]
        rate = dict.fromkeys(weight, 0.0)
        if moving:
            copies = Counter(columns)
            rows, busy_s = zip(*map(entries_in_step, moving), strict=True)
            lengths = np.array([len(own) for own in rows])
            used, row = distinct(np.concatenate(rows))
            scale = np.repeat([weight[column] * copies[column] for column in moving], lengths)
            data, shape = np.concatenate(busy_s) * scale, (len(used), len(moving))
            usage: Any
            if len(used) * len(moving) <= _DENSE_ENTRIES:
                usage = np.zeros(shape)
                usage[row, expand(lengths)[0]] = data
            else:
                usage = csc_array((data, row, offsets(lengths)), shape)
            for column, level in zip(moving, max_min_rates(usage, np.ones(len(used))).tolist(), strict=True):
                rate[column] = level * weight[column]
        return [rate[column] for column in columns]

    def weights(self, wanted: Iterable[Column], together: Sequence[Column]) -> dict[Column, float]:
        """Return each wanted column's flows for a unit at its bottleneck, the row that is most in demand.

        A ring's bottleneck alone is scale-up, where it is one large flow. Beside a neighbour on the NICs it
        is there, where the same ring is many small flows.
        """
        copies = Counter(together)
        lengths = np.array([len(column.footprint.rows) for column in copies])
        first, owner = offsets(lengths)[:-1], np.repeat(np.arange(len(copies)), lengths)
        busy_s = np.concatenate([column.footprint.busy_s for column in copies])
        busy_s[np.isinf(np.maximum.reduceat(busy_s, first))[owner]] = 1.0
        wants = busy_s / np.maximum.reduceat(busy_s, first)[owner]
        row = distinct(np.concatenate([column.footprint.rows for column in copies]))[1]
        demand = sum_by(row, wants * np.array(list(copies.values()))[owner], 0)[row] + 1e-6 * wants
        is_most = demand >= np.maximum.reduceat(demand, first)[owner] * (1 - 1e-11)
        most = np.minimum.reduceat(np.where(is_most, np.arange(len(row)), len(row)), first) - first
        bottleneck = dict(zip(copies, most.tolist(), strict=True))
        peers, weights = max(column.load.peers for column in copies), {}
        for column in wanted:
            key = int(column.footprint.places[bottleneck[column]]), peers
            if key not in column.weights:
                column.weights[key] = column.load.weight(*key)
            weights[column] = column.weights[key]
        return weights


def entries_in_step(column: Column) -> tuple[Ints, Floats]:
    """Return the rows of a column that moves as a whole, and the seconds that one unit keeps each busy."""
    rows, busy_s = column.footprint.rows, column.footprint.busy_s
    if column.limit_row is None:
        return rows, busy_s
    return np.append(rows, column.limit_row), np.append(busy_s, 1 / column.most_rate)


def _is_uniform(load: Load) -> bool:
    return load.has_equal_flows and load.peers > FEW_PEERS


def is_between_switches(load: Usage, places: Ints) -> Bools:
    tier = load.router.resources.tier[load.rows[places]]
    is_between: Bools = (tier > NIC) & (tier < HBM)
    return is_between


def _identity(column: Column) -> Hashes:
    return rehash(np.array([column.number], np.uint64), 0)


def _first_of_each(values: Hashes) -> tuple[Ints, Ints]:
    """Return where each distinct value first occurs, in ascending order, and each value's index in that."""
    starts_run = np.ones(len(values), np.bool_)  # Neighbours are mostly equal, so only runs are sorted.
    starts_run[1:] = values[1:] != values[:-1]
    heads = np.flatnonzero(starts_run)
    _, first, kind = np.unique(values[heads], return_index=True, return_inverse=True)
    first_heads, kind = distinct(first[kind])
    return heads[first_heads], kind[starts_run.cumsum() - 1]


def _peak_of_flows(busy_s: "csc_array[np.float64]") -> Floats:
    """Return a bound on the share of each row that some flows can take, whatever their rates.

    The flows whose busiest row is the same can together do no more than fill that row. Of equally busy rows,
    the first is the sender's link, which bounds the uplinks, and the last is the receiver's.
    """
    rows, lengths = busy_s.shape[0], np.diff(busy_s.indptr)
    first, flow = busy_s.indptr[:-1][lengths > 0], expand(lengths[lengths > 0])[0]
    row = busy_s.indices.astype(np.int64)
    share = busy_s.data / np.maximum.reduceat(busy_s.data, first)[flow]
    is_busiest = share >= 1 - _ROUNDING
    bounds, is_limit = [], np.zeros(rows, np.bool_)
    for limit in (
        np.minimum.reduceat(np.where(is_busiest, row, rows), first),
        np.maximum.reduceat(np.where(is_busiest, row, -1), first),
    ):
        pairs, pair = distinct(limit[flow] * rows + row)
        largest = np.zeros(len(pairs))
        np.maximum.at(largest, pair, share)
        bounds.append(sum_by(pairs % rows, largest, rows))
        is_limit[limit] = True
    return np.where(is_limit, 1.0, np.minimum(np.minimum(*bounds), 1.0))


def _first_burst(load: Usage, places: Ints, busy_s: Floats) -> Floats:
    """Return the share of each row that flows take at first, while all on a network have the same rate."""
    burst, network = busy_s * load.flows_per_unit[places], load.network[places]
    on_scale_up, on_scale_out = (burst[network == number].max(initial=0) for number in (0, 1))
    return ratio(burst, np.array([on_scale_up, on_scale_out, 0.0, 0.0])[network])


def _peak_at_full_nics(load: Usage, places: Ints, busy_s: Floats) -> Floats:
    """Estimate the same bound without the single flows: the load of each row if every NIC ran flat out."""
    on_nics_s = busy_s[load.router.resources.tier[load.rows[places]] == NIC]
    if not len(on_nics_s):
        return np.ones(len(places))
    return np.where(is_between_switches(load, places), np.minimum(ratio(busy_s, on_nics_s.min()), 1.0), 1.0)
