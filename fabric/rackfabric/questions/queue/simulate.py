"""Run a scenario's queue, and work out its figures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.arrays import bit_mask
from rackfabric.base.errors import InputError, NoAnswerError, located, note
from rackfabric.base.options import checked
from rackfabric.base.units import parse_number, parse_time, quoted
from rackfabric.engine.planning.planner import Planner
from rackfabric.formats.jobs.trace import JobMix, JobTrace
from rackfabric.jobs.allocator import Allocator
from rackfabric.jobs.job import Job
from rackfabric.questions.scenario.jobs import build_jobs
from rackfabric.questions.scenario.queue import as_recorded, read_queue_jobs
from rackfabric.questions.scenario.source import Scenario
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.queue import mix
from rackfabric.workloads.queue.checkpoints import Saver, plan_checkpoints
from rackfabric.workloads.queue.clock import Clock, Failure, History
from rackfabric.workloads.queue.crowd import Crowd
from rackfabric.workloads.queue.failures import FailingParts, FailureDraws, check_failure_count, failing_parts
from rackfabric.workloads.queue.options import DEFAULTS, MIX_DURATION, MIX_LOAD, QueueOptions
from rackfabric.workloads.queue.rates import QueueFailuresTable, ResilienceTable
from rackfabric.workloads.queue.templates import Templates
from rackfabric.workloads.queue.tenant import Tenant
from rackfabric.workloads.queue.timings import ReferenceTimings, Timings, is_few

_MOST_LOAD = 100


class UnfitJob(NamedTuple):
    """A job that can never fit. It is `for_its_segment` if it would fit without one."""

    id: str
    gpus: int
    for_its_segment: bool


@dataclass(frozen=True)
class QueueRun:
    """A queue that has emptied. `ids` and `templates` go with the `tenants`, which all ran.

    `failures` is the table of their rates, if parts failed.
    """

    cluster: Cluster
    ids: Sequence[str]
    tenants: Sequence[Tenant]
    templates: Sequence[str | None]
    never_fit: Sequence[UnfitJob]
    history: History
    failures: ResilienceTable | None
    approximations: Sequence[Approximation]
    uses_shipped_templates: bool


def run_queue(scenario: Scenario, cluster: Cluster | None = None) -> QueueRun:
    """`cluster` is that of the scenario's `[cluster]`, if it has been built already."""
    scenario.check()
    assert scenario.queue
    with located(scenario.origin):
        given = {key: value for key, value in scenario.queue if value is not None}
        options, source = checked(QueueOptions, DEFAULTS | given), read_queue_jobs(scenario)
        cluster, engine = cluster or scenario.build_cluster(), scenario.cluster.options
        planner, allocator = Planner(cluster, engine.sharing, engine.tolerance), _allocator(cluster, options)
        trace, left_out = _jobs(source, allocator, options, cluster.seed)
        never_fit = [UnfitJob(name, gpus, allocator.can_ever_hold(gpus, 0)) for name, gpus in left_out]
        columns = (trace.gpus, trace.segment, trace.limit_s, trace.submit_s, trace.duration_s)
        tenants = [Tenant(n, *job) for n, job in enumerate(zip(*(c.tolist() for c in columns), strict=True))]

        crowd, own = None, None
        if options["traffic"] != "none":
            own = Timings(planner, exact=is_few(tenants, allocator))
            templates = Templates(build_jobs(scenario), cluster.gpus)
            crowd = Crowd(allocator, tenants, templates, own, _reference(scenario, own))
        given_table = scenario.failure_rates
        fails_by_default = given_table is not None or (isinstance(source, JobMix) and bool(crowd))
        fails = options["failures"] == "random" or (options["failures"] is None and fails_by_default)
        table, failures = None, iter(list[Failure]())
        if fails or (given_table and given_table.checkpoint_interval):
            with located("resilience"):
                span_s = max(t.submit_s + t.duration_s for t in tenants) - tenants[0].submit_s or 1.0
                table = (given_table or QueueFailuresTable()).lasting(span_s)
                if kinds := _failing_parts(cluster, table, span_s) if fails else []:
                    failures = FailureDraws(kinds, cluster.seed).endless(tenants[0].submit_s, span_s)
                _give_checkpoints(planner, table, kinds, tenants, crowd, span_s)
        elif cluster.settings.storage and not (crowd and crowd.may_use_the_store):
            note("Nothing fails, so no job writes to [storage]. Add [resilience], for checkpoints.")
        if given_table:
            for key in sorted(given_table.model_fields_set & {"duration", "trials", "singles"}):
                note(f"A queue does not use `{key}` of [resilience]: it runs once, until its last job ends.")
        history = History()
        Clock(allocator, str(options["policy"]), tenants, failures, crowd, history).run()
    names = [crowd.template_of[tenant].name if crowd else None for tenant in tenants]
    used = in_order(own.approximations if own else ())
    is_assumed = any(template.is_shipped for template in crowd.template_of.values()) if crowd else False
    return QueueRun(
        cluster, trace.ids, tenants, names, never_fit, history, table if fails else None, used, is_assumed
    )


def _allocator(cluster: Cluster, options: QueueOptions) -> Allocator:
    if cluster.vpods:
        raise InputError("a queue may place a job anywhere, and vPods are isolated. Remove `vpods`.")
    rack, working = cluster.settings.rack, bit_mask(cluster.is_working)
    tray_gpus = (rack.gpus_per_tray if rack else None) or 1
    allocator = Allocator(np.bincount(cluster.domain), working, str(options["placement"]), tray_gpus)
    if (segment := options["segment"] or 0) > allocator.largest_rack:
        raise InputError(
            f"a segment of {segment:,} GPUs must lie in one rack, which has {allocator.largest_rack:,}. "
            "Give a smaller one."
        )
    return allocator


