"""Choose the fastest algorithm and protocol for a piece of work, routing each distinct phase once."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np

from rackfabric.base import limits, progress
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, NoAnswerError, choose
from rackfabric.base.options import SHARINGS
from rackfabric.base.units import format_numbers
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.collectives.schedule import Leg, Phase, Schedule, Steps
from rackfabric.collectives.traffic import ThroughSwitch
from rackfabric.collectives.weights import with_store
from rackfabric.engine.planning.bounds import BandwidthBounds
from rackfabric.engine.planning.classes import aggregated_s
from rackfabric.engine.planning.forms import FormBuilder, Forms
from rackfabric.engine.planning.plan import Plan, PlannedPhase
from rackfabric.engine.planning.routes import Relays, Routes
from rackfabric.jobs.tasks import Collective, Exchange, StoreTransfer, Transfer
from rackfabric.library.band import Band
from rackfabric.library.interface import Form, Way, library_of, may_use_custom_all_reduce
from rackfabric.library.timing import STORAGE, Efficiency, Mode, phase_time, ramp_loss_s, software_latency_s
from rackfabric.routing.loads import flow_loads
from rackfabric.routing.router import CutError, Router
from rackfabric.topology.cluster import Cluster, as_cluster

_SURELY_FEW_FLOWS = 300  # No pattern of so few comes near a limit on entries.
_SAMPLED_FLOWS = 37
_FEWEST_ENTRIES_PER_FLOW = 4
_BYTES_PER_ENTRY = 60
_DIRECT_HANDICAP = 1.02

_Narrowing = Callable[[Sequence[Way], float, bool], Sequence[Way]]


@dataclass(frozen=True)
class _Candidate:
    """One way to run some work, with a lower bound on the time of each phase."""

    form: Form
    schedule: Schedule
    mode: Mode
    phase_bounds_s: list[float]

    @cached_property
    def bound_s(self) -> float:
        return self.mode.launch_s + sum(self.phase_bounds_s)


class Planner:
    """Plans work on a cluster with one set of faults, and caches its schedules, routes and plans."""

    def __init__(self, cluster: Cluster, sharing: str = "auto", tolerance: float = 0.0) -> None:
        if isinstance(tolerance, bool) or not 0 <= tolerance < 1:
            raise InputError(
                f"tolerance is {tolerance!r}. Give a fraction from 0 (exact) to below 1, such as 0.01."
            )
        self.cluster, self.tolerance = as_cluster(cluster), tolerance
        self.sharing = choose("sharing", sharing, SHARINGS)
        self._relays: dict[bytes, Relays] = {}
        self.routes = Routes(self.cluster)
        self.library = library_of(self.cluster)
        self._forms = FormBuilder(self.cluster, self.library, self.routes)
        self._protocols, self._cost = cache(self.library.protocols), cache(self.library.cost)
        self._bounds: dict[Hashable, Callable[[], float]] = {}
        self._entries: dict[Phase, float] = {}
        self._plans: WeakKeyDictionary[Transfer, dict[Hashable, Plan]] = WeakKeyDictionary()

    def under(self, state: Cluster) -> "Planner":
        """Return a planner for the same wiring with other faults."""
        planner = Planner(state, self.sharing, self.tolerance)
        planner._forms.schedules, planner._relays = self._forms.schedules, self._relays
        return planner

    @cached_property
    def band(self) -> Band:
        return Band(self.cluster)

    @property
    def router(self) -> Router:
        return self.routes.router

    @property
    def bounds(self) -> BandwidthBounds:
        return self.routes.bounds

    @property
    def in_switch(self) -> bool:
        return self._forms.in_switch

    def relays_of(self, gpus: Ints) -> Relays | None:
        """Return the GPUs that relay for a job on `gpus`, or None if any may."""
        if not self.routes.balances or len(gpus) == self.cluster.gpus:
            return None
        ascending = np.sort(gpus)
        return self._relays.setdefault(ascending.tobytes(), Relays(ascending))

    def plan(self, work: Transfer, gpus: Ints, relays: Relays | None = None) -> Plan:
        """Return the fastest way to do `work` when rank r is on `gpus[r]`. `relays` are the job's."""
        plans = self._plans.setdefault(work, {})
        if (key := (gpus[work.ranks].tobytes(), relays)) not in plans:
            plans[key] = self._fastest(work, gpus, relays)
        return plans[key]

    def _fastest(self, work: Transfer, gpus: Ints, relays: Relays | None) -> Plan:
        self.check_alive(gpus, work.ranks)
        if isinstance(work, StoreTransfer):
            return self._with_store(work, gpus)
        if isinstance(work, Exchange):
            size_bytes = work.scale_bytes
        else:
            size_bytes = 0.0 if work.name == "barrier" else work.size_bytes
        candidates = self._candidates(work, gpus, size_bytes, self.library.choose)
        if isinstance(work, Collective) and may_use_custom_all_reduce(work):
            direct = self._candidates(
                replace(work, algorithm="direct"), gpus, size_bytes, self.library.choose
            )
            candidates += [candidate for candidate in direct if not candidate.form.crosses]
        if self.sharing == "fair" and size_bytes:
            # If fair sharing is too large, refuse at once rather than fall back on a pipelined algorithm.
            with suppress(CutError):
                self.sharing_for(candidates[0].schedule.phases, lockstep=False)
        best, cuts = self._best_of(candidates, work, relays, size_bytes)
        if best is None:
            raise self.cut_error(cuts[0], gpus)
        return replace(best, bound_s_per_byte=self._bound_of(best, work, gpus))

    def _bound_of(self, plan: Plan, work: Transfer, gpus: Ints) -> Callable[[], float]:
        """Return a plan's `bound_s_per_byte`. All sizes of one collective share it."""
        if not (isinstance(work, Collective) and work.name in COLLECTIVES):
            s_per_byte = sum(self.routes.bound_s(load.phase) for load in plan.loads)
            return lambda: s_per_byte
        groups = gpus[work.groups]
        bound = partial(
            self.bounds.bound_s, work.name, groups, relayed=plan.relayed, in_switch=self.in_switch
        )
        return self._bounds.setdefault(
            (work.name, groups.shape, groups.tobytes(), plan.relayed), cache(bound)
        )

    def passed_over(self, work: Collective, gpus: Ints, to_beat_s: float) -> Plan | None:
        """Return the fastest way that the library's tuner could have picked, if it beats `to_beat_s`."""
        candidates = self._candidates(work, gpus, work.size_bytes, self.library.ranked_by_tuner)
        return self._best_of(candidates, work, self.relays_of(gpus), work.size_bytes, to_beat_s)[0]

    def _best_of(
        self,
        candidates: Sequence[_Candidate],
        work: Transfer,
        relays: Relays | None,
        size_bytes: float,
        limit_s: float = np.inf,
    ) -> tuple[Plan | None, list[CutError]]:
        """Return the fastest plan within the limit, and the errors of the candidates that have no path."""
        best: Plan | None = None
        cuts: list[CutError] = []
        best_s = limit_s
        # Rounding keeps candidates with equal bounds in their listed order.
        for candidate in sorted(candidates, key=lambda c: float(f"{c.bound_s:.9e}")):
            if candidate.bound_s * work.repeat >= best_s:
                break
            handicap = _handicap(candidate.form, work)
            to_beat_s = best_s / handicap
            has_rival = to_beat_s < np.inf
            if has_rival and self._tighter_bound_s(candidate, relays, size_bytes) * work.repeat >= to_beat_s:
                continue
            try:
                with progress.stage(0.5):  # The number of candidates still to route is unknown.
                    if plan := self._plan_if_faster(candidate, work, relays, size_bytes, to_beat_s):
                        best, best_s = plan, handicap * plan.time_s * (1 - 1e-9)
            except CutError as error:
                cuts.append(error)
        return best, cuts

    def _with_store(self, work: StoreTransfer, gpus: Ints) -> Plan:
        """No collective library takes part, so only the links' own efficiency counts."""
        out = self.cluster.settings.scale_out
        mode = Mode(STORAGE, Efficiency(scale_out=out.efficiency if out and not self.cluster.ideal else 1.0))
        phase = Phase((Leg(with_store(gpus[work.groups], work.writes)),), Steps(), pipelined=True)
        load = self.routes.plain(phase)
        planned = PlannedPhase(load, False, 0.0, work.size_bytes * load.paced_s(mode.efficiency))
        return Plan(Form(work.name, "direct"), mode, "paced", 1, work.size_bytes, 0.0, (planned,))

    def _tighter_bound_s(self, candidate: _Candidate, relays: Relays | None, size_bytes: float) -> float:
        """Return a bound that also counts the job's own NICs, the ramp, and the hop to a leaf and back."""
        mode, nics, total_s = candidate.mode, self.cluster.wiring.scale_out, candidate.mode.launch_s
        hop_s = 2 * nics.latency_s if nics and mode.counts_wires else 0.0
        for phase, bound_s in zip(candidate.schedule.phases, candidate.phase_bounds_s, strict=True):
            software_s = software_latency_s(mode, phase)
            on_nics_s = size_bytes * self.routes.own_nics_bound_s(phase, relays) / mode.efficiency.scale_out
            moving_s = max(bound_s - software_s, on_nics_s, 0.0)
            total_s += software_s + phase.steps.across * hop_s + moving_s + ramp_loss_s(mode, moving_s)
        return total_s * (1 - 1e-12)

    def _candidates(
        self, work: Transfer, gpus: Ints, size_bytes: float, narrow: _Narrowing
    ) -> list[_Candidate]:
        """Return the ways to run `work` that `narrow`, a method of the library, leaves."""
        schedules = [
            (Way(form, protocol), schedule)
            for form, schedule in self.forms(work, gpus)
            for protocol in self._protocols(form)
        ]
        is_named = isinstance(work, Exchange) or work.algorithm != "auto"
        chosen = narrow([way for way, _ in schedules], size_bytes, is_named)
        candidates: dict[tuple[Schedule, Mode], _Candidate] = {}
        for way, schedule in schedules:
            if way in chosen and (schedule, mode := self._cost(*way, work.in_graph)) not in candidates:
                bounds_s = self._phase_bounds_s(schedule, mode, size_bytes)
                candidates[schedule, mode] = _Candidate(way.form, schedule, mode, bounds_s)
        return list(candidates.values())

    def forms(self, work: Transfer, gpus: Ints) -> Forms:
        return self._forms.offered(work, gpus)

    def _phase_bounds_s(self, schedule: Schedule, mode: Mode, size_bytes: float) -> list[float]:
        """Return times that the phases cannot beat, so that schedules that cannot win are never routed."""
        raw_bytes = size_bytes / max(mode.efficiency.scale_up, mode.efficiency.scale_out)
        return [
            software_latency_s(mode, phase) + raw_bytes * self.routes.bound_s(phase)
            for phase in schedule.phases
        ]

    def _plan_if_faster(
        self,
        candidate: _Candidate,
        work: Transfer,
        relays: Relays | None,
        size_bytes: float,
        to_beat_s: float,
    ) -> Plan | None:
        """Return the candidate's plan if it is faster than `to_beat_s`."""
        mode, phases, repeat = candidate.mode, candidate.schedule.phases, work.repeat
        sharing = self.sharing_for(phases, work.lockstep or not size_bytes)
        spare_s, planned = to_beat_s / repeat - candidate.bound_s, list[PlannedPhase]()
        for phase, bound_s in zip(phases, candidate.phase_bounds_s, strict=True):
            progress.report("routing", len(planned), len(phases))
            load = self.routes.fastest(phase, relays, mode, size_bytes, bound_s + spare_s)
            time = phase_time(mode, load, size_bytes)
            spare_s -= time.total_s - bound_s
            if spare_s <= 0:  # Fair sharing is never faster than paced, so it cannot help.
                return None
            in_step = work.lockstep or sharing == "fair" or not load.has_flows
            planned.append(
                PlannedPhase(load, False, repeat * time.latency_s, repeat * time.transfer_s, in_step)
            )
        if sharing == "fair":
            planned = [self._shared_fairly(paced, mode, size_bytes * repeat) for paced in planned]
            if not any(p.fair for p in planned) and any(
                p.transfer_s and not p.load.phase.pipelined for p in planned
            ):
                sharing = "paced"
        elif self.sharing == "auto":
            planned = [self._with_many_flows(paced, mode, size_bytes * repeat) for paced in planned]
            sharing = "fair" if any(p.fair for p in planned) else sharing
        plan = Plan(
            candidate.form,
            mode,
            sharing,
            repeat,
            size_bytes * repeat,
            repeat * mode.launch_s,
            tuple(planned),
            work.in_graph,
        )
        return plan if plan.time_s < to_beat_s else None

    def _shared_fairly(self, paced: PlannedPhase, mode: Mode, total_bytes: float) -> PlannedPhase:
        load = paced.load
        if not (load.has_flows and paced.transfer_s):
            return paced
        transfer_s = total_bytes * load.fair_s(mode.efficiency, self.tolerance)
        if self._may_pace(load.phase) and transfer_s > paced.transfer_s * (1 + THRESHOLDS.pacing_gain):
            return paced
        return replace(paced, fair=True, transfer_s=transfer_s)

    def _with_many_flows(self, paced: PlannedPhase, mode: Mode, total_bytes: float) -> PlannedPhase:
        """Time a phase with too many flows for exact sharing by steps or classes, unless pacing will do."""
        if paced.in_step:
            return paced
        paced.load.has_many_flows = True
        if self._may_pace(paced.load.phase) or not paced.paces_unequal_flows:
            return paced
        if paced.load.is_stepped:
            return self._shared_fairly(paced, mode, total_bytes)
        return replace(
            paced, aggregated=True, transfer_s=total_bytes * aggregated_s(paced.load, mode.efficiency)
        )

    def _may_pace(self, phase: Phase) -> bool:
        """Tell whether a phase on plain routes may be paced, where that is faster than fair sharing.

        Balanced phases are always paced. Otherwise a fault that sets off balancing could speed a phase up.
        """
        return self.sharing == "auto" and self.routes.balances and bool(phase.steps.across)

    def sharing_for(self, phases: tuple[Phase, ...], lockstep: bool) -> str:
        """Return "fair" or "paced". Raise InputError if the user asked for fair, and it is too large."""
        if self.sharing == "paced" or (self.sharing == "auto" and lockstep):
            return "paced"
        by_flow = [phase for phase in phases if not phase.pipelined]
        flows = max((phase.flows for phase in by_flow), default=0)
        if self.sharing == "auto":
            small = (
                0 < flows <= THRESHOLDS.fair_flows
                and max(map(self.fair_entries, by_flow)) <= THRESHOLDS.fair_entries
            )
            return "fair" if small else "paced"
        entries: float = flows * _FEWEST_ENTRIES_PER_FLOW
        if entries <= limits.MAX_FAIR_ENTRIES:
            entries = max(map(self.fair_entries, by_flow), default=0)
        if entries > limits.MAX_FAIR_ENTRIES:
            needed_gb, most_gb = (n * _BYTES_PER_ENTRY / 1e9 for n in (entries, limits.MAX_FAIR_ENTRIES))
            raise InputError(
                f"fair sharing would take {flows:,} flows and about {needed_gb:,.1f} GB of memory or more; "
                f"the limit is {most_gb:g} GB. "
                "Use --sharing paced (or auto), whose cost follows the links, or fewer ranks."
            )
        return "fair"

    def fair_entries(self, phase: Phase) -> float:
        """Estimate the size of a phase's columns by routing a sample of its flows."""
        if phase not in self._entries:
            entries = 0.0
            for pattern in (leg.pattern for leg in phase.legs):
                if pattern.count <= _SURELY_FEW_FLOWS or isinstance(pattern, ThroughSwitch):
                    continue
                for pairs in islice((part for part in pattern.listed() if part.count), 1):
                    sample = np.linspace(0, pairs.count - 1, _SAMPLED_FLOWS).astype(np.int64)
                    columns = flow_loads(self.router, pairs.source[sample], pairs.target[sample]).columns()
                    entries += pattern.count * columns.nnz / len(sample)
            self._entries[phase] = entries
        return self._entries[phase]

    def check_alive(self, gpus: Ints, ranks: Ints) -> None:
        """Raise NoAnswerError if any of these ranks is on a dead GPU."""
        if self.cluster.compute_health.values.all():
            return
        dead = np.unique(ranks[self.cluster.compute_health[gpus[ranks]] == 0])
        if not len(dead):
            return
        names = [self.cluster.node_label(int(gpu)) for gpu in gpus[dead[:4]]]
        if len(dead) > len(names):
            names.append("...")
        noun, verb = ("ranks", "are") if len(dead) > 1 else ("rank", "is")
        raise NoAnswerError(
            f"{noun} {_shortened(dead)} cannot run: {', '.join(names)} {verb} dead. "
            "Place the ranks on working GPUs."
        )

    def cut_error(self, cut: CutError, gpus: Ints) -> NoAnswerError:
        """Return the error for a cut fabric, naming GPUs by their ranks in the job."""

        def named(gpu: int) -> str:
            rank = np.flatnonzero(gpus == gpu)
            return f"{f'rank {rank[0]}' if len(rank) else 'the relay'} ({self.cluster.node_label(gpu)})"

        others = f", and at least {len(cut.source) - 1:,} more pairs are cut" if len(cut.source) > 1 else ""
        advice = cut.advice or "Repair a part between them, or place the ranks elsewhere."
        source, target = named(int(cut.source[0])), named(int(cut.target[0]))
        return NoAnswerError(f"the fabric is cut: {source} cannot reach {target}{others}. {advice}")


def _handicap(form: Form, work: Transfer) -> float:
    """Return the factor by which a form must beat the others to be chosen.

    In a model's step, a direct collective between domains opens so many connections that it crowds out the
    sends beside it. So it must win clearly.
    """
    is_direct = "direct" in f"{form.algorithm} {form.variant}" and form.collective != "all-to-all"
    return _DIRECT_HANDICAP if work.lockstep and is_direct and form.crosses else 1.0


def _shortened(numbers: Ints) -> str:
    text = format_numbers(numbers.tolist())
    return text if len(text) <= 60 else f"{text[:60].rpartition(',')[0]},... ({len(numbers):,} in all)"
