"""Choose the fastest algorithm and protocol for a piece of work, routing each distinct phase once."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from rackfabric import limits
from rackfabric.arrays import Ints
from rackfabric.collectives import catalog
from rackfabric.collectives.matrices import Algorithm, algorithm_name, schedule_of
from rackfabric.collectives.schedule import Phase, Schedule, Steps
from rackfabric.engine import timing
from rackfabric.engine.bounds import BandwidthBounds
from rackfabric.engine.load import Load
from rackfabric.engine.plan import Plan, PlannedPhase
from rackfabric.errors import InputError, NoAnswerError, choose
from rackfabric.jobs.tasks import Exchange, Transfer
from rackfabric.options.common import SHARINGS
from rackfabric.routing.loads import flow_loads
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.cluster import Cluster, as_cluster
from rackfabric.topology.wiring import Mesh
from rackfabric.traffic import ThroughSwitch
from rackfabric.units import format_numbers

# `auto` is fair up to here: about a second's solve when sizes are uneven. Two racks all-to-all fit.
_AUTO_FAIR_FLOWS = 25_000
_AUTO_FAIR_ENTRIES = 2_000_000
_SURELY_FEW_FLOWS = 300
_FEWEST_ENTRIES_A_FLOW = 4
_BYTES_FOR_AN_ENTRY = 60

_Forms = list[tuple[timing.Form, Schedule]]


@dataclass(frozen=True)
class _Candidate:
    algorithm: str
    schedule: Schedule
    mode: timing.Mode
    bound_s: float


class Planner:
    """Plans work on one state of a cluster, and remembers what it has routed."""

    def __init__(self, cluster: Cluster, sharing: str = "auto", tolerance: float = 0.0) -> None:
        if isinstance(tolerance, bool) or not 0 <= tolerance < 1:
            raise InputError(
                f"tolerance is {tolerance!r}. Give a fraction from 0 (exact) to below 1, such as 0.01."
            )
        self.cluster, self.tolerance = as_cluster(cluster), tolerance
        self.sharing = choose("sharing", sharing, SHARINGS)
        self._schedules: dict[Hashable, _Forms] = {}
        self._loads: dict[Phase, Load | CutError] = {}
        self._bounds_s: dict[Phase, float] = {}
        self._entries: dict[Phase, float] = {}
        self._plans: WeakKeyDictionary[Transfer, dict[bytes, Plan]] = WeakKeyDictionary()

    def under(self, state: Cluster) -> "Planner":
        """Return a planner for the same wiring with other faults."""
        planner = Planner(state, self.sharing, self.tolerance)
        planner._schedules = self._schedules
        return planner

    @cached_property
    def router(self) -> Router:
        return Router(self.cluster)

    @cached_property
    def bounds(self) -> BandwidthBounds:
        return BandwidthBounds(self.cluster)

    @property
    def in_switch(self) -> bool:
        settings = self.cluster.settings
        return settings.scale_up.in_switch_reduction and settings.routing.scale_up != "hashed"

    def load(self, phase: Phase) -> Load:
        """Return a phase as routed here, or raise CutError."""
        if phase not in self._loads:
            try:
                self._loads[phase] = Load(self.router, phase)
            except CutError as error:
                self._loads[phase] = error
        found = self._loads[phase]
        if isinstance(found, CutError):
            raise found
        return found

    def plan(self, work: Transfer, gpus: Ints) -> Plan:
        """Return the fastest way to do `work` when rank r is on `gpus[r]`."""
        plans = self._plans.setdefault(work, {})
        if (key := gpus[work.ranks].tobytes()) not in plans:
            plans[key] = self._fastest(work, gpus)
        return plans[key]

    def _fastest(self, work: Transfer, gpus: Ints) -> Plan:
        self.check_alive(gpus, work.ranks)
        size_bytes = (
            work.scale_bytes if isinstance(work, Exchange) else work.size_bytes * (work.name != "barrier")
        )
        best: Plan | None = None
        cuts: list[CutError] = []
        candidates = self._candidates(work, gpus, size_bytes)
        if self.sharing == "fair" and size_bytes:
            # If fair sharing is too large, refuse at once rather than fall back on a pipelined algorithm.
            with suppress(CutError):
                self._sharing_for(candidates[0].schedule.phases, lockstep=False)
        for candidate in sorted(candidates, key=lambda c: float(f"{c.bound_s:.9e}")):
            to_beat_s = best.time_s * (1 - 1e-9) if best else np.inf
            if candidate.bound_s * work.repeat >= to_beat_s:
                break
            try:
                best = self._timed(candidate, work, size_bytes, to_beat_s) or best
            except CutError as error:
                cuts.append(error)
        if best is None:
            raise self.cut_error(cuts[0], gpus)
        return best

    def _candidates(self, work: Transfer, gpus: Ints, size_bytes: float) -> list[_Candidate]:
        return [
            _Candidate(
                form.label or form.algorithm, schedule, mode, self._bound_s(schedule, mode, size_bytes)
            )
            for form, schedule in self.forms(work, gpus)
            for mode in timing.modes(self.cluster, form)
        ]

    def forms(self, work: Transfer, gpus: Ints) -> _Forms:
        """Return the schedules to choose from: the library's own, unless it lacks the algorithm named."""
        if isinstance(work, Exchange):
            return self._exchange(work, gpus)
        groups = gpus[work.groups]
        if not isinstance(work.algorithm, str):
            return self._collective(work.name, work.algorithm, groups)
        algorithms = catalog.algorithms_for(work.name, work.algorithm, in_switch=self.in_switch)
        forms = [form for name in algorithms for form in self._collective(work.name, name, groups)]
        return [pair for pair in forms if timing.is_offered(self.cluster, pair[0])] or forms

    def _collective(self, name: str, algorithm: str | Algorithm, groups: Ints) -> _Forms:
        key = (
            name,
            algorithm if isinstance(algorithm, Hashable) else object(),
            groups.shape,
            groups.tobytes(),
        )
        if key not in self._schedules:
            domain, mesh = self.cluster.domain, isinstance(self.cluster.wiring.scale_up, Mesh)
            row, ranks = np.arange(len(groups))[:, None], groups.shape[1]
            near = int(np.unique(row * len(domain) + domain[groups], return_counts=True)[1].max())
            if isinstance(algorithm, str):
                self._schedules[key] = [
                    (timing.Form(name, algorithm, schedule.variant, ranks, near), schedule)
                    for schedule in catalog.schedules(name, algorithm, groups, domain, mesh=mesh)
                ]
            else:  # The library runs each phase of a user's algorithm as it does a direct exchange.
                form = timing.Form(name, "direct", "", ranks, near, algorithm_name(algorithm))
                self._schedules[key] = [(form, schedule_of(algorithm, groups, domain))]
        return self._schedules[key]

    def _exchange(self, work: Exchange, gpus: Ints) -> _Forms:
        key = (work.pattern, work.posted, gpus[work.ranks].tobytes())
        if key not in self._schedules:
            phase = catalog.exchange(work.pattern.placed(gpus[None, :]), self.cluster.domain)
            phase = replace(phase, messages=Steps()) if work.posted else phase
            schedule = Schedule((phase,) if work.pattern.count else ())
            self._schedules[key] = [(timing.Form("traffic", "direct"), schedule)]
        return self._schedules[key]

    def _bound_s(self, schedule: Schedule, mode: timing.Mode, size_bytes: float) -> float:
        """Return a time that the schedule cannot beat, so that hopeless ones are never routed."""
        bound_s = mode.launch_s
        best_efficiency = max(mode.efficiency.scale_up, mode.efficiency.scale_out)
        for phase in schedule.phases:
            if phase not in self._bounds_s:
                self._bounds_s[phase] = self.bounds.phase_bound_s(phase)
            bound_s += (
                timing.software_latency_s(mode, phase) + size_bytes * self._bounds_s[phase] / best_efficiency
            )
        return bound_s

    def _timed(
        self, candidate: _Candidate, work: Transfer, size_bytes: float, to_beat_s: float
    ) -> Plan | None:
        """Return the candidate's plan if it is faster than `to_beat_s`."""
        mode, phases, total_bytes = candidate.mode, candidate.schedule.phases, size_bytes * work.repeat
        sharing = self._sharing_for(phases, work.lockstep or not size_bytes)
        loads = [self.load(phase) for phase in phases]
        latencies_s = [work.repeat * timing.latency_s(mode, load, size_bytes) for load in loads]
        launch_s = work.repeat * mode.launch_s
        paced_s = [total_bytes * load.paced_s(mode.efficiency) for load in loads]
        if launch_s + sum(latencies_s) + sum(paced_s) >= to_beat_s:  # fair is never the faster
            return None
        planned = []
        for load, latency_s, transfer_s in zip(loads, latencies_s, paced_s, strict=True):
            fair = sharing == "fair" and not load.phase.pipelined and transfer_s > 0
            if fair:
                transfer_s = total_bytes * float(load.fair_finish_s(mode.efficiency, self.tolerance).max())
            planned.append(PlannedPhase(load, fair, latency_s, transfer_s))
        variant = candidate.schedule.variant
        plan = Plan(candidate.algorithm, variant, mode, sharing, total_bytes, launch_s, tuple(planned))
        return plan if plan.time_s < to_beat_s else None

    def _sharing_for(self, phases: tuple[Phase, ...], lockstep: bool) -> str:
        if self.sharing == "paced" or (self.sharing == "auto" and lockstep):
            return "paced"
        by_flow = [phase for phase in phases if not phase.pipelined]
        flows = max((phase.flows for phase in by_flow), default=0)
        if self.sharing == "auto":
            small = (
                0 < flows <= _AUTO_FAIR_FLOWS and max(map(self._fair_entries, by_flow)) <= _AUTO_FAIR_ENTRIES
            )
            return "fair" if small else "paced"
        entries: float = flows * _FEWEST_ENTRIES_A_FLOW
        if entries <= limits.MAX_FAIR_ENTRIES:
            entries = max(map(self._fair_entries, by_flow), default=0)
        if entries > limits.MAX_FAIR_ENTRIES:
            needed_gb, most_gb = (n * _BYTES_FOR_AN_ENTRY / 1e9 for n in (entries, limits.MAX_FAIR_ENTRIES))
            raise InputError(
                f"fair sharing would take {flows:,} flows and about {needed_gb:,.1f} GB of memory or more; "
                f"the limit is {most_gb:g} GB. "
                "Use --sharing paced (or auto), whose cost follows the links, or fewer ranks."
            )
        return "fair"

    def _fair_entries(self, phase: Phase) -> float:
        """Estimate the size of a phase's columns by routing a sample of its flows."""
        if phase not in self._entries:
            entries = 0.0
            for pattern in (leg.pattern for leg in phase.legs):
                if pattern.count <= _SURELY_FEW_FLOWS or isinstance(pattern, ThroughSwitch):
                    continue
                for pairs in islice((part for part in pattern.listed() if part.count), 1):
                    sample = np.linspace(0, pairs.count - 1, 37).astype(np.int64)
                    columns = flow_loads(self.router, pairs.source[sample], pairs.target[sample]).columns()
                    entries += pattern.count * columns.nnz / len(sample)
            self._entries[phase] = entries
        return self._entries[phase]

    def check_alive(self, gpus: Ints, ranks: Ints) -> None:
        """Raise NoAnswerError if any of these ranks is on a dead GPU."""
        if self.cluster.compute_health.values.all():
            return
        dead = np.unique(ranks[self.cluster.compute_health[gpus[ranks]] == 0])
        if len(dead):
            names = ", ".join(self.cluster.wiring.node_name(int(gpu)) for gpu in gpus[dead[:4]])
            raise NoAnswerError(
                f"rank{'s' * (len(dead) > 1)} {_shortened(dead)} cannot run: {names}"
                f"{', ...' * (len(dead) > 4)} {'are' if len(dead) > 1 else 'is'} dead. "
                "Place the ranks on working GPUs."
            )

    def cut_error(self, cut: CutError, gpus: Ints) -> NoAnswerError:
        """Return the error for a cut fabric, in the job's own ranks."""

        def named(gpu: int) -> str:
            rank = np.flatnonzero(gpus == gpu)
            return f"{f'rank {rank[0]}' if len(rank) else 'the relay'} ({self.cluster.wiring.node_name(gpu)})"

        others = f", and at least {len(cut.source) - 1:,} more pairs are cut" if len(cut.source) > 1 else ""
        advice = cut.advice or "Repair a part between them, or place the ranks elsewhere."
        source, target = named(int(cut.source[0])), named(int(cut.target[0]))
        return NoAnswerError(f"the fabric is cut: {source} cannot reach {target}{others}. {advice}")


def _shortened(numbers: Ints) -> str:
    text = format_numbers(numbers.tolist())
    return text if len(text) <= 60 else f"{text[:60].rpartition(',')[0]},... ({len(numbers):,} in all)"
