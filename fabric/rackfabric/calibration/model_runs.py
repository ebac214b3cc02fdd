"""Predict measured training and serving runs, and score the predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from math import ceil, floor, log2
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import InputError, located
from rackfabric.base.options import checked
from rackfabric.calibration.predict import PredictOptions, with_software
from rackfabric.calibration.table import TRAINING, MeasuredRun, read_runs
from rackfabric.jobs.job import JobSite
from rackfabric.library.band import band_factors
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.train import train_step
from rackfabric.topology.cluster import Cluster, load_cluster
from rackfabric.topology.presets import Topology
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Axis, Chart, Panel, Points, Rule
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.style import series_style
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, shortened
from rackfabric.workloads.options import ServeJobOptions
from rackfabric.workloads.serving.load import RequestLoad, load_of
from rackfabric.workloads.serving.replicas import cache_room_bytes, sequence_cache_bytes
from rackfabric.workloads.serving.service import Service

# A closed benchmark sends about ten times its concurrency in requests. Large ones settle in fewer rounds.
_MOST_ROUNDS, _FEWEST_ROUNDS, _ENOUGH_REQUESTS = 10, 3, 4000
# What a replica takes at once, in a run that was pushed to its highest throughput.
_FULL_BATCH, _FULL_PREFILL_TOKENS = 1024, 16_384

# The measured figures by their columns, the most telling first: each one's name in prose, and its unit.
_FIGURE_WORDS = {
    "step_time_s": ("step time", "(s)"),
    "tpot_s": ("time per token", "(s)"),
    "output_tokens_per_s_per_gpu": ("tokens a second", "a GPU"),
    "ttft_s": ("time to first token", "(s)"),
    "input_tokens_per_s_per_gpu": ("prefill tokens a second", "a GPU"),
    "peak_memory_bytes": ("peak memory", "(GB)"),
    "ttft_median_s": ("median time to first token", "(s)"),
    "e2e_s": ("time for a request", "(s)"),
}
_SPEED_FIGURES = ("step_time_s", "tpot_s", "output_tokens_per_s_per_gpu")
_HEADLINE_FIGURES = (*_SPEED_FIGURES, "ttft_s")
_WORST_POINTS_SHOWN, _MOST_FIGURES_DRAWN = 8, 3


@dataclass(frozen=True)
class ModelPoint:
    """One measured `figure`, by its column's name. `error` is predicted / measured - 1.

    `low` and `high` are the ends of the error band, or None for a figure that has no band.
    """

    run_id: str
    system: str
    model: str
    has_experts: bool
    figure: str
    measured: float
    predicted: float
    error: float
    low: float | None
    high: float | None
    fits: bool


@dataclass(frozen=True)
class ModelScore:
    """The median and the 90th percentile of |error|, and the median error with its sign."""

    figure: str
    models: str
    runs: int
    median_error: float
    p90_error: float
    median_bias: float


@dataclass(frozen=True)
class ModelValidation(Result):
    """The predictions for a table of training or serving runs. `points` are in the table's order."""

    kind: str
    points: list[ModelPoint]

    @property
    def scores(self) -> list[ModelScore]:
        errors: dict[tuple[str, str], list[float]] = {}
        for point in self.points:
            models = "all"
            if self.kind == TRAINING:
                models = "with experts" if point.has_experts else "dense"
            errors.setdefault((point.figure, models), []).append(point.error)
        found = []
        for (figure, models), own in errors.items():
            median, p90 = np.percentile(np.abs(own), [50, 90]).tolist()
            found.append(ModelScore(figure, models, len(own), median, p90, float(np.median(own))))
        return found

    @property
    def rows(self) -> list[Row]:
        return [dict(vars(point)) for point in self.points]


