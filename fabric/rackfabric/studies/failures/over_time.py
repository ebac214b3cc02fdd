"""A design's goodput over a long run, job by job, and its best checkpoint interval."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import gcd, lcm
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Ints, bit_mask
from rackfabric.base.sampling import margin_of_mean
from rackfabric.cost.materials import count_parts
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.allocator import Allocator
from rackfabric.jobs.placement import group_sizes_of
from rackfabric.questions.run import PreparedScenario
from rackfabric.studies.cases import Outcome, ScenarioSnapshot
from rackfabric.studies.failures.spares import SpareOption, SpareSite, spare_options
from rackfabric.studies.failures.standing import Runs, StandingJob, runs_for
from rackfabric.studies.failures.trials import built_design
from rackfabric.view.table import Row
from rackfabric.workloads.queue.checkpoints import JobAtRisk, plan_checkpoints
from rackfabric.workloads.queue.failures import FailureDraws, check_failure_count, failing_parts, stops_per_s
from rackfabric.workloads.queue.rates import FailureRate, ResilienceTable
from rackfabric.workloads.queue.tenant import TimeShares

_FAILURES_WANTED, _FEWEST_RUNS = 6_000, 20
_INTERVAL_FACTORS = 2.0 ** np.arange(-4, 4.5, 0.5)  # times the best interval


class UsefulWork(NamedTuple):
    """A workload's GPUs times its goodput, and the time that each of them takes for a unit of its work.

    The unit is a model's token. For any other workload it is one rank's part in one run.
    """

    gpus: float
    unit_s: float


@dataclass(frozen=True)
class LongRun:
    """A design's jobs over the study's duration. A failure stops only the job that it hits.

    `shares` are the jobs' means, weighted by GPUs, and `goodputs` has each job's by its name. Nine runs in
    ten have a goodput within `goodput_range`, and their mean is known to `goodput_margin`. `work` is each
    job's or, with no job, each bench's.

    `group_gpus` is the largest job's. The intervals are those of the largest job that writes checkpoints,
    which a service does not. `intervals` pairs others, in seconds, with the goodput if every job's interval
    changed by the same factor.

    `fits` tells whether the language models fit in HBM, and is None with no model. `model` has the figures
    of the only job, if that is a model that fits.
    """

    shares: TimeShares
    goodputs: Mapping[str, float]
    goodput_range: tuple[float, float]
    goodput_margin: float
    work: Sequence[UsefulWork]
    interruptions: float
    checkpoint_interval_s: float | None
    best_checkpoint_interval_s: float | None
    gpus_in_use: int
    racks_in_use: int
    spare_gpus: int
    group_gpus: int
    fits: bool | None
    model: Row
    spares: Sequence[SpareOption]
    intervals: Sequence[tuple[float, float]]
    has_store: bool

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "LongRun":
        spares = [SpareOption(*option) for option in fields["spares"]]
        work = [UsefulWork(*each) for each in fields["work"]]
        return replace(cls(**fields), shares=TimeShares(*fields["shares"]), spares=spares, work=work)

    @property
    def goodput(self) -> float:
        return self.shares.useful

    @property
    def best_spares(self) -> SpareOption:
        return next(option for option in self.spares if option.verdict == "best")


class _Holding(NamedTuple):
    """Some GPUs, and the numbers of the jobs on them. Jobs that share a GPU stop together."""

    in_use: Bools
    jobs: list[int]


def run_over_time(
    snapshot: ScenarioSnapshot,
    table: ResilienceTable,
    rates: Sequence[FailureRate],
    times_s: Sequence[float],
    speeds: Sequence[float],
    effort: int = 1,
) -> Outcome:
    """Return a `LongRun` as JSON under `run`, and the design's `parts`.

    `times_s` are each workload's with nothing down, and `speeds` its mean between stops. `effort` multiplies
    the number of runs. Spares are tried only at an effort of 1, since they have their own runs.
    """
    design = built_design(snapshot)
    prepared, cluster, duration_s = design.prepared, design.prepared.cluster, table.duration
    assert duration_s
    summaries = (run.summary() for run in run_jobs(prepared.planner, prepared.placed, prepared.faults).jobs)
    models: list[Row] = [summary.rows[0] if summary else {} for summary in summaries]
    found = (failing_parts(cluster, design.parts(r.kind), r, table.repair, drains=False) for r in rates)
    kinds, rack = [kind for kind in found if kind], cluster.wiring.gpus.owners
    is_working, holdings = cluster.is_working, _holdings(prepared)
    runs = effort * runs_for(_FAILURES_WANTED, check_failure_count(kinds, duration_s), _FEWEST_RUNS)

    at_risk = [
        JobAtRisk(
            prepared.jobs[own[0]] if own else None, int(in_use.sum()), stops_per_s(kinds, cluster, in_use)
        )
        for in_use, own in holdings
    ]
    checkpointings, best_s = zip(*plan_checkpoints(prepared.planner, table, at_risk, duration_s), strict=True)
    jobs = [
        StandingJob(
            gpus=int(in_use.sum()),
            group_gpus=_group_gpus(prepared, models, own, np.bincount(rack[in_use])),
            speed=min([speeds[number] for number in own] or speeds),
            checkpointing=checkpointing,
            homes=(bit_mask(in_use), bit_mask(np.isin(rack, rack[in_use]))),
        )
        for (in_use, own), checkpointing in zip(holdings, checkpointings, strict=True)
    ]
    allocator = Allocator(np.bincount(rack), bit_mask(is_working), "block")
    ran = Runs.of(allocator, jobs, list(FailureDraws(kinds, cluster.seed).runs(runs, duration_s)), duration_s)

    spares: list[SpareOption] = []
    is_used_rack = np.isin(rack, rack[np.any([held.in_use for held in holdings], axis=0)])
    if effort == 1:
        # Stalls are most of the failures, and no spare helps with them, so there they count as lost speed.
        stalled_s, held_s = np.array([[(t.stalled_s, t.held_s) for t in run] for run in ran.tenants]).sum(0).T
        speeds_left = (1 - stalled_s / np.maximum(held_s, 1e-9)).tolist()
        slowed = [job._replace(speed=job.speed * left) for job, left in zip(jobs, speeds_left, strict=True)]
        stopping = [kind for kind in kinds if not kind.effect.stalls]
        tray_gpus = cluster.settings.rack.gpus_per_tray if cluster.settings.rack else None
        step_gpus = max([tray_gpus or 1, *(model["tp"] for model in models if "tp" in model)])
        site = SpareSite(allocator.rack_gpus, is_working & is_used_rack, stopping, duration_s, cluster.seed)
        spares = spare_options(site, slowed, step_gpus)

    goodputs, of_jobs = ran.goodputs(), ran.shares()[:, :, 0].mean(axis=0)
    # The holdings come largest first, so this is the largest job that writes checkpoints.
    writer = next((n for n, interval_s in enumerate(best_s) if interval_s), None)
    fits, gpus_in_use = [model["fits"] for model in models if "fits" in model], sum(job.gpus for job in jobs)
    low, high = np.percentile(goodputs, [5, 95]).tolist()
    by_job = {number: float(of_jobs[n]) for n, held in enumerate(holdings) for number in held.jobs}
    work = [
        _useful_work(int(is_working[job.gpus].sum()), by_job[number], models[number], times_s[number])
        for number, job in enumerate(prepared.placed)
    ]
    run = LongRun(
        shares=ran.mean_shares(),
        goodputs={job.name: by_job[number] for number, job in enumerate(prepared.placed)},
        goodput_range=(low, high),
        goodput_margin=margin_of_mean(goodputs),
        work=work or [UsefulWork(gpus_in_use * float(of_jobs[0]), time_s) for time_s in times_s],
        interruptions=sum(tenant.interruptions for run in ran.tenants for tenant in run) / runs,
        checkpoint_interval_s=None if writer is None else checkpointings[writer].interval_s,
        best_checkpoint_interval_s=None if writer is None else best_s[writer],
        gpus_in_use=gpus_in_use,
        racks_in_use=len(np.unique(rack[is_used_rack])),
        spare_gpus=int(is_working.sum()) - gpus_in_use,
        group_gpus=jobs[0].group_gpus,
        fits=all(fits) if fits else None,
        model=models[0] if len(models) == 1 and all(fits) else {},
        spares=spares,
        intervals=[] if writer is None else _at_other_intervals(ran, best_s, best_s[writer]),
        has_store=cluster.settings.storage is not None,
    )
    parts = count_parts(cluster)
    return {"run": vars(run), "parts": parts and asdict(parts)}


def _useful_work(gpus: int, goodput: float, model: Row, time_s: float) -> UsefulWork:
    return UsefulWork(gpus * goodput, gpus / model["tokens_per_s"] if model.get("tokens_per_s") else time_s)


def _at_other_intervals(
    ran: Runs, best_s: Sequence[float | None], shown_s: float
) -> list[tuple[float, float]]:
    """Return multiples of `shown_s`, each with the goodput at that multiple of every job's best interval."""
    usual = ran.shares()[:, :, 0].mean(axis=0)
    goodputs = np.zeros(len(_INTERVAL_FACTORS))
    for job, (weight, interval_s) in enumerate(zip(ran.weights, best_s, strict=True)):
        goodputs += weight * (
            ran.goodputs_at(job, interval_s * _INTERVAL_FACTORS) if interval_s else usual[job]
        )
    return list(zip((shown_s * _INTERVAL_FACTORS).tolist(), goodputs.tolist(), strict=True))


