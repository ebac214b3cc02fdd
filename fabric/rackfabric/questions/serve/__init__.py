"""`serve`: time a language model's inference, with the cluster to itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from rackfabric.base.options import BenchOptions, PlotOptions, pick, takes_options
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.job import JobSite
from rackfabric.questions.serve.fixed_batch import fixed_batch_answer
from rackfabric.questions.serve.under_load import under_load_answer
from rackfabric.questions.workload_answers import wants_timeline, with_run_details
from rackfabric.topology.cluster import Cluster, as_cluster
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.workloads.llm.models import ModelSource
from rackfabric.workloads.options import LoadOptions, ServeOptions
from rackfabric.workloads.serving.fixed_batch import FixedBatch, ServeResult
from rackfabric.workloads.serving.requests import RequestsResult
from rackfabric.workloads.serving.workload import Serving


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
    return serve_with_answer(cluster, model, options, Detail.for_python(options["all_plots"], cluster.gpus))


def serve_with_answer(
    cluster: Cluster, model: ModelSource, options: Mapping[str, Any], detail: Detail
) -> ServeResult | RequestsResult:
    arguments = pick(_ServeArguments, options)
    planner = Planner(cluster, arguments["sharing"], arguments["tolerance"])
    serving = Serving(model, **pick(ServeOptions, arguments), **pick(LoadOptions, arguments), tokens=1)
    site = JobSite(cluster, cluster.spread_ranks(arguments["ranks"]), sharing=planner.sharing)
    unused_gpus = cluster.gpus - len(site.gpus)

    def run(load: FixedBatch, detailed: bool = False) -> Timeline:
        return run_jobs(planner, [replace(load.job(), name=serving.kind)], detailed=detailed)

    result: ServeResult | RequestsResult
    if serving.load:
        service, _, served = serving.serve_alone(site, with_curve=True)
        result = replace(served, idle_gpus=served.idle_gpus + unused_gpus)
        answer = under_load_answer(result, cluster, detail)
        at_mean_batch = FixedBatch(service.deployment, max(round(served.mean_batch), 1))
        timeline = run(at_mean_batch, detailed=True) if wants_timeline(detail) else None
    else:
        fixed = serving.fixed_batch(site)
        timeline = run(fixed, wants_timeline(detail))
        curve = tuple(run(point).jobs[0].summary() for point in fixed.curve())
        at_own_batch: ServeResult = timeline.jobs[0].summary()
        result = replace(at_own_batch, curve=curve, idle_gpus=at_own_batch.idle_gpus + unused_gpus)
        answer = fixed_batch_answer(result, cluster, detail)
    answer = with_run_details(answer, cluster, timeline, detail)
    return with_answer(result, replace(answer, inputs={"model": result.model, **arguments}))
