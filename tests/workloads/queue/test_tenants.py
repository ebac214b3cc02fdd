"""A tenant's pace among its neighbours, and what a failure costs it."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from rackfabric.jobs.allocator import Allocator
from rackfabric.workloads.queue.clock import Clock, Failure
from rackfabric.workloads.queue.tenant import Checkpointing, Tenant

BENCHMARK = Path(__file__).resolve().parents[3] / "benchmarks" / "queue_error.py"


def two_tenants(racks, failures, checkpointing):
    tenants = [Tenant(n, 8, 0, 100, 0.0, 100, checkpointing) for n in range(2)]
    Clock(
        Allocator(np.full(racks, 8), 2 ** (8 * racks) - 1, "block"), "backfill", tenants, iter(failures)
    ).run()
    return tenants


def test_a_failure_sends_one_tenant_back_to_its_checkpoint_and_idle_gpus_are_spares():
    # 100 s of work take three checkpoints. At 80 s two are whole, and 16 s of work are lost.
    every_30 = Checkpointing(30, 2, 5)
    hit, other = two_tenants(3, [Failure(80, 1 << 16, 1000)], every_30)
    assert (hit.end_s, other.end_s, other.interruptions) == (80 + 5 + 40 + 2, 106, 0)
    assert hit.times_s(hit.end_s) == approx((100, 0, 6, 16, 5, 0))
    hit, _ = two_tenants(2, [Failure(80, 1 << 8, 1000)], every_30)  # It waits for the other's rack.
    assert hit.end_s == 106 + 47


def test_a_checkpoint_that_overlaps_costs_no_time_but_is_safe_only_once_it_is_written():
    overlapping = Checkpointing(30, 0, 0, lag_s=10)
    ends_s = [two_tenants(3, [Failure(at_s, 1 << 16, 1)], overlapping)[0].end_s for at_s in (65, 75)]
    assert ends_s == [65 + 70, 75 + 40]


def test_a_stall_only_delays_and_the_network_spares_a_job_inside_a_rack():
    failures = [Failure(10, 1 << 8, 7, stalls=True), Failure(20, 1, 7, takes_gpus=False, of_network=True)]
    assert [tenant.end_s for tenant in two_tenants(2, failures, Checkpointing(500, 1, 1))] == [107, 100]


def test_a_failure_in_the_idle_part_of_a_whole_rack_stops_nobody():
    first, second = (Tenant(n, 2, 0, 100, 0.0, 100) for n in range(2))
    allocator = Allocator(np.array([8]), 255, "whole-racks")
    Clock(allocator, "backfill", [first, second], iter([Failure(10, 1 << 7, 140)])).run()
    assert (first.interruptions, first.end_s, second.start_s) == (0, 100, 150)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3, 7])
def test_each_pace_in_a_small_crowd_is_within_5_percent_of_the_step_by_step_run(seed):
    in_a_queue, step_by_step = zip(*runpy.run_path(str(BENCHMARK))["crowd_errors"](seed), strict=True)
    assert max(step_by_step) > 1.03 and in_a_queue == approx(step_by_step, rel=0.05)