def _holdings(prepared: PreparedScenario) -> list[_Holding]:
    """Return what each tenant holds, the largest first. Benches use every GPU."""
    is_working, holdings = prepared.cluster.is_working, list[_Holding]()
    for number, job in enumerate(prepared.placed):
        in_use = np.isin(np.arange(len(is_working)), job.gpus) & is_working
        joined = [_Holding(in_use, [number]), *(held for held in holdings if held.in_use[job.gpus].any())]
        holdings = [held for held in holdings if not held.in_use[job.gpus].any()]
        numbers = sorted(own for held in joined for own in held.jobs)
        holdings.append(_Holding(np.logical_or.reduce([held.in_use for held in joined]), numbers))
    return sorted(holdings, key=lambda held: -held.in_use.sum()) or [_Holding(is_working, [])]


def _group_gpus(prepared: PreparedScenario, models: Sequence[Row], jobs: Sequence[int], used: Ints) -> int:
    """Return how many GPUs must stay together in a rack, so that some jobs' groups stay whole."""
    sizes = []
    for number in jobs:
        if "tp" in (model := models[number]):
            sizes += [model["tp"] * model.get("cp", 1), (model["expert_tp"] or model["tp"]) * model["ep"]]
        else:
            ranks = len(prepared.placed[number].gpus)
            sizes.append(max(group_sizes_of(prepared.jobs[number], ranks), default=1))
    return gcd(lcm(*sizes), *np.unique(used).tolist())
