"""Who starts when and where: against Batsim, a plain scheduler, queueing theory and hand arithmetic."""

import csv
from math import factorial
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import rackfabric
from rackfabric.base.arrays import bit_mask
from rackfabric.jobs.allocator import Allocator
from rackfabric.workloads.queue import scheduler
from rackfabric.workloads.queue.clock import Clock, History
from rackfabric.workloads.queue.failures import FailureDraws, failing_parts
from rackfabric.workloads.queue.rates import TRAYS, FailureRate
from rackfabric.workloads.queue.tenant import Tenant

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "samples" / "jobs"


def allocator_of(racks, placement="block", rack_gpus=72):
    return Allocator(np.full(racks, rack_gpus), 2 ** (racks * rack_gpus) - 1, placement, 4)


def ran(allocator, policy, jobs, history=None, failures=()):
    """Each job is its submission, GPUs, duration, limit and segment."""
    tenants = [Tenant(n, gpus, seg, limit, at, time) for n, (at, gpus, time, limit, seg) in enumerate(jobs)]
    Clock(allocator, policy, tenants, iter(failures), history=history).run()
    return tenants


def taken(free_in_rack, gpus, segment=0, placement="block"):
    allocator = allocator_of(len(free_in_rack), placement)
    free = bit_mask((np.arange(72) >= 72 - np.array(free_in_rack)[:, None]).ravel())
    return np.bincount(
        allocator.numbers(allocator.choose(free, gpus, segment)) // 72, minlength=len(free_in_rack)
    ).tolist()


@pytest.mark.skipif(not SAMPLES.exists(), reason="Batsim's recorded schedules are not here")
@pytest.mark.parametrize(("name", "policy"), [("easy", "easy"), ("conservative", "backfill")])
def test_every_start_is_the_one_that_batsim_recorded(name, policy):
    path = SAMPLES / f"batsim-{name}.csv"
    recorded = {
        row["job_id"]: float(row["starting_time"]) for row in csv.DictReader(path.read_text().split("\n"))
    }
    cluster = {"topology": "h100", "racks": 4}
    jobs = rackfabric.queue(path, cluster=cluster, policy=policy, placement="any", traffic="none").jobs
    assert {job["id"]: job["start_s"] for job in jobs} == approx(recorded, abs=1e-3)


def test_the_policies_differ_in_whom_a_later_job_may_delay():
    # On 4 GPUs, a holds 3 until 10. Then come b for 2, c for all 4, and d, which fits now but takes 30.
    jobs = [(0, 3, 10, 10, 0), (1, 2, 10, 10, 0), (2, 4, 10, 10, 0), (3, 1, 30, 30, 0), (4, 1, 5, 5, 0)]
    starts = {
        policy: [tenant.start_s for tenant in ran(allocator_of(1, "any", 4), policy, jobs)]
        for policy in ("fcfs", "easy", "backfill")
    }
    assert starts == {"fcfs": [0, 10, 20, 30, 30], "easy": [0, 10, 33, 3, 10], "backfill": [0, 10, 20, 30, 4]}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("placement", ["block", "any", "whole-racks"])
def test_lazy_reservations_give_the_starts_of_booking_each_job_as_it_arrives(seed, placement):
    rng, allocator, booked = np.random.default_rng(seed), allocator_of(4, placement, 8), []
    sizes, times = rng.choice([1, 2, 4, 6, 8, 12, 20], 70).tolist(), rng.uniform(1, 30, 70).tolist()
    arrivals = np.sort(rng.uniform(0, 60, 70)).tolist()
    jobs = [(at, n, s, s, 4 * (n > 8 and seed % 2)) for at, n, s in zip(arrivals, sizes, times, strict=True)]
    for at, gpus, time, _, segment in jobs:
        for start in sorted({at, *(end for _, end, _ in booked if end > at)}):
            free = allocator.usable
            for other_start, other_end, held in booked:
                free &= ~held if other_start < start + time and start < other_end else free
            if held := allocator.choose(free, gpus, segment):
                booked.append((start, start + time, held))
                break
    assert [tenant.start_s for tenant in ran(allocator, "backfill", jobs)] == [
        start for start, _, _ in booked
    ]


@pytest.mark.parametrize("seed", range(3))
def test_with_wrong_limits_reserving_out_of_turn_gives_the_starts_of_reserving_in_turn(seed, monkeypatch):
    def in_turn(self, request, timetable, _):
        for other in self._unreserved(0, self._place_of(request)):
            self._reserve(other, timetable)
        return True

    rng = np.random.default_rng(seed)
    sizes, times = rng.choice([1, 2, 6, 8, 12, 20], 100).tolist(), rng.lognormal(2, 1.2, 100).tolist()
    jobs = [(n / 2, sizes[n], times[n], times[n] * rng.choice([0.8, 1, 3]), 0) for n in range(100)]
    lazy = [tenant.start_s for tenant in ran(allocator_of(4, "block", 8), "backfill", jobs)]
    monkeypatch.setattr(scheduler.Scheduler, "_reserve_before", in_turn)
    assert lazy == [tenant.start_s for tenant in ran(allocator_of(4, "block", 8), "backfill", jobs)]


