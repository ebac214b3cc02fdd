"""Time a queued job's step on the engine: well placed, where it lies, and with less of the shared links."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from math import ceil, log
from typing import SupportsFloat

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import THRESHOLDS, Approximation
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError
from rackfabric.engine.driver import Conditions
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs, run_under
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.aligned import aligned_gpus, gpu_health
from rackfabric.jobs.allocator import Allocator
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.placement import group_sizes_of
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.topology.parts import Parts
from rackfabric.topology.wiring import SCALE_UP, Graph
from rackfabric.workloads.queue.footprint import JobFootprint, SharedLinks, footprint_of
from rackfabric.workloads.queue.templates import Template
from rackfabric.workloads.queue.tenant import Tenant

_PLANS_KEPT = 12  # The routes of a large job take some megabytes.


@dataclass(eq=False)
class Timing:
    """A step alone on some GPUs. `time_per_work` compares steps that may differ in their tokens.

    `slowdowns[k]` is its slowdown with the shared links at `Timings._step ** -k` of their rate. A step that
    uses the store has a second timing, `at_store`, in which the store takes the place of those links.
    """

    template: Template
    gpus: Ints
    step_s: float
    time_per_work: float
    footprint: JobFootprint
    slowdowns: dict[int, float] = field(default_factory=dict)
    at_store: "Timing | None" = None
    is_of_store: bool = False

    @cached_property
    def headroom(self) -> float:
        """How many times slower its busiest shared link may be before that link is full."""
        return 1 / float(self.footprint.peak.max())


class Timings:
    """The timings on one cluster. Unless they are `exact`, jobs with similar placements share one."""

    def __init__(self, planner: Planner, exact: bool) -> None:
        self.planner, self.cluster = planner, planner.cluster
        self.approximations: set[Approximation] = set()
        self.position_matters = isinstance(self.cluster.wiring.scale_up, Graph)  # even inside a rack
        is_exact = exact or self.position_matters or self.cluster.wiring.scale_out is None
        self._shared = SharedLinks(planner.router.resources, by_switch=not is_exact)
        self.has_pcie_switches = SCALE_UP in self._shared.local
        self._step = 2**0.5 if is_exact else 2.0
        store = self.cluster.settings.storage
        self._store_is_on_links = store is not None and store.attach == "scale-out"
        self._health = gpu_health(self.cluster)
        self._timings: dict[Hashable, Timing] = {}
        self._planned = lru_cache(_PLANS_KEPT)(self._plan)
        self._with_slower_links = cache(self._slow_links)
        self._curve = cache(self._measure_curve)

    def may_use_the_store(self, template: Template) -> bool:
        """A model's own step writes no checkpoint, but a list of steps may."""
        return self.cluster.settings.storage is not None and template.job.workload is None

    def well_placed(self, template: Template, ranks: int) -> Timing:
        """Return the timing on the GPUs that `aligned` takes of an empty cluster."""
        if (key := (template, ranks)) not in self._timings:
            working = np.flatnonzero(self._health)
            gpus = aligned_gpus(self.cluster, working, ranks, group_sizes_of(template.job, ranks))
            self._timings[key] = self._time(template, gpus)
            self._timings[template, self._placement_key(template, gpus)] = self._timings[key]
        return self._timings[key]

    def on(self, template: Template, gpus: Ints) -> tuple[Timing, JobFootprint]:
        if (key := (template, self._placement_key(template, gpus))) not in self._timings:
            self._timings[key] = self._time(template, gpus)
        timing = self._timings[key]
        return timing, self._shared.moved(timing.footprint, timing.gpus, gpus)

    def _placement_key(self, template: Template, gpus: Ints) -> Hashable:
        """Return what a step's time mostly depends on: how racks cut its groups, and the switches above."""
        domain, health = self.cluster.domain[gpus], float(self._health[gpus].min())
        cuts = np.flatnonzero(np.diff(domain)) + 1  # the ranks that start another rack
        sends_out = self.may_use_the_store(template) and self._store_is_on_links
        if not len(cuts) and not self.position_matters and not sends_out:
            return len(gpus), health, self._shared.local_pattern(gpus) if self.has_pcie_switches else b""
        if (uplinks := self._shared.uplinks) is None:
            return gpus.tobytes()
        self.approximations.add("alike-placements")
        # A group's transfers between racks are as slow as its smallest piece, which has the fewest NICs.
        smallest_pieces = []
        for size in sorted({*group_sizes_of(template.job, len(gpus)), len(gpus)} - {1}):
            edges = np.union1d(cuts, np.append(np.arange(0, len(gpus), size), len(gpus)))
            smallest_pieces.append(_floor_log2(np.diff(edges).min() / size))
        racks = np.count_nonzero(np.bincount(domain))
        switches = [np.count_nonzero(np.bincount(level[gpus])) for level in uplinks.switches]
        spread = _floor_log2(racks), *smallest_pieces, *map(_floor_log2, switches)
        # A local link's load is not in proportion to its ranks: a ring crosses it only once.
        local = (cuts.tobytes(), self._shared.local_pattern(gpus)) if self._shared.local_tiers(gpus) else ()
        return len(gpus), health, spread, local

    def differences(self, gpus: Ints, others: Ints) -> list[str]:
        """Return in words how a job's placement on `gpus` differs from that on `others`."""
        wiring, words = self.cluster.wiring, []
        levels = {f"{self.cluster.settings.domain_noun}s": self.cluster.domain}
        for tier, bundles in self._shared.local.items():
            levels["PCIe switches" if tier == SCALE_UP else "sets of NICs"] = bundles[0]
        if wiring.scale_out:
            levels["leaves"] = wiring.scale_out.upper[:, 0]
        for name, part in levels.items():
            own, other = (np.unique(part[each], return_counts=True)[1] for each in (gpus, others))
            if len(own) != len(other):
                words.append(f"the {name} that it uses number {len(own):,}, not {len(other):,}")
            elif own.max() != other.max():
                words.append(f"the fullest of its {name} has {own.max():,} of its GPUs, not {other.max():,}")
        return words

    def _plan(self, template: Template, gpus: bytes) -> tuple[Planner, PlacedJob]:
        """A planner keeps all that it has routed, so each placement has its own."""
        planner = Planner(self.cluster, self.planner.sharing, self.planner.tolerance)
        job = template.on(np.frombuffer(gpus, np.int64))
        try:
            return planner, place_jobs(self.cluster, [job], (), planner.sharing)[0]
        except InputError as error:
            raise InputError(str(error).removeprefix("job[0]: ")) from None

    @progress.watched_by(None)
    def _time(self, template: Template, gpus: Ints) -> Timing:
        planner, job = self._planned(template, gpus.astype(np.int64).tobytes())
        timeline = run_jobs(planner, [job])
        self.approximations.update(timeline.approximations)
        [run] = timeline.jobs
        summary = None if template.is_fixed else run.summary()
        tokens_per_s = summary.rows[0].get("tokens_per_s") if summary else None
        time_per_work = 1 / tokens_per_s if tokens_per_s else run.compared_s
        footprint = footprint_of(timeline, self._shared, gpus)
        timing = Timing(template, gpus, run.compared_s, time_per_work, footprint)
        if self.may_use_the_store(template) and len((stored := footprint_of(timeline, None, gpus)).links):
            timing.at_store = replace(timing, footprint=stored, slowdowns={}, is_of_store=True)
        return timing

    def slowdowns(self, timings: Sequence[Timing], stretches: Floats) -> Floats:
        """Return steps x moments: the slowdown if the busiest link's transfers took `stretches` as long."""
        crowding = stretches * np.array([timing.headroom for timing in timings])[:, None]
        last_knots = np.ceil(np.log(crowding.max(axis=1)) / log(self._step) - 1e-9).astype(np.int64).tolist()
        curves = map(self._curve, timings, last_knots)
        return np.array([np.interp(row, *curve) for row, curve in zip(crowding, curves, strict=True)])

    def _measure_curve(self, timing: Timing, last_knot: int) -> tuple[Floats, Floats]:
        """Return how many times slower the links are at each knot so far, and the step's slowdown there."""
        knots = range(ceil(log(timing.headroom * 1.001, self._step) - 1e-9), last_knot + 1)
        for knot in knots:
            if knot not in timing.slowdowns:
                slowed_s = self._run_slowed(timing, knot).jobs[0].compared_s
                timing.slowdowns[knot] = max(slowed_s / timing.step_s, 1.0)
        crowding = [timing.headroom, *(self._step**knot for knot in knots)]
        return np.array(crowding), np.array([1.0, *(timing.slowdowns[knot] for knot in knots)])

    @progress.watched_by(None)
    def _run_slowed(self, timing: Timing, knot: int) -> Timeline:
        """A library does not know of its neighbours, so the step keeps its algorithms and routes."""
        planner, job = self._planned(timing.template, timing.gpus.astype(np.int64).tobytes())
        if timing.is_of_store:
            return run_jobs(Planner(self._with_slower_store(knot), planner.sharing, planner.tolerance), [job])
        slowed = self._with_slower_links(knot, self._shared.local_tiers(timing.gpus))
        return run_under(Conditions(Planner(slowed), stale_routes=planner), job)

    def _with_slower_store(self, knot: int) -> Cluster:
        settings = self.cluster.settings
        assert settings.storage
        store = settings.storage.model_copy(update={"rate": settings.storage.rate * self._step**-knot})
        return replace(self.cluster, settings=settings.model_copy(update={"storage": store}))

    def _slow_links(self, knot: int, local_tiers: tuple[int, ...]) -> Cluster:
        wiring = self.cluster.wiring
        links = np.flatnonzero(self._shared.is_shared(local_tiers)[wiring.links.bundle])
        parts = Parts(wiring, np.arange(len(links)), links, False, wiring.link_name)
        return self.cluster.with_faults([Fault("neighbours", parts, self._step**-knot)])


def can_time_each(tenants: Sequence[Tenant], allocator: Allocator) -> bool:
    """Tell whether each tenant that may span racks can be timed on its own GPUs."""
    most_in_one = 1 if allocator.placement == "any" else allocator.largest_rack
    may_span = sum(tenant.gpus > (tenant.segment or most_in_one) for tenant in tenants)
    return may_span <= THRESHOLDS.queued_placements


def _floor_log2(value: SupportsFloat) -> int:
    return int(np.floor(np.log2(float(value)) + 1e-9))


ReferenceTimings = Callable[[int], Timings]
"""For a job of so many GPUs, the timings on the cluster for which a trace's durations hold."""