class _PredictedFigure(NamedTuple):
    """A value, and the ends of its error band if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


class _PredictedRun(NamedTuple):
    figures: Mapping[str, _PredictedFigure]  # by the names of their columns
    fits: bool


def validate_runs(
    path: Path, kind: str, topology_of: Callable[[str], Topology], options: PredictOptions, detail: Detail
) -> ModelValidation:
    runs, points = read_runs(path, kind), []
    clusters: dict[str, ClusterSummary] = {}
    for done, run in enumerate(runs):
        progress.report("runs", done, len(runs))
        with located(run.where), progress.watched_by(None):
            cluster = cluster_for(run, topology_of(run.system), options)
            points += points_of(run, cluster, options["sharing"])
        if cluster.name not in clusters:
            clusters[cluster.name] = summary_of(cluster, detail)
    validation = ModelValidation(kind, points)
    return with_answer(validation, _answer(validation, path.name, list(clusters.values())))


def cluster_for(run: MeasuredRun, topology: Topology, options: PredictOptions) -> Cluster:
    """Return a cluster with as many racks as the run used."""
    settings = {**run.settings, **(options["settings"] or {})}
    topology = with_software(topology, options["software"]).overridden(settings)
    if (rack := topology.settings().rack) is None:
        raise InputError("a run's system needs equal racks or servers, not an imported graph.")
    used_a_rack = rack.gpus
    if not run.load and run.gpus > rack.gpus and run.gpus % rack.gpus:
        used_a_rack = 2 ** floor(log2(rack.gpus))  # Such training runs take 64 GPUs of each rack of 72.
    prefill_gpus = run.options.get("prefill_gpus", 0)
    racks = sum(ceil(pool_gpus / used_a_rack) for pool_gpus in (prefill_gpus, run.gpus - prefill_gpus))
    return load_cluster(
        topology,
        1 if run.gpus <= used_a_rack else racks,
        fabric=options["fabric"],
        fail=options["fail"],
        degrade=options["degrade"],
        ideal=options["ideal"],
        seed=options["seed"],
    )


def points_of(run: MeasuredRun, cluster: Cluster, sharing: str) -> list[ModelPoint]:
    """Return a point for each figure that the run measured."""
    predicted = (_predict_serving if run.load else _predict_training)(run, cluster, sharing)
    points = []
    for figure, measured in run.measured.items():
        if figure not in predicted.figures:
            raise InputError(f"a {run.load} run has no {figure}. Leave it empty, or change the load.")
        value, low, high = predicted.figures[figure]
        point = ModelPoint(
            run_id=run.run_id,
            system=cluster.name,
            model=run.shape.name,
            has_experts=run.shape.experts is not None,
            figure=figure,
            measured=measured,
            predicted=value,
            error=value / measured - 1,
            low=low,
            high=high,
            fits=predicted.fits,
        )
        points.append(point)
    return points


def _rate(amount: float, time_s: float, low_s: float, high_s: float) -> _PredictedFigure:
    """Return `amount` a second, with the error band that follows from that of the time."""
    return _PredictedFigure(amount / time_s, amount / high_s, amount / low_s)


def _predict_training(run: MeasuredRun, cluster: Cluster, sharing: str) -> _PredictedRun:
    step = train_step(cluster, run.shape, {"ranks": run.gpus, "sharing": sharing, **run.options})
    times_s = step.step_time_s, step.step_time_low_s, step.step_time_high_s
    figures = {
        "step_time_s": _PredictedFigure(*times_s),
        "tokens_per_s_per_gpu": _rate(step.tokens_per_s_per_gpu * step.step_time_s, *times_s),
        "peak_memory_bytes": _PredictedFigure(step.memory_bytes_per_gpu),
    }
    return _PredictedRun(figures, step.fits)


def _predict_serving(run: MeasuredRun, cluster: Cluster, sharing: str) -> _PredictedRun:
    gpus, prefill_gpus = np.arange(run.gpus), run.options.get("prefill_gpus", 0)
    if cluster.racks > 1:  # The decode pool starts on a server of its own.
        gpus[prefill_gpus:] += -prefill_gpus % (cluster.gpus // cluster.racks)

    def service_at(concurrency: int, **more: Any) -> tuple[Service, RequestLoad]:
        options = checked(ServeJobOptions, {**run.options, "concurrency": concurrency, **more})
        load = load_of(options)
        assert load
        return Service(JobSite(cluster, gpus, sharing=sharing), run.shape, options, load), load

    service, _ = service_at(1)
    input_tokens, output_tokens = run.options["context"], run.options["output_tokens"] or 0
    if run.load == "prefill-only":
        return _predict_prefill(service, input_tokens)

    decode = service.deployment.decode
    replicas = len(decode.replicas)
    mean_context = (1 - run.options["length_spread"] / 2) * (input_tokens + output_tokens / 2)
    cached_tokens = mean_context if run.load == "decode-only" else input_tokens + output_tokens
    largest_batch = cache_room_bytes(decode) / sequence_cache_bytes(run.shape, decode.layout, cached_tokens)
    concurrency = run.options["concurrency"] or replicas * int(np.clip(largest_batch, 1, _FULL_BATCH))
    if run.load == "decode-only":
        batch = max(concurrency / replicas, 1)
        time_s = service.decode_steps.decode_s(batch, mean_context) / decode.layout.tokens_a_step
        errors = service.deployment.token_errors(batch, mean_context, time_s, "time per token")
        low, high = band_factors(errors)
        times_s = time_s, low * time_s, high * time_s
        figures = {
            "tpot_s": _PredictedFigure(*times_s),
            "output_tokens_per_s_per_gpu": _rate(concurrency / run.gpus, *times_s),
        }
        return _PredictedRun(figures, batch <= largest_batch)

    rounds = int(np.clip(_ENOUGH_REQUESTS // concurrency, _FEWEST_ROUNDS, _MOST_ROUNDS))
    requests = concurrency if run.load == "static" else rounds * concurrency
    return _predict_requests(*service_at(concurrency, requests=requests, warm_up=run.load == "offline"))


def _predict_prefill(service: Service, input_tokens: int) -> _PredictedRun:
    prompts = max(_FULL_PREFILL_TOKENS / input_tokens, 1)
    steps, tokens = service.prefill_steps, prompts * input_tokens
    time_s = steps.by_attention(0, tokens, True)(prompts * steps.prefill_attention_s(input_tokens, 0))
    low, high = band_factors(service.deployment.first_token_errors(input_tokens))
    rate = _rate(tokens / steps.pool.layout.tp, time_s, time_s * low, time_s * high)
    return _PredictedRun({"input_tokens_per_s_per_gpu": rate}, cache_room_bytes(steps.pool) > 0)


def _predict_requests(service: Service, load: RequestLoad) -> _PredictedRun:
    _, served = service.serve_alone(load)
    output_rates = served.tokens_per_s, served.tokens_per_s_low, served.tokens_per_s_high
    input_rate = served.requests_per_s * served.input_tokens
    figures = {
        "ttft_s": _PredictedFigure(
            served.time_to_first_token_s, served.time_to_first_token_low_s, served.time_to_first_token_high_s
        ),
        "tpot_s": _PredictedFigure(
            served.time_per_token_s, served.time_per_token_low_s, served.time_per_token_high_s
        ),
        "output_tokens_per_s_per_gpu": _PredictedFigure(
            *(rate / served.decode_gpus for rate in output_rates)
        ),
        "ttft_median_s": _PredictedFigure(served.time_to_first_token_median_s),
        "e2e_s": _PredictedFigure(served.end_to_end_s),
        "input_tokens_per_s_per_gpu": _PredictedFigure(
            input_rate / (served.prefill_gpus or served.decode_gpus)
        ),
    }
    return _PredictedRun(figures, served.fits)


# The answer


def _answer(validation: ModelValidation, table_name: str, clusters: Sequence[ClusterSummary]) -> Answer:
    title, scores, rows = f"Predictions against {table_name}", validation.scores, validation.rows
    score_rows = [
        [
            s.figure,
            s.models,
            str(s.runs),
            f"{s.median_error:.1%}",
            f"{s.p90_error:.0%}",
            f"{s.median_bias:+.1%}",
        ]
        for s in scores
    ]
    score_columns = ["figure", "models", "runs", "median", "p90", "bias"]
    worst = sorted((p for p in validation.points if p.figure in _SPEED_FIGURES), key=lambda p: -abs(p.error))
    worst_rows = [
        [p.run_id, p.figure, f"{p.measured:,.4g}", f"{p.predicted:,.4g}", f"{p.error:+.0%}"]
        for p in worst[:_WORST_POINTS_SHOWN]
    ]
    return Answer(
        title=title,
        finding=_finding(validation.points, scores),
        data={"kind": validation.kind, "scores": list(map(asdict, scores)), "points": rows},
        rows=rows,
        tables=[
            Table("Error, as predicted / measured - 1", score_columns, score_rows),
            Table("The worst", ["run", "figure", "measured", "predicted", "error"], worst_rows),
        ],
        charts={"accuracy": _accuracy_chart(validation.points, title)},
        clusters=clusters,
    )


def _finding(points: Sequence[ModelPoint], scores: Sequence[ModelScore]) -> list[str]:
    medians = []
    for score in [
        score for figure in _HEADLINE_FIGURES for score in scores if score.figure == figure
    ] or scores:
        models = "" if score.models == "all" else f" ({score.models})"
        medians.append(f"{score.median_error:.1%} in {_FIGURE_WORDS[score.figure][0]}{models}")
    runs = counted(len({point.run_id for point in points}), "run")
    finding = [f"Over {runs}, the median error is {', '.join(medians)}."]
    if too_large := {point.run_id for point in points if not point.fits}:
        finding.append(f"{len(too_large):,} are predicted not to fit in HBM, and are timed as if they did.")
    return finding


def _accuracy_chart(points: Sequence[ModelPoint], title: str) -> Chart:
    """Return predicted / measured against the measured value, with a panel for each of the main figures."""
    measured_figures, systems = {point.figure for point in points}, sorted({point.system for point in points})
    panels: list[Panel] = []
    for figure in [figure for figure in _FIGURE_WORDS if figure in measured_figures][:_MOST_FIGURES_DRAWN]:
        of_figure, marks = [point for point in points if point.figure == figure], []
        unit = 1e9 if figure == "peak_memory_bytes" else 1
        for number, system in enumerate(systems):
            own = [point for point in of_figure if point.system == system]
            x, y = [point.measured / unit for point in own], [1 + point.error for point in own]
            run_ids = [point.run_id for point in own]
            marks.append(
                Points(shortened(system), x, y, opacity=0.8, captions=run_ids, **series_style(number))
            )
        # The axis always shows a factor of two each way, so that small errors look small.
        ratios = [1 + point.error for point in of_figure]
        low, high = min(min(ratios) / 1.1, 0.45), max(max(ratios) * 1.1, 2.2)
        ticks = {2.0**power: f"{2.0**power:g}" for power in range(ceil(log2(low)), floor(log2(high)) + 1)}
        x_axis = Axis(f"measured {' '.join(_FIGURE_WORDS[figure])}", is_log=True)
        y_axis = Axis("" if panels else "predicted / measured", is_log=True, low=low, high=high, ticks=ticks)
        panels.append(Panel("", x_axis, y_axis, [*marks, Rule("", 1)]))
    return Chart(title, panels, size_inches=(3 + 3.4 * len(panels), 4.6))
