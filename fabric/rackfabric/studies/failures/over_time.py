"""A design's goodput over a long run, its best checkpoint interval, and the spares that pay."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from math import gcd, lcm

import numpy as np

from rackfabric.base.arrays import Bools, Ints, distinct_pairs
from rackfabric.cost.materials import count_parts
from rackfabric.engine.simulation import run_jobs
from rackfabric.jobs.placement import group_sizes_of
from rackfabric.results import Row, flat_row
from rackfabric.studies.cases import Outcome, ScenarioSnapshot
from rackfabric.studies.failures.goodput import Cause, Failures, Habits, Room, best_interval_s, run_through
from rackfabric.studies.failures.rates import CUT, FailureRate, ResilienceTable
from rackfabric.studies.failures.trials import design_of
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.parts import Parts
from rackfabric.topology.wiring import NIC

_SPARE_RACKS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_SPARE_GPUS = (0, 1, 2, 4, 8)
_NO_MORE_WAITING = 1e-4
_INTERVALS = 2.0 ** np.arange(-4, 4.5, 0.5)  # times the best


def run_over_time(
    snapshot: ScenarioSnapshot, table: ResilienceTable, rates: Sequence[FailureRate], speed: float
) -> Outcome:
    """Return the `row`, the `spares` and the `intervals` of a design whose jobs together are one long run."""
    design = design_of(snapshot)
    prepared, cluster = design.prepared, design.prepared.cluster
    assert table.duration
    models = [run.summary() for run in run_jobs(prepared.planner, prepared.placed, prepared.faults).jobs]
    figures = [flat_row(model) if model else {} for model in models]
    in_use = np.full(cluster.gpus, not prepared.placed)
    for job in prepared.placed:
        in_use[job.gpus] = True
    used, working = (
        np.bincount(cluster.domain, x).astype(np.int64) for x in (in_use, cluster.compute_health.whole() > 0)
    )
    blocks = [
        lcm(own["tp"] * own.get("cp", 1), (own["expert_tp"] or own["tp"]) * own["ep"])
        if "tp" in own
        else max(group_sizes_of(job, len(placed.gpus)), default=1)
        for own, job, placed in zip(figures, prepared.jobs, prepared.placed, strict=True)
    ]
    group_gpus = gcd(lcm(*blocks), *np.unique(used).tolist())

    causes = [_cause(cluster, design.parts(rate.name), rate, table.repair, in_use) for rate in rates]
    failures = Failures([cause for cause in causes if cause], table.duration, cluster.seed)
    stops_per_s = sum(c.hits.sum() / c.mtbf_s for c in causes if c and not c.stalls)
    best_s = best_interval_s(stops_per_s, table.checkpoint_write, table.duration)
    habits = Habits(table.checkpoint_interval or best_s, table.checkpoint_write, table.restart, speed)
    shortages_s = failures.shortages(Room(working, group_gpus, int(used.sum()) // group_gpus))
    runs = run_through(failures, failures.hits_s, shortages_s, habits)
    tray_gpus = cluster.settings.rack.gpus_per_tray if cluster.settings.rack else None
    step = max(own.get("tp", 0) for own in [*figures, {"tp": tray_gpus or 1}])
    spares = list(_spares(failures, working * (used > 0), int(used.sum()), group_gpus, step, habits))
    best = max(spares, key=lambda row: round(row["useful_share_of_gpus"], 4))
    low, high = np.percentile(runs.goodput, [5, 95]).tolist()
    row = {
        "goodput": runs.shares["useful"],
        "goodput_low": low,
        "goodput_high": high,
        "interruptions": runs.interruptions,
        "checkpoint_interval_s": habits.interval_s,
        "best_checkpoint_interval_s": best_s,
        **{f"{use}_share": share for use, share in runs.shares.items() if use != "useful"},
        "gpus_in_use": int(used.sum()),
        "spare_gpus": int((working - used).sum()),
        "group_gpus": group_gpus,
        "best_spare_gpus_a_rack": best["spare_gpus_a_rack"],
        "best_spare_racks": best["spare_racks"],
    }
    if fits := [own["fits"] for own in figures if "fits" in own]:
        row["fits"] = all(fits)
    if len(figures) == 1 and "tokens_per_s" in figures[0] and all(fits):
        row["tokens_per_s"] = figures[0]["tokens_per_s"] * runs.shares["useful"]
    intervals = [
        {
            "checkpoint_interval_s": interval_s,
            "goodput": run_through(
                failures, failures.hits_s, shortages_s, habits._replace(interval_s=interval_s)
            ).shares["useful"],
        }
        for interval_s in (best_s * _INTERVALS).tolist()
    ]
    parts = count_parts(cluster)
    trains = len(figures) == 1 and "step_time_s" in figures[0] and all(fits)
    return {
        "row": row,
        "spares": spares,
        "intervals": intervals,
        "parts": parts and asdict(parts),
        "trains": trains,
    }


def _cause(cluster: Cluster, parts: Parts, rate: FailureRate, repair_s: float, in_use: Bools) -> Cause | None:
    """Return what a kind of part does to a running job, or None if it only slows it."""
    if rate.effect == "slow" or (rate.mtbf_s is None and not 0 < rate.down < 1):
        return None
    is_gpu = (parts.member < cluster.gpus) & parts.of_nodes
    part, domain, piece = distinct_pairs(parts.part[is_gpu], cluster.domain[parts.member[is_gpu]])
    if is_gpu.any():
        hits = np.bincount(parts.part[is_gpu], in_use[parts.member[is_gpu]], len(parts)) > 0
    elif rate.effect:
        hits = np.arange(len(parts)) < round(
            len(parts) * in_use.mean()
        )  # It is any of those that the job uses.
    else:
        # Today's libraries only retry on a NIC that has lost its link.
        hits = _cuts_off_nics(cluster, parts, in_use) & (cluster.settings.relay == "rails")
    if not (hits.any() or is_gpu.any()):
        return None
    repair_s = repair_s if rate.repair_s is None else rate.repair_s
    mtbf_s = rate.mtbf_s or max(repair_s, 1.0) * (1 - rate.down) / rate.down
    return Cause(
        mtbf_s, repair_s, rate.effect == "stall", hits, part, domain, np.bincount(piece), rate.effect == CUT
    )


def _cuts_off_nics(cluster: Cluster, parts: Parts, in_use: Bools) -> Bools:
    wiring, bundles = cluster.wiring, cluster.wiring.bundles
    is_used = (bundles.tier == NIC) & (np.minimum(bundles.source, bundles.target) < cluster.gpus)
    is_used[is_used] = in_use[np.minimum(bundles.source, bundles.target)[is_used]]
    is_used &= np.ptp(cluster.domain[in_use]) > 0
    if parts.of_nodes:
        touches = np.bincount(bundles.target[is_used], minlength=wiring.node_count)[parts.member] > 0
    else:
        touches = is_used[wiring.links.bundle[parts.member]]
    return np.bincount(parts.part, touches, len(parts)) > 0


def _spares(
    failures: Failures, gpus: Ints, ranks: int, group_gpus: int, step: int, habits: Habits
) -> Iterator[Row]:
    """Yield the goodput if the job's racks each kept some GPUs spare, and whole racks stood by.

    The job's speed is taken to follow its GPUs. A group that fills most of a rack shrinks, `step` GPUs
    at a time.
    """
    rack_gpus, racks = int(gpus.max()), int(np.count_nonzero(gpus))
    fills_racks = 2 * group_gpus > rack_gpus
    kept = [n * step if fills_racks else rack_gpus % group_gpus + n * group_gpus for n in _SPARE_GPUS]
    for spare_gpus in (n for n in kept if n == kept[0] or 4 * n <= rack_gpus):
        size = rack_gpus - spare_gpus if fills_racks else group_gpus
        groups = int((np.maximum(gpus - spare_gpus, 0) // size).sum())
        # A job on fewer GPUs is stopped less often, and one on more is taken to be stopped as often.
        hits_s = failures.hits_s[failures.luck < groups * size / ranks]
        for spare_racks in (n for n in _SPARE_RACKS if n <= max(racks, 2)):
            room = Room(np.append(gpus, np.full(spare_racks, rack_gpus)), size, groups)
            shares = run_through(failures, hits_s, failures.shortages(room), habits).shares
            yield {
                "spare_gpus_a_rack": spare_gpus,
                "spare_racks": spare_racks,
                "goodput": shares["useful"],
                "useful_share_of_gpus": shares["useful"] * groups * size / int(room.gpus.sum()),
            }
            if shares["waiting"] < _NO_MORE_WAITING:
                break
