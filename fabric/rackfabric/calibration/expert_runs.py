"""Read a table of measured dispatches and combines, predict each, and score the predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base import limits, progress
from rackfabric.base.arrays import weighted_quantile
from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.files.table import find_header, read_table
from rackfabric.base.files.text import read_text
from rackfabric.base.options import whole_number
from rackfabric.calibration.model_runs import ModelPoint, ModelScore, ModelValidation
from rackfabric.calibration.predict import Predictor
from rackfabric.calibration.sweeps import Setup
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.gating import Gating
from rackfabric.collectives.names import DISPATCHERS, PER_DOMAIN
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.expert_curves import ExpertExchange, expert_points
from rackfabric.topology.transports import TRANSPORTS
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.chart import Axis, Chart, Panel, Points, Rule
from rackfabric.view.detail import Detail
from rackfabric.view.result import with_answer
from rackfabric.view.style import series_style
from rackfabric.view.table import Table
from rackfabric.view.words import counted, shortened

PUBLISHED_EXPERT_RUNS = Path(__file__).parent / "data" / "experts.csv"
_FIGURE, _NIC_RATE, _ALL = "time_us", "scale_out_gbps_per_gpu", "all"
_MOST_OF_COUNT = {
    "ranks": limits.MAX_NAMED_RANKS,
    "domains": limits.MAX_RACKS,
    "tokens": limits.MAX_TOKENS,
    "hidden": limits.MAX_MODEL_WIDTH,
    "top_k": limits.MAX_EXPERTS,
    "experts": limits.MAX_EXPERTS,
    "domain_limit": limits.MAX_RACKS,
}
_AMOUNTS = (_FIGURE, "bytes_per_value", _NIC_RATE)
_REQUIRED = ("run_id", "system", "ranks", "domains", "phase", "tokens", "hidden", "top_k", "experts", _FIGURE)
_OPTIONAL = ("source", _NIC_RATE, "transport", "dispatcher", "domain_limit", "bytes_per_value", "router")
_WORST_POINTS_SHOWN, _MOST_SOURCES_DRAWN = 8, 12


class ExpertRun(NamedTuple):
    """One row of a table. A prediction uses only `setup`, `exchange` and `tokens`."""

    run_id: str
    where: str
    source: str
    setup: Setup
    exchange: ExpertExchange
    tokens: int
    time_us: float


@dataclass(frozen=True)
class ExpertPoint(ModelPoint):
    """A measured dispatch or combine, in microseconds. Its `model` is its shape, in words."""

    source: str
    phase: str
    dispatcher: str
    ranks: int
    tokens: int


@dataclass(frozen=True)
class ExpertValidation(ModelValidation):
    """`scores` has one over all runs, in which the sources weigh equally, and then one for each source."""

    points: list[ExpertPoint]  # type: ignore[assignment]

    @property
    def scores(self) -> list[ModelScore]:
        sources = dict.fromkeys(point.source for point in self.points)
        each = [_score(name, [p for p in self.points if p.source == name]) for name in sources]
        return [_score(_ALL, self.points), *(each if len(each) > 1 else [])]


def _score(name: str, points: Sequence[ExpertPoint]) -> ModelScore:
    """One source may give a long sweep, so a run weighs the less the more runs its source has."""
    runs = Counter(point.source for point in points)
    errors, weights = np.array([(point.error, 1 / runs[point.source]) for point in points]).T
    median, p90 = (weighted_quantile(np.abs(errors), weights, share) for share in (0.5, 0.9))
    return ModelScore(_FIGURE, name, len(points), median, p90, weighted_quantile(errors, weights, 0.5))


def has_expert_runs(path: Path) -> bool:
    """Tell by its columns whether a table is one of dispatches and combines."""
    header = find_header(read_text(path), path, dict.fromkeys((*_REQUIRED, *_OPTIONAL), ()))
    return bool(header and len({"phase", "tokens", "top_k", "experts"} & header.positions.keys()) > 2)


def read_expert_runs(path: Path) -> list[ExpertRun]:
    table = read_table(path, dict.fromkeys((*_REQUIRED, *_OPTIONAL), ()), _OPTIONAL)
    if len(table) > limits.MAX_MODEL_RUNS:
        raise InputError(f"{path}: {len(table):,} rows; the limit is {limits.MAX_MODEL_RUNS:,}. Split it.")
    texts = {name: table.text(name) for name in (*_REQUIRED, *_OPTIONAL)}
    values: dict[str, list[Any]] = {
        **texts,
        **{name: table.integers(name, empty=0).tolist() for name in _MOST_OF_COUNT},
        **{name: table.numbers(name, empty=0.0).tolist() for name in _AMOUNTS},
    }
    runs = []
    for row in range(len(table)):
        with located(where := table.where(row)):
            runs.append(_run({name: values[name][row] for name in texts if texts[name][row]}, where))
    return runs


def _run(cells: dict[str, Any], where: str) -> ExpertRun:
    """`cells` are those of a row that are not empty."""
    for name in _REQUIRED:
        if name not in cells:
            raise InputError(f"{name} is empty. Fill it in.")
    for name, value in cells.items():
        if name in _MOST_OF_COUNT:
            whole_number(name, value, 1, _MOST_OF_COUNT[name])
        elif name in _AMOUNTS and value <= 0:
            raise InputError(f"{name} is {value:g}. Give a number above zero.")
    ranks, domains, experts, top_k = (cells[name] for name in ("ranks", "domains", "experts", "top_k"))
    if ranks < domains:
        raise InputError(f"{ranks:,} ranks cannot lie in {domains:,} domains. Give at least one for each.")
    name = "moe-" + choose("phase", cells["phase"].lower().removeprefix("moe-"), ("dispatch", "combine"))
    dispatcher = choose("dispatcher", cells.get("dispatcher", PER_DOMAIN), DISPATCHERS)
    gating = Gating(experts, top_k, domain_limit=cells.get("domain_limit"))
    if choose("router", cells.get("router", "random"), ("random", "even")) == "even" and top_k <= ranks:
        # Such a router never picks two experts of one GPU, as if each GPU had only one.
        gating = Gating(min(experts, ranks), top_k, domain_limit=gating.domain_limit)
    setup = Setup(cells["system"], domains, ranks, name)
    if domains > 1:
        transport = choose("transport", cells["transport"], TRANSPORTS) if "transport" in cells else ""
        setup = Setup(cells["system"], domains, ranks, name, cells.get(_NIC_RATE), transport=transport)
    exchange = ExpertExchange(
        name, Dispatcher(dispatcher, gating), cells["hidden"], cells.get("bytes_per_value", 2.0)
    )
    return ExpertRun(
        cells["run_id"], where, cells.get("source", ""), setup, exchange, cells["tokens"], cells[_FIGURE]
    )


def predicted_point(run: ExpertRun, predictor: Predictor) -> ExpertPoint:
    planner, exchange = predictor.planner(run.setup), run.exchange
    [point] = expert_points(planner, exchange, [run.tokens], planner.cluster.spread_ranks(run.setup.ranks))
    result, gating = point.result, exchange.dispatcher.gating
    return ExpertPoint(
        run_id=run.run_id,
        system=planner.cluster.name,
        model=f"top {gating.top_k} of {gating.experts}, width {exchange.hidden}",
        has_experts=True,
        figure=_FIGURE,
        measured=run.time_us,
        predicted=result.time_s * 1e6,
        error=result.time_s * 1e6 / run.time_us - 1,
        low=result.time_low_s * 1e6,
        high=result.time_high_s * 1e6,
        fits=True,
        source=run.source,
        phase=exchange.name.removeprefix("moe-"),
        dispatcher=exchange.dispatcher.name,
        ranks=run.setup.ranks,
        tokens=run.tokens,
    )


def validate_expert_runs(path: Path, predictor: Predictor, detail: Detail) -> ExpertValidation:
    runs, points = read_expert_runs(path), []
    clusters: dict[str, ClusterSummary] = {}
    for done, run in enumerate(runs):
        progress.report("runs", done, len(runs))
        with located(run.where), progress.watched_by(None):
            points.append(predicted_point(run, predictor))
        if (cluster := predictor.planner(run.setup).cluster).name not in clusters:
            clusters[cluster.name] = summary_of(cluster, detail)
    validation = ExpertValidation("experts", points)
    return with_answer(validation, _answer(validation, path.name, list(clusters.values())))


def _answer(validation: ExpertValidation, table_name: str, clusters: Sequence[ClusterSummary]) -> Answer:
    title, points, scores = f"Predictions against {table_name}", validation.points, validation.scores
    in_band = fmean((p.low or 0.0) <= p.measured <= (p.high or 0.0) for p in points)
    weighed = f", with {len(scores) - 1} sources weighing equally" if len(scores) > 1 else ""
    score_rows = [
        [s.models, str(s.runs), f"{s.median_error:.1%}", f"{s.p90_error:.0%}", f"{s.median_bias:+.1%}"]
        for s in (*scores[1:], scores[0])
    ]
    worst_rows = [
        [p.run_id, p.phase, p.dispatcher, f"{p.measured:,.4g}", f"{p.predicted:,.4g}", f"{p.error:+.0%}"]
        for p in sorted(points, key=lambda p: -abs(p.error))[:_WORST_POINTS_SHOWN]
    ]
    worst_columns = ["run", "phase", "dispatcher", "measured (us)", "predicted", "error"]
    return Answer(
        title=title,
        finding=[
            f"Over {counted(len(points), 'run')}{weighed}, the median error is {scores[0].median_error:.1%}, "
            f"and the 90th percentile {scores[0].p90_error:.0%}.",
            f"{in_band:.0%} of the runs lie within their error band.",
        ],
        data={
            "kind": validation.kind,
            "in_band": in_band,
            "scores": list(map(asdict, scores)),
            "points": validation.rows,
        },
        rows=validation.rows,
        tables=[
            Table(
                "Error, as predicted / measured - 1", ["source", "runs", "median", "p90", "bias"], score_rows
            ),
            Table("The worst", worst_columns, worst_rows),
        ],
        charts={"accuracy": _accuracy_chart(points, title)},
        clusters=clusters,
    )


def _accuracy_chart(points: Sequence[ExpertPoint], title: str) -> Chart:
    by_source: dict[str, list[ExpertPoint]] = {}
    has_few_sources = len({point.source for point in points}) <= _MOST_SOURCES_DRAWN
    for point in points:
        by_source.setdefault(shortened(point.source) if has_few_sources else "", []).append(point)
    marks = [
        Points(
            name,
            [point.measured / 1e6 for point in own],
            [point.error for point in own],
            marker_size=4,
            opacity=0.7,
            captions=[point.run_id for point in own],
            **series_style(number),
        )
        for number, (name, own) in enumerate(by_source.items())
    ]
    x, y = Axis("measured time", unit="seconds", is_log=True), Axis("predicted / measured - 1", unit="share")
    return Chart(title, [Panel("", x, y, [*marks, Rule("", 0)])], size_inches=(9, 4.8))
