"""Run a service that was found on a part of a large site as a job on all of it."""

from dataclasses import replace

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import in_order
from rackfabric.engine.driver import DrivenJob
from rackfabric.engine.timeline import DrivenOutcome
from rackfabric.jobs.job import JobSite
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.service import Service, ServiceRun


def serve_as_copies(job: DrivenJob, part: Service, load: RequestLoad, site: JobSite) -> None:
    """Give the job the figures of copies of `part`, unless a timed fault or another job slows it.

    Only a run on all the GPUs can tell whether one does. If so, that run gives the figures.
    """

    def serve_part(own_job: DrivenJob) -> None:
        def finish(outcome: DrivenOutcome) -> None:
            figures = outcome.figures.replicated(len(site.gpus))
            used = [*outcome.approximations, "replicated"]
            own_job.finish(outcome._replace(figures=figures, approximations=in_order(used)))

        ServiceRun(own_job, part, load, finish)

    part_gpus = part.deployment.site.gpus
    if not (site.other_jobs_gpus or site.faults) and np.array_equal(part_gpus, site.gpus[: len(part_gpus)]):
        serve_part(job)
        return
    with progress.watched_by(None):
        copies = part.driven_alone(serve_part)
    whole, whole_load = _grown(part, load, site)
    copies_end_s = job.now_s + copies.time_s

    def finish_as_copies() -> None:
        if not job.has_left:
            job.finish(copies.result)

    def at_end_of_copies() -> None:
        if not run.is_slowed:
            finish_as_copies()

    def at_end_of_whole(outcome: DrivenOutcome) -> None:
        if not run.is_slowed:
            job.at(max(copies_end_s, job.now_s), finish_as_copies)
            return
        # Alone, the job has the copies' time. Its slowdown must not count the gap between the two ways.
        with progress.watched_by(None):
            slowdown = outcome.request_s / whole.run_alone(whole_load)[1].request_s
        job.finish(outcome._replace(request_s=slowdown * copies.compared_s))

    run = ServiceRun(job, whole, whole_load, at_end_of_whole)
    job.at(copies_end_s, at_end_of_copies)


def _grown(part: Service, load: RequestLoad, site: JobSite) -> tuple[Service, RequestLoad]:
    """Return the service with its pools and its load grown to the whole site, with the site to itself."""
    deployment, options = part.deployment, part.options
    times = len(site.gpus) / len(deployment.site.gpus)
    if deployment.has_prefill_pool:
        group_gpus = deployment.prefill.layout.group_gpus * deployment.prefill.layout.pp
        groups = round((options["prefill_gpus"] or 0) * times / group_gpus)
        options = {**options, "prefill_gpus": groups * group_gpus}
    load = replace(
        load, concurrency=round(load.concurrency * times), settling_requests=round(load.count * times)
    )
    return Service(replace(deployment.site, gpus=site.gpus), deployment.decode.shape, options, load), load
