"""A language model's training as the workload of a job."""

from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import ClassVar, Unpack

from rackfabric.base.arrays import Ints
from rackfabric.base.options import checked, takes_options
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.models import ModelSource, read_model
from rackfabric.workloads.options import TrainJobOptions, TrainOptions
from rackfabric.workloads.training.defaults import USUAL_TP, choose_layout, gives_parallelism, with_defaults
from rackfabric.workloads.training.search import best_layout
from rackfabric.workloads.training.step import TrainingStep


@takes_options
class Training:
    """One training step of a language model, as the `workload` of a `Job`.

    Parameters
    ----------
    model
        A shipped name, the path of a Hugging Face config.json, or a dict of a config's keys.
    **options
        The layout, as for `train`, and `search`.

    Examples
    --------
    >>> from rackfabric import Job, load_cluster, simulate
    >>> job = Job("pretrain", workload=Training("llama-3.1-70b", tp=8))
    >>> simulate(load_cluster(), [job]).jobs[0].figures["dp"]
    9
    """

    kind: ClassVar[str] = "train"

    def __init__(self, model: ModelSource, **options: Unpack[TrainJobOptions]) -> None:
        self._options, self._shape = checked(TrainOptions, options), read_model(model)
        self._searches = checked(TrainJobOptions, options)["search"]

    def group_sizes(self, ranks: int) -> Sequence[int]:
        if gives_parallelism(self._options):
            return with_defaults(self._options, self._shape, ranks).group_sizes
        return (gcd(ranks, USUAL_TP),)  # The layout is then chosen to suit the placement.

    def on(self, cluster: Cluster, gpus: Ints) -> TrainingStep:
        layout = choose_layout(cluster, gpus, self._shape, self._options)
        return TrainingStep(cluster, gpus, self._shape, layout, len(gpus))

    def placed_on(self, site: JobSite) -> PlacedJob:
        step = self._best_on(site) if self._searches else self.on(site.cluster, site.gpus)
        return step.placed_on(site)

    def _best_on(self, site: JobSite) -> TrainingStep:
        """Return the layout that is fastest with the cluster to itself. It may leave some GPUs idle."""
        cluster = site.cluster
        working = site.gpus[cluster.compute_health[site.gpus] > 0]
        place = partial(aligned_gpus, cluster, working)
        layout = best_layout(Planner(cluster, site.sharing), self._shape, self._options, site.gpus, place)
        return TrainingStep(
            cluster, place(layout.gpus, layout.group_sizes), self._shape, layout, len(site.gpus)
        )
