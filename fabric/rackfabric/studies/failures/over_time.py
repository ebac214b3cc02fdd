"""A design's goodput over a long run, its best checkpoint interval, and the spares that pay."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import gcd, lcm
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base.arrays import Bools, Ints, distinct_pairs
from rackfabric.cost.materials import count_parts
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.placement import group_sizes_of
from rackfabric.library.interface import library_of
from rackfabric.questions.run import PreparedScenario
from rackfabric.studies.cases import Outcome, ScenarioSnapshot
from rackfabric.studies.failures.goodput import (
    Checkpointing,
    FailingParts,
    FailureHistory,
    GpuSupply,
    TimeShares,
    best_interval_s,
    run_through,
)
from rackfabric.studies.failures.rates import CUT, FailureRate, ResilienceTable
from rackfabric.studies.failures.trials import built_design
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.parts import Parts
from rackfabric.topology.wiring import NIC
from rackfabric.view.table import Row

_SPARE_RACKS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SPARE_GROUPS = (0, 1, 2, 4, 8)  # in each rack
_NEGLIGIBLE_WAITING = 1e-4  # of the time; more spare racks cannot help below it
_INTERVAL_FACTORS = 2.0 ** np.arange(-4, 4.5, 0.5)  # times the best interval


class SpareOption(NamedTuple):
    """The fields are the columns of the result's `spares`."""

    spare_gpus_a_rack: int
    spare_racks: int
    goodput: float
    useful_share_of_gpus: float


@dataclass(frozen=True)
class LongRun:
    """A design's jobs, run as one for the study's duration.

    Nine runs in ten have a goodput within `goodput_range`. `intervals` pairs other checkpoint intervals, in
    seconds, with their goodputs. `fits` tells whether the language models fit in HBM, and is None with no
    model. `model` has the figures of the only job, if that is a model that fits.
    """

    shares: TimeShares
    goodput_range: tuple[float, float]
    interruptions: float
    checkpoint_interval_s: float
    best_checkpoint_interval_s: float
    gpus_in_use: int
    spare_gpus: int
    group_gpus: int
    fits: bool | None
    model: Row
    spares: Sequence[SpareOption]
    intervals: Sequence[tuple[float, float]]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "LongRun":
        spares = [SpareOption(*option) for option in fields["spares"]]
        return replace(cls(**fields), shares=TimeShares(*fields["shares"]), spares=spares)

    @property
    def goodput(self) -> float:
        return self.shares.useful

    @property
    def best_spares(self) -> SpareOption:
        return max(self.spares, key=lambda option: round(option.useful_share_of_gpus, 4))


