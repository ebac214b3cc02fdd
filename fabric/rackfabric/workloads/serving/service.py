"""A deployment that serves requests as a job on the engine's clock, among faults and other jobs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import inf

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import NoAnswerError
from rackfabric.engine.driver import Conditions, DrivenJob
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs, run_under
from rackfabric.engine.timeline import DrivenOutcome, JobRun, Timeline
from rackfabric.formats.requests import Requests
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.workloads.llm.passes import TaskWriter
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import ServeOptions
from rackfabric.workloads.serving.deployment import Deployment
from rackfabric.workloads.serving.load import RequestLoad
from rackfabric.workloads.serving.request_times import RequestTimes
from rackfabric.workloads.serving.requests import RequestsResult, requests_result
from rackfabric.workloads.serving.scheduler import PoolLimits, RequestScheduler
from rackfabric.workloads.serving.settling import requests_to_settle
from rackfabric.workloads.serving.standing_load import StandingLoad, sample_of_work
from rackfabric.workloads.serving.step_times import StepTimes


class Service:
    """A model on an undisturbed site. Its step times are kept from one load to the next."""

    def __init__(
        self,
        site: JobSite,
        shape: ModelShape,
        options: ServeOptions,
        load: RequestLoad,
        planner: Planner | None = None,
    ) -> None:
        self.options, self._load = options, load
        if load.trace:
            options = {**options, "context": round(float(load.trace.input_tokens.mean()))}
        self.deployment = Deployment.of(site, shape, options)
        self.conditions = Conditions(planner or Planner(site.cluster, site.sharing))
        steps = {pool: StepTimes(self.deployment, pool, self.conditions) for pool in self.deployment.sets}
        self.prefill_steps, self.decode_steps = steps[self.deployment.prefill], steps[self.deployment.decode]

    def on(self, cluster: Cluster) -> "Service":
        """Return the same layout on the same GPUs, with other faults or other software."""
        site, decode = replace(self.deployment.site, cluster=cluster), self.deployment.decode
        held: ServeOptions = {**self.options, "tp": decode.layout.tp, "ep": decode.layout.ep}
        return Service(site, decode.shape, held, self._load)

    def serve_alone(self, load: RequestLoad) -> tuple[RequestLoad, RequestsResult]:
        """Serve a load with the cluster to itself. Also return the load, lengthened until it settled."""
        while True:
            requests, served = self.run_alone(load)
            if not (count := requests_to_settle(load, requests, served)):
                return load, self.result(load, requests, served)
            load = replace(load, settling_requests=count)

    def run_alone(self, load: RequestLoad) -> tuple[Requests, RequestTimes]:
        """Serve a load's requests once, whether or not they settle."""
        requests = self.requests_of(load)
        return requests, self.driven_alone(lambda job: self.start(job, load, requests, job.finish)).result

    def driven_alone(self, drive: Callable[[DrivenJob], object]) -> JobRun:
        """Run a driver as the only job on this service's GPUs."""
        job = replace(self.deployment.job(TaskWriter([])), driver=drive)
        return run_jobs(self.conditions.planner, [job]).jobs[0]

    def requests_of(self, load: RequestLoad) -> Requests:
        return load.generate(self.deployment.decode.layout.context, self.deployment.site.cluster.seed)

    def start(
        self, job: DrivenJob, load: RequestLoad, requests: Requests, when_done: Callable[[RequestTimes], None]
    ) -> RequestScheduler:
        deployment, decode = self.deployment, self.deployment.decode
        sizes = (
            self._cache_bytes(requests.input_tokens),
            self._cache_bytes(requests.input_tokens + requests.output_tokens),
        )
        room_bytes, replicas = decode.cache_room_bytes, decode.layout.ep
        decoding = _pool(self.decode_steps, load)._replace(
            most_sequences=(self.options["batch"] or inf) * replicas,
            cache_bytes=room_bytes * replicas if sizes[1].max() <= room_bytes else inf,
        )
        prefilling = _pool(self.prefill_steps, load) if deployment.has_prefill_pool else None
        cost_s = load.cost_s(deployment.site.cluster.ideal, decode.layout.engine)
        scheduler = RequestScheduler(job, decoding, prefilling, requests, sizes, cost_s, load.concurrency)
        scheduler.start(load.count, load.starts_warm, when_done)
        return scheduler

    def _cache_bytes(self, tokens: Ints) -> Floats:
        lengths, place = np.unique(tokens, return_inverse=True)
        return np.array(list(map(self.deployment.decode.cache_bytes, lengths.tolist())))[place]

    @property
    def approximations(self) -> set[Approximation]:
        return self.prefill_steps.approximations | self.decode_steps.approximations

    def result(
        self, load: RequestLoad, requests: Requests, served: RequestTimes, slowed_s: float = inf
    ) -> RequestsResult:
        result = requests_result(self.deployment, self.decode_steps, load, requests, served, slowed_s)
        return replace(result, approximations=tuple(in_order(self.approximations)))


