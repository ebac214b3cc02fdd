"""A language model's inference as the workload of a job."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import ClassVar, Unpack

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.base.options import checked, takes_options
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.models import ModelSource, read_model
from rackfabric.workloads.options import ServeJobOptions
from rackfabric.workloads.serving.deployment import Deployment
from rackfabric.workloads.serving.layout import choose_pools
from rackfabric.workloads.serving.load import load_of
from rackfabric.workloads.serving.requests import RequestsResult, Service
from rackfabric.workloads.serving.search import best_service
from rackfabric.workloads.training.defaults import USUAL_TP


@takes_options
class Serving:
    """One prefill, its cache's transfer and some decode steps, as the `workload` of a `Job`.

    With a load or limits on latency, the job's figures are those of serving requests, and its tasks show
    one prefill and the decode steps at their mean batch.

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

    def group_sizes(self, ranks: int) -> Sequence[int]:
        tp, ep = self._options["tp"], self._options["ep"]
        return (tp or 1, (tp or 1) * (ep or 1)) if tp or ep else (gcd(ranks, USUAL_TP),)

    def on(self, cluster: Cluster, gpus: Ints) -> Deployment:
        prefill, decode = choose_pools(cluster, cluster.domain[gpus], self._shape, self._options)
        return Deployment(cluster, prefill, decode, len(gpus), self._options["tokens"])

    def serve_requests(self, site: JobSite, with_curve: bool = False) -> tuple[RequestsResult, Deployment]:
        """Return the figures under the load, and the deployment that gives them, at its mean batch."""
        assert self.load
        if not site.is_undisturbed:
            raise InputError(
                "requests are served with the cluster to themselves: no other job, and no timed fault. Put "
                "faults in [cluster], or use a fixed batch in place of the load."
            )
        if self.load.has_limits:
            service, result = best_service(site, self._shape, self._options, self.load, with_curve)
        else:
            service = Service(site, self._shape, self._options, self.load)
            result = service.serve(self.load)
        return result, replace(service.at_batch(result.mean_batch), tokens=self._options["tokens"])

    def placed_on(self, site: JobSite) -> PlacedJob:
        if self.load is None:
            return self.on(site.cluster, site.gpus).placed_on(site)
        result, deployment = self.serve_requests(site)
        return replace(deployment.placed_on(site), summarize=lambda _: result)