def _jobs(
    source: JobTrace | JobMix, allocator: Allocator, options: QueueOptions, seed: int
) -> tuple[JobTrace, list[tuple[str, int]]]:
    """Return the jobs that can run, and the others' ids and GPUs. Those add nothing to the load."""
    is_mix, segment = isinstance(source, JobMix), options["segment"] or 0
    with located("load"):
        load = _load(MIX_LOAD if is_mix and options["load"] is None else options["load"])
    with located("duration"):
        duration = MIX_DURATION if is_mix and options["duration"] is None else options["duration"]
        span_s = np.inf if duration is None else parse_time(duration)
        if duration is not None and not 0 < span_s <= limits.MAX_START_S:
            raise InputError(f"{quoted(duration)} is out of range. Give more than 0, and up to ten years.")
    own = source.segment if isinstance(source, JobTrace) else 0
    segments = np.minimum(np.where(own, own, segment), source.gpus)
    fits = np.array(list(map(allocator.can_ever_hold, source.gpus.tolist(), segments.tolist())))
    if not fits.any():
        advice = "Add racks, or shrink the segments" if segments.any() else "Add racks"
        raise NoAnswerError(
            f"no job can ever run: the smallest has {source.gpus.min():,} GPUs, and the cluster "
            f"{allocator.usable.bit_count():,}. {advice}."
        )
    if isinstance(source, JobMix):
        fitting = JobMix(source.gpus[fits], source.jobs[fits], source.mean_duration_s[fits])
        assert load
        trace = mix.draw_jobs(fitting, allocator.gpus, load, span_s, seed)
        others = enumerate(mix.too_large(source, fits, len(trace.ids)).tolist(), start=len(trace.ids))
        return replace(trace, segment=np.minimum(trace.gpus, segment)), [(str(n), gpus) for n, gpus in others]
    trace = replace(source, segment=segments)
    if load is None:
        trace = trace.only(np.flatnonzero(trace.submit_s - trace.submit_s[fits][0] <= span_s))
    else:
        trace = mix.scaled_to(trace, fits, allocator.gpus, load, span_s)
    fits = fits[: len(trace.ids)]
    left_out = trace.only(np.flatnonzero(~fits))
    return trace.only(np.flatnonzero(fits)), list(zip(left_out.ids, left_out.gpus.tolist(), strict=True))


def _load(given: Any) -> float | None:
    if given is None:
        return None
    text = str(given).strip()
    load = parse_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 1e-4 <= load <= (_MOST_LOAD if text.endswith("%") else 5):
        raise InputError(f"{quoted(given)} is out of range. Give a share of the GPUs' time, such as 90%.")
    return load


def _reference(scenario: Scenario, own: Timings) -> ReferenceTimings:
    """A job that the recorded cluster is too small to place well is timed on as many racks as it needs."""
    recorded, racks = as_recorded(scenario), own.cluster.racks
    if recorded.cluster.written() == scenario.cluster.written():
        return lambda _: own

    @cache
    def on(racks: int | None) -> Timings:
        cluster = recorded.with_cluster({"racks": racks} if racks else None).build_cluster()
        return Timings(Planner(cluster, own.planner.sharing, own.planner.tolerance), exact=True)

    def for_size(gpus: int) -> Timings:
        written = on(None).cluster
        if gpus <= written.gpus:
            return on(None)
        return on(max(racks, -(-own.cluster.gpus * written.racks // written.gpus)))

    return cache(for_size)


def _failing_parts(cluster: Cluster, table: ResilienceTable, span_s: float) -> list[FailingParts]:
    found = {}
    for rate in table.rates():
        try:
            found[rate.kind] = rate.kind.parts_of(cluster)
        except InputError:
            if table.part:
                raise
    kinds = []
    for rate in table.rates_of({kind: (len(parts), len(parts.gpus)) for kind, parts in found.items()}):
        if kind := failing_parts(cluster, found[rate.kind], rate, table.repair, drains=True):
            kinds.append(kind)
        elif table.part:
            note(f"Failures of {quoted(rate.kind.name)} stop no job, so the queue leaves them out.")
    check_failure_count(kinds, span_s)
    return kinds


def _give_checkpoints(
    planner: Planner,
    table: ResilienceTable,
    kinds: Sequence[FailingParts],
    tenants: Sequence[Tenant],
    crowd: Crowd | None,
    span_s: float,
) -> None:
    cluster = planner.cluster
    rack_gpus = int(np.bincount(cluster.domain).max())

    @cache
    def stops_per_s(gpus: int) -> float:
        return sum(kind.stops_per_s(np.arange(cluster.gpus) < gpus, gpus > rack_gpus) for kind in kinds)

    likes = [(crowd.template_of[tenant].job if crowd else None, tenant.gpus) for tenant in tenants]
    copies = defaultdict[tuple[Job | None, int], float](float)
    for like, tenant in zip(likes, tenants, strict=True):
        # Even a checkpoint of half a second is not worth writing sooner than this.
        interval_s = table.checkpoint_interval or max(stops_per_s(tenant.gpus), 1e-30) ** -0.5
        if tenant.duration_s > interval_s:
            copies[like] += tenant.duration_s / span_s
    savers = {like: Saver(*like, stops_per_s(like[1]), copies[like]) for like in dict.fromkeys(likes)}
    planned = dict(zip(savers, plan_checkpoints(planner, table, list(savers.values()), span_s), strict=True))
    for like, tenant in zip(likes, tenants, strict=True):
        tenant.checkpointing = planned[like][0]
        tenant.limit_s = max(tenant.limit_s, tenant.time_left_s())
