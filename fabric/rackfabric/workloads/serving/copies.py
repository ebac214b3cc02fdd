"""Serve on all of a large site as copies of a service that was found on a part of it.

The part is healthy and alone. What a fault or another job changes is measured between two runs on all the
GPUs, with and without it. One run would not do: its groups divide the GPUs differently from the copies',
so the slightest fault would move the figures.
"""

from dataclasses import replace

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Ints
from rackfabric.engine.driver import DrivenJob
from rackfabric.engine.timeline import DrivenOutcome
from rackfabric.jobs.job import JobSite
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.requests import RequestsResult
from rackfabric.workloads.serving.service import Service, ServiceRun


def copies_alone(part: Service, load: RequestLoad, result: RequestsResult, site: JobSite) -> RequestsResult:
    """Return the figures of copies that fill a site, with its permanent faults. `result` is the part's."""
    copies = result.replicated(len(site.gpus))
    if not site.cluster.faults:
        return copies
    healthy, whole_load = _grown(part, load, site.gpus)
    before, after = (
        whole.result(whole_load, *whole.run_alone(whole_load))
        for whole in (healthy, healthy.on(site.cluster))
    )
    return copies.changed_as(before, after)


def serve_as_copies(job: DrivenJob, part: Service, load: RequestLoad, site: JobSite, alone: JobSite) -> None:
    """Serve as a job on a site. `alone` is that site with its permanent faults, and nothing else."""

    def serve_part(own_job: DrivenJob) -> None:
        def finish(outcome: DrivenOutcome) -> None:
            _finish(own_job, outcome._replace(figures=outcome.figures.replicated(len(site.gpus))))

        ServiceRun(own_job, part, load, finish)

    part_gpus, is_damaged = part.deployment.site.gpus, bool(alone.cluster.faults)
    is_undisturbed = not (site.other_jobs_gpus or site.faults or is_damaged)
    if is_undisturbed and np.array_equal(part_gpus, site.gpus[: len(part_gpus)]):
        serve_part(job)
        return
    with progress.watched_by(None):
        copies = part.driven_alone(serve_part)
    healthy, whole_load = _grown(part, load, site.gpus)
    copies_end_s = job.now_s + copies.time_s

    def finish_as_copies() -> None:
        if not job.has_left:
            _finish(job, copies.result)

    def at_end_of_copies() -> None:
        if not (is_damaged or run.is_slowed):
            finish_as_copies()

    def at_end_of_whole(outcome: DrivenOutcome) -> None:
        if not (is_damaged or run.is_slowed):
            job.at(max(copies_end_s, job.now_s), finish_as_copies)
            return
        with progress.watched_by(None):
            requests, served = healthy.run_alone(whole_load)
        before = healthy.result(whole_load, requests, served, run.slowed_s)
        figures = copies.result.figures.changed_as(before, outcome.figures)
        request_s = copies.compared_s * outcome.request_s / served.request_s
        _finish(job, outcome._replace(figures=figures, request_s=request_s))

    run = ServiceRun(job, healthy.on(alone.cluster) if is_damaged else healthy, whole_load, at_end_of_whole)
    job.at(copies_end_s, at_end_of_copies)


def _finish(job: DrivenJob, outcome: DrivenOutcome) -> None:
    job.declare(lambda: outcome.figures.approximations)
    job.finish(outcome)


def _grown(part: Service, load: RequestLoad, gpus: Ints) -> tuple[Service, RequestLoad]:
    """Return the service with its pools and its load grown to more GPUs."""
    deployment, options = part.deployment, part.options
    times = len(gpus) / len(deployment.site.gpus)
    if deployment.has_prefill_pool:
        group_gpus = deployment.prefill.layout.pipeline_gpus
        groups = round((options["prefill_gpus"] or 0) * times / group_gpus)
        options = {**options, "prefill_gpus": groups * group_gpus}
    load = replace(
        load, concurrency=round(load.concurrency * times), settling_requests=round(load.count * times)
    )
    return Service(replace(deployment.site, gpus=gpus), deployment.decode.shape, options, load), load
