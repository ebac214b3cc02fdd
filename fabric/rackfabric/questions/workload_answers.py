"""What the answers about training, serving and replay have in common."""

from collections.abc import Container
from dataclasses import asdict, replace

from rackfabric.base.units import format_time
from rackfabric.engine.timeline import Timeline
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.details.run import RunDetails
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer
from rackfabric.view.detail import Detail
from rackfabric.view.words import band_in_words
from rackfabric.workloads.results import ModelResult

_RUN_CHARTS = ("timeline", "links", "flows")
NO_DETAIL = Detail()


def wants_timeline(detail: Detail) -> bool:
    return detail.files or any(map(detail.wants, _RUN_CHARTS))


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


def model_answer(result: ModelResult, cluster: Cluster, detail: Detail) -> Answer:
    """Return an answer with a model's data and warnings. The caller adds its words, tables and charts."""
    return Answer(
        title="",
        finding=[],
        data={key: value for key, value in asdict(result).items() if key not in ("warnings", "errors")},
        rows=result.rows,
        tables=[],
        clusters=[summary_of(cluster, detail)],
        warnings=[*result.warnings, *efficiency_notes(cluster)],
    )


def time_with_band(time_s: float, low_s: float, high_s: float) -> str:
    """Return "2 ms (likely 1.5 ms to 3 ms)", or only the time if it has no error band."""
    band = band_in_words(low_s, high_s)
    return format_time(time_s) + (f" (likely {band})" if band else "")


def efficiency_notes(cluster: Cluster) -> list[str]:
    """Return a note if the GPU's compute efficiency is neither fitted nor the user's own."""
    figure = cluster.topology.figures.get("gpu.matmul_efficiency")
    is_in_caveat = "compute efficiency" in cluster.settings.caveat  # The answer says that already.
    if cluster.ideal or is_in_caveat or (figure and figure.status in ("fitted", "user")):
        return []
    gpu = cluster.settings.gpu
    return [
        f"Compute efficiency is assumed for the {gpu.name}, not fitted: "
        f"gpu.matmul_efficiency is {gpu.matmul_efficiency:g}."
    ]