def test_backfill_protects_the_last_of_a_long_queue_however_often_it_is_planned_afresh():
    # On 4 GPUs, 200 jobs of 3 each end early, after 1 s. The job of 4 behind them starts at 200 s, unless the
    # last job takes the idle GPU for longer.
    jobs = [*[(0, 3, 1, 2, 0)] * 200, (0, 4, 1, 1, 0), (0, 1, 1000, 1000, 0)]
    assert [tenant.start_s for tenant in ran(allocator_of(1, "any", 4), "backfill", jobs)[-2:]] == [200, 201]


@pytest.mark.parametrize("policy", ["fcfs", "easy", "backfill"])
def test_with_wrong_limits_and_failures_no_rack_is_overbooked_and_all_work_is_done(policy):
    rng, history = np.random.default_rng(1), History()
    sizes, times = (
        rng.choice([1, 8, 40, 72, 100, 144], 150).tolist(),
        rng.choice([0, 5, 50, 200], 150).tolist(),
    )
    jobs = [(n * 6.0, sizes[n], times[n], times[n] * rng.uniform(0.5, 3), 0) for n in range(150)]
    trays = TRAYS.parts_of(cluster := rackfabric.load_cluster(racks=3))
    kind = failing_parts(cluster, trays, FailureRate.from_mtbf(TRAYS, 20_000, 100, ""), 0, drains=True)
    tenants = ran(allocator_of(3), policy, jobs, history, FailureDraws([kind], 0).endless(0, 1000))
    assert all(t.submit_s <= t.start_s <= t.end_s - t.duration_s + 1e-9 for t in tenants)
    assert sum(t.interruptions for t in tenants) > 3 and max(np.add(history.used, history.down)) <= 216
    for at_s in {stay.start_s for stay in history.stays}:
        present = [stay for stay in history.stays if stay.start_s <= at_s < stay.end_s]
        racks, gpus = ([n for stay in present for n in getattr(stay, key)] for key in ("racks", "gpus"))
        assert np.bincount(racks, gpus, 1).max() <= 72


@pytest.mark.slow
def test_the_mean_wait_is_erlangs():
    servers, load, count, rng = 3, 0.6, 30_000, np.random.default_rng(0)
    arrivals = np.cumsum(rng.exponential(1 / (servers * load), count)).tolist()
    jobs = [(at, 1, s, s, 0) for at, s in zip(arrivals, rng.exponential(1, count).tolist(), strict=True)]
    busy = (servers * load) ** servers / factorial(servers) / (1 - load)
    waits = busy / (busy + sum((servers * load) ** n / factorial(n) for n in range(servers)))
    tenants = ran(allocator_of(1, "any", servers), "fcfs", jobs)
    assert np.mean([t.start_s - t.submit_s for t in tenants]) == approx(
        waits / servers / (1 - load), rel=0.08
    )


def test_slurms_blocks_by_hand():
    assert taken([32, 32], 48) == [0, 0] and taken([32, 32], 48, placement="any") == [32, 16]
    assert taken([72, 40, 20, 20, 8], 16) == [0, 0, 0, 16, 0]  # the best fit, and of two the later
    assert taken([72, 72, 60, 40], 128) == [0, 72, 56, 0]
    assert taken([60, 60, 60], 128) == [0, 0, 0]  # It waits for room in two racks.
    assert taken([60, 60, 72], 128, segment=32) == [32, 32, 64]
    assert taken([72, 72, 72], 100, segment=64) == [0, 36, 64]
    assert taken([71, 72, 72, 72], 80, placement="whole-racks") == [0, 72, 72, 0]
    assert taken([70, 70], 140) == [0, 0]  # Each has only 17 whole trays.


@pytest.mark.parametrize(("trays", "usable"), [(18, 0.578), (16, 0.875)])
def test_what_segments_can_use_with_three_trays_in_100_down(trays, usable):
    cluster, allocator = rackfabric.load_cluster(racks=50), allocator_of(50)
    rate = FailureRate(TRAYS, 0.03, None, None, "")
    kind, held = failing_parts(cluster, TRAYS.parts_of(cluster), rate, 1000, drains=True), 0
    for failures in FailureDraws([kind], 0).runs(60, 1e-6):
        free = allocator.usable & ~sum({failure.gpus for failure in failures})
        while gpus := allocator.choose(free, 4 * trays, 4 * trays):
            free, held = free ^ gpus, held + 4 * trays
    assert held / 60 / 3600 == approx(usable, abs=0.015)
