"""Predict runs of the packet simulator htsim from their own .topo and .cm files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.files.table import find_header, read_table
from rackfabric.base.files.text import read_text
from rackfabric.base.options import ClusterOptions, pick
from rackfabric.calibration.predict import PredictOptions
from rackfabric.engine.planning.packets import PACKET_BYTES
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.topology.cluster import load_cluster
from rackfabric.view.answer import Answer
from rackfabric.view.chart import Axis, Chart, Panel, Points, Rule
from rackfabric.view.result import Result, with_answer
from rackfabric.view.style import series_style
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, shortened

_HEADER_BYTES = 64
_HASH_SEEDS = 5  # htsim has a hash of its own, so ECMP is scored by the median of several of ours.
_POLICIES = {"ecmp": "ecmp", "spray": "spray", "oblivious": "spray", "reps": "spray", "mixed": "spray"}
_SLOW_SPINE = {"leaf*->spine0": 0.25}  # what htsim's `-failed 1` does
_TIME = "last_byte_s"
_OPTIONAL = ("pattern", "slow_spine", "mean_last_byte_s", "last_ack_s", "retransmit_share", "flags")
_COLUMNS = dict.fromkeys(("case", "topo", "cm", "routing", _TIME, *_OPTIONAL), ())


class PacketRun(NamedTuple):
    """One row of the table. `where` names it in messages."""

    case: str
    pattern: str
    topo: Path
    cm: Path
    routing: str
    has_slow_spine: bool
    time_s: float
    where: str


@dataclass(frozen=True)
class PacketPoint:
    """When a run's last byte arrived in htsim, and here. `error` is predicted / measured - 1."""

    case: str
    pattern: str
    routing: str
    measured_s: float
    predicted_s: float
    error: float


@dataclass(frozen=True)
class PacketValidation(Result):
    """`points` are in the table's order."""

    points: list[PacketPoint]

    @property
    def median_error(self) -> float:
        return _errors(self.points)[0]

    @property
    def p90_error(self) -> float:
        return _errors(self.points)[1]

    @property
    def rows(self) -> list[Row]:
        return [dict(vars(point)) for point in self.points]


def is_packet_table(path: Path) -> bool:
    header = find_header(read_text(path), path, _COLUMNS)
    return header is not None and not header.positions.keys().isdisjoint(("topo", "cm"))


def read_packet_runs(path: Path) -> list[PacketRun]:
    """Read the table. The files that it names lie relative to it."""
    table, runs = read_table(path, _COLUMNS, optional=_OPTIONAL), []
    patterns = table.text("pattern") if "pattern" in table else [""] * len(table)
    slow = table.integers("slow_spine", 0).tolist() if "slow_spine" in table else [0] * len(table)
    texts = zip(*map(table.text, ("case", "topo", "cm", "routing")), strict=True)
    for row, ((case, topo, cm, routing), time_s) in enumerate(
        zip(texts, table.numbers(_TIME).tolist(), strict=True)
    ):
        with located(where := table.where(row)):
            if time_s <= 0:
                raise InputError("the time of the last byte must be above 0.")
            if slow[row] not in (0, 1):
                raise InputError("slow_spine is 1 for a slow first spine, or else 0.")
            if not (topo and cm):
                raise InputError("a run needs its fabric's file in `topo`, and its flows' file in `cm`.")
            routing = choose("routing", routing.lower(), tuple(_POLICIES))
        files = path.parent / topo, path.parent / cm
        runs.append(
            PacketRun(case, patterns[row] or "traffic", *files, routing, bool(slow[row]), time_s, where)
        )
    return runs


def finish_times_s(run: PacketRun, options: PredictOptions) -> list[float]:
    """Return when the last byte arrives, for each hash. `options` add to the run's own."""
    policy = _POLICIES[run.routing]
    settings = {"scale_out.transport": "uec", "scale_out.efficiency": 1 - _HEADER_BYTES / PACKET_BYTES}
    settings |= {"routing.scale_out": policy, **(options["settings"] or {})}
    cluster = load_cluster(run.topo.absolute(), **(pick(ClusterOptions, options) | {"settings": settings}))
    cluster = cluster.damaged(degrade=_SLOW_SPINE if run.has_slow_spine else None)
    job = Job(run.cm.name)
    job.traffic(run.cm.absolute(), start_unit="us")
    placed, times_s = place_jobs(cluster, [job], [], options["sharing"]), []
    for seed in range(cluster.seed, cluster.seed + (_HASH_SEEDS if policy == "ecmp" else 1)):
        planner = Planner(replace(cluster, seed=seed), options["sharing"])
        times_s.append(max(task.end_s for task in run_jobs(planner, placed).jobs[0].tasks))
    return times_s


def validate_packet_runs(path: Path, has_topology: bool, options: PredictOptions) -> PacketValidation:
    if has_topology or options["fabric"] is not None:
        raise InputError(f"{path}: each of these runs names its own fabric. Leave out -t and --fabric.")
    runs, points = read_packet_runs(path), []
    for done, run in enumerate(runs):
        progress.report("runs", done, len(runs))
        with located(run.where), progress.watched_by(None):
            time_s = median(finish_times_s(run, options))
        points.append(
            PacketPoint(run.case, run.pattern, run.routing, run.time_s, time_s, time_s / run.time_s - 1)
        )
    validation = PacketValidation(points)
    return with_answer(validation, _answer(validation, path.name))


def _errors(points: Sequence[PacketPoint]) -> tuple[float, float]:
    """Return the median and the 90th percentile of the errors' sizes."""
    middle, high = np.percentile([abs(point.error) for point in points], [50, 90]).tolist()
    return middle, high


def _answer(validation: PacketValidation, table_name: str) -> Answer:
    points, (middle, high) = validation.points, _errors(validation.points)
    by_pattern: dict[str, list[PacketPoint]] = {}
    for point in points:
        by_pattern.setdefault(point.pattern, []).append(point)
    rows = [
        [name, str(len(own)), *(f"{error:.1%}" for error in _errors(own))]
        for name, own in (*by_pattern.items(), ("all", points))
    ]
    worst = max(points, key=lambda point: abs(point.error))
    return Answer(
        title=f"Predictions against {table_name}",
        finding=[
            f"Over {counted(len(points), 'run')} of htsim, the finish time is off by {middle:.1%} in the "
            f"median, and by {high:.1%} at the 90th percentile.",
            f"The worst is {shortened(worst.case)}, at {worst.error:+.1%}.",
        ],
        data={"median_error": middle, "p90_error": high, "points": validation.rows},
        rows=validation.rows,
        tables=[Table("Error in the finish time", ["pattern", "runs", "median", "90th percentile"], rows)],
        charts={"accuracy": _chart(points, f"Nine runs in ten are within {high:.1%} of htsim")},
    )


def _chart(points: Sequence[PacketPoint], title: str) -> Chart:
    marks = []
    for number, routing in enumerate(dict.fromkeys(point.routing for point in points)):
        own = [point for point in points if point.routing == routing]
        marks.append(
            Points(routing, [p.measured_s for p in own], [p.error for p in own], **series_style(number))
        )
    x, y = (
        Axis("htsim's finish time", unit="seconds", is_log=True),
        Axis("predicted / htsim - 1", unit="share"),
    )
    return Chart(title, [Panel("", x, y, [*marks, Rule("", 0)])])
