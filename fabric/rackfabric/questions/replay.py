"""Run a recorded job on a cluster."""

from pathlib import Path
from typing import Unpack

from rackfabric.base.options.common import EngineOptions
from rackfabric.base.options.declare import pick, takes_options
from rackfabric.engine.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.jobs.job import Job
from rackfabric.questions.simulate import RunSource
from rackfabric.results import with_source
from rackfabric.topology.cluster import Cluster, ClusterRecipe
from rackfabric.workloads.replay.options import ReplayOptions
from rackfabric.workloads.replay.workload import Replay, ReplayResult


class _ReplayArguments(ReplayOptions, EngineOptions):
    pass


@takes_options
def replay(cluster: Cluster, trace: str | Path, **options: Unpack[_ReplayArguments]) -> ReplayResult:
    """Run a recorded job on a cluster. Compute and host gaps are kept, and transfers are simulated.

    Parameters
    ----------
    cluster
        A cluster from `load_cluster`. The job takes its first GPUs.
    trace
        A PyTorch profiler trace or a Chakra trace, gzipped or not, or a folder with one for each rank.
    **options
        `compute_scale`, `host_scale`, `replicas`, `join_replicas`, `recorded_ranks`, `sharing` and
        `tolerance`.

    Examples
    --------
    >>> from rackfabric import load_cluster
    >>> replay(load_cluster("a100"), "traces/").predicted_s  # doctest: +SKIP
    """
    return replayed(cluster, Replay(trace, **pick(ReplayOptions, options)), pick(EngineOptions, options))


def replayed(cluster: Cluster, workload: Replay, options: EngineOptions) -> ReplayResult:
    timeline = run_alone(
        Planner(cluster, options["sharing"], options["tolerance"]), Job("replay", workload=workload)
    )
    result: ReplayResult = timeline.jobs[0].summary()
    return with_source(result, RunSource(ClusterRecipe(cluster), lambda: timeline))
