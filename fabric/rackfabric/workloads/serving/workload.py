"""A language model's inference as the workload of a job."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from math import gcd, inf
from typing import ClassVar, Unpack

from rackfabric.base.errors import located, note
from rackfabric.base.options import checked, takes_options
from rackfabric.engine.driver import DrivenJob
from rackfabric.engine.timeline import JobRun
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.workloads.llm.models import ModelSource, read_model
from rackfabric.workloads.llm.parallelism import USUAL_TP
from rackfabric.workloads.options import DEFAULT_DECODE_STEPS, ServeJobOptions
from rackfabric.workloads.results import does_not_fit
from rackfabric.workloads.serving.copies import serve_as_copies
from rackfabric.workloads.serving.deployment import Deployment
from rackfabric.workloads.serving.fixed_batch import FixedBatch
from rackfabric.workloads.serving.load import RequestLoad, load_of
from rackfabric.workloads.serving.requests import RequestsResult
from rackfabric.workloads.serving.search import FoundService, best_service
from rackfabric.workloads.serving.service import Service, ServiceRun
from rackfabric.workloads.serving.settling import may_need_more


@takes_options
class Serving:
    """One prefill, its cache's transfer and some decode steps, as the `workload` of a `Job`.

    With a load or limits on latency, the job serves requests instead, until the last one has ended.

    Parameters
    ----------
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        The layout, as for `serve`, and `tokens`.

    Examples
    --------
    >>> from rackfabric import Job, load_cluster, simulate
    >>> job = Job("chat", workload=Serving("deepseek-v3", ep=64, tokens=4))
    >>> simulate(load_cluster(), [job]).jobs[0].figures["idle_gpus"]
    8
    """

    kind: ClassVar[str] = "serve"

    def __init__(self, model: ModelSource, **options: Unpack[ServeJobOptions]) -> None:
        self._options, self._shape = checked(ServeJobOptions, options), read_model(model)
        self.load = load_of(self._options)
        if self.load and self._options["tokens"] != DEFAULT_DECODE_STEPS:
            note("tokens is only for a fixed batch. The length of a request's answer is output_tokens.")

    def group_sizes(self, ranks: int) -> Sequence[int]:
        tp, ep = self._options["tp"], self._options["ep"]
        return (tp or 1, (tp or 1) * (ep or 1)) if tp or ep else (gcd(ranks, USUAL_TP),)

    def fixed_batch(self, site: JobSite) -> FixedBatch:
        deployment = Deployment.of(site, self._shape, self._options)
        return FixedBatch(deployment, deployment.decode.layout.batch, self._options["tokens"])

    def serve_alone(self, site: JobSite, with_curve: bool = False) -> FoundService:
        """Serve the load on an undisturbed site, or find the service that best meets its limits."""
        assert self.load
        if self.load.has_limits:
            return best_service(site, self._shape, self._options, self.load, with_curve)
        service = Service(site, self._shape, self._options, self.load)
        return FoundService(service, *service.serve_alone(self.load))

    def placed_on(self, site: JobSite) -> PlacedJob:
        if (load := self.load) is None:
            return self.fixed_batch(site).job()
        permanent = [fault for fault in site.faults if fault.is_permanent]
        alone = JobSite(
            site.cluster.with_faults(permanent) if permanent else site.cluster,
            site.gpus,
            sharing=site.sharing,
        )
        service = None if load.has_limits else Service(alone, self._shape, self._options, load)

        @cache
        def planned() -> tuple[Service, RequestLoad]:
            """Find the layout and the number of requests alone, so that no neighbour changes either."""
            if service:
                return service, service.serve_alone(load)[0] if may_need_more(load) else load
            with located("serve"):
                found = self.serve_alone(alone)
            return found.service, found.load

        def drive(job: DrivenJob) -> None:
            chosen, its_load = planned()
            if len(chosen.deployment.site.gpus) < len(site.gpus):
                serve_as_copies(job, chosen, its_load, site, alone)
            else:
                ServiceRun(job, chosen, its_load, job.finish)

        return PlacedJob(
            "",
            site.gpus,
            [],
            working_ranks=service.deployment.working_ranks if service else None,
            summarize=partial(_figures, site.cluster.settings.gpu.hbm_capacity or inf),
            driver=drive,
        )


def _figures(hbm_bytes: float, run: JobRun) -> RequestsResult:
    """Return a service's figures, with the other jobs' memory counted in `fits`."""
    result: RequestsResult = run.result.figures
    if run.others_memory_bytes and run.job.memory_bytes + run.others_memory_bytes > hbm_bytes:
        warning = does_not_fit(
            run.job.memory_bytes, run.others_memory_bytes, hbm_bytes, "Use more GPUs for it."
        )
        result = replace(result, fits=False, warnings=(warning, *result.warnings))
    return result
