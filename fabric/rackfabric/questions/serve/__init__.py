"""`serve`: time a language model's inference, with the cluster to itself."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, Unpack

from rackfabric.base.options import BenchOptions, PlotOptions, pick, takes_options
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.job import JobSite
from rackfabric.questions.gains import why_faults_help
from rackfabric.questions.serve.answer import serving_answer
from rackfabric.questions.what_if import avoided_gpus, cost_of_faults, with_other_software
from rackfabric.questions.workload_answers import wants_timeline, with_run_details
from rackfabric.topology.cluster import Cluster, as_cluster
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.workloads.llm.models import ModelSource
from rackfabric.workloads.options import LoadOptions, ServeOptions
from rackfabric.workloads.serving.deployment import Deployment
from rackfabric.workloads.serving.fixed_batch import FixedBatch, ServeResult
from rackfabric.workloads.serving.requests import RequestsResult
from rackfabric.workloads.serving.workload import Serving

_MOST_REQUESTS_SERVED_TWICE = 50_000  # Beyond this, the other software would double a long wait.
_Result = TypeVar("_Result", ServeResult, RequestsResult)


class _ServeArguments(ServeOptions, LoadOptions, BenchOptions):
    pass


class _ServeKeywords(_ServeArguments, PlotOptions):
    pass


@takes_options
def serve(
    cluster: Cluster, model: ModelSource, **options: Unpack[_ServeKeywords]
) -> ServeResult | RequestsResult:
    """Simulate a language model's inference: a prompt's prefill, its cache's transfer, and decoding.

    By default that is at a fixed batch. With `concurrency`, `arrival_rate` or `trace` it serves requests, and
    with `max_time_per_token` or `max_time_to_first_token` it finds the layout that serves the most of them.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        The layout, the load, and `ranks`, `sharing`, `tolerance` and `all_plots`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> round(serve(load_cluster("helios"), "llama-3.1-70b", concurrency=100).concurrency)
    100
    >>> serve(load_cluster("helios"), "deepseek-v3", ep=64).idle_gpus
    8
    """
    cluster = as_cluster(cluster)
    detail = Detail.for_python(options["all_plots"], cluster.gpus)
    return serve_with_answer(cluster, model, options, detail, options["all_plots"] is not False)


def serve_with_answer(
    cluster: Cluster,
    model: ModelSource,
    options: Mapping[str, Any],
    detail: Detail,
    compares_software: bool = True,
) -> ServeResult | RequestsResult:
    arguments = pick(_ServeArguments, options)
    planner = Planner(cluster, arguments["sharing"], arguments["tolerance"])
    serving = Serving(model, **pick(ServeOptions, arguments), **pick(LoadOptions, arguments))
    site = JobSite(cluster, cluster.spread_ranks(arguments["ranks"]), sharing=planner.sharing)
    unused_gpus = cluster.gpus - len(site.gpus)

    def run(load: FixedBatch, detailed: bool = False) -> Timeline:
        return run_jobs(planner, [replace(load.job(), name=serving.kind)], detailed=detailed)

    def compared(own: _Result, rerun: Callable[[Cluster], _Result], is_quick: bool = True) -> _Result:
        own = replace(own, idle_gpus=own.idle_gpus + unused_gpus)
        if cluster.faults:
            healthy = rerun(cluster.without_faults())
            own = replace(
                own,
                healthy_time_s=healthy.time_per_token_s,
                healthy_time_to_first_token_s=healthy.time_to_first_token_s,
            )
        if compares_software and is_quick and (other := with_other_software(cluster, len(site.gpus), rerun)):
            own = replace(own, other_software_time_s=other.time_per_token_s)
        return own

    result: ServeResult | RequestsResult
    if serving.load:
        found = serving.serve_alone(site, with_curve=True)
        is_quick = found.load.count <= _MOST_REQUESTS_SERVED_TWICE
        result = compared(found.result, lambda other: found.served_on(replace(site, cluster=other)), is_quick)
        fixed = FixedBatch(found.service.deployment, max(round(result.mean_batch), 1))
        timeline = run(fixed, detailed=True) if wants_timeline(detail) else None
    else:
        fixed = replace(serving.fixed_batch(site), steps=1)
        timeline = run(fixed, wants_timeline(detail))

        def fixed_on(other: Cluster) -> ServeResult:
            job = replace(fixed, deployment=fixed.deployment.on(other)).job()
            figures: ServeResult = (
                run_jobs(Planner(other, planner.sharing, planner.tolerance), [job]).jobs[0].summary()
            )
            return figures

        curve = tuple(run(point).jobs[0].summary() for point in fixed.curve())
        at_own_batch: ServeResult = timeline.jobs[0].summary()
        result = compared(replace(at_own_batch, curve=curve), fixed_on)
    answer = replace(
        with_run_details(serving_answer(result, cluster, detail), cluster, timeline, detail),
        cost_of_faults=_cost_of_faults(
            result, fixed.deployment, site, lambda: why_faults_help(cluster, run(fixed))
        ),
        inputs={"model": result.model, **arguments},
    )
    return with_answer(result, answer)


def _cost_of_faults(
    result: ServeResult | RequestsResult, deployment: Deployment, site: JobSite, why_faster: Callable[[], str]
) -> str:
    """Return what the faults cost the latency that they slow more."""
    if not (result.healthy_time_s and result.healthy_time_to_first_token_s):
        return ""
    later = "a token", result.time_per_token_s, result.healthy_time_s
    first = "the first token", result.time_to_first_token_s, result.healthy_time_to_first_token_s
    slowed = max(later, first, key=lambda times: round(times[1] / times[2], 3))
    is_copied = len(deployment.site.gpus) < len(site.gpus)
    used = site.gpus if is_copied else site.gpus[deployment.working_ranks]
    return cost_of_faults(*slowed, why_faster, avoided_gpus(site.cluster.faults, used))
