"""Predict runs of the packet simulator htsim from their own .topo and .cm files."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rackfabric.base.errors import InputError, choose
from rackfabric.base.options import ClusterOptions, pick
from rackfabric.calibration.predict import PredictOptions
from rackfabric.calibration.run_scores import RunPoint
from rackfabric.calibration.run_table import Cells, RunColumns, read_run_table
from rackfabric.engine.planning.packets import PACKET_BYTES
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.topology.cluster import load_cluster

_HEADER_BYTES = 64
_HASH_SEEDS = 5  # htsim has a hash of its own, so ECMP is scored by the median of several of ours.
_POLICIES = {"ecmp": "ecmp", "spray": "spray", "oblivious": "spray", "reps": "spray", "mixed": "spray"}
_SLOW_SPINE = {"leaf*->spine0": 0.25}  # what htsim's `-failed 1` does
_TIME = "last_byte_s"
_COLUMNS = RunColumns(
    # All but the first only record more of what htsim was given and printed.
    words=("pattern", "mean_last_byte_s", "last_ack_s", "retransmit_share", "flags"),
    counts=("slow_spine",),
    amounts=(_TIME,),
    required=("case", "topo", "cm", "routing", _TIME),
    may_be_zero=("slow_spine",),
)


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
class PacketPoint(RunPoint):
    """When a run's last byte arrived in htsim, and here. Its `model` is its pattern of traffic."""

    routing: str

    @property
    def group(self) -> str:
        return self.model

    @property
    def series(self) -> str:
        return self.routing


def read_packet_runs(path: Path) -> list[PacketRun]:
    """Read the table. The files that it names lie relative to it."""

    def run_of(cells: Cells, where: str) -> PacketRun:
        if cells.get("slow_spine", 0) > 1:
            raise InputError("slow_spine is 1 for a slow first spine, or else 0.")
        return PacketRun(
            case=cells["case"],
            pattern=cells.get("pattern", "traffic"),
            topo=path.parent / cells["topo"],
            cm=path.parent / cells["cm"],
            routing=choose("routing", cells["routing"], _POLICIES),
            has_slow_spine=bool(cells.get("slow_spine")),
            time_s=cells[_TIME],
            where=where,
        )

    return read_run_table(path, _COLUMNS, run_of)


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


def packet_point(run: PacketRun, options: PredictOptions) -> PacketPoint:
    time_s = median(finish_times_s(run, options))
    return PacketPoint(
        run_id=run.case,
        system=run.topo.stem,
        model=run.pattern,
        has_experts=False,
        figure=_TIME,
        measured=run.time_s,
        predicted=time_s,
        error=time_s / run.time_s - 1,
        low=None,
        high=None,
        fits=True,
        routing=run.routing,
    )