def _pool(steps: StepTimes, load: RequestLoad) -> PoolLimits:
    layout = steps.pool.layout
    return PoolLimits(
        steps, layout.ep, load.chunk_tokens, drafts=layout.draft_tokens, tokens_a_step=layout.tokens_a_step
    )


class ServiceRun:
    """One run of a service among others. It times its steps again whenever faults or neighbours change.

    `when_done` gets the outcome once the last request has ended.
    """

    def __init__(
        self, job: DrivenJob, service: Service, load: RequestLoad, when_done: Callable[[DrivenOutcome], None]
    ) -> None:
        self._job, self._service, self._load, self._requests = job, service, load, service.requests_of(load)
        self._start_s, self._when_done = job.now_s, when_done
        self._changes: list[tuple[float, Conditions]] = []  # each at a time from the job's start
        self._split, self._times = cache(self._split_by), cache(self._times_under)
        self._cuts: dict[Conditions, NoAnswerError] = {}
        job.declare(self._approximations)
        self._scheduler = service.start(job, load, self._requests, self._finish)
        self._follow(job.conditions())
        job.on_change(self._follow)
        StandingLoad(job, self._scheduler, lambda: self._deployment_under(self._changes[-1][1]))

    @property
    def slowed_s(self) -> float:
        """When a fault or a neighbour first slowed some work, counted from the start; inf if none has."""
        return next((from_s for from_s, conditions in self._changes if self._slowed(conditions)), inf)

    @property
    def is_slowed(self) -> bool:
        return self.slowed_s < inf

    def _slowed(self, conditions: Conditions) -> list[StepTimes]:
        return [times for times in self._times(conditions) if times.is_slowed]

    def _approximations(self) -> list[Approximation]:
        used = self._service.approximations
        for conditions in {conditions for _, conditions in self._changes}:
            for times in self._slowed(conditions):
                used |= times.approximations
                if conditions.neighbours:
                    used.add("standing-load")
        return in_order(used)

    def _follow(self, conditions: Conditions) -> None:
        self._changes.append((self._job.now_s - self._start_s, conditions))
        self._scheduler.change_times(*self._times(conditions))
        if conditions in self._cuts:
            self._when_cut(self._cuts[conditions])

    def _when_cut(self, error: NoAnswerError) -> None:
        self._cuts[self._changes[-1][1]] = error
        if not self._job.faults_will_change:
            self._job.stop(error)

    def _deployment_under(self, conditions: Conditions) -> Deployment:
        permanent = self._service.deployment.site.cluster.faults
        timed = [fault for fault in conditions.faults if fault not in permanent]
        neighbours = sorted({column.job for column in conditions.neighbours}, key=lambda job: job.name)
        return self._split(tuple(timed), tuple(neighbours))

    def _split_by(self, faults: tuple[Fault, ...], neighbours: tuple[PlacedJob, ...]) -> Deployment:
        deployment = self._service.deployment
        if not (faults or neighbours):
            return deployment
        site = replace(deployment.site, faults=faults, other_jobs_gpus=[job.gpus for job in neighbours])
        return replace(deployment, site=site)

    def _times_under(self, conditions: Conditions) -> tuple[StepTimes, StepTimes]:
        service, deployment = self._service, self._deployment_under(conditions)
        if deployment is service.deployment:
            return service.prefill_steps, service.decode_steps
        times = cache(lambda usual: StepTimes(deployment, usual.pool, conditions, usual, self._when_cut))
        return times(service.prefill_steps), times(service.decode_steps)

    def _finish(self, served: RequestTimes) -> None:
        service, decode = self._service, self._service.deployment.decode
        lasted_s: dict[Conditions, float] = defaultdict(float)
        ends_s = [*(time_s for time_s, _ in self._changes[1:]), self._job.now_s - self._start_s]
        for (from_s, conditions), to_s in zip(self._changes, ends_s, strict=True):
            is_usual = not self._slowed(conditions) or conditions in self._cuts
            lasted_s[service.conditions if is_usual else conditions] += to_s - from_s
        result = service.result(self._load, self._requests, served, self.slowed_s)
        result = replace(result, approximations=tuple(self._approximations()))
        cache_bytes = served.fullest_cache * max(decode.cache_room_bytes, 0.0)
        outcome = DrivenOutcome(
            result,
            served.request_s,
            self._run_sample(max(lasted_s, key=lasted_s.__getitem__), result),
            decode.weight_bytes + cache_bytes,
        )
        self._when_done(outcome)

    def _run_sample(self, conditions: Conditions, result: RequestsResult) -> Timeline:
        batch, context = max(result.mean_batch, 1.0), result.input_tokens + result.output_tokens / 2
        sample = sample_of_work(self._deployment_under(conditions), self._scheduler, batch, context)
        with progress.watched_by(None):
            return run_under(conditions, sample)
