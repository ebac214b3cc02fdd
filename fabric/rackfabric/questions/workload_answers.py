"""What the answers about training, serving and replay have in common."""

from collections.abc import Container
from dataclasses import asdict, replace
from typing import Any

from rackfabric.base.arrays import Ints
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_alone
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.job import Job, Workload
from rackfabric.questions.details.run import RunDetails
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer
from rackfabric.view.detail import Detail
from rackfabric.workloads.results import WorkloadResult

_RUN_CHARTS = ("timeline", "links", "flows")
NO_DETAIL = Detail()


def wants_timeline(detail: Detail) -> bool:
    return detail.files or any(map(detail.wants, _RUN_CHARTS))


def run_workload(planner: Planner, gpus: Ints, workload: Workload, detail: Detail = NO_DETAIL) -> Timeline:
    """Run a workload with the cluster to itself."""
    return run_alone(planner, Job(workload.kind, gpus, workload=workload), detailed=wants_timeline(detail))


def with_run_details(
    answer: Answer,
    cluster: Cluster,
    timeline: Timeline | None,
    detail: Detail,
    not_drawn: Container[str] = (),
) -> Answer:
    """Add the charts and files of a run. The `timeline` may be None unless `wants_timeline(detail)`."""
    if timeline is None:
        return replace(answer, charts={**answer.charts, **dict.fromkeys(_RUN_CHARTS)})
    details = RunDetails(cluster, timeline, answer.title, detail, not_drawn)
    own_charts = {name: chart for name, chart in answer.charts.items() if chart}
    charts = detail.build({**own_charts, **details.charts()})
    return replace(answer, charts=charts, files=details.files(), load_maps=details.load_maps())


def json_data(result: WorkloadResult) -> dict[str, Any]:
    """Return a result's JSON object. Its warnings are left out, because the answer's `notes` have them."""
    return {key: value for key, value in asdict(result).items() if key not in ("warnings", "errors")}


def efficiency_notes(cluster: Cluster) -> list[str]:
    """Return a note if the GPU's compute efficiency is neither fitted nor the user's own."""
    figure = cluster.topology.figures.get("gpu.matmul_efficiency")
    if cluster.ideal or (figure and figure.status in ("fitted", "user")):
        return []
    gpu = cluster.settings.gpu
    return [
        f"Compute efficiency is assumed for the {gpu.name}, not fitted: "
        f"gpu.matmul_efficiency is {gpu.matmul_efficiency:g}."
    ]
