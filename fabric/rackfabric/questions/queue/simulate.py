"""Run a scenario's queue: choose its jobs, their traffic and their failures, and start the clock."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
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
from rackfabric.questions.cluster_summary import where
from rackfabric.questions.scenario.jobs import build_jobs
from rackfabric.questions.scenario.queue import as_recorded, read_queue_jobs
from rackfabric.questions.scenario.source import Scenario
from rackfabric.topology.cluster import Cluster
from rackfabric.view.words import first_few
from rackfabric.workloads.queue import mix
from rackfabric.workloads.queue.checkpoints import give_checkpoints
from rackfabric.workloads.queue.clock import Clock, Failure, History
from rackfabric.workloads.queue.crowd import Crowd
from rackfabric.workloads.queue.failures import FailureDraws, check_failure_count, failing_kinds
from rackfabric.workloads.queue.options import DEFAULTS, MIX_DURATION, MIX_LOAD, QueueOptions
from rackfabric.workloads.queue.rates import QueueFailuresTable, ResilienceTable
from rackfabric.workloads.queue.templates import Templates
from rackfabric.workloads.queue.tenant import Tenant
from rackfabric.workloads.queue.timings import ReferenceTimings, Timings, can_time_each

# A bare number over 5 is more likely a percentage that lacks its sign.
_MOST_LOAD, _MOST_BARE_LOAD = 100, 5
_MOST_SETTINGS_NAMED = 3


class UnfitJob(NamedTuple):
    """A job that can never fit."""

    id: str
    gpus: int
    fits_without_segment: bool


@dataclass(frozen=True)
class QueueRun:
    """A queue that has emptied. `ids` and `templates` go with the `tenants`, which all ran.

    `resilience` is the table that the jobs' checkpoints followed, if they wrote any. `recorded_on` names
    the cluster on which their durations hold, if they have traffic.
    """

    cluster: Cluster
    ids: Sequence[str]
    tenants: Sequence[Tenant]
    templates: Sequence[str | None]
    never_fit: Sequence[UnfitJob]
    history: History
    resilience: ResilienceTable | None
    is_mix: bool
    parts_fail: bool
    approximations: Sequence[Approximation]
    uses_shipped_templates: bool
    gain_by_placement: str | None
    recorded_on: str | None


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
        columns = (trace.gpus, trace.segment, trace.limit_s, trace.submit_s, trace.duration_s)  # as in Tenant
        tenants = [Tenant(n, *job) for n, job in enumerate(zip(*(c.tolist() for c in columns), strict=True))]

        crowd, own, recorded_on = None, None, None
        if options["traffic"] != "none":
            own = Timings(planner, exact=can_time_each(tenants, allocator))
            templates = Templates(build_jobs(scenario), cluster.gpus)
            reference = _reference(scenario, own)
            crowd = Crowd(allocator, tenants, templates, own, reference)
            recorded_on = _recorded_in_words(scenario, reference(1).cluster)
        is_mix = isinstance(source, JobMix)
        by_default = scenario.failure_rates is not None or (is_mix and crowd is not None)
        fails = options["failures"] == "random" if options["failures"] else by_default
        with located("resilience"):
            table, failures = _failures(scenario, fails, planner, tenants, crowd)
        history = History()
        Clock(allocator, str(options["policy"]), tenants, failures, crowd, history).run()
    names = [crowd.template_of[tenant].name if crowd else None for tenant in tenants]
    used = in_order(own.approximations if own else ())
    is_assumed = any(template.is_shipped for template in crowd.template_of.values()) if crowd else False
    gain = crowd.gain_by_placement() if crowd else None
    return QueueRun(
        cluster,
        trace.ids,
        tenants,
        names,
        never_fit,
        history,
        table,
        is_mix,
        fails,
        used,
        is_assumed,
        gain,
        recorded_on,
    )


def _failures(
    scenario: Scenario,
    fails: bool,
    planner: Planner,
    tenants: Sequence[Tenant],
    crowd: Crowd | None,
) -> tuple[ResilienceTable | None, Iterator[Failure]]:
    """Give the tenants their checkpoints. Return the table that these follow, if any, and the failures."""
    given, cluster = scenario.failure_rates, planner.cluster
    for key in sorted(given.model_fields_set & {"duration", "trials", "singles"}) if given else ():
        note(f"A queue does not use `{key}` of [resilience]: it runs once, until its last job ends.")
    if not fails and not (given and given.checkpoint_interval):
        if cluster.settings.storage and not (crowd and crowd.may_use_the_store):
            note("Nothing fails, so no job writes to [storage]. Add [resilience], for checkpoints.")
        return None, iter(())
    first_s = tenants[0].submit_s
    span_s = max(tenant.submit_s + tenant.duration_s for tenant in tenants) - first_s or 1.0
    table = (given or QueueFailuresTable()).model_copy(update={"duration": span_s})
    kinds = failing_kinds(cluster, table) if fails else []
    check_failure_count(kinds, span_s)
    jobs = [crowd.template_of[tenant].job if crowd else None for tenant in tenants]
    give_checkpoints(planner, table, kinds, tenants, jobs, span_s)
    failures = FailureDraws(kinds, cluster.seed).endless(first_s, span_s) if kinds else iter(())
    return table, failures


def _allocator(cluster: Cluster, options: QueueOptions) -> Allocator:
    if cluster.vpods:
        raise InputError("a queue may place a job anywhere, and vPods are isolated. Remove `vpods`.")
    rack, working = cluster.settings.rack, bit_mask(cluster.is_working)
    tray_gpus = (rack.gpus_per_tray if rack else None) or 1
    allocator = Allocator(np.bincount(cluster.domain), working, str(options["placement"]), tray_gpus)
    if (segment := options["segment"] or 0) > allocator.largest_rack:
        raise InputError(
            f"a segment of {segment:,} GPUs must lie in one {cluster.settings.domain_noun}, which has "
            f"{allocator.largest_rack:,}. Give a smaller one."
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
        advice = "Add GPUs, or shrink the segments" if segments.any() else "Add GPUs"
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
    if not 1e-4 <= load <= (_MOST_LOAD if text.endswith("%") else _MOST_BARE_LOAD):
        raise InputError(f"{quoted(given)} is out of range. Give a share of the GPUs' time, such as 90%.")
    return load


def _recorded_in_words(scenario: Scenario, recorded: Cluster) -> str:
    spec = as_recorded(scenario).cluster
    settings = [f"{key}={value}" for key, value in spec.settings.items() if key != "racks"]
    if settings:
        return f"{where(recorded)} with {first_few(settings, _MOST_SETTINGS_NAMED)}"
    # A `Cluster` carries its changed settings inside its topology.
    is_named = isinstance(spec.options.topology, str | Path)
    return f"{where(recorded)}, {'with no setting changed' if is_named else 'as it was given'}"


def _reference(scenario: Scenario, own: Timings) -> ReferenceTimings:
    """Return the timings for which a trace's durations hold: those on the cluster that it was recorded on.

    For a job that is larger than that cluster, it is given as many GPUs as the one simulated.
    """
    recorded, racks = as_recorded(scenario), own.cluster.racks
    if recorded.cluster.written() == scenario.cluster.written():
        return lambda _: own

    @cache
    def on(racks: int | None) -> Timings:
        with located("where the jobs' durations hold (`recorded_on` in [queue])"):
            cluster = recorded.with_cluster({"racks": racks} if racks else None).build_cluster()
        return Timings(Planner(cluster, own.planner.sharing, own.planner.tolerance), exact=True)

    def for_size(gpus: int) -> Timings:
        written = on(None).cluster
        if gpus <= written.gpus:
            return on(None)
        return on(max(racks, -(-own.cluster.gpus * written.racks // written.gpus)))

    return cache(for_size)
