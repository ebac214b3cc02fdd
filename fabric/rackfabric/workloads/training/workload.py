"""A language model's training as the workload of a job."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import gcd
from typing import ClassVar, Unpack

import numpy as np

from rackfabric.base.arrays import Ints, expand
from rackfabric.base.errors import NoAnswerError
from rackfabric.base.options import checked, takes_options
from rackfabric.engine.planning.planner import Planner
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.job import JobSite
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster
from rackfabric.workloads.llm.models import ModelSource, read_model
from rackfabric.workloads.llm.parallelism import USUAL_TP
from rackfabric.workloads.llm.shape import ModelShape
from rackfabric.workloads.options import TrainJobOptions, TrainOptions
from rackfabric.workloads.training.candidates import Candidates, most_interleave
from rackfabric.workloads.training.layout import (
    TrainLayout,
    check_layout,
    given_layout,
    gives_parallelism,
    is_valid,
    megatron_objection,
)
from rackfabric.workloads.training.memory import checkpoint_bytes, fits_in_hbm, peak_memory
from rackfabric.workloads.training.recompute import with_least_recompute
from rackfabric.workloads.training.search import best_layout
from rackfabric.workloads.training.stages import training_roofline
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

    @property
    def checkpoint_bytes(self) -> float:
        return checkpoint_bytes(self._shape.parameters)

    def group_sizes(self, ranks: int) -> Sequence[int]:
        if gives_parallelism(self._options):
            return given_layout(self._options, self._shape, ranks).group_sizes
        return (gcd(ranks, USUAL_TP),)  # The layout is then chosen to suit the placement.

    def placed_on(self, site: JobSite) -> PlacedJob:
        return self.on(site.cluster, site.gpus).placed_on(site)

    def on(self, cluster: Cluster, offered: Ints) -> TrainingStep:
        """Return the step in its layout. One that is searched for may leave some of the GPUs idle."""
        shape, options = self._shape, self._options
        if self._searches:
            layout = best_layout(Planner(cluster), shape, options, offered, partial(_among, cluster, offered))
        elif gives_parallelism(options):
            layout = _completed(cluster, shape, given_layout(options, shape, len(offered)), options)
        else:
            layout = _default_layout(cluster.without_faults(), shape, options, offered)
        gpus = _among(cluster, offered, layout.gpus, layout.group_sizes)
        return TrainingStep(cluster, gpus, shape, layout, len(offered))


def _among(cluster: Cluster, offered: Ints, count: int, group_sizes: Sequence[int]) -> Ints:
    """Return the GPUs for so many ranks. With too few that work, the run says which are dead."""
    working = offered[cluster.compute_health[offered] > 0]
    return aligned_gpus(cluster, working if count <= len(working) else offered, count, group_sizes)


def _completed(
    cluster: Cluster, shape: ModelShape, layout: TrainLayout, options: TrainOptions
) -> TrainLayout:
    """Return the checked layout, with its interleave and its recomputation chosen if they were left out."""
    roofline = training_roofline(cluster, shape, layout)
    check_layout(shape, layout)
    # Interleaving keeps more activations, so it is dropped if the layout fits only without it.
    candidates = [layout] if options["interleave"] else [_interleaved(shape, layout), layout]
    candidates = [with_least_recompute(shape, candidate, roofline, options) for candidate in candidates]
    return next((one for one in candidates if fits_in_hbm(shape, one, roofline)), candidates[0])


def _interleaved(shape: ModelShape, layout: TrainLayout) -> TrainLayout:
    """Return the layout with the most chunks that divide a stage's layers, and that Megatron-LM accepts."""
    for interleave in range(most_interleave(layout.pp), 1, -1):
        candidate = replace(layout, interleave=interleave)
        is_even = layout.stage_layers(shape) % interleave == 0
        if is_even and is_valid(shape, candidate) and not megatron_objection(candidate):
            return candidate
    return layout


def _default_layout(healthy: Cluster, shape: ModelShape, options: TrainOptions, offered: Ints) -> TrainLayout:
    """Return the best layout on a healthy cluster, so that a fault shows its cost and not another layout.

    It is found on the first GPUs of the job's domains, and so serves every trial of a study of failures.
    """
    in_domains = np.bincount(healthy.domain[offered], minlength=int(healthy.domain.max()) + 1)

    def search() -> TrainLayout:
        by_domain = np.argsort(healthy.domain, kind="stable")
        domain, place = expand(np.bincount(healthy.domain))
        gpus = np.sort(by_domain[place < in_domains[domain]])
        try:
            return best_layout(Planner(healthy), shape, options, gpus, partial(_among, healthy, gpus))
        except NoAnswerError:
            return _smallest_layout(healthy, shape, options, gpus)

    settings = repr(healthy.settings), healthy.ideal, healthy.seed
    return healthy.wiring.shared(("layout", shape, *options.items(), *settings, in_domains.tobytes()), search)


def _smallest_layout(cluster: Cluster, shape: ModelShape, options: TrainOptions, gpus: Ints) -> TrainLayout:
    """Return the layout that comes closest to fitting. If none is valid, raise the simplest one's error."""
    candidates = Candidates(cluster, shape, options, gpus, len(gpus))
    layouts = (
        candidates.sized(group, pp, count)
        for group in candidates.groups()
        if group.cp == 1 and group.micro_batch == candidates.base.micro_batch and group.tp <= USUAL_TP
        for pp, count, _ in np.transpose(candidates.sizes(group)).tolist()
        if count == candidates.most_gpus
    )
    smallest = min(
        (layout for layout in layouts if is_valid(shape, layout)),
        key=lambda layout: peak_memory(shape, layout, candidates.roofline).total,
        default=candidates.base,
    )
    return _completed(cluster, shape, smallest, options)
