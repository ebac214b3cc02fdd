"""Time a language model with the cluster to itself: a training step, its best layouts, and serving."""

from dataclasses import replace
from functools import cache, partial
from typing import Any, Unpack

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.base.options.common import BenchOptions
from rackfabric.base.options.declare import checked, pick, takes_options
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.job import Job, Site, Workload
from rackfabric.jobs.placement import gpus_alone
from rackfabric.questions.simulate import RunSource
from rackfabric.results import with_source
from rackfabric.topology.cluster import Cluster, ClusterRecipe
from rackfabric.workloads.llm.models import ModelSource, read_model
from rackfabric.workloads.llm.options import (
    LoadOptions,
    PlacementOptions,
    SearchOptions,
    ServeOptions,
    TrainOptions,
)
from rackfabric.workloads.serving.requests import RequestsResult
from rackfabric.workloads.serving.result import ServeResult
from rackfabric.workloads.serving.workload import Serving
from rackfabric.workloads.training.result import TrainResult
from rackfabric.workloads.training.search import SearchResult, rank_layouts
from rackfabric.workloads.training.workload import Training


class _TrainArguments(TrainOptions, PlacementOptions, BenchOptions):
    pass


class _SearchArguments(_TrainArguments, SearchOptions):
    pass


class _ServeArguments(ServeOptions, LoadOptions, BenchOptions):
    pass


@takes_options
def train(cluster: Cluster, model: ModelSource, **options: Unpack[_TrainArguments]) -> TrainResult:
    """Simulate one training step of a language model.

    If none of `tp`, `pp`, `cp` and `ep` is given, the model is split just enough to fit. Otherwise those
    left out are 1. Data parallelism is the GPUs / (tp x pp x cp).

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        The layout, and `ranks`, `placement`, `sharing` and `tolerance`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> train(load_cluster("helios"), "llama-3.1-70b", tp=4, pp=2).dp
    9
    """
    planner = Planner(cluster, options["sharing"], options["tolerance"])
    training, ranks = Training(model, **pick(TrainOptions, options)), options["ranks"]
    placement = checked(PlacementOptions, options)["placement"]
    if placement and ranks is None:
        raise InputError("placement says which GPUs a number of ranks takes. Give ranks too.")
    sizes = training.group_sizes(len(cluster.spread_ranks(ranks)))
    gpus = gpus_alone(cluster, ranks, placement or "aligned", sizes)
    step = replace(training.on(cluster, gpus), offered_gpus=cluster.gpus)
    result: TrainResult = _summary(planner, gpus, step)
    return with_source(result, _source(planner, gpus, training))


@takes_options
def search_layouts(cluster: Cluster, model: ModelSource, **options: Unpack[_SearchArguments]) -> SearchResult:
    """Return the training layouts that fit in HBM, ranked by the tokens a second of the whole cluster.

    Any option of the layout that is given is held. Every layout takes the same batch, and one that leaves
    GPUs idle gets nothing from them.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`.
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        Those of `train`, and `top`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> found = search_layouts(load_cluster("helios"), "llama-3.1-70b", pp=1, cp=1, top=2)
    >>> [layout.fits for layout in found.layouts]
    [True, True]
    """
    planner, shape = Planner(cluster, options["sharing"], options["tolerance"]), read_model(model)
    held, top = checked(TrainOptions, options), checked(SearchOptions, options)["top"]
    place = cache(
        partial(gpus_alone, cluster, placement=checked(PlacementOptions, options)["placement"] or "aligned")
    )
    found = rank_layouts(
        planner, shape, held, options["ranks"], top, lambda cut: place(cut.gpus, group_sizes=cut.group_sizes)
    )
    for layout in found.layouts:
        training = Training(shape, **pick(TrainOptions, {**held, **layout.options}))
        gpus = place(layout.gpus, group_sizes=training.group_sizes(layout.gpus))
        with_source(layout, _source(planner, gpus, training))
    return with_source(found, ClusterRecipe(cluster))


@takes_options
def serve(
    cluster: Cluster, model: ModelSource, **options: Unpack[_ServeArguments]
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
        The layout, the load, and `ranks`, `sharing` and `tolerance`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> round(serve(load_cluster("helios"), "llama-3.1-70b", concurrency=100).concurrency)
    100
    >>> serve(load_cluster("helios"), "deepseek-v3", ep=64).idle_gpus
    8
    """
    planner = Planner(cluster, options["sharing"], options["tolerance"])
    serving = Serving(model, **pick(ServeOptions, options), **pick(LoadOptions, options), tokens=1)
    gpus = cluster.spread_ranks(options["ranks"])
    if serving.load:
        served, typical = serving.serve_requests(
            Site(cluster, gpus, sharing=planner.sharing), with_curve=True
        )
        idle_gpus = served.idle_gpus + cluster.gpus - len(gpus)
        return with_source(replace(served, idle_gpus=idle_gpus), _source(planner, gpus, typical))
    deployment = replace(serving.on(cluster, gpus), offered_gpus=cluster.gpus)
    result: ServeResult = _summary(planner, gpus, deployment)
    curve = tuple(_summary(planner, gpus, decoding) for decoding in deployment.curve())
    return with_source(replace(result, curve=curve), _source(planner, gpus, serving))


def _summary(planner: Planner, gpus: Ints, workload: Workload) -> Any:
    return run_alone(planner, Job(workload.kind, gpus, workload=workload)).jobs[0].summary()


def _source(planner: Planner, gpus: Ints, workload: Workload) -> RunSource:
    recipe, sharing, tolerance = ClusterRecipe(planner.cluster), planner.sharing, planner.tolerance

    def timeline() -> Timeline:
        job = Job(workload.kind, gpus, workload=workload)
        return run_alone(Planner(recipe.cluster(), sharing, tolerance), job, detailed=True)

    return RunSource(recipe, timeline)