def run_over_time(
    snapshot: ScenarioSnapshot, table: ResilienceTable, rates: Sequence[FailureRate], speed: float
) -> Outcome:
    """Return a `LongRun` as JSON under `run`, and the design's `parts`. `speed` is the mean between stops."""
    design = built_design(snapshot)
    prepared, cluster = design.prepared, design.prepared.cluster
    assert table.duration
    summaries = (run.summary() for run in run_jobs(prepared.planner, prepared.placed, prepared.faults).jobs)
    models: list[Row] = [summary.rows[0] if summary else {} for summary in summaries]
    in_use = np.full(cluster.gpus, not prepared.placed)  # Benches use every GPU.
    for job in prepared.placed:
        in_use[job.gpus] = True
    used = np.bincount(cluster.domain, in_use).astype(np.int64)
    working = np.bincount(cluster.domain, cluster.compute_health.whole() > 0).astype(np.int64)
    ranks, group_gpus = int(used.sum()), _group_gpus(prepared, models, used)

    found = (_failing_parts(cluster, design.parts(rate.kind), rate, table.repair, in_use) for rate in rates)
    kinds = [kind for kind in found if kind]
    history = FailureHistory(kinds, table.duration, cluster.seed)
    stops_per_s = sum(kind.affects_job.sum() / kind.mtbf_s for kind in kinds if not kind.stalls)
    best_s = best_interval_s(stops_per_s, table.checkpoint_write, table.duration)
    checkpointing = Checkpointing(table.checkpoint_interval or best_s, table.checkpoint_write, table.restart)
    shortages_s = history.shortages_s(GpuSupply(working, group_gpus, ranks // group_gpus))
    statistics = run_through(history, history.stops_s, shortages_s, checkpointing, speed)

    def goodput_at(interval_s: float) -> float:
        other = checkpointing._replace(interval_s=interval_s)
        return run_through(history, history.stops_s, shortages_s, other, speed).shares.useful

    tray_gpus = cluster.settings.rack.gpus_per_tray if cluster.settings.rack else None
    step_gpus = max([tray_gpus or 1, *(model["tp"] for model in models if "tp" in model)])
    working_in_used_racks = np.where(used > 0, working, 0)
    spares = _spare_options(
        history, working_in_used_racks, ranks, group_gpus, step_gpus, checkpointing, speed
    )
    fits = [model["fits"] for model in models if "fits" in model]
    low, high = np.percentile(statistics.goodputs, [5, 95]).tolist()
    run = LongRun(
        shares=statistics.shares,
        goodput_range=(low, high),
        interruptions=statistics.interruptions,
        checkpoint_interval_s=checkpointing.interval_s,
        best_checkpoint_interval_s=best_s,
        gpus_in_use=ranks,
        spare_gpus=int(working.sum()) - ranks,
        group_gpus=group_gpus,
        fits=all(fits) if fits else None,
        model=models[0] if len(models) == 1 and all(fits) else {},
        spares=list(spares),
        intervals=[(time_s, goodput_at(time_s)) for time_s in (best_s * _INTERVAL_FACTORS).tolist()],
    )
    parts = count_parts(cluster)
    return {"run": vars(run), "parts": parts and asdict(parts)}


def _group_gpus(prepared: PreparedScenario, models: Sequence[Row], used: Ints) -> int:
    """Return how many GPUs must stay together in a domain, so that each job's groups stay whole."""
    sizes = []
    for model, job, placed in zip(models, prepared.jobs, prepared.placed, strict=True):
        if "tp" in model:
            sizes += [model["tp"] * model.get("cp", 1), (model["expert_tp"] or model["tp"]) * model["ep"]]
        else:
            sizes.append(max(group_sizes_of(job, len(placed.gpus)), default=1))
    return gcd(lcm(*sizes), *np.unique(used).tolist())


def _failing_parts(
    cluster: Cluster, parts: Parts, rate: FailureRate, default_repair_s: float, in_use: Bools
) -> FailingParts | None:
    """Return what a kind of part does to a running job, or None if it only slows it."""
    if rate.effect == "slow" or (rate.mtbf_s is None and not 0 < rate.down < 1):
        return None
    is_gpu = (parts.member < cluster.gpus) & parts.of_nodes
    if is_gpu.any():
        affects_job = np.bincount(parts.part[is_gpu], in_use[parts.member[is_gpu]], len(parts)) > 0
    elif rate.effect:
        # The job uses the same share of these parts as of the GPUs. They are alike, so take the first.
        affects_job = np.arange(len(parts)) < round(len(parts) * in_use.mean())
    elif library_of(cluster).retries_dead_nics:
        affects_job = _cuts_off_nics(cluster, parts, in_use)
    else:
        return None
    if not (affects_job.any() or is_gpu.any()):
        return None
    part, domain, entry = distinct_pairs(parts.part[is_gpu], cluster.domain[parts.member[is_gpu]])
    repair_s = default_repair_s if rate.repair_s is None else rate.repair_s
    return FailingParts(
        mtbf_s=rate.mtbf_s or max(repair_s, 1.0) * (1 - rate.down) / rate.down,
        repair_s=repair_s,
        stalls=rate.effect == "stall",
        cuts_fabric=rate.effect == CUT,
        affects_job=affects_job,
        part=part,
        domain=domain,
        gpus=np.bincount(entry),
    )


def _cuts_off_nics(cluster: Cluster, parts: Parts, in_use: Bools) -> Bools:
    """Return which parts hold the link of a NIC that the job uses. A job inside one domain uses none."""
    wiring, bundles = cluster.wiring, cluster.wiring.bundles
    gpu = np.minimum(bundles.source, bundles.target)
    is_used = (bundles.tier == NIC) & (gpu < cluster.gpus)
    is_used[is_used] = in_use[gpu[is_used]]
    is_used &= np.ptp(cluster.domain[in_use]) > 0
    if parts.of_nodes:
        touches = np.bincount(bundles.target[is_used], minlength=wiring.node_count)[parts.member] > 0
    else:
        touches = is_used[wiring.links.bundle[parts.member]]
    return np.bincount(parts.part, touches, len(parts)) > 0


def _spare_options(
    history: FailureHistory,
    domain_gpus: Ints,
    ranks: int,
    group_gpus: int,
    step_gpus: int,
    checkpointing: Checkpointing,
    speed: float,
) -> Iterator[SpareOption]:
    """Yield the goodput if the job's racks each kept some GPUs spare, and whole racks stood by.

    The job's speed is taken to follow its number of GPUs. A group that fills most of a rack shrinks by
    `step_gpus` at a time. Smaller groups are given up whole.
    """
    rack_gpus, racks = int(domain_gpus.max()), int(np.count_nonzero(domain_gpus))
    fills_racks = 2 * group_gpus > rack_gpus
    fewest, *more = (
        n * step_gpus if fills_racks else rack_gpus % group_gpus + n * group_gpus for n in _SPARE_GROUPS
    )
    for spare_gpus in [fewest, *(count for count in more if count <= rack_gpus / 4)]:
        size = rack_gpus - spare_gpus if fills_racks else group_gpus
        groups = int((np.maximum(domain_gpus - spare_gpus, 0) // size).sum())
        # A job on fewer GPUs is stopped less often, and one on more is taken to be stopped as often.
        stops_s = history.thinned_stops_s(groups * size / ranks)
        for spare_racks in (count for count in _SPARE_RACKS if count <= max(racks, 2)):
            supply = GpuSupply(np.append(domain_gpus, np.full(spare_racks, rack_gpus)), size, groups)
            shares = run_through(history, stops_s, history.shortages_s(supply), checkpointing, speed).shares
            useful_gpus = shares.useful * groups * size
            yield SpareOption(
                spare_gpus, spare_racks, shares.useful, useful_gpus / int(supply.domain_gpus.sum())
            )
            if shares.waiting < _NEGLIGIBLE_WAITING:
                break
